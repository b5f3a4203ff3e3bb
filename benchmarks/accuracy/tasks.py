"""Survival, regression, grades and biomarkers on TCGA, and a number's map on large bags."""

import sys
from functools import partial
from typing import Any

import h5py
import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score

import patchlight
from benchmarks.accuracy.data import large_bags
from benchmarks.accuracy.large_bags import GEOMETRY
from benchmarks.accuracy.tcga import bag_files
from benchmarks.common import WORK, column, data_folder, print_table, remembered
from patchlight.heatmaps.layers import main_layer
from patchlight.heatmaps.scores import PatchScores
from patchlight.stats.intervals import estimate
from patchlight.store.metrics import Performance

SURVIVAL = {"task": "survival", "target": ["os_days"], "event": "os_event"}
PROLIFERATION = {"task": "regression", "target": ["proliferation"]}
GRADE = {"task": "ordinal", "target": ["grade"], "where": "subtype=CCRCC"}
BIOMARKERS = {"task": "multilabel", "target": ["ER", "PR", "HER2", "TP53", "CDH1"]}
STUDIES: dict[tuple[str, str], dict[str, Any]] = {
    ("kidney", "survival"): SURVIVAL,
    ("breast", "survival"): SURVIVAL,
    ("kidney", "proliferation"): PROLIFERATION,
    ("breast", "proliferation"): PROLIFERATION,
    ("kidney", "grade"): GRADE,
    ("breast", "biomarkers"): BIOMARKERS,
}
MEASURES = {
    "survival": ["c_index"],
    "regression": ["pearson", "interval_coverage"],
    "ordinal": ["spearman", "kappa"],
    "multilabel": ["auroc"],
}
# How each study is run, and with how many seeds.
RUNS = {"sites mixed": 3, "sites apart": 1, "shuffled": 1}


def shuffled(table: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    """The table with each patient's cells in these columns given to another patient."""
    cells = table.groupby("patient")[columns].first().dropna(how="all")
    cells.index = np.random.default_rng(0).permutation(cells.index)
    return table.drop(columns=columns).join(cells, on="patient")


def train(organ: str, target: str, run: str, seed: int) -> dict[str, Any]:
    settings = STUDIES[organ, target] | {"seed": seed, "workers": 1}
    table = pd.read_csv(data_folder() / "tcga" / f"{organ}-targets.csv", dtype=str)
    if run == "shuffled":
        table = shuffled(table, settings["target"] + ["os_event"] * (target == "survival"))
    if run == "sites apart":
        settings |= {"site": "site", "folds_by_site": True}
    out = WORK / "runs" / f"{organ} {target} {run} {seed}"
    return patchlight.train(bag_files(organ), labels=table, out=out, **settings).metrics


def _rows(organ: str, target: str, run: str) -> list[list[object]]:
    runs = [
        remembered(f"tasks/{organ} {target} {run} {seed}", partial(train, organ, target, run, seed))
        for seed in range(RUNS[run])
    ]
    pairs = [(metrics["patient"], metrics["mean_pooling_baseline"]["patient"]) for metrics in runs]
    parts = {target: pairs} | {
        name: [tuple(level["targets"][name] for level in pair) for pair in pairs]
        for name in pairs[0][0].get("targets", ())
    }
    rows = []
    for name, both in parts.items():
        models, baselines = zip(*both, strict=True)
        for key in MEASURES[STUDIES[organ, target]["task"]]:
            first = estimate(Performance.model_validate(models[0]), key)
            model = column(models, key) if len(runs) > 1 else first
            baseline = column(baselines, key) if key in baselines[0] else ""
            rows.append([organ, name, models[0]["n"], key, model, baseline])
    return rows


def _lesion_shares(part: str, slides: int) -> tuple[Any, dict[str, np.ndarray]]:
    folder, shares = large_bags(part, slides, 64, 256) / "features", {}
    for path in sorted(folder.glob("*.h5")):
        with h5py.File(path) as file:
            shares[path.stem] = file["share"][:]
    return folder, shares


def lesion_share_map(seed: int) -> dict[str, float]:
    """A regression on the lesion's share of the slide, and its map on other patients' bags."""
    (cohort, known), (external, truth) = (
        _lesion_shares("train", 100),
        _lesion_shares("external", 60),
    )
    table = pd.DataFrame(
        {"slide": list(known), "label": [shares.mean() for shares in known.values()]}
    )
    out, predicted = (WORK / "runs" / f"lesion share {seed}{end}" for end in ("", " external"))
    patchlight.train(
        cohort, labels=table, out=out, task="regression", seed=seed, heatmaps="none", **GEOMETRY
    )
    patchlight.predict(out, external, out=predicted, heatmaps="none", **GEOMETRY)
    scores = {slide: PatchScores.load(predicted / "scores" / f"{slide}.h5") for slide in truth}
    maps = {slide: main_layer(patches).raw for slide, patches in scores.items()}
    values = [[scores[slide].slide_logits[0], shares.mean()] for slide, shares in truth.items()]
    lesions = {slide: shares >= 0.5 for slide, shares in truth.items()}
    positive = [slide for slide in truth if lesions[slide].any()]
    return {
        "Pearson": np.corrcoef(np.transpose(values))[0, 1],
        "Patch AP": average_precision_score(
            np.concatenate(list(lesions.values())), np.concatenate(list(maps.values()))
        ),
        "Warmest patch in the lesion": np.mean([truth[s][maps[s].argmax()] > 0 for s in positive]),
    }


def main() -> None:
    for run in sys.argv[1:] or [*RUNS, "map"]:
        print(run)
        if run == "map":
            runs = [remembered(f"tasks/map {s}", partial(lesion_share_map, s)) for s in range(2)]
            print_table(list(runs[0]), [[column(runs, figure) for figure in runs[0]]])
        else:
            rows = [row for study in STUDIES for row in _rows(*study, run)]
            print_table(["Organ", "Target", "Patients", "Measure", "Model", "Baseline"], rows)


if __name__ == "__main__":
    main()
