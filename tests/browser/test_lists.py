"""The list of cases and the report's tables: on a desktop, a tablet and paper, drawn or not."""

import io
import unicodedata
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect
from pypdf import PdfReader

import patchlight
from tests.browser.pages import (
    change_reader,
    colour_at,
    open_case,
    open_copy,
    open_served,
    ready,
    saved,
    send_back,
)
from tests.cohorts import GEOMETRY, train, write_outcome_bags

A4_PX = 688
TOO_WIDE = """[...document.querySelectorAll("table")].filter((table) =>
    table.getBoundingClientRect().right > table.parentElement.getBoundingClientRect().right + 1
    || table.scrollWidth > table.clientWidth + 1).map((table) => table.rows[0].textContent)"""
OPEN_ALL = "document.querySelectorAll('details').forEach((one) => (one.open = true))"
BIOMARKERS = ["ER_status", "PR_status", "HER2_status", "Microsatellite_instability"]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Results whose tables have long names, many columns and many errors."""
    home = tmp_path_factory.mktemp("wide")
    table = pd.DataFrame(write_outcome_bags(home, 40))[["slide", "patient", "site"]]
    for slide in table["slide"]:
        (home / "bags" / f"{slide}.h5").rename(home / "bags" / f"{slide}_{'0A1B2C3D' * 6}.h5")
    table["slide"] += f"_{'0A1B2C3D' * 6}"
    rng = np.random.default_rng(0)
    table["label"] = rng.permutation(["adenocarcinoma", "normal"] * 20)
    for name in BIOMARKERS:
        table[name] = rng.permutation([0, 1] * 20)
    table.to_csv(home / "labels.csv", index=False)
    quick = {"folds": 2, "epochs": 1, "heatmaps": "none"} | GEOMETRY
    train(home, out="classes", sensitivity=0.8, **quick)
    train(home, out="biomarkers", task="multilabel", target=BIOMARKERS, **quick)
    return home


@pytest.mark.parametrize("result", ["classes", "biomarkers"])
def test_no_column_of_a_report_is_cut_off_on_a_desktop_or_on_paper(visit, wide, result):
    page = visit((wide / result / "report.html").as_uri())
    page.evaluate(OPEN_ALL)
    assert page.evaluate(TOO_WIDE) == []
    # Only the headings in a table's head are repeated on each sheet.
    expect(page.locator("tbody > tr:first-child:not(:has(td))")).to_have_count(0)
    page.emulate_media(media="print")
    page.set_viewport_size({"width": A4_PX, "height": 1000})
    assert page.evaluate(TOO_WIDE) == []
    sheets = PdfReader(io.BytesIO(page.pdf(prefer_css_page_size=True))).pages
    texts = [unicodedata.normalize("NFKC", sheet.extract_text()) for sheet in sheets]
    with_rows = [text for text in texts if "It differs" in text]
    assert len(with_rows) > 1
    assert [text for text in texts if "Notes" in text] == with_rows


@pytest.mark.parametrize("width", [768, 1024, 1280])
def test_the_lists_headings_and_notes_stay_in_sight(another_browser, wide, width):
    visit = another_browser(viewport={"width": width, "height": 700}, has_touch=width < 1280)
    with patchlight.view(wide / "classes") as viewer:
        page = ready(visit(viewer.url))
        page.evaluate("scrollTo(0, document.body.scrollHeight)")
        assert page.evaluate("scrollY") > 700
        for part in ("th:has-text('Notes')", "th:has-text('Your review')", "td.notes >> nth=-1"):
            expect(page.locator(part)).to_be_in_viewport(ratio=0.99)
        assert page.evaluate("document.documentElement.scrollWidth") == width


def test_a_walk_in_a_new_tab_keeps_its_order_when_the_first_tab_sorts(visit, trained):
    with patchlight.view(trained) as viewer:
        first = ready(visit(viewer.url))
        first.dispatch_event("tbody a >> nth=2", "contextmenu")
        second = open_served(visit, viewer, "s02", new_tab=True)
        for _ in range(2):
            first.click("th:has-text('Slide')")
        expect(open_case(first, "s11").locator("#place")).to_have_text("1 of 12")
        for slide in ("s03", "s04"):
            second.click("#next")
            expect(second.locator("h1")).to_have_text(slide)
        expect(second.locator("#place")).to_have_text("5 of 12")


def test_a_comment_alone_is_only_a_begun_review(visit, trained_copy):
    with patchlight.view(trained_copy) as viewer:
        page = open_served(visit, viewer, "s00")
        page.fill("#comment", "Ask for a recut.")
        saved(page)
        open_served(visit, viewer, "s01").keyboard.press("y")
        saved(page)
        expect(ready(visit(viewer.url)).locator(".review").first).to_have_text("begun")
        for _ in ("the reader", "another reader"):
            expect(page.locator("#count")).to_have_text("1 of 12 are reviewed.")
            page.select_option("#filter", "unreviewed")
            assert page.locator("tbody a:visible").all_inner_texts()[:2] == ["s00", "s02"]
            change_reader(page)
    (reader,) = patchlight.collect(trained_copy).metrics["readers"].values()
    assert reader["slides"] == 1
    assert "Reviewed slides: 1, and 1 with no" in (trained_copy / "report.html").read_text()


def dead_links(page):
    """The links of a page on disk that lead nowhere, and its pictures that do not show."""
    page.evaluate(OPEN_ALL)
    links = page.eval_on_selector_all("a[href]", "links => links.map((link) => link.href)")
    dead = [link for link in links if not Path(url2pathname(urlsplit(link).path)).exists()]
    broken = "[...document.images].filter((one) => !one.naturalWidth).map((one) => one.src)"
    return dead + page.evaluate(broken)


def test_a_folder_with_no_drawn_heatmaps_is_viewed_shared_collected_and_explored(
    visit, trained, cohort, tmp_path
):
    named = {"labels": cohort / "labels.csv", "folds": 2, "workers": 1, "heatmaps": "none"}
    out = patchlight.train(trained, out=tmp_path / "out", **named).folder
    report = visit((out / "report.html").as_uri(), out.as_uri())
    assert dead_links(report) == []
    expect(report.locator(".undrawn").last).to_contain_text("patchlight view")

    with patchlight.view(out) as viewer:
        page = visit(viewer.url + "report.html", viewer.url)
        page.evaluate(OPEN_ALL)
        expect(page.get_by_text("no drawn heatmap").last).to_be_hidden()
        page.get_by_role("link", name="s01", exact=True).last.click()
        coloured = colour_at(ready(page), 224, 224)
        page.keyboard.press("h")
        assert np.abs(colour_at(page, 224, 224) - coloured).max() > 15
    assert not list(out.glob("heatmaps/*"))

    patchlight.explore(out, out=tmp_path / "explored", clusters=3)
    page = visit((tmp_path / "explored" / "explore.html").as_uri())
    expect(page.locator(".unit")).to_contain_text("logits")
    page.set_viewport_size({"width": 768, "height": 1024})
    assert page.evaluate(TOO_WIDE) == []
    assert dead_links(page) == []

    copy = patchlight.export(out, to="share", slides="s01", out=tmp_path / "copy").folder
    open_case(open_copy(visit, copy), "Case 1").keyboard.type("ya")
    patchlight.collect(out, send_back(page, tmp_path))
    report = visit((out / "report.html").as_uri())
    assert dead_links(report) == []
    report.click("#readings a")
    expect(ready(report).locator("#readers")).to_contain_text("1 finding accepted")
