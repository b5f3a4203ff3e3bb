"""QuPath's regions on slides that it can show whole or in part."""

import json

import numpy as np
import pytest
import tifffile

import patchlight
from patchlight import InputError
from patchlight.tiling import Slide
from patchlight.tiling.annotations import read_annotations
from tests.cohorts import write_csv
from tests.slides import drop_tile, scene, square, write_annotations, write_tiff

SMALL = scene(512, 512, tumour=True)


def write_czi(folder, first=(768, 512)):
    from pylibCZIrw import czi

    folder.mkdir(exist_ok=True)
    with czi.create_czi(str(folder / "a.czi")) as file:
        file.write(np.ascontiguousarray(scene(*first)[..., ::-1]), location=(-900, 50), scene=0)
        file.write(np.ascontiguousarray(SMALL[..., ::-1]), location=(1148, 50), scene=1)
        file.write_metadata(scale_x=5e-7, scale_y=5e-7)
    return folder / "a.czi"


def write_scenes(folder):
    with tifffile.TiffWriter(folder / "a.ome.tif") as tiff:
        for pixels in (scene(), SMALL):
            tiff.write(pixels, metadata={"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5})
    return folder / "a.ome.tif"


def write_sparse(folder):
    path = write_tiff(folder / "a.tif", scene(), downsamples=(1,), tile=(256, 256))
    for tile in (0, 3):
        drop_tile(path, tile)
    return path


def stored_canvas(path):
    with Slide(path) as slide:
        overview = slide.overview()
    return overview.unpack(*overview.pack()).canvas


def corners(folder, canvas, *features):
    drawn = read_annotations(write_annotations(folder / "a.geojson", *features), canvas)
    return [region.shape.bounds[:2] for region in drawn.regions]


@pytest.mark.parametrize(
    ("write", "left"), [(write_czi, 2048), (write_scenes, 768 + 2048), (write_sparse, 256)]
)
def test_regions_are_refused_until_the_file_shows_what_qupath_showed(tmp_path, write, left):
    canvas = stored_canvas(write(tmp_path))
    with pytest.raises(InputError, match="full image annotation"):
        corners(tmp_path, canvas, square(128, 128, 256))
    shown = square(0, 0, 512, "Full image")
    assert corners(tmp_path, canvas, shown, square(128, 128, 256)) == [(left + 128, 128)]


def test_regions_that_fit_only_the_whole_slide_and_our_own_need_no_full_image(tmp_path):
    canvas = stored_canvas(write_czi(tmp_path))
    both = square(128, 128, 64), square(2176, 128, 64)
    assert corners(tmp_path, canvas, *both) == [(128, 128), (2176, 128)]
    review = {"type": "FeatureCollection", "patchlight": "", "features": [both[0]]}
    (tmp_path / "review.geojson").write_text(json.dumps(review))
    (region,) = read_annotations(tmp_path / "review.geojson", canvas).regions
    assert region.shape.bounds[:2] == (128, 128)


def test_scenes_of_one_size_cannot_be_distinguished(tmp_path):
    canvas = stored_canvas(write_czi(tmp_path, first=(512, 512)))
    with pytest.raises(InputError, match="does not single out"):
        corners(tmp_path, canvas, square(0, 0, 512, "Full image"), square(128, 128, 256))


def test_tiling_and_evaluation_use_no_region_that_may_be_offset(trained, tmp_path):
    slide = write_czi(tmp_path / "slides")
    drawn = tmp_path / "drawn"
    write_annotations(drawn / "a.geojson", square(128, 128, 256, "tissue"))
    for option in ("roi", "masks"):
        assert "coordinates start" in patchlight.check(slide, **{option: drawn}).failed["a"]
    patchlight.predict(trained, slide, out=tmp_path / "out", workers=1, device="cpu")
    labels = write_csv(tmp_path / "labels.csv", [{"slide": "a", "label": "tumor"}])
    write_annotations(drawn / "a.geojson", square(128, 128, 256))
    with pytest.raises(InputError, match="coordinates start"):
        patchlight.evaluate(tmp_path / "out", labels=labels, annotations=drawn)
    write_annotations(drawn / "a.geojson", square(128, 128, 256), square(0, 0, 512, "Full image"))
    patch = patchlight.evaluate(tmp_path / "out", labels=labels, annotations=drawn).metrics["patch"]
    assert (patch["positives"], patch["average_precision"]) == (16, 1)
