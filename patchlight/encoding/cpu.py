"""Encoding on CPUs, with ONNX Runtime, OpenVINO or torch, whichever suits the processor."""

import logging
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from patchlight.cautions import CautionKind
from patchlight.concurrency import threaded_map
from patchlight.devices import has_bfloat16, has_vnni
from patchlight.encoding import onnx_export
from patchlight.encoding.catalog import EncoderIdentity
from patchlight.encoding.encoder import (
    Encoder,
    Features,
    Patches,
    Precision,
    Stains,
    are_alike,
    trial_patches,
)
from patchlight.encoding.weights import Weights
from patchlight.errors import InputError

if TYPE_CHECKING:
    from patchlight.encoding.network import EncoderNetwork

log = logging.getLogger(__name__)

BATCH_SIZE = 2
# A smaller speed-up from int8 is not worth features that are less exact.
WORTHWHILE_SPEEDUP = 1.3


class CpuEncoder(Encoder):
    """Runs one small batch per CPU.

    That beats sharing a large batch between CPUs: activations stay in cache, and no CPU waits for
    another that a reader thread has interrupted.
    """

    batch_size = BATCH_SIZE
    backend = "starting on the CPU"

    def __init__(self, weights: Weights, size_px: int, cpus: int, precision: Precision) -> None:
        self._weights = weights
        self._size_px = size_px
        self._cpus = cpus
        self._built: tuple[EncoderNetwork, EncoderIdentity] | None = None
        self.precision = _supported_precision(precision)
        is_int8 = self.precision == "int8"

        result = onnx_export.load_result(weights, size_px, is_int8)
        if result is None:
            result = self._export(is_int8)
        self.identity = result.identity
        if is_int8:
            _check_int8(result)
            # A quantised transformer takes its ranges from the batch, so each patch goes alone.
            self.batch_size = 1
        elif result.problem:
            log.info("Encoding with torch, not ONNX Runtime: %s.", result.problem)

        if weights.record.resizes(size_px):
            _use_one_torch_thread()
        library, self._forward = self._choose_library(result.model)
        self.backend = f"{library} in {self.precision} on the CPU"
        self.faster = () if is_int8 else self._faster_precisions(result.model is not None)
        self._built = None  # This frees torch's copy of the weights, unless `_forward` uses it.

    def _faster_precisions(self, can_be_exported: bool) -> tuple[str, ...]:
        measured = onnx_export.load_result(self._weights, self._size_px, is_int8=True)
        if measured is None:
            is_int8_faster = can_be_exported and has_vnni()
        else:
            is_int8_faster = measured.speedup >= WORTHWHILE_SPEEDUP
        faster = []
        if is_int8_faster:
            faster.append("int8")
        if self.precision == "float32" and has_bfloat16():
            faster.append("bfloat16")
        return tuple(faster)

    def _build(self) -> tuple["EncoderNetwork", EncoderIdentity]:
        """The torch network, built on first use. A cached export does without it."""
        if self._built is None:
            from patchlight.encoding.network import build_network

            _use_one_torch_thread()
            self._built = build_network(self._weights, self._size_px)
        return self._built

    def _choose_library(self, model: bytes | None) -> tuple[str, onnx_export.Forward]:
        """The name of the library that will encode, and its function. `model` is the export."""
        if model is not None:
            if self.precision != "bfloat16":
                return "ONNX Runtime", onnx_export.onnx_forward(model)
            forward = self._openvino_forward(model)
            if forward is not None:
                return "OpenVINO", forward
        return "torch", self._torch_forward(self.precision)

    def _openvino_forward(self, model: bytes) -> onnx_export.Forward | None:
        """The export in bfloat16, if OpenVINO is installed and its features match float32's."""
        if not find_spec("openvino"):
            log.info('bfloat16 is faster with OpenVINO: pip install ".[openvino]".')
            return None
        exact = onnx_export.onnx_forward(model)
        with self._stopping_on_errors():
            forward = onnx_export.bfloat16_forward(model, self._cpus)
            patches = onnx_export.as_input(
                trial_patches(BATCH_SIZE, self._size_px), self._weights.record
            )
            return forward if are_alike(forward(patches), exact(patches)) else None

    def _torch_forward(self, precision: str) -> onnx_export.Forward:
        import torch

        network, _ = self._build()

        @torch.inference_mode()
        def forward(patches: Patches) -> Features:
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
                return network(torch.from_numpy(patches)).numpy()

        return forward

    def _export(self, is_int8: bool) -> onnx_export.ExportResult:
        """Try an ONNX export of the network on this processor, and cache the result."""
        network, identity = self._build()
        size_px = self._size_px
        if is_int8:
            from patchlight.encoding.int8 import try_quantising

            log.info("Preparing %s in int8; later runs reuse that.", identity.encoder)
            with self._stopping_on_errors():
                result = try_quantising(network, identity, size_px)
        else:
            reference = self._torch_forward("float32")
            result = onnx_export.try_export(network, reference, identity, size_px)
        onnx_export.save_result(result, self._weights, size_px, is_int8)
        return result

    def _encode(self, batches: Iterable[Patches], stains: Stains) -> Iterator[Features]:
        def forward(patches: Patches) -> Features:
            copies = (stain.on_cpu(patches) if stain else patches for stain in stains)
            with self._stopping_on_errors():
                inputs = (onnx_export.as_input(copy, self._weights.record) for copy in copies)
                return np.hstack([self._forward(each) for each in inputs])

        return threaded_map(forward, self._split(batches), self._cpus, ahead=8 * self._cpus)

    def _split(self, batches: Iterable[Patches]) -> Iterator[Patches]:
        for batch in batches:
            for start in range(0, len(batch), self.batch_size):
                yield batch[start : start + self.batch_size]


def _use_one_torch_thread() -> None:
    """Each CPU has a batch of its own, so torch must not spread one over several."""
    import torch

    torch.set_num_threads(1)


def _check_int8(result: onnx_export.ExportResult) -> None:
    """Refuse or warn of a poor int8 model. Falling back to float32 would give other features."""
    if result.model is None:
        raise InputError(
            f"{result.identity.encoder} cannot run in int8: {result.problem}. Use --precision "
            "auto, or another --encoder."
        )
    if result.problem:
        encoder = result.identity.encoder
        log.warning("%s", CautionKind.INT8_LOSS(encoder=encoder, loss=result.problem))
    if result.speedup < WORTHWHILE_SPEEDUP:
        log.warning(
            "int8 is not faster here by much: %.1f times the speed of float32%s. Unless the "
            "features must match others in int8, use --precision auto.",
            result.speedup,
            "" if has_vnni() else ", on a processor that shows no VNNI",
        )


def _supported_precision(asked: Precision) -> str:
    """The precision to use. "auto" is float32, since bfloat16 shifts pale tissue's features."""
    if asked == "int8" or (asked == "bfloat16" and has_bfloat16()):
        return asked
    if asked not in ("auto", "float32"):
        log.info("This processor has no fast %s, so it encodes in float32.", asked)
    return "float32"
