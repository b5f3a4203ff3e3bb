"""Encoding on CPUs."""

import logging
from collections.abc import Iterable, Iterator
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from patchlight.cautions import CautionKind
from patchlight.concurrency import threaded_map
from patchlight.devices import has_bfloat16, has_vnni
from patchlight.encoders import onnx_export
from patchlight.encoders.catalog import EncoderIdentity
from patchlight.encoders.encoder import (
    Encoder,
    Features,
    Patches,
    Precision,
    Stains,
    are_alike,
    trial_patches,
)
from patchlight.encoders.weights import Weights
from patchlight.errors import InputError

if TYPE_CHECKING:
    from patchlight.encoders.network import EncoderNetwork

log = logging.getLogger(__name__)

BATCH_SIZE = 2
# A smaller gain is not worth features that are less exact.
WORTHWHILE_GAIN = 1.3


class CpuEncoder(Encoder):
    """Runs one small batch per CPU.

    That beats sharing a large batch between CPUs: activations stay in cache, and no CPU waits for
    another that a reader thread has interrupted.
    """

    batch_size = BATCH_SIZE
    backend = "starting on the CPU"

    def __init__(self, weights: Weights, size_px: int, cpus: int, precision: Precision) -> None:
        self._weights, self._size_px, self._cpus = weights, size_px, cpus
        self.precision = _precision_here(precision)
        is_int8 = self.precision == "int8"
        verdict = onnx_export.load_verdict(weights, size_px, is_int8) or self._judge(is_int8)
        self.identity = verdict.identity
        if is_int8:
            _heed_int8(verdict)
            # A transformer takes its ranges from the batch, so no patch may share one.
            self.batch_size = 1
        elif verdict.fault:
            log.info("Encoding with torch, not ONNX Runtime: %s.", verdict.fault)
        exported = self._exported(verdict.model) if verdict.model else None
        library, self._forward = exported or ("torch", self._torch_forward(self.precision))
        self.backend = f"{library} in {self.precision} on the CPU"
        self.faster = () if is_int8 else self._faster(can_be_exported=verdict.model is not None)
        vars(self).pop("_built", None)  # With an export, torch's copy of the weights can go.

    def _faster(self, can_be_exported: bool) -> tuple[str, ...]:
        tried = onnx_export.load_verdict(self._weights, self._size_px, is_int8=True)
        gains = tried.gain >= WORTHWHILE_GAIN if tried else can_be_exported and has_vnni()
        are_faster = {"int8": gains, "bfloat16": self.precision == "float32" and has_bfloat16()}
        return tuple(name for name, is_faster in are_faster.items() if is_faster)

    @cached_property
    def _built(self) -> tuple["EncoderNetwork", EncoderIdentity]:
        import torch

        from patchlight.encoders.network import build_network

        torch.set_num_threads(1)
        return build_network(self._weights, self._size_px)

    def _exported(self, model: bytes) -> tuple[str, onnx_export.Forward] | None:
        exact = onnx_export.onnx_forward(model)
        if self.precision != "bfloat16":
            return "ONNX Runtime", exact
        if not find_spec("openvino"):
            log.info('bfloat16 is faster with OpenVINO: pip install ".[openvino]".')
            return None
        with self._stopping_on_errors():
            forward = onnx_export.bfloat16_forward(model, self._cpus)
            patches = trial_patches(BATCH_SIZE, self._size_px)
            return ("OpenVINO", forward) if are_alike(forward(patches), exact(patches)) else None

    def _torch_forward(self, precision: str) -> onnx_export.Forward:
        import torch

        network = self._built[0]

        @torch.inference_mode()
        def forward(patches: Patches) -> Features:
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
                return network(torch.from_numpy(patches)).numpy()

        return forward

    def _judge(self, is_int8: bool) -> onnx_export.Verdict:
        """Find the fastest way to the features on this kind of processor, and remember it."""
        (network, identity), size_px = self._built, self._size_px
        if is_int8:
            from patchlight.encoders.int8 import try_quantising

            log.info("Preparing %s in int8; later runs reuse that.", identity.encoder)
            with self._stopping_on_errors():
                verdict = try_quantising(network, identity, size_px)
        else:
            reference = self._torch_forward("float32")
            verdict = onnx_export.try_export(network, reference, identity, size_px)
        onnx_export.save_verdict(verdict, self._weights, size_px, is_int8)
        return verdict

    def _encode(self, batches: Iterable[Patches], stains: Stains) -> Iterator[Features]:
        def forward(patches: Patches) -> Features:
            copies = (stain.on_cpu(patches) if stain else patches for stain in stains)
            with self._stopping_on_errors():
                return np.hstack([self._forward(copy) for copy in copies])

        small = (
            batch[start : start + self.batch_size]
            for batch in batches
            for start in range(0, len(batch), self.batch_size)
        )
        return threaded_map(forward, small, self._cpus, ahead=8 * self._cpus)


def _heed_int8(verdict: onnx_export.Verdict) -> None:
    """There is no falling back from int8, which would give features of another recipe."""
    if verdict.model is None:
        raise InputError(
            f"{verdict.identity.encoder} cannot run in int8: {verdict.fault}. Use --precision "
            "auto, or another --encoder."
        )
    if verdict.fault:
        encoder = verdict.identity.encoder
        log.warning("%s", CautionKind.INT8_LOSS(encoder=encoder, loss=verdict.fault))
    if verdict.gain < WORTHWHILE_GAIN:
        log.warning(
            "int8 is not faster here to speak of: %.1f times the speed of float32%s. Unless the "
            "features must match others in int8, use --precision auto.",
            verdict.gain,
            "" if has_vnni() else ", on a processor that shows no VNNI",
        )


def _precision_here(asked: Precision) -> str:
    """bfloat16 has to be asked for: it moves the features of pale tissue, such as fat."""
    if asked == "int8" or (asked == "bfloat16" and has_bfloat16()):
        return asked
    if asked not in ("auto", "float32"):
        log.info("This processor has no fast %s, so it encodes in float32.", asked)
    return "float32"
