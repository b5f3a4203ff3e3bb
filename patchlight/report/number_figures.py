"""The figures of a regression, and of grades."""

from collections.abc import Mapping

import numpy as np

from patchlight.report.plotting import GREY, Plot, new_axes, shortened, table
from patchlight.store.metrics import Performance
from patchlight.tasks.estimates import estimate


def predicted_against_true(results: Mapping[str, Performance], target: str) -> Plot:
    name, rows = shortened(target), []
    axes = new_axes("Predicted against true", f"True {name}", f"Predicted {name}")
    for number, (result, performance) in enumerate(results.items()):
        true, predicted = performance.curves.predicted_against_true
        caption = f" {shortened(result)}: r = {estimate(performance, 'pearson')}"
        alpha = 0.3 if number else 0.6
        axes.scatter(true, predicted, 9, alpha=alpha, lw=0, label=caption, zorder=9 - number)
        rows += table({"true": true, "predicted": predicted}, result=result)
    axes.axline((true[0], true[0]), slope=1, color=GREY, linewidth=0.8)
    axes.set(ylim=max(axes.get_ylim(), axes.get_xlim(), key=np.ptp))
    axes.legend(loc="upper left")
    return Plot(axes, rows)


def residuals(performance: Performance) -> Plot:
    true, predicted = np.array(performance.curves.predicted_against_true)
    axes = new_axes("Errors", "Predicted value", "True minus predicted")
    axes.axhline(0, color=GREY, linewidth=0.8)
    axes.scatter(predicted, true - predicted, 9, alpha=0.6, linewidths=0)
    return Plot(axes, table({"predicted": predicted, "error": true - predicted}))


def score_by_grade(results: Mapping[str, Performance]) -> Plot:
    axes, rows = new_axes("Score by grade", "True grade", "Median score and quartiles"), []
    for number, (result, performance) in enumerate(results.items()):
        grades, by_grade = list(performance.confusion), performance.curves.score_by_grade
        low, median, high = np.transpose(list(by_grade.values()))
        places = [grades.index(grade) + 0.08 * number for grade in by_grade]
        reach = [median - low, high - median]
        axes.errorbar(places, median, reach, fmt="o-", label=f" {shortened(result)}")
        quartiles = {"lower_quartile": low, "median": median, "upper_quartile": high}
        rows += table({"grade": by_grade, **quartiles}, result=result)
    axes.set_xticks(range(len(grades)), map(shortened, grades))
    axes.legend(loc="upper left")
    return Plot(axes, rows)
