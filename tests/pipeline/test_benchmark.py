"""`benchmark` gives what `train`, `evaluate` and `compare` give, in one table."""

import json
import shutil
from statistics import fmean, stdev

import numpy as np
import pytest

import patchlight
from patchlight import InputError, StoppedError
from patchlight.cli.app import execute
from patchlight.features.bag_store import BagStore
from patchlight.pipeline import compare as compare_module
from patchlight.pipeline.evaluation import patch_metrics
from patchlight.pipeline.train import TrainingJob
from patchlight.pipeline.training import crossval
from tests.cohorts import (
    TASK_SETTINGS,
    bag,
    by_slide,
    read_csv,
    snapshot,
    write_bags,
    write_csv,
    write_outcome_bags,
)
from tests.slides import square, write_annotations

QUICK = {"folds": 3, "epochs": 2, "width": 8, "workers": 1, "device": "cpu"}


def benchmark(folder, *features, **settings):
    given = {"labels": folder / "labels.csv", "out": folder / "out", "seeds": 1} | QUICK | settings
    return patchlight.benchmark(*(features or [folder / "bags"]), **given)


@pytest.fixture(scope="module")
def of_slides(trained, cohort, tmp_path_factory):
    """The keywords of a benchmark with annotations, which has been run once."""
    given = QUICK | {
        "labels": cohort / "labels.csv",
        "out": tmp_path_factory.mktemp("benchmark"),
        "model": ["conjunctive", "abmil"],
        "seeds": 2,
        "annotations": cohort / "truth",
    }
    patchlight.benchmark(trained, **given)
    return given


def test_a_row_is_what_train_evaluate_and_compare_give(of_slides, trained, cohort, tmp_path):
    out, labels = of_slides["out"], of_slides["labels"]
    rows = read_csv(out / "benchmark.csv")
    assert [row["model"] + row["seed"] for row in rows] == [
        "conjunctive0",
        "conjunctive1",
        "abmil0",
        "abmil1",
    ]
    for model in ("conjunctive", "abmil"):
        given = {"model": model, "seed": 1, "fold_seed": 0, "heatmaps": "none", **QUICK}
        patchlight.train(trained, labels=labels, out=tmp_path / model, **given)
    scored = patchlight.evaluate(tmp_path / "abmil", labels=labels, annotations=cohort / "truth")
    compared = patchlight.compare(tmp_path / "abmil", tmp_path / "conjunctive", out=tmp_path / "c")
    paired = compared.metrics["differences"][0]["measures"]["auroc"]
    expected = {
        "auroc": scored.metrics[scored.metrics["main_level"]]["auroc"],
        "patch_average_precision": scored.metrics["patch"]["average_precision"],
        "auroc_difference": paired["difference"],
        "auroc_difference_lower": paired["interval"][0],
    }
    assert {key: float(rows[3][key]) for key in expected} == pytest.approx(expected)
    assert (rows[3]["dice"], rows[0]["auroc_difference"]) == ("", "")
    assert float(rows[0]["dice"]) >= 0 < float(rows[0]["seconds"])
    assert not list(out.rglob("heatmaps/*"))
    # The annotations are the truth that it is scored against, so it must not have learnt them.
    model = json.loads((out / rows[0]["folder"] / "model" / "model.json").read_text())
    assert model["marked_slides"] == 0


def test_the_table_has_each_models_mean_and_spread(of_slides):
    out = of_slides["out"]
    values = [float(row["patch_average_precision"]) for row in read_csv(out / "benchmark.csv")[2:]]
    cell = f"{fmean(values):.3f} ± {stdev(values):.3f}"
    *lines, _, caption = (out / "benchmark.md").read_text().splitlines()
    assert len(lines) == 4
    assert len({line.count("|") for line in lines}) == 1
    assert lines[3].startswith("| abmil |")
    assert cell in lines[3]
    assert cell in (out / "benchmark.html").read_text()
    assert cell.replace(" ± ", r"\,$\pm$\,") in (out / "benchmark.tex").read_text()
    assert "3 folds" in caption
    assert "conjunctive is an ensemble of 3 networks, averaged with mean pooling" in caption


def test_a_second_run_trains_and_scores_nothing(of_slides, trained, monkeypatch):
    out = of_slides["out"]
    table, models = (out / "benchmark.csv").read_text(), snapshot(out / "runs")
    monkeypatch.setattr(crossval, "train_fold", None)
    monkeypatch.setattr("patchlight.pipeline.benchmark.evaluate", None)
    patchlight.benchmark(trained, **of_slides)
    assert (out / "benchmark.csv").read_text() == table
    weights = [name for name in models if name.endswith(".safetensors")]
    assert [snapshot(out / "runs")[name] for name in weights] == [models[name] for name in weights]
    assert patchlight.status(out).counts["done"] == 12


def counted(monkeypatch, owner, name):
    """The list that gets the arguments of each call of a function."""
    calls = []
    original = getattr(owner, name)

    def counting(*arguments, **keywords):
        calls.append(arguments)
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, counting)
    return calls


def test_a_second_run_looks_only_into_runs_that_were_touched(tmp_path, monkeypatch):
    rows = write_bags(tmp_path, site=lambda index: "abc"[index % 3])
    given = {"model": ["mean-pooling", "abmil"], "seeds": 2}
    out = benchmark(tmp_path, **given).folder
    before = snapshot(out)
    checks = counted(monkeypatch, TrainingJob, "check")
    comparisons = counted(monkeypatch, compare_module, "compare_predictions")
    benchmark(tmp_path, **given)
    assert (checks, comparisons, snapshot(out)) == ([], [], before)

    run = out / "runs/bags/abmil/seed-1"
    table = (run / "predictions.csv").read_text()
    (run / "predictions.csv").write_text(table.replace("tumor", "TUMOR"))
    benchmark(tmp_path, **given)
    assert (run / "predictions.csv").read_text() == table
    assert {job.request.folder.root for job, _ in checks} == {run}
    assert len(comparisons) == 1

    # A site changes no model, but it does change each run's report.
    write_csv(tmp_path / "labels.csv", [row | {"site": row["site"] * 2} for row in rows])
    benchmark(tmp_path, **given)
    assert "aa" in (run / "figures/per_site.csv").read_text()

    model = (run / "model/model.json").read_text()
    np.save(tmp_path / "bags/s000.npy", bag(0, seed=99))
    benchmark(tmp_path, **given)
    assert (run / "model/model.json").read_text() != model


