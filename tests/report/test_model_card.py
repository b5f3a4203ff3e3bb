"""model/README.md says what ran, names nobody, and does not lose a person's edits."""

import re
import shutil
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import patchlight
from patchlight.report.model_card import write_training_card
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import PatchMetrics, read_metrics
from patchlight.store.model_info import find_model
from patchlight.store.outcomes import read_outcomes
from tests.cohorts import (
    GEOMETRY,
    TASK_SETTINGS,
    read_csv,
    train,
    write_bags,
    write_outcome_bags,
)

QUICK = {"epochs": 2, "heatmaps": "none"}


def card_of(folder):
    return ModelCard.load(folder / "model" / "README.md")


def page_of(folder):
    markdown = MarkdownIt().enable(["table", "strikethrough"])
    return BeautifulSoup(markdown.render(card_of(folder).text), "html.parser")


def rows_of(folder):
    """The cells of every table, by the first cell of their row."""
    rows = ([cell.text for cell in row("td")] for row in page_of(folder)("tr"))
    return {row[0]: row[1:] for row in rows if row}


def assert_names_nobody(folder):
    text = (folder / "model" / "README.md").read_text("utf-8")
    for row in read_csv(folder / "predictions.csv"):
        for name in (row["slide"], row["patient"]):
            assert not re.search(rf"(?<![\w.]){re.escape(name)}(?!\w)", text), name
    assert not re.search(r"(?<![\w:/])/\w+/", text)


def test_it_has_the_task_the_recipe_the_cohort_the_results_and_its_use(trained, tiny):
    rows, card = rows_of(trained), card_of(trained)
    assert rows["Outputs"] == ["normal, tumor"]
    assert rows["Patches"] == ["32 px at 1 µm per pixel"]
    assert rows["Slides trained on"] == ["12"]
    main = read_metrics(OutputFolder(trained)).main
    assert rows["Accuracy"][0].startswith(f"{main.measures['accuracy']:.3f} (")
    assert f"{main.intervals['accuracy'][0]:.3f} to" in rows["Accuracy"][0]
    assert card.data.library_name == "patchlight"
    assert {one.metric_type for one in card.data.eval_results} >= {"accuracy", "sensitivity"}
    assert len([line for line in page_of(trained).pre.text.splitlines() if line]) == 3
    assert Path(tiny["encoder"]).name not in card.content
    assert_names_nobody(trained)


@pytest.mark.parametrize("encoder", ["uni", "uni=/people/ann/uni.bin", "/people/ann/UNI"])
def test_a_presets_licence_is_stated_wherever_its_weights_were(trained_copy, encoder):
    folder, info = find_model(trained_copy)
    recipe = info.origin.recipe.model_copy(update={"encoder": encoder})
    info.model_copy(update={"origin": info.origin.of(recipe)}).save(folder / "model.json")
    write_training_card(OutputFolder(trained_copy))
    assert rows_of(trained_copy)["Encoder's licence"] == ["CC BY-NC-ND 4.0"]
    assert card_of(trained_copy).data.base_model == "MahmoodLab/UNI"
    assert "people" not in card_of(trained_copy).content


def test_cautions_about_slides_do_not_bring_their_names(trained_copy):
    folder = OutputFolder(trained_copy)
    patch = PatchMetrics(unreadable_annotations=["s01"], annotated_background_slides=["s02"])
    metrics = read_metrics(folder).having(patch=patch, labels_changed_after_call=["s03"])
    metrics.save(folder.metrics)
    write_training_card(folder)
    assert "changed the labels of 1 slide after" in card_of(trained_copy).text
    assert_names_nobody(trained_copy)


@pytest.mark.parametrize(
    ("task", "measure"),
    [
        ("survival", "Concordance index"),
        ("regression", "Pearson's correlation"),
        ("ordinal", "Quadratic kappa"),
        ("multilabel", "Mean AUROC"),
    ],
)
def test_every_task_has_a_card_whose_lines_of_use_run(task, measure, tmp_path, monkeypatch, capsys):
    write_outcome_bags(tmp_path, 36)
    covariates = ["age"] if task == "survival" else []
    settings = TASK_SETTINGS[task] | GEOMETRY | QUICK
    folder = train(tmp_path, site="site", covariate=covariates, **settings).folder
    rows = rows_of(folder)
    assert rows["Task"] == [task]
    assert re.fullmatch(r"\S+ \(\S+ to \S+\)", rows[measure][0])
    assert card_of(folder).data.eval_results[0].metric_name == measure
    assert_names_nobody(folder)

    monkeypatch.chdir(tmp_path)
    shutil.copy("bags/s001.h5", "slide.h5")
    Path("covariates.csv").write_text("slide,age\nslide,60\n")
    exec(page_of(folder).pre.text.replace("hf-hub:OWNER/REPO", "out/model"), {})
    assert "'slide': 'slide'" in capsys.readouterr().out


