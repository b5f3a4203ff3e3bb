"""The report's figures and the data of its tables, from whatever the metrics hold."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from matplotlib.axes import Axes

from patchlight.cohort.cohort import STATUS_WORDS
from patchlight.report import task_figures
from patchlight.report.plotting import COLOURS, Plot, name_covariates, new_axes, shortened, showing
from patchlight.report.verdict import further_tables, prefixed
from patchlight.store.metrics import (
    Comparison,
    Difference,
    Metrics,
    Performance,
    Section,
    Sites,
    Subgroups,
)
from patchlight.tasks.base import Task

# The steps of the flow diagram, each with the statuses of the slides that it leaves out.

_FLOW_STEPS = {
    "Slides that were found": ("no_name", "no_slide"),
    "Slides that were to be used": ("excluded",),
    "Slides with features": ("failed", "no_tissue", "pending"),
    "Slides with a label": ("no_row", "no_label"),
    "Slides in the results": ("not_tested", "not_predicted", "in_training"),
}

_FLOW_INK = "#555555"


def report_plots(task: Task, metrics: Metrics, covariates: Sequence[str] = ()) -> dict[str, Plot]:
    """Every figure and table by its file's name. Those of further evaluations have a prefix."""
    plots = {}
    for prefix, part in prefixed(metrics).items():
        evaluated = replace(task, target=part.target or task.target)
        for name, plot in _of_result(evaluated, part, covariates).items():
            plots[prefix + name] = plot
    if metrics.by_fold:
        rows = [{"fold": fold, metrics.measure: value} for fold, value in metrics.by_fold.items()]
        plots["folds"] = Plot(None, rows)
    of_patches = _numbers(metrics.patch)
    if of_patches:
        plots["patches"] = Plot(None, [of_patches])
    if metrics.against_baseline:
        plots["against_baseline"] = Plot(None, _difference_rows(metrics.against_baseline))
    return plots


def comparison_plots(task: Task, comparison: Comparison) -> dict[str, Plot]:
    """Every figure and table of a comparison, by its file's name."""
    plots = _overlaid(task, comparison.results)
    results = []
    for number, (name, performance) in enumerate(comparison.results.items(), 1):
        results += _result_rows(task, performance, result=name)
        if performance.curves.kaplan_meier:
            curves = task_figures.kaplan_meier(performance, str(task.target), shortened(name))
            name_covariates(curves, comparison.covariates.get(name, ()))
            plots |= {f"{kind}_{number}": plot for kind, plot in curves.items()}
    differences = []
    for pair in comparison.differences:
        differences += _difference_rows(pair.measures, first=pair.first, second=pair.second)
    plots["results"] = Plot(None, results)
    plots["differences"] = Plot(None, differences)
    return plots


def _of_result(task: Task, metrics: Metrics, covariates: Sequence[str]) -> dict[str, Plot]:
    """The figures and tables of one set of metrics."""
    rows: list[dict[str, Any]] = []
    for level, performance in metrics.levels.items():
        rows += _result_rows(task, performance, result="model", level=level)
    for name, performance in list(metrics.models.items())[1:]:
        rows += _result_rows(task, performance, result=name.lower(), level=metrics.main_level)
    of_task = (task.name, task.target, task.outputs)
    alone = showing(_alone(task, metrics.main), of_task, metrics.main, covariates)
    if metrics.subgroups:
        forest = {"subgroups": _subgroups(task, metrics.subgroups)}
        alone |= showing(forest, of_task, metrics.subgroups, covariates)
    name_covariates(alone, covariates)
    overlaid = showing(_overlaid(task, metrics.models), of_task, metrics.models)
    plots = overlaid | alone | {"results": Plot(None, rows)}
    for name, table in further_tables(task.scoring, metrics).items():
        plots[name] = Plot(None, [_as_text(row) for row in table.rows])
    if metrics.characteristics:
        plots["characteristics"] = Plot(None, metrics.characteristics)
    if metrics.adjusted and metrics.adjusted.effects:
        effects = task_figures.of_effects(task.scoring, metrics.adjusted)
        plots |= showing({"forest": effects}, of_task, metrics.adjusted)
    if metrics.flow:
        patients = metrics.patients if metrics.has_patients else 0
        plots |= showing({"flow": _flow(metrics.flow.counts, patients)}, metrics.flow, patients)
    if metrics.sites:
        bars = _sites(metrics.sites, task.scoring.measures[metrics.sites.measure])
        plots |= showing({"sites": bars}, of_task, metrics.sites)
        plots["per_site"] = _per_group("site", metrics.sites)
    if metrics.preparation:
        plots["per_preparation"] = _per_group("preparation", metrics.preparation)
    return plots


