"""New slides that come in several lots, from known patients, or from another lab."""

import shutil
import urllib.request

import numpy as np
import pytest

import patchlight
from patchlight import InputError
from tests.cohorts import bag, by_slide, read_csv, train, write_bags, write_csv


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_bags(folder, 40)
    return train(folder).folder


def predict(model, folder, bags, patients=None, out="out", **settings):
    """Predict these bags, by name, from a new folder of their own."""
    source = folder / f"lot{len(list(folder.glob('lot*.csv')))}"
    source.mkdir()
    for name, features in bags.items():
        np.save(source / f"{name}.npy", features)
    rows = [{"slide": slide, "patient": patient} for slide, patient in (patients or {}).items()]
    labels = write_csv(source.with_suffix(".csv"), rows) if rows else None
    return patchlight.predict(model, source, labels=labels, out=folder / out, workers=1, **settings)


def test_a_patients_later_slide_is_scored_with_their_earlier_one(model, tmp_path):
    bags = {"a": bag(0, 100), "b": bag(1, 101)}
    predict(model, tmp_path, bags, {"a": "500", "b": "500"}, out="together")
    predict(model, tmp_path, {"a": bags["a"]}, {"a": "500"})
    predict(model, tmp_path, {"b": bags["b"]}, {"b": "500.0"})
    (patient,) = read_csv(tmp_path / "out" / "patients.csv")
    assert (patient["slides"], patient["prediction"]) == ("2", "tumor")
    assert [patient] == read_csv(tmp_path / "together" / "patients.csv")

    predict(model, tmp_path, {"b": bags["b"]}, {"b": "501"})
    assert [row["prediction"] for row in read_csv(tmp_path / "out" / "patients.csv")] == [
        "normal",
        "tumor",
    ]
    shutil.rmtree(tmp_path / "lot1")
    with pytest.raises(InputError, match="no longer where they were: a"):
        predict(model, tmp_path, {"c": bag(1, 102)}, {"c": "500"})


def test_the_same_holds_for_slides(trained, new_cohort, tmp_path):
    labels = write_csv(tmp_path / "t.csv", [{"slide": f"s2{i}", "patient": "x"} for i in (0, 1)])
    for name in ("s20", "s21"):
        slide = new_cohort / "slides" / f"{name}.tiff"
        patchlight.predict(trained, slide, labels=labels, out=tmp_path / "out", workers=1)
    assert [row["prediction"] for row in read_csv(tmp_path / "out" / "patients.csv")] == ["tumor"]


def test_another_slide_of_a_training_patient_is_flagged_though_the_model_holds_no_name(
    model, tmp_path
):
    result = predict(
        model, tmp_path, {"a": bag(0, 100), "b": bag(1, 101)}, {"a": "P17", "b": "new"}
    )
    assert [row["in_training"] for row in read_csv(tmp_path / "out" / "predictions.csv")] == [
        "True",
        "False",
    ]
    (caution,) = (
        text
        for text in result.metrics["cautions"]
        if "1 slide (a): The model was trained on a patient" in text
    )
    assert caution[:60] in (tmp_path / "out" / "report.html").read_text()
    assert "p17" not in (model / "model" / "model.json").read_text()


def test_a_shifted_cohort_is_named_once_and_only_what_stands_out_is_flagged(model, tmp_path):
    bags = {f"n{i}": bag(i % 2, 100 + i) + np.arange(12) % 2 * 2 for i in range(12)}
    cautions = predict(model, tmp_path, bags | {"odd": bag(0, 99) + 40}).metrics["cautions"]
    assert sum("This cohort has shifted" in text for text in cautions) == 1
    rows = by_slide(tmp_path / "out" / "predictions.csv")
    assert {row["unlike_training"] for row in rows.values()} == {"True"}
    assert [slide for slide in rows if rows[slide]["outlier_in_cohort"] == "True"] == ["odd"]


def test_predict_can_keep_to_the_tables_slides(model, tmp_path):
    result = predict(
        model, tmp_path, {"a": bag(0, 100), "b": bag(1, 101)}, {"b": "x"}, only_listed=True
    )
    assert (sum(result.counts.values()), list(by_slide(tmp_path / "out" / "predictions.csv"))) == (
        1,
        ["b"],
    )


def test_a_name_too_long_for_its_files_costs_only_its_slide(trained, new_cohort, tmp_path):
    for name in ("s20", "x" * 250):
        shutil.copy(new_cohort / "slides" / "s20.tiff", tmp_path / f"{name}.tiff")
    result = patchlight.predict(trained, tmp_path, out=tmp_path / "out", workers=1)
    assert (result.counts["done"], "250 bytes" in result.failed["x" * 250]) == (1, True)
    assert patchlight.status(tmp_path / "out").counts == result.counts


def test_settings_that_tile_left_do_not_beat_the_models(trained, predicted, new_cohort, tmp_path):
    slide = new_cohort / "slides" / "s21.tiff"
    patchlight.tile(slide, out=tmp_path, overlap=0.5, workers=1)
    patchlight.predict(trained, slide, out=tmp_path, workers=1)
    now, then = (by_slide(out / "predictions.csv")["s21"] for out in (tmp_path, predicted))
    assert now["logit_tumor"] == then["logit_tumor"]


def test_view_does_not_mind_a_table_that_excel_saved_again(trained_copy):
    table = trained_copy / "predictions.csv"
    table.write_text(table.read_text().replace(",", ";").replace(".", ","))
    with patchlight.view(trained_copy) as viewer:
        assert urllib.request.urlopen(viewer.url).read().count(b'href="heatmaps/') == 12
