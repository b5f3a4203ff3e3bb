"""A reader is an id: names can be corrected, and work never passes to someone else."""

import json
import shutil

import pytest
from playwright.sync_api import expect

import patchlight
from tests.browser.pages import (
    change_reader,
    give_name,
    load_file,
    open_case,
    open_copy,
    open_served,
    ready,
    saved,
    send_back,
    to_list,
)
from tests.cohorts import read_csv


def rows(folder, *columns):
    return [tuple(row[column] for column in columns) for row in read_csv(folder / "reviews.csv")]


def read_blind(page, diagnosis):
    page.select_option("#diagnosis", diagnosis)
    page.click("#reveal")
    expect(page.locator("#call")).to_be_visible()


@pytest.fixture
def blind(trained_copy):
    return patchlight.export(trained_copy, to="share", slides=["s01", "s03"], blind=True).folder


def test_typing_anothers_name_takes_none_of_their_work(visit, another_browser, trained_copy):
    with patchlight.view(trained_copy) as viewer:
        hers = open_served(visit, viewer, "s01")
        give_name(hers, "Reader A")
        hers.select_option("#diagnosis", "normal")
        saved(hers)
        page = open_served(another_browser(), viewer, "s01")
        page.keyboard.press("y")
        give_name(page, "Reader A")
        expect(page.locator("#namesake")).to_be_visible()
        expect(page.locator("#readers")).to_contain_text("normal")
        saved(page)
        (first, one), (second, other) = rows(trained_copy, "reader", "diagnosis")
        assert (first != second, {one, other}) == (True, {"normal", "tumor"})
        assert "one name" in patchlight.collect(trained_copy).metrics["cautions"][0]
        give_name(page, "Reader B")
        saved(page)
        change_reader(page, "Go on as Reader A (1 slide)")
        expect(page.locator("#diagnosis")).to_have_value("normal")
    assert rows(trained_copy, "reader", "diagnosis") == [
        ("Reader A", "normal"),
        ("Reader B", "tumor"),
    ]


def test_going_on_as_oneself_ends_the_notice_of_a_namesake(visit, another_browser, trained_copy):
    with patchlight.view(trained_copy) as viewer:
        first = open_served(visit, viewer, "s01")
        give_name(first, "Reader A")
        first.select_option("#diagnosis", "normal")
        saved(first)
        page = open_served(another_browser(), viewer, "s01")
        give_name(page, "Reader A")
        expect(page.locator("#namesake")).to_be_visible()
        saved(page)
        change_reader(page, "Go on as Reader A (1 slide)")
        expect(page.locator("#diagnosis")).to_have_value("normal")
        expect(page.locator("#namesake")).to_be_hidden()


def test_a_corrected_name_keeps_the_work_and_the_case_read(visit, trained_copy, blind, tmp_path):
    page = open_case(open_copy(visit, blind), "Case 1")
    give_name(page, "Raeder A")
    read_blind(page, "normal")
    expect(page.locator("#reader")).not_to_be_editable()
    patchlight.collect(trained_copy, send_back(page, tmp_path))
    give_name(page, "Reader A")
    page.reload()
    expect(ready(page).locator("#call")).to_be_visible()
    page.select_option("#diagnosis", "tumor")
    expect(page.locator("#saved")).to_contain_text("save it again")
    patchlight.collect(trained_copy, send_back(page, tmp_path))
    assert rows(trained_copy, "reader", "blind_diagnosis", "diagnosis", "changed_after_call") == [
        ("Reader A", "normal", "tumor", "True")
    ]


def test_a_file_with_the_name_typed_last_goes_on_in_another_browser(
    visit, another_browser, trained_copy, blind, tmp_path
):
    page = open_case(open_copy(visit, blind), "Case 1")
    read_blind(page, "normal")
    expect(page.locator("#saved")).to_contain_text("Give your name")
    give_name(page, "Reader A")
    page = load_file(open_copy(another_browser(), blind), send_back(page, tmp_path))
    expect(page.locator("#reader")).to_have_value("Reader A")
    expect(page.locator(".review").first).to_have_text("disagree: normal")
    expect(open_case(page, "Case 1").locator("#reveal")).to_be_hidden()
    page.keyboard.press("y")
    patchlight.collect(trained_copy, send_back(page, tmp_path))
    assert rows(trained_copy, "reader", "blind_diagnosis") == [("Reader A", "normal")]


