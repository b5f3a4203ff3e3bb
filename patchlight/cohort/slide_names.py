"""The other names by which a table may know a slide: its barcode, and its DICOM header's ids."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path

from patchlight.cohort.patients import barcode_patient, patient_in_name
from patchlight.cohort.slide_files import slide_named, slides_by_name
from patchlight.cohort.vocabulary import is_no_column
from patchlight.concurrency import map_files
from patchlight.settings import Settings
from patchlight.store.outcomes import Outcome
from patchlight.text import same_id
from patchlight.tiling.dicom import Identifiers, read_identifiers

_UUID_AT_END = re.compile(r"[._][0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$")
# A barcode down to the sample, which is followed by the vial, the portion and the slide.
_BARCODE_PARTS = re.compile(r"(tcga-\w\w-\w{4}-\d\d)([a-z])?(-\d\d)?(-[a-z0-9]+)?")


class SlideNames:
    """Finds the slide that a table's cell names, and the patient of a slide.

    Args:
        slides: The slides' names. If they map to paths or outcomes, DICOM headers are read too.
        settings: The options that find patients, and --slide-folder.
    """

    def __init__(self, slides: Collection[str], settings: Settings) -> None:
        self.slides = slides
        self._settings = settings

    def find(self, cell: str) -> str:
        """The one slide that a cell names or, if there is none, the cell as a slide's name."""
        matches = self.matches(cell)
        return matches[0] if len(matches) == 1 else slide_named(cell, self.slides)

    def matches(self, cell: str) -> list[str]:
        """The slide that has the cell as its name, or else all that have it as another name."""
        name = slide_named(cell, self.slides)
        if name in self.slides:
            return [name]
        for other_name in (cell.casefold(), name.casefold()):
            if other_name in self._by_other_name:
                return self._by_other_name[other_name]
        # A table may have the UUID that a file has lost. A file with another UUID is another scan.
        without_uuid = self._by_other_name.get(_UUID_AT_END.sub("", name.casefold()), [])
        return [slide for slide in without_uuid if not _UUID_AT_END.search(slide.casefold())]

    @property
    def has_headers(self) -> bool:
        return bool(self._identifiers)

    def barcode(self, slide: str) -> str:
        """The TCGA barcode in the slide's header if there is one, or else the slide's name."""
        container = self._identifiers.get(slide, Identifiers()).container
        return container if barcode_patient(container) else slide

    def patient(self, slide: str) -> str | None:
        """The patient of a slide for which the table names none."""
        if self._settings.patient_pattern or is_no_column(self._settings.patient_column):
            return patient_in_name(slide, self._settings)
        return barcode_patient(self.barcode(slide)) or self._first_slide_of_patient.get(slide)

    @cached_property
    def of_patient(self) -> dict[str, list[str]]:
        """The slides of each patient that a name or header gives, by the patient's `same_id`."""
        slides_of = defaultdict(list)
        for slide in self.slides:
            ids = (
                patient_in_name(slide, self._settings),
                barcode_patient(self.barcode(slide)),
                self._identifiers.get(slide, Identifiers()).patient,
            )
            for patient in {same_id(patient) for patient in ids if patient}:
                slides_of[patient].append(slide)
        return dict(slides_of)

    @cached_property
    def _first_slide_of_patient(self) -> dict[str, str]:
        """If the headers group the slides, each slide's group, called after its first slide.

        The header's own id may be a hospital's record number, which must reach no output.
        """
        groups = defaultdict(list)
        for slide, identifiers in self._identifiers.items():
            groups[identifiers.patient or slide].append(slide)
        # One id for all slides is what an anonymiser leaves.
        if not 1 < len(groups) < len(self._identifiers):
            return {}
        return {slide: min(group) for group in groups.values() for slide in group}

    @cached_property
    def _by_other_name(self) -> dict[str, list[str]]:
        slides_of = defaultdict(list)
        for slide in self.slides:
            identifiers = self._identifiers.get(slide, Identifiers())
            names = {name.casefold() for name in (slide, identifiers.container, identifiers.series)}
            names.add(_UUID_AT_END.sub("", slide.casefold()))
            barcode = _BARCODE_PARTS.match(self.barcode(slide).casefold())
            if barcode:
                names.update(barcode[0][:end] for _, end in barcode.regs if end > 0)
            for name in names - {""}:
                slides_of[name].append(slide)
        return dict(slides_of)

    @cached_property
    def _identifiers(self) -> dict[str, Identifiers]:
        """The identifiers of those slides that are DICOM series, and whose files are at hand."""
        paths = self._paths()
        read = zip(paths, map_files(read_identifiers, paths.values()), strict=True)
        return {slide: identifiers for slide, identifiers in read if identifiers.series}

    def _paths(self) -> dict[str, Path]:
        paths = {}
        if isinstance(self.slides, Mapping):
            for slide, known in self.slides.items():
                if isinstance(known, Path):
                    paths[slide] = known
                elif isinstance(known, Outcome) and known.path:
                    paths[slide] = Path(known.path)
        if self._settings.slide_folder:
            for slide, files in slides_by_name(self._settings.slide_folder).items():
                if slide in self.slides and len(files) == 1:
                    paths[slide] = files[0]
        return paths
