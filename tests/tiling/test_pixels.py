"""The fast path against OpenSlide, damage, threads and memory."""

import tracemalloc
from collections import Counter
from dataclasses import replace

import numpy as np
import openslide
import pytest
import tifffile

from patchlight import SlideError
from patchlight.tiling import Slide, openslide_reader
from patchlight.tiling.openslide_reader import OpenSlideReader
from tests import slides
from tests.slides import texture

PIXELS = texture(1203, 901)
WRITERS = {
    "ycbcr": lambda path: slides.write_tiff(path, PIXELS),
    "rgb": lambda path: slides.write_svs(path, PIXELS),
    "33003": lambda path: slides.write_jpeg2000_svs(path, PIXELS, 33003),
    "33005": lambda path: slides.write_jpeg2000_svs(path, PIXELS, 33005),
}


def read(path, patch_mpp=0.5, damaged=None, overlap=0.0, **options):
    with Slide(path, **options) as slide:
        grid = slide.grid(patch_mpp, 64, overlap)
        return grid, np.concatenate(list(slide.patches(grid, damaged))).astype(int)


def wrong_colours(self, level, reduction):
    tiles = self.tiles(level, reduction)
    return replace(tiles, read=lambda *key: tiles.read(*key)[..., ::-1])


@pytest.fixture
def decoded(monkeypatch):
    """How often each stored tile is decoded directly."""
    counts = Counter()
    direct_tiles = openslide_reader.direct_tiles

    def counting(*arguments, **options):
        tiles = direct_tiles(*arguments, **options)
        return replace(tiles, read=lambda *key: counts.update([key]) or tiles.read(*key))

    monkeypatch.setattr(openslide_reader, "direct_tiles", counting)
    return counts


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("slide_mpp", [0.5, 0.25, 0.2527])
def test_the_fast_path_is_taken_and_gives_the_reference_pixels(tmp_path, decoded, kind, slide_mpp):
    path = WRITERS[kind](tmp_path / "a.svs")
    _, expected = read(path, mpp=slide_mpp, direct=False)
    assert not decoded
    _, found = read(path, mpp=slide_mpp, threads=3)
    assert (0, 0) in decoded
    assert np.abs(found - expected).mean() <= (0 if slide_mpp == 0.5 else 2)


def test_each_tile_is_decoded_once_even_under_overlapping_patches(tmp_path, decoded, monkeypatch):
    monkeypatch.setattr("patchlight.tiling.squares.SquareReader._agree", lambda *_: True)
    read(WRITERS["ycbcr"](tmp_path / "a.tiff"), overlap=0.5, threads=4)
    assert len(decoded) == 10 * 8
    assert set(decoded.values()) == {1}


def test_a_fast_path_that_differs_gives_way_to_openslide(tmp_path, monkeypatch):
    path = WRITERS["rgb"](tmp_path / "a.svs")
    monkeypatch.setattr(OpenSlideReader, "fast_tiles", wrong_colours)
    assert np.array_equal(read(path)[1], read(path, direct=False)[1])


@pytest.mark.parametrize("slide_mpp", [0.5, 0.25])
def test_a_slide_is_compared_with_openslide_once(tmp_path, monkeypatch, slide_mpp):
    path = WRITERS["rgb"](tmp_path / "a.svs")
    _, first = read(path, mpp=slide_mpp)
    monkeypatch.delattr(openslide.OpenSlide, "read_region")
    with Slide(path, mpp=slide_mpp) as slide:
        grid = slide.grid(0.5, 64)
        assert np.array_equal(np.concatenate(list(slide.patches(grid))), first)
        monkeypatch.delattr(OpenSlideReader, "fast_tiles")
        assert slide.read_region(300, 200, 100, 100, mpp=0.5).any()


def test_a_file_that_was_replaced_is_compared_again(tmp_path, monkeypatch):
    path = WRITERS["rgb"](tmp_path / "a.svs")
    read(path)
    WRITERS["ycbcr"](path)
    monkeypatch.setattr(OpenSlideReader, "fast_tiles", wrong_colours)
    assert np.array_equal(read(path)[1], read(path, direct=False)[1])


