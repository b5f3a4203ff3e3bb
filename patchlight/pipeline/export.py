"""`export`: stored predictions, patch scores, patches and features in other forms.

The forms are listed in `patchlight.export_table`, and the core's writers are in `exporting/`.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property, partial
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from patchlight.cohort.slide_files import files_of, slide_name
from patchlight.concurrency import Progress, silent
from patchlight.errors import InputError, PatchlightError, SlideError, StoppedError
from patchlight.export_table import EXPORTS, FIGURE_DPI, Export, ExportForm, Needs
from patchlight.features.feature_set import reopened_features
from patchlight.features.slide_files import located_outcomes
from patchlight.features.stored import StoredFeatures
from patchlight.file_index import file_index, file_stamp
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
    unwritten_records,
    was_scored,
)
from patchlight.store.folder import DRAWN, EXPORTED, OutputFolder
from patchlight.store.journal import Journal, open_journal
from patchlight.store.outcomes import Outcome
from patchlight.store.result import FinishedResult, StoredResult, open_result
from patchlight.text import listing

if TYPE_CHECKING:
    from patchlight.heatmaps.scores import PatchScores
    from patchlight.pipeline.exporting.figures import Figures

_FIGURES = ("pdf", "svg")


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
    figures: "Figures | None" = None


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
    def scores(self) -> "PatchScores":
        require_scores(self.folder, self.outcome.slide, self.model_id)
        from patchlight.heatmaps.scores import PatchScores  # A refusal should not wait for SciPy.

        return PatchScores.load(self.folder.scores(self.outcome.slide))

    def heatmap_path(self, suffix: str) -> Path:
        """The slide's file in heatmaps/, which is removed with its scores."""
        assert suffix in DRAWN + EXPORTED, f"Give '{suffix}' in its row of export_table.py."
        return self.folder.heatmap(self.scores.slide, suffix)


@dataclass(frozen=True)
class PatchExport:
    """What a writer that needs no model is given for one slide. It may raise SlideError."""

    folder: OutputFolder
    outcome: Outcome
    features: StoredFeatures | None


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
    region: str | None = None,
    cmap: str | None = None,
    dpi: int = FIGURE_DPI,
    annotations: AnyPath | None = None,
    annotation_value: Sequence[str] = (),
    slide_folder: AnyPath | None = None,
    out: AnyPath | None = None,
    blind: bool = False,
    with_names: bool = False,
    max_mb: float | None = None,
    dry_run: bool = False,
    progress: Progress = silent,
) -> Result:
    """Write figures, tables, DICOM, patches, features or a copy to share.

    Nothing is encoded. A slide that has nothing to export yet is counted as pending.

    Args:
        folder: An output folder.
        to: The format to write. Several can be given.
        slides: Export only the slides with these names.
        mpp: The OME-TIFF's approximate resolution, in microns per pixel. It may come out finer.
        top: With '--to patches', how many patches to write for the prediction, and how many
            against it.
        size: The slide's longer side in the PNG, in pixels.
        opacity: The opacity of the colours, from 0 to 1.
        side_by_side: In the PNG, show the slide without colours beside the heatmap.
        region: The part of the slide to show in a PDF or SVG, as X,Y,W,H in level-0 pixels.
        cmap: A matplotlib colour map for a PDF or SVG.
        dpi: The resolution of the tissue in a PDF or SVG.
        annotations: A folder of outlines or masks, named like the slides, to draw in a PDF or SVG.
        annotation_value: The class that a pixel value stands for in the masks, as in 2=cancer.
        slide_folder: Where the slides are, if they have moved.
        out: The folder of the shared copy. By default it is share/ in the output folder.
        blind: Hide the model's result until the reader has given their own.
        with_names: Share slide names, patients and labels, not pseudonyms.
        max_mb: The copy's maximum size in megabytes. Findings are the first to get full resolution.
        dry_run: Print the size that the copy would have, and write nothing.
    """
    stored = open_result(OutputFolder(as_path(folder)))
    forms = [to] if isinstance(to, str) else list(to)
    chosen = [slides] if isinstance(slides, str) else slides
    moved = as_path(slide_folder) if slide_folder else None
    exports = [row for row in EXPORTS.values() if row.name in forms]

    has_figures = any(form in _FIGURES for form in forms)
    if not has_figures and (region or cmap or annotations or annotation_value or dpi != FIGURE_DPI):
        raise InputError(
            "--region, --cmap, --dpi, --annotations and --annotation-value are for figures. Add "
            "'--to pdf' or '--to svg'."
        )

    of_result = [row for row in exports if row.needs is Needs.RESULT]
    if of_result and len(forms) == 1:
        place = as_path(out) if out else None
        request = ExportRequest(
            stored.finished(), chosen, moved, place, blind, with_names, max_mb, dry_run, progress
        )
        return _function(of_result[0].writer)(request)
    if of_result:
        raise InputError("'--to share' takes no other form. Export the others in a second command.")
    if out or blind or with_names or max_mb is not None or dry_run:
        raise InputError("--out, --blind, --with-names, --max-mb and --dry-run need '--to share'.")

    if not forms or any(form not in EXPORTS for form in forms):
        raise InputError(f"--to takes {listing(EXPORTS, len(EXPORTS))}.")
    if not 0 < mpp < 1e4 or top <= 0:
        raise InputError("--mpp and --top must be above 0.")
    if "png" not in forms and (side_by_side or size != OverlayStyle.size_px):
        raise InputError("--size and --side-by-side are for the PNG. Add '--to png'.")
    figures = None
    if has_figures:
        from patchlight.pipeline.exporting.figures import Figures, FigureStyle, TrueOutlines

        style = FigureStyle.of(region, cmap, dpi, opacity)
        outlines = TrueOutlines.find(annotations, annotation_value, stored.folder)
        figures = Figures(style, outlines)
    options = ExportOptions(mpp, top, OverlayStyle(size, opacity, side_by_side), figures)
    with file_index(stored.folder.root):
        return _export_slides(stored, exports, chosen, moved, options, progress)


