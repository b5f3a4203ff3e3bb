"""Writing report.html and its figures from the files in an output folder."""

from pathlib import Path
from typing import Any

from patchlight.addons.drift.figure import drift_figure
from patchlight.addons.review.agreement import Readers
from patchlight.atomic import write_text
from patchlight.cautions import is_serious
from patchlight.cohort.cohort import STATUS_WORDS, flow, read_accounts
from patchlight.heatmaps.html import templates
from patchlight.report.masks import contact_sheet
from patchlight.report.methods import methods_paragraph
from patchlight.report.slides import Case, list_cases
from patchlight.report.verdict import (
    further_tables,
    left_out_of,
    of_errors,
    of_folds,
    prefixed,
    verdict,
)
from patchlight.stats.intervals import estimate, p_text, paired_estimate
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import Comparison, Metrics, read_metrics
from patchlight.store.outcomes import read_outcomes
from patchlight.store.result import read_result
from patchlight.tasks import scoring as paired
from patchlight.tasks.base import Task
from patchlight.tasks.catalog import task_of
from patchlight.text import in_terms_of

MOST_ERRORS, MOST_ROWS = 15, 1000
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


def write_report(folder: OutputFolder) -> None:
    result, outcomes, metrics = read_result(folder), read_outcomes(folder), read_metrics(folder)
    assert result is not None
    assert result.model is not None
    task = task_of(result.model).showing(metrics.positive)
    cases = list_cases(folder, task, result.model)
    errors = sorted((c for c in cases if c.error is not None), key=lambda c: -(c.error or 0))
    readers = Readers.read(folder, task, result.model.model_id)
    masks, mask_count = contact_sheet(folder, outcomes.values())
    covariates = result.model.covariates
    figures = _figures(folder, task, metrics, errors, covariates) if metrics.slide else {}
    page = _render(
        "report.html",
        task,
        kind=result.kind,
        info=result.model,
        metrics=metrics,
        unit=metrics.unit,
        figures=figures,
        drift_figure=drift_figure(folder.figures, metrics.drift),
        cases=cases,
        pages={case.slide: readers.address(case.slide) for case in cases if case.has_page},
        errors=errors[:MOST_ERRORS],
        error_count=len(errors),
        flow=metrics.flow or flow(read_accounts(folder, outcomes)),
        status_words=STATUS_WORDS,
        masks=masks,
        mask_count=mask_count,
        methods=methods_paragraph(result, task, metrics, outcomes.values(), cases),
        most_rows=MOST_ROWS,
        readers=readers,
    )
    readers.write_files(folder)
    write_text(folder.report, page)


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
        tests=paired.IN_WORDS[comparison.unit],
    )
    write_text(out / "compare.html", page)


def _render(template: str, task: Task, **values: Any) -> str:
    functions = (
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
    )
    values |= {function.__name__: function for function in functions}
    page = templates(
        __package__, "patchlight.addons.review", "patchlight.addons.drift"
    ).get_template(template)
    return page.render(display=task.display, scoring=task.scoring, **values)


def _figures(
    folder: OutputFolder,
    task: Task,
    metrics: Metrics,
    errors: list[Case],
    covariates: tuple[str, ...],
) -> dict[str, dict[str, str]]:
    """The figures' URLs, by the prefix of their part of the metrics and then by name."""
    from patchlight.report.figures import report_plots
    from patchlight.report.plotting import Plot, write_plots

    rows = [
        {"slide": c.slide, "patient": c.patient, "label": c.label}
        | task.display.cells(c.prediction)
        for c in errors
    ]
    # What an earlier --by or `evaluate` drew must not pass for this report's.
    for pattern in _OPTIONAL_FIGURES:
        for path in list(folder.figures.glob(pattern)):
            path.unlink()
    tables = {"errors": Plot(None, rows)}
    urls: dict[str, dict[str, str]] = {prefix: {} for prefix in prefixed(metrics)}
    for name, url in write_plots(
        folder.figures, lambda: report_plots(task, metrics, covariates) | tables
    ).items():
        prefix = max(filter(name.startswith, urls), key=len)
        urls[prefix][name.removeprefix(prefix)] = url
    return urls
