"""`check`: every problem that `run` would meet, from headers alone."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from patchlight.cohort.columns import LabelRow
from patchlight.cohort.labels import Labels, read_labels
from patchlight.cohort.slide_files import (
    name_clashes,
    named_slides,
)
from patchlight.cohort.tables import TableSource
from patchlight.concurrency import Progress, silent
from patchlight.errors import InputError
from patchlight.pipeline.arguments import (
    AnyPath,
    AnyTable,
    as_path,
    as_table,
    encoders_for,
    passed_over_slides,
    require_table,
    settings_for,
    takes_settings,
)
from patchlight.pipeline.evaluation.confounders import site_cautions
from patchlight.pipeline.extraction.batch import SlideBatch
from patchlight.pipeline.extraction.estimate import estimate_extraction
from patchlight.pipeline.extraction.plan import check_annotation_options
from patchlight.pipeline.extraction.supervisor import Setup
from patchlight.pipeline.training.annotations import check_annotations
from patchlight.pipeline.training.request import Request, check_model, describe_model
from patchlight.settings import Settings
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome, file_notes, quality_cautions
from patchlight.text import count, listing

Value = TypeVar("Value")

# With their defaults, these settings work anywhere, and trying them would only cost a download.
_ENCODER_SETTINGS = {"encoder", "slide_encoder", "precision", "device", "engine"}


@dataclass(frozen=True)
class CheckReport:
    """What `check` found out about a run before it starts. Each message includes its remedy.

    Attributes:
        slides: How many slides were found.
        refusals: Problems that would stop `run`.
        failed: For each slide that would fail, the reason.
        notes: What would not stop `run`, but is worth knowing.
        passed: The slides whose headers were read, and can be used.
        excluded: The slides that the table or its options leave out, which were not read.
    """

    slides: int
    refusals: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    passed: list[str] = field(default_factory=list)
    excluded: list[str] = field(default_factory=list)


@takes_settings
def check(
    slides: AnyPath,
    *,
    labels: AnyTable | None = None,
    estimate: bool = False,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Any,
) -> CheckReport:
    """Check the slides' headers and the label table before a long run.

    If you name an encoder, a precision or a device, that is tested too.

    Args:
        slides: A slide, a folder of slides, or a table of their paths.
        labels: A table with the column slide, and any of patient, label, mpp and exclude.
        estimate: Also time a few slides, to estimate the hours and the disk space of the whole run.
        config: A YAML file of settings. A setting that is given directly overrides the file.
    """
    require_table(labels, settings)
    resolved = settings_for("check", settings, config)
    table = None if labels is None else as_table(labels)
    report = check_inputs(as_path(slides), table, resolved, progress, estimate=estimate)
    if resolved.model_dump(include=_ENCODER_SETTINGS, exclude_defaults=True):
        _attempt(report, lambda: _try_encoder(resolved))
    return report


def _try_encoder(settings: Settings) -> None:
    """Load the encoders as an extraction would, which raises InputError if they do not work."""
    with tempfile.TemporaryDirectory() as scratch:
        setup = Setup(folder=Path(scratch), settings=settings, step="encode", earlier=None)
        start_workers = encoders_for(settings)
        workers = start_workers(setup)
        workers.close()
    if settings.slide_encoder and workers.ready.recipe:
        from patchlight.pipeline.extraction.vectors import VectorJob

        VectorJob(settings).recipe_after(workers.ready.recipe)


def check_inputs(
    source: Path,
    labels: TableSource | None,
    settings: Settings,
    progress: Progress,
    need_labels: bool = True,
    estimate: bool = False,
) -> CheckReport:
    """Run the checks of `run` on the slides' headers and the table, and collect every problem."""
    named, notes = named_slides(source)
    report = CheckReport(len(named), refusals=name_clashes(named), notes=notes)
    slides = dict(named)
    table = None if labels is None else _read_table(report, labels, slides, settings, need_labels)
    _attempt(report, lambda: check_model(settings))
    left_out = _attempt(report, lambda: passed_over_slides(slides, table, settings)) or ()
    paths = {slide: path for slide, path in named if slide not in left_out}
    with tempfile.TemporaryDirectory() as scratch:
        folder = OutputFolder(Path(scratch))
        _attempt(report, lambda: check_annotation_options(folder, slides, settings))
        batch = SlideBatch(folder, paths, table, settings, progress)
        outcomes = _attempt(report, batch.read_headers) or {}
        report.excluded.extend(sorted(left_out))
        for slide, outcome in outcomes.items():
            if outcome.status == "failed":
                report.failed[slide] = outcome.reason
            elif outcome.status == "excluded":
                report.excluded.append(slide)
        passed = {slide: header for slide, header in outcomes.items() if header.status == "pending"}
        report.passed.extend(passed)
        _note_slides(report, passed, table.rows if table else {})
        if table and table.target and outcomes:
            _attempt(
                report, lambda: _check_cohort(report, Request(folder, table, settings), passed)
            )
    if estimate and passed:
        usable = {slide: Path(header.path) for slide, header in passed.items()}
        note = _attempt(report, lambda: estimate_extraction(usable, table, settings, progress))
        if note:
            report.notes.append(note)
    return report


