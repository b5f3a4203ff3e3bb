"""Pages of several classes, and of each task."""

from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect

import patchlight
from patchlight.heatmaps.page import render_page
from patchlight.heatmaps.scores import PatchScores
from patchlight.tiling import Slide
from tests.browser.pages import open_case, ready, saved
from tests.cohorts import GEOMETRY, TASK_SETTINGS, read_csv, train, write_outcome_bags

LEGENDS = {
    "survival": "higher risk",
    "regression": "higher",
    "ordinal": "higher grade",
    "multilabel": "positive",
}


@pytest.mark.parametrize("task", TASK_SETTINGS)
def test_each_task_is_shown_and_reviewed(visit, tmp_path, task):
    write_outcome_bags(tmp_path, 24)
    folder = train(tmp_path, folds=2, epochs=2, **TASK_SETTINGS[task], **GEOMETRY).folder
    with patchlight.view(folder) as viewer:
        page = open_case(ready(visit(viewer.url)), "s003")
        expect(page.locator("#legend")).to_contain_text(LEGENDS[task])
        expect(page.locator("#support")).to_contain_text("of the patches give evidence towards")
        assert page.locator("#class option").count() == (2 if task == "multilabel" else 1)
        page.mouse.move(750, 400)
        expect(page.locator("#values")).to_contain_text("Evidence on")
        page.keyboard.press("d")
        saved(page)
    assert read_csv(folder / "reviews.csv")[0]["verdict"] == "disagree"
    assert "0 of 1" in (folder / "report.html").read_text()


def test_every_one_of_five_classes_has_its_pictures(visit, trained, cohort, tmp_path):
    scores = PatchScores.load(trained / "scores" / "s01.h5")
    logits = np.random.default_rng(0).normal(0, 2, (len(scores.coords), 5)).astype(np.float32)
    five = {"classes": tuple("abcde"), "drawn_class": "b", "background": None, "evidence": logits}
    scores = replace(scores, logits=logits, slide_logits=logits.sum(axis=0), **five)
    with Slide(cohort / "slides" / "s01.tiff") as slide:
        (tmp_path / "a.html").write_text(render_page(scores, slide), encoding="utf-8")
    page = ready(visit((tmp_path / "a.html").as_uri()))
    for index in range(5):
        page.select_option("#class", index=index)
        assert page.locator(".patches button").count() == page.locator(".patches img").count() == 8
