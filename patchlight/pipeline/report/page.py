"""Writing report.html and its figures from the files in an output folder."""

import re
from collections import Counter
from collections.abc import Mapping

from patchlight.atomic import write_text
from patchlight.heatmaps.html import data_url, templates
from patchlight.pipeline.cohort.tables import read_table
from patchlight.pipeline.extraction.outcomes import Outcome, read_outcomes
from patchlight.pipeline.folder import OutputFolder
from patchlight.pipeline.report.cases import read_cases
from patchlight.pipeline.report.cautions import cautions
from patchlight.pipeline.report.masks import contact_sheet
from patchlight.pipeline.report.methods import methods_paragraph
from patchlight.pipeline.results.levels import read_metrics
from patchlight.pipeline.results.record import read_result
from patchlight.pipeline.training.model_info import RUNS_HOT

MOST_ERRORS, MOST_ROWS = 15, 1000
_PATH = re.compile(r"(?:(?<![\w.])/|[A-Z]:\\)(?:[^/\\]*[/\\])+")


def write_report(folder: OutputFolder, labels: Mapping[str, str] | None = None) -> None:
    """`labels` are those that a folder of predictions was just evaluated against."""
    held, outcomes = read_result(folder), read_outcomes(folder)
    assert held is not None
    metrics = read_metrics(folder) if held.kind == "train" or labels else {}
    cases = read_cases(folder, labels)
    errors = [case for case in cases if case.is_wrong]
    errors.sort(key=lambda case: case.probabilities[case.label])
    rows = _accounting(folder, outcomes)
    masks, mask_count = contact_sheet(folder, outcomes.values())
    page = templates(__package__).get_template("report.html").render(
        kind=held.kind,
        info=held.model,
        metrics=metrics,
        cautions=cautions(metrics) + [RUNS_HOT] * bool(held.model and held.model.runs_hot),
        figures=_figures(folder, metrics),
        cases=cases,
        errors=errors[:MOST_ERRORS],
        error_count=len(errors),
        statuses=Counter(row["status"] for row in rows),
        left_out=[row for row in rows if row["reason"]],
        masks=masks,
        mask_count=mask_count,
        methods=methods_paragraph(held, metrics),
        most_rows=MOST_ROWS,
    )  # fmt: skip
    write_text(folder.report, page)


def _accounting(folder: OutputFolder, outcomes: Mapping[str, Outcome]) -> list[dict[str, str]]:
    if folder.table("cohort").is_file():
        rows = read_table(folder.table("cohort"), ["slide"]).records()
    else:
        rows = [
            {"slide": o.slide, "row": "", "status": o.status, "reason": o.reason}
            for o in outcomes.values()
        ]
    return [row | {"reason": _PATH.sub("", row["reason"])} for row in rows]


def _figures(folder: OutputFolder, metrics: Mapping) -> dict[str, str]:
    if "main_level" not in metrics:
        return {}
    from patchlight.pipeline.report.figures import draw_figures

    level = metrics["main_level"]
    baseline = metrics.get("mean_pooling_baseline", {}).get(level)
    figures = draw_figures(metrics[level], baseline, metrics.get("sites"))
    for name, svg in figures.items():
        write_text(folder.figures / f"{name}.svg", svg.decode())
    return {name: data_url(svg, "image/svg+xml") for name, svg in figures.items()}
