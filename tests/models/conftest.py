import pytest

from tests.models.simulated_gpu import DEVICES, SimulatedGpu, reaching


@pytest.fixture
def simulated_gpu(monkeypatch):
    with SimulatedGpu().installed(monkeypatch) as gpu:
        yield gpu


@pytest.fixture(params=DEVICES)
def device(request):
    with reaching(request.param):
        yield request.param
