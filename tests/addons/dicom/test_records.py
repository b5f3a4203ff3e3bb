import json
import shutil

import jsonschema
import pytest

import patchlight
from docs.make_schema import PATH, text
from patchlight.cohort.slide_files import fingerprint
from tests.addons.dicom.objects import results, said
from tests.cohorts import TASK_SETTINGS, by_slide, read_csv, train, write_csv, write_outcome_bags
from tests.store.test_stored_studies import STORED, unpacked

VALIDATOR = jsonschema.Draft202012Validator(json.loads(PATH.read_text()))


def records(out):
    found = {path.stem: json.loads(path.read_text()) for path in out.glob("results/*")}
    for record in found.values():
        VALIDATOR.validate(record)
    return found


def test_the_published_schema_is_up_to_date_and_refuses_what_is_wrong(exported):
    assert PATH.read_text("utf-8") == text(), "Run docs/make_schema.py."
    record = records(exported)["aperio"]
    assert not VALIDATOR.is_valid(record | {"probabilities": [0.1, 0.9]})
    assert not VALIDATOR.is_valid({k: v for k, v in record.items() if k != "cautions"})


def test_a_record_says_what_the_tables_say(exported):
    record = records(exported)["aperio"]
    row = by_slide(exported / "predictions.csv")["aperio"]
    assert record["prediction"] == row["prediction"] == "tumor"
    assert record["probabilities"] == {
        name: pytest.approx(float(row[f"p_{name}"])) for name in ("normal", "tumor")
    }
    assert (
        record["threshold"]
        == record["thresholds"]["tumor"]
        == pytest.approx(float(row["threshold"]))
    )
    (lesion,) = (row for row in read_csv(exported / "lesions.csv") if row["slide"] == "aperio")
    assert [each["area_mm2"] for each in record["lesions"]] == [float(lesion["area_mm2"])]
    assert record["fingerprint"] == fingerprint(exported.parent / "slides" / "aperio.svs")
    assert record["model_id"] == json.loads((exported / "metrics.json").read_text())["model_id"]
    assert record["patchlight_version"] == patchlight.__version__
    assert (
        record["predicted_at"]
        == json.loads((exported / "scores" / "aperio.json").read_text())["predicted_at"]
    )


def test_a_slide_that_failed_has_a_record_that_says_so(exported):
    record = records(exported)["broken"]
    assert (record["status"], record["prediction"], record["lesions"]) == ("failed", None, None)
    assert "starts like no slide" in record["reason"]


def test_each_caution_is_in_the_records_that_it_concerns(trained, cohort, new_cohort, tmp_path):
    inbox = shutil.copytree(new_cohort / "slides", tmp_path / "inbox")
    out = tmp_path / "out"
    shutil.copy(cohort / "slides" / "s01.tiff", inbox)
    printed = patchlight.predict(trained, inbox, out=out, workers=1).metrics["cautions"]
    patchlight.export(out, to="json")
    cautions = {slide: record["cautions"] for slide, record in records(out).items()}
    of_model = [text for text in printed if "s01" not in text and "s2" not in text]
    assert of_model
    for slide, own in cautions.items():
        assert set(of_model) <= set(own)
        assert ("trained on this slide" in " ".join(own)) == (slide == "s01")
        assert not any(other in " ".join(own) for other in cautions)


def test_a_changed_slides_record_is_removed_until_it_is_exported_again(
    trained, new_cohort, tmp_path
):
    inbox = shutil.copytree(new_cohort / "slides", tmp_path / "inbox")
    out = tmp_path / "out"
    patchlight.predict(trained, inbox, out=out, workers=1)
    patchlight.export(out, to="json")
    shutil.copy(inbox / "s21.tiff", inbox / "s20.tiff")
    patchlight.predict(trained, inbox, out=out, workers=1, overwrite=True)
    assert sorted(records(out)) == ["s21", "s22", "s23"]


def test_a_trainings_records_have_their_fold(trained_copy):
    patchlight.export(trained_copy, to="json")
    for slide, row in by_slide(trained_copy / "predictions.csv").items():
        record = records(trained_copy)[slide]
        assert (record["fold"], record["prediction"]) == (row["fold"], row["prediction"])
        assert record["predicted_at"]


def test_a_damaged_prediction_is_not_taken_for_an_untested_slide(trained_copy):
    (trained_copy / "scores" / "s01.json").write_text("{")
    assert list(patchlight.export(trained_copy, to="json").failed) == ["s01"]
    assert "damaged" in records(trained_copy)["s01"]["reason"]


def test_each_task_has_its_own_numbers(task_folders):
    of = {task: records(out)["s100"] for task, out in task_folders.items()}
    row = {task: by_slide(out / "predictions.csv")["s100"] for task, out in task_folders.items()}
    assert of["survival"]["values"]["risk"] == pytest.approx(float(row["survival"]["risk"]))
    assert of["regression"]["values"]["value"] == pytest.approx(
        float(row["regression"]["prediction"])
    )
    assert list(of["ordinal"]["probabilities"]) == ["G1", "G2", "G3"]
    assert (
        list(of["multilabel"]["probabilities"])
        == list(of["multilabel"]["thresholds"])
        == ["ER", "TP53"]
    )


def test_covariates_and_absolute_risks_reach_the_record_and_the_report(tmp_path):
    rows = write_outcome_bags(tmp_path, 60)
    train(tmp_path, **TASK_SETTINGS["survival"], covariate="age", horizon="1y", epochs=2)
    table = write_csv(tmp_path / "new.csv", [rows[0] | {"age": ""}, rows[1]])
    out = tmp_path / "new"
    patchlight.predict(tmp_path / "out", tmp_path / "bags", labels=table, only_listed=True, out=out)
    patchlight.export(out, to=["json", "dicom"])
    unknown, known = (records(out)[slide] for slide in ("s000", "s001"))
    assert (unknown["covariates"], known["covariates"]) == ({"age": None}, {"age": rows[1]["age"]})
    assert ["has no age" in " ".join(r["cautions"]) for r in (unknown, known)] == [True, False]
    risk = pytest.approx(float(by_slide(out / "predictions.csv")["s001"]["risk_1y"]), rel=1e-4)
    assert known["values"]["risk_1y"] == risk
    assert dict(said(results(out, "s001")["report"]))["risk_1y"] == risk


@pytest.mark.parametrize("release", ["v1", "v2"])
def test_an_earlier_releases_records_have_no_date(release, tmp_path):
    study = unpacked(release, tmp_path)
    for out in (study / "predicted", study / "trained"):
        patchlight.export(out, to="json")
        rows = by_slide(out / "predictions.csv")
        for slide, record in records(out).items():
            assert record["probabilities"]["tumor"] == pytest.approx(float(rows[slide]["p_tumor"]))
            assert (record["predicted_at"], record["patchlight_version"]) == (None, "0.1.0")


def test_the_stored_record_still_fits_the_schema():
    VALIDATOR.validate(json.loads((STORED / "v3-record.json").read_text()))
