"""`check`."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from patchlight.errors import InputError
from patchlight.pipeline.cohort.discovery import (
    name_clashes,
    named_slides,
)
from patchlight.pipeline.cohort.labels import LabelRow, Labels, read_labels
from patchlight.pipeline.commands.arguments import AnyPath, as_path, settings_for
from patchlight.pipeline.extraction.batch import SlideBatch
from patchlight.pipeline.extraction.outcomes import Outcome
from patchlight.pipeline.extraction.slide_notes import (
    mixed_profiles_note,
)
from patchlight.pipeline.folder import OutputFolder
from patchlight.pipeline.progress import Progress, silent
from patchlight.pipeline.settings import RunSettings, Settings
from patchlight.pipeline.text import listing
from patchlight.pipeline.training.cohort import build_cohort
from patchlight.pipeline.training.splits import make_splits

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
    labels: AnyPath | None = None,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Any,
) -> CheckReport:
    """Find every problem with slides and their table at once, from headers alone."""
    resolved = settings_for(RunSettings, settings, config)
    return check_inputs(as_path(slides), as_path(labels) if labels else None, resolved, progress)


def check_inputs(
    source: Path,
    labels: Path | None,
    settings: Settings,
    progress: Progress,
    need_labels: bool = True,
) -> CheckReport:
    named = named_slides(source)
    report = CheckReport(len(named), refusals=name_clashes(named))
    table = _read_table(report, labels, dict(named), settings, need_labels) if labels else None
    with tempfile.TemporaryDirectory() as scratch:
        batch = SlideBatch(OutputFolder(Path(scratch)), dict(named), table, settings, progress)
        outcomes = _attempt(report, batch.read_headers) or {}
    report.failed.update({s: one.reason for s, one in outcomes.items() if one.status == "failed"})
    passed = {slide: one for slide, one in outcomes.items() if one.status == "pending"}
    _note_slides(report, passed, table.rows if table else {})
    if table and table.target and outcomes:
        _attempt(report, lambda: _check_cohort(report, table, passed, settings))
    return report


def _attempt(report: CheckReport, step: Callable[[], Value]) -> Value | None:
    try:
        return step()
    except InputError as error:
        report.refusals.extend(str(error).splitlines())
        return None


def _read_table(
    report: CheckReport,
    path: Path,
    slides: Mapping[str, Path],
    settings: Settings,
    need_labels: bool,
) -> Labels | None:
    """A table with no labels still gives scales and exclusions, so the slides are checked by it."""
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
        report.notes.extend([f"{name}: {header.reason}"] if header.reason else [])
    for names in (names for names in copies.values() if len(names) > 1):
        fact = f"The slides {listing(names)} are copies of one file"
        if len({rows[name].patient for name in names if name in rows and rows[name].label}) > 1:
            report.refusals.append(f"{fact} under different patients. Exclude all but one.")
        else:
            report.notes.append(f"{fact}.")
    if note := mixed_profiles_note(headers.values()):
        report.notes.append(note)
    if headers:
        scales = sorted({float(f"{header.mpp:.3g}") for header in headers.values()})
        report.notes.append(f"Scales in µm per pixel: {listing(scales, 12)}.")


def _check_cohort(
    report: CheckReport, table: Labels, headers: Mapping[str, Outcome], settings: Settings
) -> None:
    cohort = build_cohort(table, headers, settings.positive, settings.background)
    report.notes.extend([cohort.describe(), cohort.describe_background()])
    make_splits(cohort, settings)
