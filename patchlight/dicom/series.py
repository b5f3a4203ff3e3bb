"""What every result object says of itself: its UIDs, its date, its model and its purpose."""

from dataclasses import dataclass
from typing import Any

import highdicom
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from patchlight.dicom.names import UTF_8, short, uid
from patchlight.store.slide_record import SlideRecord

# Classes are named by users, and no standard has codes for them, or for a false-alarm rate.
SCHEME = "99PATCHLIGHT"
NO_UNITS = Code("1", "UCUM", "no units")
SQUARE_MM = Code("mm2", "UCUM", "square millimeter")
GREEN = highdicom.color.CIELabColor.from_rgb(0, 135, 70)
# Viewers list series by number, and a scanner's own come first.
SERIES_NUMBERS = {"report": 900, "findings": 901, "heatmap": 902}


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
        family, version = codes.cid7162.ArtificialIntelligence, self.record.patchlight_version
        return highdicom.AlgorithmIdentificationSequence(self.model, family, version)

    def keywords(self) -> dict[str, Any]:
        """For the constructor of any of highdicom's objects."""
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

    def settled(self, made: Dataset) -> Dataset:
        """The object without what highdicom takes from the clock or from chance."""
        made.ContentQualification = "RESEARCH"
        del made.InstanceCreationDate, made.InstanceCreationTime
        if moment := self.record.predicted_at:
            made.ContentDate, made.ContentTime = f"{moment:%Y%m%d %H%M%S}".split()
        for keyword in ("DimensionOrganizationSequence", "DimensionIndexSequence"):
            for item in made.get(keyword, ()):
                item.DimensionOrganizationUID = self.uid("dimensions")
        for item in made.ContributingEquipmentSequence:
            item.pop("ContributionDateTime", None)
        return made
