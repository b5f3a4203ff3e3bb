"""Send, review, take back and retrain: from a copy on disk, and through `view`."""

import shutil

import pytest
from playwright.sync_api import expect

import patchlight
from patchlight.tiling.annotations import read_annotations
from tests.browser.pages import (
    change_reader,
    colour_at,
    drag_around,
    give_name,
    load_file,
    look_at,
    on_screen,
    open_case,
    open_copy,
    ready,
    saved,
    send_back,
)
from tests.cohorts import read_csv

COMMENT = "=1+1 <img src=x onerror=alert(1)>\n胃癌"


def review(page):
    """Agree with s01 and accept its lesion. Then annotate s02, and disagree with it."""
    open_case(page, "s01")
    page.keyboard.press("y")
    page.keyboard.press("a")
    drag_around(page, 448, 128, 192, "normal")
    give_name(page, "Reader A")
    page.fill("#comment", COMMENT)
    page.reload()
    expect(ready(page).locator("#agree")).to_have_attribute("aria-pressed", "true")
    expect(page.locator("#comments")).to_contain_text("onerror")
    expect(page.locator("#regions li")).to_have_count(1)
    page.keyboard.press("n")
    expect(page.locator("h1")).to_have_text("s02")
    ready(page).select_option("#diagnosis", "tumor")
    expect(page.locator("#disagree")).to_have_attribute("aria-pressed", "true")


def check_and_retrain(folder, cohort, visit):
    first, second = read_csv(folder / "reviews.csv")
    assert (first["reader"], first["verdict"], first["findings_accepted"]) == (
        "Reader A",
        "agree",
        "1",
    )
    assert (first["comment"], first["changed_after_call"]) == ("'" + COMMENT, "False")
    assert (second["diagnosis"], second["changed_after_call"]) == ("tumor", "True")
    regions = {
        r.name: r.shape for r in read_annotations(folder / "reviews/s01.geojson", None).regions
    }
    assert regions["normal"].bounds == pytest.approx((448, 128, 640, 320), abs=2)
    assert regions["tumor"].bounds == pytest.approx((128, 128, 384, 384), abs=8)
    report = visit((folder / "report.html").as_uri())
    expect(report.locator("#readers + div")).to_contain_text("1 of 2")
    expect(report.locator(".comment").first).to_have_text(COMMENT)
    named = {"labels": cohort / "labels.csv", "annotations": folder / "reviews", "epochs": 2}
    result = patchlight.train(folder, out=folder, overwrite=True, workers=1, **named)
    assert result.metrics["marks"]["patches"] == {"normal": 9, "tumor": 16}
    assert "Reader A" in (folder / "report.html").read_text()


def test_from_a_copy_on_disk(visit, another_browser, trained_copy, cohort, tmp_path):
    patchlight.export(trained_copy, to="share", slides=["s01", "s02"], with_names=True)
    copy = shutil.move(trained_copy / "share", tmp_path / "a stick #1")
    page = ready(visit((copy / "index.html").as_uri(), copy.as_uri()))
    review(page)
    page.click("text=All slides")
    assert ready(page).locator(".review").all_inner_texts() == ["agree: tumor", "disagree: tumor"]
    returned = send_back(page, tmp_path)
    page = load_file(open_copy(another_browser(), copy), returned)
    expect(page.locator(".review").first).to_have_text("agree: tumor")
    for _ in range(2):
        assert not patchlight.collect(trained_copy, returned).failed
    check_and_retrain(trained_copy, cohort, visit)


def test_through_view(visit, trained_copy, cohort):
    with patchlight.view(trained_copy) as viewer:
        page = ready(visit(viewer.url))
        review(page)
        saved(page)
    check_and_retrain(trained_copy, cohort, visit)


