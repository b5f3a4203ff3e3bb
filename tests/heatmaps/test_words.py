"""What a page and a picture say of a slide, and the size of what is always written."""

import json
from dataclasses import replace

import numpy as np
import pytest

from patchlight.heatmaps import footer as fonts
from patchlight.heatmaps.close_ups import support
from patchlight.heatmaps.exports import write_geojson
from patchlight.heatmaps.records import Summary
from patchlight.heatmaps.scores import PatchScores
from patchlight.report.slides import slide_summary
from patchlight.store.model_info import Calibration, find_model
from patchlight.store.predictions import SlidePrediction
from patchlight.tiling.overview import blank_overview
from tests.cohorts import task_for


def scores_of(logits, prediction):
    logits = np.float32(logits)
    classes = ("normal", "tumor", *map(str, range(logits.shape[1] - 2)))
    evidence = logits / len(logits)
    return PatchScores(
        slide="s",
        model_id="m",
        inputs_digest="",
        classes=classes,
        drawn_class="tumor",
        slide_logits=evidence.sum(axis=0),
        summary=Summary(prediction),
        coords=8 * np.column_stack(np.divmod(np.arange(len(logits)), 300)),
        footprint_px=8,
        overview=blank_overview(2400, 2400, 1),
        logits=logits,
        evidence=evidence,
        background="normal",
    )


@pytest.mark.parametrize(
    ("odds", "prediction", "said"),
    [
        (
            [1, 1, -3, -3],
            "normal",
            "2 of 4 patches look like tumor, but they are outweighed. The evidence against it "
            "weighs 3.0 times",
        ),
        ([2, -1], "normal", "short of what the model needs"),
        ([-1, -1], "normal", "None of 2 patches looks like tumor."),
        ([-1, -1], "tumor", "rests on weak signs"),
        ([3, -1], "tumor", "1 of 2 patches looks like tumor."),
    ],
)
def test_the_prediction_is_explained(odds, prediction, said):
    assert said in support(scores_of(np.outer(odds, [-1, 1]), prediction))


def test_an_undecided_prediction_has_a_caution(trained):
    task, info = task_for(["normal", "tumor"]), find_model(trained)[1]

    def caution(odds, **fitted):
        prediction = task.predict(np.array([0, odds]), Calibration(**fitted))
        slide = SlidePrediction(
            slide="s", patient="p", model_id="", of_slide=prediction, of_patient=prediction
        )
        summary = slide_summary(task, info, slide, None)
        return " ".join(summary.cautions) if summary.is_undecided else ""

    assert "cannot rule out normal" in caution(0.2)
    assert "cannot rule out normal" in caution(2, least_probability=0.05)
    assert not caution(2)
    assert not caution(0.6, least_probability=0.4), "Its prediction set has one class."
    assert not caution(0.2, threshold=0.1)


def test_letters_that_no_font_has_are_spelt_out(monkeypatch):
    monkeypatch.setattr(fonts, "_font_with", lambda letters: None)
    assert fonts.legible("胃癌 é-1", 12)[0] == "WeiAi é-1"


def test_the_geojson_that_is_always_written_stays_small(tmp_path):
    logits = np.random.default_rng(0).normal(0, 0.5, (60_000, 30))
    logits[-1, 1] = 9
    scores = scores_of(logits, "tumor")
    write_geojson(scores, tmp_path / "a", whole=False)
    assert (tmp_path / "a").stat().st_size < 7e6
    document = json.loads((tmp_path / "a").read_text())
    assert document["is_whole"] is False
    assert document["features"][-2]["properties"]["measurements"]["p_tumor"] > 0.99
    few = replace(scores, coords=scores.coords[:2000], logits=logits[:2000], evidence=logits[:2000])
    write_geojson(few, tmp_path / "a")
    assert (
        len(json.loads((tmp_path / "a").read_text())["features"][0]["properties"]["measurements"])
        == 60
    )
