"""Survival, regression, grades and several biomarkers, through every command."""

import json
import urllib.request

import numpy as np
import pytest

import patchlight
from patchlight import InputError
from patchlight.cli.app import execute
from patchlight.heatmaps.layers import main_layer
from patchlight.heatmaps.scores import PatchScores
from patchlight.store.config import flag
from tests.cohorts import (
    GEOMETRY,
    TASK_SETTINGS,
    by_slide,
    read_csv,
    snapshot,
    train,
    write_csv,
    write_outcome_bags,
)

MAIN = {"survival": "c_index", "regression": "pearson", "ordinal": "kappa", "multilabel": "auroc"}
COLUMNS = {
    "survival": {"risk", "risk_group"},
    "regression": {"prediction", "lower", "upper"},
    "ordinal": {"prediction", "p_G1", "p_G2", "p_G3"},
    "multilabel": {"p_ER", "prediction_ER", "p_TP53", "prediction_TP53"},
}
OUTPUT = {"survival": "risk", "regression": "prediction", "ordinal": "score"}
FIGURES = {
    "survival": {"kaplan_meier", "time_dependent_auroc"},
    "regression": {"predicted_against_true", "residuals"},
    "ordinal": {"confusion", "score_by_grade"},
    "multilabel": {"roc_1", "roc_2", "reliability_1", "reliability_2"},
}


def flags(settings):
    values = {name: [v] if isinstance(v, str | float | int) else v for name, v in settings.items()}
    return [f"{flag(name)}={value}" for name, several in values.items() for value in several]


def test_it_is_learned_and_reported_with_intervals_and_a_baseline(task_result):
    task, result = task_result
    metrics, key = result.metrics, MAIN[task]
    low, high = metrics["patient"]["intervals"][key]
    assert 0.55 < low < metrics["patient"][key] <= high
    assert metrics["mean_pooling_baseline"]["patient"][key] > 0.65
    assert key in metrics["against_baseline"]
    assert metrics["sites"][f"site_alone_{key}"] < 0.62
    for table in ("predictions.csv", "patients.csv"):
        assert COLUMNS[task] <= read_csv(result.folder / table)[0].keys()
    assert FIGURES[task] <= {path.stem for path in (result.folder / "figures").glob("*.svg")}


def test_evidence_adds_up_to_the_output_and_points_at_the_lesion(task_result):
    task, result = task_result
    is_warmer = []
    for slide, row in by_slide(result.folder / "predictions.csv").items():
        scores = PatchScores.load(result.folder / "scores" / f"{slide}.h5")
        output = float(row[OUTPUT.get(task, "logit_ER")])
        assert scores.evidence[:, 0].sum() == pytest.approx(output, rel=1e-3, abs=1e-3)
        if lesion := int(slide[1:]) * 5 % 19:
            shown = main_layer(scores).raw
            is_warmer.append(shown[:lesion].mean() > max(shown[lesion:].mean(), 0))
    assert np.mean(is_warmer) > 0.9


def test_new_patients_are_predicted_evaluated_compared_and_exported(
    task_result, outcomes, tmp_path
):
    (task, result), new = task_result, outcomes / "new"
    for out in "ab":
        patchlight.predict(result.folder, new / "bags", out=tmp_path / out, workers=1, **GEOMETRY)
    assert COLUMNS[task] <= read_csv(tmp_path / "a" / "predictions.csv")[0].keys()
    evaluated = patchlight.evaluate(tmp_path / "a", labels=new / "labels.csv").metrics
    assert evaluated["patient"][MAIN[task]] > 0.6
    pair = tmp_path / "a", tmp_path / "b"
    compared = patchlight.compare(*pair, out=tmp_path / "c", labels=new / "labels.csv").metrics
    assert compared["differences"][0]["measures"][MAIN[task]]["difference"] == 0
    forms = ("png", "ome-tiff", "scores-tiff", "geojson", "table")
    assert patchlight.export(pair[0], to=forms, slides="s101").counts["done"] == 1
    with patchlight.view(pair[0]) as viewer:
        assert b"s101" in urllib.request.urlopen(viewer.url).read()
    model = patchlight.load_model(result.folder)
    again = model.predict(patchlight.read_features(new / "bags", "s101"))
    row, name = by_slide(pair[0] / "predictions.csv")["s101"], OUTPUT.get(task, "p_ER")
    assert again[name] == pytest.approx(float(row[name]), rel=1e-3, abs=1e-3)


