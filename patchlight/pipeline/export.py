"""`export`: stored predictions and patch scores in other forms, and the core's writers of those.

The forms are listed in `patchlight.export_table`.
"""

import logging
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import tifffile

from patchlight.atomic import atomic
from patchlight.cohort.slide_files import slide_name
from patchlight.concurrency import Progress, available_cpus, silent
from patchlight.errors import InputError, PatchlightError, SlideError, StoppedError
from patchlight.export_table import EXPORTS, Export, ExportForm, Needs
from patchlight.features.slide_files import located_outcomes, opened_slide, why_no_pixels
from patchlight.heatmaps.close_ups import patch_pictures, strongest
from patchlight.heatmaps.exports import write_blended, write_geojson, write_raw
from patchlight.heatmaps.overlay import write_overlay
from patchlight.heatmaps.raster import slide_backdrop
from patchlight.heatmaps.scores import PatchScores
from patchlight.heatmaps.style import OverlayStyle
from patchlight.pipeline.arguments import (
    AnyPath,
    as_path,
    stopping_on_disk_errors,
    writable_folder,
)
from patchlight.pipeline.result import Result, summarise
from patchlight.report.records import (
    SlideRecord,
    lost_predictions,
    require_scores,
    slide_records,
    was_scored,
    write_record,
)
from patchlight.store.folder import DRAWN, EXPORTED, OutputFolder
from patchlight.store.outcomes import Outcome
from patchlight.store.records import write_table
from patchlight.store.result import FinishedResult, open_result
from patchlight.text import listing
from patchlight.tiling.slide import Slide

log = logging.getLogger(__name__)

# The names of the pictures that `write_top_patches` saves.
_PATCH_PICTURES = "*-x*-y*[0-9].png"


@dataclass(frozen=True)
class ExportRequest:
    """What `export` was asked for, if its form is made from the whole result."""

    result: FinishedResult
    slides: Sequence[str]
    slide_folder: Path | None
    out: Path | None
    blind: bool
    with_names: bool
    max_mb: float | None
    dry_run: bool
    progress: Progress


@dataclass(frozen=True)
class ExportOptions:
    """The options of the forms that are written for each slide."""

    mpp: float
    top: int
    style: OverlayStyle


@dataclass(frozen=True)
class SlideExport:
    """What a writer is given for one slide. A writer fails the slide by raising SlideError.

    Attributes:
        has_map: Whether the slide was given patch scores, even if they are now missing.
        records: Every slide's record, if a form needs those.
    """

    folder: OutputFolder
    outcome: Outcome
    model_id: str
    has_map: bool
    records: Mapping[str, SlideRecord]
    options: ExportOptions

    @property
    def record(self) -> SlideRecord:
        return self.records[self.outcome.slide]

    @cached_property
    def scores(self) -> PatchScores:
        require_scores(self.folder, self.outcome.slide, self.model_id)
        return PatchScores.load(self.folder.scores(self.outcome.slide))

    def heatmap_path(self, suffix: str) -> Path:
        """The slide's file in heatmaps/, which is removed with its scores."""
        assert suffix in DRAWN + EXPORTED, f"Give '{suffix}' in its row of export_table.py."
        return self.folder.heatmap(self.scores.slide, suffix)