def test_agreement_on_glass_does_not_vouch_for_tissue(tmp_path, monkeypatch):
    pixels = PIXELS.copy()
    pixels[:480] = 243
    path = slides.write_svs(tmp_path / "a.svs", pixels)
    monkeypatch.setattr(OpenSlideReader, "fast_tiles", wrong_colours)
    with Slide(path) as slide, Slide(path, direct=False) as reference:
        slide.read_region(0, 0, 200, 200)
        box = (0, 600, 200, 200)
        assert np.array_equal(slide.read_region(*box), reference.read_region(*box))


def test_squares_above_level_0_start_on_whole_pixels_of_their_level(tmp_path):
    board = (np.indices((300, 300)).sum(axis=0) % 2 * 255).astype(np.uint8)
    with tifffile.TiffWriter(tmp_path / "a.tiff") as tiff:
        tiff.write(texture(1203, 1203), tile=(64, 64), metadata=None)
        tiff.write(np.dstack([board] * 3), tile=(64, 64), subfiletype=1, metadata=None)
    grid, patches = read(tmp_path / "a.tiff", 2.0, mpp=0.5)
    assert grid.coords[3].tolist() == [round(3 * 64 * 1203 / 300), 0]
    # OpenSlide can be an eighth of a pixel off; half a pixel would turn the board grey.
    assert np.abs(patches[3, ..., 0] - board[:64, 192:256]).mean() < 32


@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize("threads", [1, 8])
def test_a_damaged_tile_costs_only_its_own_patches(tmp_path, direct, threads):
    path = slides.write_tiff(tmp_path / "a.tiff", PIXELS, tile=(256, 256))
    grid, expected = read(path)
    slides.cut_tile_short(path, 1)
    damaged = []
    _, found = read(path, damaged=damaged, direct=direct, threads=threads)
    x, y = grid.coords.T
    is_on_tile = (x >= 256) & (x < 512) & (y < 256)
    assert damaged == np.flatnonzero(is_on_tile).tolist()
    assert np.array_equal(found, expected[~is_on_tile])
    with pytest.raises(SlideError, match="damaged"):
        read(path, direct=direct, threads=threads)


def test_threads_that_share_a_file_each_get_their_own_tile(tmp_path):
    path = slides.write_tiff(tmp_path / "a.tiff", PIXELS, tile=(16, 16))
    assert np.array_equal(read(path, threads=8)[1], read(path, threads=1)[1])


def test_a_damaged_overview_tile_is_taken_from_the_finer_level(tmp_path):
    path = slides.write_tiff(tmp_path / "a.tiff", PIXELS)
    with Slide(path) as slide:
        expected = slide.overview().pixels
    slides.cut_tile_short(path, 0, page=1)
    with Slide(path) as slide:
        overview = slide.overview()
    assert overview.unreadable is None
    assert slides.mean_error(overview.pixels, expected) < 4


def test_the_overview_of_a_slide_with_no_pyramid_is_built_in_blocks(tmp_path):
    tile = bytes(slides.imagecodecs.jpeg8_encode(texture(512, 512), subsampling="420"))
    options = {"shape": (16_384, 16_384, 3), "dtype": np.uint8, "tile": (512, 512)}
    tifffile.imwrite(tmp_path / "a.tiff", iter([tile] * 1024), compression="jpeg", **options)
    tracemalloc.start()
    with Slide(tmp_path / "a.tiff", mpp=0.25) as slide:
        overview = slide.overview()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert max(overview.pixels.shape) <= 2048
    assert peak < 16_384**2 * 3 / 10


def test_the_real_jpeg2000_slide_takes_the_fast_path(data, decoded):
    path = data / "slides" / "tcga-cr-7395-01a-01-ts1.svs"
    with Slide(path, mpp=0.5) as slide, openslide.OpenSlide(path) as reference:
        grid = slide.grid()
        grid = grid.select(np.arange(len(grid) // 2, len(grid) // 2 + 12))
        found = np.concatenate(list(slide.patches(grid)))
        expected = reference.read_region(grid.coords[0].tolist(), 0, (224, 224))
    assert max(decoded.values()) > 1
    assert np.array_equal(found[0], np.asarray(expected)[..., :3])
