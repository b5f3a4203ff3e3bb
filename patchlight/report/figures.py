"""The report's figures and the data of its tables, from whatever the metrics hold."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from patchlight.cohort.cohort import STATUS_WORDS
from patchlight.report import (
    task_figures as class_figures,
    task_figures as forests,
    task_figures as number_figures,
    task_figures as survival_figures,
)
from patchlight.report.plotting import COLOURS, Plot, name_covariates, new_axes, shortened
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

_STEPS = {
    "Slides that were found": ("no_name", "no_slide"),
    "Slides that were to be used": ("excluded",),
    "Slides with features": ("failed", "no_tissue", "pending"),
    "Slides with a label": ("no_row", "no_label"),
    "Slides in the results": ("not_tested", "not_predicted", "in_training"),
}


def report_plots(task: Task, metrics: Metrics, covariates: Sequence[str] = ()) -> dict[str, Plot]:
    """Every figure and table by its file's name. Those of further evaluations have a prefix."""
    plots = {
        prefix + name: plot
        for prefix, part in prefixed(metrics).items()
        for name, plot in _of_result(
            replace(task, target=part.target or task.target), part, covariates
        ).items()
    }
    if by_fold := metrics.by_fold.items():
        plots["folds"] = Plot(None, [{"fold": f, metrics.measure: value} for f, value in by_fold])
    if of_patches := _numbers(metrics.patch):
        plots["patches"] = Plot(None, [of_patches])
    if metrics.against_baseline:
        plots["against_baseline"] = Plot(None, _difference_rows(metrics.against_baseline))
    return plots


def comparison_plots(task: Task, comparison: Comparison) -> dict[str, Plot]:
    results, differences = Plot(None, []), Plot(None, [])
    for name, performance in comparison.results.items():
        results.rows.extend(_result_rows(task, performance, result=name))
    for pair in comparison.differences:
        differences.rows.extend(
            _difference_rows(pair.measures, first=pair.first, second=pair.second)
        )
    plots = _overlaid(task, comparison.results)
    for number, (name, performance) in enumerate(comparison.results.items(), 1):
        if performance.curves.kaplan_meier:
            curves = survival_figures.kaplan_meier(performance, str(task.target), shortened(name))
            name_covariates(curves, comparison.covariates.get(name, ()))
            plots |= {f"{kind}_{number}": plot for kind, plot in curves.items()}
    return plots | {"results": results, "differences": differences}


def _of_result(task: Task, metrics: Metrics, covariates: Sequence[str]) -> dict[str, Plot]:
    rows: list[dict[str, Any]] = []
    for level, performance in metrics.levels.items():
        rows += _result_rows(task, performance, result="model", level=level)
    for name, performance in list(metrics.models.items())[1:]:
        rows += _result_rows(task, performance, result=name.lower(), level=metrics.main_level)
    alone = _alone(task, metrics.main)
    if metrics.subgroups:
        alone["subgroups"] = _subgroups(task, metrics.subgroups)
    name_covariates(alone, covariates)
    plots = _overlaid(task, metrics.models) | alone | {"results": Plot(None, rows)}
    for name, table in further_tables(task.scoring, metrics).items():
        plots[name] = Plot(None, [{k: str(cell) for k, cell in row.items()} for row in table.rows])
    if metrics.characteristics:
        plots["characteristics"] = Plot(None, metrics.characteristics)
    if metrics.adjusted and metrics.adjusted.effects:
        plots["forest"] = forests.of_effects(task.scoring, metrics.adjusted)
    if metrics.flow:
        plots["flow"] = _flow(metrics.flow.counts, metrics.patients if metrics.has_patients else 0)
    if sites := metrics.sites:
        plots["sites"] = _sites(sites, task.scoring.measures[sites.measure])
        plots["per_site"] = Plot(
            None, [{"site": name, **_numbers(site)} for name, site in sites.per_site.items()]
        )
    if kinds := metrics.preparation:
        rows = [{"preparation": name, **_numbers(kind)} for name, kind in kinds.per_site.items()]
        plots["per_preparation"] = Plot(None, rows)
    return plots


def _overlaid(task: Task, results: Mapping[str, Performance]) -> dict[str, Plot]:
    """The figures in which several results on the same cases, by name, lie over each other."""
    first, plots = next(iter(results.values())), {}
    if first.curves.roc:
        plots = class_figures.curves(results)
    if first.curves.net_benefit:
        plots["decision_curve"] = class_figures.decision_curve(results)
    if first.curves.time_dependent_auroc:
        plots["time_dependent_auroc"] = survival_figures.time_dependent_auroc(
            results, str(task.target)
        )
    if first.curves.predicted_against_true:
        plots["predicted_against_true"] = number_figures.predicted_against_true(
            results, str(task.target)
        )
    if first.curves.score_by_grade:
        plots["score_by_grade"] = number_figures.score_by_grade(results)
    for target in first.targets:
        of_target = {result: whole.targets[target] for result, whole in results.items()}
        plots |= _of_target(
            task, target, _overlaid(task, of_target), "roc", "roc_band", "decision_curve"
        )
    return plots


