"""Judging lesions and candidates, and what a page may carry over from another slide or reader."""

import json
import threading
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect

import patchlight
from patchlight.addons.review.site import Site
from patchlight.heatmaps.records import FalseAlarms
from patchlight.heatmaps.scores import PatchScores
from tests.browser.pages import (
    centre,
    change_reader,
    drag_around,
    look_at,
    on_screen,
    open_case,
    open_copy,
    open_served,
    ready,
    saved,
    send_back,
)
from tests.cohorts import by_slide, read_csv

# The middles of s01's findings, and of the candidate on s00.
FIRST, SECOND, CANDIDATE = (256, 256), (576, 192), (608, 416)


def plant(folder, slide, log_odds_by_square):
    """Give a slide's patches these log-odds inside squares of (x, y, side), and -6 elsewhere."""
    path = folder / "scores" / f"{slide}.h5"
    scores = PatchScores.load(path)
    odds = np.full(len(scores.coords), -6.0)
    for (x, y, side), value in log_odds_by_square.items():
        offsets = scores.coords - (x, y)
        odds[((offsets >= 0) & (offsets < side)).all(axis=1)] = value
    logits = np.float32(np.outer(odds, [-0.5, 0.5]))
    rates = FalseAlarms((5.0,) * 20, len(odds))
    replace(scores, logits=logits, false_alarms=rates).save(path)


@pytest.fixture
def folder(trained_copy):
    """s01 has two lesions and a candidate, and s00 only a candidate."""
    candidate = {(576, 384, 64): 0.3}
    plant(trained_copy, "s01", {(128, 128, 256): 6, (512, 128, 128): 6} | candidate)
    plant(trained_copy, "s00", candidate)
    return trained_copy


def judged(page):
    return page.evaluate(
        """[...document.querySelectorAll("#findings .judge")].map(
            (cell) => cell.querySelector("[aria-pressed=true]")?.value ?? "")"""
    )


def test_the_keys_go_to_the_first_lesion_and_judge_only_what_is_in_sight(visit, folder):
    with patchlight.view(folder) as viewer:
        page = open_served(visit, viewer, "s01")
        for middle in (FIRST, SECOND, FIRST):
            page.keyboard.press("f")
            assert centre(page) == pytest.approx(middle, abs=10)
            lit = page.locator("#map path[stroke='#00e5ff']").bounding_box()
            lit_middle = (lit["x"] + lit["width"] / 2, lit["y"] + lit["height"] / 2)
            assert lit_middle == pytest.approx(tuple(on_screen(page, *middle)), abs=20)
        page.click("#findings [value=accepted] >> nth=0")
        expect(page.locator("#findings .current button").first).to_have_text("1")

        page.click("#candidates summary")
        page.click("#candidates button >> nth=0")
        page.keyboard.press("r")
        assert judged(page) == ["accepted", "", "rejected"]
        assert centre(page) == pytest.approx(SECOND, abs=10)

        look_at(page, 100, 450, 2)
        page.keyboard.press("r")
        assert judged(page) == ["accepted", "", "rejected"]
        assert centre(page) == pytest.approx(SECOND, abs=10)
        page.keyboard.press("a")
        saved(page)
        page.reload()
        assert judged(ready(page)) == ["accepted", "accepted", "rejected"]
        expect(page.locator("#candidates [value=rejected]")).to_be_visible()


def test_judged_candidates_come_back_from_a_copy_and_are_trained_on(
    visit, folder, cohort, tmp_path
):
    copy = patchlight.export(folder, to="share", slides=["s00", "s01"], with_names=True).folder
    page = open_case(open_copy(visit, copy), "s00")
    page.keyboard.press("r")
    assert judged(page) == [""], "The candidate is not outlined yet."
    page.keyboard.type("fr")
    page.click("#next")
    expect(page.locator("h1")).to_have_text("s01")
    ready(page).click("#candidates summary")
    page.click("#candidates [value=accepted]")
    assert not patchlight.collect(folder, send_back(page, tmp_path)).failed

    rows = read_csv(folder / "reviews.csv")
    counts = [(row["findings_accepted"], row["findings_rejected"]) for row in rows]
    assert counts == [("0", "1"), ("1", "0")]
    assert "disagreement with the model" not in (folder / "report.html").read_text()
    named = {"labels": cohort / "labels.csv", "annotations": folder / "reviews"}
    result = patchlight.train(folder, out=tmp_path / "b", folds=2, epochs=1, workers=1, **named)
    assert result.metrics["marks"]["patches"] == {"normal": 1, "tumor": 1}


