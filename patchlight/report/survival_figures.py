"""The figures of a survival study."""

from collections.abc import Mapping
from typing import Any

from patchlight.report.plotting import GREY, Plot, new_axes, shortened, table
from patchlight.store.metrics import Performance
from patchlight.tasks.estimates import estimate

_UNDER_THE_AXIS: dict[str, Any] = {
    "xycoords": ("data", "axes fraction"),
    "textcoords": "offset points",
    "size": "small",
    "annotation_clip": False,
}


def kaplan_meier(performance: Performance, unit: str) -> dict[str, Plot]:
    axes = new_axes("Kaplan-Meier", shortened(unit), "Share with no event", size=(4.6, 4.6))
    ticks, rows, at_risk = performance.curves.at_risk_times, [], []
    axes.annotate("At risk", (0, 0), (-8, -42), ha="right", **_UNDER_THE_AXIS)
    for number, (group, curve) in enumerate(performance.curves.kaplan_meier.items()):
        colour, below = "C1" if group == "high" else "C0", -55 - 13 * number
        axes.step(curve.time, curve.survival, where="post", color=colour, label=f"{group} risk")
        band = curve.time, curve.lower, curve.upper
        axes.fill_between(*band, step="post", color=colour, alpha=0.15, linewidth=0)
        axes.annotate(group, (0, 0), (-20, below), ha="right", c=colour, **_UNDER_THE_AXIS)
        for tick, n in zip(ticks, curve.at_risk, strict=True):
            axes.annotate(f"{n:,}", (tick, 0), (0, below), ha="center", c=colour, **_UNDER_THE_AXIS)
        at_risk += table({"time": ticks, "at_risk": curve.at_risk}, risk_group=group)
        rows += table(curve.model_dump(exclude={"at_risk"}), risk_group=group)
    ratio, test = (estimate(performance, key) for key in ("hazard_ratio", "log_rank_p"))
    title = f"Hazard ratio {ratio}\nLog-rank {test}"
    axes.legend(loc="lower left", title=title, title_fontsize="small", alignment="left")
    axes.set(ylim=(0, 1.02), xticks=ticks)
    return {"kaplan_meier": Plot(axes, rows), "at_risk": Plot(None, at_risk)}


def time_dependent_auroc(results: Mapping[str, Performance], unit: str) -> Plot:
    axes, rows = new_axes("Time-dependent AUROC", shortened(unit), "AUROC", size=(4.6, 4.6)), []
    axes.axhline(0.5, color=GREY, linewidth=0.8)
    for result, performance in results.items():
        times, areas = performance.curves.time_dependent_auroc
        caption = f" {shortened(result)}: c-index {estimate(performance, 'c_index')}"
        axes.plot(times, areas, "o-", markersize=4, label=caption)
        rows += table({"time": times, "auroc": areas}, result=result)
    axes.set(ylim=(0, 1.02))
    axes.legend(loc="lower left")
    return Plot(axes if rows else None, rows)
