"""`status` on the folders of the commands that train and predict nothing themselves."""

import shutil

import pytest

import patchlight
from patchlight import InputError
from patchlight.cli.app import execute


def test_a_calibration_counts_its_slides_and_tells_of_its_model(trained, new_cohort, tmp_path):
    slides = shutil.copytree(new_cohort / "slides", tmp_path / "slides")
    (slides / "s20.tiff").write_text("no slide")
    out = tmp_path / "out"
    with pytest.raises(InputError):  # Three slides are too few.
        patchlight.calibrate(trained, slides, labels=new_cohort / "labels.csv", out=out, workers=1)
    status = patchlight.status(out)
    assert (status.counts["done"], list(status.failed)) == (3, ["s20"])
    assert ["unfinished" in note for note in status.notes] == [True]


def test_a_calibration_without_slides_is_checked_for_damage(trained, tmp_path, caplog):
    caplog.set_level("INFO")
    patchlight.calibrate(trained, out=tmp_path, threshold=0.3)
    assert patchlight.status(tmp_path).notes == []
    assert "Nothing in it is unfinished" in caplog.text
    (tmp_path / "model" / "weights.safetensors").write_bytes(b"")
    assert ["model is damaged" in note for note in patchlight.status(tmp_path).notes] == [True]
    shutil.rmtree(tmp_path / "model")
    patchlight.calibrate(trained, out=tmp_path, threshold=0.3)
    assert patchlight.status(tmp_path).notes == []


def test_an_exploration_has_the_counts_that_explore_gave(trained, tmp_path):
    features = shutil.copytree(trained / "features", tmp_path / "features")
    (features / "s03.h5").write_text("no features")
    out = tmp_path / "out"
    explored = patchlight.explore(features, out=out, workers=1)
    patchlight.similar(features, slide="s01", out=out, workers=1)
    status = patchlight.status(out)
    assert (status.counts, list(status.failed), status.notes) == (explored.counts, ["s03"], [])
    assert execute(["status", str(out)]) == 1
    (out / "explore.json").write_text("{")
    (out / "similar.html").unlink()
    assert patchlight.status(out).notes == [
        "similar.html is missing or damaged. Run 'similar' again.",
        "explore.json is missing or damaged. Run 'explore' again.",
    ]


def test_a_comparison_is_checked_for_damage(trained, trained_copy, tmp_path):
    patchlight.compare(trained, trained_copy, out=tmp_path / "out")
    assert patchlight.status(tmp_path / "out").notes == []
    (tmp_path / "out" / "compare.html").write_text("<html>")
    assert "compare.html" in patchlight.status(tmp_path / "out").notes[0]


def test_a_benchmark_counts_each_slide_once_and_names_its_damaged_runs(trained, tmp_path):
    shutil.copytree(trained, tmp_path / "runs" / "abmil-0")
    second = shutil.copytree(trained, tmp_path / "runs" / "uni" / "clam-0")
    assert patchlight.status(tmp_path).notes == ["The benchmark is unfinished, with 2 runs begun."]
    (tmp_path / "benchmark.csv").write_text("features,model,seed\n")
    (tmp_path / "benchmark.html").write_text("<html></html>")
    (second / "report.html").unlink()
    (second / "features" / "s03.h5").unlink()
    status = patchlight.status(tmp_path)
    assert (status.counts["done"], status.counts["pending"]) == (11, 1)
    assert [note.partition(": ")[0] for note in status.notes] == ["runs/uni/clam-0"]


def test_any_other_folder_is_refused(tmp_path):
    (tmp_path / "runs" / "mine").mkdir(parents=True)
    with pytest.raises(InputError, match="not an output folder"):
        patchlight.status(tmp_path)
