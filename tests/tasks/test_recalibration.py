"""Which parts of a classifier's calibration a lab's slides change."""

import numpy as np
import pytest

from patchlight.store.model_info import Calibration
from patchlight.tasks.calibration import (
    Sample,
    moved_to,
    rescaled,
    sets_fall_short,
    softmax,
    with_prevalence,
    with_sets,
)

SHARES = np.array([0.82, 0.18])
OWN = with_prevalence(Calibration(offset=tuple(np.log(SHARES)), threshold=0.18), SHARES)


def sample(negatives, positives, seed=0, shift=0, scale=1):
    """With no shift and a scale of 1, the outputs are the true log likelihood ratios."""
    labels = np.repeat([0, 1], [negatives, positives])
    odds = 1.5 * np.random.default_rng(seed).normal(1.5 * (labels - 0.5)) * scale + shift
    return Sample(np.column_stack([-odds, odds]) / 2, labels, np.arange(len(labels)))


def chances(calibration, new):
    return softmax(calibration.apply(new.outputs))[:, 1]


@pytest.mark.parametrize("sizes", [(5, 5), (3, 20), (40, 40)])
def test_slides_of_the_same_population_change_nothing_whatever_their_shares(sizes):
    fits = [rescaled(OWN, sample(*sizes, seed), sum(sizes) >= 30) for seed in range(40)]
    assert sum(fit != OWN for fit in fits) <= 1


def test_one_wrong_label_changes_nothing():
    few = sample(5, 5)
    few.outputs[0] = -15, 15
    assert rescaled(OWN, few, False) == OWN


@pytest.mark.parametrize(("shift", "scale", "size"), [(4, 1, 10), (-20, 1, 10), (0, 3, 100)])
def test_a_shift_is_undone_at_the_training_prevalence(shift, scale, size):
    fitted = rescaled(OWN, sample(size, size, 0, shift, scale), size > 15)
    truth = chances(OWN, sample(820, 180, 1))
    assert np.abs(chances(fitted, sample(820, 180, 1, shift, scale)) - truth).mean() < 0.06
    assert fitted.temperature == pytest.approx(scale, rel=0.3)
    assert fitted.threshold == OWN.threshold


def test_another_prevalence_moves_the_probabilities_and_no_prediction():
    moved, new = moved_to(OWN, np.array([0.4, 0.6])), sample(2000, 3000)
    assert chances(moved, new).mean() == pytest.approx(0.6, abs=0.01)
    assert ((chances(moved, new) > moved.threshold) == (chances(OWN, new) > 0.18)).all()


def test_sets_cover_at_the_models_prevalence_and_are_found_to_fall_short_in_a_shifted_lab():
    fitted, new = with_sets(OWN, sample(500, 500), 0.9), sample(4100, 900, 1)
    of_truth = np.where(new.labels, chances(fitted, new), 1 - chances(fitted, new))
    assert np.mean(of_truth >= fitted.least_probability) == pytest.approx(0.9, abs=0.02)
    assert not sets_fall_short(fitted, sample(40, 40, 2), 0.9)
    assert sets_fall_short(fitted, sample(40, 40, 2, shift=3), 0.9)
