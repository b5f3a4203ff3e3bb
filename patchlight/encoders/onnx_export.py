"""ONNX copies of encoders, which run faster on a CPU, and their per-user cache."""

import hashlib
import io
import json
import logging
import os
import platform
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import platformdirs
from numpy.random import RandomState
from numpy.typing import NDArray

from patchlight.atomic import atomic, write_text
from patchlight.devices import has_vnni
from patchlight.encoders.catalog import EncoderIdentity
from patchlight.encoders.encoder import Patches, trial_patches
from patchlight.encoders.weights import Weights
from patchlight.errors import first_line

if TYPE_CHECKING:
    from patchlight.encoders.network import EncoderNetwork

log = logging.getLogger(__name__)

Forward = Callable[[NDArray[np.uint8]], NDArray[np.float32]]

EXPORT_VERSION = 1
LARGEST_EXPORT_BYTES = 1_500_000_000  # One ONNX file holds under 2 GB.
RELATIVE_TOLERANCE = 1e-3
# A cached export also saves importing torch, so torch has to win clearly.
TORCH_MUST_WIN_BY = 1.1


@dataclass(frozen=True)
class Verdict:
    """The ONNX model to use for an encoder, or None. `fault` says what is amiss, if anything.

    `gain` is how many times as fast as float32 a quantised model is.
    """

    identity: EncoderIdentity
    model: bytes | None
    fault: str = ""
    gain: float = 1.0


def onnx_forward(model: bytes) -> Forward:
    """A thread-safe function that uses one CPU per call."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    # Without VNNI the usual int8 product saturates, and would give other features. The exact one
    # takes twice as long.
    options.add_session_config_entry("session.x64quantprecision", "0" if has_vnni() else "1")
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda patches: session.run(None, {"patches": patches})[0]


def bfloat16_forward(model: bytes, cpus: int) -> Forward:
    """The same through OpenVINO, which is optional. ONNX Runtime has no bfloat16 on a CPU."""
    # Its converter reports each import to Intel, and it does without one that cannot be imported.
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    import openvino

    core = openvino.Core()
    options = {"NUM_STREAMS": cpus, "INFERENCE_NUM_THREADS": cpus, "ENABLE_CPU_PINNING": False}
    options |= {"INFERENCE_PRECISION_HINT": openvino.Type.bf16}
    compiled = core.compile_model(core.read_model(model), "CPU", options)
    return lambda patches: compiled.create_infer_request().infer([patches])[0]


def try_export(
    network: "EncoderNetwork", reference: Forward, identity: EncoderIdentity, size_px: int
) -> Verdict:
    """Export the network, and keep the export if it gives torch's features and is no slower."""
    if is_too_large(network):
        return Verdict(identity, None)
    patches = trial_patches(3, size_px)
    try:
        model = export(network, size_px)
        forward = onnx_forward(model)
        exported = forward(patches)
    except Exception as error:  # noqa: BLE001  Whatever the exporter's trouble, torch still works.
        return Verdict(identity, None, f"the export failed ({first_line(error)})")
    expected = reference(patches)
    if not np.abs(exported - expected).max() <= RELATIVE_TOLERANCE * np.abs(expected).max():
        return Verdict(identity, None, "the export's features differ from torch's")
    is_slower = seconds(forward, patches) > TORCH_MUST_WIN_BY * seconds(reference, patches)
    return Verdict(identity, None if is_slower else model)


