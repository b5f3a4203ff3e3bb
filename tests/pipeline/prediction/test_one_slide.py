"""`Model.predict` on a slide's path."""

import gc
import json
import pickle
import shutil
import sys
import tempfile

import numpy as np
import psutil
import pytest
from matplotlib.figure import Figure

import patchlight
from patchlight import InputError, SlideError
from patchlight.store.records import write_rows
from tests import slides
from tests.cohorts import GEOMETRY, TASK_SETTINGS, by_slide, train, write_csv, write_outcome_bags


@pytest.fixture(scope="module")
def model(trained):
    return patchlight.load_model(trained, workers=1)


def as_in_table(prediction, folder):
    write_rows(folder / "row.csv", [prediction])
    return by_slide(folder / "row.csv")[prediction["slide"]]


def workers():
    children = psutil.Process().children()
    return {child for child in children if "extraction.worker" in " ".join(child.cmdline())}


def test_a_slide_gets_the_row_the_scores_and_the_features_of_predict(
    model, predicted, new_cohort, tmp_path
):
    for slide in ("s20", "s21"):
        prediction = model.predict(new_cohort / "slides" / f"{slide}.tiff")
        assert as_in_table(prediction, tmp_path) == by_slide(predicted / "predictions.csv")[slide]
        np.testing.assert_equal(prediction.scores, patchlight.read_scores(predicted, slide))
        stored = patchlight.read_features(predicted, slide)
        np.testing.assert_equal(vars(prediction.features), vars(stored))
        assert model.predict(stored)["p_tumor"] == pytest.approx(prediction["p_tumor"])
        assert model.predict(predicted / "features" / f"{slide}.h5") == prediction
        assert json.loads(json.dumps(prediction)) == prediction


def test_its_heatmap_is_that_of_the_folder(model, predicted, new_cohort):
    prediction = model.predict(str(new_cohort / "slides" / "s21.tiff"))
    copy = pickle.loads(pickle.dumps(prediction))
    from_memory = patchlight.plot_heatmap(copy, ax=Figure().subplots())
    from_folder = patchlight.plot_heatmap(predicted, "s21", Figure().subplots())
    assert from_memory.images
    for ours, theirs in zip(from_memory.images, from_folder.images, strict=True):
        np.testing.assert_array_equal(ours.get_array(), theirs.get_array())


def test_a_training_slide_is_flagged(model, cohort, caplog):
    prediction = model.predict(cohort / "slides" / "s01.tiff")
    assert prediction["in_training"] is True
    assert any("trained on this slide" in text for text in prediction.cautions)
    assert "s01: The model was trained on this slide" in caplog.text


def test_another_file_of_the_same_name_is_not_taken_for_the_first(model, new_cohort, tmp_path):
    predictions = []
    for slide in ("s20", "s21"):
        shutil.copy(new_cohort / "slides" / f"{slide}.tiff", tmp_path / "slide.tiff")
        predictions.append(model.predict(tmp_path / "slide.tiff")["prediction"])
    assert predictions == ["normal", "tumor"]


def test_what_cannot_be_predicted_is_refused_and_the_model_goes_on(model, new_cohort, tmp_path):
    (tmp_path / "garbage.svs").write_bytes(b"no slide")
    slides.write_tiff(tmp_path / "glass.tiff", np.full((512, 512, 3), slides.GLASS, np.uint8))
    slides.write_tiff(tmp_path / "bare.tiff", slides.scene(tumour=True, seed=21), mpp=None)
    with pytest.raises(InputError, match="does not exist"):
        model.predict(tmp_path / "absent.svs")
    with pytest.raises(InputError, match="has 4 slides"):
        model.predict(new_cohort / "slides")
    with pytest.raises(SlideError, match="garbage: "):
        model.predict(tmp_path / "garbage.svs")
    with pytest.raises(SlideError, match="No patch has enough tissue"):
        model.predict(tmp_path / "glass.tiff")
    with pytest.raises(SlideError, match="slide-mpp"):
        model.predict(tmp_path / "bare.tiff")
    given = model.predict(tmp_path / "bare.tiff", slide_mpp=0.5)
    table = write_csv(tmp_path / "t.csv", [{"slide": "bare", "mpp": 0.5}])
    assert given == model.predict(tmp_path / "bare.tiff", labels=table)
    assert given["prediction"] == "tumor"


