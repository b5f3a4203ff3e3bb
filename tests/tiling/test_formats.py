import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms

from patchlight import ScaleError, SlideError
from patchlight.tiling import Slide
from patchlight.tiling.grid import tissue_share
from patchlight.tiling.tissue import find_tissue
from tests import slides
from tests.slides import mean_error, scene, whole

PIXELS = scene(tumour=True)
OPAQUE = np.dstack([PIXELS, np.full(PIXELS.shape[:2], 255, np.uint8)])
PLANES = PIXELS.transpose(2, 0, 1)


def ome_pyramid(path):
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(PIXELS, tile=(128, 128), compression="jpeg", subifds=1)
        tiff.write(PIXELS[::4, ::4], tile=(128, 128), compression="jpeg", subfiletype=1)
        tiff.write(np.zeros((64, 64, 3), np.uint8), metadata={"Name": "label"})


WRITERS = {
    "rgb.SVS": lambda path: slides.write_svs(path, PIXELS),
    "33003.svs": lambda path: slides.write_jpeg2000_svs(path, PIXELS, 33003),
    "33005.svs": lambda path: slides.write_jpeg2000_svs(path, PIXELS, 33005),
    "ycbcr.TIF": lambda path: slides.write_tiff(path, PIXELS),
    "philips.tiff": lambda path: slides.write_philips(path, PIXELS),
    "ventana.bif": lambda path: slides.write_ventana(path, PIXELS),
    "leica.scn": lambda path: slides.write_scn(path, PIXELS, (3000, 5000)),
    "pyramid.ome.tif": ome_pyramid,
    "channels.ome.tif": lambda path: tifffile.imwrite(path, PLANES, photometric="minisblack"),
    "strips.tif": lambda path: tifffile.imwrite(path, PIXELS, rowsperstrip=50, compression="lzw"),
    "jpeg-strips.tif": lambda path: tifffile.imwrite(
        path, PIXELS, rowsperstrip=64, compression="jpeg"
    ),
    "planar.tif": lambda path: tifffile.imwrite(path, PLANES, photometric="rgb", tile=(64, 64)),
    "alpha.tif": lambda path: tifffile.imwrite(path, OPAQUE, photometric="rgb", tile=(64, 64)),
    "big-endian.btf": lambda path: tifffile.imwrite(path, PIXELS, bigtiff=True, byteorder=">"),
    "webp.tif": lambda path: slides.write_tiff(path, PIXELS, compression="webp"),
    "alpha.png": lambda path: Image.fromarray(OPAQUE).save(path),
    "palette.png": lambda path: Image.fromarray(PIXELS).quantize(256).save(path),
    "cmyk.jpg": lambda path: Image.fromarray(PIXELS).convert("CMYK").save(path, quality=95),
    "really-png.jpg": lambda path: Image.fromarray(PIXELS).save(path, "PNG"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_way_of_saving_a_scene_gives_its_colours(tmp_path, name):
    WRITERS[name](tmp_path / name)
    with Slide(tmp_path / name, fallback_mpp=0.5, threads=2) as slide:
        assert mean_error(whole(slide), PIXELS[:256, :256]) < 2
        overview = slide.overview()
        assert overview.area_mm2(find_tissue(overview).tissue) == pytest.approx(0.0614, rel=0.25)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_transparent_pixels_are_white_and_not_tissue(tmp_path, name):
    pixels = OPAQUE.copy()
    pixels[:, :384] = 0
    Image.fromarray(pixels).save(tmp_path / name)
    with Slide(tmp_path / name, mpp=0.5) as slide:
        assert (whole(slide) == 255).all()
        assert not find_tissue(slide.overview()).tissue[:, :80].any()


@pytest.mark.parametrize("write", [slides.write_tiff, slides.write_philips])
def test_a_tile_that_was_not_stored_is_background_and_not_damage(tmp_path, write):
    path = write(tmp_path / "a.tiff", slides.texture(1024, 1024))
    slides.drop_tile(path, 0)
    with Slide(path) as slide:
        # Among many patches, so that those compared with OpenSlide's lie on other tiles.
        patches = np.concatenate(list(slide.patches(slide.grid(0.5, 128))))
    assert (patches[0] == 255).all()
    assert (patches[-1] < 255).any()


def test_what_overhangs_the_edge_is_white(tmp_path):
    with Slide(slides.write_tiff(tmp_path / "a.tiff", slides.texture(200, 200))) as slide:
        patch = whole(slide)
    assert (patch[200:] == 255).all()
    assert (patch[:, 200:] == 255).all()


def test_padded_levels_do_not_move_the_mask(tmp_path):
    pixels = np.full((2100, 2700, 3), slides.GLASS, np.uint8)
    pixels[1700:2000, 2300:2600] = slides.texture(300, 300)
    with Slide(slides.write_philips(tmp_path / "a.tiff", pixels)) as slide:
        overview = slide.overview()
    centre = np.argwhere(find_tissue(overview).tissue).mean(axis=0) * overview.downsample
    assert overview.downsample > 1
    assert centre == pytest.approx([1850, 2450], abs=12)


def test_the_mask_of_a_slide_with_bounds_selects_the_patch_on_its_tissue(tmp_path):
    pixels = np.full((1024, 1024, 3), slides.GLASS, np.uint8)
    pixels[256:512, 768:] = slides.texture(256, 256)
    with Slide(slides.write_scn(tmp_path / "a.scn", pixels, (3000, 5000))) as slide:
        overview = slide.overview()
        grid = slide.grid(0.5, 256)
    shares = tissue_share(grid, find_tissue(overview).tissue, overview)
    assert grid.coords[shares > 0.5].tolist() == [[3768, 5256]]


def test_a_ventana_file_that_openslide_rejects_is_not_read_as_plain_tiff(tmp_path):
    with pytest.raises(SlideError, match="cannot be opened"):
        Slide(slides.write_ventana(tmp_path / "a.tif", PIXELS, stitched=True), mpp=0.5)


def swapped_profile():
    """sRGB with its red and blue primaries exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")


@pytest.mark.parametrize("tile", [(128, 128), None])
def test_a_colour_profile_is_applied_only_when_asked(tmp_path, tile):
    path = slides.write_tiff(tmp_path / "a.tiff", PIXELS, iccprofile=swapped_profile(), tile=tile)
    with Slide(path) as plain, Slide(path, icc=True) as managed:
        assert plain.has_icc_profile
        assert mean_error(whole(plain), PIXELS[:256, :256]) < 2
        assert mean_error(whole(managed), PIXELS[:256, :256, ::-1]) < 2


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("a.vsi", "Olympus.*bfconvert"),
        ("a.isyntax", "iSyntax"),
        ("a.mrxs", "data folder"),
        ("a.svs", "empty"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, name, said):
    (tmp_path / name).write_bytes(b"")
    with pytest.raises(SlideError, match=said):
        Slide(tmp_path / name)


def test_sixteen_bit_pixels_are_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS.astype(np.uint16) * 257, tile=(64, 64))
    with pytest.raises(SlideError, match="8-bit"):
        Slide(tmp_path / "a.tif", mpp=0.5)


def test_an_enormous_flat_picture_is_refused_from_its_header(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg")
    data = (tmp_path / "a.jpg").read_bytes()
    size = data.index(b"\xff\xc0") + 5
    (tmp_path / "a.jpg").write_bytes(data[:size] + b"\xea\x60" * 2 + data[size + 4 :])
    with pytest.raises(SlideError, match=r"60000 by 60000.*limit"):
        Slide(tmp_path / "a.jpg", mpp=0.5)


@pytest.mark.parametrize(
    ("name", "mpp"),
    [
        ("CMU-1-Small-Region.svs", 0.499),
        ("tcga-cr-7395-01a-01-ts1.svs", None),
        ("boxes-72dpi.tiff", None),
        ("test3-TRITC 2 (560).ndpi", 0.228),
        ("dicom-tiny/sm_image.dcm", 0.499),
        ("dicom-series/boxes_0.dcm", 0.499),
    ],
)
def test_real_files_give_openslides_pixels(data, tmp_path, name, mpp):
    import openslide

    path = shutil.copytree(data / "slides", tmp_path / "slides") / name
    if mpp is None:
        with pytest.raises(ScaleError, match="--slide-mpp"):
            Slide(path)
    with Slide(path, fallback_mpp=0.5) as slide, openslide.OpenSlide(path) as reference:
        assert slide.mpp == pytest.approx(mpp or 0.5, rel=0.02)
        grid = slide.grid(slide.mpp, 32)
        grid = grid.select([len(grid) // 2 if len(grid) > 4 else 0])
        expected = np.asarray(reference.read_region(grid.coords[0].tolist(), 0, (32, 32)))
        # The smallest slide ends inside the patch, and what is not scanned is white.
        on_white = np.where(expected[..., 3:] > 0, expected[..., :3], 255)
        assert expected[..., 3].any()
        assert mean_error(next(slide.patches(grid))[0], on_white) == 0
