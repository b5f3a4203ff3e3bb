"""DICOM slides as a scanner writes them, and reading results back without the code under test."""

import re
import shutil
import subprocess

import imagecodecs
import numpy as np
import pydicom
from PIL import Image
from pydicom import Dataset
from pydicom.encaps import encapsulate
from pydicom.uid import JPEGBaseline8Bit, VLWholeSlideMicroscopyImageStorage, generate_uid

from tests.requirements import require
from tests.slides import MARKER

PATIENT = "Müller^Zoë"
TILE = 128
# Turned by 30°, which no swap of axes or signs can pass for.
TURNED = [0.866025, -0.5, 0, -0.5, -0.866025, 0]
ORIGIN_MM = (17.25, 41.5)


def dataset(**values):
    made = Dataset()
    made.update(values)
    return made


def write_series(folder, pixels, steps=(1, 4), **changes):
    """A slide at 0.5 µm, with a patient in Latin-1. Gives its files, the finest first."""
    folder.mkdir(parents=True, exist_ok=True)
    study, series, frame = (generate_uid(entropy_srcs=[folder.name, r]) for r in "abc")
    origin = dataset(
        XOffsetInSlideCoordinateSystem=ORIGIN_MM[0], YOffsetInSlideCoordinateSystem=ORIGIN_MM[1]
    )
    specimen = dataset(
        SpecimenIdentifier=f"{MARKER}-A",
        SpecimenUID=generate_uid(entropy_srcs=[folder.name]),
        SpecimenShortDescription="Côlon",
        IssuerOfTheSpecimenIdentifierSequence=[],
        SpecimenPreparationSequence=[],
    )
    brightfield = dataset(
        CodeValue="111744", CodingSchemeDesignator="DCM", CodeMeaning="Brightfield illumination"
    )
    for step in steps:
        level = np.asarray(Image.fromarray(pixels).reduce(step))
        (height, width), padded = level.shape[:2], np.pad(level, ((0, TILE), (0, TILE), (0, 0)))
        tiles = [
            np.ascontiguousarray(padded[y : y + TILE, x : x + TILE])
            for y in range(0, height, TILE)
            for x in range(0, width, TILE)
        ]
        measures = dataset(PixelSpacing=[step / 2000] * 2, SliceThickness=0.004)
        image = dataset(
            SpecificCharacterSet="ISO_IR 100",
            ImageType=["ORIGINAL", "PRIMARY", "VOLUME", "NONE"]
            if step == 1
            else ["DERIVED", "PRIMARY", "VOLUME", "RESAMPLED"],
            SOPClassUID=VLWholeSlideMicroscopyImageStorage,
            SOPInstanceUID=generate_uid(entropy_srcs=[folder.name, str(step)]),
            StudyInstanceUID=study,
            SeriesInstanceUID=series,
            FrameOfReferenceUID=frame,
            PositionReferenceIndicator="SLIDE_CORNER",
            Modality="SM",
            Manufacturer="Maker",
            DeviceSerialNumber="SN7",
            PatientName=PATIENT,
            PatientID=MARKER,
            AccessionNumber="A19610203",
            StudyDate="20260105",
            StudyTime="101500",
            StudyID="1",
            ContainerIdentifier=f"{MARKER}-A1",
            IssuerOfTheContainerIdentifierSequence=[],
            ContainerTypeCodeSequence=[],
            SpecimenDescriptionSequence=[specimen],
            ImageOrientationSlide=TURNED,
            TotalPixelMatrixOriginSequence=[origin],
            TotalPixelMatrixColumns=width,
            TotalPixelMatrixRows=height,
            TotalPixelMatrixFocalPlanes=1,
            SharedFunctionalGroupsSequence=[dataset(PixelMeasuresSequence=[measures])],
            OpticalPathSequence=[
                dataset(OpticalPathIdentifier="1", IlluminationTypeCodeSequence=[brightfield])
            ],
            NumberOfOpticalPaths=1,
            DimensionOrganizationType="TILED_FULL",
            NumberOfFrames=len(tiles),
            Rows=TILE,
            Columns=TILE,
            SamplesPerPixel=3,
            PhotometricInterpretation="YBR_FULL_422",
            PlanarConfiguration=0,
            BitsAllocated=8,
            BitsStored=8,
            HighBit=7,
            PixelRepresentation=0,
            PixelData=encapsulate([bytes(imagecodecs.jpeg8_encode(tile, 90)) for tile in tiles]),
        )
        for keyword, value in changes.items():
            image.pop(keyword) if value is None else setattr(image, keyword, value)
        image.file_meta = pydicom.dataset.FileMetaDataset()
        image.file_meta.TransferSyntaxUID = JPEGBaseline8Bit
        image.save_as(folder / f"{step}.dcm", enforce_file_format=True)
    return [folder / f"{step}.dcm" for step in steps]


def results(out, slide):
    """A slide's result objects, by their files' names."""
    paths = sorted((out / "dicom" / slide / "results").iterdir())
    return {path.stem: pydicom.dcmread(path) for path in paths}


def planes(image):
    """(maps, rows, columns, ...) from the tiles of an image that has them all."""
    rows = image.TotalPixelMatrixRows
    columns = image.TotalPixelMatrixColumns
    down = -(-rows // image.Rows)
    across = -(-columns // image.Columns)
    colours = (3,) * (image.SamplesPerPixel == 3)
    tiles = image.pixel_array.reshape(-1, down, across, image.Rows, image.Columns, *colours)
    joined = tiles.swapaxes(2, 3).reshape(-1, down * image.Rows, across * image.Columns, *colours)
    return joined[:, :rows, :columns]


def _placing(image):
    """The first pixel's centre in millimetres, and the steps to the next column and row."""
    origin = image.TotalPixelMatrixOriginSequence[0]
    down, across = image.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing
    steps = np.reshape(image.ImageOrientationSlide, (2, 3))[:, :2] * [[across], [down]]
    return np.array(
        [origin.XOffsetInSlideCoordinateSystem, origin.YOffsetInSlideCoordinateSystem]
    ), steps


def to_pixels(points_mm, image):
    start, steps = _placing(image)
    return (points_mm - start) @ np.linalg.inv(steps)


def lying_on(mask, of_map, image):
    """The image's (x, y) under each of a map's masked pixels, by way of the glass."""
    start, steps = _placing(of_map)
    return to_pixels(start + np.argwhere(mask)[:, ::-1] @ steps, image)


def outlines(group):
    """An annotation group's polygons, in millimetres."""
    values = np.frombuffer(group.DoublePointCoordinatesData)
    starts = np.frombuffer(group.LongPrimitivePointIndexList, np.uint32) - 1
    return [ring.reshape(-1, 2) for ring in np.split(values, starts[1:])]


def said(item):
    """Each text and number in a report, with its concept's name."""
    name = item.ConceptNameCodeSequence[0].CodeMeaning
    if item.ValueType == "TEXT":
        yield name, item.TextValue
    if item.ValueType == "NUM":
        yield name, float(item.MeasuredValueSequence[0].NumericValue)
    for child in item.get("ContentSequence", ()):
        yield from said(child)


def verified(path):
    """The kind of object that dciodvfy takes a file for, and the errors that it finds."""
    require(shutil.which("dciodvfy"), "dicom3tools is not installed")
    run = subprocess.run(["dciodvfy", path], capture_output=True, text=True, errors="replace")
    lines = run.stderr.splitlines()
    kinds = [line for line in lines if re.fullmatch(r"\w+", line)]
    return "".join(kinds), [line for line in lines if "Error" in line]
