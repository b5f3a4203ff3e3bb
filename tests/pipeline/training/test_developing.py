"""Developing a model: baselines by name, curves, tuning, and the validation figure."""

import json

import numpy as np
import pytest
import yaml
from sklearn.metrics import average_precision_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import patchlight
from patchlight import InputError
from patchlight.cli.app import execute
from patchlight.models.catalog import MODELS
from patchlight.pipeline.training import crossval
from patchlight.store.config import resolve_settings
from tests.cohorts import (
    GEOMETRY,
    TASK_SETTINGS,
    by_slide,
    read_csv,
    train,
    write_bags,
    write_csv,
    write_outcome_bags,
)

QUICK = {"epochs": 2, "width": 16, "heatmaps": "none"}


def model_json(result):
    return json.loads((result.folder / "model" / "model.json").read_text())


def folds_of(result):
    return {
        slide: row["fold"] for slide, row in by_slide(result.folder / "predictions.csv").items()
    }


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outcomes")
    write_outcome_bags(folder, 45)
    return folder


@pytest.mark.parametrize(
    ("model", "task"),
    [
        ("abmil", "survival"),
        ("abmil", "multilabel"),
        ("dsmil", "regression"),
        ("dsmil", "survival"),
        ("transmil", "ordinal"),
        ("transmil", "survival"),
    ],
)
def test_a_baseline_takes_other_tasks_and_has_a_map(outcomes, model, task):
    settings = TASK_SETTINGS[task] | GEOMETRY | QUICK | {"folds": 2}
    result = train(outcomes, f"{model}-{task}", model=model, **settings)
    assert {fold["mean_pooling_share"] for fold in model_json(result)["folds"]} == {0}
    # One bag at a time would give Cox's loss nothing to rank, and so a loss near 0.
    assert all(float(row["train_loss"]) > 0.1 for row in read_csv(result.folder / "history.csv"))
    slide = result.predictions.slide[0]
    assert patchlight.export(result.folder, to="png", slides=[slide]).counts["done"] == 1


def test_clam_is_refused_for_a_number_before_any_work(outcomes):
    with pytest.raises(InputError, match="--model abmil is the same network"):
        train(outcomes, "clam", model="clam", **TASK_SETTINGS["regression"])
    assert not (outcomes / "clam").exists()


