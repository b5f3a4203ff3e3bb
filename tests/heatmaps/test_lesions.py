"""Lesions: their sizes, their place in every output, and their score against annotations."""

import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import shapely

import patchlight
from patchlight.heatmaps import lesions
from patchlight.heatmaps.scores import PatchScores
from patchlight.pipeline.evaluation.patch_metrics import Detections, froc, match_lesions
from patchlight.tiling.overview import blank_overview
from tests.cohorts import by_slide, read_csv
from tests.heatmaps.maps import scores_of
from tests.slides import square, write_annotations

GRID = np.indices((10, 10)).reshape(2, -1).T[:, ::-1] * 200


def with_hot(*cells, mpp=0.5):
    """Ten by ten patches of 0.1 mm."""
    is_hot = [(x // 200, y // 200) in cells for x, y in GRID]
    return scores_of(GRID, 200, blank_overview(2000, 2000, mpp), is_hot)


def test_lesions_are_measured_in_millimetres_and_the_largest_comes_first():
    scores = with_hot((0, 0), *((x, y) for x in range(4, 8) for y in range(5, 8)))
    scores.logits[65] = [-5, 5]
    large, small = scores.findings.lesions
    assert (large.area_mm2, large.diameter_mm) == pytest.approx((0.12, 0.5))
    assert (small.area_mm2, small.diameter_mm) == pytest.approx((0.01, 0.1 * math.sqrt(2)))
    assert (large.patches, large.peak_px) == (12, (1100, 1300))
    assert large.peak_probability == pytest.approx(1 / (1 + math.exp(-10)))
    assert (scores.findings.record.lesions, scores.findings.record.positive_share) == (
        2,
        pytest.approx(0.13),
    )


def test_patches_that_touch_at_a_corner_are_one_lesion():
    (lesion,) = with_hot((1, 1), (2, 2)).findings.lesions
    assert lesion.outline.is_valid
    assert (lesion.area_mm2, lesion.diameter_mm) == pytest.approx((0.02, 0.2 * math.sqrt(2)), 0.01)


def test_patches_a_pixel_apart_merge_and_a_hole_stays():
    coords = [[x * 101, y * 101] for y in range(3) for x in range(3)]
    scores = scores_of(coords, 100, blank_overview(400, 400, 0.5), np.arange(9) != 4)
    (lesion,) = scores.findings.lesions
    assert lesion.outline.bounds == pytest.approx((0, 0, 302, 302), abs=3)
    assert len(lesion.outline.interiors) == 1


def test_overlapping_patches_are_not_counted_twice():
    scores = scores_of([[0, 0], [100, 0]], 200, blank_overview(400, 400, 0.5), [True, True])
    assert scores.findings.lesions[0].area_mm2 == pytest.approx(0.015)


def test_glass_is_no_part_of_a_lesion_and_a_saved_file_measures_the_same(tmp_path):
    scores = with_hot((0, 0), (1, 0))
    mask = np.ones(scores.overview.pixels.shape[:2], bool)
    mask[:75] = False
    replace(scores, tissue_mask=mask).save(tmp_path / "a.h5")
    findings = PatchScores.load(tmp_path / "a.h5").findings
    assert findings.lesions[0].area_mm2 == pytest.approx(0.01, rel=0.01)
    assert findings.lesions[0].outline.bounds[:2] == pytest.approx((0, 100), abs=1)
    assert findings.lesions[0].outline.bounds[2:] == pytest.approx((400, 200), abs=20)
    assert findings.record.positive_share == pytest.approx(1 / 95)


def test_with_no_scale_a_lesion_has_no_size_in_millimetres():
    (lesion,) = with_hot((3, 3), mpp=None).findings.lesions
    assert set(lesion.measurements()) == {"peak_probability", "patches"}


def test_past_the_limit_the_largest_are_listed_and_all_are_counted(monkeypatch):
    monkeypatch.setattr(lesions, "MOST_LESIONS", 1)
    findings = with_hot((0, 0), (5, 5), (5, 6), (9, 9)).findings
    assert [lesion.patches for lesion in findings.lesions] == [2]
    assert (findings.record.lesions, findings.record.positive_share) == (3, pytest.approx(0.04))


def test_every_class_but_the_background_has_lesions_whichever_is_drawn():
    logits = 8 * np.eye(3, dtype=np.float32)[[0, 2] + [1] * 98]
    named = {"classes": ("adenoma", "normal", "cancer"), "drawn_class": "normal"}
    scores = replace(with_hot(), logits=logits, background="normal", **named)
    assert {lesion.of_class for lesion in scores.findings.lesions} == {"adenoma", "cancer"}


@pytest.mark.parametrize(
    ("folder", "normal", "tumour"), [("trained", "s00", "s01"), ("predicted", "s20", "s21")]
)
def test_the_tables_the_geojson_and_the_page_give_the_same_findings(
    request, folder, normal, tumour
):
    out = request.getfixturevalue(folder)
    slides = by_slide(out / "predictions.csv")
    listed = by_slide(out / "lesions.csv")
    assert set(listed) == {name for name, row in slides.items() if row["prediction"] == "tumor"}
    columns = ("lesions", "positive_share", "largest_area_mm2", "longest_diameter_mm")
    assert [float(slides[normal][name]) for name in columns] == [0, 0, 0, 0]
    area, diameter = 0.128**2, 0.128 * math.sqrt(2)
    expected = pytest.approx([1, 16 / 60, area, diameter], rel=0.02)
    assert [float(slides[tumour][name]) for name in columns] == expected
    assert [int(listed[tumour][axis]) for axis in "xy"] == pytest.approx([256, 256], abs=128)

    geojson = json.loads((out / "heatmaps" / f"{tumour}.geojson").read_text())
    measured = geojson["features"][-1]["properties"]["measurements"]
    assert measured == pytest.approx({name: float(listed[tumour][name]) for name in measured})
    assert geojson["positive_share"] == pytest.approx(float(slides[tumour]["positive_share"]))
    assert "Longest diameter 0.18 mm" in (out / "heatmaps" / f"{tumour}.html").read_text()
    assert "No lesion" in (out / "heatmaps" / f"{normal}.html").read_text()


def test_evaluate_gives_dice_false_patches_and_froc(predicted, new_cohort, tmp_path):
    out = shutil.copytree(predicted, tmp_path / "out")
    truth = shutil.copytree(new_cohort / "truth", tmp_path / "truth")
    write_annotations(truth / "s21.geojson", square(128, 128, 256), square(576, 128, 64))
    normal = PatchScores.load(out / "scores" / "s20.h5")
    normal.logits[:3] = [-1, 1]
    normal.save(out / "scores" / "s20.h5")
    result = patchlight.evaluate(out, labels=new_cohort / "labels.csv", annotations=truth)
    patch = result.metrics["patch"]
    assert patch["dice"] == pytest.approx(2 * 32 / (33 + 35))
    assert patch["false_patches"] == {
        "median": 1.5,
        "mean": 1.5,
        "most": 3,
        "by_slide": {"s20": 3, "s22": 0},
    }
    assert [patch["lesions"][name] for name in ("annotated", "found", "false")] == [3, 2, 1]
    assert patch["froc"] == pytest.approx(2 / 3)
    assert "2 of 3 were found, with 1 false" in (out / "report.html").read_text()
    assert len(read_csv(out / "lesions.csv")) == 2


def test_froc_keeps_to_each_rate_of_false_lesions_also_at_a_tie():
    slides = [
        Detections(np.array([0.99, 0.8, 0.6, 0]), np.array([0.9, 0.8])),
        Detections(np.array([]), np.array([0.7, 0.55])),
    ]
    assert froc(slides).lesions.sensitivity == [0.25, 0.25, 0.5, 0.75, 0.75, 0.75]
    assert froc(slides[1:]).froc is None


def test_painting_a_whole_slide_does_not_find_its_lesions():
    truth = shapely.MultiPolygon([shapely.box(0, 0, 200, 200), shapely.box(800, 800, 900, 900)])
    found = match_lesions(np.linspace(0.6, 0.9, 100), GRID, 200, truth)
    assert (found.true_peaks.tolist(), found.false_peaks.tolist()) == ([0, 0], [0.9])


def test_annotations_closer_than_a_patch_are_one_lesion():
    truth = shapely.MultiPolygon([shapely.box(0, 0, 200, 200), shapely.box(300, 0, 400, 200)])
    found = match_lesions(np.where(np.arange(100) == 0, 0.9, 0), GRID, 200, truth)
    assert (found.true_peaks.tolist(), len(found.false_peaks)) == ([0.9], 0)
