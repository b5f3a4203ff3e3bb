"""The combined model against the true risks, when the image repeats the age or adds to it."""

import numpy as np
import pytest
from scipy.special import expit

from patchlight.store.model_info import CLINICAL, COMBINED
from patchlight.tasks.base import FOLD_TEMPERATURE_SD, HeldOut
from patchlight.tasks.calibration import softmax
from patchlight.tasks.clinical import fit_clinical, with_covariates
from patchlight.tasks.survival import Survival
from tests.cohorts import task_for

SURVIVAL = Survival("years", ("risk",), details={"time_unit": ("years",), "horizons": ("3y",)})
TRAINED, HELD_OUT, NEW = slice(200), slice(160, 200), slice(200, None)


def errors(kind, added, seed):
    """The mean error of the clinical and of the combined model, in one fold of 300 patients."""
    rng = np.random.default_rng(seed)
    age, hidden, noise = rng.normal(size=(3, 400))
    risk = age + added * hidden
    image = (risk + 0.3 * noise)[:, None]
    if kind == "survival":
        task, truth = SURVIVAL, 1 - np.exp(-3 / 4 * np.exp(risk))
        deaths, ends = rng.exponential(4 * np.exp(-risk)), rng.uniform(0.5, 10, 400)
        targets = np.column_stack([np.minimum(deaths, ends), deaths < ends])
    else:
        task, truth, image = task_for("ab"), expit(risk), image * [-0.5, 0.5]
        targets = 1 * (rng.random(400) < truth)
    bags = [[{"age": 60 + 10 * value}] for value in age]
    held_out = HeldOut(
        image[HELD_OUT], targets[HELD_OUT], 40, FOLD_TEMPERATURE_SD, image[TRAINED].copy
    )
    clinical, combined = fit_clinical(
        task, (bags[TRAINED], targets[TRAINED]), bags[HELD_OUT], held_out
    )
    outputs = with_covariates(clinical, image, bags)
    own = outputs[CLINICAL][TRAINED]
    alone = HeldOut(own, targets[TRAINED], 200, FOLD_TEMPERATURE_SD, own.copy)
    for name, calibrated_on in ((CLINICAL, alone), (COMBINED, combined)):
        calibration = task.calibrate(calibrated_on, targets[TRAINED], 0.9)
        each = [task.predict(row, calibration) for row in outputs[name][NEW]]
        chances = [p.risks["3y"] if p.risks else softmax(p.logits)[1] for p in each]
        yield np.abs(chances - truth[NEW]).mean()


@pytest.mark.parametrize("kind", ["survival", "classification"])
def test_an_image_that_repeats_the_age_costs_little_and_one_that_adds_to_it_gains(kind):
    clinical, combined = np.mean([[*errors(kind, 0, seed)] for seed in range(10)], axis=0)
    assert combined < clinical + 0.015
    clinical, combined = np.mean([[*errors(kind, 1, seed)] for seed in range(10)], axis=0)
    assert combined < 0.6 * clinical
