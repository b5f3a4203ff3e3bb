"""Models at hf-hub: addresses, fetched by the real library from a stand-in hub on localhost."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import constants

import patchlight
from patchlight import InputError
from patchlight.cli.app import execute
from patchlight.pipeline.named_model import open_model
from tests.cohorts import by_slide
from tests.stand_in_hub import StandInHub

ADDRESS = "hf-hub:lab/model"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The hub of this process, which has imported the library already, and of its children."""
    server = StandInHub()
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_TOKEN", "made-up")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setattr("time.sleep", lambda _: None)  # The library waits before it retries.
    yield server
    server.stop()


def publish(hub, trained, tmp_path, encoder=None, slide_encoder=None, **fields):
    """Publish the trained model, with other values in its model.json."""
    folder = shutil.copytree(trained / "model", tmp_path / "upload", dirs_exist_ok=True)
    info = json.loads((folder / "model.json").read_text()) | fields
    if encoder:
        info["origin"]["recipe"]["encoder"] = encoder
    if slide_encoder:
        hashes = {"revision": "", "weights_sha256": "", "code_sha256": "", "dimensions": 96}
        info["origin"]["recipe"]["slide_encoder"] = {"name": slide_encoder} | hashes
    (folder / "model.json").write_text(json.dumps(info))
    (folder / "authors_code.py").write_text("raise SystemExit('imported')")
    return hub.publish("lab/model", folder)


