import json
import shutil

import numpy as np
import pytest

import patchlight
from patchlight import InputError
from patchlight.features import bag_store
from patchlight.pipeline.training import crossval
from tests.cohorts import bag, by_slide, read_csv, snapshot, train, write_bags, write_csv


def test_run_writes_the_documented_folder_and_learns(trained):
    names = {path.name for path in trained.iterdir()}
    assert names == {
        *("config.yaml", "manifest.json", "result.json", "metrics.json", "report.html"),
        *("slides.csv", "cohort.csv", "predictions.csv", "patients.csv", "lesions.csv"),
        *("outcomes", "tissue", "features", "model", "scores", "heatmaps", "figures"),
        *("training-patients.json", "history.csv"),
    }
    rows = read_csv(trained / "predictions.csv")
    assert list(rows[0])[:9] == [
        "slide",
        "patient",
        "prediction",
        "p_normal",
        "p_tumor",
        "logit_normal",
        "logit_tumor",
        "label",
        "fold",
    ]
    assert sorted((row["fold"], row["label"]) for row in rows) == sorted(
        [(f, c) for f in "012" for c in ("normal", "tumor")] * 2
    )
    assert json.loads((trained / "metrics.json").read_text())["patient"]["auroc"] == 1


def test_a_second_run_encodes_and_trains_nothing_and_repairs_what_is_missing(
    trained_copy, cohort, monkeypatch
):
    monkeypatch.setattr("patchlight.pipeline.extraction.batch.NodeWorkers", None)
    monkeypatch.setattr(crossval, "train_fold", None)
    before = snapshot(trained_copy)
    patchlight.run(
        cohort / "slides", labels=cohort / "labels.csv", out=trained_copy, workers=1, device="cpu"
    )
    assert snapshot(trained_copy) == before
    (trained_copy / "heatmaps" / "s03.png").unlink()
    patchlight.train(
        trained_copy, labels=cohort / "labels.csv", out=trained_copy, workers=1, device="cpu"
    )
    after = snapshot(trained_copy)
    assert after["heatmaps/s03.png"][1] == before["heatmaps/s03.png"][1]
    assert all(after[name] == before[name] for name in ("heatmaps/s04.png", "predictions.csv"))


def test_a_lost_table_of_lesions_is_written_again(trained_copy, cohort):
    table = trained_copy / "lesions.csv"
    before = table.read_text()
    table.unlink()
    patchlight.train(trained_copy, labels=cohort / "labels.csv", out=trained_copy, workers=1)
    assert table.read_text() == before


def test_zarr_gives_the_predictions_of_hdf5_also_when_streamed(
    trained, cohort, tiny, tmp_path, monkeypatch
):
    monkeypatch.setattr(bag_store, "MEMORY_SHARE", 0)
    patchlight.run(
        cohort / "slides",
        labels=cohort / "labels.csv",
        out=tmp_path,
        folds=3,
        format="zarr",
        **tiny,
    )
    assert read_csv(tmp_path / "predictions.csv") == read_csv(trained / "predictions.csv")


def test_another_result_is_refused_by_name_unless_it_is_to_be_overwritten(
    trained_copy, cohort, tmp_path
):
    rows = read_csv(cohort / "labels.csv")
    fewer = write_csv(tmp_path / "fewer.csv", [row | {"grade": row["label"]} for row in rows[2:]])
    before = snapshot(trained_copy)
    for labels, settings, said in (
        (cohort / "labels.csv", {"model": "mivae"}, "model is conjunctive, not mivae"),
        (fewer, {}, "label table"),
        (fewer, {"target": "grade"}, "target is label, not grade"),
    ):
        with pytest.raises(InputError, match=f"{said}.*--overwrite"):
            patchlight.run(cohort / "slides", labels=labels, out=trained_copy, **settings)
    assert snapshot(trained_copy) == before
    patchlight.train(
        trained_copy, labels=fewer, out=trained_copy, model="attention", overwrite=True, epochs=1
    )
    assert (
        len(list((trained_copy / "heatmaps").glob("*.png")))
        == len(read_csv(trained_copy / "predictions.csv"))
        == 10
    )
    assert '"p_tumor"' not in (trained_copy / "heatmaps" / "s03.geojson").read_text()


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "mivae"},
        {"neighbours": True},
        {"model": "embedding-mean"},
        {"model": "mivae-joint"},
    ],
    ids=str,
)
def test_training_elsewhere_leaves_the_features_alone_and_the_model_predicts(
    trained, cohort, predicted, tmp_path, settings
):
    before = snapshot(trained)
    patchlight.train(
        trained,
        labels=cohort / "labels.csv",
        out=tmp_path / "a",
        folds=3,
        epochs=1,
        workers=1,
        **settings,
    )
    assert snapshot(trained) == before
    options = json.loads((tmp_path / "a" / "model" / "model.json").read_text())["options"]
    assert options.get("witness_start", False) == (settings.get("model") in (None, "mivae"))
    assert patchlight.predict(tmp_path / "a", predicted, out=tmp_path / "b").counts["done"] == 4
    assert len(list((tmp_path / "b" / "heatmaps").iterdir())) == 12