@stopping_on_disk_errors()
def export(
    folder: AnyPath,
    *,
    to: Sequence[ExportForm] = ("ome-tiff",),
    slides: Sequence[str] = (),
    mpp: float = 2.0,
    top: int = 8,
    size: int = OverlayStyle.size_px,
    opacity: float = OverlayStyle.opacity,
    side_by_side: bool = False,
    slide_folder: AnyPath | None = None,
    out: AnyPath | None = None,
    blind: bool = False,
    with_names: bool = False,
    max_mb: float | None = None,
    dry_run: bool = False,
    progress: Progress = silent,
) -> Result:
    """Write stored results as pictures, tables, records or DICOM, or as a copy to share.

    Nothing is encoded. A slide that has no prediction is counted as pending.

    Args:
        folder: An output folder.
        to: What to write: one or several.
        slides: Only these slides, by name.
        mpp: The OME-TIFF is about this fine, or finer.
        top: How many patches for, and how many against.
        size: The slide's longer side in the PNG, in pixels.
        opacity: The opacity of the colours, from 0 to 1.
        side_by_side: Put the bare slide beside the PNG's heatmap.
        slide_folder: Where the slides are, if they have moved.
        out: The shared copy's folder; or else share/.
        blind: Let the reader decide before the model is shown.
        with_names: Share slide names, patients and labels, not pseudonyms.
        max_mb: The copy's largest size. Findings get full resolution first.
        dry_run: Only say the copy's size.
    """
    result = open_result(OutputFolder(as_path(folder))).finished()
    forms = [to] if isinstance(to, str) else list(to)
    chosen = [slides] if isinstance(slides, str) else slides
    moved = as_path(slide_folder) if slide_folder else None
    exports = [row for row in EXPORTS.values() if row.name in forms]

    of_result = [row for row in exports if row.needs is Needs.RESULT]
    if of_result and len(forms) == 1:
        place = as_path(out) if out else None
        request = ExportRequest(
            result, chosen, moved, place, blind, with_names, max_mb, dry_run, progress
        )
        return _function(of_result[0].writer)(request)
    if of_result or out or blind or with_names or max_mb is not None or dry_run:
        raise InputError(
            "--out, --blind, --with-names, --max-mb and --dry-run need '--to share', and no other "
            "form."
        )

    writable_folder(folder)
    if any(form not in EXPORTS for form in forms):
        raise InputError(f"--to takes {listing(EXPORTS, len(EXPORTS))}.")
    if not 0 < mpp < 1e4 or top <= 0:
        raise InputError("--mpp and --top must be above 0.")
    if "png" not in forms and (side_by_side or size != OverlayStyle.size_px):
        raise InputError("--size and --side-by-side are for the PNG. Add '--to png'.")
    options = ExportOptions(mpp, top, OverlayStyle(size, opacity, side_by_side))
    # A record is written first, so that a slide whose pixels are gone still has one.
    exports.sort(key=lambda row: row.needs is not Needs.RECORD)
    return _export_slides(result, exports, chosen, moved, options, progress)


def chosen_slides(
    folder: OutputFolder, slides: Sequence[str], known: list[str], what: str
) -> list[str]:
    """The slides that --slides names, or else all `known` ones, which have a `what`."""
    names = [name if name in known else slide_name(name) for name in slides]
    unknown = [name for name in names if name not in known]
    if unknown:
        raise InputError(
            f"{folder.root} has no {what} of {listing(unknown)}. It has {listing(known) or 'none'}."
        )
    return names or known


def _function(name: str) -> Callable[..., Any]:
    """Import a function that the export table names."""
    return resolve_name(f"patchlight.{name}")


def _export_slides(
    result: FinishedResult,
    exports: list[Export],
    chosen: Sequence[str],
    slide_folder: Path | None,
    options: ExportOptions,
    progress: Progress,
) -> Result:
    folder = result.folder
    model_id = result.model.model_id
    outcomes = located_outcomes(folder, slide_folder)
    for row in exports:
        if row.prepare:
            _function(row.prepare)(folder)
    needs_records = any(row.needs in (Needs.RECORD, Needs.PREDICTION) for row in exports)
    records = slide_records(folder) if needs_records else {}
    predictions = result.predictions()
    scored = {slide for slide in predictions if was_scored(folder, predictions[slide])}
    lost = lost_predictions(folder, outcomes, predictions)
    slides_of = {row: _slides_with(row.needs, folder, records, scored) for row in exports}
    known = sorted(set(lost).union(*slides_of.values()))
    names = chosen_slides(folder, chosen, known, "scores")

    exported: list[Outcome] = []
    for name in names:
        outcome = outcomes.get(name) or Outcome(slide=name, path="", status="done")
        job = SlideExport(folder, outcome, model_id, name in scored, records, options)
        try:
            for row in exports:
                if name in slides_of[row]:
                    _function(row.writer)(job)
            if name in lost:
                raise SlideError(lost[name])
            exported.append(outcome.with_status("done" if name in predictions else "pending"))
        except PatchlightError as error:
            exported.append(outcome.with_status("failed", str(error)))
        progress("Exporting", len(exported), len(names))
        _require_same_result(folder, model_id)
    return summarise(folder.root, exported)


