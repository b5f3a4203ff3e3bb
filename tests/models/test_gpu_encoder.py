"""The GPU back end. Its logic also runs on a CPU; cases on a GPU skip where there is none."""

import numpy as np
import pytest
import torch

from patchlight import InputError, StoppedError
from patchlight.models.devices import resolve_devices
from patchlight.models.encoders.gpu import GpuEncoder
from patchlight.models.encoders.load import load_encoder
from tests.slides import texture

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=needs_gpu)])


class Toy(torch.nn.Module):
    """The first pixel times `gain`, with room for `room` patches."""

    def __init__(self, gain=1.0, room=1000):
        super().__init__()
        self.register_buffer("gain", torch.tensor([[gain]]))
        self.room = room

    def forward(self, patches):
        assert patches.dtype == torch.uint8
        if len(patches) > self.room:
            raise torch.OutOfMemoryError
        return patches[:, 0, 0, :1].float() @ self.gain


def encoded(network, device, count=700):
    values = np.arange(count) % 256
    batches = np.array_split(
        np.tile(values[:, None, None, None], (1, 2, 2, 3)).astype(np.uint8), 50
    )
    return values, np.concatenate(
        list(GpuEncoder(network, None, device, "float16").encode(batches))
    )[:, 0]


@each_device
def test_patches_that_overflow_half_precision_are_done_again_in_full(device):
    values, found = encoded(Toy(gain=512.0), device)
    assert found.max() > 65_504
    assert np.array_equal(found, values * 512)


@each_device
def test_the_batch_shrinks_until_it_fits(device):
    assert np.array_equal(*encoded(Toy(room=20), device))
    with pytest.raises(StoppedError, match="no memory"):
        encoded(Toy(room=0), device)


@needs_gpu
def test_a_gpu_gives_the_cpus_features():
    patches = np.stack([texture(224, 224, seed=seed) for seed in range(8)])
    on_cpu, on_gpu = (
        torch.tensor(
            np.concatenate(list(load_encoder("resnet50-stage3", 224, device, 1).encode([patches])))
        )
        for device in ("cpu", "cuda:0")
    )
    assert torch.cosine_similarity(on_cpu, on_gpu).min() > 0.999


def test_a_gpu_that_is_not_there_is_refused():
    with pytest.raises(InputError, match="--gpus all"):
        resolve_devices("cuda:99")
