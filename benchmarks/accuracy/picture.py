"""The picture of the README: typical OCELOT fields above their out-of-fold heatmaps.

It reads the default model's first run of `benchmarks.accuracy.models ocelot`. The fields are chosen
by a rule and not by eye, so that the picture does not flatter the model.
"""

import sys
from typing import Any

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch
from matplotlib.patheffects import withStroke
from sklearn.metrics import f1_score

import patchlight
from benchmarks.accuracy import ocelot
from benchmarks.common import WORK, data_folder, print_table
from patchlight.atomic import atomic

RUN = WORK / "runs" / "models-ocelot" / "runs" / "ocelot" / "conjunctive" / "seed-0"
PICTURE = WORK.parents[1] / "docs" / "images" / "ocelot.jpg"
CREDIT = "Images and outlines: OCELOT (Ryu et al. 2023, Lunit), CC BY-NC 4.0"
CANCER_FIELDS = 3
# A field with this share of cancer has enough of both kinds of tissue to show a border.
MIXED = (1 / 3, 2 / 3)
# Seven patches fit along a field of 1,024 px. The strip beyond them has no score.
SCORED_PART = (0, 0, 1008, 1008)
DPI = 200
# The layout, in inches.
WIDTH = 8.0
GAP = 0.05
LEFT = 0.27
TOP = 0.27
BOTTOM = 0.58
BAR_HEIGHT = 0.1


def measured_fields() -> pd.DataFrame:
    """The table of fields, with the Dice and the share of hot patches of each one's map."""
    rows = []
    for slide in ocelot.fields().slide:
        scores = patchlight.read_scores(RUN, slide)
        coords = np.column_stack([scores["x"], scores["y"]])
        shares = ocelot.shares_in(slide, coords, scores["footprint_px"][0])
        is_known = ~np.isnan(shares)
        is_hot = scores["p_cancer"][is_known] > 0.5
        dice = f1_score(shares[is_known] >= 0.5, is_hot, zero_division=np.nan)
        rows.append({"dice": dice, "hot_share": is_hot.mean()})
    return ocelot.fields().join(pd.DataFrame(rows))


def median_field(fields: pd.DataFrame, measure: str) -> pd.Series:
    return fields.sort_values([measure, "slide"]).iloc[len(fields) // 2]


def typical_fields(fields: pd.DataFrame) -> list[pd.Series]:
    """A typical mixed field from each of three organs, and a typical cancer-free field.

    The three organs are those with the most mixed fields, other than the cancer-free field's.
    """
    cancer_free = median_field(fields[fields.label == "normal"], "hot_share")
    mixed = fields[fields.cancer_share.between(*MIXED) & (fields.organ != cancer_free.organ)]
    organs = mixed.organ.value_counts().index[:CANCER_FIELDS]
    return [*(median_field(mixed[mixed.organ == organ], "dice") for organ in organs), cancer_free]


def draw(axes: Axes, slide: str, shown: set[str]) -> dict[str, Any]:
    """Draw the product's own figure of a field, with only these parts. Returns all its parts."""
    masks = data_folder() / "ocelot" / "masks"
    patchlight.plot_heatmap(
        RUN, slide, axes, region=SCORED_PART, annotations=masks, annotation_value=["2=cancer"]
    )
    axes.set_title("")
    parts = {artist.get_gid(): artist for artist in axes.get_children() if artist.get_gid()}
    for name, artist in parts.items():
        artist.set_visible(name in shown)
    return parts


def draw_truth(axes: Axes, field: pd.Series) -> None:
    parts = draw(axes, field.slide, {"tissue", "annotations-1"})
    if "annotations-1" in parts:
        # The product's line for small glands would be lost in a picture that is shown this small.
        rim = withStroke(linewidth=2.2, foreground="white")
        parts["annotations-1"].set(linewidth=1.3, path_effects=[rim])
        # In a crowded field, an outline alone does not say on which side the cancer is.
        shaded = PathPatch(parts["annotations-1"].get_path(), color="red", alpha=0.25, linewidth=0)
        axes.add_artist(shaded)
    finding = "no cancer" if field.label == "normal" else "cancer"
    axes.set_title(f"{field.organ.capitalize()}, {finding}", fontsize="medium", pad=4)


def picture(fields: list[pd.Series]) -> Figure:
    side = (WIDTH - LEFT) / len(fields) - GAP
    height = TOP + 2 * side + GAP + BOTTOM
    figure = Figure((WIDTH, height), dpi=DPI)
    grid = {
        "left": LEFT / WIDTH,
        "right": 1 - GAP / WIDTH,
        "top": 1 - TOP / height,
        "bottom": BOTTOM / height,
        "wspace": GAP / side,
        "hspace": GAP / side,
    }
    above, below = figure.subplots(2, len(fields), gridspec_kw=grid)
    maps = []
    for column, field in enumerate(fields):
        draw_truth(above[column], field)
        maps.append(draw(below[column], field.slide, {"tissue", "map", "unscored"}))
    above[0].set_ylabel("Pathologists' outline")
    below[0].set_ylabel("patchlight's heatmap")

    # All maps have the same colours and scale, so one key serves them all.
    maps[-1]["scale-bar"].set_visible(True)
    bar = maps[0]["colour-bar"]
    bar.set(visible=True, axes_locator=None)
    bar_bottom = BOTTOM - GAP - BAR_HEIGHT
    bar.set_position((grid["left"], bar_bottom / height, side / WIDTH, BAR_HEIGHT / height))
    figure.text(grid["right"], GAP / height, CREDIT, ha="right", va="bottom", size="small")
    return figure


def main() -> None:
    if not (RUN / "predictions.csv").exists():
        sys.exit("Run 'python -m benchmarks.accuracy.models ocelot' first.")
    fields = typical_fields(measured_fields())
    with matplotlib.style.context("default"), atomic(PICTURE) as private:
        picture(fields).savefig(private, format="jpg", pil_kwargs={"quality": 72, "optimize": True})
    print_table(
        ["Field", "Organ", "Label", "Dice", "Hot patches"],
        ([f.slide, f.organ, f.label, f"{f.dice:.2f}", f"{f.hot_share:.0%}"] for f in fields),
    )


if __name__ == "__main__":
    main()