def test_a_pending_slide_is_refused(trained_copy, cohort, tmp_path):
    (trained_copy / "features" / "s05.h5").unlink()
    with pytest.raises(InputError, match="pending: s05"):
        patchlight.train(trained_copy, labels=cohort / "labels.csv", out=tmp_path / "new")


def test_features_made_at_another_scale_than_the_tables_are_pending(trained, cohort, tmp_path):
    rows = [
        row | {"mpp": 0.25 if i == 3 else ""}
        for i, row in enumerate(read_csv(cohort / "labels.csv"))
    ]
    with pytest.raises(InputError, match="pending: s03"):
        patchlight.train(trained, labels=write_csv(tmp_path / "t.csv", rows), out=tmp_path / "new")


def test_a_small_cohort_is_refused_before_any_slide_is_encoded(cohort, tiny, tmp_path):
    with pytest.raises(InputError, match=r"6 patients.*--folds 6"):
        patchlight.run(
            cohort / "slides", labels=cohort / "labels.csv", out=tmp_path / "out", folds=7, **tiny
        )
    assert not (tmp_path / "out").exists()


def test_every_slide_and_row_is_accounted_for(tmp_path):
    rows = write_bags(tmp_path, 30, classes=("a", "b", "c"), exclude=lambda i: "yes" * (i == 2))
    rows[1]["label"] = "NA"
    np.save(tmp_path / "bags" / "s003.npy", np.full((3, 12), np.nan))
    np.save(tmp_path / "bags" / "s004.npy", np.zeros((0, 12)))
    write_csv(tmp_path / "labels.csv", [*rows[1:], rows[0] | {"slide": "s00"}])
    result = train(tmp_path, epochs=25)
    statuses = {
        name: row["status"] for name, row in by_slide(tmp_path / "out" / "cohort.csv").items()
    }
    assert list(statuses.values())[:7] == [
        "no_slide",
        "no_row",
        "no_label",
        "excluded",
        "failed",
        "no_tissue",
        "tested",
    ]
    assert "NaN" in result.failed["s003"]
    assert result.metrics["patient"]["n"] == 25
    assert result.metrics["patient"]["auroc"] > 0.9


def test_near_copies_of_a_patient_never_help_predict_them(tmp_path):
    rng, rows = np.random.default_rng(0), []
    (tmp_path / "bags").mkdir()
    for patient, label in enumerate(rng.permutation(["a", "b"] * 15)):
        look = rng.normal(size=32)
        for name in (f"{patient:03d}{letter}" for letter in "xyz"):
            np.save(tmp_path / "bags" / f"{name}.npy", look + 0.1 * rng.normal(size=(5, 32)))
            rows.append({"slide": name, "patient": f"{patient:03d}", "label": label})
    write_csv(tmp_path / "labels.csv", rows)
    write_csv(tmp_path / "leaky.csv", [row | {"patient": row["slide"]} for row in rows])
    assert train(tmp_path).metrics["slide"]["auroc"] < 0.72
    assert train(tmp_path, "leaky", "leaky.csv", epochs=25).metrics["slide"]["auroc"] > 0.8
    assert [row["patient"] for row in read_csv(tmp_path / "out" / "patients.csv")][:2] == [
        "000",
        "001",
    ]


