"""What drawing leaves undone and what the files leave out, none of which may show."""

import json
import re
from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import Image
from skimage.color import deltaE_ciede2000, rgb2lab

from patchlight.heatmaps import blending, lesions
from patchlight.heatmaps.layers import main_layer
from patchlight.heatmaps.page import render_page
from patchlight.heatmaps.png import write_png
from patchlight.heatmaps.raster import Backdrop, slide_backdrop, tint
from patchlight.heatmaps.scored_tissue import ScoredTissue
from patchlight.heatmaps.scores import PatchScores
from patchlight.tiling import Slide
from patchlight.tiling.overview import Overview, Window, blank_overview
from patchlight.tiling.reader import Box
from tests.heatmaps.maps import scores_of
from tests.slides import PINK, PURPLE, scene, write_tiff


def stained(height, width):
    """Pink and purple, with the grain of a scan."""
    rng = np.random.default_rng(0)
    share = cv2.blur(rng.random((height, width)), (3, 3))[..., None] * 3 - 1
    pixels = share * PURPLE + (1 - share) * PINK + rng.normal(0, 2, (height, width, 3))
    return pixels.clip(0, 255).astype(np.uint8)


def written(picture, footer, folder):
    write_png(picture, footer, {}, folder / "a.png")
    with Image.open(folder / "a.png") as png:
        assert png.mode == "RGB"
        return np.array(png)


def test_the_png_is_far_smaller_than_an_exact_one_and_looks_the_same(tmp_path):
    picture = stained(300, 400)
    found = written(picture, picture[:1], tmp_path)[:300]
    Image.fromarray(picture).save(tmp_path / "exact.png")
    assert (tmp_path / "a.png").stat().st_size < 0.65 * (tmp_path / "exact.png").stat().st_size
    assert deltaE_ciede2000(rgb2lab(found), rgb2lab(picture)).mean() < 2
    assert found.mean(axis=(0, 1)) == pytest.approx(picture.mean(axis=(0, 1)), abs=0.3)


def test_even_colours_get_no_bands_grey_stays_grey_and_the_legend_is_exact(tmp_path):
    ramp = np.linspace((0, 135, 70), (255, 240, 0), 256).astype(np.uint8)
    grey = stained(70, 256)[..., [1, 1, 1]]
    picture = np.vstack([np.tile(ramp, (70, 1, 1)), grey])
    footer = stained(20, 300)
    found = written(picture, footer, tmp_path)
    assert np.abs(found[:60, :256].astype(int) - ramp).max() <= 2
    assert not np.ptp(found[70:140], axis=2).any()
    assert (found[:140, 256:] == 255).all()
    assert np.array_equal(found[140:], footer)


def spotted(side_px, stride_px):
    """A slide of 4,000 by 2,400 pixels with a few hot patches, one at each end."""
    coords = np.mgrid[0:4000:stride_px, 0:2400:stride_px].reshape(2, -1).T
    is_hot = np.zeros(len(coords), bool)
    is_hot[[0, -1, *np.random.default_rng(1).choice(len(coords), 5)]] = True
    return scores_of(coords, side_px, blank_overview(4000, 2400, 0.5), is_hot)


@pytest.mark.parametrize(("side_px", "stride_px"), [(200, 200), (200, 100), (16, 16), (3, 40)])
@pytest.mark.parametrize("is_signed", [False, True])
def test_a_picture_that_is_tinted_in_parts_has_no_seams(side_px, stride_px, is_signed):
    scores = spotted(side_px, stride_px)
    if is_signed:
        scores = replace(scores, logits=None, score=scores.logits)
    layer = main_layer(scores)
    bare = stained(600, 1000)
    window = Window((0, 0), 4, (1000, 600))
    colours = layer.rendered(scores.coords, side_px, window)
    at_once = tint(bare, colours, np.ones((600, 1000), bool))
    in_parts = blending.blended(scores, layer, Backdrop(bare, window), 0.4)
    assert (at_once != bare).any()
    assert np.abs(in_parts.astype(int) - at_once).max() <= 2


def test_cold_tissue_is_not_worked_on(monkeypatch):
    tinted = []

    def counting(pixels, *others):
        tinted.append(pixels.size)
        return tint(pixels, *others)

    monkeypatch.setattr(blending, "tint", counting)
    scores = spotted(80, 80)
    backdrop = slide_backdrop(scores.overview, None, 2000)
    blending.blended(scores, main_layer(scores), backdrop, 0.4)
    assert 0 < sum(tinted) < backdrop.pixels.size / 10


def test_scores_are_stored_and_measured_without_tracing_an_outline(tmp_path, monkeypatch):
    monkeypatch.setattr(lesions, "smooth_outline", lambda *_: pytest.fail("It was traced."))
    scores = spotted(200, 200)
    scores.save(tmp_path / "a.h5")
    assert PatchScores.load(tmp_path / "a.h5").findings.record == scores.findings.record
    assert scores.findings.record.lesions


@pytest.mark.parametrize(("size_px", "pictures"), [(896, 0), (448, 16)])
def test_a_page_holds_no_second_copy_of_a_slide_that_it_has_in_full(tmp_path, size_px, pictures):
    with Slide(write_tiff(tmp_path / "a.tiff", scene(896, 896))) as slide:
        scores = scores_of(slide.grid().coords, 224, slide.overview(), np.arange(16) == 5)
        page = render_page(scores, slide, slide_backdrop(scores.overview, slide, size_px))
    data = json.loads(re.search(r'id="data">(.*?)</script>', page)[1])
    assert len(data["pictures"]) == pictures
    assert "have no pictures" not in page


def test_tissue_that_is_packed_comes_back_the_same_unless_it_is_damaged():
    pixels = np.full((203, 301, 3), 245, np.uint8)
    pixels[40:160, 40:200] = stained(120, 160)
    overview = Overview(pixels, (0, 0), 16, 0.5, Box(0, 0, 4816, 3248))
    # The second patch lies on glass, so that not all of the mask counts.
    found = ScoredTissue.find(overview, np.array([[1000, 1000], [4000, 2800]]), 224)
    unpacked = ScoredTissue.unpack(found.pack(), overview)
    assert 0 < found.counted.sum() < found.mask.sum()
    for name in ("mask", "counted", "ink"):
        assert np.array_equal(getattr(unpacked, name), getattr(found, name))
    damaged = found.pack().copy()
    damaged[len(damaged) // 2] ^= 0xFF
    assert ScoredTissue.unpack(damaged, overview) is None
