"""A file is called damaged only if it is, and `tile` detects an incomplete slide."""

import re
import shutil
import struct
import sys

import numpy as np
import pydicom
import pytest
import tifffile
from pydicom.fileset import FileSet

import patchlight
from patchlight import SlideError
from patchlight.cohort.slide_files import find_slides, holds_scans
from patchlight.tiling import Slide
from tests.slides import (
    cut_tile_short,
    mean_error,
    scene,
    texture,
    whole,
    write_scn,
    write_svs,
    write_tiff,
)

PIXELS = scene(tumour=True)


def write_czi(path, bits=8):
    """Without the axes Z and T that the library adds, OpenSlide opens the file too."""
    from pylibCZIrw import czi

    pixels = np.ascontiguousarray(PIXELS[..., ::-1])
    with czi.create_czi(str(path)) as file:
        file.write(pixels if bits == 8 else pixels.astype(np.uint16) << (bits - 8), scene=0)
    data = path.read_bytes()
    image = (
        "<SizeX>768</SizeX><SizeY>512</SizeY><SizeS>1</SizeS> "
        f"<PixelType>Bgr{24 if bits == 8 else 48}</PixelType> "
        f"<ComponentBitCount>{bits}</ComponentBitCount>"
    )
    scales = "".join(f'<Distance Id="{axis}"><Value>5e-7</Value></Distance>' for axis in "XY")
    xml = (
        f"<ImageDocument><Metadata><Information><Image>{image}</Image></Information> "
        f"<Scaling><Items>{scales}</Items></Scaling></Metadata></ImageDocument>"
    )
    # The library states no depth, so the header is pointed at a segment of metadata that does.
    segment = struct.pack("<16sqqi252x", b"ZISRAWMETADATA", *[256 + len(xml)] * 2, len(xml))
    attachments = struct.pack("<16sqq256x", b"ZISRAWATTDIR", 256, 256)
    places = struct.pack("<q4xq", len(data) + len(attachments), len(data))
    data = data[:92] + places + data[112:] + attachments + segment + xml.encode()
    for axis in (b"Z", b"T"):
        data = data.replace(axis + bytes(7) + b"\1", b"C" + bytes(7) + b"\1")
    path.write_bytes(data)
    return path


def refusal(path):
    with pytest.raises(SlideError) as caught:
        Slide(path)
    assert "damaged" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("bits", [12, 14])
def test_deep_colour_is_read_by_the_bits_that_the_file_states(tmp_path, bits, monkeypatch):
    path = write_czi(tmp_path / "a.czi", bits)
    with Slide(path) as slide:
        assert mean_error(whole(slide), PIXELS[:256, :256]) == 0
    monkeypatch.setitem(sys.modules, "pylibCZIrw", None)
    assert f"its colours have {bits} bits" in refusal(path)


def test_a_compression_that_no_reader_has_is_named_on_opening(tmp_path):
    path = write_czi(tmp_path / "a.czi")
    data = bytearray(path.read_bytes())
    for entry in (data.index(b"DV\3\0"), data.rindex(b"DV\3\0")):
        data[entry + 18] = 1
    path.write_bytes(data)
    assert all(text in refusal(path) for text in ("JPEG compression", "bfconvert"))


def test_focal_planes_in_dicom_and_a_second_macro_in_leicas_are_no_damage(tmp_path, data):
    level = pydicom.dcmread(data / "slides" / "dicom-series" / "boxes_0.dcm")
    level.TotalPixelMatrixFocalPlanes = 3
    level.save_as(tmp_path / "a.dcm")
    assert all(text in refusal(tmp_path / "a.dcm") for text in ("FocalPlanes", "bfconvert"))

    path = write_scn(tmp_path / "a.scn", PIXELS, (300, 500))
    text = tifffile.tiffcomment(path)
    macro = re.search(r"<image.*?</image>", text, re.DOTALL)[0]
    size = re.search(r"<collection[^>]*(sizeX=\S+ sizeY=\"\d+\")", text)[1]
    macro = re.sub(r"<view [^>]*>", f'<view {size} offsetX="0" offsetY="0"/>', macro)
    tifffile.tiffcomment(path, text.replace("</collection>", f"{macro * 2}</collection>"))
    assert "multiple macro images" in refusal(path)


def test_tile_fails_a_cut_or_undecodable_slide_and_shows_it_first(tmp_path):
    folder = tmp_path / "slides"
    pixels = texture(1792, 896)
    for name in ("whole", "one tile", "many tiles", "codec"):
        write_tiff(
            folder / f"{name}.tiff", pixels, downsamples=(1,), tile=(256, 256), compression="zlib"
        )
    for share in (0.6, 0.97):
        path = write_svs(folder / f"cut {share}.svs", pixels)
        data = path.read_bytes()
        path.write_bytes(data[: int(share * len(data))])
    cut_tile_short(folder / "one tile.tiff", 0)
    for tile in range(14):
        cut_tile_short(folder / "many tiles.tiff", tile)
    with tifffile.TiffFile(folder / "codec.tiff", mode="r+b") as tiff:
        tiff.pages[0].tags["Compression"].overwrite(32908)
    failed = patchlight.tile(folder, out=tmp_path / "out", workers=1, min_tissue=0).failed
    assert {name: "damaged" in why for name, why in failed.items()} == {
        "cut 0.6": True,
        "cut 0.97": True,
        "many tiles": False,
        "codec": False,
    }
    assert "cannot be decoded" in failed["many tiles"]
    assert "None of its tiles" in failed["codec"]
    page = (tmp_path / "out" / "tissue.html").read_text()
    assert "6 of 6" in page
    assert page.index("cut 0.6") < page.index("Some of its tiles cannot") < page.index(">whole<")


def test_dicom_is_known_by_its_content(tmp_path, data):
    for name in ("first", "second"):
        files = FileSet()
        for number, path in enumerate(sorted((data / "slides" / "dicom-series").iterdir()), 1):
            level = pydicom.dcmread(path)
            level.PatientID, level.StudyID, level.SeriesNumber, level.InstanceNumber = (
                "p",
                "1",
                1,
                number,
            )
            files.add(level)
        files.write(tmp_path / name)
    shutil.copy(data / "slides" / "dicom-tiny" / "sm_image.dcm", tmp_path / "1.2.840.5")
    slides = find_slides(tmp_path)
    assert (list(slides), holds_scans(tmp_path / "first")) == (
        ["1.2.840.5", "first", "second"],
        True,
    )
    with Slide(slides["first"]) as slide:
        assert slide.mpp == pytest.approx(0.499)


def test_a_misnamed_slide_is_not_damaged_and_one_that_ends_in_zeros_is(tmp_path, data):
    content = (data / "slides" / "CMU-1-Small-Region.svs").read_bytes()
    (tmp_path / "a.ndpi").write_bytes(content)
    (tmp_path / "b.svs").write_bytes(content[:500_000].ljust(len(content), b"\0"))
    failed = patchlight.check(tmp_path, workers=1).failed
    assert list(failed) == ["b"]
    assert (
        patchlight.tile(tmp_path / "a.ndpi", out=tmp_path / "out", workers=1).counts["pending"] == 1
    )
    assert "damaged" in failed["b"]
