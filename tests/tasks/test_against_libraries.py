"""The figures of survival, decisions and grades, against other libraries'."""

import numpy as np
import pandas as pd
import pytest
import torch
from dcurves import dca
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.statistics import logrank_test, proportional_hazard_test
from sklearn.metrics import cohen_kappa_score
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.duration.survfunc import SurvfuncRight
from torchsurv.loss.cox import neg_partial_log_likelihood
from torchsurv.metrics.auc import Auc
from torchsurv.metrics.brier_score import BrierScore
from torchsurv.metrics.cindex import ConcordanceIndex
from torchsurv.stats.ipcw import get_ipcw

from patchlight.models.mean_pooling import ridge_cox
from patchlight.pipeline.evaluation.with_table import adjusted
from patchlight.stats import survival as survival_metrics
from patchlight.store.model_info import Calibration
from patchlight.tasks.base import HeldOut
from patchlight.tasks.ordinal import Ordinal
from patchlight.tasks.regression import Regression
from patchlight.tasks.scoring import LabelledPredictions
from patchlight.tasks.survival import Survival
from tests.cohorts import task_for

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
        logrank_test(times[is_high], times[~is_high], events[is_high], events[~is_high]).p_value,
        rel=1e-4,
    )

    def loss(ratio):
        return neg_partial_log_likelihood(*tensors(targets, np.log(ratio) * is_high))

    ratio = metrics.measures["hazard_ratio"]
    assert loss(ratio) < min(loss(ratio * 1.02), loss(ratio / 1.02))
    curve, other = metrics.curves.kaplan_meier["high"], SurvfuncRight(*targets[is_high].T)
    ours = np.interp(other.surv_times, curve.time, curve.survival)
    np.testing.assert_allclose(ours, other.surv_prob, atol=1e-4)
    assert curve.at_risk[0] == is_high.sum()


def test_the_concordance_of_some_patients_is_that_of_their_own_pairs(monkeypatch):
    monkeypatch.setattr(survival_metrics, "EVENTS_AT_ONCE", 7)
    targets, risks = patients(tied=True)
    risks = risks.round(1)
    kept = np.random.default_rng(0).random(len(risks)) < 0.6
    assert survival_metrics.concordance(targets, risks)(kept) == pytest.approx(
        float(ConcordanceIndex()(*tensors(targets[kept], risks[kept])))
    )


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
        found = adjusted(SURVIVAL.scoring, labelled(SURVIVAL, targets, risk), rows, None)
        return found.measures["likelihood_ratio_p"]

    assert p_value(risks, risks + noise) > 0.05
    assert p_value(noise, risks) < 1e-6


def frame(targets, **columns):
    return pd.DataFrame({"time": targets[:, 0], "event": targets[:, 1], **columns})


def test_adjusted_and_stratified_hazard_ratios_are_lifelines():
    targets, risks = patients(tied=True)
    age, sites = (
        60 + 5 * risks + np.arange(150) % 17,
        np.array(list("abc"))[(risks > 0) + (risks > 1) * 1],
    )
    found = adjusted(
        SURVIVAL.scoring, labelled(SURVIVAL, targets, risks), [{"age": a} for a in age], sites
    )
    table = frame(targets, age=age / age.std(), risk=risks / risks.std())
    plain = CoxPHFitter().fit(table, "time", "event").summary
    within = CoxPHFitter().fit(table.assign(site=sites), "time", "event", strata="site").summary
    for key, fit in (("hazard_ratio_per_sd", plain), ("hazard_ratio_per_sd_within_sites", within)):
        expected = fit.loc["risk", ["exp(coef)", "exp(coef) lower 95%", "exp(coef) upper 95%"]]
        assert [found.measures[key], *found.intervals[key]] == pytest.approx([*expected], rel=1e-3)
    assert [effect.estimate for effect in found.effects] == pytest.approx(
        [*plain["exp(coef)"]], rel=1e-3
    )


def test_slope_proportional_hazards_and_follow_up_are_lifelines():
    targets, risks = patients(tied=False)
    measures = SURVIVAL.scoring.performance(labelled(SURVIVAL, targets, risks)).measures
    fit = CoxPHFitter().fit(table := frame(targets, risk=risks), "time", "event")
    assert measures["calibration_slope"] == pytest.approx(fit.params_["risk"], rel=1e-3)
    assert measures["proportional_hazards_p"] == pytest.approx(
        proportional_hazard_test(fit, table, "rank").p_value[0], rel=1e-2
    )
    followed = KaplanMeierFitter().fit(targets[:, 0], 1 - targets[:, 1])
    assert measures["median_follow_up"] == pytest.approx(followed.median_survival_time_)


def test_risks_at_a_horizon_are_calibrated_and_scored_as_by_other_libraries():
    task = Survival("t", ("risk",), details={"time_unit": ("months",), "horizons": ("1y",)})
    targets, risks = patients(tied=False, size=1500)
    held_out = HeldOut(risks[:, None], targets, len(risks), of_trained=risks[:, None].copy)
    rows = labelled(task, targets, risks, task.calibrate(held_out, targets, 0.9))
    stated = np.array([prediction.risks["1y"] for prediction in rows.predictions])
    assert np.abs(stated - (1 - np.exp(-12 / 20 * np.exp(risks)))).max() < 0.04
    found = task.scoring.performance(rows).horizons["1y"].measures
    assert found["observed"] == pytest.approx(1 - KaplanMeierFitter().fit(*targets.T).predict(12))
    surviving, events, times = tensors(targets, 1 - stated)
    at = torch.tensor([12.0])
    weights = {"weight": get_ipcw(events, times), "weight_new_time": get_ipcw(events, times, at)}
    brier = BrierScore()(surviving[:, None], events, times, new_time=at, **weights)
    assert found["brier"] == pytest.approx(float(brier), abs=5e-4)


def test_the_decision_curve_is_that_of_dcurves():
    task, rng, labels = task_for(["no", "yes"]), np.random.default_rng(0), np.arange(200) % 3 // 2
    odds, names = rng.normal(size=200) + 1.5 * labels - 1, np.arange(200).astype(str)
    calls = np.fromiter((task.predict(np.array([0, o]), Calibration()) for o in odds), object)
    thresholds, *ours = task.scoring.performance(
        LabelledPredictions(names, names, labels, calls)
    ).curves.net_benefit
    table = pd.DataFrame({"label": labels, "p": 1 / (1 + np.exp(-odds))})
    theirs = dca(table, "label", ["p"], thresholds=thresholds).groupby("model").net_benefit
    np.testing.assert_allclose(ours, [theirs.get_group(name) for name in ("p", "all")], atol=1e-4)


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