def test_a_blind_reader_sees_the_prediction_only_after_their_own(visit, trained_copy, tmp_path):
    copy = patchlight.export(trained_copy, to="share", slides="s01", blind=True).folder
    page = open_case(ready(visit((copy / "index.html").as_uri(), copy.as_uri())), "Case 1")
    give_name(page, "Reader A")
    page.mouse.move(*on_screen(page, 224, 224))
    page.select_option("#diagnosis", "normal")
    for hidden in ("#call", "#findings", "#values", "#agree", ".leaflet-heat-pane canvas"):
        expect(page.locator(hidden)).to_be_hidden()
    bare = colour_at(page, 224, 224)
    page.click("#reveal")
    expect(page.locator("#call strong")).to_have_text("tumor")
    assert colour_at(page, 224, 224)[2] < bare[2] - 40
    assert "Label" not in page.inner_text("aside")
    page.keyboard.press("y")
    expect(change_reader(page).locator("#call")).to_be_hidden()
    result = patchlight.collect(trained_copy, send_back(page, tmp_path))
    (row,) = read_csv(trained_copy / "reviews.csv")
    assert [
        row[key] for key in ("slide", "blind_diagnosis", "diagnosis", "changed_after_call")
    ] == ["s01", "normal", "tumor", "True"]
    reader = result.metrics["readers"]["Reader A"]
    assert (reader["agrees_blind"]["yes"], reader["agrees"]["yes"]) == (0, 1)


def test_two_tabs_and_a_stopped_server_lose_nothing(visit, faults, trained_copy):
    with patchlight.view(trained_copy) as viewer:
        tabs = [ready(visit(viewer.url + "heatmaps/s01.html", viewer.url, True)) for _ in "ab"]
        for number, tab in enumerate(tabs):
            drag_around(tab, 448, 64 + 200 * number, 100, "normal")
            tab.fill("#comment", f"tab {number}")
            saved(tab)
    tab.locator("#comment").blur()
    tab.keyboard.press("r")
    expect(tab.locator("#saved")).to_contain_text("The viewer has stopped")
    expect(tab.locator("#download")).to_be_visible()
    with patchlight.view(trained_copy) as viewer:
        saved(ready(visit(viewer.url, new_tab=True)))
    (row,) = read_csv(trained_copy / "reviews.csv")
    assert (row["regions"], row["comment"], row["findings_rejected"]) == ("2", "tab 0\ntab 1", "1")
    for page in tab.context.pages:  # Or they go on asking for the servers that have stopped.
        page.close()
    faults.clear()


def test_corners_by_click_make_a_region_that_can_be_removed(visit, trained_copy):
    with patchlight.view(trained_copy) as viewer:
        page = ready(visit(viewer.url + "heatmaps/s00.html", viewer.url))
        page.click("#draw")
        for corner in ((100, 100), (300, 100), (300, 300)):
            page.mouse.click(*on_screen(page, *corner))
        page.keyboard.press("Enter")
        expect(page.locator("#regions li")).to_have_count(1)
        saved(page)
        (region,) = read_annotations(trained_copy / "reviews/s00.geojson", None).regions
        assert region.shape.area == pytest.approx(20_000, rel=0.03)
        page.click("#regions .remove")
        saved(page)
    assert not read_annotations(trained_copy / "reviews/s00.geojson", None).regions


def test_a_large_slide_is_sharp_at_its_finding_and_says_where_that_ends(visit, large_result):
    copy = patchlight.export(large_result, to="share", max_mb=3).folder
    page = open_case(ready(visit((copy / "index.html").as_uri(), copy.as_uri())), "Case 1")
    page.keyboard.press("h")
    look_at(page, 5120, 3000, 2)
    page.wait_for_selector(".leaflet-tile-pane .leaflet-tile-loaded")
    expect(page.locator(".leaflet-tile:not(.leaflet-tile-loaded)")).to_have_count(0)
    assert colour_at(page, 5124, 3000)[0] < 140 < 190 < colour_at(page, 5116, 3000)[0]
    expect(page.locator("#notice")).to_be_hidden()
    look_at(page, 600, 600, 0)
    expect(page.locator("#notice")).to_contain_text("only inside the dashed line")
