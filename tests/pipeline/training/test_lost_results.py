"""A result stays complete until its successor is complete."""

import json
import os
import shutil
from contextlib import suppress

import numpy as np
import pytest

import patchlight
from patchlight import InputError
from patchlight.cli.app import execute
from patchlight.report.page import lacks_figures
from patchlight.store.config import read_config
from patchlight.store.folder import OutputFolder
from patchlight.store.replacement import replace_result
from tests.cohorts import bag, read_csv, snapshot, train, write_bags, write_csv

QUICK = {"workers": 1, "device": "cpu"}


def complete_result(folder):
    """The name of the folder's model, once every part has been seen to belong to it."""
    notes = patchlight.status(folder).notes
    info = json.loads((folder / "model" / "model.json").read_text())
    assert not [note for note in notes if "to replace this one" not in note]
    assert read_config(folder / "config.yaml")["model"] == info["model"]
    slides = [row["slide"] for row in read_csv(folder / "predictions.csv")]
    pages = [
        folder / "heatmaps" / f"{slide}.html" for slide in slides if (folder / "heatmaps").exists()
    ]
    for path in (folder / "metrics.json", folder / "result.json", folder / "report.html", *pages):
        assert info["model_id"] in path.read_text(), path
    return info["model"]


def test_a_run_repeated_after_slides_were_archived_is_refused(trained_copy, cohort, tmp_path):
    slides = shutil.copytree(
        cohort / "slides", tmp_path / "slides", ignore=lambda _, names: sorted(names)[:4]
    )
    before = snapshot(trained_copy)
    with pytest.raises(
        InputError, match=r"12 slides, of which 4 are not among those given.*--overwrite"
    ):
        patchlight.run(slides, labels=cohort / "labels.csv", out=trained_copy, **QUICK)
    assert snapshot(trained_copy) == before


def test_a_damaged_feature_file_does_not_replace_the_model_with_one_of_fewer_slides(tmp_path):
    write_bags(tmp_path)
    train(tmp_path, epochs=1)
    (tmp_path / "bags" / "s003.npy").write_text("?")
    with pytest.raises(InputError, match="1 can no longer be read: s003"):
        train(tmp_path, epochs=1)


class Killed(BaseException):
    pass


def test_an_overwriting_run_that_stops_leaves_the_old_result_and_its_settings(trained_copy, cohort):
    def stop(stage, done, total):
        if stage == "Scoring slides" and done > 3:
            raise Killed

    arguments = {
        "labels": cohort / "labels.csv",
        "out": trained_copy,
        "model": "attention",
        "epochs": 1,
    }
    (trained_copy / "heatmaps" / "my notes.txt").write_text("mine")
    with pytest.raises(Killed):
        patchlight.run(cohort / "slides", overwrite=True, progress=stop, **arguments, **QUICK)
    assert complete_result(trained_copy) == "conjunctive"
    assert "unfinished" in patchlight.status(trained_copy).notes[0]
    patchlight.run(cohort / "slides", overwrite=True, **arguments, **QUICK)
    assert complete_result(trained_copy) == "attention"
    assert not (trained_copy / "lesions.csv").exists()
    assert (trained_copy / "heatmaps" / "my notes.txt").read_text() == "mine"


def test_a_kill_at_each_rename_of_the_replacement_leaves_one_complete_result(tmp_path, monkeypatch):
    write_bags(tmp_path)
    train(tmp_path, "old", epochs=1)
    train(tmp_path, "new", epochs=1, model="attention")
    left = []

    def counted(function):
        def call(*arguments):
            steps[0] -= 1
            if steps[0] < 0:
                raise Killed
            return function(*arguments)

        return call

    for point in range(24):
        folder, steps = shutil.copytree(tmp_path / "old", tmp_path / str(point)), [point]
        staged = OutputFolder(folder).staged("stage")
        shutil.copytree(tmp_path / "new", staged.home)
        with monkeypatch.context() as patch, suppress(Killed):
            for name in ("rename", "replace"):
                patch.setattr(os, name, counted(getattr(os, name)))
            replace_result(staged, lambda _: None)
        left.append(complete_result(folder))
    assert left == ["conjunctive"] * 2 + ["attention"] * 22


def test_of_two_trainings_into_one_folder_the_slower_is_refused(tmp_path):
    def other_finishes_first(stage, done, total):
        if stage == "Scoring slides" and not others:
            others.append(train(tmp_path, epochs=1, model="attention", overwrite=True))

    others = []
    write_bags(tmp_path)
    with pytest.raises(InputError, match="model is attention, not conjunctive"):
        train(tmp_path, epochs=1, progress=other_finishes_first)
    assert complete_result(tmp_path / "out") == "attention"


