"""Quantising an encoder to int8. The result depends only on the weights, not on slide or machine.

A ResNet gets fixed activation ranges, calibrated on synthetic tissue. A transformer gets dynamic
ranges. `try_quantising` is the entry point.
"""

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

from patchlight.encoding.catalog import EncoderIdentity
from patchlight.encoding.encoder import Patches, cosines
from patchlight.encoding.network import EncoderNetwork
from patchlight.encoding.onnx_export import (
    ExportResult,
    as_input,
    cpu_seconds,
    export,
    is_too_large,
    onnx_forward,
)
from patchlight.encoding.synthetic_tissue import drawn_tissue
from patchlight.errors import first_line

CALIBRATION_PATCHES = 16
TRIAL_PATCHES = 8
# The mean cosine of the trial patches' features to float32's. Below the first the encoder is
# refused, and below the second the user is warned. Real tissue can lose twice as much.
LEAST_COSINE = 0.98
SAFE_COSINE = 0.995
# Ranges are widened by this factor. Real tissue has slightly larger activations than synthetic
# tissue, and clipping costs far more than rounding.
HEADROOM = 1.15

# The ONNX operators of a ResNet: its quantised body, the input's normalisation, and the last mean.
_BODY = ("Conv", "Relu", "Add", "MaxPool", "AveragePool")
_SCALING = ("Transpose", "Cast", "Sub", "Div")
_POOLING = ("ReduceMean", "GlobalAveragePool")
_LAYERS = {*_BODY, *_SCALING, *_POOLING, "Flatten", "Constant", "Identity"}

Weights = dict[str, NDArray]
# For each tensor: the lowest and the highest value of each channel, (2, channels).
Ranges = dict[str, NDArray]


def try_quantising(
    network: EncoderNetwork, identity: EncoderIdentity, size_px: int
) -> ExportResult:
    """The network in int8, if its features stay close enough to those in float32."""
    if is_too_large(network, size_px):
        return ExportResult(identity, None, "it is too large for one ONNX file")
    try:
        exact = export(_with_exact_norms(network), size_px)
    except (RuntimeError, TypeError, ValueError) as error:
        return ExportResult(identity, None, f"it cannot be exported to ONNX ({first_line(error)})")
    model = _quantise(exact, size_px)
    if model is None:
        return ExportResult(identity, None, "it is neither a ResNet nor a transformer")
    patches = as_input(drawn_tissue(TRIAL_PATCHES, size_px, seed=1), network.record)
    forward = onnx_forward(model)
    features = np.vstack([forward(patch[None]) for patch in patches])
    cosine = cosines(features, network(torch.from_numpy(patches)).numpy()).mean()
    problem = f"its features keep a cosine of only {cosine:.3f}"
    if np.isnan(cosine) or cosine < LEAST_COSINE:
        return ExportResult(identity, None, f"{problem}, and need {LEAST_COSINE}")
    speedup = cpu_seconds(onnx_forward(exact), patches) / cpu_seconds(forward, patches)
    return ExportResult(identity, model, problem if cosine < SAFE_COSINE else "", speedup)


def _with_exact_norms(network: EncoderNetwork) -> EncoderNetwork:
    """The same network, with the square roots of its batch norms computed by numpy.

    The last bit of torch's square root may vary by processor. The variance and eps that are left
    for torch add up to exactly 1.
    """
    shared = {id(weight): weight for weight in network.parameters()}
    network = copy.deepcopy(network, shared)
    for norm in network.modules():
        if isinstance(norm, torch.nn.BatchNorm2d) and norm.affine and norm.running_var is not None:
            gain = norm.weight.numpy() / np.sqrt(norm.running_var.numpy() + np.float32(norm.eps))
            norm.weight = torch.nn.Parameter(torch.from_numpy(gain), requires_grad=False)
            norm.running_var = torch.full_like(norm.weight, 0.75)
            norm.eps = 0.25
    return network


def _quantise(exact: bytes, size_px: int) -> bytes | None:
    """An exported ResNet or transformer in int8. Returns None for any other network."""
    model = onnx.load_from_string(exact)
    if is_resnet(model):
        patches = drawn_tissue(CALIBRATION_PATCHES, size_px, seed=0)
        return _quantise_resnet(model, patches).SerializeToString()
    if not any(node.op_type == "MatMul" for node in model.graph.node):
        return None
    # A transformer's few huge activations defeat fixed ranges, so each patch is given its own.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        quantize_dynamic(model, path, op_types_to_quantize=["MatMul"], per_channel=True)
        return path.read_bytes()


def is_resnet(model: ModelProto) -> bool:
    """Whether the model has only plain convolutions, ReLUs and sums, and then one mean."""
    kinds = [node.op_type for node in model.graph.node]
    is_grouped = any(_attributes(node).get("group", 1) > 1 for node in model.graph.node)
    is_pooled_once = sum(kind in _POOLING for kind in kinds) == 1
    has_resnet_layers = "Conv" in kinds and "Relu" in kinds and _LAYERS.issuperset(kinds)
    return has_resnet_layers and is_pooled_once and not is_grouped


