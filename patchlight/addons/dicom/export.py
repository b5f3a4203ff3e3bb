"""A slide's folder in dicom/: its results and, unless it is DICOM already, the slide itself."""

import json
import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from patchlight.addons.dicom.names import made_up_patient
from patchlight.atomic import PARTIAL_SUFFIX, atomic, discard
from patchlight.cohort.slide_files import fingerprint
from patchlight.concurrency import available_cpus
from patchlight.errors import InputError, SlideError
from patchlight.features.slide_files import is_as_scored, why_no_pixels
from patchlight.heatmaps.scores import PatchScores
from patchlight.pipeline.export import SlideExport
from patchlight.report.records import SlideRecord, require_scores
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome, read_manifest
from patchlight.store.records import Record, digest, load_record
from patchlight.tiling.dicom import is_dicom
from patchlight.tiling.slide import Slide

if TYPE_CHECKING:
    from pydicom import Dataset

    from patchlight.addons.dicom.source import Source

log = logging.getLogger(__name__)

# Fields that do not affect a report's UIDs. They describe how a result was made, not what it is.
_NOT_THE_RESULT = {"predicted_at", "patchlight_version", "patient", "scanner"}
_UNFINISHED = ".dicom-unfinished"


class _Part(Record):
    identity: str
    sizes: dict[str, int]


class _Contents(Record):
    """What was written for a slide, by subfolder. It lets a daily export pass over old slides."""

    format_version: int = 1
    parts: dict[str, _Part]


def prepare_folder(folder: OutputFolder) -> None:
    """What `export --to dicom` does once, before the first slide."""
    require_libraries()
    remove_partial_objects(folder)


def write_dicom(job: SlideExport) -> None:
    DicomExport(job.folder, job.record, job.outcome, job.has_map).write()


def require_libraries() -> None:
    if not all(map(find_spec, ("highdicom", "wsidicomizer"))):
        raise InputError(
            "--to dicom needs highdicom and wsidicomizer. Install them with pip install '.[dicom]' "
            "in patchlight's folder."
        )


def remove_partial_objects(folder: OutputFolder) -> None:
    """Delete the unfinished objects that killed exports of earlier releases left in dicom/."""
    for path in list(folder.dicom("*").parent.glob(f"*/.*{PARTIAL_SUFFIX}")):
        if folder.dicom_contents(path.parent.name).exists():
            discard(path)