def _overlaid(task: Task, results: Mapping[str, Performance]) -> dict[str, Plot]:
    """The figures that overlay several results on the same cases, which are given by name."""
    first = next(iter(results.values()))
    plots = {}
    if first.curves.roc:
        plots = task_figures.curves(results)
    if first.curves.net_benefit:
        plots["decision_curve"] = task_figures.decision_curve(results)
    if first.curves.time_dependent_auroc:
        plots["time_dependent_auroc"] = task_figures.time_dependent_auroc(results, str(task.target))
    if first.curves.predicted_against_true:
        plots["predicted_against_true"] = task_figures.predicted_against_true(
            results, str(task.target)
        )
    if first.curves.score_by_grade:
        plots["score_by_grade"] = task_figures.score_by_grade(results)
    for target in first.targets:
        of_target = {name: result.targets[target] for name, result in results.items()}
        plots |= _of_target(
            task, target, _overlaid(task, of_target), "roc", "roc_band", "decision_curve"
        )
    return plots


def _alone(task: Task, performance: Performance) -> dict[str, Plot]:
    """The figures that show only one result."""
    plots = {}
    if performance.confusion:
        plots["confusion"] = task_figures.confusion(performance.confusion)
    if performance.curves.reliability:
        plots["reliability"] = task_figures.reliability(performance)
    if performance.curves.kaplan_meier:
        plots |= task_figures.kaplan_meier(performance, str(task.target), "Kaplan-Meier")
    for horizon, at in performance.horizons.items():
        if at.curves.risk_calibration:
            plots[f"calibration_{horizon}"] = task_figures.calibration(at, horizon)
    if performance.curves.predicted_against_true:
        plots["residuals"] = task_figures.residuals(performance)
    for target, of_target in performance.targets.items():
        plots |= _of_target(task, target, _alone(task, of_target), "reliability")
    return plots


def _of_target(task: Task, target: str, plots: dict[str, Plot], *kinds: str) -> dict[str, Plot]:
    """Some of a target's figures. Files get the target's number, as its name may not suit one."""
    titled = {}
    for kind, (axes, rows, _) in plots.items():
        if axes:
            axes.set_title(f"{shortened(target)}: {axes.get_title()}")
        if kind in kinds:
            name = f"{kind}_{task.outputs.index(target) + 1}"
            titled[name] = Plot(axes, [{"target": target, **row} for row in rows])
    return titled


def _result_rows(task: Task, performance: Performance, /, **names: str) -> list[dict[str, Any]]:
    """A row for each measure, with its interval. Every row starts with the cells `names`."""
    rows = []
    for key in task.scoring.measures:
        if key not in performance.measures:
            continue
        lower, upper = performance.intervals.get(key, (None, None))
        measured = {"value": performance.measures[key], "lower": lower, "upper": upper}
        rows.append({**names, "n": performance.n, "measure": key, **measured})
    return rows


def _difference_rows(differences: Mapping[str, Difference], **names: str) -> list[dict[str, Any]]:
    rows = []
    for key, paired in differences.items():
        lower, upper = paired.interval
        measured = {"difference": paired.difference, "lower": lower, "upper": upper}
        rows.append({**names, "measure": key, **measured, "p_value": paired.p_value})
    return rows


def _as_text(row: Mapping[str, object]) -> dict[str, str]:
    return {heading: str(cell) for heading, cell in row.items()}


def _per_group(heading: str, sites: Sites) -> Plot:
    return Plot(
        None, [{heading: name, **_numbers(group)} for name, group in sites.per_site.items()]
    )


