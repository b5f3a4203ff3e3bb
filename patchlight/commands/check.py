"""`check`: every problem that `run` would meet, from headers alone."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar, Unpack

from patchlight.cohort.discovery import (
    name_clashes,
    named_slides,
)
from patchlight.cohort.labels import LabelRow, Labels, read_labels
from patchlight.cohort.splits import make_splits
from patchlight.cohort.tables import TableSource
from patchlight.commands.arguments import as_path, as_table, require_table, settings_for
from patchlight.commands.keywords import AnyPath, AnyTable, RunKeywords
from patchlight.errors import InputError
from patchlight.pipeline.evaluation.baselines import site_warnings
from patchlight.pipeline.evaluation.subgroups import subgroups_of
from patchlight.pipeline.extraction.batch import SlideBatch
from patchlight.pipeline.extraction.estimate import estimate_extraction
from patchlight.pipeline.extraction.slide_notes import (
    enlargement_note,
    mixed_profiles_note,
)
from patchlight.pipeline.training.marks import check_marks
from patchlight.progress import Progress, silent
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome
from patchlight.store.quality import quality_notes
from patchlight.store.settings import Settings
from patchlight.tasks.catalog import read_task
from patchlight.text import count, listing

Value = TypeVar("Value")


@dataclass(frozen=True)
class CheckReport:
    """What `run` would meet. Each text has its remedy.

    Attributes:
        slides: How many were found.
        refusals: Problems that would stop `run`.
        failed: For each slide that would fail, the reason.
        notes: What would go through, but should be known.
    """

    slides: int
    refusals: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def check(
    slides: AnyPath,
    *,
    labels: AnyTable | None = None,
    estimate: bool = False,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Unpack[RunKeywords],
) -> CheckReport:
    """Find every problem with slides and their table at once, from headers alone.

    With `estimate`, a few slides are tiled and encoded, and a note gives the hours and the disk.
    """
    require_table(labels, settings)
    resolved = settings_for(RunKeywords, settings, config)
    table = None if labels is None else as_table(labels)
    return check_inputs(as_path(slides), table, resolved, progress, estimate=estimate)


def check_inputs(
    source: Path,
    labels: TableSource | None,
    settings: Settings,
    progress: Progress,
    need_labels: bool = True,
    estimate: bool = False,
) -> CheckReport:
    named, notes = named_slides(source)
    report = CheckReport(len(named), refusals=name_clashes(named), notes=notes)
    table = (
        None if labels is None else _read_table(report, labels, dict(named), settings, need_labels)
    )
    with tempfile.TemporaryDirectory() as scratch:
        batch = SlideBatch(OutputFolder(Path(scratch)), dict(named), table, settings, progress)
        outcomes = _attempt(report, batch.read_headers) or {}
    report.failed.update(
        {s: header.reason for s, header in outcomes.items() if header.status == "failed"}
    )
    passed = {slide: header for slide, header in outcomes.items() if header.status == "pending"}
    _note_slides(report, passed, table.rows if table else {})
    if note := enlargement_note(passed.values(), settings.mpp):
        report.notes.append(note)
    if table and table.target and outcomes:
        _attempt(report, lambda: _check_cohort(report, table, passed, settings))
    if estimate and passed:
        usable = {slide: Path(header.path) for slide, header in passed.items()}
        if note := _attempt(report, lambda: estimate_extraction(usable, table, settings, progress)):
            report.notes.append(note)
    return report


def _attempt(report: CheckReport, step: Callable[[], Value]) -> Value | None:
    try:
        return step()
    except InputError as error:
        report.refusals.extend(str(error).splitlines())
        return None


def _read_table(
    report: CheckReport,
    path: TableSource,
    slides: Mapping[str, Path],
    settings: Settings,
    need_labels: bool,
) -> Labels | None:
    """The label table. If its labels are refused, its scales and exclusions still serve."""
    table = _attempt(report, lambda: read_labels(path, slides, settings, need_labels=need_labels))
    ignored = CheckReport(0)
    table = table or _attempt(
        ignored, lambda: read_labels(path, slides, settings, need_labels=False)
    )
    report.notes.extend(table.notes if table else [])
    return table


def _note_slides(
    report: CheckReport, headers: Mapping[str, Outcome], rows: Mapping[str, LabelRow]
) -> None:
    copies = defaultdict(list)
    for name, header in headers.items():
        copies[header.inputs.fingerprint if header.inputs else name].append(name)
    for names in (names for names in copies.values() if len(names) > 1):
        fact = f"The slides {listing(names)} are copies of one file"
        if len({rows[name].patient for name in names if name in rows and rows[name].label}) > 1:
            report.refusals.append(f"{fact} under different patients. Exclude all but one.")
        else:
            report.notes.append(f"{fact}.")
    report.notes.extend(quality_notes(headers.values()))
    if note := mixed_profiles_note(headers.values()):
        report.notes.append(note)
    if headers:
        scales = sorted({float(f"{header.mpp:.3g}") for header in headers.values()})
        report.notes.append(f"Scales in µm per pixel: {listing(scales, 12)}.")


def _check_cohort(
    report: CheckReport, table: Labels, headers: Mapping[str, Outcome], settings: Settings
) -> None:
    def check(slides: Collection[str]) -> list[str]:
        task = read_task(table, slides, settings)
        cohort = task.cohort(table, slides, settings.folds)
        make_splits(cohort, settings, {})
        marked = check_marks(task, cohort.rows, settings)
        return [
            cohort.describe(),
            *task.describe(),
            *marked,
            *site_warnings(task, cohort, settings),
        ]

    subgroups_of(table)
    try:
        report.notes.extend(check(headers))
    except InputError as error:
        check(table.rows)  # If the table is at fault, whatever became of the slides, it is named.
        consequence = f" {error}" if headers else ""
        raise InputError(
            f"Only {len(headers):,} of {count(report.slides, 'slide')} can be used, which is too "
            f"few to train on. Mend those that failed.{consequence}"
        ) from error
