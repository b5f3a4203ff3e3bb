"""Encoding on a GPU: one batch is copied in while the one before it is computed."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from patchlight.errors import StoppedError
from patchlight.models.encoders.catalog import EncoderIdentity
from patchlight.models.encoders.encoder import Encoder, Features, Patches, Stains

log = logging.getLogger(__name__)

BATCH_SIZE = 256


@dataclass
class _Launched:
    patches: Tensor
    features: Tensor
    finished: torch.cuda.Event | None


class GpuEncoder(Encoder):
    """An encoder on a GPU. For tests it also runs on a CPU, without pinning and streams."""

    def __init__(
        self, network: nn.Module, identity: EncoderIdentity, device: str, half: str
    ) -> None:
        self.identity = identity
        self.backend = f"torch in {half} on {device}"
        self._half = getattr(torch, half)
        self._device = torch.device(device)
        self._is_cuda = self._device.type == "cuda"
        if self._is_cuda:
            torch.cuda.set_device(self._device)
            self._copy_stream = torch.cuda.Stream()
        self._network = network.to(self._device)
        self._batch_size = BATCH_SIZE
        self._stains: Stains = (None,)

    def _encode(self, batches: Iterable[Patches], stains: Stains) -> Iterator[Features]:
        previous, self._stains = None, stains
        for patches in self._gather(batches):
            launched = self._launch(patches)
            if previous:
                yield self._collect(previous)
            previous = launched
        if previous:
            yield self._collect(previous)

    def _gather(self, batches: Iterable[Patches]) -> Iterator[Tensor]:
        """Join the reader's small batches in pinned memory, still as uint8."""
        parts: list[Tensor] = []
        for batch in batches:
            parts.append(torch.from_numpy(batch))
            if sum(map(len, parts)) >= self._batch_size:
                yield self._join(parts)
                parts = []
        if parts:
            yield self._join(parts)

    def _join(self, parts: list[Tensor]) -> Tensor:
        shape = (sum(map(len, parts)), *parts[0].shape[1:])
        return torch.cat(parts, out=torch.empty(shape, dtype=torch.uint8, pin_memory=self._is_cuda))

    def _launch(self, patches: Tensor) -> _Launched:
        features = self._forward(patches, half=True).to("cpu", non_blocking=True)
        finished = torch.cuda.current_stream().record_event() if self._is_cuda else None
        return _Launched(patches, features, finished)

    def _collect(self, launched: _Launched) -> Features:
        if launched.finished is not None:
            launched.finished.synchronize()
        features = launched.features.clone()
        overflowed = ~features.isfinite().all(dim=1)
        if overflowed.any():
            features[overflowed] = self._forward(launched.patches[overflowed], half=False).cpu()
        return features.numpy()

    @torch.no_grad()
    def _forward(self, patches: Tensor, half: bool) -> Tensor:
        while True:
            try:
                with torch.autocast(self._device.type, self._half, enabled=half):
                    parts = patches.split(self._batch_size)
                    return torch.cat([self._features(self._upload(part)) for part in parts])
            except torch.OutOfMemoryError:
                pass  # Handled outside, where the traceback no longer holds the failed batch.
            self._halve_batch(len(patches))

    def _features(self, patches: Tensor) -> Tensor:
        copies = (stain.on_device(patches) if stain else patches for stain in self._stains)
        return torch.cat([self._network(copy).float() for copy in copies], dim=1)

    def _upload(self, patches: Tensor) -> Tensor:
        if not self._is_cuda:
            return patches
        with torch.cuda.stream(self._copy_stream):
            on_device = patches.to(self._device, non_blocking=True)
        torch.cuda.current_stream().wait_stream(self._copy_stream)
        on_device.record_stream(torch.cuda.current_stream())
        return on_device

    def _halve_batch(self, tried: int) -> None:
        self._batch_size = min(self._batch_size, tried) // 2
        if self._batch_size == 0:
            raise StoppedError(
                f"{self._device} has no memory for even one patch. Free it of other jobs, or use "
                "a smaller --encoder or --device cpu."
            )
        torch.cuda.empty_cache()
        log.info("%s ran out of memory; batches are now %d.", self._device, self._batch_size)
