from tests.simulated_gpu import device, simulated_gpu  # noqa: F401
