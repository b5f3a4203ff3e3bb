"""The figures of a survival study, from the numbers in metrics.json."""

from collections.abc import Mapping
from typing import Any

from patchlight.tasks.base import Metrics, Plot
from patchlight.tasks.intervals import with_interval
from patchlight.tasks.plotting import GREY, new_axes, shortened


def kaplan_meier(level: Metrics, unit: str) -> dict[str, Plot]:
    axes = new_axes("Kaplan-Meier", shortened(unit), "Share with no event", size=(4.6, 4.6))
    ticks, rows, at_risk = level["curves"]["at_risk_times"], [], []
    under: dict[str, Any] = {
        "xycoords": ("data", "axes fraction"),
        "textcoords": "offset points",
        "size": "small",
        "annotation_clip": False,
    }
    axes.annotate("At risk", (0, 0), (-8, -42), ha="right", **under)
    for number, (group, curve) in enumerate(level["curves"]["kaplan_meier"].items()):
        colour, below = "C1" if group == "high" else "C0", -55 - 13 * number
        axes.step(
            curve["time"], curve["survival"], where="post", color=colour, label=f"{group} risk"
        )
        axes.fill_between(
            curve["time"],
            curve["lower"],
            curve["upper"],
            step="post",
            color=colour,
            alpha=0.15,
            linewidth=0,
        )
        axes.annotate(group, (0, 0), (-20, below), ha="right", color=colour, **under)
        for tick, left in zip(ticks, curve["at_risk"], strict=True):
            axes.annotate(f"{left:,}", (tick, 0), (0, below), ha="center", color=colour, **under)
            at_risk.append({"risk_group": group, "time": tick, "at_risk": left})
        columns = ("time", "survival", "lower", "upper")
        points = zip(*(curve[name] for name in columns), strict=True)
        rows += [
            {"risk_group": group, **dict(zip(columns, point, strict=True))} for point in points
        ]
    tests = (
        f"Hazard ratio {with_interval(level, 'hazard_ratio')}\nLog-rank "
        f"{with_interval(level, 'log_rank_p')}"
    )
    axes.legend(loc="lower left", title=tests, title_fontsize="small", alignment="left")
    axes.set(ylim=(0, 1.02), xticks=ticks)
    return {"kaplan_meier": Plot(axes, rows), "at_risk": Plot(None, at_risk)}


def time_dependent_auroc(levels: Mapping[str, Metrics], unit: str) -> Plot:
    axes, rows = new_axes("Time-dependent AUROC", shortened(unit), "AUROC", size=(4.6, 4.6)), []
    axes.axhline(0.5, color=GREY, linewidth=0.8)
    for result, level in levels.items():
        times, areas = level["curves"]["time_dependent_auroc"]
        caption = f" {shortened(result)}: c-index {with_interval(level, 'c_index')}"
        axes.plot(times, areas, "o-", markersize=4, label=caption)
        rows += [
            {"result": result, "time": x, "auroc": y} for x, y in zip(times, areas, strict=True)
        ]
    axes.set(ylim=(0, 1.02))
    axes.legend(loc="lower left")
    return Plot(axes if rows else None, rows)