class _FlowBox(NamedTuple):
    """A box of the flow diagram, and what was left out on the way to it."""

    text: str
    left_out: str = ""


def _flow(counts: Mapping[str, int], patients: int) -> Plot:
    """A flow diagram from all slides and table rows to the slides in the results."""
    remaining = sum(counts.values())
    boxes = [_FlowBox(f"Slides and table rows: {remaining:,}")]
    rows = []
    for title, statuses in _FLOW_STEPS.items():
        lost = {status: counts[status] for status in statuses if counts.get(status)}
        for status, number in lost.items():
            remaining -= number
            rows.append(
                {"step": title, "status": status, "left_out": number, "remaining": remaining}
            )
        if lost:
            reasons = "\n".join(f"{n:,} {STATUS_WORDS[status]}" for status, n in lost.items())
            boxes.append(_FlowBox(f"{title}: {remaining:,}", reasons))
    rows.append({"step": "Slides in the results", "left_out": 0, "remaining": remaining})
    last = f"Slides in the results: {remaining:,}"
    if patients:
        last += f"\nPatients: {patients:,}"
    if len(boxes) == 1:
        boxes.append(_FlowBox(last))
    else:
        boxes[-1] = _FlowBox(last, boxes[-1].left_out)
    return Plot(_draw_flow(boxes), rows)


def _draw_flow(boxes: Sequence[_FlowBox]) -> Axes:
    """Draw the boxes from top to bottom, with what was left out at each step beside them."""
    axes = new_axes("", "", "", size=(7.0, 0.95 * len(boxes)))
    axes.set(xlim=(0, 1), ylim=(len(boxes) - 0.55, -0.35))
    axes.set_axis_off()
    frame = {"boxstyle": "round,pad=0.45", "facecolor": "white", "edgecolor": _FLOW_INK}
    grey_frame = frame | {"facecolor": "#f1f2f4"}
    axes.plot([0.24, 0.24], [0, len(boxes) - 1], color=_FLOW_INK, linewidth=1)
    for step, box in enumerate(boxes):
        axes.text(0.24, step, box.text, ha="center", va="center", bbox=frame)
        if box.left_out:
            above = step - 0.5
            axes.plot([0.24, 0.56], [above, above], color=_FLOW_INK, linewidth=1)
            axes.text(0.56, above, box.left_out, va="center", size="small", bbox=grey_frame)
    return axes


def _subgroups(task: Task, subgroups: Mapping[str, Subgroups]) -> Plot:
    """A forest plot of the main measure. The rows hold every measure."""
    rows = []
    groups = {}
    for column, of_column in subgroups.items():
        for name, group in of_column.groups.items():
            rows += _result_rows(task, group, column=column, subgroup=name)
            groups[f"{shortened(column)}: {shortened(name, 40)}"] = group
    return Plot(task_figures.of_groups(task.scoring, groups), rows)


def _numbers(section: Section) -> dict[str, Any]:
    """A section's single values, which fit into one row of a table."""
    return {k: v for k, v in section.document().items() if not isinstance(v, dict | list)}


def _sites(sites: Sites, measure: str) -> Plot:
    """Bars of the main measure within sites, of the baseline, and of the site alone."""
    axes = new_axes("Does the site explain the result?", measure, "", size=(7.5, 2.2))
    mixed = "Baseline, sites mixed"
    apart = "Baseline, sites kept apart"
    if sites.folds_keep_sites_whole:
        mixed += " (other folds)"
    else:
        apart += " (other folds)"
    named = {
        "The model, within sites": sites.within.measures[sites.measure] if sites.within else None,
        mixed: sites.mixed,
        apart: sites.apart,
        "The site alone, with no image": sites.alone,
    }
    known = {name: value for name, value in named.items() if value is not None}
    bars = axes.barh(list(known), list(known.values()), color=COLOURS[: len(known)])
    axes.bar_label(bars, fmt="%.3f", padding=3)
    axes.set(xlim=(min([0, *known.values()]) * 1.3, 1.08))
    axes.invert_yaxis()
    return Plot(axes, [{"predictor": name, sites.measure: value} for name, value in known.items()])
