"""The GPU back end. Its logic also runs on a CPU; cases on a GPU skip where there is none."""

import numpy as np
import pytest
import torch

from patchlight import StoppedError
from patchlight.models.encoders import gpu
from patchlight.models.encoders.encoder import are_alike
from patchlight.models.encoders.gpu import GpuEncoder
from patchlight.models.encoders.network import build_network
from patchlight.models.encoders.weights import find_weights
from tests.slides import texture

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=needs_gpu)])


class Toy(torch.nn.Module):
    """The first pixel times `gain`, with room for `room` patches."""

    def __init__(self, gain=1.0, room=1000, error=torch.OutOfMemoryError):
        super().__init__()
        self.register_buffer("gain", torch.tensor([[gain]]))
        self.room, self.error = room, error

    def forward(self, patches):
        assert patches.dtype == torch.uint8
        if len(patches) > self.room:
            raise self.error
        return patches[:, 0, 0, :1].float() @ self.gain


def encoded(network, device, count=700):
    return encoded_by(GpuEncoder(network, None, device, "auto"), count)


def encoded_by(encoder, count=700):
    values = np.arange(count) % 256
    patches = np.tile(values[:, None, None, None], (1, 2, 2, 3)).astype(np.uint8)
    return values, np.concatenate(list(encoder.encode(np.array_split(patches, 50))))[:, 0]


@each_device
def test_patches_that_overflow_half_precision_are_done_again_in_full(device):
    values, found = encoded(Toy(gain=512.0), device)
    assert found.max() > 65_504
    assert np.array_equal(found, values * 512)


@each_device
@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("Unable to find a valid cuDNN algorithm to run convolution"),
    ],
)
def test_the_batch_shrinks_until_it_fits(device, error):
    assert np.array_equal(*encoded(Toy(room=20, error=error), device))
    with pytest.raises(StoppedError, match="no memory"):
        encoded(Toy(room=0, error=error), device)


@each_device
def test_a_halved_batch_grows_back(device, monkeypatch):
    monkeypatch.setattr(gpu, "PASSES_BEFORE_GROWING", 2)
    encoder = GpuEncoder(Toy(room=100), None, device, "auto")
    assert np.array_equal(*encoded_by(encoder))
    assert encoder.batch_size < gpu.BATCH_SIZE
    encoder._network.room = 1000
    assert np.array_equal(*encoded_by(encoder, 20_000))
    assert encoder.batch_size == gpu.BATCH_SIZE


@each_device
def test_any_other_error_stops_with_its_own_text(device):
    with pytest.raises(StoppedError, match="illegal memory access"):
        encoded(Toy(room=0, error=RuntimeError("CUDA error: an illegal memory access")), device)


@pytest.mark.parametrize("compiled", ["right", "wrong", "fails"])
def test_compiling_is_kept_only_if_it_works_and_gives_the_same(compiled, monkeypatch):
    calls = []

    def stand_in(network, **_):
        def forward(patches):
            calls.append(1 / (compiled != "fails"))
            return network(patches) * (-1 if compiled == "wrong" else 1)

        return forward

    monkeypatch.setattr(torch, "compile", stand_in)
    monkeypatch.setattr(gpu, "COMPILE_AFTER_S", 0)
    monkeypatch.setattr(gpu, "COMPILED_MUST_WIN_BY", 0)
    assert np.array_equal(*encoded(Toy(), "cpu", 4 * gpu.BATCH_SIZE))
    assert len(calls) == {"right": 6, "wrong": 3, "fails": 0}[compiled]


@each_device
@pytest.mark.parametrize("precision", ["auto", "bfloat16", "float32"])
def test_each_precision_gives_the_cpus_features(make_encoder, device, precision):
    patches = np.stack([texture(32, 32, seed=seed) for seed in range(8)])
    network, identity = build_network(find_weights(make_encoder(0)), 32)
    encoder = GpuEncoder(network, identity, device, precision)
    (features,) = encoder.encode([patches])
    assert are_alike(features, network(torch.from_numpy(patches)).numpy())
    assert encoder.precision == precision.replace("auto", "float16")
    weight = next(parameter for parameter in encoder._network.parameters() if parameter.ndim == 4)
    assert weight.dtype == getattr(torch, encoder.precision)
    assert weight.is_contiguous(memory_format=torch.channels_last)
