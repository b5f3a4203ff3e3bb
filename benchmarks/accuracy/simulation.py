"""Simulated studies whose truth is known: do intervals cover it, and do probabilities add up?"""

import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import patchlight
from benchmarks.common import print_table, remembered
from patchlight.pipeline.evaluation.comparison import paired_differences
from patchlight.store.model_info import Calibration
from patchlight.tasks.classification import Classification
from patchlight.tasks.scoring import LabelledPredictions

STUDIES = 400
# Patients, how many of them are positive, the true AUROC, and the positives' spread of scores.
SETTINGS = ((30, 15, 0.98, 1), (30, 15, 0.8, 1), (30, 6, 0.98, 2), (200, 20, 0.98, 1))
MEASURES = ("auroc", "average_precision", "balanced_accuracy", "sensitivity", "specificity", "ppv")
TASK = Classification("label", ("no", "yes"), "yes")
PREVALENCE, COHORTS = 0.1, 3


def predicted(scores: np.ndarray, labels: np.ndarray) -> LabelledPredictions:
    names = np.arange(len(labels)).astype(str)
    predictions = (TASK.predict(np.array([0, score]), Calibration()) for score in scores)
    return LabelledPredictions(names, names, labels, np.fromiter(predictions, object))


def draw(rng: np.random.Generator, labels: np.ndarray, area: float, spread: float) -> list:
    """Two equally good models' predictions, from normal scores with a correlation of 0.5."""
    gap = stats.norm.ppf(area) * np.hypot(1, spread)
    noise = (rng.normal(size=len(labels)) + rng.normal(size=(2, len(labels)))) / np.sqrt(2)
    return [
        predicted(np.where(labels, gap + spread * draw, draw) - gap / 2, labels) for draw in noise
    ]


def coverage(patients: int, positives: int, area: float, spread: float) -> dict[str, float]:
    rng, labels = np.random.default_rng(0), (np.arange(patients) < positives).astype(int)
    truth = TASK.scoring.measure(draw(rng, labels.repeat(200_000 // patients), area, spread)[0])
    covered = []
    for _ in range(STUDIES):
        results = dict(zip("ab", draw(rng, labels, area, spread), strict=True))
        metrics = {name: TASK.scoring.performance(result) for name, result in results.items()}
        (pair,) = paired_differences(TASK.scoring, results, metrics)
        intervals = metrics["a"].intervals | {"difference": pair.measures["auroc"].interval}
        known = truth | {"difference": 0}
        covered.append({key: low <= known[key] <= high for key, (low, high) in intervals.items()})
    return pd.DataFrame(covered).astype(float).mean().to_dict()


def mean_probability(
    patients: int, signal: float, classes: tuple[str, str], seed: int
) -> list[float]:
    """The AUROC and the mean probability, out of fold and for 400 new patients."""
    rng = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as scratch:
        for part, size in (("old", patients), ("new", 400)):
            (folder := Path(scratch, part)).mkdir()
            labels = (np.arange(size) < PREVALENCE * size).astype(int)
            for index, label in enumerate(labels):
                bag = rng.normal(size=(40, 32)) + 0.3 * rng.normal(size=32)
                bag[:8, :4] += signal * label
                np.save(folder / f"{part}{index}.npy", bag)
            table = {
                "slide": [f"{part}{i}" for i in range(size)],
                "label": np.array(classes)[labels],
            }
            pd.DataFrame(table).to_csv(f"{folder}.csv", index=False)
        home = Path(scratch)
        result = patchlight.train(
            home / "old", labels=home / "old.csv", out=home / "model", workers=1
        )
        patchlight.predict(home / "model", home / "new", out=home / "out", workers=1)
        tables = (pd.read_csv(home / name / "predictions.csv") for name in ("model", "out"))
        return [result.metrics["slide"]["auroc"], *(t[f"p_{classes[1]}"].mean() for t in tables)]


def main() -> None:
    rows = []
    for setting in SETTINGS:
        shares = remembered(f"simulation/coverage {setting}", partial(coverage, *setting))
        rows.append([*setting, *(f"{shares[key]:.3f}" for key in (*MEASURES, "difference"))])
    print_table(["Patients", "Positive", "AUROC", "Spread", *MEASURES, "Paired difference"], rows)
    rows = []
    for study in product((100, 400), (0.6, 1.5), (("normal", "tumor"), ("wild type", "mutant"))):
        runs = [
            remembered(
                f"simulation/prevalence {study} {seed}", partial(mean_probability, *study, seed)
            )
            for seed in range(COHORTS)
        ]
        spans = (f"{min(values):.3f} to {max(values):.3f}" for values in np.transpose(runs))
        rows.append([study[0], study[2][1], *spans])
    print_table(["Patients", "Class", "AUROC", "Mean p, out of fold", "Mean p, new patients"], rows)


if __name__ == "__main__":
    main()
