"""How a training found its patients also finds them among later slides."""

import numpy as np
import pytest

import patchlight
from patchlight import InputError
from tests.cohorts import GEOMETRY, bag, train, write_csv, write_outcome_bags

QUICK = {"workers": 1, "device": "cpu"}


def write_blocks(folder, block, has_column):
    """One slide of each of 18 cases."""
    (folder / "bags").mkdir(parents=True)
    rows = []
    for case in range(18):
        slide = f"B21-{case} HE {block}"
        np.save(folder / "bags" / f"{slide}.npy", bag(case % 2, 100 * block + case))
        row = {"slide": slide, "label": "ab"[case % 2]}
        rows.append(row | {"Study No": f"x{case}"} if has_column else row)
    return write_csv(folder / "labels.csv", rows)


@pytest.mark.parametrize(
    "option", [{"patient_pattern": r"(B21-\d+)"}, {"patient_column": "Study No"}]
)
def test_later_slides_of_the_training_patients_are_recognised(tmp_path, option):
    write_blocks(tmp_path, 1, "patient_column" in option)
    model = train(tmp_path, epochs=1, **option).folder
    labels = write_blocks(tmp_path / "new", 2, "patient_column" in option)
    patchlight.predict(model, tmp_path / "new" / "bags", out=tmp_path / "predicted", **QUICK)
    with pytest.raises(InputError, match="trained on all 18"):
        patchlight.evaluate(tmp_path / "predicted", labels=labels)
    with pytest.raises(InputError, match="fitted on 18"):
        patchlight.calibrate(model, tmp_path / "new" / "bags", labels=labels, out=tmp_path / "lab")


def test_a_table_without_patients_cannot_be_checked(tmp_path):
    write_blocks(tmp_path, 1, has_column=True)
    model = train(tmp_path, epochs=1, patient_column="Study No").folder
    labels = write_blocks(tmp_path / "new", 2, has_column=False)
    patchlight.predict(model, tmp_path / "new" / "bags", out=tmp_path / "predicted", **QUICK)
    metrics = patchlight.evaluate(tmp_path / "predicted", labels=labels).metrics
    assert "patients_not_checked" in metrics["caution_codes"]


def test_a_training_on_imported_features_leads_back_to_them(tmp_path):
    write_outcome_bags(tmp_path, 24)
    settings = {"target": "ER", "folds": 2, "epochs": 1}
    old = train(tmp_path, **settings, **GEOMETRY)
    labels = tmp_path / "labels.csv"
    new = patchlight.train(old.folder, labels=labels, out=tmp_path / "new", **settings, **QUICK)
    assert new.metrics["model_id"] == old.metrics["model_id"]
    assert (new.folder / "heatmaps" / "s001.png").exists()