def chosen_slides(
    folder: OutputFolder, slides: Sequence[str], known: list[str], what: str
) -> list[str]:
    """The slides that --slides names, or else all `known` ones, which have a `what`."""
    present = set(known)
    names = [name if name in present else slide_name(name) for name in slides]
    unknown = [name for name in names if name not in present]
    if unknown:
        raise InputError(
            f"{folder.root} has no {what} of {listing(unknown)}. It has {listing(known) or 'none'}."
        )
    return names or known


def _function(name: str) -> Callable[..., Any]:
    """Import a function that the export table names."""
    return resolve_name(f"patchlight.{name}")


def _export_slides(
    stored: StoredResult,
    exports: list[Export],
    chosen: Sequence[str],
    slide_folder: Path | None,
    options: ExportOptions,
    progress: Progress,
) -> Result:
    """Write the forms that have files for each slide."""
    folder = stored.folder
    of_patches = [row for row in exports if row.needs in (Needs.PATCHES, Needs.FEATURES)]
    of_model = [row for row in exports if row not in of_patches]
    result = stored.finished() if of_model else None
    if not result and not folder.is_ours():
        raise InputError(
            f"{folder.root} is no output folder. Give that of 'patchlight tile', 'extract', 'run', "
            "'train' or 'predict'."
        )
    writable_folder(folder.root)
    outcomes = located_outcomes(folder, slide_folder)

    exported = []
    with open_journal(folder) as journal:
        if result:
            exported += _export_results(
                result, of_model, chosen, outcomes, options, journal, progress
            )
        for row in of_patches:
            exported += _export_patches(folder, row, chosen, outcomes, journal, progress)
    # A slide counts once, and as done only if all of its forms were written.
    exported.sort(key=lambda outcome: (outcome.status != "done", outcome.status == "failed"))
    by_slide = {outcome.slide: outcome for outcome in exported}
    return summarise(folder.root, by_slide.values())


def _export_patches(
    folder: OutputFolder,
    row: Export,
    chosen: Sequence[str],
    outcomes: Mapping[str, Outcome],
    journal: Journal,
    progress: Progress,
) -> list[Outcome]:
    """Write a form that needs no model. A slide with nothing to write keeps its own status."""
    names = chosen_slides(folder, chosen, list(outcomes), "slide by the name")
    encoded = [outcomes[name] for name in names if outcomes[name].status == "done"]
    if row.needs is Needs.FEATURES and all(one.status != "done" for one in outcomes.values()):
        raise InputError(f"{folder.root} holds no features. Run 'patchlight extract' first.")
    files = reopened_features(folder, encoded).files

    exported: list[Outcome] = []
    for name in names:
        job = PatchExport(folder, outcomes[name], files.get(name))
        try:
            exported.append(_export_patches_of_slide(job, row, journal))
        except PatchlightError as error:
            exported.append(job.outcome.with_status("failed", str(error)))
        progress(f"Exporting {row.name}", len(exported), len(names))
    return exported


