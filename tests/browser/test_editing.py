"""Entering a review, by keys, mouse and finger, and taking any of it back."""

import json

import pytest
from playwright.sync_api import expect

import patchlight
from tests.browser.pages import centre, drag_around, look_at, on_screen, open_served, ready, saved
from tests.cohorts import read_csv


@pytest.fixture
def viewer(trained_copy):
    with patchlight.view(trained_copy) as viewer:
        yield viewer


def test_keys_work_wherever_the_focus_is_and_choose_from_no_list(visit, viewer, trained_copy):
    page = open_served(visit, viewer, "s01")
    look_at(page, 300, 200, 1)
    for control in ("#diagnosis", "#layer", "#opacity", "#shown", "#draw", "#next"):
        page.focus(control)
        x = centre(page)[0]
        shown = page.is_checked("#shown")
        for key in ("ArrowRight", "h", "t", "w"):
            page.keyboard.press(key)
        assert (centre(page)[0], page.is_checked("#shown")) == (pytest.approx(x + 40), not shown)
    assert (page.input_value("#layer"), page.input_value("#opacity")) == ("Probability", "40")
    page.keyboard.press("-")
    page.wait_for_function("() => map.getZoom() === 0")
    page.focus("#shown")
    page.press("#class", "Tab")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#threshold")).to_have_value("1")
    page.press("#diagnosis", "n")
    expect(page.locator("h1")).to_have_text("s02")
    saved(ready(page))
    assert not (trained_copy / "review-log").exists()


def test_regions_and_comments_are_edited_and_every_step_is_undone(visit, viewer, trained_copy):
    page = open_served(visit, viewer, "s01")
    regions = trained_copy / "reviews" / "s01.geojson"
    page.fill("#comment", "first")
    page.reload()
    for y in (64, 192, 320):
        drag_around(ready(page), 448, y, 100, "normal")
    page.dblclick("#regions .remove >> nth=0")
    expect(page.locator("#regions li")).to_have_count(2)
    page.select_option("#regions select >> nth=0", "tumor")
    page.click("#comments .edit")
    page.keyboard.type(", edited")
    page.keyboard.press("Escape")
    for key in "yr":
        page.keyboard.press(key)
    saved(page)
    (row,) = read_csv(trained_copy / "reviews.csv")
    assert (row["comment"], row["verdict"], row["regions"]) == ("first, edited", "agree", "2")

    classes = [
        f["properties"]["classification"] for f in json.loads(regions.read_text())["features"]
    ]
    in_qupath = {one["name"]: f"#{bytes(one['color']).hex()}" for one in classes}
    outlines = page.locator(".leaflet-regions-pane path").all()
    assert [path.get_attribute("stroke") for path in outlines] == [
        in_qupath["tumor"],
        in_qupath["normal"],
    ]

    for key in ("u", "Control+z", "u", "u"):
        page.keyboard.press(key)
    page.click("#undo")
    expect(page.locator("#comment")).to_have_value("first")
    saved(page)
    (row,) = read_csv(trained_copy / "reviews.csv")
    undone = ("comment", "verdict", "diagnosis", "findings_rejected", "regions")
    assert [row[column] for column in undone] == ["first", "", "", "0", "3"]
    assert "tumor" not in regions.read_text()


def test_an_outline_with_no_area_or_off_the_slide_is_not_kept(visit, viewer):
    page = open_served(visit, viewer, "s01")
    look_at(page, 384, 256, -1)
    for fault, corners in {
        "no area": ((100, 100), (200, 200), (400, 400)),
        "off the slide": ((-300, 400), (-60, 400), (-60, 700)),
        None: ((-100, 100), (900, 100), (900, 300), (-100, 300)),
    }.items():
        page.keyboard.press("m")
        for corner in corners:
            page.mouse.click(*on_screen(page, *corner))
        page.keyboard.press("Enter")
        expect(page.locator("#regions li")).to_have_count(0 if fault else 1)
        if fault:
            expect(page.locator("#not-kept")).to_contain_text(fault)


def test_a_finger_finishes_or_cancels_an_outline_and_hits_every_control(another_browser, viewer):
    tablet = another_browser(
        has_touch=True, is_mobile=True, viewport={"width": 820, "height": 1180}
    )
    page = open_served(tablet, viewer, "s01")
    for button, kept in (("#cancel", 0), ("#finish", 1)):
        page.tap("#draw")
        for corner in ((100, 200), (300, 200), (300, 400)):
            page.touchscreen.tap(*on_screen(page, *corner))
        page.tap(button)
        expect(page.locator("#regions li")).to_have_count(kept)
    page.tap("#draw")
    small = """[...document.querySelectorAll("a, button, select, input:not(#shown), #key label")]
        .filter((one) => one.offsetWidth && Math.min(one.offsetWidth, one.offsetHeight) < 44)
        .map((one) => one.outerHTML)"""
    assert page.evaluate(small) == []
    saved(page)
    assert ready(tablet(viewer.url)).evaluate(small) == []
