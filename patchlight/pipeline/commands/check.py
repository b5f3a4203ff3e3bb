"""`check`."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from patchlight.concurrency import FILE_THREADS, threaded_map
from patchlight.errors import InputError, PatchlightError, SlideError
from patchlight.pipeline.cohort.discovery import (
    find_annotations,
    fingerprint,
    name_clashes,
    named_slides,
)
from patchlight.pipeline.cohort.labels import LabelRow, Labels, read_labels
from patchlight.pipeline.commands.arguments import AnyPath, as_path, settings_for
from patchlight.pipeline.extraction.slide_notes import (
    enlargement_note,
    missing_roi,
    mixed_profiles_note,
)
from patchlight.pipeline.progress import Progress, silent
from patchlight.pipeline.settings import RunSettings, Settings
from patchlight.pipeline.text import listing
from patchlight.pipeline.training.cohort import build_cohort
from patchlight.pipeline.training.splits import make_splits
from patchlight.tiling.annotations import read_annotations
from patchlight.tiling.formats import check_whole
from patchlight.tiling.slide import Slide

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


@dataclass(frozen=True)
class _Header:
    fingerprint: str
    mpp: float
    has_icc_profile: bool
    note: str | None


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
    rows = table.rows if table else {}
    wanted = {name: path for name, path in named if not (name in rows and rows[name].exclude)}
    regions = _attempt(report, lambda: find_annotations(settings.roi) if settings.roi else None)
    headers = {}
    results = threaded_map(
        lambda name: _read_header(wanted[name], name, rows.get(name), regions, settings),
        wanted, FILE_THREADS, ahead=FILE_THREADS,
    )  # fmt: skip
    for name, result in zip(wanted, results, strict=True):
        if isinstance(result, str):
            report.failed[name] = result
        else:
            headers[name] = result
        progress("Reading headers", len(headers) + len(report.failed), len(wanted))
    _note_slides(report, headers, rows)
    if table and table.target:
        _attempt(report, lambda: _check_cohort(report, table, headers, settings))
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


def _read_header(
    path: Path, name: str, row: LabelRow | None, regions: dict[str, Path] | None, settings: Settings
) -> _Header | str:
    try:
        with Slide(path, mpp=row.mpp if row else None, fallback_mpp=settings.slide_mpp) as slide:
            check_whole(path)
            note = enlargement_note(slide.mpp, settings.mpp)
            if regions is not None:
                if name not in regions:
                    raise SlideError(missing_roi(name))
                read_annotations(regions[name], slide.bounds)
            return _Header(fingerprint(path), slide.mpp, slide.has_icc_profile, note)
    except (PatchlightError, OSError) as error:
        return str(error)


def _note_slides(
    report: CheckReport, headers: Mapping[str, _Header], rows: Mapping[str, LabelRow]
) -> None:
    copies = defaultdict(list)
    for name, header in headers.items():
        copies[header.fingerprint].append(name)
        report.notes.extend([f"{name}: {header.note}"] if header.note else [])
    for names in (names for names in copies.values() if len(names) > 1):
        fact = f"The slides {listing(names)} are copies of one file"
        if len({rows[name].patient for name in names if name in rows and rows[name].label}) > 1:
            report.refusals.append(f"{fact} under different patients. Exclude all but one.")
        else:
            report.notes.append(f"{fact}.")
    if note := mixed_profiles_note([header.has_icc_profile for header in headers.values()]):
        report.notes.append(note)
    if headers:
        scales = sorted({float(f"{header.mpp:.3g}") for header in headers.values()})
        report.notes.append(f"Scales in µm per pixel: {listing(scales, 12)}.")


def _check_cohort(
    report: CheckReport, table: Labels, headers: Mapping[str, _Header], settings: Settings
) -> None:
    cohort = build_cohort(table, headers, settings.positive)
    report.notes.append(cohort.describe())
    make_splits(cohort, settings)
