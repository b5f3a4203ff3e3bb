"""Colours, outlines and areas come from one map, and tissue that is not on it is marked."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import shapely
from scipy.ndimage import gaussian_filter

from patchlight.heatmaps.averaged import Cells
from patchlight.heatmaps.layers import main_layer
from patchlight.heatmaps.outlines import number_place
from patchlight.heatmaps.png import COARSE_STEP, FINE_STEP
from patchlight.heatmaps.raster import tint
from patchlight.heatmaps.records import FalseAlarms
from patchlight.heatmaps.scores import PatchScores
from patchlight.pipeline.prediction.held_out_maps import false_alarms_by_area
from patchlight.store.model_info import Calibration
from patchlight.tiling import Slide
from patchlight.tiling.overview import Window, blank_overview
from tests.heatmaps.maps import png_of, scores_of
from tests.slides import PINK, PURPLE, scene, write_tiff

SIDE = 1900


def noisy_field(overlap):
    """Round tissue that fills a field, whose last patches overhang it. Single patches are noisy."""
    rng = np.random.default_rng(0)
    truth = gaussian_filter(rng.normal(size=(100, 100)), 8)
    starts = np.arange(0, SIDE - 100, round(200 * (1 - overlap)))
    coords = np.stack(np.meshgrid(starts, starts), axis=-1).reshape(-1, 2)
    coords = coords[np.hypot(*(coords + 100 - SIDE / 2).T) < 1100]
    x, y = ((coords + 100) // 20).T
    odds = 3 * truth[y, x] / truth.std() + rng.normal(0, 2, len(coords))
    overview = blank_overview(SIDE, SIDE, 0.5)
    rows, columns = np.indices(overview.pixels.shape[:2]) * overview.downsample
    mask = np.hypot(rows - SIDE / 2, columns - SIDE / 2) < 1100
    logits = np.float32(np.outer(odds, [0, 1]))
    return scores_of(coords, 200, overview, odds > 0, logits=logits, tissue_mask=mask)


@pytest.mark.parametrize("overlap", [0, 0.1, 0.25, 0.5, 0.75])
def test_outlines_enclose_the_stated_area_and_stay_in_the_picture(overlap):
    findings = noisy_field(overlap).findings
    for finding in findings.listed:
        assert finding.outline.area * 0.0005**2 == pytest.approx(finding.area_mm2, rel=0.05)
        assert shapely.box(0, 0, SIDE, SIDE).covers(finding.outline)
        assert finding.diameter_mm <= 0.0005 * SIDE * math.sqrt(2)
    assert findings.lesions


@pytest.mark.parametrize("overlap", [0.5, 0.75])
def test_outlines_lie_around_the_colour(overlap):
    scores = noisy_field(overlap)
    window = Window((0, 0), 5, (SIDE // 5, SIDE // 5))
    field = main_layer(scores).field(scores.coords, 200, window)
    is_hot = (field > 0.5) & scores.tissue.within(window)
    rows, columns = 5 * np.indices(field.shape) + 2.5
    outlines = shapely.union_all([finding.outline for finding in scores.findings.listed])
    is_inside = shapely.contains_xy(outlines, columns, rows)
    assert (is_hot & is_inside).sum() / (is_hot | is_inside).sum() > 0.9


@pytest.mark.parametrize("is_glass_beside", [False, True])
def test_patches_that_touch_at_corners_have_one_outline(is_glass_beside):
    grid = np.indices((8, 8)).reshape(2, -1).T
    column, row = grid.T
    is_hot = (column == row) | (column + row == 10) | ((column < 3) & (row < 3))
    kept = is_hot | (not is_glass_beside)
    scores = scores_of(200 * grid[kept], 200, blank_overview(1600, 1600, 0.5), is_hot[kept])
    (lesion,) = scores.findings.listed
    assert len(shapely.get_parts(lesion.outline)) == 1
    assert lesion.outline.area * 0.0005**2 == pytest.approx(lesion.area_mm2, rel=0.05)


def test_a_number_stands_at_the_largest_piece():
    pieces = shapely.MultiPolygon([shapely.box(0, 0, 2, 2), shapely.box(50, 10, 90, 90)])
    assert number_place(pieces)[1] == 10


@pytest.mark.parametrize("overlap", [0, 0.25])
def test_the_cells_within_a_window_are_those_that_touch_it(overlap):
    cells = noisy_field(overlap).cells
    window = Window((333, 600), 7, (50, 60))
    touching = np.flatnonzero(window.touches(cells.coords, cells.side_px))
    assert sorted(cells.within(window)) == list(touching)


def test_overlap_makes_a_slide_no_larger_and_a_finding_no_stronger():
    def all_hot(stride):
        starts = np.arange(0, 801, stride)
        coords = np.stack(np.meshgrid(starts, starts), axis=-1).reshape(-1, 2)
        scores = scores_of(coords, 200, blank_overview(1000, 1000, 0.5), [True] * len(coords))
        return scores.cells.size, scores.findings.lesions[0].strength

    assert all_hot(50) == pytest.approx(all_hot(200))


def test_an_earlier_model_of_overlapping_patches_has_its_false_alarms_converted():
    info = SimpleNamespace(tissue=SimpleNamespace(overlap=0.5))
    earlier, current = FalseAlarms((8,), 400), FalseAlarms((8,), 400, 500)
    assert false_alarms_by_area(info, Calibration(false_alarms=earlier)) == FalseAlarms((2,), 100)
    assert false_alarms_by_area(info, Calibration(false_alarms=current)) == current


def test_grids_that_are_offset_from_each_other_do_not_count_as_overlap():
    piece = 200 * np.indices((3, 3)).reshape(2, -1).T
    assert Cells.of(np.vstack([piece, piece + np.array([1037, 11])]), 200).cuts == 1


def test_tissue_outside_the_patches_and_ink_are_hatched_and_glass_is_not(tmp_path):
    pixels = scene(896, 896)
    with Slide(write_tiff(tmp_path / "a.tiff", pixels, compression="zlib")) as slide:
        coords = slide.grid().coords
        whole = scores_of(coords, 224, slide.overview(), [False] * 16)
        ink = np.zeros_like(whole.tissue.mask)
        ink[len(ink) // 8 : len(ink) // 4] = True
        masks = {"tissue_mask": whole.tissue.mask & ~ink, "ink_mask": ink}
        scores_of(coords[:8], 224, slide.overview(), [False] * 8, **masks).save(tmp_path / "a.h5")
        picture, _ = png_of(PatchScores.load(tmp_path / "a.h5"), tmp_path, slide)
    assert not whole.unscored.any()
    for left_out in (picture[470:810, 100:800], picture[130:210, 100:800]):
        assert not np.ptp(left_out, axis=2).any(), "It is grey."
        assert np.ptp(left_out) > 80, "It has lines."
    assert np.abs(picture[250:440, :896] - pixels[250:440]).max() <= COARSE_STEP
    assert np.abs(picture[860:896, :896] - pixels[860:]).max() < FINE_STEP


def test_nuclei_stay_purple_under_the_hottest_colour():
    tissue = np.full((60, 60, 3), PINK, np.uint8)
    tissue[26:34, 26:34] = PURPLE
    hottest = main_layer(noisy_field(0)).colours(np.ones((60, 60)))
    tinted = tint(tissue, hottest, np.ones((60, 60), bool))
    _, green, blue = tinted[30, 30]
    assert blue > 1.5 * green
    _, green, blue = tinted[5, 5]
    assert green > blue
