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
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import numpy as np
import platformdirs
from numpy.typing import NDArray

from patchlight.atomic import atomic, write_text
from patchlight.devices import has_vnni
from patchlight.encoding.catalog import EncoderIdentity, EncoderRecord
from patchlight.encoding.encoder import trial_patches
from patchlight.encoding.weights import Weights
from patchlight.errors import first_line

if TYPE_CHECKING:
    from patchlight.encoding.network import EncoderNetwork

log = logging.getLogger(__name__)

Forward = Callable[[NDArray[np.uint8]], NDArray[np.float32]]

EXPORT_VERSION = 2
LARGEST_EXPORT_BYTES = 1_500_000_000  # One ONNX file holds under 2 GB.
RELATIVE_TOLERANCE = 1e-3
ANTIALIAS_OPSET = 18  # The first version of ONNX whose Resize can antialias.
# A cached export also saves importing torch, so torch is used only if it is this much faster.
TORCH_MUST_WIN_BY = 1.1


@dataclass(frozen=True)
class ExportResult:
    """What came of exporting an encoder to ONNX on this kind of processor.

    Attributes:
        identity: That of the encoder.
        model: The ONNX model, or None if it must not be used.
        problem: Why there is no model, or what is wrong with it. It may be empty.
        speedup: How many times as fast as float32 a quantised model is.
    """

    identity: EncoderIdentity
    model: bytes | None
    problem: str = ""
    speedup: float = 1.0


def as_input(patches: NDArray, record: EncoderRecord) -> NDArray:
    """The patches as an export takes them. They are resized outside it, exactly as torch does."""
    if not record.resizes(patches.shape[1]):
        return patches
    import torch

    from patchlight.encoding.resizing import resized

    return resized(torch.from_numpy(patches), record).contiguous().numpy()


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
    """Run the model in bfloat16 with OpenVINO, which is optional. ONNX Runtime cannot on a CPU."""
    # OpenVINO's converter reports each import to Intel. It is not needed, so its import is blocked.
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    import openvino

    core = openvino.Core()
    options = {"NUM_STREAMS": cpus, "INFERENCE_NUM_THREADS": cpus, "ENABLE_CPU_PINNING": False}
    options |= {"INFERENCE_PRECISION_HINT": openvino.Type.bf16}
    compiled = core.compile_model(core.read_model(model), "CPU", options)
    return lambda patches: compiled.create_infer_request().infer([patches])[0]


def try_export(
    network: "EncoderNetwork", reference: Forward, identity: EncoderIdentity, size_px: int
) -> ExportResult:
    """Export the network, and keep the export if it gives torch's features and is no slower."""
    if is_too_large(network, size_px):
        return ExportResult(identity, None)
    patches = as_input(trial_patches(3, size_px), network.record)
    try:
        model = export(network, size_px)
        forward = onnx_forward(model)
        exported = forward(patches)
    except Exception as error:  # noqa: BLE001  Whatever the error, torch still works.
        return ExportResult(identity, None, f"the export failed ({first_line(error)})")
    expected = reference(patches)
    is_close = np.abs(exported - expected).max() <= RELATIVE_TOLERANCE * np.abs(expected).max()
    if not is_close:
        return ExportResult(identity, None, "the export's features differ from torch's")
    is_slower = cpu_seconds(forward, patches) > TORCH_MUST_WIN_BY * cpu_seconds(reference, patches)
    return ExportResult(identity, None if is_slower else model)


