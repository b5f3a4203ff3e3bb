"""An encoder in 8-bit integers. It depends on the weights alone: on no slide, and on no machine."""

import copy
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType, quantize_dynamic
from onnxruntime.quantization.calibrate import TensorsData
from torch import Tensor
from torch.nn import functional

from patchlight.encoders.catalog import EncoderIdentity
from patchlight.encoders.encoder import Patches, cosines
from patchlight.encoders.network import EncoderNetwork
from patchlight.encoders.onnx_export import (
    Verdict,
    drawn_tissue,
    export,
    is_too_large,
    onnx_forward,
    seconds,
)
from patchlight.errors import first_line

Weights = dict[str, NDArray]
# For each tensor: the lowest and the highest value of each channel, (2, channels).
Ranges = dict[str, NDArray]

_BODY = ("Conv", "Relu", "Add", "MaxPool", "AveragePool")
_SCALING = ("Transpose", "Cast", "Sub", "Div")
_POOLING = ("ReduceMean", "GlobalAveragePool")
_LAYERS = {*_BODY, *_SCALING, *_POOLING, "Flatten", "Constant", "Identity"}
# Real tissue reaches a little further than the drawn, and clipping costs far more than rounding.
HEADROOM = 1.15


def is_resnet(model: ModelProto) -> bool:
    """Whether it is plain convolutions, ReLUs and sums, between its scaling and one mean."""
    kinds = [node.op_type for node in model.graph.node]
    is_grouped = any(_attributes(node).get("group", 1) > 1 for node in model.graph.node)
    is_pooled_once = sum(kind in _POOLING for kind in kinds) == 1
    return {"Conv", "Relu"} <= set(kinds) <= _LAYERS and is_pooled_once and not is_grouped


def quantised(model: ModelProto, patches: Patches) -> ModelProto:
    graph = model.graph
    weights = _take_weights(graph)
    ranges = _ranges(graph, weights, patches)
    for tensors in _streams(graph):
        _even_out(graph, tensors, weights, ranges)
    for node in graph.node:
        if node.op_type in ("Sub", "Div"):  # Broadcasting three values takes a tenth of the time.
            weights[node.input[1]] = np.tile(weights[node.input[1]], patches.shape[1:3])
    graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in weights.items())
    limits = {name: (np.float32(r[0].min()), np.float32(r[1].max())) for name, r in ranges.items()}
    quantiser = QDQQuantizer(
        onnx.shape_inference.infer_shapes(model),
        per_channel=True,
        reduce_range=False,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8,
        tensors_range=TensorsData(CalibrationMethod.MinMax, limits),
        nodes_to_quantize=[],
        nodes_to_exclude=[],
        op_types_to_quantize=list(_BODY),
        extra_options={},
    )
    return quantiser.quantize_model()


def _take_weights(graph: GraphProto) -> Weights:
    """Take them out of the graph, and give each layer its own: the exporter joins equal ones."""
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    del graph.initializer[:]
    weights = {}
    for node in list(graph.node):
        if node.op_type == "Identity" and node.input[0] in stored:
            stored[node.output[0]] = stored[node.input[0]]
            graph.node.remove(node)
            continue
        for place, name in enumerate(node.input):
            if name in stored:
                node.input[place] = f"{node.output[0]}/weights{place}"
                weights[node.input[place]] = stored[name]
    return weights


def _ranges(graph: GraphProto, weights: Weights, patches: Patches) -> Ranges:
    """Found in float64 and rounded to 8 bits, so that no order of summing shows in them."""
    exact = {name: torch.tensor(values, dtype=torch.float64) for name, values in weights.items()}
    seen: dict[str, list[Tensor]] = {}
    for patch in patches:
        for name, values in _activations(graph, exact, patch):
            seen.setdefault(name, []).extend(values.flatten(2)[0].aminmax(dim=1))
    ranges = {}
    for name, extremes in seen.items():
        fraction, exponent = np.frexp(HEADROOM * np.stack(torch.stack(extremes).aminmax(dim=0)))
        ranges[name] = np.ldexp(np.rint(256 * fraction) / 256, exponent)
    # The pixels' own range is known, and drawn ones do not reach its ends.
    black_and_white = np.array([[[0] * 3, [255] * 3]], np.uint8)
    name, values = next(_activations(graph, exact, black_and_white))
    return ranges | {name: values[0, :, 0].T.numpy()}


def _activations(
    graph: GraphProto, weights: dict[str, Tensor], patch: NDArray[np.uint8]
) -> Iterator[tuple[str, Tensor]]:
    """The scaled pixels, and then the output of each layer. ONNX Runtime has no float64 Conv."""
    values = weights | {graph.input[0].name: torch.from_numpy(patch[None]).double()}
    for node in graph.node:
        if node.op_type in _POOLING:
            return
        if node.op_type != "Constant":
            values[node.output[0]] = _computed(node, *(values[name] for name in node.input))
        if node.op_type in (*_BODY, "Div"):
            yield node.output[0], values[node.output[0]]