def test_a_baseline_has_its_own_recipe_also_in_an_older_releases_folder(tmp_path):
    write_bags(tmp_path)
    folder = train(tmp_path, epochs=1).folder
    config = yaml.safe_load((folder / "config.yaml").read_text())
    config |= {"format_version": 3, "epochs": 25, "learning_rate": 0.001}
    (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    given = {"labels": tmp_path / "labels.csv", "out": folder, "workers": 1, "width": 8}
    result = patchlight.train(tmp_path / "bags", model="dsmil", overwrite=True, **given)
    schedule = model_json(result)["schedule"]
    assert (schedule["epochs"], schedule["learning_rate"]) == (50, 1e-4)
    assert "DSMIL (Li et al. 2021)" in (folder / "report.html").read_text()


def test_mean_pooling_is_the_reports_baseline(tmp_path):
    write_bags(tmp_path)
    given = {"labels": tmp_path / "labels.csv", "out": tmp_path / "out", "model": "mean-pooling"}
    with pytest.raises(InputError, match="linear model, so leave --dropout out"):
        patchlight.train(tmp_path / "bags", dropout=0.1, **given)
    metrics = patchlight.train(tmp_path / "bags", folds=3, **given).metrics
    assert metrics["against_baseline"]["auroc"]["difference"] == 0
    assert patchlight.predict(tmp_path / "out", tmp_path / "bags", out=tmp_path / "p").counts[
        "done"
    ]


@pytest.mark.parametrize("model", ["attention", "abmil", "mivae-joint"])
def test_attention_is_ranked_across_slides_by_its_logit(trained, cohort, tmp_path, model):
    given = {"labels": cohort / "labels.csv", "workers": 1}
    patchlight.train(trained, out=tmp_path, model=model, folds=3, **QUICK, **given)
    patch = patchlight.evaluate(tmp_path, labels=given["labels"], annotations=cohort / "truth")
    patch = patch.metrics["patch"]

    from patchlight.heatmaps.scores import PatchScores
    from patchlight.tiling.annotations import is_annotated, read_annotations

    truths, logits = [], []
    for path in sorted((tmp_path / "scores").glob("*.h5")):
        scores = PatchScores.load(path)
        drawn = cohort / "truth" / f"{scores.slide}.geojson"
        regions = read_annotations(drawn, scores.overview.canvas).regions if drawn.exists() else []
        truths.append(is_annotated(regions, scores.coords, scores.footprint_px))
        logits.append(patchlight.read_scores(tmp_path, scores.slide)["attention_logit"])
        shares = np.exp(logits[-1]) / np.exp(logits[-1]).sum()
        np.testing.assert_allclose(scores.weight, shares, atol=1e-5)
    pooled = average_precision_score(np.concatenate(truths), np.concatenate(logits))
    within = [average_precision_score(t, s) for t, s in zip(truths, logits, strict=True) if t.any()]
    assert patch["average_precision"] == pytest.approx(pooled)
    assert patch["average_precision_within_slides"] == pytest.approx(np.mean(within))


def test_weights_alone_are_not_ranked_across_slides(trained, cohort, tmp_path):
    labels = cohort / "labels.csv"
    patchlight.train(trained, labels=labels, out=tmp_path, model="embedding-max", folds=3, **QUICK)
    patch = patchlight.evaluate(tmp_path, labels=labels, annotations=cohort / "truth")
    assert patch.metrics["patch"]["average_precision"] is None
    assert 0 < patch.metrics["patch"]["average_precision_within_slides"] <= 1


def test_the_detector_records_held_out_losses_and_tensorboard_has_the_same(tmp_path):
    write_bags(tmp_path)
    folder = train(tmp_path, tensorboard=True).folder
    rows = read_csv(folder / "history.csv")
    assert list(rows[0]) == ["fold", "member", "epoch", "train_loss", "validation_loss"]
    assert len(rows) == 3 * 3 * 4
    assert "<svg" in (folder / "figures" / "history.svg").read_text()

    def assert_same_events():
        (path,) = folder.glob("tensorboard/*/fold-1/member-2")
        events = EventAccumulator(str(path)).Reload()
        own = [row for row in rows if (row["fold"], row["member"]) == ("1", "2")]
        for name in ("train_loss", "validation_loss"):
            written = {event.step: event.value for event in events.Scalars(name)}
            assert written == pytest.approx({int(r["epoch"]): float(r[name]) for r in own}, 1e-3)

    assert_same_events()
    (folder / "history.csv").unlink()
    (folder / "tensorboard").rename(tmp_path / "gone")
    train(tmp_path, tensorboard=True)
    assert read_csv(folder / "history.csv") == rows
    assert_same_events()


def test_the_fold_seed_moves_the_folds_and_the_seed_then_only_the_weights(tmp_path):
    write_bags(tmp_path)
    first = train(tmp_path, "a", epochs=1)
    same_folds = train(tmp_path, "b", epochs=1, seed=5, fold_seed=0)
    other_folds = train(tmp_path, "c", epochs=1, fold_seed=5)
    assert folds_of(same_folds) == folds_of(first) != folds_of(other_folds)
    assert model_json(same_folds)["weights_sha256"] != model_json(first)["weights_sha256"]
    assert train(tmp_path, "a", epochs=1, fold_seed=0).metrics == first.metrics
    assert folds_of(train(tmp_path, "a", epochs=1, fold_seed=5, overwrite=True)) == folds_of(
        other_folds
    )


@pytest.mark.parametrize("setting", [{"dropout": 0.5}, {"weight_decay": 50}])
def test_regularisation_reaches_the_network(tmp_path, setting):
    write_bags(tmp_path)
    plain, changed = train(tmp_path, "a", epochs=2), train(tmp_path, "b", epochs=2, **setting)
    assert model_json(plain)["weights_sha256"] != model_json(changed)["weights_sha256"]
    with pytest.raises(InputError, match=f"its {next(iter(setting))} is not set"):
        train(tmp_path, "a", epochs=2, **setting)


def test_tuning_chooses_what_works_says_so_and_predicts_with_each_folds_width(tmp_path):
    write_bags(tmp_path, 36)
    tune = ["learning-rate=1e-9,0.01", "width=8,16"]
    result = train(tmp_path, model="attention", tune=tune)
    assert {values["learning_rate"] for values in result.metrics["tuned"].values()} == {0.01}
    report = (result.folder / "report.html").read_text()
    assert "4 combinations of learning rate (1e-09, 0.01), width (8, 16)" in report
    assert "in fold 2, learning rate 0.01, width" in report
    predicted = patchlight.predict(result.folder, tmp_path / "bags", out=tmp_path / "new")
    assert predicted.counts["done"] == 36


@pytest.mark.parametrize("model", ["conjunctive", "abmil"])
def test_nothing_of_the_test_part_reaches_the_choice_or_the_validation_figure(tmp_path, model):
    parts = ["train", "train", "train", "val", "test"]
    write_bags(tmp_path, 40, part=lambda index: parts[index % 5])
    rows = read_csv(tmp_path / "labels.csv")
    settings = {"model": model, "fold_column": "part", "tune": {"dropout": [0, 0.3, 0.6]}, **QUICK}
    first = train(tmp_path, "first", **settings)
    for row in rows[4::5]:
        np.save(tmp_path / "bags" / f"{row['slide']}.npy", np.random.default_rng(0).random((9, 12)))
        row["label"] = {"normal": "tumor", "tumor": "normal"}[row["label"]]
        row["patient"] = "one patient"
    write_csv(tmp_path / "labels.csv", rows)
    second = train(tmp_path, "second", **settings)
    assert second.metrics["slide"]["auroc"] != first.metrics["slide"]["auroc"]
    assert second.metrics["validation_auroc"] == first.metrics["validation_auroc"]
    assert model_json(second)["folds"] == model_json(first)["folds"]


def test_the_validation_figure_is_of_a_network_that_saw_no_validation_slide(tmp_path):
    # The validation part alone has its classes swapped, so only a model that saw it can be right.
    write_bags(tmp_path, 60, part=lambda i: "train" if i < 16 else "val" if i < 54 else "test")
    rows = read_csv(tmp_path / "labels.csv")
    for row in rows[16:54]:
        row["label"] = {"normal": "tumor", "tumor": "normal"}[row["label"]]
    write_csv(tmp_path / "labels.csv", rows)
    assert train(tmp_path, fold_column="part").metrics["validation_auroc"] < 0.2
    write_csv(tmp_path / "labels.csv", [row for row in rows if row["part"] != "val"])
    assert "validation_auroc" not in train(tmp_path, "no-val", fold_column="part").metrics


def test_a_search_goes_on_after_its_last_finished_combination(tmp_path, monkeypatch):
    write_bags(tmp_path)
    trainings, original = [], crossval.train_fold

    def stops_at_the_fourth(*arguments, **keywords):
        trainings.append(keywords["seed"])
        if len(trainings) == 4:
            raise KeyboardInterrupt
        return original(*arguments, **keywords)

    monkeypatch.setattr(crossval, "train_fold", stops_at_the_fourth)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, tune="dropout=0,0.5", epochs=1)
    train(tmp_path, tune="dropout=0,0.5", epochs=1)
    assert trainings == [0, 0, 1, 1, 1, 2, 2]


