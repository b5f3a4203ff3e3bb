"""The findings agree with the prediction, in every output and for scores of earlier formats."""

import json
from dataclasses import replace

import h5py
import numpy as np
import pytest

from patchlight.cautions import CautionKind
from patchlight.heatmaps import footer
from patchlight.heatmaps.exports import write_geojson
from patchlight.heatmaps.page import render_page
from patchlight.heatmaps.records import FalseAlarms, Summary, in_words
from patchlight.heatmaps.scores import PatchScores
from patchlight.store.model_info import Calibration
from patchlight.tiling.overview import blank_overview
from tests.cohorts import task_for
from tests.heatmaps.maps import png_of, scores_of

GRID = np.indices((30, 30)).reshape(2, -1).T[:, ::-1] * 100
COLUMN, ROW = (GRID // 100).T
TUMOUR = (abs(COLUMN - 5) < 4) & (abs(ROW - 5) < 4)
SECOND_FOCUS = (abs(COLUMN - 20) < 3) & (abs(ROW - 5) < 3)
SPECKS = (COLUMN % 3 == 0) & (ROW == 20)
# Half of these slides have a finding that is stronger than any here, and the others a speck.
OFTEN = FalseAlarms((9,) * 10 + (1000,) * 10, 900, 900)
# These are a twentieth of the size. One has a finding, of the strength of a speck.
SMALL_FIELDS = FalseAlarms((0,) * 53 + (9,), 45, 49)


def slide(is_hot, prediction="tumor", false_alarms=None, cautions=()):
    summary = Summary(prediction, {}, list(cautions))
    overview = blank_overview(3000, 3000, 1.0)
    named = {"summary": summary, "background": "normal", "false_alarms": false_alarms}
    return scores_of(GRID, 100, overview, is_hot, **named)


def sizes(findings):
    return [finding.patches for finding in findings]


@pytest.mark.parametrize("false_alarms", [None, FalseAlarms((0,) * 8, 900), OFTEN, SMALL_FIELDS])
def test_what_carries_the_prediction_is_a_lesion_and_specks_are_not(false_alarms):
    findings = slide(TUMOUR | SECOND_FOCUS | SPECKS, "tumor", false_alarms).findings
    assert (sizes(findings.lesions), sizes(findings.candidates)) == ([49, 25], [1] * 10)
    assert "rests on lesions 1 and 2" in findings.describe_risk()
    assert ("normal slides often show" in findings.describe_risk()) == (false_alarms is OFTEN)
    assert findings.record.cells()["longest_diameter_mm"] == pytest.approx(0.99, abs=0.01)
    assert not slide(TUMOUR | SPECKS, "normal", false_alarms).findings.lesions


def test_of_many_equal_specks_only_one_is_a_lesion():
    assert slide(SPECKS).findings.record.lesions == 1


def test_a_speck_on_which_the_model_puts_its_weight_is_a_lesion():
    weight = np.where(np.arange(900) == SPECKS.argmax(), 0.5, 0.5 / 899).astype(np.float32)
    assert sizes(replace(slide(TUMOUR | SPECKS), weight=weight).findings.lesions) == [49, 1]


def test_a_map_that_failed_its_check_has_only_its_strongest_finding_as_a_lesion():
    scores = slide(TUMOUR | SECOND_FOCUS, "tumor", OFTEN, [str(CautionKind.BAD_MAP())])
    assert sizes(scores.findings.lesions) == [49]


def test_a_prediction_with_no_hot_patch_says_what_it_rests_on():
    assert "too weak to outline" in slide(COLUMN < 0).findings.record.describe_all()


def test_the_predicted_class_comes_first_and_another_class_needs_its_rate():
    kinds = np.select([TUMOUR, SECOND_FOCUS, SPECKS], [1, 2, 1])
    named = {"classes": ("normal", "adenoma", "cancer"), "drawn_class": "cancer"}
    scores = slide(TUMOUR, "cancer", FalseAlarms((9,) * 20, 900, 900))
    findings = replace(scores, logits=8 * np.eye(3, dtype=np.float32)[kinds], **named).findings
    listed = [(one.of_class, one.carries_prediction) for one in findings.lesions]
    assert listed == [("cancer", True), ("adenoma", False)]


def test_the_check_of_the_map_does_not_count_a_lesion_that_only_the_prediction_made():
    assert not slide(TUMOUR, "tumor", OFTEN).findings.record.raises_alarm
    assert slide(TUMOUR, "normal", FalseAlarms((9,) * 20, 900)).findings.record.raises_alarm


@pytest.fixture
def written(monkeypatch):
    """The lines of text that are drawn on pictures."""
    lines = []
    lettering = footer._lettering
    monkeypatch.setattr(
        footer, "_lettering", lambda text, *rest: lines.append(text) or lettering(text, *rest)
    )
    return lines


def test_a_far_larger_slide_has_no_rate_and_every_output_says_why_in_full(tmp_path, written):
    slide(TUMOUR | SPECKS, "tumor", SMALL_FIELDS).save(tmp_path / "a.h5")
    scores = PatchScores.load(tmp_path / "a.h5")
    assert {finding.false_alarm_rate for finding in scores.findings.listed} == {None}
    said = scores.findings.record.describe_all()
    assert "unknown, because this slide has 20 times the tissue" in said
    png_of(scores, tmp_path, size_px=100)
    assert said in " ".join(written)
    assert said in render_page(scores, None)
    write_geojson(scores, tmp_path / "a.geojson")
    document = json.loads((tmp_path / "a.geojson").read_text())
    assert document["findings_text"] == said
    lesion, candidate = (feature["properties"] for feature in document["features"][900:902])
    assert lesion["metadata"]["ANNOTATION_DESCRIPTION"].startswith("The prediction rests on it.")
    assert candidate["classification"]["name"] == "Predicted tumor, candidate"


def test_scores_of_format_3_keep_the_findings_that_their_tables_and_reviews_know(tmp_path):
    slide(TUMOUR | SPECKS, "tumor", OFTEN).save(tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        assert file.attrs["format_version"] == 4
        file.attrs["format_version"] = 3
    scores = PatchScores.load(tmp_path / "a.h5")
    assert scores.findings.record.lesions == 0
    assert replace(scores, false_alarms=None).findings.record.lesions == 11
    assert replace(scores, false_alarms=SMALL_FIELDS).findings.record.has_rates


def test_a_rate_over_the_limit_never_reads_as_the_limit():
    assert [in_words(rate) for rate in (0.1, 0.102, 0.62, 0.99)] == [
        "about 1 in 10",
        "about 1 in 9",
        "about 6 in 10",
        "nearly all",
    ]


def test_a_probability_is_shown_on_its_side_of_the_threshold():
    task = task_for(["normal", "tumor"])
    calibration = Calibration(threshold=0.7)
    prediction = task.predict(np.log([0.302, 0.698]), calibration)
    summary = task.display.legend(prediction, None, calibration).summary
    assert summary.prediction == "normal"
    assert summary.facts == {
        "Probability": "normal 30.2%, tumor 69.8%",
        "Rule": "A prediction of tumor needs a probability of at least 70.0%.",
    }
    low = Calibration(threshold=0.003)
    summary = task.display.legend(task.predict(np.zeros(2), low), None, low).summary
    assert summary.facts["Rule"].endswith("at least 0.3%.")
    assert task.display.listed_threshold(prediction) == 0.7
    assert task.with_positive("normal").display.listed_threshold(prediction) == pytest.approx(0.3)


def test_a_lesion_is_never_certain():
    assert "<td>&gt;99%</td>" in render_page(slide(TUMOUR), None)


def test_a_slide_that_was_tiled_otherwise_has_no_rate(tmp_path):
    replace(slide(TUMOUR, "tumor", OFTEN), is_tiled_otherwise=True).save(tmp_path / "a.h5")
    findings = PatchScores.load(tmp_path / "a.h5").findings
    assert [lesion.false_alarm_rate for lesion in findings.lesions] == [None]
    assert "tiled with other settings" in findings.describe_risk()


@pytest.mark.parametrize("absent", [("weight",), ("weight", "evidence"), ("logits", "evidence")])
def test_every_output_is_written_for_a_model_that_lacks_some_values(tmp_path, absent):
    scores = replace(slide(TUMOUR | SPECKS), **dict.fromkeys(absent))
    png_of(scores, tmp_path, size_px=100)
    write_geojson(scores, tmp_path / "a.geojson")
    assert ("rests on lesion 1." in render_page(scores, None)) == ("logits" not in absent)


def test_a_lesion_is_not_called_the_reason_where_a_caution_says_that_the_map_is_not():
    caution = CautionKind.MAP_EXPLAINS_LITTLE.wording
    said = slide(TUMOUR, cautions=[caution]).findings.record.describe_all()
    assert "The map's part of the prediction rests on lesion 1." in said
    assert "The prediction rests on lesion 1." in slide(TUMOUR).findings.record.describe_all()
