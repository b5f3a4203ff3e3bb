import numpy as np
import pytest
import shapely
from PIL import Image, ImageDraw

from benchmarks.make_cohort import restain
from patchlight.pipeline.extraction.tiled import mask_cautions
from patchlight.tiling import Slide
from patchlight.tiling.overview import Overview
from patchlight.tiling.reader import Box
from patchlight.tiling.tissue import find_tissue
from tests.slides import PINK, PURPLE, texture

SIDE = 600
MPP = 10.0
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
    dark = put(pixels, 30, 30, 200, 200, PURPLE)
    faded = put(pixels, 330, 30, 200, 200, (228, 212, 224))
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


@pytest.mark.parametrize("tint", [(240, 222, 236), (228, 218, 236), (235, 232, 205)])
@pytest.mark.parametrize("is_filled_white", [False, True])
def test_tinted_and_unevenly_lit_glass_is_not_tissue(tint, is_filled_white):
    pixels = np.full((SIDE, SIDE, 3), 243, np.uint8)
    place = put(pixels, 200, 200, 150, 150, PINK)
    halo = np.exp(-np.square(np.indices((SIDE, SIDE)) - 400).sum(axis=0) / 150**2)[..., None]
    pixels = (pixels / 243 * (tint - halo * (2, 16, 6))).clip(0, 255).astype(np.uint8)
    if is_filled_white:
        pixels = np.pad(pixels[50:-50, 50:-50], ((50, 50), (50, 50), (0, 0)), constant_values=255)
    tissue = mask_of(pixels).tissue
    assert tissue[place].all()
    assert tissue.sum() < 1.2 * 150**2


@pytest.mark.parametrize(
    "ink",
    [(120, 40, 160), (245, 150, 190), (245, 140, 30), (120, 70, 30), (200, 170, 225)],
    ids=str,
)
def test_a_pen_of_any_colour_is_ink_and_a_core_of_that_colour_is_tissue(ink):
    pixels = glass()
    put(pixels, 220, 220, 160, 160, PINK)
    core = put(pixels, 50, 500, 500, 40, ink)
    pixels[core] = (pixels[core] * np.random.default_rng(0).uniform(0.8, 1, (40, 500, 1))).round()
    pixels[60:100, 50:550] = ink
    mask = mask_of(pixels)
    assert mask.ink[60:100, 50:550].mean() > 0.99
    assert mask.tissue[core].mean() > 0.95


@pytest.mark.parametrize(
    ("colour", "is_other"),
    [
        ((70, 110, 200), True),
        ((195, 200, 220), True),
        ((140, 100, 60), True),
        ((205, 60, 95), False),
    ],
    ids=["aniline blue", "counterstain", "DAB", "strong eosin"],
)
def test_other_stains_are_kept_and_named(colour, is_other):
    pixels = glass()
    place = put(pixels, 50, 250, 500, 90, colour)
    pixels[place] = (
        pixels[place] * np.random.default_rng(0).uniform(0.75, 1, (90, 500, 1))
    ).round()
    mask = mask_of(pixels)
    assert mask.tissue[place].mean() > 0.98
    assert (mask.other_stain > 0.5) == is_other


@pytest.mark.parametrize(
    ("name", "mpp", "is_other"),
    [
        ("sections/breast.jpg", 0.69, False),
        ("thumbnails/uneven-glass.jpg", 6.2, False),
        ("thumbnails/ihc-cytokeratin.jpg", 10, True),
    ],
)
def test_a_section_rich_in_haematoxylin_is_he_and_ihc_is_not(data, name, mpp, is_other):
    with Slide(data / name, mpp=mpp) as slide:
        overview = slide.overview()
    codes = [kind.code for kind in mask_cautions(find_tissue(overview), overview)]
    assert ("other_stain" in codes) == is_other


def test_on_real_uneven_glass_the_mask_keeps_to_the_section(data):
    with Slide(data / "thumbnails" / "uneven-glass.jpg", mpp=6.2) as slide:
        overview = slide.overview()
    tissue = find_tissue(overview).tissue
    is_dark = overview.pixels[..., 0] < 170
    assert tissue[is_dark].mean() > 0.99
    assert tissue.sum() < 1.1 * shapely.MultiPoint(np.argwhere(is_dark)).convex_hull.area


def test_real_tiles_under_other_labs_stains_are_kept(data):
    rng = np.random.default_rng(0)
    kept = []
    for kind in ("tumor", "stroma", "mucosa", "debris", "lymphocytes"):
        tiles = [
            np.asarray(Image.open(p))
            for p in sorted((data / "tiles/external" / kind).iterdir())[:48]
        ]
        rows = np.vstack([np.hstack(tiles[start : start + 24]) for start in (0, 24)] * 2)
        picture = Image.fromarray(
            np.pad(rows, ((600, 600), (600, 600), (0, 0)), constant_values=243)
        )
        for _ in range(4):
            pixels = np.asarray(restain(picture.reduce(4), rng))
            overview = Overview(pixels, (0, 0), 4, 0.495, Box(0, 0, *picture.size))
            kept.append(find_tissue(overview).tissue[150:-150, 150:-150].mean())
    assert np.reshape(kept, (5, 4)).mean(axis=1).min() > 0.98
