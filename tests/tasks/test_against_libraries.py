"""The figures of survival and grades, against other libraries'."""

import numpy as np
import pytest
import torch
from sklearn.metrics import cohen_kappa_score
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.duration.survfunc import SurvfuncRight, survdiff
from torchsurv.loss.cox import neg_partial_log_likelihood
from torchsurv.metrics.auc import Auc
from torchsurv.metrics.cindex import ConcordanceIndex
from torchsurv.stats.ipcw import get_ipcw

from patchlight.models.mean_pooling import ridge_cox
from patchlight.store.model_info import Calibration
from patchlight.tasks import survival_metrics
from patchlight.tasks.base import HeldOut
from patchlight.tasks.ordinal import Ordinal
from patchlight.tasks.regression import Regression
from patchlight.tasks.scoring import LabelledPredictions
from patchlight.tasks.survival import Survival

pytestmark = pytest.mark.filterwarnings("ignore:Ties in")
SURVIVAL = Survival("days", ("risk",))


def labelled(task, targets, outputs, calibration=None):
    names = np.arange(len(targets)).astype(str)
    predictions = (
        task.predict(np.array([output]), calibration or Calibration()) for output in outputs
    )
    return LabelledPredictions(names, names, targets, np.fromiter(predictions, object))


def patients(tied, size=150):
    rng = np.random.default_rng(0)
    risks = rng.normal(size=size).round(1 if tied else 5)
    deaths, ends = rng.exponential(20 * np.exp(-risks)), rng.uniform(0, 40, size)
    times = np.minimum(deaths, ends)
    return np.column_stack([np.ceil(times) if tied else times, deaths < ends]), risks


def tensors(targets, risks):
    return (
        torch.tensor(risks).float(),
        torch.tensor(targets[:, 1] > 0),
        torch.tensor(targets[:, 0]).float(),
    )


@pytest.mark.parametrize("tied", [False, True])
def test_concordance_log_rank_hazard_ratio_and_curves(tied):
    targets, risks = patients(tied)
    (times, events), is_high = targets.T, risks > 0
    metrics = SURVIVAL.scoring.performance(labelled(SURVIVAL, targets, risks))
    assert metrics.measures["c_index"] == pytest.approx(
        float(ConcordanceIndex()(*tensors(targets, risks)))
    )
    assert metrics.measures["log_rank_p"] == pytest.approx(
        survdiff(times, events, is_high)[1], rel=1e-4
    )

    def loss(ratio):
        return neg_partial_log_likelihood(*tensors(targets, np.log(ratio) * is_high))

    ratio = metrics.measures["hazard_ratio"]
    assert loss(ratio) < min(loss(ratio * 1.02), loss(ratio / 1.02))
    curve, other = metrics.curves.kaplan_meier["high"], SurvfuncRight(*targets[is_high].T)
    ours = np.interp(other.surv_times, curve.time, curve.survival)
    np.testing.assert_allclose(ours, other.surv_prob, atol=1e-4)
    assert curve.at_risk[0] == is_high.sum()


def test_time_dependent_auroc():
    targets, risks = patients(tied=False)
    horizons, areas = survival_metrics.time_dependent_auroc(targets, risks)
    _, events, times = tensors(targets, risks)
    at = torch.tensor(horizons).float()
    weights = {"weight": get_ipcw(events, times), "weight_new_time": get_ipcw(events, times, at)}
    np.testing.assert_allclose(
        areas, Auc()(*tensors(targets, risks), new_time=at, **weights), atol=2e-3
    )


def test_the_baseline_with_no_penalty_is_a_cox_regression():
    targets, risks = patients(tied=True)
    features = np.column_stack([risks, np.arange(len(risks)) % 2])
    expected = PHReg(targets[:, 0], features, targets[:, 1]).fit().params
    np.testing.assert_allclose(ridge_cox(targets, features, 0), expected, atol=1e-3)


def test_a_risk_that_only_repeats_the_stage_adds_nothing_to_it():
    targets, risks = patients(tied=False, size=400)
    noise = np.random.default_rng(1).normal(size=len(risks))

    def p_value(column, risk):
        rows = [{"stage": value} for value in column]
        return survival_metrics.added_value(targets, risk, rows).measures["likelihood_ratio_p"]

    assert p_value(risks, risks + noise) > 0.05
    assert p_value(noise, risks) < 1e-6


def test_risk_groups_are_cut_at_the_training_patients_median_on_any_folds_scale():
    targets, risks = patients(tied=False, size=400)
    calibrated = []
    for outputs in (risks[:, None], 5 + 3 * risks[:, None]):
        held_out = HeldOut(outputs[:200], targets[:200], 200, of_trained=outputs[200:].copy)
        calibrated.append(SURVIVAL.calibrate(held_out, targets[200:], 0.9).apply(outputs))
    np.testing.assert_allclose(*calibrated, atol=1e-3)
    assert np.mean(calibrated[0][200:] > 0) == 0.5


def test_quadratic_kappa():
    task, rng = (
        Ordinal("g", ("grade",), details={"grades": tuple("1234")}),
        np.random.default_rng(0),
    )
    grades = rng.integers(4, size=80)
    result = labelled(task, grades, grades + rng.normal(0.3, 1, 80))
    called = [int(call.prediction) - 1 for call in result.predictions]
    expected = cohen_kappa_score(grades, called, weights="quadratic")
    assert task.scoring.performance(result).measures["kappa"] == pytest.approx(expected)


def test_a_values_interval_covers_new_patients_in_its_own_units():
    task, rng = Regression("v", ("v",)), np.random.default_rng(0)
    signal = rng.normal(size=4000)
    values = 500 + 40 * (signal + rng.standard_t(4, 4000))
    held_out = HeldOut(signal[:1000, None] / 2, values[:1000], 1000)
    calibration = task.calibrate(held_out, values[:1000], 0.9)
    metrics = task.scoring.performance(
        labelled(task, values[1000:], signal[1000:] / 2, calibration)
    )
    assert 0.88 < metrics.measures["interval_coverage"] < 0.92
    assert metrics.measures["r2"] > 0.28
