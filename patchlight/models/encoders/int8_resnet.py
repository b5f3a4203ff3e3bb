"""Quantising a ResNet with fixed ranges, so that it stays in integers from end to end."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorsData
from torch import Tensor
from torch.nn import functional

from patchlight.models.encoders.encoder import Patches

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
