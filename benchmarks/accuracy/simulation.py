"""Simulated studies whose truth is known: do intervals cover it, and do probabilities add up?"""

import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

import patchlight
from benchmarks.common import print_table, remembered
from patchlight.store.predictions import BagPrediction
from patchlight.tasks.classification import Classification
from patchlight.tasks.scoring import LabelledPredictions

STUDIES, TRUE_AUROC = 1000, 0.85
# Patients, the fewest and most slides of one, their correlation, and whether they share a label.
SETTINGS = (
    *((patients, (1, 1), 0, True) for patients in (16, 50, 200)),
    *product((16, 50), ((5, 5), (20, 20), (1, 20)), (0, 0.5, 1), [True]),
    *product([16], [(1, 20)], (0, 0.5, 1), [False]),
    (200, (1, 20), 0.5, True),
)
MEASURES = ("auroc", "sensitivity", "balanced_accuracy")
TASK = Classification("label", ("no", "yes"), "yes")
PREVALENCE, COHORTS = 0.1, 3


def draw(
    rng: np.random.Generator,
    patients: int,
    slides: tuple[int, int],
    correlation: float,
    is_shared: bool,
) -> LabelledPredictions:
    """Normal scores, of which a patient's slides share a part."""
    patient = np.arange(patients).repeat(rng.integers(slides[0], slides[1] + 1, patients))
    labels = patient % 2 if is_shared else rng.integers(2, size=len(patient))
    scores = np.sqrt(correlation) * rng.normal(size=patients)[patient]
    scores += np.sqrt(1 - correlation) * rng.normal(size=len(patient))
    scores += np.sqrt(2) * stats.norm.ppf(TRUE_AUROC) * (labels - 0.5)
    calls = (BagPrediction(logits=(0, s), prediction=TASK.outputs[s > 0]) for s in scores.tolist())
    return LabelledPredictions(patient, patient, labels, np.fromiter(calls, object))


def coverage(*setting: Any) -> dict[str, list[float]]:
    """How often each interval holds the truth, and its width over that of exact coverage.

    That is the width of one interval for all studies, around their estimates, which holds the truth
    in 95% of them.
    """
    rng, right = np.random.default_rng(0), stats.norm.cdf(stats.norm.ppf(TRUE_AUROC) / np.sqrt(2))
    studies = [
        TASK.scoring.estimates(draw(rng, *setting))
        for _ in range(STUDIES // (1 + (setting[0] > 50)))
    ]
    found = {}
    for key, truth in zip(MEASURES, (TRUE_AUROC, right, right), strict=True):
        low, high = np.transpose([study.intervals[key] for study in studies])
        needed = 2 * np.quantile([abs(study.measures[key] - truth) for study in studies], 0.95)
        found[key] = [np.mean((low <= truth) & (truth <= high)), np.mean(high - low) / needed]
    return found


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
    found = {s: remembered(f"simulation/clustered {s}", partial(coverage, *s)) for s in SETTINGS}
    rows = []
    for patients, key in product((16, 50, 200), MEASURES):
        covered, widths = np.transpose([found[s][key] for s in SETTINGS if s[0] == patients])
        spans = ("{:.3f} to {:.3f}".format(*np.sort(covered)[[0, -1]]), f"{widths.max():.2f}")
        rows.append([patients, len(covered), key, *spans])
    print_table(["Patients", "Settings", "Measure", "Coverage", "Width at most"], rows)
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
