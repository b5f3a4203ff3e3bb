import numpy as np
import pytest
from PIL import Image, ImageDraw

from patchlight.tiling import Slide
from patchlight.tiling.overview import Overview
from patchlight.tiling.reader import Box
from patchlight.tiling.tissue import find_tissue
from tests.slides import PINK, PURPLE, texture

SIDE, MPP = 600, 10.0
OFF_WHITE = (238, 236, 232)


def glass():
    return np.full((SIDE, SIDE, 3), OFF_WHITE, np.uint8)


def put(pixels, x, y, width, height, colour):
    pixels[y : y + height, x : x + width] = texture(width, height, colour, grain_px=1)
    return np.s_[y : y + height, x : x + width]


def mask_of(pixels, **options):
    return find_tissue(
        Overview(pixels, (0, 0), 20, MPP / 20, Box(0, 0, 20 * SIDE, 20 * SIDE)), **options
    )


def test_blank_glass_and_a_coverslip_edge_are_not_tissue():
    pixels = glass()
    pixels[:, 40:48] = (90, 90, 92)
    assert not mask_of(pixels).tissue.any()


@pytest.mark.parametrize(
    "size", [(30, 30), (8, 500), (SIDE, SIDE)], ids=["fragment", "core", "all"]
)
def test_tissue_of_any_size_is_found(size):
    pixels = glass()
    place = put(pixels, (SIDE - size[0]) // 2, (SIDE - size[1]) // 2, *size, PINK)
    tissue = mask_of(pixels).tissue
    assert tissue[place].mean() > 0.95
    assert tissue.sum() < 1.5 * size[0] * size[1]


def test_faded_tissue_and_fat_are_kept_beside_dark_tissue():
    pixels = glass()
    dark, faded = (
        put(pixels, 30, 30, 200, 200, PURPLE),
        put(pixels, 330, 30, 200, 200, (228, 212, 224)),
    )
    fat = np.s_[330:530, 200:400]
    walls = (np.indices((200, 200)) % 9 == 0).any(axis=0)
    pixels[fat][walls] = (228, 190, 212)
    tissue = mask_of(pixels).tissue
    assert min(tissue[place].mean() for place in (dark, faded, fat)) > 0.9


def test_tissue_without_texture_is_not_dropped_as_blur():
    pixels = glass()
    pixels[100:300, 100:300] = PINK
    assert mask_of(pixels).tissue[100:300, 100:300].all()


@pytest.mark.parametrize("ink", [(20, 130, 100), (30, 70, 170), (25, 25, 30), (225, 30, 60)])
def test_a_ring_of_ink_is_dropped_and_the_pale_tissue_in_it_kept(ink):
    pixels = glass()
    inside = put(pixels, 220, 220, 160, 160, (230, 205, 222))
    picture = Image.fromarray(pixels)
    ImageDraw.Draw(picture).ellipse((100, 100, 500, 500), outline=ink, width=30)
    is_ink = (np.asarray(picture) == ink).all(axis=2)
    mask = mask_of(np.asarray(picture))
    assert mask.tissue[inside].mean() > 0.9
    assert mask.tissue[is_ink].mean() < 0.02
    assert mask.ink[is_ink].mean() > 0.9


@pytest.mark.parametrize(
    "colour", [(190, 40, 60), (110, 70, 45), (55, 20, 90)], ids=["blood", "pigment", "nuclei"]
)
def test_what_only_looks_like_ink_is_kept(colour):
    pixels = glass()
    put(pixels, 100, 100, 400, 400, PINK)
    place = put(pixels, 240, 240, 120, 120, colour)
    assert mask_of(pixels).tissue[place].mean() > 0.95


def test_real_thumbnails_have_tissue_unless_they_are_named_for_having_none(data):
    paths = [p for p in sorted((data / "thumbnails").iterdir()) if not p.stem.endswith("-mask")]
    assert paths
    for path in paths:
        is_empty = path.stem.endswith("no-tissue")
        with Image.open(path) as picture:
            mpp = (1000 if is_empty else 20_000) / max(picture.size)
        with Slide(path, mpp=mpp) as slide:
            share = find_tissue(slide.overview()).tissue.mean()
        assert share < 0.02 if is_empty else 0.03 < share < 0.9, path.name
