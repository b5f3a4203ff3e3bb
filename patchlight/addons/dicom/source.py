"""The DICOM image on which results lie, and the attributes that all result objects share."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import highdicom
import numpy as np
from highdicom.spatial import ImageToReferenceTransformer
from numpy.typing import ArrayLike, NDArray
from pydicom import Dataset, config, dcmread
from pydicom.filereader import read_partial
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.tag import Tag
from pydicom.uid import VLWholeSlideMicroscopyImageStorage
from pydicom.valuerep import format_number_as_ds

from patchlight.addons.dicom.names import UTF_8, made_up_patient, short, uid
from patchlight.errors import SlideError
from patchlight.report.records import SlideRecord
from patchlight.tiling.dicom import is_dicom, series_files

log = logging.getLogger(__name__)

# The issuer of the patient's id for a slide that is no DICOM object.
ISSUER = "patchlight"
# Viewers that turn a slide's label to the right show this orientation as it is stored.
UPRIGHT = [0, 1, 0, 1, 0, 0]
_PER_FRAME = Tag("PerFrameFunctionalGroupsSequence")
_MAY_BE_EMPTY = (
    "PatientID",
    "PatientName",
    "PatientBirthDate",
    "PatientSex",
    "AccessionNumber",
    "StudyID",
    "StudyDate",
    "StudyTime",
)
# highdicom refuses any other form, such as U for an unknown sex, or zeros for an unknown date.
_DATE = r"[12]\d{3}\.?(0[1-9]|1[0-2])\.?(0[1-9]|[12]\d|3[01])"
_FORMS = {
    "PatientSex": "[MFO]",
    "PatientBirthDate": _DATE,
    "StudyDate": _DATE,
    "StudyTime": r"[\d.]+",
}

# Classes are named by users, and no standard has codes for them, or for a false-alarm rate.
SCHEME = "99PATCHLIGHT"
NO_UNITS = Code("1", "UCUM", "no units")
SQUARE_MM = Code("mm2", "UCUM", "square millimeter")
GREEN = highdicom.color.CIELabColor.from_rgb(0, 135, 70)
# Viewers list series by number, and a scanner's own come first.
SERIES_NUMBERS = {"report": 900, "findings": 901, "heatmap": 902}


@dataclass(frozen=True)
class Source:
    """The header of a slide's finest level, whose first pixel is the level-0 `corner_px`."""

    header: Dataset
    corner_px: tuple[int, int] = (0, 0)

    @property
    def size_px(self) -> tuple[int, int]:
        return self.header.TotalPixelMatrixColumns, self.header.TotalPixelMatrixRows

    @property
    def measures(self) -> Dataset:
        return self.header.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]

    def on_glass(self, points_px: ArrayLike) -> NDArray[np.float64]:
        """(N, 2) level-0 points as (N, 3) millimetres in the slide's frame of reference."""
        transform = ImageToReferenceTransformer(
            image_position=_origin(self.header),
            image_orientation=self.header.ImageOrientationSlide,
            pixel_spacing=self.measures.PixelSpacing,
        )
        return transform(np.asarray(points_px, float) - self.corner_px)


def finest_level(path: Path) -> Path:
    """Return the file of the series' finest level, which OpenSlide reads from any of its files."""
    return series_files(path, filter(is_dicom, path.parent.iterdir()))[0]


def read_header(path: Path, slide: str, mpp: float) -> Dataset:
    """A level's header, with all that a derived object needs. The file is not changed."""
    # pydicom's warnings quote the values, which may be the patient's.
    with path.open("rb") as file, config.disable_value_validation():
        # A sparse slide has a nested item for each of its 100,000 tiles.
        header = read_partial(file, stop_when=lambda tag, *_: tag >= _PER_FRAME)
        header.decode()
    for keyword in ("StudyInstanceUID", "SOPInstanceUID"):
        if not header.get(keyword):
            raise SlideError(f"Its DICOM header has no {keyword}, so no result can refer to it.")
    for keyword in _MAY_BE_EMPTY:
        if not re.fullmatch(_FORMS.get(keyword, ".+"), str(header.get(keyword) or "")):
            setattr(header, keyword, None)
    _complete_specimen(header, slide)
    assumed = _complete_geometry(header, mpp)
    if assumed:
        log.warning(
            "%s states no %s, so a viewer may not lay the results over it.",
            slide,
            " or ".join(assumed),
        )
    return header


def named_study(slide: str, identity: str) -> Dataset:
    """The patient and study of a slide that is no DICOM object, and so has only a name."""
    study = Dataset()
    for keyword in _MAY_BE_EMPTY:
        setattr(study, keyword, None)
    study.SpecificCharacterSet = UTF_8
    patient = made_up_patient(slide)
    study.PatientID = short(patient)
    study.IssuerOfPatientID = ISSUER
    # Carets and equals signs separate the parts of a person's name.
    study.PatientName = short(patient.replace("^", "_").replace("=", "_"), 63) + "^"
    study.StudyInstanceUID = uid(identity, "study")
    study.StudyDescription = "Made by patchlight, for research"
    return study


def without_image(slide: str, identity: str) -> Dataset:
    """Return a placeholder header, to give a study to a slide of which only features are known."""
    header = named_study(slide, identity)
    header.SOPClassUID = VLWholeSlideMicroscopyImageStorage
    header.SeriesInstanceUID = header.SOPInstanceUID = uid(identity, "absent")
    return header


