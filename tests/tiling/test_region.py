"""`Slide.read_region`, against OpenSlide and the pixels that were written."""

import cv2
import numpy as np
import openslide
import pytest

from patchlight import InputError, SlideError
from patchlight.tiling import Slide
from tests import slides

PIXELS = slides.texture(1203, 901, grain_px=32)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return slides.write_svs(tmp_path_factory.mktemp("region") / "a.svs", PIXELS)


@pytest.mark.parametrize("box", [(0, 0, 1203, 901), (37, 101, 700, 130), (1202, 3, 1, 40)])
def test_a_region_as_scanned_has_openslides_pixels(path, box):
    with Slide(path) as slide, openslide.OpenSlide(path) as reference:
        expected = np.asarray(reference.read_region(box[:2], 0, box[2:]))[..., :3]
        assert np.array_equal(slide.read_region(*box), expected)


@pytest.mark.parametrize(("mpp", "size"), [(1.0, (400, 200)), (2.5, (160, 80)), (0.4, (1000, 500))])
def test_a_region_at_another_scale_shows_the_same_place(path, mpp, size):
    with Slide(path) as slide:
        found = slide.read_region(200, 320, 800, 400, mpp=mpp)
    expected = cv2.resize(PIXELS[320:720, 200:1000], size, interpolation=cv2.INTER_AREA)
    assert found.shape == expected.shape
    elsewhere = slides.mean_error(found, np.roll(expected, round(8 / mpp), axis=1))
    assert slides.mean_error(found, expected) < elsewhere / 2


def test_what_overhangs_the_slide_is_background(path):
    with Slide(path) as slide:
        found = slide.read_region(-50, 851, 100, 100)
        assert np.array_equal(found[:50, 50:], slide.read_region(0, 851, 50, 50))
    assert (found[50:] == 255).all()
    assert (found[:, :50] == 255).all()


@pytest.mark.parametrize(
    ("box", "mpp", "message"),
    [
        ((1203, 0, 10, 10), None, "outside the slide, which is 1,203 by 901"),
        ((0, 0, 0, 10), None, "above 0"),
        ((0, 0, 10, 10), 0, "above 0"),
        ((0, 0, 100_000, 100_000), None, "10,000 megapixels; the limit"),
    ],
)
def test_a_region_that_cannot_be_meant_is_refused(path, box, mpp, message):
    with Slide(path) as slide, pytest.raises(InputError, match=message):
        slide.read_region(*box, mpp=mpp)


def test_a_damaged_tile_fails_only_the_regions_on_it(tmp_path):
    path = slides.write_svs(tmp_path / "a.svs", PIXELS)
    slides.cut_tile_short(path, 1)
    with Slide(path) as slide:
        assert slide.read_region(0, 0, 100, 600).shape == (600, 100, 3)
        with pytest.raises(SlideError, match="cannot be read"):
            slide.read_region(0, 0, 600, 100)


def test_a_closed_slide_is_not_called_damaged(tmp_path):
    with Slide(slides.write_svs(tmp_path / "a.svs", PIXELS)) as slide:
        pass
    with pytest.raises(SlideError, match="is closed"):
        slide.read_region(0, 0, 100, 100)
