"""A landmark lies under its patch in every output, as a reader other than ours sees it."""

import json
import shutil
import tracemalloc
from dataclasses import replace

import h5py
import numpy as np
import openslide
import pytest
import shapely
import tifffile
from PIL import Image
from scipy import ndimage

import patchlight
from patchlight.heatmaps.close_ups import patch_pictures, strongest
from patchlight.heatmaps.exports import write_blended, write_geojson, write_raw
from patchlight.heatmaps.layers import layers, main_layer
from patchlight.heatmaps.raster import rasterise
from patchlight.heatmaps.records import Summary
from patchlight.tiling import Slide
from patchlight.tiling.overview import Window, blank_overview
from tests.cohorts import read_csv
from tests.heatmaps.maps import png_of, scores_of
from tests.slides import write_scn, write_tiff

WIDTH, HEIGHT, ORIGIN = 5003, 2711, (3000, 5000)


@pytest.fixture(scope="module", params=["awkward", "bounded"])
def marked(request, tmp_path_factory):
    """A grey slide with a dark square at the centre of a hot patch near each corner."""
    path = tmp_path_factory.mktemp("marked") / "a.tiff"

    def write(pixels):
        if request.param == "bounded":
            return write_scn(path, pixels, ORIGIN)
        return write_tiff(path, pixels, 0.263, (1, 4, 16))

    pixels = np.full((HEIGHT, WIDTH, 3), 200, np.uint8)
    with Slide(write(pixels)) as slide:
        grid, origin = slide.grid(0.5, 224, overlap=0.5), slide.bounds[:2]
    xs, ys = (np.unique(axis)[[1, -3]] for axis in grid.coords.T)
    is_hot = np.isin(grid.coords[:, 0], xs) & np.isin(grid.coords[:, 1], ys)
    centres = grid.coords[is_hot] - origin + grid.footprint_px // 2
    for x, y in centres:
        pixels[y - 48 : y + 48, x - 48 : x + 48] = 20
    with Slide(write(pixels)) as slide:
        scores = scores_of(grid.coords, grid.footprint_px, slide.overview(), is_hot)
        yield slide, scores, centres


def blob_centres(mask):
    labels, count = ndimage.label(mask)
    found = np.array(ndimage.center_of_mass(mask, labels, range(1, count + 1)))[:, ::-1] + 0.5
    return found[np.lexsort((found[:, 0], found[:, 1] > found[:, 1].mean()))]


def is_warm(pixels):
    _, green, blue = np.moveaxis(pixels[..., :3].astype(int), 2, 0)
    across_outlines = ndimage.binary_closing(green - blue > 35, np.ones((3, 3)), iterations=6)
    return ndimage.binary_opening(ndimage.binary_fill_holes(across_outlines), iterations=2)


@pytest.mark.parametrize("has_slide", [True, False])
def test_in_the_png_within_one_pixel(marked, tmp_path, has_slide):
    slide, scores, centres = marked
    pixels, downsample = png_of(alone(scores), tmp_path, slide if has_slide else None)
    pixels = pixels[: round(HEIGHT / downsample) - 1, : round(WIDTH / downsample) - 1]
    assert blob_centres(is_warm(pixels)) == pytest.approx(centres / downsample, abs=1)
    is_dark = ndimage.binary_opening(pixels[..., 2] < 60, iterations=5)
    assert blob_centres(is_dark) == pytest.approx(centres / downsample, abs=1)


def test_the_png_carries_the_slides_caution(tmp_path):
    plain = scores_of([[0, 0]], 9, blank_overview(20, 20, 0.5), [False])
    red_pixels = []
    for scores in (
        plain,
        replace(plain, summary=Summary(cautions=["This slide is unlike the others."])),
    ):
        red_pixels.append((png_of(scores, tmp_path)[0] == (170, 30, 0)).all(axis=2).sum())
    assert red_pixels[0] == 0 < red_pixels[1]


def alone(scores):
    """Without the cold patches that overlap the hot ones, and would cool them out of sight."""
    is_hot = scores.logits[:, 1] > 0
    return scores_of(scores.coords[is_hot], scores.footprint_px, scores.overview, is_hot[is_hot])


def test_in_the_geojson_as_qupath_counts(marked, tmp_path):
    _, scores, centres = marked
    assert not scores.findings.listed, "Three cold patches lie over each point of a hot one."
    write_geojson(scores, tmp_path / "a.geojson")
    write_geojson(alone(scores), tmp_path / "b.geojson")
    features = json.loads((tmp_path / "a.geojson").read_text())["features"]
    tiles = [feature for feature in features if feature["properties"]["objectType"] == "tile"]
    hot = [feature for feature in tiles if feature["properties"]["measurements"]["p_tumor"] > 0.5]
    regions = json.loads((tmp_path / "b.geojson").read_text())["features"][len(hot) :]
    assert len(tiles) == len(scores.coords)
    for chosen in (hot, regions):
        found = [
            shapely.geometry.shape(feature["geometry"]).centroid.coords[0] for feature in chosen
        ]
        assert len(found) == len(centres)
        assert all(np.abs(found - centre).max(axis=1).min() <= 1 for centre in centres)
    properties = regions[0]["properties"]
    assert properties["measurements"]["area_mm2"] == pytest.approx(0.112**2, rel=0.01)
    assert set(properties["classification"]) == {"name", "color"}


