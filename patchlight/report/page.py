"""Writing report.html and its figures from the files in an output folder."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from patchlight.atomic import write_text
from patchlight.cohort.accounting import COLUMNS, STATUS_WORDS, Account, flow
from patchlight.heatmaps.html import data_url, page_address, templates
from patchlight.pipeline.evaluation.agreement import agreement
from patchlight.pipeline.prediction.cases import Case, list_cases
from patchlight.report.masks import contact_sheet
from patchlight.report.methods import methods_paragraph
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome, read_outcomes
from patchlight.store.result import read_metrics, read_result
from patchlight.store.reviews import read_reviews
from patchlight.store.tables import read_own_table
from patchlight.tasks.base import Metrics, Plot, Task
from patchlight.tasks.catalog import task_of
from patchlight.tasks.intervals import difference_text, p_text, with_interval

MOST_ERRORS, MOST_ROWS = 15, 1000


def write_report(folder: OutputFolder) -> None:
    held, outcomes, metrics = read_result(folder), read_outcomes(folder), read_metrics(folder)
    assert held is not None
    assert held.model is not None
    task = task_of(held.model).showing(metrics.get("positive"))
    cases = list_cases(folder, task, held.model)
    errors = sorted(
        (case for case in cases if case.error is not None), key=lambda c: -(c.error or 0)
    )
    calls = {case.slide: case.prediction.prediction for case in cases}
    masks, mask_count = contact_sheet(folder, outcomes.values())
    page = render(
        "report.html",
        task,
        kind=held.kind,
        info=held.model,
        metrics=metrics,
        figures=_figures(folder, task, metrics, errors),
        cases=cases,
        pages={case.slide: page_address(case.slide) for case in cases if case.has_page},
        errors=errors[:MOST_ERRORS],
        error_count=len(errors),
        flow=metrics.get("flow") or flow(_accounts(folder, outcomes)),
        status_words=STATUS_WORDS,
        masks=masks,
        mask_count=mask_count,
        methods=methods_paragraph(held, task, metrics, outcomes.values()),
        most_rows=MOST_ROWS,
        readers=agreement(task, held.model.model_id, calls, reviews := read_reviews(folder)),
        remarked=[review for review in reviews if review.verdict == "disagree" or review.comments],
    )
    write_text(folder.report, page)


def write_comparison(out: Path, task: Task, comparison: Metrics) -> None:
    """Write compare.json, compare.html, and its figures and tables in compare-figures/."""
    from patchlight.report.figures import difference_rows, result_rows

    results = [
        row
        for name, own in comparison["results"].items()
        for row in result_rows(task, own, result=name)
    ]
    differences = [
        row
        for pair in comparison["differences"]
        for row in difference_rows(pair["measures"], first=pair["first"], second=pair["second"])
    ]
    tables = {"results": Plot(None, results), "differences": Plot(None, differences)}
    figures = _drawn(out / "compare-figures", lambda: task.curves(comparison["results"]) | tables)
    write_text(out / "compare.json", json.dumps(comparison, indent=1, allow_nan=False) + "\n")
    write_text(
        out / "compare.html", render("compare.html", task, comparison=comparison, figures=figures)
    )


def render(template: str, task: Task, **values: Any) -> str:
    wording = {"with_interval": with_interval, "difference_text": difference_text, "p_text": p_text}
    return templates(__package__).get_template(template).render(task=task, **wording, **values)


def _accounts(folder: OutputFolder, outcomes: Mapping[str, Outcome]) -> list[Account]:
    """For metrics that have no flow: an earlier release's cohort.csv, or else the outcomes."""
    with suppress(OSError, KeyError):
        return [
            {key: row[key] for key in COLUMNS} for row in read_own_table(folder.table("cohort"))
        ]
    return [dict(outcome) for outcome in outcomes.values()]


def _figures(
    folder: OutputFolder, task: Task, metrics: Metrics, errors: list[Case]
) -> dict[str, str]:
    if "main_level" not in metrics:
        return {}
    from patchlight.report.figures import report_plots

    rows = [
        {"slide": c.slide, "patient": c.patient, "label": c.label, **task.cells(c.prediction)}
        for c in errors
    ]
    # What an earlier --by or `evaluate` drew must not pass for this report's.
    for path in (
        *folder.figures.glob("evaluation_*"),
        *folder.figures.glob("subgroups.*"),
        *folder.figures.glob("table_*"),
    ):
        path.unlink()
    return _drawn(
        folder.figures, lambda: report_plots(task, metrics) | {"errors": Plot(None, rows)}
    )


def _drawn(folder: Path, draw: Callable[[], Mapping[str, Plot]]) -> dict[str, str]:
    from patchlight.tasks.plotting import write_plots

    return {
        name: data_url(svg.encode(), "image/svg+xml")
        for name, svg in write_plots(folder, draw).items()
    }
