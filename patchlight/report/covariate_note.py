"""A line on a figure of a combined model. A figure is copied into a paper without the report."""

import textwrap
from collections.abc import Mapping, Sequence

from patchlight.report.plotting import Plot, shortened
from patchlight.text import listing

LETTERS_IN_A_LINE = 56


def name_covariates(plots: Mapping[str, Plot], covariates: Sequence[str]) -> None:
    """Say at the top of each figure that these columns are in its predictions, if any are."""
    if not covariates:
        return
    columns = listing(map(shortened, covariates), 20)
    for name, plot in plots.items():
        if plot.axes is None:
            continue
        subject = "risk groups" if name.startswith("kaplan_meier") else "predictions"
        note = f"The {subject} combine the image with {columns}."
        plot.axes.figure.suptitle(textwrap.fill(note, LETTERS_IN_A_LINE), size="small")