def _slides_with(
    needs: Needs, folder: OutputFolder, records: Mapping[str, SlideRecord], scored: Collection[str]
) -> set[str]:
    """The slides that have, or should have, what a form is made from."""
    if needs is Needs.RECORD:
        return set(records)
    if needs is Needs.PREDICTION:
        return {slide for slide, record in records.items() if record.status == "done"}
    with_scores = {*scored, *folder.scored_slides()}
    if not with_scores:
        raise InputError(
            f"{folder.root} has no patch scores: its model scores no single patch, or its features "
            "had no geometry. '--to share' and 'view' still show its slides and predictions."
        )
    return with_scores


def _require_same_result(folder: OutputFolder, model_id: str) -> None:
    model = open_result(folder).model
    if model is None or model.model_id != model_id:
        raise StoppedError(
            f"{folder.root} was moved, or its result replaced, during the export. Run the command "
            "again on the folder as it is now."
        )


def write_json(job: SlideExport) -> None:
    write_record(job.folder, job.record)


def write_png(job: SlideExport) -> None:
    style = job.options.style
    with _slide_if_found(job) as slide, atomic(job.heatmap_path(".png")) as private:
        backdrop = slide_backdrop(job.scores.overview, slide, style.size_px)
        write_overlay(job.scores, backdrop, private, style)


def write_ome_tiff(job: SlideExport) -> None:
    path = job.heatmap_path(".ome.tif")
    with _slide_if_found(job) as slide, atomic(path) as private:
        write_blended(job.scores, slide, job.options.mpp, job.options.style.opacity, private)
        if slide is None and _tiff_pixels(path) > _tiff_pixels(private):
            raise SlideError(
                f"{why_no_pixels(job.outcome)} Without it, {path.name} would be replaced by a "
                "coarser picture."
            )


def write_scores_tiff(job: SlideExport) -> None:
    with atomic(job.folder.raw_scores(job.scores.slide)) as private:
        write_raw(job.scores, private)


def write_all_geojson(job: SlideExport) -> None:
    with atomic(job.heatmap_path(".geojson")) as private:
        write_geojson(job.scores, private)


def write_patch_table(job: SlideExport) -> None:
    columns = {name: values.tolist() for name, values in job.scores.table().items()}
    cells_by_patch = zip(*columns.values(), strict=True)
    rows = (dict(zip(columns, cells, strict=True)) for cells in cells_by_patch)
    write_table(job.heatmap_path(".csv"), list(columns), rows)


def write_top_patches(job: SlideExport) -> None:
    scores = job.scores
    home = job.folder.top_patches(scores.slide)
    with opened_slide(job.outcome) as slide, atomic(home) as private:
        if slide is None:
            raise SlideError(why_no_pixels(job.outcome))
        if home.is_dir():  # What people have saved beside the pictures stays.
            shutil.copytree(home, private, ignore=shutil.ignore_patterns(_PATCH_PICTURES))
        private.mkdir(exist_ok=True)
        for side, patches in strongest(scores, scores.drawn_class, job.options.top).items():
            for patch, picture in patch_pictures(scores, slide, patches):
                rank = patches.index(patch) + 1
                x, y = scores.coords[patch]
                picture.save(private / f"{side}-{rank:02d}-x{x}-y{y}.png")


@contextmanager
def _slide_if_found(job: SlideExport) -> Iterator[Slide | None]:
    """Open the slide, or warn that its picture must do without it."""
    with opened_slide(job.outcome, available_cpus()) as slide:
        if slide is None:
            why = why_no_pixels(job.outcome)
            log.warning("%s: %s The picture shows its overview.", job.scores.slide, why)
        yield slide


def _tiff_pixels(path: Path) -> int:
    """The size of a TIFF's finest level, or 0 if the file is missing or damaged."""
    with suppress(OSError, ValueError, IndexError), tifffile.TiffFile(path) as file:
        return file.pages.first.size
    return 0
