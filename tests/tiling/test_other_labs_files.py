"""Scenes, focal planes, scales, channels and damage, as other labs' software writes them."""

import sys

import cv2
import numpy as np
import pytest
import tifffile

from patchlight import SlideError
from patchlight.tiling import Slide
from patchlight.tiling.annotations import read_annotations
from tests.slides import (
    LANDMARK,
    PURPLE,
    drop_tile,
    mean_error,
    scene,
    texture,
    whole,
    write_svs,
    write_tiff,
)

PIXELS = scene(tumour=True)
SCALE = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}


def square_at(slide, x, y, mpp=0.5):
    grid = slide.grid(mpp, 128)
    return next(slide.patches(grid.select(np.flatnonzero((grid.coords == (x, y)).all(axis=1)))))[0]


@pytest.mark.parametrize("ome", [True, False])
def test_every_scene_is_read_and_no_label_or_reduced_copy(tmp_path, ome):
    label = np.full((300, 400, 3), LANDMARK, np.uint8)
    second = texture(512, 384, PURPLE)
    images = {"a": second, "b": PIXELS, "small b": PIXELS[::2, ::2], "label image": label}
    with tifffile.TiffWriter(tmp_path / "a.tif", ome=ome) as tiff:
        for name, pixels in images.items():
            plain = {
                "metadata": None,
                "description": name,
                "resolution": (2e4, 2e4),
                "resolutionunit": 3,
            }
            tiff.write(
                pixels, tile=(128, 128), **({"metadata": SCALE | {"Name": name}} if ome else plain)
            )
    with Slide(tmp_path / "a.tif") as slide:
        assert mean_error(whole(slide), PIXELS[:256, :256]) == 0
        assert mean_error(square_at(slide, 768 + 2048 + 256, 128), second[128:256, 256:384]) == 0
        assert slide.size_px == (768 + 2048 + 512, 512)
        assert slide.overview().pixels[..., 0].min() > 30
        (note,) = slide.notes
    assert "2 scanned regions" in note


def test_an_image_that_may_be_a_label_is_left_out_with_a_note(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        tiff.write(PIXELS, metadata=SCALE)
        tiff.write(PIXELS[:300, :500])
    with Slide(tmp_path / "a.ome.tif") as slide:
        assert slide.size_px == (768, 512)
        assert "1 image of another or no scale" in slide.notes[0]


@pytest.mark.parametrize("name", ["a.ome.tif", "a.tif"])
def test_of_several_focal_planes_the_sharpest_is_read(tmp_path, name):
    planes = np.stack([cv2.GaussianBlur(PIXELS, (0, 0), sigma) for sigma in (6, 3, 0.1)])
    metadata = {"axes": "ZYXS", **SCALE} if "ome" in name else None
    tifffile.imwrite(
        tmp_path / name, planes, tile=(128, 128), compression="zlib", metadata=metadata
    )
    with Slide(tmp_path / name, mpp=0.5) as slide:
        assert mean_error(whole(slide), PIXELS[:256, :256]) == 0
        assert "Of 3 focal planes" in slide.notes[0]


@pytest.mark.parametrize("tile", [None, (128, 128)])
@pytest.mark.parametrize(
    ("description", "per_unit"),
    [
        ("ImageJ=1.54f\nunit=micron\n", 4),
        ("ImageJ=1.54f\nunit=\\u00B5m\n", 4),
        ("ImageJ=1.54f\nunit=nm\n", 0.004),
        ("ImageJ=1.54f\nunit=mm\n", 4000),
        ("scanner x|mpp=0,25", 1),
        ('{"mpp_x": 0.25}', 1),
        ("<MicronsPerPixel>2.5e-1</MicronsPerPixel>", 1),
    ],
)
def test_every_spelling_of_a_scale(tmp_path, description, per_unit, tile):
    tags = {"description": description, "resolution": (per_unit, per_unit), "resolutionunit": 1}
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, tile=tile, metadata=None, **tags)
    with Slide(tmp_path / "a.tif") as slide:
        assert (slide.mpp, slide.notes) == (pytest.approx(0.25), ())


def test_two_scales_that_disagree_are_refused_until_one_is_given(tmp_path):
    tifffile.imwrite(
        tmp_path / "a.ome.tif", PIXELS, metadata=SCALE, resolution=(4e4, 4e4), resolutionunit=3
    )
    with pytest.raises(SlideError, match=r"two scales, 0\.5 .* and 0\.25 .*--slide-mpp"):
        Slide(tmp_path / "a.ome.tif")
    for given in ({"mpp": 0.25}, {"fallback_mpp": 0.25}):
        with Slide(tmp_path / "a.ome.tif", **given) as slide:
            assert slide.mpp == 0.25


@pytest.mark.parametrize(("other_mpp", "is_refused"), [(0.25, True), (3.4, False), (0.768, False)])
def test_a_second_scan_at_another_scale_is_refused_but_no_overview_or_copy(
    tmp_path, other_mpp, is_refused
):
    path = tmp_path / "a.ome.tif"
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(PIXELS, metadata=SCALE)
        tiff.write(PIXELS[:333, :500], metadata=dict.fromkeys(SCALE, other_mpp))
    if is_refused:
        with pytest.raises(SlideError, match="scans at two scales"):
            Slide(path)
    with Slide(path, fallback_mpp=0.5 if is_refused else None) as slide:
        assert (slide.size_px, slide.mpp) == ((768, 512), 0.5)


