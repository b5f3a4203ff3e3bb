import json
import shutil

import h5py
import numpy as np
import pytest
from sklearn.metrics import average_precision_score

import patchlight
from patchlight import InputError
from patchlight.features.cache import FeatureFile
from patchlight.heatmaps.scores import PatchScores
from patchlight.models import Bag, score_bags
from patchlight.pipeline.prediction.predictor import SavedModel
from patchlight.store.model_info import find_model
from tests.cohorts import by_slide, read_csv, snapshot, write_csv
from tests.slides import scene, write_tiff


@pytest.fixture
def out(predicted, tmp_path):
    return shutil.copytree(predicted, tmp_path / "out")


def test_the_model_averages_its_folds_and_the_tumour_is_hot(trained, predicted):
    saved, rows = (
        SavedModel.load(*find_model(trained), "cpu"),
        by_slide(predicted / "predictions.csv"),
    )
    assert [row["prediction"] for row in rows.values()] == ["normal", "tumor"] * 2
    bag = Bag(FeatureFile.open(predicted / "features" / "s21.h5")[:])
    each = [score_bags(fold, [bag])[0].bag_logits[1] for fold in saved.folds]
    expected = np.mean(each) + saved.info.calibration.offset[1]
    assert float(rows["s21"]["logit_tumor"]) == pytest.approx(expected, abs=1e-5)
    with h5py.File(predicted / "scores" / "s21.h5") as file:
        in_tumour = ((file["coords"][:] >= 128) & (file["coords"][:] < 384)).all(axis=1)
        assert file["logits"][:, 1][in_tumour].min() > file["logits"][:, 1][~in_tumour].max()


def test_evidence_adds_up_to_the_logit_under_a_temperature(trained_copy, predicted, tmp_path):
    path = trained_copy / "model" / "model.json"
    info = json.loads(path.read_text())
    offset = info["calibration"]["offset"][1]
    info["calibration"] |= {"offset": [0.5, -0.5], "temperature": 2.5, "least_probability": 1e-12}
    path.write_text(json.dumps(info))
    patchlight.predict(trained_copy / "model", predicted, out=tmp_path / "out")
    row, plain = (
        by_slide(folder / "predictions.csv")["s21"] for folder in (tmp_path / "out", predicted)
    )
    features = json.loads((tmp_path / "out" / "heatmaps" / "s21.geojson").read_text())["features"]
    evidence = sum(one["properties"]["measurements"].get("evidence_tumor", 0) for one in features)
    assert evidence == pytest.approx(float(row["logit_tumor"]), rel=1e-4)
    assert evidence == pytest.approx((float(plain["logit_tumor"]) - offset) / 2.5 - 0.5, rel=1e-4)
    assert row["prediction_set"] == "normal | tumor"
    assert "undecided" in patchlight.status(tmp_path / "out").metrics["caution_codes"]


def test_a_second_run_changes_nothing_and_new_slides_join_the_table(
    trained, cohort, new_cohort, out, caplog
):
    before = snapshot(out)
    patchlight.predict(trained, new_cohort / "slides", out=out, workers=1, device="cpu")
    assert snapshot(out) == before
    shutil.copy(cohort / "slides" / "s00.tiff", out / "renamed.tiff")
    patchlight.predict(trained, out / "renamed.tiff", out=out, overlap=0.5)
    rows = read_csv(out / "predictions.csv")
    assert [row["in_training"] for row in rows] == ["True"] + ["False"] * 4
    assert all(
        text in caplog.text
        for text in ("): The model was trained on this slide", "overlap is 0.0, not 0.5")
    )


def test_other_tiling_and_a_coarse_scan_are_cautions_in_every_output(trained, tmp_path):
    slide = write_tiff(tmp_path / "s21.tiff", scene(tumour=True), mpp=2)
    out = tmp_path / "out"
    patchlight.predict(trained, slide, out=out, overlap=0.5, workers=1)
    assert PatchScores.load(out / "scores" / "s21.h5").is_tiled_otherwise
    for name in ("report.html", "heatmaps/s21.html", "heatmaps/s21.geojson"):
        text = (out / name).read_text()
        assert "its prediction is not calibrated" in text
        assert "enlarged 2.0 times" in text


