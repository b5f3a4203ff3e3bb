"""No figure counts a slide or a patient that the model was trained on."""

import json
import shutil

import numpy as np
import pytest

import patchlight
from patchlight import InputError
from patchlight.store.model_info import find_model, patient_digest
from tests.cohorts import bag, by_slide, read_csv, train, write_bags, write_csv

QUICK = {"workers": 1, "device": "cpu"}
CLASSES = ("normal", "tumor")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A model in out/, and in new/ 4 of its own slides, 4 more of its patients, and 10 others."""
    folder = tmp_path_factory.mktemp("overlap")
    trained = write_bags(folder)
    train(folder, epochs=1)
    (folder / "new").mkdir()
    rows = []
    for index, row in enumerate(trained[:4]):
        shutil.copy(folder / "bags" / f"{row['slide']}.npy", folder / "new" / f"copy{index}.npy")
        rows.append(row | {"slide": f"copy{index}", "patient": f"renamed{index}"})
    patients = ["renamed0", "renamed1", "p10", "p11", *(f"q{index}" for index in range(10))]
    for index, patient in enumerate(patients):
        np.save(folder / "new" / f"n{index:02d}.npy", bag(index % 2, 100 + index))
        rows.append({"slide": f"n{index:02d}", "patient": patient, "label": CLASSES[index % 2]})
    write_csv(folder / "new.csv", rows)
    write_csv(folder / "others.csv", rows[8:])
    return folder


def test_training_slides_alone_are_refused(study, tmp_path):
    patchlight.predict(study / "out", study / "bags", out=tmp_path / "out", **QUICK)
    with pytest.raises(InputError, match=r"trained on all 24 labelled slides.*out-of-fold"):
        patchlight.evaluate(tmp_path / "out", labels=study / "labels.csv")
    with pytest.raises(InputError, match="trained on all 24"):
        patchlight.compare(
            study / "out", tmp_path / "out", labels=study / "labels.csv", out=tmp_path / "both"
        )


@pytest.mark.parametrize("with_table", [True, False])
def test_training_slides_and_their_patients_are_left_out_and_counted(study, tmp_path, with_table):
    table = {"labels": study / "new.csv"} if with_table else {}
    for name in ("a", "b"):
        patchlight.predict(study / "out", study / "new", out=tmp_path / name, **table, **QUICK)
    metrics = patchlight.evaluate(tmp_path / "a", labels=study / "new.csv").metrics
    fair = patchlight.evaluate(tmp_path / "b", labels=study / "others.csv").metrics
    assert metrics["flow"]["counts"] == {"tested": 10, "in_training": 8}
    assert metrics["slide"] == fair["slide"]
    assert "In 10 " in (tmp_path / "a" / "report.html").read_text()
    rows = read_csv(tmp_path / "a" / "predictions.csv")
    assert sum(row["in_training"] == "True" for row in rows) == 8
    both = patchlight.compare(
        tmp_path / "a", tmp_path / "b", labels=study / "new.csv", out=tmp_path / "both"
    )
    assert both.metrics["slides"] == 10


def test_other_people_with_the_training_ids_are_scored_once_they_are_renamed(study, tmp_path):
    rows = read_csv(study / "others.csv")
    same = write_csv(tmp_path / "same.csv", [r | {"patient": f"p{i}"} for i, r in enumerate(rows)])
    patchlight.predict(study / "out", study / "new", labels=same, out=tmp_path / "out", **QUICK)
    with pytest.raises(InputError, match="other people who have the same ids"):
        patchlight.evaluate(tmp_path / "out", labels=same)
    renamed = study / "others.csv"
    patchlight.predict(study / "out", study / "new", labels=renamed, out=tmp_path / "out", **QUICK)
    assert patchlight.evaluate(tmp_path / "out", labels=renamed).metrics["patient"]["n"] == 10


def test_patients_that_a_training_did_not_know_of_are_left_out_of_its_evaluation(study, tmp_path):
    out = shutil.copytree(study / "out", tmp_path / "out")
    rows, tested = read_csv(study / "labels.csv"), by_slide(out / "predictions.csv")
    other_fold = next(r for r in rows if tested[r["slide"]]["fold"] != tested["s000"]["fold"])
    other_fold["patient"] = "p0"
    metrics = patchlight.evaluate(out, labels=write_csv(tmp_path / "joined.csv", rows)).metrics
    assert metrics["evaluation"]["flow"]["counts"] == {"tested": 22, "in_training": 2}


def test_no_patient_can_be_guessed_from_a_model_or_from_its_predictions(study, tmp_path):
    info = find_model(study / "out")[1]
    secret = patient_digest(info.inputs_digest, "p10")
    assert secret in (study / "out" / "training-patients.json").read_text()
    patchlight.predict(study / "out", study / "new", out=tmp_path / "new", **QUICK)
    patchlight.calibrate(study / "out", out=tmp_path / "aimed", threshold=0.3)
    assert find_model(tmp_path / "aimed")[1].was_trained_on("p10")
    for folder in (study / "out" / "model", tmp_path / "aimed" / "model", tmp_path / "new"):
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            assert secret.encode() not in path.read_bytes(), path


def test_a_model_that_was_sent_away_knows_its_slides_and_claims_nothing_of_patients(
    study, tmp_path
):
    sent = shutil.copytree(study / "out" / "model", tmp_path / "model")
    table = study / "new.csv"
    patchlight.predict(sent, study / "new", labels=table, out=tmp_path / "out", **QUICK)
    metrics = patchlight.evaluate(tmp_path / "out", labels=table).metrics
    assert metrics["flow"]["counts"] == {"tested": 12, "in_training": 6}
    assert "patients_not_checked" in metrics["caution_codes"]
    assert "whom it had not seen" not in (tmp_path / "out" / "report.html").read_text()


def test_new_patient_ids_are_refused_while_the_training_folder_is_out_of_reach(study, tmp_path):
    trained = shutil.copytree(study / "out", tmp_path / "trained")
    patchlight.predict(trained, study / "new", out=tmp_path / "out", **QUICK)
    moved = trained.rename(tmp_path / "moved")
    with pytest.raises(InputError, match="no longer in"):
        patchlight.evaluate(tmp_path / "out", labels=study / "new.csv")
    patchlight.predict(moved, study / "new", out=tmp_path / "out", **QUICK)
    metrics = patchlight.evaluate(tmp_path / "out", labels=study / "new.csv").metrics
    assert metrics["flow"]["counts"]["in_training"] == 8


def test_a_lost_record_of_the_patients_comes_back(study, tmp_path):
    out = shutil.copytree(study / "out", tmp_path / "out")
    before = json.loads((out / "training-patients.json").read_text())
    (out / "training-patients.json").unlink()
    assert "training patients" in patchlight.status(out).notes[0]
    train(study, out=out, epochs=1)
    assert json.loads((out / "training-patients.json").read_text()) == before
