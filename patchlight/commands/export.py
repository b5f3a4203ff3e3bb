"""`export`: stored predictions and patch scores in other forms."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from patchlight.atomic import atomic
from patchlight.cohort.discovery import slide_name
from patchlight.commands.arguments import as_path, stopping_on_disk_errors, writable_folder
from patchlight.commands.keywords import AnyPath, ExportForm
from patchlight.commands.result import Result, summarise
from patchlight.concurrency import available_cpus
from patchlight.dicom.export import DicomExport, require_libraries
from patchlight.errors import InputError, PatchlightError, SlideError
from patchlight.heatmaps.backdrop import whole_slide
from patchlight.heatmaps.geojson import write_geojson
from patchlight.heatmaps.ome_tiff import write_blended, write_raw
from patchlight.heatmaps.overlay import OverlayStyle, write_overlay
from patchlight.heatmaps.scores import PatchScores
from patchlight.heatmaps.top_patches import patch_pictures, strongest
from patchlight.pipeline.prediction.records import slide_records, write_record
from patchlight.pipeline.prediction.slide_files import located_outcomes, opened_slide, why_no_pixels
from patchlight.progress import Progress, silent
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome
from patchlight.store.result import require_result
from patchlight.store.slide_record import SlideRecord
from patchlight.store.tables import write_table
from patchlight.text import count, listing
from patchlight.tiling.slide import Slide
from patchlight.viewer.result import ShownResult
from patchlight.viewer.shared_copy import SharedCopy

log = logging.getLogger(__name__)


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
    max_mb: float | None = None,
    dry_run: bool = False,
    progress: Progress = silent,
) -> Result:
    """Write stored results in other forms, for all slides or those named. Encodes nothing.

    "share" writes a copy for a reader to `out`, or to share/ in the folder.
    """
    require_result(as_path(folder))
    formats = [to] if isinstance(to, str) else list(to)
    chosen = [slides] if isinstance(slides, str) else slides
    moved = as_path(slide_folder) if slide_folder else None
    if formats == ["share"]:
        output = writable_folder(folder) if blind else OutputFolder(as_path(folder))
        copy = _shared_copy(output, chosen, moved, blind, progress)
        return _share(copy, as_path(out or output.root / "share").absolute(), max_mb, dry_run)
    if "share" in formats or out or blind or max_mb is not None or dry_run:
        raise InputError(
            "--out, --blind, --max-mb and --dry-run need '--to share', and no other form."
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
    records = slide_records(output) if {"json", "dicom"} & set(formats) else {}
    # A record comes first, so that a slide whose pixels are gone still has one.
    able = {form: _able(form, output, records) for form in _WRITERS if form in formats}
    names, results = _named(output, chosen, sorted(set().union(*able.values())), "scores"), []
    if "json" in formats and (
        bare := [s for s in names if s in records and not records[s].prediction]
    ):
        log.warning(
            "There is no prediction for %s (%s); each one's record says why.",
            count(len(bare), "slide"),
            listing(bare),
        )
    for name in names:
        outcome = outcomes.get(name) or Outcome(slide=name, path="", status="done")
        try:
            job = _Export(output, outcome, records, mpp, top, style)
            for form in (form for form in able if name in able[form]):
                _WRITERS[form](job)
            results.append(outcome.with_status("done"))
        except PatchlightError as error:
            results.append(outcome.with_status("failed", str(error)))
        progress("Exporting", len(results), len(names))
    return summarise(output.root, results)


def _shared_copy(
    folder: OutputFolder, slides: Sequence[str], moved: Path | None, blind: bool, progress: Progress
) -> SharedCopy:
    result, outcomes = ShownResult.read(folder), located_outcomes(folder, moved)
    names = _named(folder, slides, list(result.predictions), "prediction")
    if not names:
        raise InputError(
            f"{folder.root} has no prediction for these slides. Run its command again."
        )
    return SharedCopy(result, {name: outcomes[name] for name in names}, blind, progress)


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


def _able(form: str, folder: OutputFolder, records: Mapping[str, SlideRecord]) -> set[str]:
    """The slides that have what a form is made from."""
    if form == "json":
        return set(records)
    if form == "dicom":
        return {slide for slide, record in records.items() if record.status == "done"}
    return set(_scored(folder))


def _scored(folder: OutputFolder) -> list[str]:
    if not (scored := folder.scored_slides()):
        raise InputError(
            f"{folder.root} has no patch scores: its model scores no single patch, or its features "
            "had no geometry. '--to share' and 'view' still show its slides and calls."
        )
    return scored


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
    records: Mapping[str, SlideRecord]
    mpp: float
    top: int
    style: OverlayStyle

    @cached_property
    def scores(self) -> PatchScores:
        return PatchScores.load(self.folder.scores(self.outcome.slide))

    def json(self) -> None:
        write_record(self.folder, self.records[self.outcome.slide])

    def dicom(self) -> None:
        DicomExport(self.folder, self.records[self.outcome.slide], self.outcome).write()

    def png(self) -> None:
        with self._slide() as slide, atomic(self._path(".png")) as private:
            backdrop = whole_slide(self.scores.overview, slide, self.style.size_px)
            write_overlay(self.scores, backdrop, private, self.style)

    def ome_tiff(self) -> None:
        with self._slide() as slide, atomic(self._path(".ome.tif")) as private:
            write_blended(self.scores, slide, self.mpp, self.style.opacity, private)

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
        with (
            opened_slide(self.outcome) as slide,
            atomic(self.folder.top_patches(scores.slide)) as private,
        ):
            if slide is None:
                raise SlideError(why_no_pixels(self.outcome))
            private.mkdir()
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