def test_renamed_labels_the_folds_and_every_term_are_explained(tmp_path):
    write_bags(tmp_path, 18, grade=lambda index: (0, 1, 0, 2)[index % 4])
    classes = ["0=benign", "1=cancer", "2=cancer"]
    settings = {"target": "grade", "classes": classes, "patient_column": "none"}
    folder = train(tmp_path, **settings, **QUICK).folder
    text = page_of(folder).text
    assert rows_of(folder)["Labels renamed"] == ["0 to benign; 1, 2 to cancer"]
    assert "predicts 'grade' as benign or cancer from" in text
    assert "predicted 'grade' as benign or cancer: AUROC" in text
    assert "1, 2 to cancer" in (folder / "report.html").read_text()
    assert text.index("cross-validation in 3 folds") < text.index("had not seen")
    assert "Tests saved is the share" in text
    assert "Medium severity means" in text
    assert "patient" not in text.lower()


def test_a_fault_of_many_training_slides_is_a_limit(trained_copy):
    folder = OutputFolder(trained_copy)
    outcomes = list(read_outcomes(folder).values())
    for coarse, is_listed in ((1, False), (12, True)):
        for outcome in outcomes[:coarse]:
            outcome.model_copy(update={"mpp": 1.6}).save(folder.outcome(outcome.slide))
        write_training_card(folder)
        assert ("enlarged 1.6 times" in page_of(trained_copy).text) == is_listed
    assert "12 of the cohort's 12 slides: The scan is coarser" in page_of(trained_copy).text
    assert_names_nobody(trained_copy)


def test_class_names_stay_text(tmp_path):
    classes = ("a|b *c* _d_ `e` ~~f~~ \\", "<img src=x> [g](http://x.invalid) &amp; {{ 1 }} #")
    write_bags(tmp_path, 18, classes)
    folder = train(tmp_path, positive=classes[1], **QUICK).folder
    assert rows_of(folder)["Outputs"] == [", ".join(classes)]
    assert rows_of(folder)[f"Patients of {classes[0]}"] == ["9"]
    assert not page_of(folder)(["img", "a", "em", "s"])


def test_a_lost_card_comes_back_and_an_edited_one_is_kept(tmp_path, caplog):
    write_bags(tmp_path, 18)
    model = train(tmp_path, **QUICK).folder / "model"
    card = model / "README.md"
    written = card.read_text("utf-8")
    card.unlink()
    train(tmp_path, **QUICK)
    assert card.read_text("utf-8") == written

    edited = written.replace("library_name:", "license: mit\nlibrary_name:")
    card.write_text(edited, "utf-8")
    train(tmp_path, **QUICK)
    assert card.read_text("utf-8") == edited

    for seed in (1, 2):
        train(tmp_path, seed=seed, overwrite=True, **QUICK)
        assert find_model(model)[1].model_id in card.read_text("utf-8")
        assert [path.read_text("utf-8") for path in model.glob("README.*.md")] == [edited]
    assert "README.earlier-1.md" in caplog.text


def test_a_calibrated_model_has_its_own_threshold_and_the_trainings_results(trained, tmp_path):
    patchlight.calibrate(trained, out=tmp_path / "first", threshold=0.3)
    patchlight.calibrate(tmp_path / "first", out=tmp_path / "second", threshold=0.2)
    rows = rows_of(tmp_path / "second")
    assert rows["Predicted from a probability of"] == ["0.2 for tumor"]
    assert rows["AUROC"] == rows_of(trained)["AUROC"]
    assert "were not measured again" in page_of(tmp_path / "second").text
    assert not card_of(tmp_path / "second").data.eval_results


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
def test_an_earlier_releases_model_gets_a_card(version, tmp_path):
    stored = Path(__file__).parents[1] / "stored" / f"{version}-study.tar.xz"
    shutil.unpack_archive(stored, tmp_path, filter="data")
    folder = tmp_path / "trained"
    patchlight.train(folder, labels=tmp_path / "labels.csv", out=folder, workers=1)
    assert "AUROC" in rows_of(folder)
    assert_names_nobody(folder)
