"""The report's figures, and the data of its tables, from the numbers in metrics.json."""

from collections.abc import Mapping
from typing import Any

from patchlight.cohort.accounting import STATUS_WORDS
from patchlight.tasks.base import Metrics, Plot, Task
from patchlight.tasks.plotting import COLOURS, new_axes, shortened

_STEPS = {
    "Slides that were found": ("no_name", "no_slide"),
    "Slides that were to be used": ("excluded",),
    "Slides with features": ("failed", "no_tissue", "pending"),
    "Slides with a label": ("no_row", "no_label"),
    "Slides in the results": ("not_tested", "not_predicted"),
}


def report_plots(task: Task, metrics: Metrics) -> dict[str, Plot]:
    """Every figure and table by its file's name.

    Those of `evaluate` in a training have a prefix.
    """
    plots = _of_result(task, metrics)
    if "evaluation" in metrics:
        plots |= {
            f"evaluation_{n}": plot for n, plot in _of_result(task, metrics["evaluation"]).items()
        }
    if sites := metrics.get("sites"):
        by_site = sites["per_site"].items()
        plots["sites"] = _sites(task, sites)
        plots["per_site"] = Plot(None, [{"site": site, **_numbers(own)} for site, own in by_site])
    if by_fold := metrics.get(f"fold_{task.main_measure()}"):
        plots["folds"] = Plot(
            None, [{"fold": f, task.main_measure(): v} for f, v in by_fold.items()]
        )
    if "patch" in metrics:
        plots["patches"] = Plot(None, [_numbers(metrics["patch"])])
    if differences := metrics.get("against_baseline"):
        plots["against_baseline"] = Plot(None, difference_rows(differences))
    return plots


def result_rows(task: Task, level: Metrics, /, **names: str) -> list[dict[str, Any]]:
    """A row for each measure, with its interval."""
    return [
        {**names, "n": level["n"], "measure": key, "value": level[key]}
        | dict(zip(("lower", "upper"), level["intervals"].get(key, (None, None)), strict=True))
        for key in task.measures
        if key in level
    ]


def difference_rows(differences: Metrics, **names: str) -> list[dict[str, Any]]:
    return [
        {**names, "measure": key, "difference": own["difference"]}
        | {"lower": own["interval"][0], "upper": own["interval"][1], "p_value": own["p_value"]}
        for key, own in differences.items()
    ]


def _of_result(task: Task, metrics: Metrics) -> dict[str, Plot]:
    main = metrics["main_level"]
    levels = {("model", name): metrics[name] for name in ("patient", "slide") if name in metrics}
    overlaid = {"Model": metrics[main]}
    if baseline := metrics.get("mean_pooling_baseline", {}).get(main):
        levels["baseline", main] = overlaid["Baseline"] = baseline
    rows = [
        r
        for (result, by), own in levels.items()
        for r in result_rows(task, own, result=result, level=by)
    ]
    plots = task.curves(overlaid) | task.figures(metrics[main]) | {"results": Plot(None, rows)}
    for number, table in enumerate(task.tables(metrics).values(), 1):
        plots[f"table_{number}"] = Plot(None, list(table))
    if "flow" in metrics:
        plots["flow"] = _flow(metrics["flow"]["counts"], metrics["patients"])
    if "subgroups" in metrics:
        plots["subgroups"] = _subgroups(task, metrics["subgroups"])
    return plots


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
            boxes.append(
                (
                    f"{title}: {left:,}",
                    "\n".join(f"{n:,} {STATUS_WORDS[s]}" for s, n in lost.items()),
                )
            )
    last = f"Slides in the results: {left:,}\nPatients: {patients:,}"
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
            axes.text(
                0.56,
                step - 0.5,
                reasons,
                va="center",
                size="small",
                bbox=frame | {"facecolor": "#f1f2f4"},
            )
    return Plot(axes, [*rows, {"step": "Slides in the results", "left_out": 0, "remaining": left}])


def _subgroups(task: Task, subgroups: Metrics) -> Plot:
    """A forest plot of the main measure. The rows hold every measure."""
    key = task.main_measure()
    groups = [
        (column, name, own)
        for column, by in subgroups.items()
        for name, own in by["groups"].items()
    ]
    rows = [
        r
        for column, name, own in groups
        for r in result_rows(task, own, column=column, subgroup=name)
    ]
    if not (shown := [group for group in groups if group[2].get(key) is not None]):
        return Plot(None, rows)
    axes = new_axes(
        "", f"{task.measures[key]}, with its 95% interval", "", size=(7.5, 0.9 + 0.3 * len(shown))
    )
    for place, (_, _, own) in enumerate(shown):
        axes.plot(own["intervals"].get(key, [own[key]] * 2), [place] * 2, color="C0")
        axes.plot(own[key], place, "s", color="C0")
    names = [
        f"{shortened(column)}: {shortened(name)} ({own['n']:,})" for column, name, own in shown
    ]
    axes.set_yticks(range(len(shown)), names)
    axes.set(ylim=(len(shown) - 0.5, -0.5))
    return Plot(axes, rows)


def _numbers(values: Metrics) -> dict[str, Any]:
    return {key: value for key, value in values.items() if not isinstance(value, dict | list)}


def _sites(task: Task, sites: Metrics) -> Plot:
    key = task.main_measure()
    axes = new_axes("Does the site explain the result?", task.measures[key], "", size=(7.5, 2.2))
    named = {
        "Baseline, sites mixed": sites[f"linear_{key}_sites_mixed"],
        "Baseline, sites kept apart": sites[f"linear_{key}_sites_apart"],
        "The site alone, with no image": sites[f"site_alone_{key}"],
    }
    known = {name: value for name, value in named.items() if value is not None}
    bars = axes.barh(list(known), list(known.values()), color=COLOURS[: len(known)])
    axes.bar_label(bars, fmt="%.3f", padding=3)
    axes.set(xlim=(min([0, *known.values()]) * 1.3, 1.08))
    axes.invert_yaxis()
    return Plot(axes, [{"predictor": name, key: value} for name, value in known.items()])