@pytest.mark.parametrize("has_slide", [True, False])
def test_in_the_blended_ome_tiff(marked, tmp_path, has_slide):
    slide, scores, centres = marked
    write_blended(alone(scores), slide if has_slide else None, 2.0, 0.5, tmp_path / "a.ome.tif")
    with tifffile.TiffFile(tmp_path / "a.ome.tif") as tiff:
        mpp = float(tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]["PhysicalSizeX"])
        assert len(tiff.series[0].levels) == len(tiff.pages[0].subifds) + 1 > 1
        coarse = tiff.series[0].levels[1].asarray()
    with openslide.OpenSlide(tmp_path / "a.ome.tif") as reader:
        pixels = np.asarray(reader.read_region((0, 0), 0, reader.dimensions))
    expected = centres * slide.mpp / mpp
    assert blob_centres(is_warm(pixels)) == pytest.approx(expected, abs=1.5)
    assert blob_centres(pixels[..., 2] < 60) == pytest.approx(expected, abs=1)
    assert blob_centres(coarse[..., 2] < 60) == pytest.approx(expected / 2, abs=1)


def test_in_the_raw_ome_tiff(marked, tmp_path):
    slide, scores, centres = marked
    write_raw(scores, tmp_path / "a.ome.tif")
    with tifffile.TiffFile(tmp_path / "a.ome.tif") as tiff:
        facts = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]
    names = [channel["Name"] for channel in facts["Channel"]]
    assert names == ["p_normal", "p_tumor", "weight", "evidence_normal", "evidence_tumor"]
    with Image.open(tmp_path / "a.ome.tif") as picture:
        picture.seek(1)
        found = blob_centres(np.asarray(picture) > 0.1)
    assert found == pytest.approx(centres * slide.mpp / facts["PhysicalSizeX"], abs=1)


def test_in_the_top_patches(marked):
    slide, scores, _ = marked
    top = strongest(scores, "tumor", 8)
    assert len(top["for"]) == 4
    for _, picture in patch_pictures(scores, slide, top["for"]):
        assert picture.size == (scores.footprint_px,) * 2
        assert blob_centres(np.asarray(picture)[..., 1] < 110)[0] == pytest.approx(
            [picture.width / 2] * 2, abs=1
        )


def test_export_writes_every_form_from_the_stored_scores(predicted, tmp_path):
    out = shutil.copytree(predicted, tmp_path / "out")
    shutil.rmtree(out / "features")
    forms = ("ome-tiff", "scores-tiff", "geojson", "table", "patches")
    assert patchlight.export(out, to=forms, slides=["s21.tiff"], top=2).counts["done"] == 1
    rows = read_csv(out / "heatmaps" / "s21.csv")
    best = max(rows, key=lambda row: float(row["p_tumor"]))
    assert 96 <= int(best["x"]) < 384 > int(best["y"]) >= 96
    assert (out / "patches" / "s21" / f"for-01-x{best['x']}-y{best['y']}.png").is_file()
    with h5py.File(out / "scores" / "s21.h5") as file:
        assert [[int(row["x"]), int(row["y"])] for row in rows] == file["coords"][:].tolist()
    assert sorted(path.name for path in out.rglob("*.ome.tif")) == ["s21.ome.tif"] * 2


def test_a_huge_canvas_costs_no_memory(tmp_path):
    scores = scores_of(
        [[0, 0], [199_000, 99_000]], 448, blank_overview(200_000, 100_000, 0.25), [False, True]
    )
    tracemalloc.start()
    png_of(scores, tmp_path)
    write_geojson(scores, tmp_path / "a.geojson")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 200_000_000


def test_overlaps_are_averaged():
    painted = rasterise(
        np.array([0.0, 1.0]), np.array([[0, 0], [2, 0]]), 4, Window((0, 0), 1, (7, 1))
    )
    np.testing.assert_array_equal(painted[0], [0, 0, 0.5, 0.5, 1, 1, np.nan])


def test_a_cold_slide_is_not_stretched_to_look_hot():
    scores = scores_of([[0, 0], [9, 0]], 9, blank_overview(20, 20, 0.5), [False, False])
    scores.logits[0] = [3, -3]
    assert main_layer(scores).values.max() < 0.01
    assert scores.findings.record.lesions == 0


@pytest.mark.parametrize("absent", ["evidence", "weight"])
def test_a_model_with_no_patch_probability_is_labelled_as_attention(absent):
    scores = scores_of(
        [[0, 0]], 9, blank_overview(20, 20, 0.5), [True], logits=None, **{absent: None}
    )
    (layer,) = layers(scores, "tumor")
    assert layer.title.startswith("Attention")
    assert not any(name.startswith("p_") for name in scores.measurements())
