import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

import patchlight
from tests import slides
from tests.cohorts import write_csv, write_slides

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _quick_and_private(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATCHLIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr("patchlight.pipeline.prediction.arrivals.QUIET_S", 0.0)
        yield


@pytest.fixture(scope="session")
def data():
    if "PATCHLIGHT_DATA" not in os.environ:
        pytest.skip("PATCHLIGHT_DATA is not set")
    folder = Path(os.environ["PATCHLIGHT_DATA"])
    assert folder.is_dir(), f"PATCHLIGHT_DATA is {folder}, which is no folder."
    return folder


@pytest.fixture(scope="session")
def make_encoder(tmp_path_factory):
    """A folder with a tiny timm model of random weights, as timm would save it."""

    def make(seed, mean=0.5):
        import safetensors.torch
        import timm
        import torch

        folder = tmp_path_factory.mktemp("encoder")
        torch.manual_seed(seed)
        model = timm.create_model("test_resnet", num_classes=0, zero_init_last=False)
        safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
        scaling = {"mean": [mean] * 3, "std": [0.25] * 3}
        config = {"architecture": "test_resnet", "pretrained_cfg": scaling}
        (folder / "config.json").write_text(json.dumps(config))
        return str(folder)

    return make


@pytest.fixture(scope="session")
def tiny(make_encoder):
    """Settings that extract in a moment. A patch is 64 level-0 pixels of a 0.5 µm slide."""
    return {"encoder": make_encoder(0), "patch_size": 32, "mpp": 1.0, "workers": 1, "device": "cpu"}


@pytest.fixture(scope="session")
def tiny_flags(tiny):
    return [f"--{name.replace('_', '-')}={value}" for name, value in tiny.items()]


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    return write_slides(tmp_path_factory.mktemp("cohort"), 12)


@pytest.fixture(scope="session")
def new_cohort(tmp_path_factory):
    return write_slides(tmp_path_factory.mktemp("new"), 4, first=20)


@pytest.fixture(scope="session")
def trained(cohort, tiny, tmp_path_factory):
    """The output folder of `run`. A test that writes to it takes `trained_copy`."""
    out = tmp_path_factory.mktemp("trained")
    patchlight.run(cohort / "slides", labels=cohort / "labels.csv", out=out, folds=3, **tiny)
    return out


@pytest.fixture
def trained_copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "moved run")


@pytest.fixture(scope="session")
def predicted(trained, new_cohort, tmp_path_factory):
    out = tmp_path_factory.mktemp("predicted")
    patchlight.predict(trained, new_cohort / "slides", out=out, workers=1, device="cpu")
    return out


@pytest.fixture(scope="session")
def awkward(tmp_path_factory, tiny):
    """A run, in out/, on slides with a patient's identity inside and names that look like code."""
    folder, rows = tmp_path_factory.mktemp("awkward"), []
    names = [
        "=1+1",
        "<img src=x onerror=alert(1)>",
        "S 12 #3 é?",
        "{z}%41&amp;",
        'it\'s "so"',
        "007",
    ]
    label = np.full((300, 300, 3), slides.LANDMARK, np.uint8)
    header = f"|MPP = 0.5|Filename = {slides.MARKER}"
    for index, name in enumerate(names):
        pixels = slides.scene(tumour=index % 2, seed=index)
        slides.write_svs(folder / "slides" / f"{name}.svs", pixels, header, label=label)
        classes = ("@none $1$", "</script><img src=x onerror=alert(2)>")
        rows.append({"slide": name, "patient": f"={index}", "label": classes[index % 2]})
    (folder / "slides" / "garbage.svs").symlink_to(folder / "nowhere")
    labels = write_csv(folder / "labels.csv", rows)
    patchlight.run(
        folder / "slides", labels=labels, out=folder / "out", folds=3, positive=classes[1], **tiny
    )
    return folder


@pytest.fixture(scope="session")
def large_result(trained, tmp_path_factory):
    """The prediction of a slide of 6,144 × 4,096 px, whose lesion's left edge is at x = 5,120."""
    folder = tmp_path_factory.mktemp("large")
    pixels = np.tile(slides.texture(2048, 2048), (2, 3, 1))
    pixels[:256] = slides.GLASS
    pixels[2816:3200, 5120:5504] = slides.texture(384, 384, slides.PURPLE)
    slides.write_tiff(folder / "large.tiff", pixels, downsamples=(1, 4, 16))
    patchlight.predict(trained, folder / "large.tiff", out=folder / "out", workers=1, device="cpu")
    return folder / "out"
