"""From an encoder's name to one that is ready on a device."""

import logging

from patchlight.devices import resolve_devices
from patchlight.encoding.catalog import EncoderIdentity
from patchlight.encoding.cpu import CpuEncoder
from patchlight.encoding.encoder import Encoder, Precision
from patchlight.encoding.weights import find_weights

log = logging.getLogger(__name__)


def encoding_devices(device: str, precision: Precision) -> list[str]:
    """The devices that encode. int8 features must match exactly, and only a CPU computes them."""
    devices = resolve_devices(device)
    if precision == "int8" and devices != ["cpu"]:
        log.warning("int8 is encoded on the CPUs. To use the GPU, choose --precision auto.")
        return ["cpu"]
    return devices


def load_encoder(
    name: str,
    size_px: int,
    device: str,
    cpus: int,
    precision: Precision = "auto",
    earlier: EncoderIdentity | None = None,
) -> Encoder:
    """Load an encoder onto a device.

    `earlier` is the encoder of existing features, if the new features must match them.
    """
    weights = find_weights(name).as_in(earlier)
    if device == "cpu":
        return CpuEncoder(weights, size_px, cpus, precision)

    import torch

    from patchlight.encoding.gpu import GpuEncoder
    from patchlight.encoding.network import build_network

    # The slide readers need the CPUs.
    torch.set_num_threads(1)
    network, identity = build_network(weights, size_px)
    return GpuEncoder(network, identity, device, precision)
