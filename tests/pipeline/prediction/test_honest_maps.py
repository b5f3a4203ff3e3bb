"""The check of the heatmaps, suspected label errors, and `calibrate` for another lab."""

import json
import logging
import shutil

import h5py
import numpy as np
import pytest

import patchlight
from patchlight import InputError
from tests.cohorts import GEOMETRY, by_slide, read_csv, train, write_csv

QUICK = GEOMETRY | {"workers": 1, "device": "cpu"}


def write_lab(folder, indices, lesion=3.0, shift=0.0, side=6):
    """Square bags. The odd ones have a lesion, and `shift` makes all look like it."""
    (folder / "bags").mkdir(parents=True)
    for index in indices:
        features = np.random.default_rng(index).normal(size=(side**2, 12)).astype(np.float32)
        features[:8, :3] += lesion * (index % 2)
        features += shift
        with h5py.File(folder / "bags" / f"s{index:03d}.h5", "w") as file:
            file["features"] = features
            file["coords"] = 32 * np.indices((side, side)).reshape(2, -1).T
    labels = ("normal", "tumor")
    rows = [{"slide": f"s{i:03d}", "patient": f"p{i}", "label": labels[i % 2]} for i in indices]
    write_csv(folder / "labels.csv", rows)
    return folder


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = write_lab(tmp_path_factory.mktemp("home"), range(36))
    train(folder, epochs=12, learning_rate=0.01, **GEOMETRY)
    return folder


def model_json(folder):
    return json.loads((folder / "model" / "model.json").read_text())


def test_a_good_map_passes_and_each_folds_reference_is_from_its_training_part(home):
    metrics = patchlight.status(home / "out").metrics
    model = model_json(home / "out")
    assert metrics["map_check"]["tells_apart"]
    assert not any("map does not" in caution for caution in metrics["cautions"])
    parts = [model, *model["folds"]]
    seen = [len(part["calibration"]["false_alarms"]["strengths"]) for part in parts]
    assert seen == [18, 12, 12, 12]
    findings = read_csv(home / "out" / "lesions.csv")
    area = sum(float(row["area_mm2"]) for row in findings if row["slide"] == "s001")
    slide = by_slide(home / "out" / "predictions.csv")["s001"]
    patient = next(row for row in read_csv(home / "out" / "patients.csv") if row["patient"] == "p1")
    assert [float(row["positive_mm2"]) for row in (slide, patient)] == pytest.approx(
        [area] * 2, rel=1e-3
    )


def test_an_uninformative_heatmap_has_a_caution_wherever_the_model_goes(tmp_path):
    blind = write_lab(tmp_path / "a", range(30), lesion=0)
    new = write_lab(tmp_path / "b", [100], lesion=0)
    assert not train(blind, epochs=2, **GEOMETRY).metrics["map_check"]["tells_apart"]
    patchlight.predict(blind / "out" / "model", new / "bags", out=new / "out", **QUICK)
    for folder, slide in ((blind, "s000"), (new, "s100")):
        for page in ("report.html", f"heatmaps/{slide}.html", f"heatmaps/{slide}.geojson"):
            assert "map does not tell" in (folder / "out" / page).read_text()


def test_a_wrong_label_is_listed_as_suspect(home):
    rows = read_csv(home / "labels.csv")
    rows[7]["label"] = "normal"
    write_csv(home / "slip.csv", rows)
    result = train(home, "slip", "slip.csv", epochs=12, learning_rate=0.01, **GEOMETRY)
    assert result.metrics["doubted_labels"] == ["s007"]


def test_calibrating_corrects_another_labs_predictions_lesions_and_novelty_with_the_same_weights(
    home, tmp_path
):
    given = write_lab(tmp_path / "given", range(100, 120), shift=2)
    later = write_lab(tmp_path / "later", range(200, 220, 2), shift=2)
    labels = given / "labels.csv"
    calibrated = tmp_path / "calibrated"
    patchlight.calibrate(home / "out", given / "bags", labels=labels, out=calibrated, **QUICK)
    patchlight.calibrate(home / "out", given / "bags", labels=labels, out=calibrated, **QUICK)
    assert model_json(calibrated)["weights_sha256"] == model_json(home / "out")["weights_sha256"]

    def alarms(model, out):
        patchlight.predict(model, later / "bags", out=out, **QUICK)
        rows = read_csv(out / "predictions.csv")
        raised = [
            (r["prediction"] == "tumor", r["lesions"] != "0", float(r["novelty"]) > 1) for r in rows
        ]
        return np.sum(raised, axis=0)

    assert (alarms(home / "out", tmp_path / "before") >= 7).all()
    assert (alarms(calibrated, tmp_path / "after") <= 3).all()
    before, after = (patchlight.read_scores(tmp_path / out, "s200") for out in ("before", "after"))
    np.testing.assert_array_equal(before["p_tumor"], after["p_tumor"])


