"""Encoding on CPUs."""

import logging
from collections.abc import Iterable, Iterator

import numpy as np

from patchlight.concurrency import threaded_map
from patchlight.models.encoders import onnx_export
from patchlight.models.encoders.encoder import Encoder, Features, Patches, Stains
from patchlight.models.encoders.weights import Weights

log = logging.getLogger(__name__)

BATCH_SIZE = 2


class CpuEncoder(Encoder):
    """Runs one small batch per CPU.

    That beats sharing a large batch between CPUs: activations stay in cache, and no CPU waits for
    another that a reader thread has interrupted.
    """

    def __init__(self, weights: Weights, size_px: int, cpus: int) -> None:
        self._cpus = cpus
        verdict = onnx_export.load_verdict(weights, size_px)
        if verdict is None or verdict.model is None:
            verdict = self._start_torch(weights, size_px, verdict)
        self.identity = verdict.identity
        self.backend = "torch on the CPU"
        if verdict.model is not None:
            self._forward = onnx_export.onnx_forward(verdict.model)
            self.backend = "ONNX Runtime on the CPU"
        elif verdict.fault:
            log.info("Encoding with torch, not ONNX Runtime: %s.", verdict.fault)

    def _start_torch(
        self, weights: Weights, size_px: int, verdict: onnx_export.Verdict | None
    ) -> onnx_export.Verdict:
        import torch

        from patchlight.models.encoders.network import build_network

        torch.set_num_threads(1)
        network, identity = build_network(weights, size_px)

        @torch.inference_mode()
        def forward(patches: Patches) -> Features:
            return network(torch.from_numpy(patches)).numpy()

        self._forward = forward
        if verdict is None:
            verdict = onnx_export.try_export(network, forward, identity, size_px)
            onnx_export.save_verdict(verdict, weights, size_px)
        return verdict

    def _encode(self, batches: Iterable[Patches], stains: Stains) -> Iterator[Features]:
        def forward(patches: Patches) -> Features:
            copies = (stain.on_cpu(patches) if stain else patches for stain in stains)
            return np.hstack([self._forward(copy) for copy in copies])

        small = (
            batch[start : start + BATCH_SIZE]
            for batch in batches
            for start in range(0, len(batch), BATCH_SIZE)
        )
        return threaded_map(forward, small, self._cpus, ahead=4 * self._cpus)
