"""Intervals that are as wide as the data make them, and probabilities that add up."""

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.contingency_tables import mcnemar

import patchlight
from patchlight.pipeline.compare import paired_differences
from patchlight.store.model_info import Calibration
from patchlight.tasks.scoring import LabelledPredictions
from tests.cohorts import calibrated, read_csv, task_for, write_csv

TASK = task_for(["normal", "tumor"])


def cases(scores, labels, task=TASK, patients=None):
    names = np.arange(len(labels)).astype(str)
    logits = scores if np.ndim(scores) == 2 else np.column_stack([0 * scores, scores])
    predictions = np.fromiter((task.predict(row, Calibration()) for row in logits), object)
    return LabelledPredictions(
        names, names if patients is None else patients, np.array(labels), predictions
    )


def test_thirty_of_thirty_has_wilsons_interval_and_no_figure_is_certain():
    labels = np.repeat([0, 1], 30)
    intervals = TASK.scoring.performance(cases(4.0 * labels - 2, labels)).intervals
    assert intervals["sensitivity"] == pytest.approx([0.8865, 1], abs=5e-4)
    assert intervals.keys() >= {"auroc", "average_precision", "balanced_accuracy", "ppv", "npv"}
    del intervals["tests_saved"]
    assert all(low < 0.95 and high == 1 for low, high in intervals.values())


def test_predictive_values_and_their_intervals_are_scipys():
    labels, called = (
        np.repeat([1, 1, 0, 0], [8, 2, 5, 25]),
        np.repeat([1, -1, 1, -1], [8, 2, 5, 25]),
    )
    metrics = TASK.scoring.performance(cases(called, labels))
    for key, (hits, size) in {"ppv": (8, 13), "npv": (25, 27)}.items():
        assert metrics.measures[key] == pytest.approx(hits / size)
        assert metrics.intervals[key] == pytest.approx(
            stats.binomtest(hits, size).proportion_ci(method="wilson")
        )


def test_a_class_of_one_patient_gives_no_sure_figure():
    task, labels = task_for("abc"), np.repeat([0, 1, 2], [30, 30, 1])
    logits = 3 * np.eye(3)[labels]
    logits[-1] = [3, 0, -9]
    metrics = task.scoring.performance(cases(logits, labels, task))
    assert metrics.measures["balanced_accuracy"] == pytest.approx(2 / 3)
    assert metrics.intervals["balanced_accuracy"][1] < 1
    assert np.diff(metrics.intervals["auroc"]) > 0.3


@pytest.mark.parametrize("area", [0.8, 0.98])
def test_the_aurocs_interval_covers_the_truth_at_thirty_patients(area):
    rng, labels, covered = np.random.default_rng(0), np.arange(30) % 2, []
    for _ in range(120):
        scores = rng.normal(size=30) + labels * stats.norm.ppf(area) * 2**0.5
        low, high = TASK.scoring.estimates(cases(scores, labels)).intervals["auroc"]
        covered.append(low <= area <= high)
    assert np.mean(covered) >= 0.92


@pytest.mark.parametrize("correlation", [0, 0.5, 1])
def test_intervals_are_as_wide_as_a_patients_slides_are_alike(correlation):
    rng, patients = np.random.default_rng(0), np.arange(30).repeat(6)
    labels, gap = patients % 2, stats.norm.ppf(0.8) * 2**0.5
    truth, found = {"auroc": 0.8, "sensitivity": stats.norm.cdf(gap / 2)}, []
    for _ in range(100):
        noise = correlation**0.5 * rng.normal(size=30)[patients]
        noise += (1 - correlation) ** 0.5 * rng.normal(size=len(labels))
        rows = cases(noise + gap * (labels - 0.5), labels, patients=patients.astype(str))
        found.append(TASK.scoring.estimates(rows))
    for key, value in truth.items():
        low, high = np.transpose([result.intervals[key] for result in found])
        needed = 2 * 1.96 * np.std([result.measures[key] for result in found])
        assert np.mean((low <= value) & (value <= high)) >= 0.9
        assert np.mean(high - low) < 1.3 * needed


def test_the_aurocs_standard_error_is_delongs():
    rng, labels = np.random.default_rng(0), (np.arange(90) < 30).astype(int)
    scores = rng.normal(size=90) + labels
    wins = scores[:30, None] > scores[30:]
    variance = wins.mean(axis=1).var(ddof=1) / 30 + wins.mean(axis=0).var(ddof=1) / 60
    deviations = TASK.scoring.jackknife(cases(scores, labels)).deviations("auroc")
    assert np.square(deviations).sum() == pytest.approx(variance)


