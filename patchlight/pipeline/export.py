"""`export`: stored predictions and patch scores in other forms."""

import logging
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import tifffile

from patchlight.addons.dicom.export import DicomExport, remove_partial_objects, require_libraries
from patchlight.addons.review.result import ShownResult
from patchlight.addons.review.shared_copy import SharedCopy
from patchlight.atomic import atomic
from patchlight.cohort.slide_files import slide_name
from patchlight.concurrency import Progress, available_cpus, silent
from patchlight.errors import InputError, PatchlightError, SlideError, StoppedError
from patchlight.features.slide_files import located_outcomes, opened_slide, why_no_pixels
from patchlight.heatmaps.close_ups import patch_pictures, strongest
from patchlight.heatmaps.exports import write_blended, write_geojson, write_raw
from patchlight.heatmaps.overlay import OverlayStyle, write_overlay
from patchlight.heatmaps.paint import slide_backdrop
from patchlight.heatmaps.scores import PatchScores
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
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome
from patchlight.store.records import write_table
from patchlight.store.result import read_result, require_result, stored_predictions
from patchlight.text import listing
from patchlight.tiling.slide import Slide

log = logging.getLogger(__name__)

ExportForm = Literal[
    "png", "ome-tiff", "scores-tiff", "geojson", "table", "patches", "json", "dicom", "share"
]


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
    model_id = require_result(as_path(folder))[1].model_id
    formats = [to] if isinstance(to, str) else list(to)
    chosen = [slides] if isinstance(slides, str) else slides
    moved = as_path(slide_folder) if slide_folder else None
    if formats == ["share"]:
        copy = _shared_copy(as_path(folder), chosen, moved, blind, with_names, progress)
        place = as_path(out or as_path(folder) / "share").absolute()
        return _share(copy, place, max_mb, dry_run)
    if "share" in formats or out or blind or with_names or max_mb is not None or dry_run:
        raise InputError(
            "--out, --blind, --with-names, --max-mb and --dry-run need '--to share', and no other "
            "form."
        )
    output = writable_folder(folder)
    if not set(formats) <= set(_WRITERS) or not (0 < mpp < 1e4 and top > 0):
        raise InputError(
            f"--to takes {listing(_WRITERS)} or share, and --mpp and --top must be above 0."
        )
    if "png" not in formats and (side_by_side or size != OverlayStyle.size_px):
        raise InputError("--size and --side-by-side are for the PNG. Add '--to png'.")
    style = OverlayStyle(size, opacity, side_by_side)
    outcomes = located_outcomes(output, moved)
    if "dicom" in formats:
        require_libraries()
        remove_partial_objects(output)
    records = slide_records(output) if {"json", "dicom"} & set(formats) else {}
    predictions = stored_predictions(output)
    scored = {slide for slide in predictions if was_scored(output, predictions[slide])}
    lost = lost_predictions(output, outcomes, predictions)
    # A record comes first, so that a slide whose pixels are gone still has one.
    able = {form: _able(form, output, records, scored) for form in _WRITERS if form in formats}
    known = sorted(set(lost).union(*able.values()))
    names = _named(output, chosen, known, "scores")
    results: list[Outcome] = []
    for name in names:
        outcome = outcomes.get(name) or Outcome(slide=name, path="", status="done")
        job = _Export(output, outcome, model_id, name in scored, records, mpp, top, style)
        try:
            for form in (form for form in able if name in able[form]):
                _WRITERS[form](job)
            if name in lost:
                raise SlideError(lost[name])
            results.append(outcome.with_status("done" if name in predictions else "pending"))
        except PatchlightError as error:
            results.append(outcome.with_status("failed", str(error)))
        progress("Exporting", len(results), len(names))
        _require_same_result(output, model_id)
    return summarise(output.root, results)


def _require_same_result(folder: OutputFolder, model_id: str) -> None:
    record = read_result(folder)
    if record is None or record.model is None or record.model.model_id != model_id:
        raise StoppedError(
            f"{folder.root} was moved, or its result replaced, during the export. Run the command "
            "again on the folder as it is now."
        )


def _shared_copy(
    root: Path,
    slides: Sequence[str],
    moved: Path | None,
    blind: bool,
    with_names: bool,
    progress: Progress,
) -> SharedCopy:
    if blind and with_names:
        raise InputError(
            "--with-names shows the labels, which a --blind reader must not see. Give only one."
        )
    folder = OutputFolder(root)
    result = ShownResult.read(folder)
    outcomes = located_outcomes(folder, moved)
    lost = lost_predictions(folder, outcomes, result.predictions)
    names = _named(folder, slides, [*result.predictions, *lost], "prediction")
    if not names:
        raise InputError(
            f"{folder.root} has no prediction for these slides. Run its command again."
        )
    failed = {name: lost[name] for name in names if name in lost}
    chosen = {name: outcomes[name] for name in names}
    return SharedCopy(result, chosen, blind, with_names, progress, failed)