@dataclass(frozen=True)
class DicomExport:
    """One slide's export. The libraries take seconds to import, so only writing imports them.

    `has_map` says that the slide was given a heatmap, even if its scores are now missing.
    """

    folder: OutputFolder
    record: SlideRecord
    outcome: Outcome
    has_map: bool

    def write(self) -> None:
        report_identity = self._report_identity  # Lost scores fail the slide before any writing.
        if self._has_exported_map and not self.outcome.path:
            raise SlideError(
                "Its heatmap was exported with the slide's file, and a report alone would replace "
                "it. Say where that file is with --slide-folder."
            )
        self._claim()
        discard(self._staging)
        try:
            needs_conversion = self._has_made_up_patient and self._path.is_file()
            if needs_conversion and not self._is_up_to_date("slide", self._slide_identity):
                self._write("slide", self._slide_identity, self._convert)
            if self._is_up_to_date("results", report_identity):
                return
            if self._lacks_pixels:
                self._write_without_pixels()
            else:
                self._write("results", report_identity, self._write_results)
        finally:
            with suppress(OSError):  # They are not there, or another export is using them.
                self._staging.rmdir()
                self._staging.parent.rmdir()

    @property
    def _lacks_pixels(self) -> bool:
        """Whether the slide's file is gone, and there is no converted copy of it."""
        is_gone = bool(self.outcome.path) and not self._path.exists()
        return is_gone and not self._is_up_to_date("slide", self._slide_identity)

    def _write_without_pixels(self) -> None:
        """Write what can be written for a slide that has left the inbox, which is no failure."""
        # Its own identity, so that the complete results replace it once the file is found.
        alone = digest(self._report_identity, "alone")
        if self._is_up_to_date("results", alone):
            return
        if not any(Path(path).exists() for path in read_manifest(self.folder).values()):
            # All slides have moved, or their disk is not mounted.
            raise SlideError(why_no_pixels(self.outcome))
        from patchlight.addons.dicom.source import referred_slide

        header = None
        if self._is_intact("results"):
            header = referred_slide(self._results / "report.dcm", self.record.slide)
        if header is not None:
            self._write("results", self._report_identity, partial(self._write_new_report, header))
        elif self._has_exported_map:  # A report alone would replace it.
            raise SlideError(why_no_pixels(self.outcome))
        else:
            self._write("results", alone, partial(self._write_report_alone, alone))

    @property
    def _results(self) -> Path:
        return self.folder.dicom(self.record.slide) / "results"

    @cached_property
    def _staging(self) -> Path:
        """The folder for unfinished objects. It is outside dicom/, all of which may be sent."""
        objects = self.folder.dicom(self.record.slide).parent.resolve()
        # No file can be renamed onto another disk.
        home = objects if objects.is_mount() else objects.parent
        return home / _UNFINISHED / self.record.slide

    @property
    def _has_exported_map(self) -> bool:
        return any(self._results.glob("heatmap-*.dcm"))

    @cached_property
    def _has_made_up_patient(self) -> bool:
        """Whether the slide is not DICOM. If its file is gone, an earlier export shows that."""
        if self._path.is_file():
            return not is_dicom(self._path)
        return not self.outcome.path or "slide" in self._parts()

    @property
    def _path(self) -> Path:
        return Path(self.outcome.path)

    @cached_property
    def _slide_identity(self) -> str:
        """The seed of the slide's UIDs. It omits the model, so all models share one study."""
        # Existing UIDs were made with False for a file that is not known.
        known: object = False
        if self.record.fingerprint:
            known = self.record.fingerprint
        elif self._path.is_file():
            known = fingerprint(self._path)
        # An archive would keep an earlier object of the same UID, under its earlier patient.
        name = self.record.slide
        named = made_up_patient(name) if self._has_made_up_patient else name
        return digest(named, known, self.outcome.mpp)

    @cached_property
    def _scores_ids(self) -> tuple[str, str] | None:
        """What identifies the stored scores, or None if the model gave the slide no heatmap."""
        if not (self.has_map or self._has_exported_map):
            return None
        return require_scores(self.folder, self.record.slide, self.record.model_id)

    @cached_property
    def _report_identity(self) -> str:
        record_json = self.record.model_dump_json(exclude=_NOT_THE_RESULT)
        # The last digits differ from one machine to the next.
        rounded = json.loads(record_json, parse_float=lambda text: f"{float(text):.3g}")
        return digest(self._slide_identity, self._scores_ids, rounded)

    def _claim(self) -> None:
        """Record the slide's folder as patchlight's, unless it holds someone else's files."""
        home = self.folder.dicom(self.record.slide)
        contents = self._contents_path
        if not contents.exists():
            if any(home.glob("*")):
                raise SlideError(f"{home} holds files that patchlight did not write. Move them.")
            _Contents(parts={}).save(contents)

    @property
    def _contents_path(self) -> Path:
        return self.folder.dicom_contents(self.record.slide)

    def _parts(self) -> dict[str, _Part]:
        contents = load_record(_Contents, self._contents_path)
        return contents.parts if contents else {}

    def _on_disk(self, part: str, identity: str) -> _Part:
        paths = (self.folder.dicom(self.record.slide) / part).glob("*.dcm")
        return _Part(identity=identity, sizes={path.name: path.stat().st_size for path in paths})

    def _is_up_to_date(self, part: str, identity: str) -> bool:
        return self._parts().get(part) == self._on_disk(part, identity)

    def _is_intact(self, part: str) -> bool:
        written = self._parts().get(part)
        return written is not None and self._is_up_to_date(part, written.identity)

    def _write(self, part: str, identity: str, write: Callable[[Path], None]) -> None:
        with atomic(self.folder.dicom(self.record.slide) / part, aside=self._staging) as private:
            private.mkdir()
            try:
                write(private)
            except (AttributeError, TypeError, ValueError) as error:  # highdicom raises these.
                raise SlideError(
                    f"No DICOM object can be made of it ({error}). If the slide is DICOM, have "
                    "its header checked, such as with dciodvfy."
                ) from error
        parts = self._parts() | {part: self._on_disk(part, identity)}
        _Contents(parts=parts).save(self._contents_path)

    def _open(self) -> Slide:
        if not is_as_scored(self.outcome):
            raise SlideError(why_no_pixels(self.outcome))
        return Slide(self._path, mpp=self.outcome.mpp, threads=available_cpus())

    def _convert(self, folder: Path) -> None:
        from patchlight.addons.dicom.conversion import convert

        with self._open() as slide:
            convert(slide, self.record.slide, self._slide_identity, folder)

    def _write_results(self, folder: Path) -> None:
        if not self.outcome.path:
            self._write_report_alone(self._report_identity, folder)
            return
        scores = None
        if self._scores_ids:
            scores = PatchScores.load(self.folder.scores(self.record.slide))
        source = self._source(scores)
        images = [source.header]
        if scores:
            for name, dataset in self._image_objects(scores, source):
                dataset.save_as(folder / f"{name}.dcm", enforce_file_format=True)
                dataset.pop("PixelData", None)  # The report needs only the header.
                images.append(dataset)
        self._save_report(folder, self._report_identity, source.header, images)

    def _write_report_alone(self, identity: str, folder: Path) -> None:
        from patchlight.addons.dicom.source import without_image

        log.warning(
            "%s gets a report alone, in a study of its own, as its slide's file is not found. "
            "For its heatmap, give that file with --slide-folder.",
            self.record.slide,
        )
        self._save_report(folder, identity, without_image(self.record.slide, identity), [])

    def _write_new_report(self, header: "Dataset", folder: Path) -> None:
        """Keep the earlier heatmaps and findings, and write a report in the earlier one's study.

        They still hold, because a slide's DICOM results are removed when its prediction changes.
        """
        from pydicom import dcmread

        images = [header]
        maps = sorted(self._results.glob("heatmap-*.dcm"))
        for path in [*maps, *self._results.glob("findings.dcm")]:
            shutil.copy2(path, folder)
            images.append(dcmread(path, stop_before_pixels=True))
        self._save_report(folder, self._report_identity, header, images)

    def _save_report(
        self, folder: Path, identity: str, study: "Dataset", images: list["Dataset"]
    ) -> None:
        from patchlight.addons.dicom.objects import report
        from patchlight.addons.dicom.source import Series

        dataset = report(Series(self.record, "report", identity), study, images)
        dataset.save_as(folder / "report.dcm", enforce_file_format=True)

    def _source(self, scores: PatchScores | None) -> "Source":
        """Return the converted slide, which works without its original, or the DICOM slide."""
        from patchlight.addons.dicom.source import Source, finest_level, read_header

        name = self.record.slide
        if self._is_up_to_date("slide", self._slide_identity):
            path = self.folder.dicom(name) / "slide" / "level-0.dcm"
            corner = scores.overview.bounds[:2] if scores else (0, 0)
            source = Source(read_header(path, name, self.outcome.mpp or 0), corner)
        else:
            with self._open() as slide:
                source = Source(read_header(finest_level(self._path), name, slide.mpp))
        if scores and scores.overview.is_blank:
            self._check_placed(scores)
        return source

    def _check_placed(self, scores: PatchScores) -> None:
        """Refuse another tool's patches if they may not lie on this slide's pixels."""
        with self._open() as slide:
            if any(slide.bounds[:2]) or (scores.coords >= slide.size_px).any():
                raise SlideError(
                    "Its patches were scored without the slide, and cannot be placed on it. Check "
                    "the file, and predict again with --slide-folder."
                )

    def _image_objects(
        self, scores: PatchScores, source: "Source"
    ) -> Iterator[tuple[str, "Dataset"]]:
        """Yield the heatmaps and the findings, each with its file's stem.

        Their identity omits cautions that are added later, such as drift, so those change only the
        report.
        """
        from patchlight.addons.dicom.objects import annotations, heatmaps
        from patchlight.addons.dicom.source import Series

        identity = digest(
            self._slide_identity, self._scores_ids, self.record.fold, scores.summary.cautions
        )
        maps = heatmaps(scores, source, Series(self.record, "heatmap", identity))
        for number, dataset in enumerate(maps, 1):
            yield f"heatmap-{number}", dataset
        found = scores.findings
        if found and (found.lesions or found.candidates):
            yield "findings", annotations(found, source, Series(self.record, "findings", identity))