def test_a_folds_test_labels_change_nothing_about_its_predictions(tmp_path):
    rows = write_bags(tmp_path, 300, fold=lambda i: i // 2 % 2)
    for row in rows[::7]:
        row["label"] = "tumor" if row["label"] == "normal" else "normal"
    flipped = [
        row | {"label": rows[i ^ 1]["label"]} if row["fold"] == 0 else row
        for i, row in enumerate(rows)
    ]
    found = []
    for name, table in (("a", rows), ("b", flipped)):
        write_csv(tmp_path / f"{name}.csv", table)
        train(tmp_path, name, f"{name}.csv", fold_column="fold", epochs=3)
        found.append([row | {"label": ""} for row in read_csv(tmp_path / name / "predictions.csv")])
    tested = [[row for row in table if row["fold"] == "0"] for table in found]
    assert tested[0] == tested[1]
    assert all(row["prediction_set"] for row in tested[0])
    assert found[0] != found[1]


def test_a_patients_slides_are_one_bag_unless_their_labels_differ(tmp_path):
    write_bags(tmp_path, 30, patient=lambda i: f"p{i // 4}-{i % 2}" if i < 24 else f"mixed{i // 2}")
    metrics = train(tmp_path).metrics
    patients = {row["patient"]: row for row in read_csv(tmp_path / "out" / "patients.csv")}
    assert (
        patients["p0-1"]["slides"],
        patients["p0-1"]["label"],
        patients["mixed12"]["label"],
    ) == ("2", "tumor", "")
    assert (metrics["main_level"], metrics["patient"]["n"], metrics["slide"]["n"]) == (
        "slide",
        12,
        30,
    )
    rows = read_csv(tmp_path / "out" / "predictions.csv")
    assert len({(row["patient"], row["fold"]) for row in rows}) == len(patients)


def test_one_file_under_two_patients_is_refused(tmp_path):
    write_bags(tmp_path)
    shutil.copy(tmp_path / "bags" / "s000.npy", tmp_path / "bags" / "s002.npy")
    with pytest.raises(InputError, match="s000, s002 are copies"):
        train(tmp_path)


def test_interrupted_training_goes_on_from_its_finished_folds(tmp_path, monkeypatch):
    def interrupt(stage, done, total):
        if stage == "Training folds" and done > 2:
            raise KeyboardInterrupt

    write_bags(tmp_path)
    train(tmp_path, "clean")
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, progress=interrupt)
    fits, fit = [], crossval.train_fold
    monkeypatch.setattr(crossval, "train_fold", lambda *a, **k: fits.append(1) or fit(*a, **k))
    train(tmp_path)
    assert len(fits) == 1
    assert read_csv(tmp_path / "out" / "predictions.csv") == read_csv(
        tmp_path / "clean" / "predictions.csv"
    )


def test_clams_split_files_are_followed_and_checked_for_leaks(tmp_path):
    names = [row["slide"] for row in write_bags(tmp_path, 20)]

    def write_split(number, *parts):
        rows = [
            dict(
                zip(
                    ("", "train", "val", "test"),
                    [i, *(p[i] if i < len(p) else "" for p in parts)],
                    strict=True,
                )
            )
            for i in range(12)
        ]
        write_csv(tmp_path / "splits" / f"splits_{number}.csv", rows)

    write_split(0, names[:12], names[12:16], names[16:])
    write_split(1, names[2:14], names[18:], names[:2] + names[14:18])
    train(tmp_path, splits=tmp_path / "splits")
    folds = {
        name: row["fold"] for name, row in by_slide(tmp_path / "out" / "predictions.csv").items()
    }
    assert folds == dict.fromkeys(names[16:], "0") | dict.fromkeys(names[:2] + names[14:16], "1")
    write_split(1, names[2:14], names[18:], names[:3])
    with pytest.raises(InputError, match=r"fold 1.*p2"):
        train(tmp_path, "leaky", splits=tmp_path / "splits")


def test_a_model_that_learned_the_hospital_is_shown_up(tmp_path):
    rows = write_bags(tmp_path, 96, hospital=lambda i: f"h{i % 16}")
    for index, row in enumerate(rows):
        stain = np.random.default_rng(index % 16).normal(size=40)
        np.save(tmp_path / "bags" / f"{row['slide']}.npy", bag(0, index, width=40) + stain)
    sites = train(tmp_path, site="hospital").metrics["sites"]
    assert min(sites["site_alone_auroc"], sites["linear_auroc_sites_mixed"]) > 0.95
    assert sites["linear_auroc_sites_apart"] < 0.8
    assert "falls from AUROC" in (tmp_path / "out" / "report.html").read_text()
    train(tmp_path, "apart", site="hospital", folds_by_site=True)
    folds = by_slide(tmp_path / "apart" / "predictions.csv")
    assert len({(row["hospital"], folds[row["slide"]]["fold"]) for row in rows}) == 16


def test_ink_that_predicts_the_label_is_a_caution(trained_copy, cohort, tmp_path):
    for path in sorted((trained_copy / "outcomes").iterdir())[1::2]:
        path.write_text(json.dumps(json.loads(path.read_text()) | {"ink_mm2": 2.0}))
    patchlight.train(
        trained_copy, labels=cohort / "labels.csv", out=tmp_path / "out", folds=3, epochs=1
    )
    report = (tmp_path / "out" / "report.html").read_text()
    assert "pen ink alone predicts the label with AUROC 1.00" in report
    assert report.index("<figcaption>s11") < report.index("<figcaption>s00")