def test_loading_anothers_file_asks_and_a_reader_stays_one_across_copies(
    visit, another_browser, trained_copy, blind, tmp_path
):
    page = open_case(open_copy(visit, blind), "Case 1")
    give_name(page, "Reader A")
    read_blind(page, "normal")
    first = shutil.move(send_back(page, tmp_path), tmp_path / "first.json")
    other = open_copy(another_browser(), blind)
    give_name(other, "Reader B")
    other.set_input_files("#load", first)
    expect(other.locator("#changing")).to_contain_text("Go on as Reader A")
    other.click("#stay")
    assert other.locator(".review").all_inner_texts() == ["", ""]

    more = patchlight.export(trained_copy, to="share", slides=["s04", "s05"], out=tmp_path / "b")
    elsewhere = load_file(open_copy(another_browser(), more.folder), first)
    expect(elsewhere.locator("#loaded")).to_contain_text("from another copy")
    for page, slide in ((open_copy(visit, more.folder), "Case 1"), (elsewhere, "Case 2")):
        open_case(page, slide).keyboard.press("y")
        patchlight.collect(trained_copy, first, send_back(page, tmp_path))
    assert rows(trained_copy, "reader") == [("Reader A",)] * 3


def test_changing_reader_keeps_the_comment_and_leaves_other_tabs_alone(visit, trained_copy):
    with patchlight.view(trained_copy) as viewer:
        first = open_served(visit, viewer, "s01")
        give_name(first, "Reader A")
        second = open_served(visit, viewer, "s01", new_tab=True)
        second.fill("#comment", "by A")
        give_name(change_reader(second), "Reader B")
        expect(second.locator("#comment")).to_have_value("")
        second.fill("#comment", "by B")
        first.reload()
        expect(ready(first).locator("#reader")).to_have_value("Reader A")
        first.keyboard.press("d")
        for tab in (first, second):
            saved(tab)
    assert rows(trained_copy, "reader", "comment", "verdict") == [
        ("Reader A", "by A", "disagree"),
        ("Reader B", "by B", ""),
    ]


def test_a_blind_diagnosis_outlasts_next_and_can_change_until_the_prediction_is_shown(
    visit, trained_copy, blind, tmp_path
):
    page = open_case(open_copy(visit, blind), "Case 1")
    for name in ("tumor", "normal"):
        page.select_option("#diagnosis", name)
    page.click("#next")
    expect(page.locator("h1")).to_have_text("Case 2")
    expect(to_list(ready(page)).locator(".review").first).to_have_text(
        "normal (before seeing the prediction)"
    )
    expect(open_case(page, "Case 1").locator("#diagnosis")).to_have_value("normal")
    expect(page.locator("#call")).to_be_hidden()
    returned = send_back(page, tmp_path)
    assert [entry["call"] for entry in json.loads(returned.read_text())["entries"]] == [""]
    patchlight.collect(trained_copy, returned)
    assert rows(trained_copy, "blind_diagnosis", "diagnosis") == [("normal", "normal")]


def test_work_of_format_version_1_goes_on_from_a_file_and_from_the_browser(
    visit, another_browser, trained_copy, blind, tmp_path
):
    (key,) = (path.stem for path in (trained_copy / "share-keys").iterdir())
    about = {"reader": "Reader 1a2b", "key": "", "slide": ""}
    read = {"slide": "Case 1", "kind": "diagnosis", "text": "normal", "had_seen_call": False}
    entries = [
        about | {"id": "a", "time": 1} | read,
        about | {"id": "b", "time": 2, "kind": "name", "text": "Raeder A"},
    ]
    old = tmp_path / "old.json"
    old.write_text(json.dumps({"format_version": 1, "pseudonyms": key, "entries": entries}))
    stored = {f"entry:{key}:{entry['id']}": entry for entry in entries}
    stored[f"reader:{key}"] = {"name": "Raeder A", "isNamed": True}
    page = open_copy(another_browser(), blind)
    page.evaluate(
        """(stored) => {
            sessionStorage.clear();
            for (const key in stored)
                localStorage[`patchlight:${key}`] = JSON.stringify(stored[key]);
        }""",
        stored,
    )
    page.reload()
    for tab in (ready(page), load_file(open_copy(visit, blind), old)):
        expect(tab.locator("#reader")).to_have_value("Raeder A")
        expect(tab.locator(".review").first).to_have_text("normal")
    give_name(tab, "Reader A")
    patchlight.collect(trained_copy, old, send_back(tab, tmp_path))
    assert rows(trained_copy, "reader", "blind_diagnosis") == [("Reader A", "normal")]


def test_the_first_click_after_typing_a_name_counts(visit, trained_copy):
    with patchlight.view(trained_copy) as viewer:
        page = ready(visit(viewer.url))
        page.type("#reader", "Reader A")
        page.click("tbody a >> nth=3", delay=150)
        expect(page.locator("h1")).to_have_text("s03")
        change_reader(ready(page)).type("#reader", "Reader B")
        page.click("#disagree", delay=150)
        saved(page)
    assert rows(trained_copy, "reader", "verdict") == [("Reader B", "disagree")]
