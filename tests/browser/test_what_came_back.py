"""What the sender sees of readers' files, and which of those are not to count."""

import json
import shutil

import pytest
from playwright.sync_api import expect

import patchlight
from patchlight import InputError
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import read_metrics
from tests.browser.pages import (
    change_reader,
    drag_around,
    give_name,
    open_case,
    open_copy,
    open_served,
    ready,
    send_back,
)
from tests.cohorts import by_slide, read_csv, write_csv
from tests.slides import scene, write_tiff


def press_on(page, keys_for_each):
    """From the first slide of a copy on."""
    for number, keys in enumerate(keys_for_each, 1):
        page.goto(f"{page.url.partition('?')[0]}?slide={number}")
        ready(page).keyboard.type(keys)


@pytest.fixture(scope="module")
def returned(browser, trained, tmp_path_factory):
    """A file in which Reader A agrees with s01 and s03, and annotates a region on each."""
    home = tmp_path_factory.mktemp("returned")
    patchlight.export(
        trained, to="share", slides=["s01", "s03"], out=home / "sent", with_names=True
    )
    with browser.new_page() as page:
        for number in (1, 2):
            page.goto(f"{(home / 'sent' / 'index.html').as_uri()}?slide={number}")
            ready(page).keyboard.press("y")
            drag_around(page, 128, 128, 256, "tumor")
        give_name(page, "Reader A")
        return send_back(page, home)


def test_every_readers_work_is_in_the_list_on_the_slide_and_behind_the_reports_links(
    visit, trained_copy, tmp_path
):
    slides = ["s00", "s01", "s02", "s03"]
    copy = patchlight.export(trained_copy, to="share", slides=slides, with_names=True).folder
    page = open_copy(visit, copy)
    give_name(page, "Reader A")
    press_on(page, ["y", "y", "d", "ya"])
    drag_around(page, 448, 128, 128, "normal")
    page.fill("#comment", "<b>Plain</b>")
    give_name(change_reader(page), "Reader B")
    press_on(page, ["y", "y", "d", "dr"])
    (pair,) = patchlight.collect(trained_copy, send_back(page, tmp_path)).metrics["between_readers"]
    assert (pair["agree"]["yes"], pair["agree"]["n"], pair["kappa"]) == (3, 4, 0.5)

    def shows_both(page):
        work = ready(page).locator("#readers")
        expect(work).to_contain_text("readers differ")
        expect(work).to_contain_text(
            "Reader A: tumor; agrees with the prediction; 1 finding accepted"
        )
        expect(work).to_contain_text("Reader B: disagrees with the prediction")
        expect(work.locator("q")).to_have_text("<b>Plain</b>")
        expect(page.locator(".judged")).to_have_text("accepted by Reader A; rejected by Reader B")
        expect(page.locator(".leaflet-regions-pane path")).to_have_count(1)
        expect(page.locator(".remove, [aria-pressed=true]")).to_have_count(0)

    report = visit((trained_copy / "report.html").as_uri(), trained_copy.as_uri())
    expect(report.locator("#pairs")).to_contain_text("3 of 4")
    assert report.locator("#readings a").all_inner_texts() == ["s03", "s02", "s00", "s01"]
    report.click("#readings a")
    shows_both(report)
    assert "Reader A" not in (trained_copy / "heatmaps" / "s03.html").read_text()
    with patchlight.view(trained_copy) as viewer:
        page = ready(visit(viewer.url))
        expect(page.locator("#count")).to_have_text("4 of 12 are reviewed.")
        expect(page.locator("#pairs")).to_contain_text("0.50")
        expect(page.locator(".readers").first).to_contain_text("Reader B: disagrees")
        for choice, shown in (("reviewed", "s03 s02 s00 s01"), ("disputed", "s03 s02")):
            page.select_option("#filter", choice)
            assert page.locator("tbody a:visible").all_inner_texts() == shown.split()
        shows_both(open_case(page, "s03"))