def load_result(weights: Weights, size_px: int, is_int8: bool) -> ExportResult | None:
    """The cached result of an earlier export. None if it is missing or damaged."""
    if weights.path is None:  # A user's own code can change while its weights stay the same.
        return None
    stem = _cache_stem(weights, size_px, is_int8)
    try:
        entry = json.loads(stem.with_suffix(".json").read_text())
        fields = entry["identity"]
        statistics = {"mean": tuple(fields["mean"]), "std": tuple(fields["std"])}
        identity = EncoderIdentity(**(fields | statistics))
        model = None
        if entry["sha256"]:
            model = stem.with_suffix(".onnx").read_bytes()
            if hashlib.sha256(model).hexdigest() != entry["sha256"]:
                return None
        return ExportResult(identity, model, problem=entry["fault"], speedup=entry["gain"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def save_result(result: ExportResult, weights: Weights, size_px: int, is_int8: bool) -> None:
    """Cache the result for later runs, if the cache is writable."""
    if weights.path is None:
        return
    stem = _cache_stem(weights, size_px, is_int8)
    entry: dict[str, Any] = {
        "identity": asdict(result.identity),
        "fault": result.problem,
        "gain": result.speedup,
        "sha256": "",
    }
    try:
        if result.model is not None:
            entry["sha256"] = hashlib.sha256(result.model).hexdigest()
            with atomic(stem.with_suffix(".onnx")) as private:
                private.write_bytes(result.model)
        write_text(stem.with_suffix(".json"), json.dumps(entry))
    except OSError:
        log.info(
            "%s is not writable, so each run prepares the encoder again. "
            "Set PATCHLIGHT_CACHE to a writable folder to start faster.",
            stem.parent,
        )


def cache_folder() -> Path:
    return Path(os.environ.get("PATCHLIGHT_CACHE") or platformdirs.user_cache_dir("patchlight"))


def _cache_stem(weights: Weights, size_px: int, is_int8: bool) -> Path:
    """The path of a cache entry's .json and .onnx files, without the suffix."""
    libraries = [version(name) for name in ("torch", "timm", "onnxruntime")]
    # A cluster's nodes share the cache, and what is faster on one may not be on another.
    kind = (is_int8, platform.machine(), has_vnni())
    key = repr((EXPORT_VERSION, weights.sha256, weights.record, size_px, libraries, kind))
    return cache_folder() / hashlib.sha256(key.encode()).hexdigest()[:32]


def is_too_large(network: "EncoderNetwork", size_px: int) -> bool:
    """Whether the layers that run are too large for one file. MUSK's half for text never runs."""
    import torch

    if sum(weight.nbytes for weight in network.parameters()) <= LARGEST_EXPORT_BYTES:
        return False
    used = set()
    with ExitStack() as hooks:
        for layer in network.modules():
            hooks.enter_context(layer.register_forward_hook(lambda ran, *_: used.add(ran)))
        network(torch.from_numpy(trial_patches(1, size_px)))
    weights = {weight for layer in used for weight in layer.parameters(recurse=False)}
    return sum(weight.nbytes for weight in weights) > LARGEST_EXPORT_BYTES


def export(network: "EncoderNetwork", size_px: int) -> bytes:
    """The network as an ONNX model that takes any batch size."""
    import torch

    torch.onnx.register_custom_op_symbolic(
        "aten::_upsample_bicubic2d_aa", _antialiased_bicubic, ANTIALIAS_OPSET
    )
    file = io.BytesIO()
    # When an export fails, torch prints the whole graph, and it has no option against that.
    with warnings.catch_warnings(), mock.patch.object(torch._C, "_jit_onnx_log", create=True):
        # Tracing warns about what it may have missed; the export is compared with torch later.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network,
            (torch.from_numpy(as_input(trial_patches(2, size_px), network.record)),),
            file,  # type: ignore[arg-type]
            input_names=["patches"],
            dynamic_axes={"patches": {0: "batch"}},
            dynamo=False,
        )
    return file.getvalue()


def _antialiased_bicubic(graph: Any, images: Any, size: Any, *_: Any) -> Any:
    """The ONNX node for a resize that torch cannot export. Hibou resizes its positions with it."""
    import torch

    unused = graph.op("Constant", value_t=torch.empty(0))
    return graph.op(
        "Resize",
        images,
        unused,
        unused,
        size,
        axes_i=[2, 3],
        mode_s="cubic",
        antialias_i=1,
        cubic_coeff_a_f=-0.5,
        exclude_outside_i=1,
    )


def cpu_seconds(forward: Forward, patches: NDArray[np.uint8]) -> float:
    """The best of three passes, in CPU time, which other jobs on the node hardly affect."""
    timings = []
    for _ in range(3):
        start = time.thread_time()
        forward(patches[:2])
        timings.append(time.thread_time() - start)
    return min(timings)
