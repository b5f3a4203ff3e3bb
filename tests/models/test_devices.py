"""GPUs that torch cannot use. The driver's answers are stand-ins."""

import re

import pytest
import torch

import patchlight
from patchlight import InputError, devices as cuda
from patchlight.devices import Driver, Gpu, resolve_devices, why_unusable

V100, A100, L40, B200 = (
    Gpu("V100", (7, 0)),
    Gpu("A100", (8, 0)),
    Gpu("L40", (8, 9)),
    Gpu("B200", (10, 0)),
)
KERNELS = {
    "13.0": ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"],
    "12.6": ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"],
    "12.8": ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"],
    None: [],
}


@pytest.mark.parametrize(
    ("gpu", "driver", "build", "said"),
    [
        (L40, (13, 0), "13.0", []),
        (V100, (12, 2), "12.6", []),
        (V100, (13, 0), "13.0", ["no kernels for compute capability 7.0", "cu126"]),
        (V100, (12, 2), "13.0", ["serves only CUDA 12.2", "no kernels", "cu126", "TORCH_INDEX"]),
        (A100, (12, 4), "13.0", ["serves only CUDA 12.4", "580 or newer"]),
        (B200, (13, 0), "12.6", ["no kernels", "cu130"]),
        (B200, (12, 8), "12.6", ["no kernels", "2.7 to 2.11", "cu128"]),
        (B200, (12, 8), "13.0", ["serves only CUDA 12.8", "cu128", "580 or newer"]),
        (A100, (11, 8), "13.0", ["cu126", "525 or newer"]),
        (Gpu("K80", (3, 7)), (11, 4), "13.0", ["Use another GPU"]),
        (A100, (13, 0), None, ["has no CUDA", "cu130"]),
    ],
)
def test_each_cause_is_named_with_its_remedy(gpu, driver, build, said):
    why = why_unusable(gpu, Driver(driver, [gpu]), build, KERNELS[build])
    assert bool(why) == bool(said)
    assert all(words in why for words in said)


@pytest.mark.parametrize("build", KERNELS)
@pytest.mark.parametrize("driver", [(12, 8), (13, 0)])
@pytest.mark.parametrize("gpu", [V100, A100, L40, B200, Gpu("RTX 5090", (12, 0))])
def test_the_build_that_a_remedy_names_works(gpu, driver, build):
    why = why_unusable(gpu, Driver(driver, [gpu]), build, KERNELS[build])
    if why:
        named = re.search(r"CUDA (\S+) \(cu\d+\)", why)[1]
        assert why_unusable(gpu, Driver(driver, [gpu]), named, KERNELS[named]) == ""


@pytest.fixture
def node(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    flags = " ".join(KERNELS["13.0"])
    monkeypatch.setattr(torch._C, "_cuda_getArchFlags", lambda: flags, raising=False)
    return lambda driver: monkeypatch.setattr(cuda, "ask_driver", lambda: driver)


def test_an_old_driver_never_means_the_cpu_in_silence(node, caplog, tiny, tmp_path):
    node(Driver((12, 4), [A100]))
    assert resolve_devices("auto") == ["cpu"]
    assert "update the driver" in caplog.text
    with pytest.raises(InputError, match="update the driver"):
        resolve_devices("cuda")
    findings = patchlight.doctor(out=tmp_path, encoder=tiny["encoder"])
    assert any("update the driver" in finding.text and not finding.passed for finding in findings)


def test_only_the_gpus_that_work_are_used(node, caplog):
    node(Driver((13, 0), [V100, A100]))
    assert resolve_devices("cuda") == ["cuda:1"]
    assert "V100" in caplog.text


def test_a_gpu_that_is_not_there_is_refused():
    with pytest.raises(InputError, match="--gpus all"):
        resolve_devices("cuda:99")


def test_the_real_driver_agrees_with_torch():
    assert sum(not why for why in cuda.find_gpus().values()) == torch.cuda.device_count()