def gap_in_accuracy(wrong, other_wrong, patients=None):
    labels = np.arange(100) % 2
    results = {
        name: cases(
            (2.0 * labels - 1) * np.where(np.isin(range(100), rows), -1, 1),
            labels,
            patients=patients,
        )
        for name, rows in (("a", wrong), ("b", other_wrong))
    }
    metrics = {name: TASK.scoring.estimates(result) for name, result in results.items()}
    return paired_differences(TASK.scoring, results, metrics)[0].measures


@pytest.mark.parametrize(("gained", "lost"), [(4, 0), (12, 3), (5, 5)])
def test_calls_are_compared_by_mcnemars_exact_test(gained, lost):
    found = gap_in_accuracy([99, *range(lost)], [99, *range(50, 50 + gained)])
    expected = mcnemar([[0, gained], [lost, 0]], exact=True).pvalue
    for key in ("accuracy", "balanced_accuracy"):
        assert found[key].p_value == pytest.approx(expected)
        assert (found[key].interval[0] > 0) == (expected < 0.05)


def test_ten_gained_slides_of_one_patient_are_one_gain():
    assert (
        gap_in_accuracy([], range(10), (np.arange(100) // 10).astype(str))["accuracy"].p_value == 1
    )


def test_a_paired_difference_is_surer_than_two_intervals_and_finds_no_gap_between_twins():
    rng, labels = np.random.default_rng(0), np.arange(300) % 2
    noise = rng.normal(size=300)
    results = {"good": cases(noise + 1.2 * labels, labels), "poor": cases(noise + labels, labels)}
    results["twin"] = results["good"]
    metrics = {name: TASK.scoring.performance(result) for name, result in results.items()}
    better, same, _ = (
        pair.measures["auroc"] for pair in paired_differences(TASK.scoring, results, metrics)
    )
    assert metrics["good"].intervals["auroc"][0] < metrics["poor"].measures["auroc"]
    assert better.interval[0] > 0
    assert better.p_value < 0.05
    assert (same.difference, same.interval, same.p_value) == (0, (0, 0), 1)


def test_calibration_error_sees_a_rare_class_that_is_overstated():
    labels = np.arange(200) % 10 == 0
    # The top class is right as often as it says, 0.7, and tumour is still called far too likely.
    scores = np.where((np.arange(200) % 10 < 5), np.log(7 / 3), -np.log(7 / 3))
    metrics = TASK.scoring.performance(cases(scores, labels.astype(int)))
    assert metrics.measures["calibration_error"] == pytest.approx(0.4)
    assert (metrics.prevalence["tumor"], metrics.mean_probability["tumor"]) == pytest.approx(
        (0.1, 0.5)
    )


def test_the_prior_comes_back_and_the_call_stays_balanced():
    rng, labels = np.random.default_rng(0), (np.arange(2000) % 10 == 0).astype(int)
    odds = 1.5 * (rng.normal(size=2000) + 1.5 * (labels - 0.5))
    calibration = calibrated(np.column_stack([-odds, odds]) / 2, labels)
    assert np.diff(calibration.offset).item() == pytest.approx(np.log(1 / 9), abs=0.15)
    assert calibration.threshold == pytest.approx(0.1, abs=0.02)


def test_with_a_tenth_positive_the_mean_probability_is_a_tenth(tmp_path):
    rng, rows = np.random.default_rng(0), []
    (tmp_path / "bags").mkdir()
    for index in range(300):
        np.save(
            tmp_path / "bags" / f"{index}.npy", rng.normal(size=(8, 6)) + 0.2 * (index % 10 == 0)
        )
        rows.append({"slide": index, "label": "mutant" if index % 10 == 0 else "wild type"})
    labels, out = write_csv(tmp_path / "labels.csv", rows), tmp_path / "out"
    metrics = patchlight.train(
        tmp_path / "bags", labels=labels, out=out, folds=3, epochs=3, workers=1
    ).metrics
    stated = [float(row["p_mutant"]) for row in read_csv(out / "predictions.csv")]
    assert np.mean(stated) == pytest.approx(0.1, abs=0.02)
    assert metrics["slide"]["sensitivity"] > 0.5
    baseline = metrics["mean_pooling_baseline"]["patient"]
    assert baseline["mean_probability"]["mutant"] == pytest.approx(0.1, abs=0.03)