def test_regions_hold_for_one_slide_only(model, new_cohort, tmp_path):
    slide = new_cohort / "slides" / "s21.tiff"
    slides.write_annotations(tmp_path / "s21.geojson", slides.square(128, 128, 192))
    inside = model.predict(slide, roi=tmp_path)
    assert 0 < len(inside.features.features) <= 9 < len(model.predict(slide).features.features)


def test_the_encoder_is_loaded_once_and_nothing_is_left_behind(
    trained, tiny, new_cohort, tmp_path, monkeypatch
):
    encoder = shutil.copytree(tiny["encoder"], tmp_path / "encoder")
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.chdir(scratch)
    earlier = workers()
    model = patchlight.load_model(trained, encoder=encoder, workers=1)
    model.predict(new_cohort / "slides" / "s20.tiff")
    (worker,) = workers() - earlier
    shutil.rmtree(encoder)
    assert model.predict(new_cohort / "slides" / "s21.tiff")["prediction"] == "tumor"
    assert not [path for path in scratch.rglob("*") if path.is_file()]
    assert pickle.loads(pickle.dumps(model)).outputs == model.outputs

    del model
    gc.collect()
    assert not worker.is_running()
    assert not list(scratch.glob("patchlight*"))


def test_the_model_goes_on_after_ctrl_c(trained, new_cohort, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    model = patchlight.load_model(trained, workers=1)
    with monkeypatch.context() as patch:
        patch.setattr("patchlight.pipeline.extraction.supervisor.Tally.on_progress", interrupt)
        with pytest.raises(KeyboardInterrupt):
            model.predict(new_cohort / "slides" / "s20.tiff")
    assert model.predict(new_cohort / "slides" / "s21.tiff")["prediction"] == "tumor"


def test_another_encoder_and_a_folders_setting_are_refused(trained, make_encoder, new_cohort):
    model = patchlight.load_model(trained, encoder=make_encoder(1), workers=1)
    with pytest.raises(InputError, match="another recipe"):
        model.predict(new_cohort / "slides" / "s20.tiff")
    with pytest.raises(InputError, match="shard is for an output folder"):
        patchlight.load_model(trained, shard="0/2")
    with pytest.raises(InputError, match="no setting 'epochs'"):
        patchlight.load_model(trained, epochs=3)


def test_a_slide_encoder_is_loaded_once_too(trained, cohort, new_cohort, tmp_path, monkeypatch):
    (tmp_path / "pooled_once.py").write_text(
        "loads = []\n"
        "def mean():\n"
        "    loads.append(1)\n"
        "    return lambda features, coords, side: features.mean(0)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    named = {"slide_encoder": "pooled_once:mean", "workers": 1}
    out = shutil.copytree(trained, tmp_path / "out")
    labels = cohort / "labels.csv"
    patchlight.run(cohort / "slides", labels=labels, out=out, epochs=2, overwrite=True, **named)
    loads = sys.modules["pooled_once"].loads
    loads.clear()

    model = patchlight.load_model(out, **named)
    for slide in ("s20", "s21"):
        prediction = model.predict(new_cohort / "slides" / f"{slide}.tiff")
    assert loads == [1]
    assert len(prediction.features.features) == 1
    with pytest.raises(InputError, match="has no patch scores"):
        patchlight.plot_heatmap(prediction)


def test_covariates_come_from_a_table(new_cohort, tmp_path):
    write_outcome_bags(tmp_path, 36)
    write_outcome_bags(tmp_path / "new", 1, first=100)
    settings = TASK_SETTINGS["survival"] | GEOMETRY | {"covariate": "age", "heatmaps": "none"}
    folder = train(tmp_path, epochs=2, **settings).folder
    file, table = tmp_path / "new" / "bags" / "s100.h5", tmp_path / "new" / "labels.csv"
    patchlight.predict(folder, file, labels=table, out=tmp_path / "predicted", **GEOMETRY)

    model = patchlight.load_model(folder, **GEOMETRY)
    row = as_in_table(model.predict(file, labels=table), tmp_path)
    assert row == by_slide(tmp_path / "predicted" / "predictions.csv")["s100"]
    with pytest.raises(InputError, match="needs each patient's age"):
        model.predict(file)
    with pytest.raises(InputError, match="another tool's features"):
        model.predict(new_cohort / "slides" / "s20.tiff")
