"""95% intervals from resampling patients."""

import math
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

RESAMPLES = 1000
INTERVAL = (2.5, 97.5)


def resampled_intervals(
    patients: NDArray, measure: Callable[[NDArray], Mapping[str, float]]
) -> dict[str, list[float]]:
    """Intervals of what `measure` gives for some rows. A patient's rows are drawn together."""
    names, patient_of = np.unique(patients, return_inverse=True)
    rng, rows = np.random.default_rng(0), np.arange(len(patient_of))
    samples = []
    for _ in range(RESAMPLES):
        times = np.bincount(rng.integers(len(names), size=len(names)), minlength=len(names))
        samples.append(measure(rows.repeat(times[patient_of])))
    known = {name: [s[name] for s in samples if not math.isnan(s[name])] for name in samples[0]}
    return {name: np.percentile(own, INTERVAL).tolist() for name, own in known.items() if own}


def json_number(value: float) -> float | None:
    return None if math.isnan(value) else value
