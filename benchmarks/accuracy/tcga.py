"""TCGA breast and kidney through `patchlight train`: accuracy, calibration and sites."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import patchlight
from benchmarks.common import WORK, data_folder, print_table, remembered, spread
from patchlight.atomic import atomic

ORGANS = ("breast", "kidney")
BREAST_TARGETS = ("ER", "TP53", "CDH1")
RUNS: dict[str, dict[str, Any]] = {
    "conjunctive": {},
    "conjunctive, sites apart": {"folds_by_site": True},
}


def bag_files(organ: str) -> Path:
    folder = WORK / "features" / organ
    if not folder.exists():
        arrays = dict(np.load(data_folder() / "tcga" / f"{organ}.npz"))
        with atomic(folder) as private:
            private.mkdir()
            for row, slide in enumerate(
                pd.read_csv(data_folder() / "tcga" / f"{organ}.csv").slide_id
            ):
                np.save(private / f"{slide}.npy", arrays["X"][arrays["bag"] == row])
    return folder


def train(organ: str, name: str) -> dict[str, Any]:
    out, labels = WORK / "runs" / f"{organ}-{name}", data_folder() / "tcga" / f"{organ}.csv"
    settings = {"site": "site", "workers": 1, **RUNS[name]}
    return patchlight.train(bag_files(organ), labels=labels, out=out, **settings).metrics


def train_target(target: str) -> dict[str, Any]:
    out, labels = WORK / "runs" / f"breast-{target}", data_folder() / "tcga" / "breast-targets.csv"
    return patchlight.train(
        bag_files("breast"), labels=labels, target=target, out=out, workers=1
    ).metrics


def _target_row(target: str) -> list[object]:
    metrics = remembered(f"tcga/breast {target}", partial(train_target, target))
    auroc_with_interval, _, baseline = _figures(metrics)
    return [target, metrics["patient"]["n"], auroc_with_interval, baseline]


def _figures(metrics: dict[str, Any]) -> list[str]:
    level, baseline = metrics["patient"], metrics["mean_pooling_baseline"]["patient"]
    return [
        "{:.3f} ({:.3f} to {:.3f})".format(level["auroc"], *level["intervals"]["auroc"]),
        spread(value for value in metrics["fold_auroc"].values() if value is not None),
        f"{baseline['auroc']:.3f}",
    ]


def _calibration_row(metrics: dict[str, Any]) -> list[str]:
    figures = ("calibration_error", "set_coverage", "single_class_sets")
    values = [
        *(metrics["patient"].get(name, np.nan) for name in figures),
        metrics["unlike_training_share"],
    ]
    return [spread([value]) for value in (*values, metrics["sites"]["site_alone_auroc"])]


def main() -> None:
    print_table(
        ["Breast target", "Patients", "AUROC", "Mean pooling"], map(_target_row, BREAST_TARGETS)
    )
    found = {
        (o, n): remembered(f"tcga/{o} {n}", partial(train, o, n)) for n in RUNS for o in ORGANS
    }
    header = ["Organ", "Model", "AUROC", "By fold", "Mean pooling"]
    print_table(header, ([*key, *_figures(found[key])] for key in sorted(found)))
    header = [
        "Organ",
        "Model",
        "Calibration error",
        "Coverage",
        "One-class sets",
        "Flagged",
        "Site alone",
    ]
    print_table(header, ([*key, *_calibration_row(found[key])] for key in sorted(found)))


if __name__ == "__main__":
    main()