def test_background_slides_alone_leave_the_predictions_and_say_so(home, tmp_path, caplog):
    given = write_lab(tmp_path, range(100, 120, 2), shift=2)
    options = {"labels": given / "labels.csv", "out": tmp_path / "out"}
    patchlight.calibrate(home / "out", given / "bags", **options, **QUICK)
    old, new = model_json(home / "out"), model_json(tmp_path / "out")
    assert new["lab"]["fitted"] == ["false-alarm rates", "novelty"]
    assert new["calibration"]["offset"] == old["calibration"]["offset"]
    assert "The predictions stay" in caplog.text


def predictions(model, lab, out):
    patchlight.predict(model, lab / "bags", out=out, **QUICK)
    return read_csv(out / "predictions.csv")


def test_far_larger_slides_have_lesions_in_every_table_and_rates_once_calibrated(home, tmp_path):
    given = write_lab(tmp_path / "given", range(100, 120, 2), side=14)
    later = write_lab(tmp_path / "later", [201], side=14)
    (row,) = predictions(home / "out", later, tmp_path / "before")
    first, *_ = listed = read_csv(tmp_path / "before" / "lesions.csv")
    assert (row["prediction"], first["kind"], first["carries_prediction"]) == (
        "tumor",
        "lesion",
        "True",
    )
    assert int(row["lesions"]) == [finding["kind"] for finding in listed].count("lesion")
    assert {finding["false_alarm_rate"] for finding in listed} == {""}
    patchlight.export(tmp_path / "before", to="json")
    record = json.loads((tmp_path / "before" / "results" / "s201.json").read_text())
    assert record["lesions"][0]["carries_prediction"]
    assert record["findings_text"] in (tmp_path / "before" / "heatmaps" / "s201.html").read_text()

    options = {"labels": given / "labels.csv", "out": tmp_path / "model"}
    patchlight.calibrate(home / "out", given / "bags", **options, **QUICK)
    predictions(tmp_path / "model", later, tmp_path / "after")
    assert float(read_csv(tmp_path / "after" / "lesions.csv")[0]["false_alarm_rate"]) <= 0.1


def test_slides_of_the_same_population_leave_the_model_as_it_is(home, tmp_path, caplog):
    given = write_lab(tmp_path, [*range(100, 124, 2), 101, 103, 105])
    options = {"labels": given / "labels.csv", "out": tmp_path / "out"}
    with caplog.at_level(logging.INFO, "patchlight"):
        for _ in range(2):
            patchlight.calibrate(home / "out", given / "bags", **options, **QUICK)
    old, new = model_json(home / "out"), model_json(tmp_path / "out")
    assert new | {"parent_id": ""} == old
    assert "Nothing has to change" in caplog.text


@pytest.mark.parametrize("states_prevalence", [True, False])
def test_a_prevalence_alone_moves_the_odds_by_bayes_rule(home, tmp_path, states_prevalence):
    shutil.copytree(home / "out" / "model", tmp_path / "model")
    if not states_prevalence:
        earlier = model_json(tmp_path)
        earlier["calibration"] |= {"parameters": {}, "threshold": 0.5}
        (tmp_path / "model" / "model.json").write_text(json.dumps(earlier))
    patchlight.calibrate(tmp_path / "model", out=tmp_path / "rare", prevalence=0.1)
    lab = write_lab(tmp_path / "lab", range(100, 106), lesion=1)
    before = predictions(tmp_path / "model", lab, tmp_path / "before")
    after = predictions(tmp_path / "rare", lab, tmp_path / "after")
    for old, new in zip(before, after, strict=True):
        odds = [float(row["logit_tumor"]) - float(row["logit_normal"]) for row in (old, new)]
        assert odds[1] - odds[0] == pytest.approx(np.log(0.1 / 0.9), abs=0.01)
        assert new["prediction"] == old["prediction"]


def test_new_slides_of_training_patients_are_left_out(home, tmp_path, caplog):
    given = write_lab(tmp_path, range(100, 124), shift=2)
    rows = read_csv(given / "labels.csv")
    write_csv(given / "labels.csv", [rows[0] | {"patient": "p0"}, *rows[1:]])
    options = {"labels": given / "labels.csv", "out": tmp_path / "out"}
    patchlight.calibrate(home / "out", given / "bags", **options, **QUICK)
    assert model_json(tmp_path / "out")["lab"]["slides"] == 23
    assert "s100. They were left out" in caplog.text


def test_calibrate_refuses_what_would_give_a_wrong_model(home, tmp_path):
    few = write_lab(tmp_path / "few", range(100, 103))
    swapped = write_lab(tmp_path / "swapped", range(100, 110))
    rows = read_csv(swapped / "labels.csv")
    flipped = [row | {"label": rows[i ^ 1]["label"]} for i, row in enumerate(rows)]
    write_csv(swapped / "labels.csv", flipped)
    for lab, out, said in (
        (swapped, tmp_path / "out", "wrong way round"),
        (home, tmp_path / "out", "slides that it has not seen"),
        (few, tmp_path / "out", "cannot calibrate anything"),
        (few, home / "out", "Choose another folder"),
    ):
        with pytest.raises(InputError, match=said):
            patchlight.calibrate(
                home / "out", lab / "bags", labels=lab / "labels.csv", out=out, **QUICK
            )
