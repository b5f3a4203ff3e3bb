"""Whole folders of every format version open, predict as they did, export and resume."""

import json
import shutil
import urllib.request
from pathlib import Path

import h5py
import numpy as np
import pytest

import patchlight
from patchlight import InputError
from patchlight.features.cache import FeatureFile, checksum
from patchlight.store.folder import OutputFolder
from patchlight.store.model_info import find_model
from patchlight.store.result import open_result
from tests.cohorts import by_slide, snapshot

STORED = Path(__file__).parents[1] / "stored"


def unpacked(name, folder):
    shutil.unpack_archive(STORED / f"{name}-study.tar.xz", folder, filter="data")
    return folder


@pytest.fixture(params=["v1", "v2", "v2-subtypes", "v3", "v4"])
def study(request, tmp_path):
    return unpacked(request.param, tmp_path)


def train(study, **settings):
    folder = study / "trained"
    return patchlight.train(folder, labels=study / "labels.csv", out=folder, workers=1, **settings)


def model_json(study):
    return json.loads((study / "trained" / "model" / "model.json").read_text())


def test_the_model_gives_every_slide_and_patch_what_it_gave(study):
    patchlight.predict(study / "trained", study / "predicted", out=study / "again")
    then, now = (by_slide(study / out / "predictions.csv") for out in ("predicted", "again"))
    for slide, row in then.items():
        assert now[slide]["prediction"] == row["prediction"]
        assert float(now[slide]["logit_tumor"]) == pytest.approx(
            float(row["logit_tumor"]), abs=1e-4
        )
        old, new = (
            h5py.File(study / out / "scores" / f"{slide}.h5") for out in ("predicted", "again")
        )
        with old, new:
            assert new.keys() - {"tissue"} == old.keys() - {"tissue"}
            for name in old.keys() - {"overview", "tissue"}:
                np.testing.assert_allclose(new[name], old[name], atol=1e-4)


def test_the_folders_open_and_export(study):
    for name, slides in (("trained", 6), ("predicted", 2)):
        assert patchlight.status(study / name).counts["done"] == slides
        forms = ("png", "ome-tiff", "scores-tiff", "geojson", "table")
        assert patchlight.export(study / name, to=forms).counts["done"] == slides
    with patchlight.view(study / "trained") as viewer:
        assert b"<h1>s01</h1>" in urllib.request.urlopen(f"{viewer.url}heatmaps/s01.html").read()


def test_a_finished_training_is_left_alone_and_a_lost_heatmap_comes_from_the_same_model(study):
    stored = snapshot(study / "trained")
    train(study)
    before = snapshot(study / "trained")
    assert "model/README.md" in before
    assert before == {"model/README.md": before["model/README.md"]} | stored
    then = by_slide(study / "trained" / "predictions.csv")
    (study / "trained" / "heatmaps" / "s01.png").unlink()
    train(study)
    after, now = snapshot(study / "trained"), by_slide(study / "trained" / "predictions.csv")
    assert "heatmaps/s01.png" in after
    assert after["model/weights.safetensors"] == before["model/weights.safetensors"]
    for slide, row in then.items():
        assert float(now[slide]["logit_tumor"]) == pytest.approx(
            float(row["logit_tumor"]), abs=1e-4
        )


def test_a_model_of_version_1_is_replaced_only_when_asked(tmp_path, caplog):
    study = unpacked("v1", tmp_path)
    train(study)
    assert "--overwrite trains today's model" in caplog.text
    with pytest.raises(InputError, match=r"background.*--overwrite"):
        train(study, background="normal")
    train(study, overwrite=True)
    assert (model_json(study)["format_version"], model_json(study)["background"]) == (4, "normal")


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_training_in_an_earlier_folder_uses_todays_model_and_says_so(version, tmp_path, caplog):
    study = unpacked(version, tmp_path)
    then = by_slide(study / "trained" / "predictions.csv")
    shutil.rmtree(study / "trained" / "model")
    train(study)
    assert "from patchlight 0.1.0. Today's model takes its place" in caplog.text
    info, now = model_json(study), by_slide(study / "trained" / "predictions.csv")
    assert (info["patchlight_version"], info["folds"][0]["kind"]) == ("0.4.0", "lesion-detector")
    assert [row["fold"] for row in now.values()] == [row["fold"] for row in then.values()]
    before = snapshot(study / "trained")
    caplog.clear()
    train(study)
    assert snapshot(study / "trained") == before
    assert "today's" not in caplog.text.lower()


def test_lost_tables_come_back_from_the_folds_that_had_not_seen_their_slides(study):
    then = by_slide(study / "trained" / "predictions.csv")
    for name in ("predictions.csv", "patients.csv"):
        (study / "trained" / name).unlink()
    train(study)
    for slide, row in by_slide(study / "trained" / "predictions.csv").items():
        assert row["fold"] == then[slide]["fold"]
        assert float(row["p_tumor"]) == pytest.approx(float(then[slide]["p_tumor"]), abs=1e-4)


def test_stored_metrics_are_read_completely_and_can_be_added_to(study):
    stored = json.loads((study / "trained" / "metrics.json").read_text())
    assert patchlight.status(study / "trained").metrics == stored
    metrics = patchlight.evaluate(study / "trained", labels=study / "labels.csv").metrics
    then, now = dict(metrics["slide"]), dict(metrics["evaluation"]["slide"])
    # Stored intervals may differ from today's in their last digit.
    intervals = {key: pytest.approx(ends, abs=1e-12) for key, ends in then["intervals"].items()}
    assert now == then | {"intervals": intervals}
    assert metrics["fold_auroc"] == stored["fold_auroc"]


