from collections import Counter

import numpy as np
import pytest
from hypothesis import given, strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score

from patchlight.folds import assign_folds
from patchlight.pipeline.prediction.novelty import fit_novelty
from patchlight.stats.classes import (
    auroc,
    average_precision,
    calibration_error,
)
from patchlight.store.model_info import Calibration
from patchlight.tasks.calibration import TEMPERATURES, softmax
from patchlight.tasks.scoring import LabelledPredictions
from tests.cohorts import calibrated, task_for


def sample(count, classes=2, seed=0):
    """Logits, and labels drawn from them, so that they are perfectly calibrated."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 1.5, (count, classes))
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


@pytest.mark.parametrize("classes", [2, 3])
def test_figures_are_scikit_learns_also_with_ties(classes):
    logits, labels = sample(200, classes)
    p = softmax(logits.round())
    assert auroc(labels, p) == pytest.approx(
        roc_auc_score(labels, p[:, 1] if classes == 2 else p, multi_class="ovr")
    )
    assert average_precision(labels == 1, p[:, 1]) == pytest.approx(
        average_precision_score(labels == 1, p[:, 1])
    )


def test_more_slides_of_the_same_patients_do_not_narrow_an_interval():
    logits, labels = sample(40)
    names, task = np.arange(40).astype(str), task_for("ab")
    predictions = np.fromiter((task.predict(row, Calibration()) for row in logits), object)
    cases = LabelledPredictions(names, names, labels, predictions)
    repeated = task.scoring.performance(cases.select(np.arange(40).repeat(9)))
    assert repeated.intervals["auroc"] == pytest.approx(
        task.scoring.performance(cases).intervals["auroc"]
    )
    assert task.scoring.performance(cases.select(labels == 0)).measures["auroc"] is None


def test_a_temperature_undoes_overconfidence_and_sets_reach_their_coverage():
    (logits, labels), (new, truth) = sample(2000, 3), sample(2000, 3, seed=1)
    fitted = calibrated(3 * logits, labels)
    calls = [task_for("abc").predict(3 * row, fitted) for row in new]
    assert fitted.temperature == pytest.approx(3, rel=0.1)
    assert (
        calibration_error(truth, softmax([call.logits for call in calls]))
        < 0.04
        < calibration_error(truth, softmax(3 * new))
    )
    assert np.mean(
        ["abc"[label] in call.prediction_set for call, label in zip(calls, truth, strict=True)]
    ) == pytest.approx(0.9, abs=0.025)
    assert calibrated(100 * logits, labels).temperature == pytest.approx(TEMPERATURES[1], rel=0.01)
    assert (calibrated(100 * logits, labels).is_at_limit, fitted.is_at_limit) == (True, False)


def test_the_offset_undoes_a_shifted_score():
    logits, labels = sample(2000)
    fitted = calibrated(logits + np.array([0, 1.5]), labels)
    assert (np.diff(fitted.offset).item(), fitted.threshold) == pytest.approx((-1.5, 0.5), abs=0.1)


def test_three_wrong_labels_do_not_drag_the_threshold_past_small_lesions():
    rng, truth = np.random.default_rng(0), np.arange(2100) % 2
    odds = np.where(truth, rng.uniform(-1.5, 5, 2100), rng.normal(-3.5, 0.4, 2100))
    logits, labels = np.column_stack([-odds, odds]) / 2, truth[:100].copy()
    labels[np.argsort(odds[:100])[-3:]] = 0
    fitted = calibrated(logits[:100], labels)
    is_called = softmax(fitted.apply(logits[100:]))[:, 1] >= fitted.threshold
    assert np.mean(is_called != truth[100:]) < 0.02


def test_too_few_patients_or_no_errors_give_no_temperature_and_no_set():
    logits, labels = sample(100)
    for fitted, said in (
        (calibrated(logits[:9], labels[:9]), "too few"),
        (calibrated(logits, logits.argmax(1)), "wrongly"),
    ):
        assert (fitted.temperature, task_for("ab").predict(logits[0], fitted).prediction_set) == (
            1,
            None,
        )
        assert said in fitted.why_not


def test_novelty_flags_a_shift_and_under_one_in_a_hundred_of_its_own_kind():
    rng = np.random.default_rng(0)
    means = rng.normal(size=(600, 5)) @ rng.normal(size=(5, 64)) + 0.3 * rng.normal(size=(600, 64))
    meter = fit_novelty(means[:100], [str(i) for i in range(100)], seed=0)
    assert np.mean(meter.novelty(means[100:]) > 1) < 0.01
    assert np.mean(meter.novelty(means[100:] + 0.6 * rng.normal(size=64)) > 1) > 0.95


@given(st.lists(st.integers(1, 25), min_size=2, max_size=4), st.integers(2, 6), st.integers(0, 9))
def test_each_class_is_spread_evenly_over_the_folds(sizes, folds, seed):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    fold_of = assign_folds([str(i) for i in range(len(labels))], labels.tolist(), folds, seed)
    for label in range(len(sizes)):
        counts = Counter(fold_of[labels == label])
        assert np.ptp([counts[fold] for fold in range(folds)]) <= 1


@pytest.mark.parametrize(
    ("negative", "positive"),
    [
        ("normal", "tumor"),
        ("normal_tissue", "lesion"),
        ("0", "1"),
        ("None", "Macro"),
        ("MSS", "MSIH"),
        ("HER2-", "HER2+"),
        ("no", "yes"),
    ],
)
def test_the_positive_class_is_told_by_its_name_before_its_rarity(negative, positive):
    assert task_for([negative, positive, positive]).outputs == (negative, positive)