def _alone(task: Task, performance: Performance) -> dict[str, Plot]:
    plots = {}
    if performance.confusion:
        plots["confusion"] = class_figures.confusion(performance.confusion)
    if performance.curves.reliability:
        plots["reliability"] = class_figures.reliability(performance)
    if performance.curves.kaplan_meier:
        plots |= survival_figures.kaplan_meier(performance, str(task.target), "Kaplan-Meier")
    for horizon, at in performance.horizons.items():
        if at.curves.risk_calibration:
            plots[f"calibration_{horizon}"] = survival_figures.calibration(at, horizon)
    if performance.curves.predicted_against_true:
        plots["residuals"] = number_figures.residuals(performance)
    for target, of_target in performance.targets.items():
        plots |= _of_target(task, target, _alone(task, of_target), "reliability")
    return plots


def _of_target(task: Task, target: str, plots: dict[str, Plot], *kinds: str) -> dict[str, Plot]:
    """Some of a target's figures, called by its number, since its name may not suit a file."""
    titled = {}
    for kind, (axes, rows) in plots.items():
        if axes:
            axes.set_title(f"{shortened(target)}: {axes.get_title()}")
        if kind in kinds:
            name = f"{kind}_{task.outputs.index(target) + 1}"
            titled[name] = Plot(axes, [{"target": target, **row} for row in rows])
    return titled


def _result_rows(task: Task, performance: Performance, /, **names: str) -> list[dict[str, Any]]:
    """A row for each measure, with its interval."""
    return [
        {**names, "n": performance.n, "measure": key, "value": performance.measures[key]}
        | dict(zip(("lower", "upper"), performance.intervals.get(key, (None, None)), strict=True))
        for key in task.scoring.measures
        if key in performance.measures
    ]


def _difference_rows(differences: Mapping[str, Difference], **names: str) -> list[dict[str, Any]]:
    return [
        {**names, "measure": key, "difference": paired.difference}
        | {"lower": paired.interval[0], "upper": paired.interval[1], "p_value": paired.p_value}
        for key, paired in differences.items()
    ]


def _flow(counts: Mapping[str, int], patients: int) -> Plot:
    """Boxes from top to bottom, with what was left out at each step beside them."""
    left = sum(counts.values())
    boxes, rows = [(f"Slides and table rows: {left:,}", "")], []
    for title, statuses in _STEPS.items():
        lost = {status: counts[status] for status in statuses if counts.get(status)}
        for status, number in lost.items():
            left -= number
            rows.append({"step": title, "status": status, "left_out": number, "remaining": left})
        if lost:
            reasons = "\n".join(f"{n:,} {STATUS_WORDS[status]}" for status, n in lost.items())
            boxes.append((f"{title}: {left:,}", reasons))
    last = f"Slides in the results: {left:,}"
    if patients:
        last += f"\nPatients: {patients:,}"
    boxes[-1] = (last, boxes[-1][1]) if len(boxes) > 1 else boxes[0]
    boxes += [(last, "")] * (len(boxes) == 1)
    axes = new_axes("", "", "", size=(7.0, 0.95 * len(boxes)))
    axes.set(xlim=(0, 1), ylim=(len(boxes) - 0.55, -0.35))
    axes.set_axis_off()
    frame = {"boxstyle": "round,pad=0.45", "facecolor": "white", "edgecolor": "#555555"}
    axes.plot([0.24, 0.24], [0, len(boxes) - 1], color="#555555", linewidth=1)
    for step, (kept, reasons) in enumerate(boxes):
        axes.text(0.24, step, kept, ha="center", va="center", bbox=frame)
        if reasons:
            axes.plot([0.24, 0.56], [step - 0.5] * 2, color="#555555", linewidth=1)
            grey = frame | {"facecolor": "#f1f2f4"}
            axes.text(0.56, step - 0.5, reasons, va="center", size="small", bbox=grey)
    return Plot(axes, [*rows, {"step": "Slides in the results", "left_out": 0, "remaining": left}])


def _subgroups(task: Task, subgroups: Mapping[str, Subgroups]) -> Plot:
    """A forest plot of the main measure. The rows hold every measure."""
    rows, groups = [], {}
    for column, of_column in subgroups.items():
        for name, group in of_column.groups.items():
            rows += _result_rows(task, group, column=column, subgroup=name)
            groups[f"{shortened(column)}: {shortened(name, 40)}"] = group
    return Plot(forests.of_groups(task.scoring, groups), rows)


def _numbers(section: Section) -> dict[str, Any]:
    return {k: v for k, v in section.document().items() if not isinstance(v, dict | list)}


def _sites(sites: Sites, measure: str) -> Plot:
    axes = new_axes("Does the site explain the result?", measure, "", size=(7.5, 2.2))
    mixed, apart = "Baseline, sites mixed", "Baseline, sites kept apart"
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