def test_a_grid_is_the_same_however_it_is_written(tmp_path):
    (tmp_path / "c.yaml").write_text("tune: [weight_decay=0,1e-2, dropout=0,0.25]\n")
    ways = [
        resolve_settings({}, tmp_path / "c.yaml"),
        resolve_settings({"tune": ["dropout = 0, .25", "Weight-Decay=0", "weight-decay=0.01,"]}),
        resolve_settings({"tune": {"dropout": [0, 0.25], "weight_decay": np.array([0, 0.01])}}),
    ]
    assert {each.tune for each in ways} == {("dropout=0.0,0.25", "weight_decay=0.0,0.01")}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tune=seed=1,2", "'seed' cannot be tuned; choose from width, dropout"),
        ("--tune=dropout", "write NAME=V1,V2"),
        ("--tune=dropout=0.1", "two or more values"),
        ("--tune=dropout=0,25", "dropout is 25, and should be less than or equal to 0.9"),
        ("--tune=dropout=0,0.5 --dropout=0.1", "--dropout is both given and in --tune"),
        (f"--tune=epochs={','.join(map(str, range(1, 102)))}", "over 100 combinations"),
        ("--model=abmil,clam", "use 'patchlight benchmark'"),
        ("--model=abmil --neighbours", "--position and --neighbours need a --model of"),
    ],
)
def test_slips_are_refused_with_their_remedy(tmp_path, capsys, flags, message):
    write_bags(tmp_path)
    paths = [tmp_path / "bags", "--labels", tmp_path / "labels.csv", "--out", tmp_path / "out"]
    assert execute(["train", *map(str, paths), *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_without_drawing_the_scores_are_stored_and_a_later_run_only_draws(
    trained, cohort, tmp_path
):
    given = {"labels": cohort / "labels.csv", "out": tmp_path, "folds": 3, "workers": 1}
    undrawn = patchlight.train(trained, heatmaps="none", **given)
    assert len(list(tmp_path.glob("scores/*.h5"))) == 12
    assert not list(tmp_path.glob("heatmaps/*"))
    assert (tmp_path / "lesions.csv").read_text() == (trained / "lesions.csv").read_text()
    slide = undrawn.predictions.slide[0]
    link = f'<a href="heatmaps/{slide}.html'
    assert link not in (tmp_path / "report.html").read_text()
    patchlight.export(tmp_path, to="page", slides=[slide])
    assert link in (tmp_path / "report.html").read_text()
    drawn = patchlight.train(trained, **given)
    assert drawn.metrics["model_id"] == undrawn.metrics["model_id"]
    assert len(list(tmp_path.glob("heatmaps/*.png"))) == 12


def test_no_baseline_is_blended_or_an_ensemble():
    baselines = [record for record in MODELS.values() if record.paper]
    assert {(record.blended, record.members) for record in baselines} == {("never", 1)}


@pytest.mark.parametrize(
    ("model", "slides_differ", "largest_bag"),
    [("conjunctive", False, 48), ("conjunctive", True, 24), ("abmil", False, 24)],
)
def test_a_patients_slides_are_joined_only_for_a_patients_label(
    tmp_path, monkeypatch, model, slides_differ, largest_bag
):
    def patient(index):
        """Odd slides are tumour. The first eight make four patients with a slide of each kind."""
        if slides_differ and index < 8:
            return f"mixed-{index // 2}"
        return f"p-{index // 4}-{index % 2}"

    write_bags(tmp_path, 32, patient=patient)
    sizes, original = [], crossval.train_fold

    def recorded(spec, bags, *arguments, **keywords):
        sizes.extend(map(len, bags))
        return original(spec, bags, *arguments, **keywords)

    monkeypatch.setattr(crossval, "train_fold", recorded)
    train(tmp_path, model=model, **QUICK)
    assert max(sizes) == largest_bag