def _quantise_resnet(model: ModelProto, patches: Patches) -> ModelProto:
    """A ResNet in int8, with ranges calibrated on these patches. It modifies `model`."""
    graph = model.graph
    weights = _take_weights(graph)
    ranges = _ranges(graph, weights, patches)
    for tensors in _streams(graph):
        _equalise_channels(graph, tensors, weights, ranges)
    for node in graph.node:
        # Store the colour statistics for each pixel. Broadcasting would be a tenth of a pass.
        if node.op_type in ("Sub", "Div"):
            weights[node.input[1]] = np.tile(weights[node.input[1]], patches.shape[1:3])
    for name, values in weights.items():
        graph.initializer.append(numpy_helper.from_array(values, name))
    limits = {}
    for name, (lowest, highest) in ranges.items():
        limits[name] = (np.float32(lowest.min()), np.float32(highest.max()))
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
    """Remove the weights from the graph, and return them under a new name for each layer.

    The exporter merges equal tensors, and each layer needs its own to be rescaled.
    """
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
    """The ranges of the activations on these patches.

    They are computed in float64 and rounded to 8 bits, so that the order in which a processor sums
    does not affect them.
    """
    exact = {name: torch.tensor(values, dtype=torch.float64) for name, values in weights.items()}
    seen: dict[str, list[Tensor]] = {}
    for patch in patches:
        for name, values in _activations(graph, exact, patch):
            seen.setdefault(name, []).extend(values.flatten(2)[0].aminmax(dim=1))
    ranges = {}
    for name, extremes in seen.items():
        lowest_and_highest = np.stack(torch.stack(extremes).aminmax(dim=0))
        fraction, exponent = np.frexp(HEADROOM * lowest_and_highest)
        ranges[name] = np.ldexp(np.rint(256 * fraction) / 256, exponent)
    # The input's range is from black to white, which synthetic tissue does not reach.
    black_and_white = np.array([[[0, 0, 0], [255, 255, 255]]], np.uint8)
    name, values = next(_activations(graph, exact, black_and_white))
    return ranges | {name: values[0, :, 0].T.numpy()}


def _activations(
    graph: GraphProto, weights: dict[str, Tensor], patch: NDArray[np.uint8]
) -> Iterator[tuple[str, Tensor]]:
    """Yield the normalised pixels and each layer's output. ONNX Runtime has no float64 Conv."""
    values = weights | {graph.input[0].name: torch.from_numpy(patch[None]).double()}
    for node in graph.node:
        if node.op_type in _POOLING:
            return
        if node.op_type != "Constant":
            values[node.output[0]] = _run_node(node, *(values[name] for name in node.input))
        if node.op_type in (*_BODY, "Div"):
            yield node.output[0], values[node.output[0]]


def _run_node(node: NodeProto, values: Tensor, *others: Any) -> Tensor:
    """One ONNX node's output, computed by torch."""
    attributes = _attributes(node)
    window: dict[str, Any] = {
        "stride": attributes.get("strides"),
        "padding": attributes.get("pads", [0, 0])[:2],
    }
    pooling: dict[str, Any] = window | {"ceil_mode": bool(attributes.get("ceil_mode"))}
    match node.op_type:
        case "Conv":
            window["dilation"] = attributes["dilations"]
            return functional.conv2d(values, *others, **window)
        case "MaxPool":
            return functional.max_pool2d(values, attributes["kernel_shape"], **pooling)
        case "AveragePool":
            pooling["count_include_pad"] = bool(attributes.get("count_include_pad"))
            return functional.avg_pool2d(values, attributes["kernel_shape"], **pooling)
        case "Transpose":
            return values.permute(attributes["perm"])
        case "Relu":
            return values.relu()
        case "Add":
            return values.add(*others)
        case "Sub":
            return values.sub(*others)
        case "Div":
            return values.div(*others)
    return values


def _streams(graph: GraphProto) -> list[frozenset[str]]:
    """Sets of tensors that share their channels.

    A convolution begins a stream. Any other layer joins the streams of its inputs.
    """
    stream_of: dict[str, frozenset[str]] = {}
    for node in graph.node:
        if node.op_type not in _BODY:
            continue
        stream = frozenset(node.output)
        if node.op_type != "Conv":
            for name in node.input:
                stream |= stream_of[name]
        for name in stream:
            stream_of[name] = stream
    return list(dict.fromkeys(stream_of.values()))


def _equalise_channels(
    graph: GraphProto, stream: frozenset[str], weights: Weights, ranges: Ranges
) -> None:
    """Scale up a stream's weak channels, and scale them down again in the layers that read them.

    All channels of a tensor share 256 levels, so this halves the error. The scale is only the
    square root of what would make the channels equal, because the weights that read them also
    share their levels.
    """
    peaks = np.max([ranges[name][1] for name in stream], axis=0)
    if np.median(peaks) <= 0:
        return
    shares = np.sqrt(np.maximum(peaks, np.median(peaks) / 2) / peaks.max()).astype(np.float32)
    for name in stream:
        ranges[name] = ranges[name] / shares
    for place, node in enumerate(list(graph.node)):
        is_reading = bool(node.input) and node.input[0] in stream
        if node.op_type == "Conv" and node.output[0] in stream:
            for name in node.input[1:]:  # The kernel and the bias.
                weights[name] = (weights[name].T / shares).T
        if node.op_type == "Conv" and is_reading:
            weights[node.input[1]] = weights[node.input[1]] * shares[:, None, None]
        if node.op_type not in _BODY and is_reading:
            # The final mean has no weights to take the scale, so a product goes before it.
            weights["shares"] = shares[:, None, None]
            lowering = helper.make_node("Mul", [node.input[0], "shares"], ["lowered"], "lowering")
            node.input[0] = "lowered"
            graph.node.insert(place, lowering)


def _attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