def test_three_lines_in_a_new_process_fetch_a_model_and_its_encoder(
    hub, trained, tiny, predicted, new_cohort, tmp_path
):
    hub.publish("lab/encoder", shutil.copytree(tiny["encoder"], tmp_path / "encoder"))
    publish(hub, trained, tmp_path, encoder="hf-hub:lab/encoder")
    program = (
        "import patchlight\n"
        f"model = patchlight.load_model('{ADDRESS}', workers=1)\n"
        "print(model.predict('s21.tiff')['p_tumor'])"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output(
        [sys.executable, "-c", program], cwd=new_cohort / "slides", env=environment
    )
    expected = by_slide(predicted / "predictions.csv")["s21"]["p_tumor"]
    assert float(printed) == pytest.approx(float(expected), abs=1e-7)
    fetched = {line.rpartition("/")[2] for line in hub.requests if "lab/model" in line}
    assert fetched == {"model.json", "weights.safetensors"}


def test_predict_calibrate_and_evaluate(hub, trained, predicted, new_cohort, tmp_path):
    publish(hub, trained, tmp_path)
    out = tmp_path / "out"
    assert execute(["predict", ADDRESS, str(predicted), f"--out={out}", "--workers=1"]) == 0
    assert by_slide(out / "predictions.csv") == by_slide(predicted / "predictions.csv")

    patchlight.calibrate(ADDRESS, out=tmp_path / "aimed", threshold=0.3)
    card = (tmp_path / "aimed" / "model" / "README.md").read_text()
    assert "0.3 for tumor" in card
    assert "| AUROC |" in card

    shutil.rmtree(tmp_path / "hub")
    hub.requests.clear()
    result = patchlight.evaluate(out, labels=new_cohort / "labels.csv")
    assert result.metrics["slide"]["auroc"] == 1
    assert not hub.requests


def test_submit_gives_its_jobs_the_commit_that_it_found(hub, trained, tiny, new_cohort, tmp_path):
    commit = publish(hub, trained, tmp_path)
    out = tmp_path / "out"
    options = {"predict": ADDRESS, "out": out, "dry_run": True, "workers": 1}
    with pytest.raises(InputError, match="never chooses a file"):
        patchlight.submit(new_cohort / "slides", **options)
    patchlight.submit(new_cohort / "slides", encoder=tiny["encoder"], **options)
    (job,) = (out / "slurm").glob("*.sbatch")
    assert f"snapshots/{commit}" in job.read_text()


def test_a_list_of_slides_is_refused_and_a_list_of_feature_rows_is_not(trained):
    model = patchlight.load_model(trained)
    bag = patchlight.read_features(trained, "s01")
    for slides in (["s01.tiff"], (trained, trained), [bag]):
        with pytest.raises(InputError, match="takes one slide"):
            model.predict(slides)
    assert model.predict(bag.features) == model.predict(list(bag.features))


def test_a_branch_is_followed_and_a_commit_or_tag_stays(hub, trained, tmp_path):
    first = publish(hub, trained, tmp_path, slides=1)
    hub.publish("lab/model", tmp_path / "upload", revision="refs/pr/1")
    assert open_model(ADDRESS)[1].slides == 1
    publish(hub, trained, tmp_path, slides=2)
    assert open_model(ADDRESS)[1].slides == 2
    assert open_model(f"{ADDRESS}@refs/pr/1")[1].slides == 1
    hub.requests.clear()
    assert open_model(f"{ADDRESS}@{first}")[1].slides == 1
    assert not hub.requests


@pytest.mark.parametrize("how", ["offline", "unreachable"])
def test_without_the_hub_the_cache_is_used(hub, trained, tmp_path, monkeypatch, how):
    publish(hub, trained, tmp_path)
    open_model(ADDRESS)
    if how == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        hub.stop()
    assert patchlight.load_model(ADDRESS).outputs == ("normal", "tumor")
    patchlight.calibrate(ADDRESS, out=tmp_path / "aimed", threshold=0.3)
    with pytest.raises(InputError, match="hf download lab/other"):
        open_model("hf-hub:lab/other")


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf-hub:lab/absent", "Check the repository's name"),
        (f"{ADDRESS}@v9", "no such branch, tag or commit"),
        ("hf-hub:lab/encoder", "has no model.json"),
        ("hf-hub:model", "Write hf-hub:OWNER/REPO"),
        (f"{ADDRESS}@", "Write hf-hub:OWNER/REPO"),
        (f"{ADDRESS}@../../x", "Write hf-hub:OWNER/REPO"),
    ],
)
def test_a_wrong_address_is_explained(hub, trained, tiny, tmp_path, address, message):
    publish(hub, trained, tmp_path)
    hub.publish("lab/encoder", shutil.copytree(tiny["encoder"], tmp_path / "encoder"))
    with pytest.raises(InputError, match=message):
        patchlight.predict(address, tmp_path, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_authors_path_is_not_read_although_it_exists_here(
    hub, trained, tiny, cohort, new_cohort, tmp_path
):
    publish(hub, trained, tmp_path)
    slide = new_cohort / "slides" / "s21.tiff"
    calibrated = patchlight.calibrate(ADDRESS, out=tmp_path / "aimed", threshold=0.3).folder
    for name in (ADDRESS, open_model(ADDRESS)[0], calibrated):
        with pytest.raises(InputError, match="never chooses a file"):
            patchlight.predict(name, slide, out=tmp_path / "out")
        with pytest.raises(InputError, match="never chooses a file"):
            patchlight.calibrate(name, slide, labels=cohort / "labels.csv", out=tmp_path / "out")
        with pytest.raises(InputError, match="never chooses a file"):
            patchlight.load_model(name).predict(slide)
    model = patchlight.load_model(ADDRESS, encoder=tiny["encoder"], workers=1)
    assert model.predict(slide)["prediction"] == "tumor"


@pytest.mark.parametrize(
    ("stored", "named"),
    [
        ("uni=/authors/uni.bin", "uni"),
        ("/authors/MahmoodLab_UNI", "uni"),
        ("resnet18.a1_in1k=/authors/weights.bin", "resnet18.a1_in1k"),
        ("weights.bin=/authors/weights.bin", "unpublished"),
        ("hf-hub:lab/encoder@../../authors", "unpublished"),
    ],
)
def test_a_local_copy_of_a_published_encoder_means_the_published_one(
    hub, trained, tmp_path, stored, named
):
    publish(hub, trained, tmp_path, encoder=stored, slide_encoder="titan=/authors/titan")
    settings = open_model(ADDRESS)[1].origin.recipe.settings()
    assert (settings["encoder"], settings["slide_encoder"]) == (named, "titan")


@pytest.mark.parametrize(
    "fields",
    [
        {"encoder": "authors_code:build"},
        {"encoder": "uni", "slide_encoder": "authors_code:build"},
        {"model": "authors_code:Model", "folds": []},
    ],
)
def test_no_code_is_imported(hub, trained, new_cohort, tmp_path, monkeypatch, fields):
    publish(hub, trained, tmp_path, **fields)
    monkeypatch.chdir(tmp_path / "upload")
    with pytest.raises(InputError, match="never imports"):
        patchlight.load_model(ADDRESS).predict(new_cohort / "slides" / "s21.tiff")
