"""The figures of a survival study."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from patchlight.report.plotting import GREY, Plot, new_axes, shortened, table
from patchlight.store.metrics import Performance
from patchlight.tasks.estimates import estimate

_UNDER_THE_AXIS: dict[str, Any] = {
    "xycoords": ("data", "axes fraction"),
    "textcoords": "offset points",
    "size": "small",
    "annotation_clip": False,
}


def kaplan_meier(performance: Performance, target: str, title: str) -> dict[str, Plot]:
    axes, unit = _over_time(performance, target, title, "Share with no event")
    times, rows, at_risk = performance.curves.at_risk_times, [], []
    ticks = np.divide(times, unit)
    axes.annotate("At risk", (0, 0), (-8, -42), ha="right", **_UNDER_THE_AXIS)
    for number, (group, curve) in enumerate(performance.curves.kaplan_meier.items()):
        colour, below, steps = (
            "C1" if group == "high" else "C0",
            -55 - 13 * number,
            np.divide(curve.time, unit),
        )
        axes.step(steps, curve.survival, where="post", color=colour, label=f"{group} risk")
        axes.fill_between(
            steps, curve.lower, curve.upper, step="post", color=colour, alpha=0.15, lw=0
        )
        heights = np.take(curve.survival, np.searchsorted(curve.time, curve.censored, "right") - 1)
        axes.plot(np.divide(curve.censored, unit), heights, "|", color=colour, ms=5, mew=0.6)
        axes.annotate(group, (0, 0), (-20, below), ha="right", c=colour, **_UNDER_THE_AXIS)
        for tick, n in zip(ticks, curve.at_risk, strict=True):
            axes.annotate(f"{n:,}", (tick, 0), (0, below), ha="center", c=colour, **_UNDER_THE_AXIS)
        at_risk += table({"time": times, "at_risk": curve.at_risk}, risk_group=group)
        rows += table(curve.model_dump(exclude={"at_risk", "censored"}), risk_group=group)
    ratio, test = (estimate(performance, key) for key in ("hazard_ratio", "log_rank_p"))
    title = f"Hazard ratio {ratio}\nLog-rank {test}"
    axes.legend(loc="lower left", title=title, title_fontsize="small", alignment="left")
    axes.set(ylim=(0, 1.02), xticks=ticks)
    return {"kaplan_meier": Plot(axes, rows), "at_risk": Plot(None, at_risk)}


def time_dependent_auroc(results: Mapping[str, Performance], target: str) -> Plot:
    axes, unit = _over_time(next(iter(results.values())), target, "Time-dependent AUROC", "AUROC")
    rows = []
    axes.axhline(0.5, color=GREY, linewidth=0.8)
    for result, performance in results.items():
        times, areas = performance.curves.time_dependent_auroc
        caption = f" {shortened(result)}: c-index {estimate(performance, 'c_index')}"
        axes.plot(np.divide(times, unit), areas, "o-", markersize=4, label=caption)
        rows += table({"time": times, "auroc": areas}, result=result)
    axes.set(ylim=(0, 1.02))
    axes.legend(loc="lower left")
    return Plot(axes if rows else None, rows)


def calibration(at_horizon: Performance, horizon: str) -> Plot:
    expected, observed, lower, upper, sizes = np.array(at_horizon.curves.risk_calibration)
    axes = new_axes(
        f"Calibration at {horizon}",
        "Predicted risk, in groups of even size",
        "Observed risk",
        size=(4.6, 4.6),
    )
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.8)
    axes.errorbar(expected, observed, np.abs([observed - lower, upper - observed]), fmt="o-", lw=1)
    ends = (-0.01, min(1.1 * max(*expected, *upper), 1) + 0.01)
    axes.set(xlim=ends, ylim=ends)
    columns = {"expected": expected, "observed": observed, "lower": lower, "upper": upper}
    return Plot(axes, table(columns | {"n": sizes.astype(int)}))


def _over_time(performance: Performance, target: str, title: str, y: str) -> tuple[Axes, float]:
    """Axes in years if the times' unit is known, and what a time is divided by for them."""
    unit = performance.curves.times_in_a_year
    return new_axes(
        title, f"Years ({shortened(target)})" if unit else shortened(target), y, size=(4.6, 4.6)
    ), unit or 1
