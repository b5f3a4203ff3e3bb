"""A researcher's own model, and results read in Python."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import patchlight
from patchlight import InputError
from patchlight.cli.app import execute
from patchlight.models import Bag, Schedule, fit, score_bags
from tests.cohorts import bag, by_slide, read_csv, stored_features, train, write_bags

MANUAL = (Path(__file__).parents[2] / "docs" / "python.md").read_text()
EXAMPLE = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)[-1]
NAME = "my_models:SpreadAttention"


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A working folder with bags, and the manual's example as my_models.py."""
    write_bags(tmp_path)
    (tmp_path / "my_models.py").write_text(EXAMPLE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("my_models", None)


def test_it_goes_through_the_pipeline_and_is_imported_only_when_named(here, capsys):
    result = train(here, model=NAME, width=16, epochs=6, folds=2, learning_rate=0.005)
    assert result.metrics["patient"]["auroc"] > 0.8
    del sys.modules["my_models"]
    predict = ["predict", "out", "bags", "--out", "new"]
    for words in (predict, ["train", "bags", "--labels", "labels.csv", "--out", "out"]):
        assert execute(words) == 2
        assert f"--model {NAME}" in " ".join(capsys.readouterr().err.split())
    with pytest.raises(InputError, match=NAME):
        patchlight.load_model("out")
    patchlight.evaluate("out", labels="labels.csv")
    assert "my_models" not in sys.modules
    assert execute([*predict, "--model", NAME]) == 0
    assert len(read_csv(here / "new" / "predictions.csv")) == 24


def test_fit_trains_a_copy_of_it():
    names = {}
    exec(EXAMPLE, names)
    torch.manual_seed(0)
    model, labels = names["SpreadAttention"]((12,), 2, width=16), np.arange(16) % 2
    bags = [Bag(bag(label, seed, size=20 + seed)) for seed, label in enumerate(labels)]
    before = score_bags(model, bags)[0].bag_logits
    trained = fit(model, bags, labels, schedule=Schedule(epochs=6, learning_rate=0.005)).model
    assert [scores.bag_logits.argmax() for scores in score_bags(trained, bags)] == labels.tolist()
    np.testing.assert_array_equal(score_bags(model, bags)[0].bag_logits, before)


@pytest.mark.parametrize(
    ("name", "problem"),
    [("nowhere:Net", "Put nowhere.py in"), ("my_models:Net", "Net"), ("json:loads", "no subclass")],
)
def test_a_name_that_gives_no_model_is_refused(here, name, problem):
    with pytest.raises(InputError, match=problem):
        train(here, model=name)


def test_a_data_frame_gives_what_its_file_gives_and_rate_and_width_are_used(here):
    settings = {"epochs": 2, "width": 8, "learning_rate": 0.01}
    train(here, "file", **settings)
    frame = pd.read_csv("labels.csv").set_index("slide")
    patchlight.train("bags", labels=frame, out="frame", folds=3, workers=1, **settings)
    assert by_slide(here / "frame/predictions.csv") == by_slide(here / "file/predictions.csv")
    assert (
        json.loads(Path("frame/model/model.json").read_text())["schedule"]["learning_rate"] == 0.01
    )
    shapes = [parameter.shape for parameter in patchlight.load_model("frame").folds[0].parameters()]
    assert (8, 12) in shapes


def test_features_scores_and_embeddings_are_read(trained, predicted):
    slide = patchlight.read_features(predicted, "s21")
    assert (slide.features.tobytes(), slide.coords.tobytes()) == stored_features(predicted)["s21"]
    row, model = by_slide(predicted / "predictions.csv")["s21"], patchlight.load_model(trained)
    assert model.predict(slide)["p_tumor"] == pytest.approx(float(row["p_tumor"]), abs=1e-4)
    scores = patchlight.read_scores(predicted, "s21")
    assert scores["evidence_tumor"].sum() == pytest.approx(float(row["logit_tumor"]), abs=1e-3)
    plain, weighted = (patchlight.slide_embeddings(predicted, m)["s21"] for m in (None, model))
    np.testing.assert_allclose(plain, slide.features.mean(axis=0), atol=1e-5)
    np.testing.assert_allclose(weighted, scores["weight"] @ slide.features, atol=1e-4)
    with pytest.raises(InputError, match="s20"):
        patchlight.read_scores(predicted, "s2")
