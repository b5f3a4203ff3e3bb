"""Writing report.html and compare.html, with their figures."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from patchlight.atomic import write_text
from patchlight.cautions import is_serious
from patchlight.cohort.cohort import STATUS_WORDS, flow, read_accounts
from patchlight.heatmaps.html import data_url, page_address, templates
from patchlight.report.masks import contact_sheet
from patchlight.report.methods import methods_paragraph
from patchlight.report.sections import PagePart, sections
from patchlight.report.slides import Case, list_cases
from patchlight.report.verdict import (
    further_tables,
    left_out_of,
    of_errors,
    of_folds,
    prefixed,
    tuning_table,
    verdict,
)
from patchlight.stats.intervals import estimate, p_text, paired_estimate
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import Comparison, Metrics
from patchlight.store.model_info import ModelInfo
from patchlight.store.outcomes import read_outcomes
from patchlight.store.result import open_result
from patchlight.tasks.base import Task
from patchlight.tasks.catalog import task_of
from patchlight.tasks.scoring import IN_WORDS
from patchlight.text import in_terms_of

MOST_ERRORS = 15
MOST_ROWS = 1000
# The figures that only some settings give, such as --by.
_OPTIONAL_FIGURES = (
    "evaluation*_*",
    "subgroups.*",
    "table_*",
    "forest.*",
    "sites.*",
    "per_site.*",
    "per_preparation.*",
    "at_prevalence.*",
    "calibration_*",
    "horizons.*",
)
# The templates call these by their names.
_TEMPLATE_FUNCTIONS = (
    estimate,
    paired_estimate,
    p_text,
    further_tables,
    prefixed,
    verdict,
    of_folds,
    of_errors,
    left_out_of,
    in_terms_of,
    is_serious,
    tuning_table,
)


def write_report(folder: OutputFolder) -> None:
    """Write report.html and figures/ from the folder's stored result."""
    result = open_result(folder).finished()
    info = result.model
    metrics = result.metrics()
    outcomes = read_outcomes(folder)
    task = task_of(info).with_positive(metrics.positive)
    cases = list_cases(folder, task, info)
    errors = [case for case in cases if case.error is not None]
    errors.sort(key=lambda case: -(case.error or 0))
    masks, mask_count = contact_sheet(folder, outcomes.values())
    figures = {}
    if metrics.slide:
        figures = _write_figures(folder, task, metrics, errors, info)
    offered = [section.page_part(result, task, metrics) for section in sections()]
    parts = [part for part in offered if part is not None]
    page = _render(
        "report.html",
        task,
        parts,
        kind=result.kind,
        info=info,
        metrics=metrics,
        unit=metrics.unit,
        evaluations=_evaluations_to_show(metrics),
        figures=figures,
        cases=cases,
        pages=_slide_links(cases, parts),
        errors=errors[:MOST_ERRORS],
        error_count=len(errors),
        flow=metrics.flow or flow(read_accounts(folder, outcomes)),
        status_words=STATUS_WORDS,
        masks=masks,
        mask_count=mask_count,
        methods=methods_paragraph(result.record, task, metrics, outcomes.values(), cases),
        most_rows=MOST_ROWS,
    )
    write_text(folder.report, page)


def lacks_figures(folder: OutputFolder) -> bool:
    """Whether figures/ has lost a picture that the report shows, or that picture's table."""
    report = folder.report.read_text("utf-8", errors="replace")
    shown = set(re.findall(r'src="(data:image/svg\+xml[^"]*)"', report))
    kept = [path for path in folder.figures.glob("*.svg") if path.with_suffix(".csv").exists()]
    return not shown <= {data_url(path.read_bytes(), "image/svg+xml") for path in kept}


def write_comparison(out: Path, task: Task, comparison: Comparison) -> None:
    """Write compare.json, compare.html, and its figures and tables in compare-figures/."""
    from patchlight.report.figures import comparison_plots
    from patchlight.report.plotting import write_plots

    figures = write_plots(out / "compare-figures", lambda: comparison_plots(task, comparison))
    comparison.save(out / "compare.json")
    page = _render(
        "compare.html",
        task,
        comparison=comparison,
        figures=figures,
        unit=comparison.unit,
        tests=IN_WORDS[comparison.unit],
    )
    write_text(out / "compare.html", page)


def _evaluations_to_show(metrics: Metrics) -> dict[str, Metrics]:
    """The metrics from `evaluate` that add something to the main ones, by their prefix."""
    shown = {}
    for prefix, part in prefixed(metrics).items():
        has_more = part.subgroups or part.sites or part.at_prevalence
        if prefix and (part.slide != metrics.slide or has_more):
            shown[prefix] = part
    return shown


def _slide_links(cases: list[Case], parts: list[PagePart]) -> dict[str, str]:
    """The address of each slide that has a page."""
    links = {case.slide: page_address(case.slide) for case in cases if case.has_page}
    for part in parts:
        links |= {slide: link for slide, link in part.slide_links.items() if slide in links}
    return links


def _render(template: str, task: Task, parts: Sequence[PagePart] = (), **values: Any) -> str:
    values |= {function.__name__: function for function in _TEMPLATE_FUNCTIONS}
    for part in parts:
        values |= part.values
    environment = templates(__package__, *(part.package for part in parts))
    page = environment.get_template(template)
    return page.render(display=task.display, scoring=task.scoring, section_parts=parts, **values)


def _write_figures(
    folder: OutputFolder,
    task: Task,
    metrics: Metrics,
    errors: list[Case],
    info: ModelInfo,
) -> dict[str, dict[str, str]]:
    """Write figures/. Returns the URLs by the prefix of their part of the metrics, and by name."""
    from patchlight.report.figures import report_plots
    from patchlight.report.plotting import Plot, write_plots
    from patchlight.report.training_figures import training_plots

    error_rows = [
        {"slide": case.slide, "patient": case.patient, "label": case.label}
        | task.display.cells(case.prediction)
        for case in errors
    ]

    def plots() -> dict[str, Plot]:
        of_training = training_plots(info.folds) if metrics.kind == "cross-validation" else {}
        of_errors = {"errors": Plot(None, error_rows)}
        current = report_plots(task, metrics, info.covariates) | of_training | of_errors
        files = {f"{name}.csv" for name in current}
        files |= {f"{name}.svg" for name, plot in current.items() if plot.axes}
        _remove_optional_figures(folder, spare=files)
        return current

    urls: dict[str, dict[str, str]] = {prefix: {} for prefix in prefixed(metrics)}
    for name, url in write_plots(folder.figures, plots).items():
        prefix = max((prefix for prefix in urls if name.startswith(prefix)), key=len)
        urls[prefix][name.removeprefix(prefix)] = url
    return urls


def _remove_optional_figures(folder: OutputFolder, spare: Collection[str]) -> None:
    """What an earlier --by or `evaluate` drew must not pass for this report's."""
    for pattern in _OPTIONAL_FIGURES:
        for path in list(folder.figures.glob(pattern)):
            if path.name not in spare:
                path.unlink(missing_ok=True)