def referred_slide(report: Path, slide: str) -> Dataset | None:
    """What a new report needs of a slide's header, taken from an earlier report on that slide.

    None if that report refers to no slide, or has the bare patient id of an earlier release.
    """
    with config.disable_value_validation():
        header = dcmread(report)
        header.decode()
    evidence = header.get("CurrentRequestedProcedureEvidenceSequence")
    is_made_up = header.get("IssuerOfPatientID") == ISSUER
    if not evidence or (is_made_up and header.PatientID != short(made_up_patient(slide))):
        return None
    series = evidence[0].ReferencedSeriesSequence[0]  # A report lists its slide first.
    header.SeriesInstanceUID = series.SeriesInstanceUID
    header.SOPClassUID = series.ReferencedSOPSequence[0].ReferencedSOPClassUID
    header.SOPInstanceUID = series.ReferencedSOPSequence[0].ReferencedSOPInstanceUID
    # The report's own equipment is patchlight, and it lists the scanner as a contributor.
    del header.Manufacturer, header.ManufacturerModelName
    del header.DeviceSerialNumber, header.SoftwareVersions
    for equipment in header.get("ContributingEquipmentSequence", ()):
        purpose = equipment.PurposeOfReferenceCodeSequence[0]
        if purpose.CodeValue == codes.DCM.AcquisitionEquipment.value:
            header.update(equipment)
    # highdicom refers only to an image, which it knows by these. It copies none of them.
    header.Modality = "SM"
    header.Rows = header.Columns = 1
    return header


def _complete_specimen(header: Dataset, slide: str) -> None:
    """Fill in missing specimen attributes, since the result objects copy them."""
    for specimen in header.get("SpecimenDescriptionSequence", ()):
        header.setdefault("ContainerIdentifier", specimen.get("SpecimenIdentifier") or short(slide))
        header.setdefault("IssuerOfTheContainerIdentifierSequence", [])
        header.setdefault("ContainerTypeCodeSequence", [])
        specimen.setdefault("IssuerOfTheSpecimenIdentifierSequence", [])
        specimen.setdefault("SpecimenPreparationSequence", [])


def _complete_geometry(header: Dataset, mpp: float) -> list[str]:
    """Fill in required geometry that converters leave out, and return what was assumed."""
    assumed = []
    if not header.get("FrameOfReferenceUID"):
        header.FrameOfReferenceUID = uid(header.SeriesInstanceUID, "frame of reference")
        assumed.append("frame of reference")
    if not header.get("ImageOrientationSlide"):
        header.ImageOrientationSlide = UPRIGHT
        assumed.append("orientation")
    origin = _first_item(header, "TotalPixelMatrixOriginSequence")
    if origin.get("XOffsetInSlideCoordinateSystem") is None:
        origin.XOffsetInSlideCoordinateSystem = origin.YOffsetInSlideCoordinateSystem = 0
        assumed.append("origin")
    shared = _first_item(header, "SharedFunctionalGroupsSequence")
    measures = _first_item(shared, "PixelMeasuresSequence")
    if not measures.get("PixelSpacing"):
        measures.PixelSpacing = [format_number_as_ds(mpp / 1000)] * 2
        assumed.append("pixel spacing")
    return assumed


def _first_item(parent: Dataset, keyword: str) -> Dataset:
    if not parent.get(keyword):
        setattr(parent, keyword, [Dataset()])
    return parent[keyword][0]


def _origin(header: Dataset) -> list[float]:
    """The first pixel's centre in millimetres. The header gives its depth in microns."""
    origin = header.TotalPixelMatrixOriginSequence[0]
    x, y, z = (float(origin.get(f"{axis}OffsetInSlideCoordinateSystem") or 0) for axis in "XYZ")
    return [x, y, z / 1000]


def own_code(meaning: str) -> Code:
    return Code(short(meaning, 16), SCHEME, short(meaning))


@dataclass(frozen=True)
class Series:
    """One object of a slide's result, in a series of its own. Its UIDs follow from `identity`."""

    record: SlideRecord
    kind: str
    identity: str
    index: int = 0

    def uid(self, *role: object) -> str:
        return uid(self.identity, self.kind, self.index, *role)

    @property
    def model(self) -> str:
        return f"patchlight model {self.record.model_id}"

    @property
    def algorithm(self) -> highdicom.AlgorithmIdentificationSequence:
        family = codes.cid7162.ArtificialIntelligence
        version = self.record.patchlight_version
        return highdicom.AlgorithmIdentificationSequence(self.model, family, version)

    def keywords(self) -> dict[str, Any]:
        """Return the arguments that the constructor of every highdicom object takes."""
        scheme = highdicom.coding_schemes.CodingSchemeIdentificationItem(
            SCHEME, name="patchlight's own concepts, and the classes of its model"
        )
        return {
            "series_instance_uid": self.uid("series"),
            "series_number": SERIES_NUMBERS[self.kind] + self.index,
            "series_description": f"Research only: {self.kind}, {self.model}",
            "sop_instance_uid": self.uid("instance"),
            "instance_number": 1,
            "manufacturer": "patchlight",
            "manufacturer_model_name": self.model,
            "software_versions": self.record.patchlight_version,
            "device_serial_number": self.record.model_id,
            "specific_character_set": UTF_8,
            "coding_schemes": [scheme],
        }

    def make_reproducible(self, dataset: Dataset) -> Dataset:
        """Replace highdicom's clock times and random UIDs, and flag the object as research."""
        dataset.ContentQualification = "RESEARCH"
        del dataset.InstanceCreationDate, dataset.InstanceCreationTime
        if moment := self.record.predicted_at:
            dataset.ContentDate = f"{moment:%Y%m%d}"
            dataset.ContentTime = f"{moment:%H%M%S}"
        for keyword in ("DimensionOrganizationSequence", "DimensionIndexSequence"):
            for item in dataset.get(keyword, ()):
                item.DimensionOrganizationUID = self.uid("dimensions")
        for item in dataset.ContributingEquipmentSequence:
            item.pop("ContributionDateTime", None)
        return dataset