@pytest.mark.parametrize(
    "channels", [{"Name": ["Blue", "Green", "Red"]}, {"Color": [65535, 16711935, -16776961]}, None]
)
def test_channels_are_read_by_what_they_are(tmp_path, channels):
    if channels:
        planes = np.moveaxis(PIXELS[..., ::-1], 2, 0)
        metadata = {"axes": "CYX", "Channel": channels}
        tifffile.imwrite(
            tmp_path / "a.ome.tif", planes, photometric="minisblack", metadata=metadata
        )
    else:
        padded = np.dstack([PIXELS, 0 * PIXELS[..., 0]])
        tifffile.imwrite(tmp_path / "a.ome.tif", padded, extrasamples=["unspecified"], ome=False)
    with Slide(tmp_path / "a.ome.tif", mpp=0.5) as slide:
        assert mean_error(whole(slide), PIXELS[:256, :256]) == 0


@pytest.mark.parametrize("write", [write_tiff, write_svs])
@pytest.mark.parametrize("tile", [1, 4])
def test_a_tile_that_ends_in_zeros_is_damaged(tmp_path, write, tile):
    path = write(
        tmp_path / "a.tif",
        texture(768, 512),
        **({"compression": "jpeg"} if write is write_tiff else {}),
    )
    with tifffile.TiffFile(path) as tiff:
        start = tiff.pages[0].dataoffsets[tile]
        size = tiff.pages[0].databytecounts[tile]
    with path.open("r+b") as file:
        file.seek(start + size // 2)
        file.write(bytes(size - size // 2))
    with Slide(path) as slide:
        damaged = []
        list(slide.patches(slide.grid(0.5, 128), damaged))
    assert 1 <= len(damaged) <= 9


def test_a_header_that_claims_too_much_is_refused_at_once(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS[:16, :16], tile=(16, 16), metadata=None)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+b") as tiff:
        for name in ("ImageWidth", "ImageLength"):
            tiff.pages[0].tags[name].overwrite(800_000, dtype=4)
    with pytest.raises(SlideError, match="the limit is 200 gigapixels"):
        Slide(tmp_path / "a.tif", mpp=0.25)


def test_a_sparse_tiff_has_qupaths_coordinates_unshifted(tmp_path):
    path = write_tiff(tmp_path / "a.tif", PIXELS, downsamples=(1,), tile=(256, 256))
    for tile in (0, 3):
        drop_tile(path, tile)
    with Slide(path) as slide:
        assert (slide.bounds.x, slide.qupath_corner) == (256, (0, 0))
        assert "With 4.0.1 it crops" in slide.notes[0]
        overview = slide.overview()
    assert overview.unpack(*overview.pack()).qupath_corner == (0, 0)


def write_czi(path):
    from pylibCZIrw import czi

    with czi.create_czi(str(path)) as file:
        file.write(np.ascontiguousarray(PIXELS[..., ::-1]), location=(-900, 50), scene=0)
        file.write(np.ascontiguousarray(PIXELS[:256, :256, ::-1]), location=(4220, 50), scene=1)
        file.write_metadata(scale_x=5e-7, scale_y=5e-7)
    return path


def test_what_openslide_refuses_goes_to_zeisss_library(tmp_path, monkeypatch):
    path = write_czi(tmp_path / "a.czi")
    with Slide(path) as slide:
        assert slide.mpp == pytest.approx(0.5)
        assert mean_error(whole(slide), PIXELS[:256, :256]) == 0
        assert mean_error(square_at(slide, 5120, 128), PIXELS[128:256, :128]) == 0
        assert slide.overview().pixels[64, 64].tolist() == pytest.approx(PURPLE, abs=40)
        assert "off by the scene's offset" in slide.notes[0]
    monkeypatch.setitem(sys.modules, "pylibCZIrw", None)
    with pytest.raises(SlideError, match=r"Unrecognized subblock.*\[czi\].*-noflat"):
        Slide(path)


def ring(left, right):
    return [(left, left), (right, left), (right, right), (left, right)]


@pytest.mark.parametrize("groups", [("Tumor", "Exclusion"), ("_0", "_2"), ("metastases", "normal")])
def test_asaps_cut_outs_are_subtracted_and_an_island_in_one_stays(tmp_path, groups):
    parts = ""
    for group, corners in zip(
        (*groups, groups[0]), (ring(0, 100), ring(20, 80), ring(40, 50)), strict=True
    ):
        points = "".join(
            f'<Coordinate Order="{i}" X="{x}" Y="{y}"/>' for i, (x, y) in enumerate(corners)
        )
        parts += f'<Annotation Type="Polygon" PartOfGroup="{group}">'
        parts += f"<Coordinates>{points}</Coordinates></Annotation>"
    (tmp_path / "a.xml").write_text(
        f"<ASAP_Annotations><Annotations>{parts}</Annotations></ASAP_Annotations>"
    )
    regions = read_annotations(tmp_path / "a.xml", None).regions
    assert [(region.name, region.shape.area) for region in regions] == [
        (groups[0], 6400),
        (groups[0], 100),
    ]


def test_imagescopes_outlines_ellipses_and_negative_pen(tmp_path):
    parts = ""
    shapes = [
        (0, 0, ring(0, 100)),
        (1, 1, ring(20, 40)),
        (2, 0, [(200, 0), (400, 100)]),
        (4, 0, ring(0, 9)[:2]),
    ]
    for kind, is_negative, corners in shapes:
        points = "".join(f'<Vertex X="{x},0" Y="{y}"/>' for x, y in corners)
        parts += f'<Region Type="{kind}" NegativeROA="{is_negative}">'
        parts += f"<Vertices>{points}</Vertices></Region>"
    (tmp_path / "a.xml").write_text(
        f'<Annotations><Annotation Name="t"><Regions>{parts}</Regions></Annotation></Annotations>'
    )
    areas = [region.shape.area for region in read_annotations(tmp_path / "a.xml", None).regions]
    assert areas == pytest.approx([9600, np.pi * 100 * 50], rel=0.01)
