"""Running `calibrate` again in its output folder."""

import shutil

import numpy as np
import pytest

import patchlight
from patchlight import InputError
from patchlight.store.model_info import find_model
from tests.cohorts import bag, snapshot, train, write_bags, write_csv, write_slides


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_bags(folder, 30)
    return train(folder, heatmaps="none").folder


@pytest.fixture
def lab(tmp_path):
    """The rows of another lab's table. Its features, in bags/, are shifted."""
    (tmp_path / "bags").mkdir()
    rows = []
    for index in range(16):
        np.save(tmp_path / "bags" / f"n{index}.npy", bag(index % 2, 100 + index) + 1.5)
        label = ("normal", "tumor")[index % 2]
        rows.append({"slide": f"n{index}", "patient": f"q{index}", "label": label})
    return rows


def calibrate(model, folder, rows, **settings):
    labels = write_csv(folder / "lab.csv", rows)
    return patchlight.calibrate(
        model, folder / "bags", labels=labels, out=folder / "out", workers=1, **settings
    )


def test_slides_that_failed_are_added_when_the_command_is_repeated(trained, tmp_path):
    lab = write_slides(tmp_path / "lab", 10, first=40)
    slide = lab / "slides" / "s41.tiff"
    intact = slide.read_bytes()
    slide.write_bytes(intact[:100])
    options = {"labels": lab / "labels.csv", "sensitivity": 0.5, "workers": 1}
    out = tmp_path / "out"
    assert list(patchlight.calibrate(trained, lab / "slides", out=out, **options).failed) == ["s41"]
    assert find_model(out)[1].lab.slides == 9

    slide.write_bytes(intact)
    assert not patchlight.calibrate(trained, lab / "slides", out=out, **options).failed
    patchlight.calibrate(trained, out / "calibration", out=tmp_path / "at once", **options)
    assert find_model(out)[1].lab.slides == 10
    assert find_model(out)[1] == find_model(tmp_path / "at once")[1]
    assert "10 slides of another lab" in (out / "model" / "README.md").read_text("utf-8")


def test_another_request_or_fewer_slides_are_refused_with_the_cause(model, lab, tmp_path):
    calibrate(model, tmp_path, lab[:14])
    calibrate(model, tmp_path, lab)
    before = snapshot(tmp_path / "out")
    calibrate(model, tmp_path, lab)
    with pytest.raises(InputError, match="another operating point"):
        calibrate(model, tmp_path, lab, sensitivity=0.8)
    with pytest.raises(InputError, match=r"another file, patient or label: n0\."):
        calibrate(model, tmp_path, [lab[0] | {"label": "tumor"}, *lab[1:]])
    (tmp_path / "bags" / "n3.npy").write_bytes(b"damaged")
    with pytest.raises(InputError, match=r"now left out.*: n3\."):
        calibrate(model, tmp_path, lab)
    assert snapshot(tmp_path / "out") == before
    calibrate(model, tmp_path, lab, overwrite=True)
    assert find_model(tmp_path / "out")[1].lab.slides == 15


@pytest.mark.parametrize("lost", ["model.json", "weights.safetensors", "README.md", "."])
def test_what_is_lost_of_the_model_comes_back(model, lab, tmp_path, lost):
    folder = calibrate(model, tmp_path, lab).folder / "model"
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    if lost == ".":
        shutil.rmtree(folder)
    else:
        (folder / lost).write_bytes(b"")
    calibrate(model, tmp_path, lab)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def test_peoples_files_and_their_card_outlive_the_model(model, lab, tmp_path):
    folder = calibrate(model, tmp_path, lab[:14]).folder / "model"
    (folder / "LICENSE").write_text("Ours")
    (folder / "README.md").write_text("Our card")
    calibrate(model, tmp_path, lab[:14])
    assert (folder / "README.md").read_text() == "Our card"
    calibrate(model, tmp_path, lab)
    assert (folder / "LICENSE").read_text() == "Ours"
    assert (folder / "README.earlier-1.md").read_text() == "Our card"
    assert find_model(folder)[1].model_id in (folder / "README.md").read_text("utf-8")