def test_a_predict_that_replaces_another_models_and_stops_leaves_that(
    trained_copy, predicted, tmp_path
):
    def stop(stage, done, total):
        raise Killed

    out = shutil.copytree(predicted, tmp_path / "out")
    path, before = trained_copy / "model" / "model.json", read_csv(out / "predictions.csv")
    model = json.loads(path.read_text())
    model["calibration"]["threshold"] = 0.123
    path.write_text(json.dumps(model))
    with pytest.raises(Killed):
        patchlight.predict(trained_copy, out, out=out, overwrite=True, progress=stop, **QUICK)
    assert read_csv(out / "predictions.csv") == before
    assert model["model_id"] in (out / "heatmaps" / "s20.geojson").read_text()


def test_an_empty_record_guards_the_result_and_the_same_command_repairs_it(tmp_path):
    write_bags(tmp_path)
    model_id = train(tmp_path, epochs=1).metrics["model_id"]
    (tmp_path / "out" / "result.json").write_text("")
    with pytest.raises(InputError, match=r"result\.json is damaged.*--overwrite"):
        train(tmp_path, epochs=1, model="attention")
    assert "damaged" in patchlight.status(tmp_path / "out").notes[0]
    assert train(tmp_path, epochs=1).metrics["model_id"] == model_id
    (tmp_path / "out" / "config.yaml").write_text("")
    with pytest.raises(InputError, match=r"config\.yaml is empty or cut short"):
        train(tmp_path, epochs=1)


@pytest.mark.parametrize(
    "names",
    [
        ["model/weights.safetensors"],
        ["predictions.csv", "cohort.csv", "report.html"],
        ["heatmaps/s03.png", "scores/s04.json", "metrics.json"],
    ],
    ids=str,
)
def test_files_that_were_cut_short_are_made_again(trained_copy, cohort, names):
    whole = {name: (trained_copy / name).read_bytes() for name in names}
    for name, data in whole.items():
        (trained_copy / name).write_bytes(data[: len(data) // 2])
    patchlight.train(trained_copy, labels=cohort / "labels.csv", out=trained_copy, **QUICK)
    assert [name for name in names if (trained_copy / name).read_bytes() != whole[name]] == []


def test_status_reports_an_unfinished_training(tmp_path, capsys):
    def stop(stage, done, total):
        if stage == "Training folds" and done > 2:
            raise Killed

    write_bags(tmp_path)
    with pytest.raises(Killed):
        train(tmp_path, epochs=1, progress=stop)
    execute(["status", str(tmp_path / "out")])
    assert "A training is unfinished, with 2 folds done" in capsys.readouterr().out


def test_other_features_of_the_same_slides_do_not_replace_a_model_but_one_new_scan_does(tmp_path):
    rows = write_bags(tmp_path)
    first = train(tmp_path, epochs=1).metrics["model_id"]
    np.save(tmp_path / "bags" / "s000.npy", bag(0, 999))
    assert train(tmp_path, epochs=1).metrics["model_id"] != first
    for index, row in enumerate(rows):
        np.save(tmp_path / "bags" / row["slide"], bag(index % 2, 100 + index))
    with pytest.raises(InputError, match=r"other features.*--overwrite"):
        train(tmp_path, epochs=1)


def test_a_stopped_training_on_another_cohort_leaves_no_file_of_its_own(tmp_path, monkeypatch):
    def files(folder):
        return {name: state for name, state in snapshot(folder).items() if "checkp" not in name}

    def stop(*arguments):
        raise Killed

    write_bags(tmp_path)
    train(tmp_path, epochs=1)
    before, other = files(tmp_path / "out"), tmp_path / "other"
    rows = write_bags(other, 12)
    for row in rows:
        (other / "bags" / f"{row['slide']}.npy").rename(other / "bags" / f"n{row['slide']}.npy")
    write_csv(other / "labels.csv", [row | {"slide": f"n{row['slide']}"} for row in rows])
    with monkeypatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
        patch.setattr("patchlight.pipeline.train.replace_result", stop)
        train(other, out=tmp_path / "out", epochs=1, overwrite=True)
    assert files(tmp_path / "out") == before
    train(other, out=tmp_path / "out", epochs=1, overwrite=True)
    listed = [row["slide"] for row in read_csv(tmp_path / "out" / "slides.csv")]
    assert listed == [f"n{row['slide']}" for row in rows]


@pytest.mark.parametrize("name", ["roc.svg", "roc.csv"])
def test_a_deleted_figure_comes_back(tmp_path, name):
    write_bags(tmp_path)
    options = {"labels": tmp_path / "labels.csv", "out": tmp_path / "out", "folds": 2, "epochs": 1}
    patchlight.train(tmp_path / "bags", **options)
    assert not lacks_figures(OutputFolder(tmp_path / "out"))
    figure = tmp_path / "out" / "figures" / name
    before = figure.read_bytes()
    figure.unlink()
    patchlight.train(tmp_path / "bags", **options)
    assert figure.read_bytes() == before
