"""Levels that are padded to whole tiles, so that their sizes do not give their downsamples."""

import json

import h5py
import numpy as np
import pytest
import tifffile
from hypothesis import given, strategies as st
from PIL import Image

import patchlight
from patchlight.features.cache import INFO_ATTRIBUTE
from patchlight.tiling import label_masks
from patchlight.tiling.formats import open_reader
from patchlight.tiling.levels import StoredLevel, size_ratio, true_levels
from patchlight.tiling.reader import Box, Canvas
from patchlight.tiling.slide import Slide
from tests.cohorts import stored_features
from tests.slides import GLASS, mean_error, padded, texture, write_dicom

PIXELS = np.full((896, 1152, 3), GLASS, np.uint8)
PIXELS[512:768, 768:1024] = texture(256, 256, grain_px=4)
STEPS = (1, 2, 4)


def reduced(step):
    return np.asarray(Image.fromarray(PIXELS).resize((1152 // step, 896 // step), Image.BOX))


def padded_tiff(folder, states_steps=True, **first):
    options = {"tile": (128, 128), "photometric": "rgb", "resolutionunit": "CENTIMETER"}
    with tifffile.TiffWriter(folder / "a.tif", ome="subifds" in first) as tiff:
        for step in STEPS:
            per_cm = 2e4 / (step if states_steps else 1)
            own = first if step == 1 else {"subfiletype": 1, "metadata": None}
            tiff.write(padded(reduced(step), 128), resolution=(per_cm, per_cm), **options | own)
    return folder / "a.tif"


WRITERS = {
    "dicom": lambda to: write_dicom(to, PIXELS, steps=STEPS, is_padded=True),
    "dicom with rounded spacings": lambda to: write_dicom(
        to, PIXELS, steps=STEPS, is_padded=True, stated=(1, 2.004, 4.008)
    ),
    "dicom with one spacing for all": lambda to: write_dicom(
        to, PIXELS, steps=STEPS, is_padded=True, stated=(1, 1, 1)
    ),
    "unpadded dicom with wrong spacings": lambda to: write_dicom(
        to, PIXELS, steps=STEPS, stated=(1, 4, 16)
    ),
    "tiff": lambda to: padded_tiff(to, metadata=None),
    "tiff with one resolution for all": lambda to: padded_tiff(to, False, metadata=None),
    "aperio": lambda to: padded_tiff(
        to, False, metadata=None, description="Aperio Image Library v12\n|MPP = 0.5"
    ),
    "ome-tiff": lambda to: padded_tiff(to, False, subifds=2),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_every_level_gives_the_pixels_of_its_true_place(kind, tmp_path):
    path = WRITERS[kind](tmp_path)
    reader = open_reader(path)
    assert [level.downsample for level in reader.header.levels] == [1, 2, 4]
    reader.close()
    with Slide(path) as slide:
        for step in STEPS:
            found = slide.read_region(768, 512, 256, 256, mpp=0.5 * step)
            expected = reduced(step)[512 // step : 768 // step, 768 // step : 1024 // step]
            assert mean_error(found, expected) < 0.05


sides = st.integers(600, 200_000)


@given(sides, sides, st.sampled_from([240, 256, 512, 1024]), st.sampled_from([2, 3, 4]))
def test_levels_that_are_not_padded_keep_the_ratio_of_their_sizes(width, height, tile, factor):
    sizes = [(width // factor**power, height // factor**power) for power in range(4)]
    levels = true_levels([StoredLevel(size, (tile, tile)) for size in sizes], {})
    assert all(level.downsample == size_ratio(sizes[i], sizes[0]) for i, level in levels.items())
    assert factor == 3 or len(levels) == len(sizes)


def test_a_step_that_may_be_three_or_four_is_used_only_if_it_is_stated():
    stored = [StoredLevel((side, side), (256, 256)) for side in (2304, 768)]
    assert list(true_levels(stored, {})) == [0]
    for step in (3, 4):
        assert true_levels(stored, {(2304, 2304): 1, (768, 768): step})[1].downsample == step


@given(sides, sides, st.sampled_from([256, 512, 1024]), st.booleans())
def test_a_padded_level_has_its_true_step_or_is_left_out(width, height, tile, is_stated):
    sizes = [
        tuple(-(-side // (tile << power)) * tile for side in (width, height)) for power in range(9)
    ]
    spacings = {size: 2**power for power, size in enumerate(sizes)} if is_stated else {}
    levels = true_levels([StoredLevel(size, (tile, tile)) for size in sizes], spacings)
    for index, level in levels.items():  # Padding of a pixel or two counts as rounding.
        assert abs(level.downsample / 2**index - 1) * min(level.size_px) < 2.1
    if is_stated:
        assert all(index in levels for index, size in enumerate(sizes) if max(size) > tile)


def test_a_padded_level_of_a_mask_is_cropped(tmp_path, monkeypatch):
    monkeypatch.setattr(label_masks, "WORKING_PIXELS", 400_000)
    mask = (PIXELS[..., :1] != GLASS[0]).astype(np.uint8)
    mask[512:768, 768:1024] = 1
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for step in (1, 2):
            level = padded(mask[::step, ::step], 128)[..., 0]
            tiff.write(level, tile=(128, 128), subfiletype=int(step > 1), metadata=None)
    canvas = Canvas(bounds=Box(0, 0, 1152, 896))
    (region,) = label_masks.read_regions(tmp_path / "a.tif", ["1=tumor"], canvas).regions
    assert region.shape.bounds == pytest.approx((768, 512, 1024, 768), abs=1)


def test_an_earlier_releases_features_of_a_padded_slide_are_made_again(tiny, tmp_path):
    for name, series in (("exact", "2.25.1"), ("padded", "2.25.2")):
        write_dicom(tmp_path / "slides" / name, PIXELS, series, STEPS, is_padded=name == "padded")
    out = tmp_path / "out"
    patchlight.extract(tmp_path / "slides", out=out, **tiny)
    features = stored_features(out)
    assert features["padded"][1] == features["exact"][1]

    def written():
        return {path.stem: path.stat().st_mtime_ns for path in (out / "features").glob("*.h5")}

    for path in (out / "features").glob("*.h5"):
        with h5py.File(path, "r+") as file:
            info = json.loads(file.attrs[INFO_ATTRIBUTE])
            file.attrs[INFO_ATTRIBUTE] = json.dumps(info | {"detector": 3})
    before = written()
    patchlight.extract(tmp_path / "slides", out=out, **tiny)
    assert [name for name, time in written().items() if time != before[name]] == ["padded"]