def test_the_same_command_again_changes_nothing_and_prints_the_result(
    task_result, outcomes, capsys
):
    task, result = task_result
    before = snapshot(result.folder)
    words = [
        "train",
        outcomes / "bags",
        "--labels",
        outcomes / "labels.csv",
        "--out",
        result.folder,
    ]
    assert execute([*map(str, words), *flags(TASK_SETTINGS[task])]) == 0
    assert snapshot(result.folder) == before
    assert f"{result.metrics['patient'][MAIN[task]]:.3f}" in capsys.readouterr().out


@pytest.mark.parametrize("task", TASK_SETTINGS)
@pytest.mark.parametrize("model", ["mivae", "attention", "additive", "instance-max"])
def test_the_other_models_learn_it(task, model, tmp_path):
    write_outcome_bags(tmp_path, 90)
    settings = TASK_SETTINGS[task] | {"model": model, "folds": 2, "learning_rate": 0.005}
    result = train(tmp_path, width=16, **settings)
    level = result.metrics["patient"]
    assert level.get("spearman", level[MAIN[task]]) > (0.3 if "max" in model else 0.6)
    assert json.loads((result.folder / "model" / "model.json").read_text())["task"] == task


@pytest.mark.parametrize("task", TASK_SETTINGS)
def test_slides_are_checked_run_and_submitted(task, cohort, tiny, trained_copy, tmp_path):
    rows = [
        row
        | {"days": 90 - 70 * (i % 2) + i, "status": int(i != 4), "score": i % 2 + i / 99}
        | {"grade": ("I", "III")[i % 2], "ER": i % 2, "TP53": i // 2 % 2}
        for i, row in enumerate(read_csv(cohort / "labels.csv"))
    ]
    named = TASK_SETTINGS[task] | tiny | {"labels": write_csv(tmp_path / "t.csv", rows), "folds": 2}
    report = patchlight.check(cohort / "slides", **named)
    assert not report.refusals
    assert f"\n  {np.ravel(named['target'])[0]}  " in " ".join(report.notes)
    result = patchlight.run(cohort / "slides", out=trained_copy, overwrite=True, epochs=2, **named)
    assert result.metrics["task"] == task
    assert patchlight.export(trained_copy, to="patches", slides="s01").counts["done"] == 1
    patchlight.submit(cohort / "slides", out=tmp_path / "queued", dry_run=True, **named)
    assert any(f"task: {task}" in p.read_text() for p in (tmp_path / "queued").rglob("*.yaml"))


@pytest.mark.parametrize("task", TASK_SETTINGS)
def test_a_target_that_the_slides_do_not_show_still_gives_a_model(task, tmp_path):
    rows = write_outcome_bags(tmp_path, 60)
    slides = np.random.default_rng(0).permutation([row["slide"] for row in rows])
    shuffled = [row | {"slide": slide} for row, slide in zip(rows, slides, strict=True)]
    write_csv(tmp_path / "labels.csv", shuffled)
    metrics = train(tmp_path, epochs=2, **TASK_SETTINGS[task]).metrics
    chance = 0.5 if task in ("survival", "multilabel") else 0
    assert metrics["patient"]["intervals"][MAIN[task]][0] < chance
    assert not any("edited" in caution for caution in metrics["cautions"])


def test_results_of_different_tasks_are_not_compared(task_result, trained, tmp_path):
    with pytest.raises(InputError, match=task_result[0]):
        patchlight.compare(task_result[1].folder, trained, out=tmp_path)