def _computed(node: NodeProto, values: Tensor, *others: Any) -> Tensor:
    given = _attributes(node)
    window: dict[str, Any] = {
        "stride": given.get("strides"),
        "padding": given.get("pads", [0, 0])[:2],
    }
    pooling: dict[str, Any] = window | {"ceil_mode": bool(given.get("ceil_mode"))}
    match node.op_type:
        case "Conv":
            return functional.conv2d(values, *others, **window | {"dilation": given["dilations"]})
        case "MaxPool":
            return functional.max_pool2d(values, given["kernel_shape"], **pooling)
        case "AveragePool":
            pooling["count_include_pad"] = bool(given.get("count_include_pad"))
            return functional.avg_pool2d(values, given["kernel_shape"], **pooling)
        case "Transpose":
            return values.permute(given["perm"])
        case "Relu" | "Add" | "Sub" | "Div":
            return getattr(values, node.op_type.lower())(*others)
    return values


def _streams(graph: GraphProto) -> list[frozenset[str]]:
    """Sets of tensors that share their channels, from convolutions up to the next ones."""
    stream_of: dict[str, frozenset[str]] = {}
    for node in graph.node:
        if node.op_type in _BODY:
            joined = () if node.op_type == "Conv" else (stream_of[name] for name in node.input)
            stream = frozenset(node.output).union(*joined)
            stream_of |= dict.fromkeys(stream, stream)
    return list(dict.fromkeys(stream_of.values()))


def _even_out(graph: GraphProto, stream: frozenset[str], weights: Weights, ranges: Ranges) -> None:
    """Raise a stream's faint channels, and lower them again where they are read.

    All channels share 256 steps, so this halves the error. It goes only half the way, by the square
    root, since the weights that read them share theirs too.
    """
    peaks = np.max([ranges[name][1] for name in stream], axis=0)
    if np.median(peaks) <= 0:
        return
    shares = np.sqrt(np.maximum(peaks, np.median(peaks) / 2) / peaks.max()).astype(np.float32)
    ranges |= {name: ranges[name] / shares for name in stream}
    for place, node in enumerate(list(graph.node)):
        is_reading = bool(node.input) and node.input[0] in stream
        if node.op_type == "Conv" and node.output[0] in stream:
            weights |= {name: (weights[name].T / shares).T for name in node.input[1:]}
        if node.op_type == "Conv" and is_reading:
            weights[node.input[1]] = weights[node.input[1]] * shares[:, None, None]
        if node.op_type not in _BODY and is_reading:
            weights["shares"] = shares[:, None, None]
            lowering = helper.make_node("Mul", [node.input[0], "shares"], ["lowered"], "lowering")
            node.input[0] = "lowered"
            graph.node.insert(place, lowering)


def _attributes(node: NodeProto) -> dict[str, Any]:
    return {given.name: helper.get_attribute_value(given) for given in node.attribute}


CALIBRATION_PATCHES, TRIAL_PATCHES = 16, 8
# Of the trial patches' features to float32's, on average. Real tissue can lose twice as much.
LEAST_COSINE, SAFE_COSINE = 0.98, 0.995


def try_quantising(network: EncoderNetwork, identity: EncoderIdentity, size_px: int) -> Verdict:
    """The network in int8, if its features survive that."""
    if is_too_large(network):
        return Verdict(identity, None, "it is too large for one ONNX file")
    try:
        exact = export(_with_exact_norms(network), size_px)
    except (RuntimeError, TypeError, ValueError) as error:
        return Verdict(identity, None, f"it cannot be exported to ONNX ({first_line(error)})")
    if (model := _quantised(exact, size_px)) is None:
        return Verdict(identity, None, "it is neither a ResNet nor a transformer")
    patches, forward = drawn_tissue(TRIAL_PATCHES, size_px, seed=1), onnx_forward(model)
    features = np.vstack([forward(patch[None]) for patch in patches])
    cosine = cosines(features, network(torch.from_numpy(patches)).numpy()).mean()
    fault = f"its features keep a cosine of only {cosine:.3f}"
    if not cosine >= LEAST_COSINE:
        return Verdict(identity, None, f"{fault}, and need {LEAST_COSINE}")
    gain = seconds(onnx_forward(exact), patches) / seconds(forward, patches)
    return Verdict(identity, model, fault if cosine < SAFE_COSINE else "", gain)


def _quantised(exact: bytes, size_px: int) -> bytes | None:
    model = onnx.load_from_string(exact)
    if is_resnet(model):
        patches = drawn_tissue(CALIBRATION_PATCHES, size_px, seed=0)
        return quantised(model, patches).SerializeToString()
    if not any(node.op_type == "MatMul" for node in model.graph.node):
        return None
    # A transformer's few huge activations defeat fixed ranges, so each patch is given its own.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        quantize_dynamic(model, path, op_types_to_quantize=["MatMul"], per_channel=True)
        return path.read_bytes()


def _with_exact_norms(network: EncoderNetwork) -> EncoderNetwork:
    """The same network, with no square root left for torch, whose last bit may vary by CPU."""
    shared = {id(weight): weight for weight in network.parameters()}
    network = copy.deepcopy(network, shared)
    for norm in network.modules():
        if isinstance(norm, torch.nn.BatchNorm2d) and norm.affine and norm.running_var is not None:
            gain = norm.weight.numpy() / np.sqrt(norm.running_var.numpy() + np.float32(norm.eps))
            norm.weight = torch.nn.Parameter(torch.from_numpy(gain), requires_grad=False)
            norm.running_var, norm.eps = torch.full_like(norm.weight, 0.75), 0.25
    return network