def test_a_calibrated_model_opens_with_its_labs_predictions(tmp_path):
    study = unpacked("v3", tmp_path)
    patchlight.predict(study / "calibrated", study / "predicted", out=study / "again")
    now = by_slide(study / "again" / "predictions.csv")
    for slide, row in by_slide(study / "calibrated" / "expected.csv").items():
        for column in ("p_tumor", "positive_mm2"):
            assert float(now[slide][column]) == pytest.approx(float(row[column]), abs=1e-4)


def test_a_model_of_version_1_says_that_its_maps_run_hot(tmp_path, caplog):
    study = unpacked("v1", tmp_path)
    patchlight.predict(study / "trained", study / "predicted", out=study / "again")
    pages = (study / "again" / name for name in ("report.html", "heatmaps/s20.html"))
    for text in (caplog.text, *(page.read_text() for page in pages)):
        assert "can make normal tissue look hot" in text


def test_a_prediction_folder_goes_on_with_its_slides_and_changes_no_table(study):
    before = by_slide(study / "predicted" / "predictions.csv")
    patchlight.predict(study / "trained", study / "predicted", out=study / "predicted")
    after = by_slide(study / "predicted" / "predictions.csv")
    assert all(row.items() <= after[slide].items() for slide, row in before.items())
    assert patchlight.status(study / "predicted").counts["done"] == 2


@pytest.mark.parametrize("task", ["survival", "regression", "ordinal", "multilabel", "burden"])
def test_a_model_and_the_predictions_of_each_task_open(task, tmp_path):
    shutil.unpack_archive(STORED / "v2-tasks.tar.xz", tmp_path, filter="data")
    geometry = {"footprint_px": 32, "slide_mpp": 3.5}
    patchlight.predict(
        tmp_path / task / "model", tmp_path / "bags", out=tmp_path / "new", **geometry
    )
    folders = (tmp_path / task / "predicted", tmp_path / "new")
    then, now = (patchlight.read_scores(folder, "s100") for folder in folders)
    assert then.keys() == now.keys()
    for name in then:
        np.testing.assert_allclose(now[name], then[name], atol=1e-4, rtol=1e-4)
    then, now = (json.loads((f / "scores" / "s100.json").read_text())["of_slide"] for f in folders)
    assert now["prediction"] == then["prediction"]
    assert now["values"][: len(then["values"])] == pytest.approx(then["values"], abs=1e-3)
    assert patchlight.export(folders[0], to="png").counts["done"] == 1


def test_reviews_open_and_a_file_from_an_earlier_blind_copy_joins_them(tmp_path):
    study = unpacked("v2", tmp_path)
    shutil.unpack_archive(STORED / "v2-reviews.tar.xz", study, filter="data")
    before = by_slide(study / "trained" / "reviews.csv")
    patchlight.collect(study / "trained", study / "returned.json")
    after = by_slide(study / "trained" / "reviews.csv")
    assert after["s01"] == before["s01"]
    assert (after["s01"]["regions"], after["s03"]["blind_diagnosis"]) == ("1", "normal")


@pytest.mark.parametrize("version", ["v3", "v4"])
def test_a_file_that_was_sent_back_opens(tmp_path, version):
    trained = unpacked("v2", tmp_path) / "trained"
    assert not patchlight.collect(trained, STORED / f"{version}-review.json").failed
    row = by_slide(trained / "reviews.csv")["s01"]
    said = [row[key] for key in ("reader", "verdict", "comment", "regions", "findings_accepted")]
    assert said == ["Reader A", "agree", "A comment.", "1", "1"]


@pytest.mark.parametrize("format", ["h5", "zarr"])
def test_features_of_version_2_open_completely(format, tmp_path):
    shutil.unpack_archive(STORED / "v2-features.tar.xz", tmp_path, filter="data")
    file = FeatureFile.open(tmp_path / f"s00.{format}")
    assert (file.info.recipe.stain, file.info.precision) == ("macenko", "float32")
    for part in (file, file.views):
        assert part[:].dtype == np.float32
        assert checksum(part[:]) == part.crc32
    assert len(file.layout().coords) == len(file[:])


def test_a_model_with_covariates_and_a_horizon_keeps_its_id_and_risks(tmp_path):
    home = unpacked("v3", tmp_path) / "prognostic"
    result = patchlight.predict(home, home / "bags", labels=home / "labels.csv", out=home / "out")
    assert not any("edited" in caution for caution in result.metrics["cautions"])
    then, now = (by_slide(home / name)["s100"] for name in ("expected.csv", "out/predictions.csv"))
    for column in ("risk_1y", "clinical_risk", "image_risk"):
        assert float(now[column]) == pytest.approx(float(then[column]), abs=1e-4)


def test_opening_a_result_migrates_only_predictions_that_are_to_be_written(study):
    trained, predicted = OutputFolder(study / "trained"), OutputFolder(study / "predicted")
    before = snapshot(study)
    predictions = open_result(predicted).predictions()
    assert len(predictions) == 2
    assert len(open_result(trained, for_writing=True).predictions()) == 6
    assert snapshot(study) == before
    assert open_result(predicted, for_writing=True).predictions() == predictions
    assert len(predicted.prediction_files()) == 2


@pytest.mark.parametrize("version", ["v3", "v4"])
def test_a_stored_model_knows_its_training_patients(version, tmp_path):
    study = unpacked(version, tmp_path)
    info = find_model(study / "trained")[1]
    assert info.was_trained_on(by_slide(study / "labels.csv")["s01"]["patient"])
    assert not info.was_trained_on("someone else")


def test_a_stored_key_keeps_its_pseudonyms(tmp_path):
    trained = unpacked("v4", tmp_path) / "trained"
    (key,) = (trained / "share-keys").iterdir()
    before = json.loads(key.read_text())
    patchlight.export(trained, to="share", out=tmp_path / "copy")
    assert json.loads(key.read_text()) == before
