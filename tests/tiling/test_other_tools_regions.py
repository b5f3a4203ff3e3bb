"""HistoQC's folders, PANDA's masks and QuPath's microarray cores, as regions."""

import numpy as np
import pytest
import tifffile
from PIL import Image

import patchlight
from patchlight import InputError
from patchlight.cohort.slide_files import find_annotations, find_slides
from patchlight.tiling.label_masks import read_regions
from patchlight.tiling.reader import Box, Canvas
from tests.cohorts import by_slide
from tests.slides import scene, square, write_annotations, write_red_mask, write_tiff

USABLE = np.zeros((64, 96), bool)
USABLE[16:48, 16:32] = True
SLIDE = Canvas(bounds=Box(0, 0, 768, 512))
AREA = (128, 128, 256, 384)


def outlines(path, values=(), canvas=SLIDE):
    regions = read_regions(path, values, canvas).regions
    return {region.name: tuple(np.round(region.shape.bounds)) for region in regions}


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize(
    ("values", "name"),
    [((), "tissue"), (["255=a"], "a"), (["1=a"], "a"), (["1=a", "255=ignore"], "a")],
)
def test_white_in_a_one_bit_mask_is_1_or_255(tmp_path, suffix, values, name):
    Image.fromarray(USABLE).save(tmp_path / f"s{suffix}")
    assert outlines(tmp_path / f"s{suffix}", values) == {name: AREA}


@pytest.mark.parametrize("pixels", [USABLE, USABLE * np.uint8(255)])
@pytest.mark.parametrize("values", [(), ["2=cancer", "255=ignore"]])
def test_histoqcs_mask_needs_no_values_and_is_hidden_by_none(tmp_path, pixels, values):
    Image.fromarray(pixels).save(tmp_path / "s.svs_mask_use.png")
    assert outlines(tmp_path / "s.svs_mask_use.png", values) == {"tissue": AREA}


def test_histoqcs_folder_is_taken_as_it_is_even_among_the_slides(tmp_path):
    write_tiff(tmp_path / "s.1.tiff", scene())
    folder = tmp_path / "histoqc_output" / "s.1.tiff"
    folder.mkdir(parents=True)
    Image.fromarray(USABLE).save(folder / "s.1.tiff_mask_use.png")
    for name in ("thumb.png", "bright.png", "fuse.png", "mask_use.geojson"):
        Image.fromarray(scene()).save(folder / f"s.1.tiff_{name}", "PNG")
    assert list(find_slides(tmp_path)) == list(find_annotations(folder.parent)) == ["s.1"]
    patchlight.tile(tmp_path, roi=folder.parent, out=tmp_path / "out", patch_size=64, workers=1)
    assert by_slide(tmp_path / "out" / "slides.csv")["s.1"]["patches"] == "8"


def test_a_mask_may_cover_the_whole_canvas_of_a_slide_with_bounds(tmp_path):
    Image.fromarray(USABLE).save(tmp_path / "s.png")
    canvas = Canvas(bounds=Box(100, 100, 300, 300), size_px=(768, 512))
    assert outlines(tmp_path / "s.png", canvas=canvas) == {"tissue": AREA}


def test_the_class_may_be_in_the_red_channel_and_in_no_other(tmp_path):
    values = 1 + USABLE.astype(np.uint8)
    assert outlines(write_red_mask(tmp_path / "a.tiff", values), ["2=cancer"]) == {"cancer": AREA}
    planes = np.stack([values, 0 * values, 0 * values])
    tifffile.imwrite(tmp_path / "b.tif", planes, photometric="rgb", planarconfig="separate")
    assert outlines(tmp_path / "b.tif", ["2=cancer"]) == {"cancer": AREA}
    # Green beside another file's red would be another class with the same number.
    Image.fromarray(np.dstack([0 * values, values, 0 * values])).save(tmp_path / "c.png")
    with pytest.raises(InputError, match="in colour"):
        outlines(tmp_path / "c.png", ["2=cancer"])


def test_a_real_panda_mask(data):
    (path,) = (data / "panda" / "masks").iterdir()
    canvas = Canvas(bounds=Box(0, 0, 2048, 7680))
    (cancer,) = read_regions(path, ["3=cancer", "4=cancer"], canvas).regions
    pixels = np.count_nonzero(tifffile.imread(path)[..., 0] >= 3)
    assert cancer.shape.area == pytest.approx(pixels, rel=0.02)


@pytest.mark.parametrize("kind", [{"objectType": "tmaCore"}, {"object_type": "tma_core"}])
def test_the_cores_of_a_microarray_are_regions_unless_they_are_missing(tmp_path, kind):
    cores = [square(x, 128, 128) for x in (128, 384)]
    for core, is_missing in zip(cores, (False, True), strict=True):
        core["properties"] = kind | {"name": "A-1", "isMissing": is_missing}
    cores[0]["properties"]["childObjects"] = [square(130, 130, 10)]
    path = write_annotations(tmp_path / "array.geojson", *cores)
    assert outlines(path) == {"TMA core": (128, 128, 256, 256), "tumor": (130, 130, 140, 140)}
    assert read_regions(path, (), SLIDE).unused == ("core marked as missing",)