def load_verdict(weights: Weights, size_px: int, is_int8: bool) -> Verdict | None:
    """What an earlier run found. A missing or damaged entry is simply made again."""
    if weights.path is None:  # A user's own code can change while its weights stay the same.
        return None
    stem = _cache_stem(weights, size_px, is_int8)
    try:
        entry = json.loads(stem.with_suffix(".json").read_text())
        fields: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in entry["identity"].items()
        }
        model = stem.with_suffix(".onnx").read_bytes() if entry["sha256"] else None
        if model is not None and hashlib.sha256(model).hexdigest() != entry["sha256"]:
            return None
        return Verdict(EncoderIdentity(**fields), model, entry["fault"], entry["gain"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def save_verdict(verdict: Verdict, weights: Weights, size_px: int, is_int8: bool) -> None:
    if weights.path is None:
        return
    stem = _cache_stem(weights, size_px, is_int8)
    entry: dict[str, Any] = {
        "identity": asdict(verdict.identity),
        "fault": verdict.fault,
        "gain": verdict.gain,
        "sha256": "",
    }
    try:
        if verdict.model is not None:
            entry["sha256"] = hashlib.sha256(verdict.model).hexdigest()
            with atomic(stem.with_suffix(".onnx")) as private:
                private.write_bytes(verdict.model)
        write_text(stem.with_suffix(".json"), json.dumps(entry))
    except OSError:
        log.info(
            "%s is not writable, so each run prepares the encoder again. "
            "Set PATCHLIGHT_CACHE to a writable folder to start faster.",
            stem.parent,
        )


def _cache_stem(weights: Weights, size_px: int, is_int8: bool) -> Path:
    folder = Path(os.environ.get("PATCHLIGHT_CACHE") or platformdirs.user_cache_dir("patchlight"))
    libraries = [version(name) for name in ("torch", "timm", "onnxruntime")]
    # A cluster's nodes share the cache, and what is faster on one may not be on another.
    kind = (is_int8, platform.machine(), has_vnni())
    key = repr((EXPORT_VERSION, weights.sha256, weights.record, size_px, libraries, kind))
    return folder / hashlib.sha256(key.encode()).hexdigest()[:32]


def is_too_large(network: "EncoderNetwork") -> bool:
    return sum(weight.nbytes for weight in network.parameters()) > LARGEST_EXPORT_BYTES


def export(network: "EncoderNetwork", size_px: int) -> bytes:
    import torch

    file = io.BytesIO()
    with warnings.catch_warnings():
        # Tracing warns about what it may have missed; the comparison with torch settles that.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network,
            (torch.from_numpy(trial_patches(2, size_px)),),
            file,  # type: ignore[arg-type]
            input_names=["patches"],
            dynamic_axes={"patches": {0: "batch"}},
            dynamo=False,
        )
    return file.getvalue()


def seconds(forward: Forward, patches: NDArray[np.uint8]) -> float:
    """The best of three in CPU time, which other jobs on the node hardly disturb."""
    timings = []
    for _ in range(3):
        start = time.thread_time()
        forward(patches[:2])
        timings.append(time.thread_time() - start)
    return min(timings)


# Patches that look like H&E to a network, and that come out the same on every machine.
# They are drawn with numpy's frozen generator and with sums and products alone, which IEEE 754
# fixes
# to the last bit. A change here changes int8 features, which stored ones would no longer match.

# The share of red, green and blue light that each dye takes where it is densest.
HAEMATOXYLIN, EOSIN = np.array([0.72, 0.86, 0.52]), np.array([0.2, 0.68, 0.4])
NUCLEUS_PX = (4, 14)


def drawn_tissue(count: int, size_px: int, seed: int) -> Patches:
    """From pale fat to crowded nuclei, in the stains of many labs."""
    rng = RandomState(seed)
    return np.stack([_patch(rng, size_px) for _ in range(count)])


def _patch(rng: RandomState, size_px: int) -> NDArray[np.uint8]:
    def noise(width_px: int, height_px: int | None = None) -> NDArray:
        return _noise(rng, size_px, width_px, height_px or width_px)

    gaps = noise(rng.randint(12, 60)) + 0.25 * noise(5)
    tissue = _step(gaps, rng.randint(10, 70) / 100, 12)
    fibres = noise(rng.randint(2, 24), rng.randint(2, 24)) * 0.7 + noise(2) * 0.3
    blobs = noise(rng.randint(*NUCLEUS_PX), rng.randint(*NUCLEUS_PX)) + 0.3 * noise(48)
    nuclei = _step(blobs, rng.randint(65, 105) / 100, 14) * (0.55 + 0.45 * noise(2))
    light = np.full((size_px, size_px, 3), float(rng.randint(228, 252)))
    thickness = rng.randint(1, 4)
    for dye, amount in ((HAEMATOXYLIN, 0.85 * nuclei + 0.15 * noise(6)), (EOSIN, fibres)):
        colour = dye * rng.randint(80, 116, 3) / 100 * (rng.randint(60, 121) / 100)
        for _ in range(thickness):
            light *= (1 - (tissue * amount)[..., None] * colour).clip(0)
    return (light + rng.randint(-3, 4, light.shape)).clip(0, 255).astype(np.uint8)


def _step(values: NDArray, at: float, steepness: float) -> NDArray:
    return ((values - at) * steepness + 0.5).clip(0, 1)


def _noise(rng: RandomState, size_px: int, width_px: int, height_px: int) -> NDArray:
    """Values from 0 to 1 that change smoothly over about this width and height."""
    values = rng.randint(0, 256, (size_px // height_px + 2, size_px // width_px + 2)) / 255
    for grain_px in (height_px, width_px):
        cell, offset = np.divmod(np.arange(size_px), grain_px)
        share = offset[:, None] / grain_px
        values = (values[cell] * (1 - share) + values[cell + 1] * share).T
    return values
