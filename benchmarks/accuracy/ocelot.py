"""OCELOT: real fields from 26 hospital codes through `patchlight run`, from pixels to report."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image
from sklearn.metrics import average_precision_score, f1_score

import patchlight
from benchmarks.common import WORK, column, data_folder, print_table, remembered

SEEDS = 3
FOLDS: dict[str, dict[str, Any]] = {
    "by patient": {},
    "by hospital": {"site": "site", "folds_by_site": True},
}
NO_CANCER, CANCER = 1, 2


def extracted() -> Path:
    """The output folder of `run` with no option, whose features serve every other training."""
    ocelot, out = data_folder() / "ocelot", WORK / "runs" / "ocelot by patient 0"
    patchlight.run(ocelot / "images", labels=ocelot / "labels.csv", out=out)
    return out


def cancer_shares(slide: str, coords: NDArray, side_px: int) -> NDArray[np.float64]:
    """The share of each patch's known pixels that is cancer, or NaN if none is known."""
    mask = np.asarray(Image.open(data_folder() / "ocelot" / "masks" / f"{slide}.png"))
    squares = [mask[max(y, 0) : y + side_px, max(x, 0) : x + side_px] for x, y in coords]
    cancer, other = np.transpose([[np.sum(s == CANCER), np.sum(s == NO_CANCER)] for s in squares])
    return cancer / np.where(cancer + other, cancer + other, np.nan)


def patch_figures(folder: Path) -> dict[str, float]:
    fields = []
    for row in pd.read_csv(folder / "predictions.csv").itertuples():
        patches = pd.DataFrame(patchlight.read_scores(folder, row.slide))
        shares = cancer_shares(row.slide, patches[["x", "y"]].to_numpy(), patches.footprint_px[0])
        fields.append(patches.assign(share=shares, label=row.label))
    known = pd.concat(fields).dropna(subset="share")
    is_cancer, is_hot = known.share >= 0.5, known.p_cancer > 0.5
    return {
        "Patch AP": average_precision_score(is_cancer, known.p_cancer),
        "Dice": f1_score(is_cancer, is_hot),
        "Hot in cancer-free fields": is_hot[known.label != "cancer"].mean(),
    }


def measure(folds: str, seed: int) -> dict[str, float]:
    labels, out = data_folder() / "ocelot" / "labels.csv", WORK / "runs" / f"ocelot {folds} {seed}"
    settings = FOLDS[folds] | {"seed": seed, "workers": 1}
    metrics = patchlight.train(extracted(), labels=labels, out=out, **settings).metrics
    return {
        "Slide AUROC": metrics["slide"]["auroc"],
        "Mean pooling": metrics["mean_pooling_baseline"]["slide"]["auroc"],
        **patch_figures(out),
    }


def main() -> None:
    rows = []
    for folds in FOLDS:
        runs = [remembered(f"ocelot/{folds} {s}", partial(measure, folds, s)) for s in range(SEEDS)]
        rows.append([folds, *(column(runs, figure) for figure in runs[0])])
    print_table(["Folds", *runs[0]], rows)


if __name__ == "__main__":
    main()
