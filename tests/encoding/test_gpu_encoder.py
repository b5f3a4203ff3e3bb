"""The GPU back end, on the CPU and on a GPU, which is simulated where there is none."""

from functools import partial

import numpy as np
import pytest
import torch

from patchlight import StoppedError
from patchlight.encoding import gpu
from patchlight.encoding.encoder import are_alike
from patchlight.encoding.gpu import GpuEncoder
from patchlight.encoding.network import build_network
from patchlight.encoding.slide_encoder import SlideEncoder
from patchlight.encoding.stain import random_stain
from patchlight.encoding.weights import find_weights
from tests.pipeline.extraction.test_slide_encoders import WIDTH, write_repository
from tests.slides import texture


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


def test_patches_that_overflow_half_precision_are_done_again_in_full(device):
    values, found = encoded(Toy(gain=512.0), device)
    assert found.max() > 65_504
    assert np.array_equal(found, values * 512)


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


def test_a_halved_batch_grows_back(device, monkeypatch):
    monkeypatch.setattr(gpu, "PASSES_BEFORE_GROWING", 2)
    encoder = GpuEncoder(Toy(room=100), None, device, "auto")
    assert np.array_equal(*encoded_by(encoder))
    assert encoder.batch_size < gpu.BATCH_SIZE
    encoder._network.room = 1000
    assert np.array_equal(*encoded_by(encoder, 20_000))
    assert encoder.batch_size == gpu.BATCH_SIZE


def test_any_other_error_stops_with_its_own_text(device):
    with pytest.raises(StoppedError, match="illegal memory access"):
        encoded(Toy(room=0, error=RuntimeError("CUDA error: an illegal memory access")), device)


@pytest.fixture
def compile_with(monkeypatch, caplog):
    """Has the real torch.compile use a back end, from the first batch on."""
    caplog.set_level("INFO")
    monkeypatch.setattr(gpu, "COMPILE_AFTER_S", 0)
    monkeypatch.setattr(gpu, "COMPILED_MUST_WIN_BY", 0)
    yield lambda name: monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=name))
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("compiled", "passes", "said"),
    [("right", 6, "times as fast"), ("wrong", 3, "changes its features"), ("fails", 0, "not comp")],
)
def test_compiling_is_kept_only_if_it_works_and_gives_the_same(
    compiled, passes, said, compile_with, caplog
):
    calls = []

    def back_end(graph, examples):
        if compiled == "fails":
            raise FileNotFoundError("gcc")

        def forward(*inputs):
            calls.append(compiled)
            return [-part if compiled == "wrong" else part for part in graph(*inputs)]

        return forward

    compile_with(back_end)
    assert np.array_equal(*encoded(Toy(), "cpu", 4 * gpu.BATCH_SIZE))
    assert len(calls) == passes
    assert said in caplog.text


needs_kernels = pytest.mark.skipif(not torch.cuda.is_available(), reason="Triton needs a real GPU")


@pytest.mark.parametrize(
    ("where", "back_end"),
    [("cpu", "aot_eager"), pytest.param("cuda:0", "inductor", marks=needs_kernels)],
)
def test_a_real_encoder_compiles(where, back_end, make_encoder, compile_with, caplog):
    compile_with(back_end)
    patches = np.stack([texture(32, 32, seed=seed) for seed in range(4)] * 150)
    network, identity = build_network(find_weights(make_encoder(0)), 32)
    features = GpuEncoder(network, identity, where, "float32").encode([patches])
    assert are_alike(np.vstack(list(features)), network(torch.from_numpy(patches)).numpy())
    assert "times as fast" in caplog.text


def test_restaining_on_the_device_gives_what_it_does_on_the_cpu(device):
    patches = np.stack([texture(8, 8, seed=seed) for seed in range(5)])
    stain = random_stain(np.random.default_rng(0), (240, 240, 240))
    (features,) = GpuEncoder(Toy(), None, device, "auto").encode([patches], [None, stain])
    expected = np.stack([copy[:, 0, 0, 0] for copy in (patches, stain.on_cpu(patches))], axis=1)
    np.testing.assert_allclose(features, expected, atol=1)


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


def test_a_slide_encoder_runs_on_the_device(device, tmp_path):
    write_repository(tmp_path / "titan", "titan")
    encoder = SlideEncoder(f"titan={tmp_path / 'titan'}", is_trusted=True)
    slide = np.ones((3, WIDTH), np.float32), 512 * np.array([(0, 0), (1, 0), (4, 2)]), 512
    expected = encoder.encode(*slide)
    encoder.move_to(device)
    np.testing.assert_allclose(encoder.encode(*slide), expected, atol=1e-3)
