"""A reader's work outlasts a new export of the copy."""

import json

import pytest
from playwright.sync_api import expect

import patchlight
from tests.browser.pages import give_name, load_file, open_case, open_copy, send_back, to_list
from tests.browser.test_readers import read_blind, rows

NAMED = {"with_names": True}
BLIND = {"blind": True}


def share(folder, *slides, **options):
    return patchlight.export(folder, to="share", slides=slides, **options).folder


def reviews(page):
    return sorted(page.locator(".review").all_inner_texts())


@pytest.mark.parametrize("kind", [{}, NAMED, BLIND], ids=["default", "named", "blind"])
def test_work_stays_when_slides_are_added_reordered_or_dropped(visit, trained_copy, tmp_path, kind):
    page = open_copy(visit, share(trained_copy, "s03", **kind))
    give_name(page, "Reader A")
    name = page.inner_text("tbody a")
    open_case(page, name).fill("#comment", "Seen")
    if kind == BLIND:
        read_blind(page, "normal")
    else:
        page.select_option("#diagnosis", "normal")
    for slides in (("s03", "s01"), ("s01", "s03")):
        page = open_copy(visit, share(trained_copy, *slides, **kind))
        assert reviews(page) == ["", "disagree: normal"]
        expect(open_case(page, name).locator("#comments")).to_contain_text("Seen")
    page = open_copy(visit, share(trained_copy, "s01", **kind))
    assert not patchlight.collect(trained_copy, send_back(page, tmp_path)).failed
    expect(page.locator("#saved")).to_contain_text("has all of your work")
    assert rows(trained_copy, "slide", "reader", "diagnosis") == [("s03", "Reader A", "normal")]


def test_work_follows_its_slide_into_a_copy_with_other_names_but_not_into_a_blind_one(
    visit, another_browser, trained_copy, tmp_path
):
    page = open_copy(visit, share(trained_copy, "s01", "s02", **NAMED))
    give_name(page, "Reader A")
    open_case(page, "s01").keyboard.press("y")
    first = send_back(page, tmp_path).rename(tmp_path / "first.json")
    copy = share(trained_copy, "s01", "s03")
    for page in (load_file(open_copy(another_browser(), copy), first), open_copy(visit, copy)):
        assert reviews(page) == ["", "agree: tumor"]
        returned = send_back(page, tmp_path)
        assert "s01" not in returned.read_text()
    patchlight.collect(trained_copy, returned)
    assert rows(trained_copy, "slide", "reader", "verdict") == [("s01", "Reader A", "agree")]
    page = open_case(open_copy(visit, share(trained_copy, "s01", **BLIND)), "Case 1")
    expect(page.locator("#call")).to_be_hidden()


def test_work_that_an_earlier_releases_copy_left_in_the_browser_is_shown(visit, trained_copy):
    page = open_copy(visit, share(trained_copy, "s01"))
    site = json.loads(page.text_content("#site"))
    entry = {"id": "a", "time": 1, "slide": "s01", "kind": "diagnosis", "text": "normal"}
    entry |= {"model_id": site["model_id"], "fingerprint": site["fingerprints"][0]}
    page.evaluate(
        """(entry) => {
            entry.reader = JSON.parse(localStorage["patchlight:reader-of-copies"]).id;
            localStorage["patchlight:entry:0123456789abcdef:a"] = JSON.stringify(entry);
        }""",
        entry,
    )
    assert reviews(open_copy(visit, trained_copy / "share")) == ["normal"]


def test_a_file_with_no_work_is_not_said_to_have_it_all(visit, trained_copy, tmp_path):
    page = open_copy(visit, share(trained_copy, "s01"))
    give_name(page, "Reader A")
    send_back(page, tmp_path)
    expect(page.locator("#saved")).to_contain_text("no work")


def test_a_disagree_in_a_second_copy_counts(visit, another_browser, trained_copy, tmp_path):
    page = open_copy(visit, share(trained_copy, "s01", **BLIND))
    give_name(page, "Reader A")
    nameonly = send_back(page, tmp_path).rename(tmp_path / "name.json")
    read_blind(open_case(page, "Case 1"), "tumor")
    patchlight.collect(trained_copy, send_back(page, tmp_path))
    page = load_file(open_copy(another_browser(), share(trained_copy, "s01")), nameonly)
    open_case(page, "Case 1").keyboard.press("d")
    result = patchlight.collect(trained_copy, send_back(to_list(page), tmp_path))
    reader = result.metrics["readers"]["Reader A"]
    assert (reader["agrees_blind"]["yes"], reader["agrees"]["yes"]) == (1, 0)
