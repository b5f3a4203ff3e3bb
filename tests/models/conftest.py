import pytest
import torch

from tests.models.simulated_gpu import SimulatedGpu


@pytest.fixture
def simulated_gpu(monkeypatch):
    with SimulatedGpu().installed(monkeypatch) as gpu:
        yield gpu


@pytest.fixture(params=["cpu", "cuda:0"])
def device(request):
    """The CPU, and then a GPU: the real one, or else a simulation."""
    if request.param != "cpu" and not torch.cuda.is_available():
        request.getfixturevalue("simulated_gpu")
    return request.param