def test_undo_while_drawing_takes_back_corners_and_nothing_else(visit, trained_copy):
    with patchlight.view(trained_copy) as viewer:
        page = open_served(visit, viewer, "s00")
        drag_around(page, 448, 64, 100, "normal")
        page.keyboard.press("m")
        page.mouse.click(*on_screen(page, 50, 450))
        page.keyboard.type("uu")
        expect(page.locator("#undo")).to_be_disabled()
        for corner in ((100, 100), (300, 100), (600, 450)):
            page.mouse.click(*on_screen(page, *corner))
        page.click("#undo")
        page.mouse.click(*on_screen(page, 300, 300))
        page.click("#finish")
        expect(page.locator("#regions li")).to_have_count(2)
        saved(page)
    drawn = json.loads((trained_copy / "reviews" / "s00.geojson").read_text())["features"][1]
    corners = np.reshape(drawn["geometry"]["coordinates"], (-1, 2))
    assert [*corners.min(axis=0), *corners.max(axis=0)] == pytest.approx(
        [100, 100, 300, 300], abs=2
    )


def test_a_second_blind_reader_starts_from_the_whole_slide_and_the_whole_list(visit, trained_copy):
    copy = patchlight.export(trained_copy, to="share", slides=["s01", "s03"], blind=True).folder
    page = open_copy(visit, copy)
    page.fill("#search", "Case 1")
    whole = centre(open_case(page, "Case 1"))
    page.select_option("#diagnosis", "tumor")
    page.click("#reveal")
    page.keyboard.press("f")
    assert centre(page) != pytest.approx(whole, abs=20)
    assert centre(change_reader(page)) == pytest.approx(whole, abs=2)
    expect(page.locator("#place")).to_have_text("1 of 2")


def test_the_weight_layer_stays_with_its_slide(visit, trained):
    with patchlight.view(trained) as viewer:
        page = open_served(visit, viewer, "s01")
        page.select_option("#layer", "Weight")
        assert open_served(visit, viewer, "s02").input_value("#layer") == "Probability"
        assert open_served(visit, viewer, "s01").input_value("#layer") == "Weight"


def test_a_viewer_that_hangs_is_reported_and_saves_once_it_answers(
    visit, trained_copy, monkeypatch
):
    thawed = threading.Event()
    take = Site.take
    monkeypatch.setattr(Site, "take", lambda *both: thawed.wait(30) and take(*both))
    with patchlight.view(trained_copy) as viewer:
        page = open_served(visit, viewer, "s01")
        page.keyboard.press("y")
        expect(page.locator("#saved")).to_contain_text("does not answer", timeout=10_000)
        expect(page.locator("#download")).to_be_visible()
        thawed.set()
        saved(page)
    assert by_slide(trained_copy / "reviews.csv")["s01"]["verdict"] == "agree"


@pytest.mark.parametrize("way_out", ["port", "file"])
def test_a_viewer_on_another_port_knows_of_unsent_work(
    visit, faults, trained_copy, tmp_path, way_out
):
    with patchlight.view(trained_copy) as first:
        second = patchlight.view(trained_copy)
        tab = open_served(visit, first, "s01")
    port = int(tab.evaluate("location.port"))
    with second:
        tab.keyboard.press("y")
        expect(tab.locator("#saved")).to_contain_text("The viewer has stopped")
        returned = send_back(tab, tmp_path)
        tab.close()
        page = ready(visit(second.url, new_tab=True))
        expect(page.locator("#saved")).to_contain_text(f"with --port {port}")
        if way_out == "file":
            patchlight.collect(trained_copy, returned)
        else:
            with patchlight.view(trained_copy, port=port) as again:
                saved(ready(visit(again.url)))
        saved(ready(visit(second.url)))
        page.close()
    assert by_slide(trained_copy / "reviews.csv")["s01"]["verdict"] == "agree"
    faults.clear()
