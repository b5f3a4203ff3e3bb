"""Which class is the background, what follows from it, and the floor that mean pooling sets."""

import json

import h5py
import numpy as np
import pytest

import patchlight
from patchlight import InputError
from patchlight.cli.app import execute
from patchlight.tasks.base import FOLD_TEMPERATURE_SD
from tests.cohorts import calibrated, read_csv, task_for, write_csv


@pytest.mark.parametrize(
    "classes",
    [
        ("normal", "tumor"),
        ("Benign", "Malignant"),
        ("normal_tissue", "tumor_tissue"),
        ("Solid Tissue Normal", "Primary Tumor"),
        ("non-tumour", "tumour"),
        ("No metastasis", "Metastasis"),
        ("tumor-free", "involved"),
        ("negative", "itc", "micro", "macro"),
        ("none", "epithelial"),
    ],
    ids=str,
)
def test_a_name_that_says_no_lesion_is_the_background_and_never_the_positive_class(classes):
    task = task_for(classes)
    assert task.background == classes[0] != task.positive


@pytest.mark.parametrize(
    "classes",
    [
        ("No special type", "Lobular"),
        ("non-small cell", "small cell"),
        ("Non-keratinizing", "Keratinizing"),
        ("Normal-like", "Basal", "Luminal A"),
        ("negative", "positive"),
        ("0", "1"),
        ("wild type", "mutant"),
        ("low", "high"),
        ("MSS", "MSI"),
        ("normal", "benign", "invasive"),
    ],
    ids=str,
)
def test_subtypes_biomarkers_and_unclear_names_have_no_background(classes):
    assert task_for(classes).background is None
    assert "No class is taken for background" in task_for(classes).display.choices()


def test_a_no_is_the_background_when_the_column_asks_for_a_lesion():
    assert task_for(("0", "1"), target="has_tumor").background == "0"
    assert task_for(("0", "1"), target="tumor_grade").background is None


@pytest.mark.parametrize(
    ("column", "classes"),
    [
        ("response", ("none", "partial", "complete")),
        ("response", ("none", "some")),
        ("label", ("none", "partial", "complete")),
        ("pam50", ("Normal", "LumA", "Basal")),
        ("ploidy", ("normal", "aneuploid")),
        ("label", ("normal weight", "obese")),
        ("label", ("benign course", "aggressive course")),
    ],
    ids=str,
)
def test_normal_and_none_answer_what_the_column_asks(column, classes):
    assert task_for(classes, target=column).background is None


@pytest.mark.parametrize(
    ("column", "classes"),
    [
        ("Final diagnosis", ("normal", "LUAD", "LUSC")),
        ("anything", ("Normal", "Carcinoma")),
        ("anything", ("normal colon mucosa", "adenoma")),
        ("anything", ("benign prostatic hyperplasia", "G3")),
    ],
    ids=str,
)
def test_normal_is_the_background_of_a_diagnosis(column, classes):
    assert task_for(classes, target=column).background == classes[0]


def test_the_option_beats_the_names():
    assert task_for(("normal", "tumor"), background="none").background is None
    assert task_for(("a", "b", "b"), background=" A ").outputs == ("a", "b")
    assert task_for(("none", "some"), background="None").background == "none"
    with pytest.raises(InputError, match="could mean the class"):
        task_for(("none", "some"), background="none")
    with pytest.raises(InputError, match="--background is 'c', but the classes are a, b"):
        task_for(("a", "b"), background="c")


@pytest.mark.parametrize("model", ["conjunctive", "mivae"])
def test_with_no_background_no_output_claims_a_patch_probability(
    trained, cohort, tmp_path, capsys, model
):
    words = ["train", trained, "--labels", cohort / "labels.csv", "--out", tmp_path, "--folds", 3]
    assert execute([*map(str, words), "--background=none", f"--model={model}", "--workers=1"]) == 0
    assert "No class is taken for background" in capsys.readouterr().err
    folds = json.loads((tmp_path / "model" / "model.json").read_text())["folds"]
    assert any(fold["mean_pooling_share"] for fold in folds)
    patchlight.export(tmp_path, to="table", slides="s01")
    columns = read_csv(tmp_path / "heatmaps" / "s01.csv")[0]
    assert ("score_tumor" in columns, "p_tumor" in columns) == (True, False)
    with h5py.File(tmp_path / "scores" / "s01.h5") as file:
        assert ("logits" in file, file.attrs["format_version"]) == (False, 2)
    assert "Predicted" not in (tmp_path / "heatmaps" / "s01.geojson").read_text()
    page = (tmp_path / "heatmaps" / "s01.html").read_text()
    assert ("(not a probability)" in page, "Patch probability" in page) == (True, False)
    assert "lesions" not in read_csv(tmp_path / "predictions.csv")[0]

    labels, truth = cohort / "labels.csv", cohort / "truth"
    patch = patchlight.evaluate(tmp_path, labels=labels, annotations=truth).metrics["patch"]
    assert (patch["ranked_by"], "dice" in patch) == ("score", False)
    assert patch["average_precision"] > 0.9
    with pytest.raises(InputError, match=r"background is none, not normal.*--overwrite"):
        patchlight.train(trained, labels=labels, out=tmp_path, background="normal")


def test_the_slides_temperature_is_not_the_patchs(trained_copy, predicted, tmp_path):
    path = trained_copy / "model" / "model.json"
    info = json.loads(path.read_text())
    offset = info["calibration"]["offset"]
    info["calibration"] |= {"temperature": 2.5, "offset": [value / 2.5 for value in offset]}
    path.write_text(json.dumps(info))
    patchlight.predict(trained_copy, predicted, out=tmp_path / "out")
    cooled, plain = (h5py.File(out / "scores" / "s21.h5") for out in (tmp_path / "out", predicted))
    with cooled, plain:
        np.testing.assert_allclose(cooled["logits"], plain["logits"], atol=1e-5)
        np.testing.assert_allclose(cooled["evidence"], plain["evidence"][:] / 2.5, atol=1e-5)


@pytest.mark.parametrize("background", ["none", "a"])
def test_on_a_faint_signal_in_every_patch_the_model_keeps_up_with_mean_pooling(
    tmp_path, background
):
    rng, rows = np.random.default_rng(0), []
    (tmp_path / "bags").mkdir()
    for index in range(240):
        patient = 0.2 * rng.normal(size=32) + 0.05 * (index % 2)
        np.save(tmp_path / "bags" / f"{index}.npy", patient + rng.normal(size=(60, 32)))
        rows.append({"slide": index, "label": "ab"[index % 2]})
    settings = {"background": background, "folds": 3, "epochs": 5, "workers": 1}
    labels = write_csv(tmp_path / "labels.csv", rows)
    found = patchlight.train(tmp_path / "bags", labels=labels, out=tmp_path / "out", **settings)
    baseline = found.metrics["mean_pooling_baseline"]["patient"]["auroc"]
    assert found.metrics["patient"]["auroc"] > baseline - 0.01 > 0.6


def test_a_folds_temperature_stays_near_one_unless_its_validation_part_is_clear():
    def temperature(size, signal, doubt):
        rng = np.random.default_rng(0)
        odds = rng.normal(size=size)
        labels = (rng.logistic(size=size) < signal * odds).astype(int)
        return calibrated(np.column_stack([0 * odds, odds]), labels, doubt).temperature

    assert temperature(60, 0, FOLD_TEMPERATURE_SD) < 1.4 < 3 < temperature(60, 0, np.inf)
    assert temperature(5000, 0.5, FOLD_TEMPERATURE_SD) == pytest.approx(2, rel=0.15)
