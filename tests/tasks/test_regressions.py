"""The adjusted regressions on awkward columns, and the reasons for a missing estimate."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from lifelines import CoxPHFitter
from scipy.stats import chi2

from patchlight.pipeline.evaluation.with_table import IMAGE_TERM, adjusted
from patchlight.stats.regressions import SEPARATES, cox, linear
from patchlight.store.model_info import Calibration
from patchlight.tasks.scoring import LabelledPredictions
from tests.cohorts import task_for
from tests.tasks.test_against_libraries import SURVIVAL, frame, labelled, patients


def lifelines(table):
    damped = {"step_size": 0.3, "precision": 1e-9, "r_precision": 1e-13}
    return CoxPHFitter().fit(table, "time", "event", fit_options=damped)


def with_survival(targets, risks, sites=None, **columns):
    cells = pd.DataFrame(columns).to_dict("records")
    return adjusted(SURVIVAL.scoring, labelled(SURVIVAL, targets, risks), cells, sites)


@pytest.mark.parametrize("seed", range(4))
def test_a_skewed_marker_and_a_rare_stage_give_lifelines_ratios_and_test(seed):
    rng = np.random.default_rng(seed)
    marker, is_late, risks = rng.lognormal(0, 1.5, 200), np.arange(200) < 10, rng.normal(size=200)
    deaths = rng.exponential(np.exp(-3 * is_late - marker / marker.std() - 0.2 * risks))
    targets = np.column_stack([deaths.clip(max=1), deaths < 1])
    found = with_survival(targets, risks, marker=marker, stage=np.where(is_late, "IV", "I"))
    table = frame(targets, marker=marker / marker.std(), late=is_late, risk=risks / risks.std())
    full, reduced = lifelines(table), lifelines(table.drop(columns="risk"))
    assert [e.estimate for e in found.effects] == pytest.approx([*full.hazard_ratios_], rel=1e-3)
    expected = chi2.sf(2 * (full.log_likelihood_ - reduced.log_likelihood_), 1)
    assert found.measures["likelihood_ratio_p"] == pytest.approx(expected, rel=1e-3)
    assert not found.why_not


@pytest.mark.skipif("PATCHLIGHT_DATA" not in os.environ, reason="PATCHLIGHT_DATA is not set")
def test_stages_in_cohorts_of_tcga_patients_give_lifelines_ratios():
    table = pd.read_csv(Path(os.environ["PATCHLIGHT_DATA"]) / "tcga" / "kidney-targets.csv")
    table = table.drop_duplicates("patient").dropna(subset=["os_days", "stage", "age"])
    for seed in range(10):
        cohort = table.sample(150, random_state=seed)
        targets = cohort[["os_days", "os_event"]].to_numpy(float)
        columns = {f"stage {k}": 1.0 * (cohort.stage == k).to_numpy() for k in (3, 4)}
        fit = cox(targets, np.column_stack([*columns.values()]))
        expected = lifelines(frame(targets, **columns)).params_
        assert [c.value for c in fit.coefficients.values()] == pytest.approx([*expected], abs=1e-3)


def test_a_group_with_no_events_is_named_and_the_image_is_still_tested():
    targets, risks = patients(tied=False)
    is_cured = (targets[:, 1] == 0) & (np.arange(150) < 40)
    found = with_survival(targets, risks, stage=np.where(is_cured, "0", "II"))
    assert "'stage 0, against II'" in found.why_not
    assert "separation" in found.why_not
    # At an infinitely low hazard, those patients are in no risk set.
    rest = lifelines(frame(targets, risk=risks / risks.std())[~is_cured])
    assert [e.estimate for e in found.effects] == pytest.approx([*rest.hazard_ratios_], rel=1e-3)
    expected = rest.log_likelihood_ratio_test().p_value
    assert found.measures["likelihood_ratio_p"] == pytest.approx(expected, rel=1e-2, abs=0)


def test_each_missing_estimate_has_its_true_reason():
    targets, risks = patients(tied=False)
    age = np.random.default_rng(1).normal(60, 10, 150)
    twice = with_survival(targets, risks, years=age, months=12 * age)
    assert "'months" in twice.why_not
    assert "repeats" in twice.why_not
    assert twice.measures == pytest.approx(with_survival(targets, risks, years=age).measures)
    few = np.column_stack([targets[:, 0], np.arange(150) < 3])
    assert "had 3 events" in with_survival(few, risks, age=age).why_not
    gaps = np.where(np.arange(150) < 4, age, None)
    assert "'age' lacks 146 values" in with_survival(targets, risks, age=gaps).why_not
    in_order = np.column_stack([np.exp(-risks), np.ones(150)])
    assert "separation" in with_survival(in_order, risks, age=age).why_not
    own_sites = np.arange(150).astype(str)
    assert "within sites" in with_survival(targets, risks, own_sites, age=age).why_not


def test_separation_gives_no_odds_ratio_when_patients_have_several_slides():
    rng, task = np.random.default_rng(0), task_for("ab")
    scores, is_late = rng.normal(size=120), np.arange(120) < 20
    labels = 1 * (is_late | (scores + rng.normal(size=120) > 0))
    people = (np.arange(120) // 2).astype(str)
    predictions = (task.predict(np.array([0, score]), Calibration()) for score in scores)
    rows = LabelledPredictions(people, people, labels, np.fromiter(predictions, object))
    found = adjusted(task.scoring, rows, [{"stage": "IV" if s else "I"} for s in is_late], None)
    assert [effect.term for effect in found.effects] == [IMAGE_TERM]
    assert "separation" in found.why_not
    rest = sm.Logit(labels[20:], sm.add_constant(scores[20:] / scores.std())).fit(disp=False)
    assert found.effects[0].estimate == pytest.approx(np.exp(rest.params[1]), rel=1e-3)
    assert linear(1.0 * (scores > 0), scores[:, None], people, True).why_not == {0: SEPARATES}


def test_least_squares_is_statsmodels():
    rng = np.random.default_rng(0)
    columns, values = rng.normal(5, 3, size=(12, 2)), rng.normal(size=12)
    fit = linear(values, columns, np.arange(12), is_logistic=False)
    expected = sm.OLS(values, sm.add_constant(columns)).fit().conf_int()[1:]
    np.testing.assert_allclose([c.interval for c in fit.coefficients.values()], expected)
