"""The PNG, as a pathologist sees it."""

import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest
from PIL import Image
from skimage.color import deltaE_ciede2000, rgb2lab

import patchlight
from patchlight import InputError
from patchlight.cli.app import execute
from patchlight.features.foreign import ForeignFile, Given
from patchlight.heatmaps.layers import main_layer
from patchlight.heatmaps.png import COARSE_STEP, FINE_STEP
from patchlight.heatmaps.raster import tint
from patchlight.tiling import Slide
from patchlight.tiling.overview import blank_overview
from tests.heatmaps.maps import png_of, scores_of
from tests.slides import GLASS, PINK, PURPLE, scene, write_tiff

# In linear RGB, at full severity (Machado, Oliveira and Fernandes 2009).
VISIONS = {
    "usual": np.eye(3),
    "protan": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deutan": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritan": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}


@pytest.fixture(scope="module")
def section(tmp_path_factory):
    """896 px, with tissue from 64 to 832. Only the patch at the top left is hot."""
    pixels = scene(896, 896)
    path = write_tiff(tmp_path_factory.mktemp("section") / "a.tiff", pixels, compression="zlib")
    with Slide(path) as slide:
        coords = slide.grid().coords
        yield slide, scores_of(coords, 224, slide.overview(), np.arange(16) == 0), pixels


def test_only_hot_tissue_is_painted_and_the_rest_is_the_slides_own_pixels(section, tmp_path):
    slide, scores, bare = section
    picture, downsample = png_of(scores, tmp_path, slide)
    cold, _ = png_of(scores_of(scores.coords, 224, scores.overview, [False] * 16), tmp_path, slide)
    assert np.abs(cold[:896, :896] - bare).max() <= COARSE_STEP
    is_changed = (picture[:896, :896] != cold[:896, :896]).any(axis=2)
    assert downsample == 1
    assert is_changed[70:220, 70:220].all()
    # The mask's edge is good to 5 µm, and the lesion's number stands above it.
    assert not is_changed[:, :52].any()
    assert not is_changed[:15].any()
    # The colour fades out before the next patch's centre.
    assert not is_changed[300:].any()
    assert not is_changed[:, 300:].any()


def test_a_hot_patch_in_which_no_tissue_is_found_is_still_shown(section, tmp_path):
    slide, scores, bare = section
    on_glass = scores_of([[400, 0], [400, 400]], 32, scores.overview, [True, False])
    picture, _ = png_of(on_glass, tmp_path, slide)
    change = picture[2:30, 402:415] - bare[2:30, 402:415]
    assert (np.abs(change) > FINE_STEP).any(axis=2).all()


@pytest.mark.parametrize("has_slide", [True, False])
@pytest.mark.parametrize(("size_px", "downsample"), [(2000, 1), (448, 2), (112, 8)])
def test_the_size_is_as_asked_but_never_more_than_the_slides(
    section, tmp_path, has_slide, size_px, downsample
):
    slide, scores, _ = section
    picture, found = png_of(scores, tmp_path, slide if has_slide else None, size_px=size_px)
    assert found == downsample
    assert picture[880 // downsample, 448 // downsample] == pytest.approx(GLASS, abs=3)
    assert picture[800 // downsample, 800 // downsample] == pytest.approx(PINK, abs=45)


def test_features_with_no_slide_still_show_where_the_patches_are(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["features"], file["coords"] = np.zeros((2, 4)), [[0, 0], [200, 200]]
    overview = replace(ForeignFile.open(tmp_path / "a.h5"), given=Given(None, 0.5, 100)).overview()
    picture, _ = png_of(scores_of([[0, 0], [200, 200]], 100, overview, [False, False]), tmp_path)
    assert picture[50, 50, 0] == picture[250, 250, 0] < picture[150, 150, 0] - 20


def test_a_slide_too_large_to_read_again_is_drawn_from_its_overview(section, tmp_path, monkeypatch):
    slide, scores, _ = section
    monkeypatch.setattr("patchlight.heatmaps.raster.MOST_READ_PIXELS", 896**2 - 1)
    assert np.array_equal(png_of(scores, tmp_path, slide)[0], png_of(scores, tmp_path)[0])


def test_a_large_slide_gets_2000_pixels(tmp_path):
    scores = scores_of([[0, 0]], 448, blank_overview(100_000, 80_000, 0.25), [True])
    assert png_of(scores, tmp_path)[0].shape[1] == 2000


def test_export_takes_a_size_an_opacity_and_side_by_side(predicted, tmp_path):
    out = shutil.copytree(predicted, tmp_path / "out")

    def exported(*options):
        assert execute(["export", str(out), "--to", "png", "--slides", "s21", *options]) == 0
        return np.asarray(Image.open(out / "heatmaps" / "s21.png"), int)

    assert exported("--opacity", "1")[200, 200] == pytest.approx((255, 240, 0), abs=12)
    assert exported("--opacity", "0")[200, 200] == pytest.approx(PURPLE, abs=45)
    both = exported("--side-by-side", "--size", "384", "--opacity", "1")
    assert both[100, 100] == pytest.approx(PURPLE, abs=45)
    assert both[100, -284] == pytest.approx((255, 240, 0), abs=12)
    for options, said in (
        ({"to": "png", "size": 10**6}, "100 to 8000"),
        ({"to": "png", "opacity": 50}, "from 0 to 1"),
        ({"side_by_side": True}, "--to png"),
    ):
        with pytest.raises(InputError, match=said):
            patchlight.export(out, **options)


@pytest.mark.parametrize("vision", VISIONS)
@pytest.mark.parametrize("stain", [PINK, PURPLE])
def test_paint_differs_from_the_stain_and_along_its_scale_for_colour_blind_readers(vision, stain):
    def seen(layer, *values):
        tissue = np.full((1, len(values), 3), stain, np.uint8)
        painted = tint(tissue, layer.colours(np.array([values])), np.ones((1, len(values)), bool))
        linear = (painted[0] / 255) ** 2.2 @ np.transpose(VISIONS[vision])
        return rgb2lab(linear.clip(0, 1) ** (1 / 2.2))

    scores = scores_of([[0, 0]], 9, blank_overview(20, 20, 0.5), [True])
    cold, warm, hot = seen(main_layer(scores), 0, 0.5, 1)
    against, towards = seen(main_layer(replace(scores, logits=None, score=scores.logits)), 0, 1)
    for one, other in ((cold, warm), (cold, hot), (warm, hot), (against, towards)):
        assert deltaE_ciede2000(one, other) > 12
