"""False-alarm rates, the candidates that they set apart, and the picture of both."""

import json
from dataclasses import replace

import numpy as np
import pytest
import shapely

from patchlight.heatmaps.exports import write_geojson
from patchlight.heatmaps.layers import main_layer
from patchlight.heatmaps.raster import tint
from patchlight.heatmaps.records import FalseAlarms
from patchlight.heatmaps.scores import PatchScores
from tests.heatmaps.test_lesions import with_hot

BLOCK = [(x, y) for x in range(4, 8) for y in range(5, 8)]
# A hot patch has log-odds of 8. Four of these 19 slides have one, and none has two together.
SEEN = FalseAlarms((0,) * 15 + (9,) * 4, patches=100)


def test_a_rate_is_the_conformal_rank():
    assert SEEN.rates(np.array([8, 9, 10]), 100) == pytest.approx([0.25, 0.25, 0.05])


@pytest.mark.parametrize("times", [1, 10])
def test_one_normal_slide_in_ten_at_most_has_a_lesion_though_it_be_larger(times):
    rng, raised = np.random.default_rng(0), []
    for _ in range(200):
        seen = FalseAlarms(tuple(rng.exponential(size=(30, 20)).max(axis=1)), patches=100)
        new = rng.exponential(size=(20, 20 * times)).max(axis=1)
        raised.append(seen.rates(new, 100 * times) <= 0.1)
    assert np.mean(raised) <= 0.11
    assert seen.rates(np.array([100.0]), 100 * times) <= 0.1


def test_eight_slides_give_no_rate():
    few = FalseAlarms((0,) * 8, 100)
    findings = replace(with_hot((0, 0)), false_alarms=few).findings
    assert [lesion.false_alarm_rate for lesion in findings.lesions] == [None]
    assert "there are 8" in few.why_no_rates


def test_a_candidate_is_not_measured_like_a_lesion_but_its_area_counts(tmp_path):
    replace(with_hot((0, 0), *BLOCK), false_alarms=SEEN).save(tmp_path / "a.h5")
    scores = PatchScores.load(tmp_path / "a.h5")
    (lesion,), (candidate,) = scores.findings.lesions, scores.findings.candidates
    assert (lesion.false_alarm_rate, candidate.false_alarm_rate) == pytest.approx((0.05, 0.25))
    assert scores.findings.record.positive_mm2 == pytest.approx(
        lesion.area_mm2 + candidate.area_mm2
    )
    assert "1 in 20" in scores.findings.describe_risk()
    write_geojson(scores, tmp_path / "a.geojson")
    features = json.loads((tmp_path / "a.geojson").read_text())["features"]
    sized = ["area_mm2" in feature["properties"]["measurements"] for feature in features[-2:]]
    assert sized == [True, False]
    alone = replace(with_hot((0, 0)), false_alarms=SEEN).findings
    assert alone.describe().startswith("1 candidate, in 1% of the tissue, but none")
    assert "does not clear" in alone.describe_risk()


def test_a_staircase_of_patches_gets_a_smooth_outline_of_its_own_area():
    cells = [(x, y) for x in range(1, 8) for y in range(1, x + 1)]
    (lesion,) = with_hot(*cells).findings.lesions
    squares = shapely.union_all([shapely.box(x, y, x + 1, y + 1) for x, y in cells])
    assert lesion.outline.area == pytest.approx(200**2 * squares.area, rel=0.02)
    assert lesion.outline.length < 0.85 * 200 * squares.length


def test_nuclei_keep_most_of_their_contrast_under_the_hottest_colour():
    tissue = np.array([[(60, 30, 110), (230, 170, 210)]], np.uint8)
    yellow = main_layer(with_hot()).colours(np.ones((1, 2)))
    painted = tint(tissue, yellow, np.ones((1, 2), bool))
    bare, under = (np.diff(pixels[0] @ (0.3, 0.59, 0.11)).item() for pixels in (tissue, painted))
    assert under > 0.8 * bare
