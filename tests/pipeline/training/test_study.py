"""What a paper needs of a training: honest parts, stable folds, subgroups and true messages."""

import json

import h5py
import numpy as np
import pytest

import patchlight
from patchlight import InputError
from patchlight.cli.app import execute
from tests.cohorts import by_slide, read_csv, snapshot, train, write_bags, write_csv
from tests.slides import scene, write_tiff


def model_json(folder):
    return json.loads((folder / "model" / "model.json").read_text())


def noisy(rows):
    return [
        row | {"label": rows[i ^ 1]["label"]} if i % 7 == 0 else row for i, row in enumerate(rows)
    ]


def test_the_test_part_has_no_say_in_the_saved_model_whatever_it_is_called(tmp_path):
    rows = noisy(write_bags(tmp_path, 120, part=lambda i: ("train", "val", "Hold-out")[i // 40]))
    flipped = rows[:80] + [row | {"label": rows[i ^ 1]["label"]} for i, row in enumerate(rows)][80:]
    for name, table in (("a", rows), ("b", flipped)):
        write_csv(tmp_path / f"{name}.csv", table)
        assert (
            train(tmp_path, name, f"{name}.csv", fold_column="part", epochs=2).metrics["slide"]["n"]
            == 40
        )
    first, second = (model_json(tmp_path / name)["calibration"] for name in "ab")
    assert first == second
    assert not first["why_not"]
    write_csv(
        tmp_path / "c.csv",
        [row | {"part": "extra"} if i > 110 else row for i, row in enumerate(rows)],
    )
    with pytest.raises(InputError, match="neither folds nor"):
        train(tmp_path, "c", "c.csv", fold_column="part")


def test_patients_keep_their_folds_when_a_label_is_fixed_or_others_are_added(tmp_path):
    rows = write_bags(tmp_path, 120)

    def folds(table, out):
        write_csv(tmp_path / "t.csv", table)
        train(tmp_path, out, "t.csv", folds=5, epochs=1, overwrite=True, model="instance-mean")
        return [row["fold"] for row in read_csv(tmp_path / out / "predictions.csv")]

    first, fixed = folds(rows[:100], "out"), [rows[0] | {"label": "tumor"}, *rows[1:]]
    grown = folds(fixed, "out")
    assert grown[:100] == first
    assert np.ptp(np.unique(grown, return_counts=True)[1]) <= 2
    assert np.sum(np.array(folds(fixed[:100], "elsewhere")) != first) <= 6


def test_one_patient_with_one_label_gets_no_column(tmp_path):
    write_bags(
        tmp_path,
        26,
        patient=lambda i: f"p{i // 2}" if i < 24 else "lone",
        exclude=lambda i: "x" * (i == 25),
    )
    assert "patient" not in train(tmp_path, epochs=1).metrics
    report = (tmp_path / "out" / "report.html").read_text()
    assert ("by patient (1" in report.lower(), "slides of 12 patients differ" in report) == (
        False,
        True,
    )


def test_a_class_with_the_separator_in_its_name_keeps_its_coverage(tmp_path):
    write_csv(tmp_path / "labels.csv", noisy(write_bags(tmp_path, 310, classes=("a | b", "c"))))
    assert train(tmp_path, epochs=2, folds=2).metrics["patient"]["set_coverage"] > 0.8


def test_subgroups_need_no_training_and_every_figure_has_its_data(tmp_path, monkeypatch):
    write_bags(tmp_path, 40, sex=lambda i: ("F", "M", "f ", "")[i // 10], age=lambda i: 40 + i)
    train(tmp_path, epochs=2)
    monkeypatch.setattr("patchlight.pipeline.training.crossval.train_fold", None)
    subgroups = train(tmp_path, epochs=2, by=["sex", "age"]).metrics["subgroups"]
    assert {name: group["n"] for name, group in subgroups["sex"]["groups"].items()} == {
        "f": 20,
        "M": 10,
        "(not given)": 10,
    }
    assert list(subgroups["age"]["groups"]) == ["40 to 49", "50 to 59", "60 to 69", "70 to 79"]
    assert subgroups["sex"]["groups"]["M"]["intervals"]["auroc"][0] < 0.8
    assert train(tmp_path, epochs=2).metrics["subgroups"] == subgroups
    figures = tmp_path / "out" / "figures"
    assert {path.stem for path in figures.glob("*.svg")} >= {"roc", "flow", "subgroups"}
    assert all(read_csv(path.with_suffix(".csv")) for path in figures.glob("*.svg"))
    assert {row["measure"] for row in read_csv(figures / "results.csv")} >= {"auroc", "ppv", "npv"}
    report = (tmp_path / "out" / "report.html").read_text()
    assert report.index("not calibrated") < report.index("Model minus baseline")


def test_check_warns_that_the_site_gives_the_label_away(cohort, tmp_path):
    rows = [row | {"lab": row["label"][0]} for row in read_csv(cohort / "labels.csv")]
    labels = write_csv(tmp_path / "t.csv", rows)
    report = patchlight.check(cohort / "slides", labels=labels, site="lab", folds=3, workers=1)
    assert "'lab' alone predicts the label with AUROC 1.00" in " ".join(report.notes)


def test_one_trainings_exclusion_is_not_held_against_the_next(trained_copy, cohort, tmp_path):
    rows = [
        row | {"exclude": "x" * (i == 3)} for i, row in enumerate(read_csv(cohort / "labels.csv"))
    ]
    quick = {"epochs": 1, "workers": 1, "model": "instance-mean", "overwrite": True}
    patchlight.run(
        cohort / "slides", labels=write_csv(tmp_path / "t.csv", rows), out=trained_copy, **quick
    )
    assert by_slide(trained_copy / "cohort.csv")["s03"]["status"] == "excluded"
    again = patchlight.train(trained_copy, labels=cohort / "labels.csv", out=trained_copy, **quick)
    assert again.metrics["slide"]["n"] == 12


def test_another_footprint_gives_another_model_if_it_reads_neighbours(tmp_path):
    write_bags(tmp_path, 12)
    for path in list((tmp_path / "bags").iterdir()):
        with h5py.File(path.with_suffix(".h5"), "w") as file:
            file["features"], file["coords"] = np.load(path), 64 * np.argwhere(np.ones((4, 6)))
        path.unlink()
    ids = [
        train(tmp_path, neighbours=True, epochs=1, footprint_px=px).metrics["model_id"]
        for px in (64, 32)
    ]
    assert ids[0] != ids[1]


def test_when_no_slide_can_be_used_the_cause_is_named_and_not_the_table(tmp_path):
    for row in write_bags(tmp_path, 12):
        (tmp_path / "bags" / f"{row['slide']}.npy").write_text("?")
        write_tiff(tmp_path / "slides" / f"{row['slide']}.tiff", scene(256, 256), mpp=None)
    with pytest.raises(InputError, match="cannot be read as patch features") as caught:
        train(tmp_path)
    (refusal,) = patchlight.check(
        tmp_path / "slides", labels=tmp_path / "labels.csv", workers=1
    ).refusals
    assert "0 of 12 slides can be used" in refusal
    assert "--target" not in refusal + str(caught.value)


def test_adding_a_site_is_not_called_another_table(tmp_path):
    write_bags(tmp_path, lab=lambda i: f"h{i % 3}")
    train(tmp_path, epochs=1)
    before = snapshot(tmp_path / "out")
    with pytest.raises(InputError, match=r"result: its site is not set, and now lab\. Choose"):
        train(tmp_path, epochs=1, site="lab")
    assert snapshot(tmp_path / "out") == before


def test_a_note_on_scale_is_given_once_for_all_slides(cohort, tmp_path, capsys):
    for words in (["check"], ["tile", "--out", str(tmp_path)]):
        execute([*words, str(cohort / "slides"), "--mpp", "0.3", "--workers", "1"])
        said = "".join(capsys.readouterr())
        assert (said.count("enlarged"), "12 slides (s00" in said) == (1, True)
