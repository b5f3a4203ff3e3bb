"""The report's figures, as SVG, from the numbers in metrics.json."""

from matplotlib.axes import Axes

from patchlight.tasks.base import Metrics, Task
from patchlight.tasks.plotting import COLOURS, as_svg, new_axes


def draw_figures(task: Task, metrics: Metrics) -> dict[str, str]:
    level = metrics["main_level"]
    baseline = metrics.get("mean_pooling_baseline", {}).get(level)

    def draw() -> dict[str, Axes]:
        sites = {"sites": _sites(task, metrics["sites"])} if "sites" in metrics else {}
        return task.figures(metrics[level], baseline) | sites

    return as_svg(draw)


def _sites(task: Task, sites: Metrics) -> Axes:
    key = task.main_measure()
    axes = new_axes("Does the site explain the result?", task.measures[key], "", size=(7.5, 2.2))
    named = {
        "Mean pooling, sites mixed": sites[f"linear_{key}_sites_mixed"],
        "Mean pooling, sites kept apart": sites[f"linear_{key}_sites_apart"],
        "The site alone, with no image": sites[f"site_alone_{key}"],
    }
    known = {name: value for name, value in named.items() if value is not None}
    bars = axes.barh(list(known), list(known.values()), color=COLOURS[: len(known)])
    axes.bar_label(bars, fmt="%.3f", padding=3)
    axes.axvline(0.5, color="#bbbbbb", linewidth=0.8)
    axes.set(xlim=(0, 1.08))
    axes.invert_yaxis()
    return axes