def test_features_and_annotations_are_read_once_for_all_runs(
    trained, cohort, tmp_path, monkeypatch
):
    truth = shutil.copytree(cohort / "truth", tmp_path / "truth")
    stores = counted(monkeypatch, BagStore, "__init__")
    reads = counted(monkeypatch, patch_metrics, "read_regions")
    given = {"labels": cohort / "labels.csv", "model": "abmil", "seeds": 2, "annotations": truth}
    first = benchmark(tmp_path, trained, **given)
    assert len(stores) == 1
    assert len(reads) == 12

    write_annotations(truth / "s01.geojson", square(0, 0, 128))
    second = benchmark(tmp_path, trained, **given)
    assert [path.name for path, *_ in reads[12:]] == ["s01.geojson"]
    key = "patch_average_precision"
    assert second.metrics["runs"][0][key] != first.metrics["runs"][0][key]


def test_a_model_that_is_added_with_other_folds_is_refused(of_slides, trained):
    before = snapshot(of_slides["out"])
    with pytest.raises(InputError, match="its folds is 3, not 4"):
        patchlight.benchmark(trained, **of_slides | {"folds": 4, "model": ["dsmil", "abmil"]})
    assert snapshot(of_slides["out"]) == before


def test_encoders_share_their_folds_although_one_lacks_a_slide(tmp_path, caplog):
    write_bags(tmp_path)
    other = shutil.copytree(tmp_path / "bags", tmp_path / "50%_a|b & c")
    next(other.iterdir()).unlink()
    # Two workers, so that the runs go through processes of their own.
    result = benchmark(tmp_path, tmp_path / "bags", other, model="mean-pooling", workers=2)
    assert "has no features of 1 slide" in caplog.text
    folds = []
    for run in result.metrics["runs"]:
        predictions = by_slide(result.folder / run["folder"] / "predictions.csv")
        folds.append({slide: row["fold"] for slide, row in predictions.items()})
    assert folds[0] == folds[1]
    assert len(folds[0]) == 23
    assert result.metrics["runs"][1]["auroc_difference"] == 0
    assert r"| 50%\_a\|b \& c |" in (result.folder / "benchmark.md").read_text()
    assert r"50\%\_a$|$b \& c &" in (result.folder / "benchmark.tex").read_text()


def test_a_run_that_fails_leaves_the_others_and_is_tried_again(tmp_path, monkeypatch, capsys):
    write_bags(tmp_path)
    (tmp_path / "study.yaml").write_text("model: [abmil, DSMIL]\nseeds: 1\nepochs: 1\nwidth: 8\n")
    words = ["benchmark", "bags", "--labels=labels.csv", "--out=out", "--config=study.yaml"]
    words += ["--workers=1", "--folds=2"]
    original = crossval.train_fold

    def without_memory_for_dsmil(spec, *arguments, **keywords):
        if spec.name == "dsmil":
            raise StoppedError("The GPU ran out of memory.")
        return original(spec, *arguments, **keywords)

    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(crossval, "train_fold", without_memory_for_dsmil)
        assert execute(words) == 1
    assert "dsmil (1 of 1 seed failed)" in capsys.readouterr().out
    assert [row["status"] for row in read_csv(tmp_path / "out/benchmark.csv")] == ["done", "failed"]
    assert execute(words) == 0


def test_another_task_has_its_own_measures_and_no_clam(tmp_path):
    write_outcome_bags(tmp_path, 45)
    runs = benchmark(tmp_path, **TASK_SETTINGS["survival"], folds=2, epochs=1).metrics["runs"]
    assert [run["model"] for run in runs] == ["conjunctive", "abmil", "dsmil", "transmil"]
    assert runs[1]["c_index_difference"] == pytest.approx(runs[1]["c_index"] - runs[0]["c_index"])


def test_slips_are_refused_before_any_training(tmp_path):
    write_bags(tmp_path)
    bags = tmp_path / "bags"
    (tmp_path / "empty").mkdir()
    (tmp_path / "empty" / "other.geojson").write_text("{}")
    (tmp_path / "truth").mkdir()
    (tmp_path / "truth" / f"{next(bags.iterdir()).stem}.geojson").write_text("{}")
    slips = [
        ("bags cannot be scored .* no coordinates", [bags], {"annotations": tmp_path / "truth"}),
        ("different folders", [bags, bags], {}),
        ("choose from conjunctive", [bags], {"model": ["abmil", "abmli"]}),
        ("--neighbours need", [bags], {"model": ["conjunctive", "abmil"], "neighbours": True}),
        ("is named after a slide", [bags], {"annotations": tmp_path / "empty"}),
        ("needs --annotations", [bags], {"annotation_value": "1=tumor"}),
    ]
    for message, features, settings in slips:
        with pytest.raises(InputError, match=message):
            benchmark(tmp_path, *features, **settings)
    assert not (tmp_path / "out").exists()
    (tmp_path / "benchmark.md").write_text("My notes")
    with pytest.raises(InputError, match="would be replaced"):
        benchmark(tmp_path, out=tmp_path)