def _export_patches_of_slide(job: PatchExport, row: Export, journal: Journal) -> Outcome:
    outcome = job.outcome
    paths = row.paths(job.folder.root, outcome.slide)
    if outcome.status in ("excluded", "no_tissue"):
        # Other programs read every file in the folder, so an earlier export's must not stay.
        for path in paths:
            path.unlink(missing_ok=True)
        return outcome
    # A slide's own folder has the settings to tile it again, so its tiles need no features.
    was_tiled_here = outcome.patches and outcome.inputs and not outcome.features_from
    can_be_tiled = was_tiled_here and outcome.status != "failed"
    write = partial(_function(row.writer), job, *paths)
    name = f"{row.name}/{outcome.slide}"
    if job.features:
        pixels = _pixels_of(outcome) if row.needs is Needs.PATCHES else None
        journal.write_unless_current(name, write, pixels, [job.features.path], paths)
        return outcome.with_status("done")
    if row.needs is Needs.PATCHES and can_be_tiled:
        drawings = [Path(path) for path in (outcome.roi_path, outcome.mask_path) if path]
        sources = [job.folder.outcome(outcome.slide), job.folder.config, *drawings]
        journal.write_unless_current(name, write, _pixels_of(outcome), sources, paths)
        return outcome.with_status("done")
    if outcome.status == "done":
        raise SlideError(
            f"Its features in {outcome.features_from or job.folder.features} are missing, damaged "
            "or stale. Put them back, or run the command that made them again."
        )
    return outcome


def _export_results(
    result: FinishedResult,
    exports: list[Export],
    chosen: Sequence[str],
    outcomes: Mapping[str, Outcome],
    options: ExportOptions,
    journal: Journal,
    progress: Progress,
) -> list[Outcome]:
    """Write the forms that are made from a model's predictions and patch scores."""
    folder = result.folder
    model_id = result.model.model_id
    # A record is written first, so that a slide whose pixels are gone still has one.
    exports = sorted(exports, key=lambda row: row.needs is not Needs.RECORD)
    _call_each([row.prepare for row in exports], folder)
    needs_records = any(row.needs in (Needs.RECORD, Needs.PREDICTION) for row in exports)
    records = slide_records(folder) if needs_records else {}
    predictions = result.predictions()
    scored = {slide for slide in predictions if was_scored(folder, predictions[slide])}
    lost = lost_predictions(folder, outcomes, predictions)
    slides_of = {row: _slides_with(row.needs, folder, records, scored) for row in exports}
    known = sorted(set(lost).union(*slides_of.values()))
    names = chosen_slides(folder, chosen, known, "scores")
    if options.figures:
        options.figures.check_region(folder, names)

    unwritten = dict(slides_of)
    for row in exports:
        if row.needs is Needs.RECORD:
            wanted = [records[name] for name in names if name in records]
            unwritten[row] = unwritten_records(folder, wanted)

    exported: list[Outcome] = []
    for name in names:
        rows = [row for row in exports if name in unwritten[row]]
        outcome = outcomes.get(name) or Outcome(slide=name, path="", status="done")
        job = SlideExport(folder, outcome, model_id, name in scored, records, options)
        try:
            for row in rows:
                _write_result(job, row, journal)
            if name in lost:
                raise SlideError(lost[name])
            exported.append(outcome.with_status("done" if name in predictions else "pending"))
        except PatchlightError as error:
            exported.append(outcome.with_status("failed", str(error)))
        progress("Exporting", len(exported), len(names))
        if rows:
            _require_same_result(folder, model_id)
    _require_same_result(folder, model_id)
    _call_each([row.finish for row in exports], folder)
    return exported


def _write_result(job: SlideExport, row: Export, journal: Journal) -> None:
    slide = job.outcome.slide
    options = job.options
    write = partial(_function(row.writer), job)
    # The journal does not know a figure's style and outlines, or the files of the other forms.
    if row.needs is not Needs.SCORES or row.name in _FIGURES:
        write()
        return
    asked = job.model_id, options.mpp, options.top, astuple(options.style), _pixels_of(job.outcome)
    sources = [job.folder.scores(slide)]
    targets = row.paths(job.folder.root, slide)
    journal.write_unless_current(f"{row.name}/{slide}", write, asked, sources, targets)


def _pixels_of(outcome: Outcome) -> object:
    """What decides the pixels that an export takes from a slide's file."""
    stamp = file_stamp(files_of(Path(outcome.path))) if outcome.path else None
    return stamp, outcome.scan_id, outcome.mpp


def _call_each(names: list[str | None], folder: OutputFolder) -> None:
    for name in filter(None, names):
        _function(name)(folder)


def _slides_with(
    needs: Needs, folder: OutputFolder, records: Mapping[str, SlideRecord], scored: Collection[str]
) -> set[str]:
    """The slides that have, or should have, what a form is made from."""
    if needs is Needs.RECORD:
        return set(records)
    if needs is Needs.PREDICTION:
        return {slide for slide, record in records.items() if record.status == "done"}
    with_scores = {*scored, *folder.scored_slides()}
    if not with_scores and not folder.prediction_files() and open_result(folder).kind == "predict":
        raise InputError(f"No slide in {folder.root} has a prediction. {folder.slides} says why.")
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