def _attempt(report: CheckReport, step: Callable[[], Value]) -> Value | None:
    """Run a step. If it raises InputError, add its problems to the report and return None."""
    try:
        return step()
    except InputError as error:
        problems = re.split(r"\n(?! )", str(error))  # An indented line continues a problem.
        report.refusals.extend([each for each in problems if each not in report.refusals])
        return None


def _read_table(
    report: CheckReport,
    path: TableSource,
    slides: Mapping[str, Path],
    settings: Settings,
    need_labels: bool,
) -> Labels | None:
    """The label table. If its labels are refused, its scales and exclusions are still read."""
    table = _attempt(report, lambda: read_labels(path, slides, settings, need_labels=need_labels))
    if table is None:
        with suppress(InputError):  # The report already has the table's problems.
            table = read_labels(path, slides, settings, need_labels=False)
    if table is not None:
        report.notes.extend(table.notes)
    return table


def _note_slides(
    report: CheckReport, headers: Mapping[str, Outcome], rows: Mapping[str, LabelRow]
) -> None:
    """Report copies of one file, the slides' cautions and notes, and their scales."""
    copies = defaultdict(list)
    for name, header in headers.items():
        copies[header.inputs.fingerprint if header.inputs else name].append(name)
    for names in copies.values():
        if len(names) == 1:
            continue
        fact = f"The slides {listing(names)} are copies of one file"
        patients = {rows[name].patient for name in names if name in rows and rows[name].label}
        if len(patients) > 1:
            report.refusals.append(f"{fact} under different patients. Exclude all but one.")
        else:
            report.notes.append(f"{fact}.")
    report.notes.extend(map(str, quality_cautions(headers.values())))
    report.notes.extend(file_notes(headers.values()))
    if headers:
        scales = sorted({float(f"{header.mpp:.3g}") for header in headers.values()})
        report.notes.append(f"Scales in µm per pixel: {listing(scales, 12)}.")


def _check_cohort(report: CheckReport, request: Request, headers: Mapping[str, Outcome]) -> None:
    """Check the whole table as `run` does, and then the cohort of the slides that can be used."""
    request.check()
    try:
        task, cohort = request.read(headers)
        request.splits(cohort)
        report.notes.extend(request.describe(task, cohort, headers))
        report.notes.append(describe_model(task, request.settings))
        report.notes.extend(check_annotations(task, cohort.rows, request.settings))
        cautions = site_cautions(task, cohort, request.labels.site, request.settings)
        report.notes.extend(map(str, cautions))
    except InputError as error:
        consequence = f" {error}" if headers else ""
        checked = report.slides - len(report.excluded)
        raise InputError(
            f"Only {len(headers):,} of {count(checked, 'slide')} can be used, which is too "
            f"few to train on. Repair the slides that failed.{consequence}"
        ) from error