def test_a_patients_slides_are_scored_as_one_bag(trained, new_cohort, out, tmp_path):
    table = write_csv(
        tmp_path / "t.csv", [{"slide": f"s2{i}", "patient": "ab"[i // 2]} for i in range(4)]
    )
    patchlight.predict(trained, new_cohort / "slides", labels=table, out=out)
    slides, patients = by_slide(out / "predictions.csv"), read_csv(out / "patients.csv")
    assert [(row["patient"], row["slides"]) for row in patients] == [("a", "2"), ("b", "2")]
    logits = [float(row["logit_tumor"]) for row in (slides["s20"], patients[0], slides["s21"])]
    assert logits[0] < 0 < logits[1] < logits[2]


def test_refusals_write_nothing(trained, trained_copy, new_cohort, out, make_encoder, tmp_path):
    before = snapshot(trained), snapshot(out)
    with pytest.raises(InputError, match="never writes"):
        patchlight.predict(trained, new_cohort / "slides", out=trained, overwrite=True)
    with pytest.raises(InputError, match="another recipe"):
        patchlight.predict(
            trained, new_cohort / "slides", out=tmp_path / "new", encoder=make_encoder(5)
        )
    path = trained_copy / "model" / "model.json"
    model = json.loads(path.read_text())
    model["calibration"]["threshold"] = 0.123
    path.write_text(json.dumps(model))
    with pytest.raises(InputError, match=r"model id.*--overwrite"):
        patchlight.predict(trained_copy, new_cohort / "slides", out=out)
    assert (snapshot(trained), snapshot(out)) == before
    assert not (tmp_path / "new").exists()

    patchlight.predict(trained_copy, new_cohort / "slides" / "s20.tiff", out=out, overwrite=True)
    assert (
        [path.stem for path in (out / "scores").glob("*.h5")]
        == list(by_slide(out / "predictions.csv"))
        == ["s20"]
    )
    (trained_copy / "model" / "weights.safetensors").write_bytes(b"")
    with pytest.raises(InputError, match="Copy the model again"):
        patchlight.predict(trained_copy, new_cohort / "slides", out=tmp_path / "new")


def test_features_that_changed_on_disk_fail_their_slide(trained, out, tmp_path):
    with h5py.File(out / "features" / "s20.h5", "r+") as file:
        file["features"][0, 0] += 1
    result = patchlight.predict(trained, out, out=tmp_path / "new")
    assert (result.counts["done"], list(result.failed)) == (3, ["s20"])


def test_evaluate_ranks_the_patches_of_all_slides_together(out, new_cohort):
    metrics = patchlight.evaluate(
        out, labels=new_cohort / "labels.csv", annotations=new_cohort / "truth"
    ).metrics
    truth, values = [], []
    for index in range(20, 24):
        with h5py.File(out / "scores" / f"s{index}.h5") as file:
            truth += list(
                ((file["coords"][:] >= 128) & (file["coords"][:] < 384)).all(axis=1)
                & (index % 2 == 1)
            )
            values += list(file["logits"][:, 1])
    assert (metrics["patch"]["n"], metrics["patch"]["positives"]) == (len(truth), 32)
    assert metrics["patch"]["average_precision"] == pytest.approx(
        average_precision_score(truth, values)
    )
    assert metrics["slide"]["auroc"] == metrics["patient"]["auroc"] == 1


def test_a_positive_slide_with_no_annotation_is_left_out_and_named(out, new_cohort):
    metrics = patchlight.evaluate(
        out, labels=new_cohort / "labels.csv", annotations=new_cohort / "truth" / "s21.geojson"
    ).metrics
    assert (metrics["patch"]["slides"], metrics["patch"]["unannotated_positive_slides"]) == (
        3,
        ["s23"],
    )


def test_evaluate_never_replaces_cross_validation_figures(trained_copy, cohort, tmp_path):
    before, rows = patchlight.status(trained_copy).metrics, read_csv(cohort / "labels.csv")
    flipped = write_csv(
        tmp_path / "t.csv", [row | {"label": rows[i ^ 1]["label"]} for i, row in enumerate(rows)]
    )
    after = patchlight.evaluate(trained_copy, labels=flipped).metrics
    assert after.pop("evaluation")["slide"]["auroc"] == 0
    assert after == before
    with pytest.raises(InputError, match="but has 'polyp'"):
        patchlight.evaluate(
            trained_copy, labels=write_csv(tmp_path / "t.csv", [rows[0] | {"label": "polyp"}])
        )


def test_the_real_svs_files_go_through_predict(trained, data, tmp_path):
    table = write_csv(
        tmp_path / "t.csv", [{"path": path} for path in (data / "slides").glob("*.svs")]
    )
    first = patchlight.predict(trained, table, out=tmp_path / "out")
    assert first.counts["done"] == 1
    assert "--slide-mpp" in first.failed["tcga-cr-7395-01a-01-ts1"]
    assert (
        patchlight.predict(trained, table, out=tmp_path / "out", slide_mpp=0.25).counts["done"] == 2
    )
    assert len(list((tmp_path / "out" / "heatmaps").glob("*.png"))) == 2
