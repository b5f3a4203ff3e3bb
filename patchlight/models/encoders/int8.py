"""An encoder in 8-bit integers. It depends on the weights alone: on no slide, and on no machine."""

import copy
import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch
from onnxruntime.quantization import quantize_dynamic

from patchlight.errors import first_line
from patchlight.models.encoders import int8_resnet
from patchlight.models.encoders.catalog import EncoderIdentity
from patchlight.models.encoders.drawn_tissue import drawn_tissue
from patchlight.models.encoders.encoder import cosines
from patchlight.models.encoders.network import EncoderNetwork
from patchlight.models.encoders.onnx_export import (
    Verdict,
    export,
    is_too_large,
    onnx_forward,
    seconds,
)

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
    if int8_resnet.is_resnet(model):
        patches = drawn_tissue(CALIBRATION_PATCHES, size_px, seed=0)
        return int8_resnet.quantised(model, patches).SerializeToString()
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