def test_reviews_of_a_replaced_slide_are_left_out_and_named(
    visit, returned, trained_copy, cohort, tiny, tmp_path
):
    patchlight.collect(trained_copy, returned)
    slides = shutil.copytree(cohort / "slides", tmp_path / "slides")
    patchlight.extract(slides, out=trained_copy, **tiny)  # The folder learns where they lie now.
    write_tiff(slides / "s01.tiff", scene(tumour=True, seed=99))
    options = {"annotations": trained_copy / "reviews", "overwrite": True, "epochs": 2, "folds": 2}
    result = patchlight.run(
        slides, labels=cohort / "labels.csv", out=trained_copy, **options, **tiny
    )
    assert result.metrics["marks"]["slides"] == 1
    cautions = " ".join(result.metrics["cautions"])
    assert "s01 in reviews/s01.geojson" in cautions
    assert "s01 by Reader A" in cautions
    assert list(by_slide(trained_copy / "reviews.csv")) == ["s03"]
    assert (trained_copy / "report.html").read_text().count("s01 by Reader A") == 1
    (caution,) = patchlight.collect(trained_copy, returned).metrics["cautions"]
    assert caution in read_metrics(OutputFolder(trained_copy)).cautions
    edited = shutil.copy(trained_copy / "reviews" / "s01.geojson", tmp_path)
    assert "another file" in patchlight.collect(trained_copy, edited).failed[edited]
    with patchlight.view(trained_copy) as viewer:
        page = open_served(visit, viewer, "s01")
        expect(page.locator("#readers")).to_contain_text("these reviews: s01 by Reader A")
        expect(page.locator(".leaflet-regions-pane path")).to_have_count(0)


def test_a_verdict_stays_with_the_prediction_that_the_reader_saw(
    visit, returned, trained_copy, cohort, tmp_path, caplog
):
    swapped = {"normal": "tumor", "tumor": "normal"}
    rows = [row | {"label": swapped[row["label"]]} for row in read_csv(cohort / "labels.csv")]
    labels = write_csv(tmp_path / "swapped.csv", rows)
    patchlight.train(trained_copy, labels=labels, out=trained_copy, overwrite=True, folds=2)
    patchlight.collect(trained_copy, returned)
    assert "was read against the model" in caplog.text
    row = by_slide(trained_copy / "reviews.csv")["s01"]
    assert (row["verdict"], row["prediction"], row["prediction_now"]) == (
        "agree",
        "tumor",
        "normal",
    )
    with patchlight.view(trained_copy) as viewer:
        work = open_served(visit, viewer, "s01").locator("#readers")
        expect(work).to_contain_text("agreed with another model's prediction of tumor")


@pytest.mark.parametrize("other", ["target", "slides"])
def test_another_studys_file_is_refused(returned, trained, cohort, tiny, tmp_path, other):
    rows = read_csv(cohort / "labels.csv")
    out = tmp_path / "other"
    if other == "target":
        rows = [row | {"label": "AB"[index % 2]} for index, row in enumerate(rows)]
        patchlight.train(trained, labels=write_csv(tmp_path / "b.csv", rows), out=out, epochs=1)
    else:
        for name in ("s01", "s03"):
            write_tiff(tmp_path / "slides" / f"{name}.tiff", scene(tumour=True, seed=99))
        model = patchlight.train(
            trained, labels=cohort / "labels.csv", out=tmp_path / "m", epochs=1
        )
        patchlight.predict(model.folder, tmp_path / "slides", out=out, workers=1, device="cpu")
    assert "another study" in patchlight.collect(out, returned).failed[str(returned)]
    assert not (out / "review-log").exists()


def test_a_review_is_found_under_any_name_and_is_never_exported_over(
    returned, trained_copy, tmp_path, caplog
):
    copy = shutil.copytree(returned.parent / "sent", tmp_path / "sent")
    inside = shutil.copy(returned, copy / "slides" / "1" / "review.json.txt")
    (copy / "notes.docx").write_bytes(b"PK")
    assert patchlight.collect(trained_copy, copy).counts == {"done": 1, "failed": 0}
    assert "as no reviews: notes.docx" in caplog.text
    assert list(by_slide(trained_copy / "reviews.csv")) == ["s01", "s03"]
    (copy / "notes.docx").unlink()
    with pytest.raises(InputError, match=r"slides/1/review\.json\.txt"):
        patchlight.export(trained_copy, to="share", slides="s01", out=copy)
    assert json.loads(inside.read_text())["entries"]
