"""Masks whose pixels are class numbers, as annotations and as regions to tile."""

import numpy as np
import pytest
import tifffile
from PIL import Image

import patchlight
from patchlight import InputError
from patchlight.cohort.slide_files import find_annotations
from patchlight.tiling.annotations import is_annotated, known_shares
from patchlight.tiling.label_masks import read_regions
from patchlight.tiling.reader import Box, Canvas
from tests.cohorts import by_slide
from tests.slides import scene

VALUES = ("2=tumor", "255=ignore")
BOUNDS = Box(1000, 2000, 400, 200)


def mask(step=1):
    pixels = np.ones((200, 400), np.uint8)
    pixels[:100, 100:240] = 2
    pixels[:100, 240:] = 255
    return pixels[::step, ::step]


SAVED = {
    "grey.png": lambda path: Image.fromarray(mask()).save(path),
    "palette.png": lambda path: Image.fromarray(mask()).convert("P").save(path),
    "rgba.png": lambda path: Image.fromarray(mask()).convert("RGBA").save(path),
    "coarse.png": lambda path: Image.fromarray(mask(4)).save(path),
    "deep.tif": lambda path: tifffile.imwrite(path, mask(2).astype(np.uint16), compression="zlib"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_mask_lies_on_the_slides_bounds_however_it_was_saved(name, tmp_path):
    SAVED[name](tmp_path / name)
    regions = read_regions(tmp_path / name, VALUES, Canvas(bounds=BOUNDS)).regions
    tumour = [region for region in regions if region.name == "tumor"]
    coords = np.array([[1000 + x, 2000] for x in range(0, 400, 100)])
    known = known_shares(regions, coords, 100)
    assert known == pytest.approx([1, 1, 0.4, 0], abs=0.02)
    # The third patch is two fifths tumour, and all the rest of it is ignored.
    assert is_annotated(tumour, coords, 100, known).tolist() == [False, True, True, False]


@pytest.mark.parametrize(
    ("pixels", "values", "said"),
    [
        (mask(), (), "values 1, 2, 255.*--annotation-value"),
        (mask().T, VALUES, "200 × 400 pixels, which is no level"),
        (scene(400, 200), VALUES, "in colour"),
    ],
)
def test_a_mask_that_cannot_be_understood_is_refused(pixels, values, said, tmp_path):
    Image.fromarray(pixels).save(tmp_path / "a.png")
    with pytest.raises(InputError, match=said):
        read_regions(tmp_path / "a.png", values, Canvas(bounds=BOUNDS))


@pytest.fixture
def masks(cohort, tmp_path):
    """The cohort's outlines as masks at a quarter of the size."""
    (tmp_path / "masks").mkdir()
    for slide, row in by_slide(cohort / "labels.csv").items():
        pixels = np.ones(scene().shape[:2], np.uint8)
        pixels[128:384, 128:384] += row["label"] == "tumor"
        Image.fromarray(pixels[::4, ::4]).save(tmp_path / "masks" / f"{slide}_mask.png")
    return tmp_path / "masks"


def test_masks_score_a_map_as_the_same_outlines_do(trained_copy, cohort, masks):
    by_outline, by_mask = (
        patchlight.evaluate(trained_copy, labels=cohort / "labels.csv", **truth).metrics
        for truth in (
            {"annotations": cohort / "truth"},
            {"annotations": masks, "annotation_value": VALUES},
        )
    )
    outlined, masked = (metrics["patch"] for metrics in (by_outline, by_mask))
    assert masked["average_precision"] == outlined["average_precision"]
    assert masked["area"] == pytest.approx(outlined["area"], abs=0.005)


def test_a_mask_chooses_what_is_tiled_and_another_value_tiles_again(cohort, masks, tiny, tmp_path):
    def patches(*values):
        options = {"roi": masks, "annotation_value": values, "out": tmp_path / "out"}
        patchlight.extract(cohort / "slides" / "s01.tiff", **options, **tiny)
        return int(by_slide(tmp_path / "out" / "slides.csv")["s01"]["patches"])

    assert patches("2=tumor", "1=ignore") == 16
    assert patches("2=tumor", "1=normal") > 16


def test_masks_that_are_passed_over_beside_outlines_are_named(tmp_path, caplog):
    for name in ("a.geojson", "a.png", "b.png"):
        (tmp_path / name).touch()
    assert list(find_annotations(tmp_path)) == ["a"]
    assert "and not b.png." in caplog.text
    assert list(find_annotations(tmp_path, with_masks=True)) == ["a", "b"]
