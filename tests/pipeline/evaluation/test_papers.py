"""A prognostic study and a pre-screening test, from training to a new cohort."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from lifelines.utils import concordance_index

import patchlight
from patchlight import InputError
from patchlight.heatmaps.scores import PatchScores
from patchlight.store.model_info import find_model
from tests.cohorts import GEOMETRY, TASK_SETTINGS, by_slide, snapshot, train, write_outcome_bags

SURVIVAL = {"task": "survival", "target": "os_days", "event": "os_event"}
CLINICAL = {"covariate": ["age", "stage"]}


def write_cohort(folder, count, first=0, sites=2):
    """The lesion and the age each tell half of the outcomes. Some ages are not known."""
    table, rng = (
        pd.DataFrame(write_outcome_bags(folder, count, first)),
        np.random.default_rng(first),
    )
    lesion = np.arange(first, first + count) * 5 % 19
    risk = (lesion - 9) / 6 + (table.age - 60) / 12
    for endpoint, scale in (("os", 1500), ("pfi", 700)):
        event, lost = rng.exponential(scale * np.exp(-risk)), rng.uniform(200, 4000, count)
        table[f"{endpoint}_days"], table[f"{endpoint}_event"] = (
            np.ceil(np.minimum(event, lost)),
            1 * (event < lost),
        )
    table["score"] += 4 * (table.age - 60)
    table["grade"] = np.digitize(risk, [-0.7, 0.7])
    table["ER"] = 1 * (risk + rng.normal(0, 0.5, count) > 0)
    table["label"] = np.where(table.ER, "mutant", "wild type")
    table["stage"], table["site"] = (
        rng.choice(["I", "II", "III"], count),
        rng.integers(sites, size=count),
    )
    table.loc[[3, 4], "age"] = None
    table.to_csv(folder / "labels.csv", index=False)
    return table


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("papers")
    write_cohort(folder, 180)
    write_cohort(folder / "new", 100, first=500)
    return folder


@pytest.fixture(scope="module")
def prognostic(home):
    return train(home, "os", epochs=2, **SURVIVAL, **CLINICAL, horizon="3y", site="site")


@pytest.fixture(scope="module")
def screening(home):
    return train(home, "screen", epochs=2, sensitivity=0.95, prevalence=0.1)


def predicted(model, home, out, labels=None, **settings):
    labels = home / "new" / "labels.csv" if labels is None else labels
    result = patchlight.predict(
        model, home / "new" / "bags", labels=labels, out=out, workers=1, **settings
    )
    return pd.read_csv(out / "predictions.csv"), result


def new_table(home):
    return pd.read_csv(home / "new" / "labels.csv")


@pytest.mark.parametrize("task", ["classification", "regression", "ordinal", "multilabel"])
def test_the_image_adds_to_covariates_in_every_task(task, home):
    result = train(home, task, epochs=2, **TASK_SETTINGS.get(task, {}), **CLINICAL)
    key, added = next(iter(result.metrics["added_value"].items()))
    combined, image, clinical = (
        result.metrics[m][key] for m in ("patient", "image_model", "clinical_model")
    )
    assert combined > image
    assert added["difference"] == pytest.approx(combined - clinical)
    assert added["interval"][0] > 0
    forest = pd.read_csv(result.folder / "figures" / "forest.csv")
    assert forest.p_value[forest.term.str.startswith("age")].iloc[0] < 0.01


def test_locked_models_are_applied_to_new_patients_whatever_their_outcomes(
    prognostic, home, tmp_path
):
    table = new_table(home)
    calls, result = predicted(
        prognostic.folder, home, tmp_path / "a", table[["slide", "age", "stage"]]
    )
    assert list(calls.missing_covariates.dropna()) == ["age", "age"]
    assert any(re.match("2 slides .* has no age", c) for c in result.metrics["cautions"])
    metrics = patchlight.evaluate(tmp_path / "a", labels=table).metrics
    for model, column in (
        ("patient", "risk"),
        ("clinical_model", "clinical_risk"),
        ("image_model", "image_risk"),
    ):
        expected = concordance_index(table.os_days, -calls[column], table.os_event)
        assert metrics[model]["c_index"] == pytest.approx(expected, abs=1e-3)
    assert metrics["added_value"]["c_index"]["difference"] > 0.02
    assert metrics["mean_pooling_baseline"]["patient"]["c_index"] > 0.6
    at = metrics["patient"]["horizons"]["3y"]
    assert at["expected"] == pytest.approx(calls.risk_3y.mean(), abs=1e-4)
    assert at["expected"] == pytest.approx(at["observed"], abs=0.1)
    assert at["brier"] < at["brier_of_the_mean"]
    assert metrics["characteristics"][0]["All"] == "100"
    assert "an external cohort of 100" in (tmp_path / "a" / "report.html").read_text()


def test_the_map_is_the_images_and_follows_a_corrected_covariate(prognostic, home, tmp_path):
    table, settings = new_table(home)[:2], {"only_listed": True, **GEOMETRY}
    before, _ = predicted(prognostic.folder, home, tmp_path, table.assign(age=45), **settings)
    after, _ = predicted(prognostic.folder, home, tmp_path, table.assign(age=[78, 45]), **settings)
    assert list(after.risk > before.risk + 1) == [True, False]
    scores = PatchScores.load(tmp_path / "scores" / "s500.h5")
    assert scores.evidence.sum() == pytest.approx(after.image_risk[0], abs=1e-3)
    alone = patchlight.load_model(prognostic.folder).predict(
        patchlight.read_features(home / "new" / "bags", "s500")
    )
    assert (alone["image_risk"], "risk" in alone) == (
        pytest.approx(after.image_risk[0], abs=1e-3),
        False,
    )
    assert scores.summary.prediction == f"{after.risk_group[0]} risk"
    assert f"{after.risk_3y[0]:.0%}" in scores.summary.facts.values()


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda t: t.drop(columns="age"), "also needs each patient's age"),
        (lambda t: t.assign(age=t.age * 365), "same unit"),
        (lambda t: t.replace({"stage": {"III": "3"}}), "--recode stage:3="),
        (lambda t: t.assign(age=[">89", *t.age[1:]]), "'>89'"),
    ],
)
def test_covariates_unlike_the_trainings_are_refused(change, said, prognostic, home, tmp_path):
    with pytest.raises(InputError, match=said):
        predicted(prognostic.folder, home, tmp_path, change(new_table(home)))


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (SURVIVAL | {"covariate": "os_event"}, "is what is predicted"),
        ({"covariate": "patient"}, "180 groups"),
        (SURVIVAL | {"horizon": "30y"}, "too late"),
        (SURVIVAL | {"horizon": "3"}, "as in 3y"),
        (SURVIVAL | {"time_unit": "months"}, "in days by the name"),
        (SURVIVAL | {"target": "age", "horizon": "3y"}, "Give --time-unit"),
        (SURVIVAL | {"sensitivity": 0.9}, "two classes"),
        ({"target": "stage", "prevalence": 0.1}, "two classes"),
        ({"horizon": "3y"}, "is for survival"),
        ({"sensitivity": 0.9, "threshold": 0.2}, "only one of"),
        ({"sensitivity": 95}, "less than 1"),
    ],
)
def test_options_that_cannot_work_are_refused_before_training(settings, said, home):
    with pytest.raises(InputError, match=said):
        train(home, "refused", **settings)
    assert not (home / "refused" / "model").exists()


def test_a_test_parts_outcomes_have_no_say_in_its_predictions(home):
    table = pd.read_csv(home / "labels.csv")[:90].assign(
        part=np.where(np.arange(90) < 70, "train", "test")
    )
    table.to_csv(home / "true.csv", index=False)
    table.loc[70:, "label"] = table.label[70:].to_numpy()[::-1]
    table.to_csv(home / "turned.csv", index=False)
    settings = {"fold_column": "part", "epochs": 2, "sensitivity": 0.9, **CLINICAL}
    first, second = (
        train(home, name, f"{name}.csv", **settings).folder for name in ("true", "turned")
    )
    columns = ["p_mutant", "clinical_p_mutant", "threshold"]
    pd.testing.assert_frame_equal(
        *(pd.read_csv(f / "predictions.csv")[columns] for f in (first, second))
    )
    with pytest.raises(InputError, match="must not be chosen on that"):
        patchlight.calibrate(first, out=home / "chosen", sensitivity=0.8)


def test_each_endpoint_keeps_its_own_evaluation_under_its_name(prognostic, home, tmp_path):
    table = new_table(home)
    predicted(prognostic.folder, home, tmp_path)
    overall = patchlight.evaluate(tmp_path, labels=table).metrics["patient"]
    with pytest.raises(InputError, match="'os_event' goes with 'os_days'"):
        patchlight.evaluate(tmp_path, labels=table, target="pfi_days")
    metrics = patchlight.evaluate(
        tmp_path, labels=table, target="pfi_days", event="pfi_event"
    ).metrics
    assert (metrics["target"], metrics["patient"]["events"]) == ("pfi_days", table.pfi_event.sum())
    assert metrics["other_endpoints"]["os_days, os_event"]["patient"] == overall
    assert "Years (pfi_days)" in (tmp_path / "figures" / "kaplan_meier.svg").read_text()
    assert "Years (os_days)" in (tmp_path / "figures" / "evaluation2_kaplan_meier.svg").read_text()
    in_months = table.assign(os_months=table.os_days / 30.4375).drop(columns="os_days")
    again = patchlight.evaluate(
        tmp_path, labels=in_months, target="os_months", horizon=["3y", "1y"]
    ).metrics
    assert again["patient"]["horizons"]["3y"]["brier"] == pytest.approx(
        overall["horizons"]["3y"]["brier"]
    )
    assert (pd.read_csv(tmp_path / "patients.csv").eval("risk_1y < risk_3y")).all()
    assert len(again["other_endpoints"]) == 2


def test_a_table_that_does_not_suit_the_predictions_is_cautioned(prognostic, home, tmp_path):
    table = new_table(home)
    predicted(prognostic.folder, home, tmp_path)
    with pytest.raises(InputError, match=r"other covariates for 62 slides.*patchlight predict"):
        patchlight.evaluate(tmp_path, labels=table.assign(stage="I"))
    slipped = table.assign(os_days=table.os_days / 30).drop(columns=["age", "stage"])
    said = " ".join(
        patchlight.evaluate(tmp_path, labels=slipped, event="pfi_event").metrics["cautions"]
    )
    for part in ("really in days", "against os_days, pfi_event"):
        assert part in said


def test_a_training_folder_keeps_its_endpoints_too(prognostic, home, tmp_path):
    folder, labels = shutil.copytree(prognostic.folder, tmp_path / "copy"), home / "labels.csv"
    with pytest.raises(InputError, match="goes with"):
        patchlight.evaluate(folder, labels=labels, target="pfi_days")
    patchlight.evaluate(folder, labels=labels, target="pfi_days", event="pfi_event")
    metrics = patchlight.evaluate(folder, labels=labels).metrics
    assert metrics["evaluation"]["patient"] == metrics["patient"]
    assert list(metrics["other_endpoints"]) == ["pfi_days, pfi_event"]
    assert any("expects" in caution and "pfi_days" in caution for caution in metrics["cautions"])


def test_a_sensitivity_set_in_training_is_reported_by_site_elsewhere(screening, home, tmp_path):
    calls, _ = predicted(screening.folder, home, tmp_path)
    metrics = patchlight.evaluate(
        tmp_path, labels=new_table(home), site="site", prevalence=0.1
    ).metrics
    found, cleared = (metrics["patient"][key] for key in ("sensitivity", "specificity"))
    assert found > 0.85
    assert metrics["patient"]["tests_saved"] == np.mean(calls.prediction == "wild type")
    assert metrics["at_prevalence"]["mutant"]["ppv"] == pytest.approx(
        0.1 * found / (0.1 * found + 0.9 * (1 - cleared))
    )
    assert all("sensitivity" in site["intervals"] for site in metrics["sites"]["per_site"].values())
    point = pd.read_csv(tmp_path / "figures" / "roc.csv").query("result == 'Model'").iloc[7]
    is_called = calls.p_mutant[new_table(home).label == "mutant"] >= point.threshold - 1e-5
    assert point.sensitivity == pytest.approx(is_called.mean(), abs=1e-3)
    page = (tmp_path / "report.html").read_text
    assert "Set for a sensitivity of 95%" in page()
    patchlight.evaluate(tmp_path, labels=new_table(home), positive="wild type")
    assert "Set for a specificity of 95%" in page()
    assert "its fold's threshold" in (screening.folder / "report.html").read_text()


def model_json(folder):
    return json.loads((folder / "model" / "model.json").read_text())


def test_calibrate_sets_the_threshold_as_train_does_and_gives_another_model(screening, tmp_path):
    before, trained = snapshot(screening.folder), model_json(screening.folder)
    aims = {"sensitivity": 0.95, "specificity": 0.95, "threshold": 0.3}
    for name, value in aims.items():
        patchlight.calibrate(screening.folder, out=tmp_path / name, **{name: value})
    models = [model_json(tmp_path / name) for name in aims]
    same, higher, given = (model["calibration"]["threshold"] for model in models)
    assert (same, given) == pytest.approx((trained["calibration"]["threshold"], 0.3), abs=1e-5)
    assert higher > same
    assert len({model["model_id"] for model in models}) == 3
    assert {model["weights_sha256"] for model in models} == {trained["weights_sha256"]}
    assert snapshot(screening.folder) == before
    with pytest.raises(InputError, match="this one's --specificity"):
        patchlight.calibrate(
            screening.folder, out=tmp_path / "next", sensitivity=0.9, positive="wild type"
        )
    with pytest.raises(InputError, match="no held-out predictions"):
        patchlight.calibrate(tmp_path / "threshold", out=tmp_path / "next", sensitivity=0.9)


def test_a_lab_sets_its_own_operating_point_for_a_combined_model(home, tmp_path):
    model, new = train(home, "classification", epochs=2, **CLINICAL).folder, home / "new"
    patchlight.calibrate(
        model, new / "bags", labels=new / "labels.csv", out=tmp_path / "lab", specificity=0.9
    )
    predicted(tmp_path / "lab", home, tmp_path / "out")
    with pytest.raises(InputError, match="trained on all 100"):  # It was calibrated on them.
        patchlight.evaluate(tmp_path / "out", labels=new / "labels.csv")
    info, calls = find_model(tmp_path / "lab")[1], by_slide(tmp_path / "out" / "predictions.csv")
    negative = next(name for name in info.classes if name != info.positive)
    truth = by_slide(new / "labels.csv").items()
    right = [calls[s]["prediction"] == negative for s, row in truth if row[info.target] == negative]
    assert 0.9 <= sum(right) / len(right) < 0.95
    assert "external cohort" not in (tmp_path / "out" / "report.html").read_text()


def test_a_model_whose_threshold_was_edited_is_another_model(screening, home, tmp_path):
    predicted(screening.folder, home, tmp_path / "out")
    shutil.copytree(screening.folder / "model", tmp_path / "model")
    edited = model_json(tmp_path)
    edited["calibration"]["threshold"] = 0.9
    edited["calibration"]["is_at_limit"] = True
    (tmp_path / "model" / "model.json").write_text(json.dumps(edited))
    with pytest.raises(InputError, match="model id is another"):
        predicted(tmp_path, home, tmp_path / "out")
    _, result = predicted(tmp_path, home, tmp_path / "out", overwrite=True)
    assert "was edited" in result.metrics["cautions"][0]
    assert "only partly calibrated" in (tmp_path / "out" / "report.html").read_text()


def test_targets_in_another_order_are_compared_by_name(home, tmp_path):
    table = pd.read_csv(home / "labels.csv")[:60]
    table.to_csv(home / "few.csv", index=False)
    results = [
        train(
            home,
            "".join(order),
            "few.csv",
            epochs=1,
            task="multilabel",
            target=order,
            sensitivity=0.8,
        )
        for order in (["ER", "TP53"], ["TP53", "ER"])
    ]
    compared = patchlight.compare(*(result.folder for result in results), out=tmp_path).metrics
    for target in ("ER", "TP53"):
        own = results[1].metrics["patient"]["targets"][target]
        assert compared["results"]["TP53ER"]["targets"][target]["confusion"] == own["confusion"]


def test_a_comparison_of_survival_has_curves_and_says_what_each_model_is(
    prognostic, home, tmp_path
):
    image = train(home, "image", epochs=2, **SURVIVAL)
    metrics = patchlight.compare(prognostic.folder, image.folder, out=tmp_path).metrics
    assert "with age, stage" in metrics["descriptions"]["os"]
    assert len(list((tmp_path / "compare-figures").glob("kaplan_meier_*.svg"))) == 2
    assert image.metrics["patient"]["c_index"] == prognostic.metrics["image_model"]["c_index"]


def sites_that_differ(folder, count=200):
    """A site shows in the features and sets the outcomes. The lesion tells nothing."""
    rng, site = np.random.default_rng(0), np.arange(count) % 4
    (folder / "bags").mkdir()
    for index in range(count):
        np.save(
            folder / "bags" / f"{index}.npy", rng.normal(size=(6, 8)) + 2 * np.eye(8)[site[index]]
        )
    event, lost = rng.exponential(1000 / 2.5**site), rng.uniform(50, 600, count)
    table = {
        "slide": range(count),
        "site": site,
        "days": np.minimum(event, lost),
        "dead": 1 * (event < lost),
    }
    table |= {
        "local": 1 * (site == 0),
        "even": rng.integers(2, size=count),
        "odd": rng.integers(2, size=count),
    }
    pd.DataFrame(table).to_csv(folder / "labels.csv", index=False)
    return {"site": "site", "epochs": 1, "folds": 4}


def test_a_risk_that_only_tells_the_site_has_no_effect_within_sites(tmp_path):
    settings = sites_that_differ(tmp_path) | {"task": "survival", "target": "days", "event": "dead"}
    metrics = train(tmp_path, **settings).metrics
    intervals = metrics["adjusted"]["intervals"]
    assert (
        intervals["hazard_ratio_per_sd_within_sites"][0] < 1 < intervals["hazard_ratio_per_sd"][0]
    )
    assert metrics["sites"]["within"]["c_index"] < 0.57 < 0.65 < metrics["patient"]["c_index"]
    apart = train(tmp_path, "apart", folds_by_site=True, **settings).metrics
    table = pd.read_csv(tmp_path / "apart" / "patients.csv")
    each = [concordance_index(t.time, -t.risk, t.event) for _, t in table.groupby("fold")]
    assert min(each) < apart["patient"]["c_index"] < max(each)
    assert apart["patient"]["c_index"] == pytest.approx(apart["sites"]["within"]["c_index"])
    assert apart["pooled_c_index"] == pytest.approx(
        concordance_index(table.time, -table.risk, table.event), abs=1e-3
    )


def test_a_class_from_one_site_is_trained_and_cautioned(tmp_path):
    settings = sites_that_differ(tmp_path, 80)
    metrics = train(tmp_path, target="local", **settings).metrics
    assert metrics["sites"]["site_alone_auroc"] == 1
    assert "sites apart" in metrics["sites"]["why_not_apart"]
    several = train(
        tmp_path, "several", task="multilabel", target=["even", "local", "odd"], **settings
    ).metrics
    assert several["sites"]["site_alone_auroc"] < 0.7
    assert any("alone predicts local with AUROC 1.00" in c for c in several["cautions"])
