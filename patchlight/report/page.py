"""Writing report.html and its figures from the files in an output folder."""

import re
from collections import Counter
from collections.abc import Mapping

from patchlight.atomic import write_text
from patchlight.heatmaps.html import data_url, templates
from patchlight.pipeline.prediction.cases import list_cases
from patchlight.report.cautions import cautions
from patchlight.report.masks import contact_sheet
from patchlight.report.methods import methods_paragraph
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome, read_outcomes
from patchlight.store.result import read_metrics, read_result
from patchlight.store.tables import read_own_table
from patchlight.tasks.base import Metrics, Task
from patchlight.tasks.catalog import task_of

MOST_ERRORS, MOST_ROWS = 15, 1000
_PATH = re.compile(r"(?:(?<![\w.])/|[A-Z]:\\)(?:[^/\\]*[/\\])+")


def write_report(folder: OutputFolder, labels: Mapping[str, str] | None = None) -> None:
    """Write report.html. `labels` are those that predictions were just evaluated against."""
    held, outcomes = read_result(folder), read_outcomes(folder)
    assert held is not None
    assert held.model is not None
    metrics = read_metrics(folder) if held.kind == "train" or labels else {}
    task = task_of(held.model).showing(metrics.get("positive"))
    cases = list_cases(folder, task, labels)
    errors = sorted(
        (case for case in cases if case.error is not None), key=lambda c: -(c.error or 0)
    )
    rows = _accounting(folder, outcomes)
    masks, mask_count = contact_sheet(folder, outcomes.values())
    page = templates(__package__).get_template("report.html").render(
        kind=held.kind,
        info=held.model,
        task=task,
        metrics=metrics,
        cautions=cautions(metrics) + task.cautions(held.model),
        figures=_figures(folder, task, metrics),
        cases=cases,
        errors=errors[:MOST_ERRORS],
        error_count=len(errors),
        statuses=Counter(row["status"] for row in rows),
        left_out=[row for row in rows if row["reason"]],
        masks=masks,
        mask_count=mask_count,
        methods=methods_paragraph(held, task, metrics),
        most_rows=MOST_ROWS,
    )  # fmt: skip
    write_text(folder.report, page)


def _accounting(folder: OutputFolder, outcomes: Mapping[str, Outcome]) -> list[dict[str, str]]:
    if folder.table("cohort").is_file():
        rows = read_own_table(folder.table("cohort"))
    else:
        rows = [
            {"slide": o.slide, "row": "", "status": o.status, "reason": o.reason}
            for o in outcomes.values()
        ]
    return [row | {"reason": _PATH.sub("", row["reason"])} for row in rows]


def _figures(folder: OutputFolder, task: Task, metrics: Metrics) -> dict[str, str]:
    if "main_level" not in metrics:
        return {}
    from patchlight.report.figures import draw_figures

    figures = draw_figures(task, metrics)
    for name, svg in figures.items():
        write_text(folder.figures / f"{name}.svg", svg)
    return {name: data_url(svg.encode(), "image/svg+xml") for name, svg in figures.items()}