def _share(copy: SharedCopy, out: Path, max_mb: float | None, dry_run: bool) -> Result:
    if max_mb is not None and not max_mb > 0:
        raise InputError(f"--max-mb is {max_mb:g}. Give the copy's largest size in megabytes.")
    allowed = copy.plan(out, max_mb and max_mb * 1e6)
    if not dry_run:
        copy.write(out, allowed)
    outcomes = (
        outcome.with_status("failed", copy.failed[name])
        if name in copy.failed
        else outcome.with_status("pending" if dry_run else "done")
        for name, outcome in copy.outcomes.items()
    )
    return summarise(out, outcomes)


def _able(
    form: str, folder: OutputFolder, records: Mapping[str, SlideRecord], scored: Collection[str]
) -> set[str]:
    """The slides that have, or should have, what a form is made from."""
    if form == "json":
        return set(records)
    if form == "dicom":
        return {slide for slide, record in records.items() if record.status == "done"}
    with_scores = {*scored, *folder.scored_slides()}
    if not with_scores:
        raise InputError(
            f"{folder.root} has no patch scores: its model scores no single patch, or its features "
            "had no geometry. '--to share' and 'view' still show its slides and predictions."
        )
    return with_scores


def _named(folder: OutputFolder, slides: Sequence[str], known: list[str], what: str) -> list[str]:
    names = [name if name in known else slide_name(name) for name in slides]
    if unknown := [name for name in names if name not in known]:
        raise InputError(
            f"{folder.root} has no {what} of {listing(unknown)}. It has {listing(known) or 'none'}."
        )
    return names or known


@dataclass(frozen=True)
class _Export:
    folder: OutputFolder
    outcome: Outcome
    model_id: str
    has_map: bool
    records: Mapping[str, SlideRecord]
    mpp: float
    top: int
    style: OverlayStyle

    @cached_property
    def scores(self) -> PatchScores:
        require_scores(self.folder, self.outcome.slide, self.model_id)
        return PatchScores.load(self.folder.scores(self.outcome.slide))

    def json(self) -> None:
        write_record(self.folder, self.records[self.outcome.slide])

    def dicom(self) -> None:
        record = self.records[self.outcome.slide]
        DicomExport(self.folder, record, self.outcome, self.has_map).write()

    def png(self) -> None:
        with self._slide() as slide, atomic(self._path(".png")) as private:
            backdrop = slide_backdrop(self.scores.overview, slide, self.style.size_px)
            write_overlay(self.scores, backdrop, private, self.style)

    def ome_tiff(self) -> None:
        path = self._path(".ome.tif")
        with self._slide() as slide, atomic(path) as private:
            write_blended(self.scores, slide, self.mpp, self.style.opacity, private)
            if slide is None and _tiff_pixels(path) > _tiff_pixels(private):
                raise SlideError(
                    f"{why_no_pixels(self.outcome)} Without it, {path.name} would be replaced by a "
                    "coarser picture."
                )

    def scores_tiff(self) -> None:
        with atomic(self.folder.raw_scores(self.scores.slide)) as private:
            write_raw(self.scores, private)

    def geojson(self) -> None:
        with atomic(self._path(".geojson")) as private:
            write_geojson(self.scores, private)

    def table(self) -> None:
        columns = self.scores.table()
        rows = zip(*(values.tolist() for values in columns.values()), strict=True)
        write_table(
            self._path(".csv"), list(columns), (dict(zip(columns, r, strict=True)) for r in rows)
        )

    def patches(self) -> None:
        scores = self.scores
        home = self.folder.top_patches(scores.slide)
        with opened_slide(self.outcome) as slide, atomic(home) as private:
            if slide is None:
                raise SlideError(why_no_pixels(self.outcome))
            if home.is_dir():  # What people have saved beside the pictures stays.
                shutil.copytree(home, private, ignore=shutil.ignore_patterns("*-x*-y*[0-9].png"))
            private.mkdir(exist_ok=True)
            for side, patches in strongest(scores, scores.drawn_class, self.top).items():
                for patch, picture in patch_pictures(scores, slide, patches):
                    x, y = scores.coords[patch]
                    picture.save(private / f"{side}-{patches.index(patch) + 1:02d}-x{x}-y{y}.png")

    @contextmanager
    def _slide(self) -> Iterator[Slide | None]:
        with opened_slide(self.outcome, available_cpus()) as slide:
            if slide is None:
                log.warning(
                    "%s: %s The picture shows its overview.",
                    self.scores.slide,
                    why_no_pixels(self.outcome),
                )
            yield slide

    def _path(self, suffix: str) -> Path:
        return self.folder.heatmap(self.scores.slide, suffix)


def _tiff_pixels(path: Path) -> int:
    """The size of a TIFF's finest level, or 0 if the file is missing or damaged."""
    with suppress(OSError, ValueError, IndexError), tifffile.TiffFile(path) as file:
        return file.pages.first.size
    return 0


_WRITERS: dict[str, Callable[[_Export], None]] = {
    "json": _Export.json,
    "png": _Export.png,
    "ome-tiff": _Export.ome_tiff,
    "scores-tiff": _Export.scores_tiff,
    "geojson": _Export.geojson,
    "table": _Export.table,
    "patches": _Export.patches,
    "dicom": _Export.dicom,
}
