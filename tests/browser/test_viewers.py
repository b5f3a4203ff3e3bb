"""Both viewers and the report, driven in headless Chromium."""

import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from playwright.sync_api import expect

import patchlight
from patchlight.heatmaps.layers import layers
from patchlight.heatmaps.page import render_page
from patchlight.heatmaps.scores import PatchScores
from tests.browser.pages import centre, colour_at, look_at, on_screen, open_case, ready
from tests.cohorts import by_slide
from tests.faults import wait_for
from tests.slides import GLASS


def test_a_page_opens_alone_and_its_controls_work(visit, trained, tmp_path):
    path = shutil.copy(trained / "heatmaps" / "s01.html", tmp_path / "sent by mail.html")
    page = ready(visit(path.as_uri()))
    tumour = (224, 224)
    normal = (608, 224)
    expect(page.locator("#call strong")).to_have_text("tumor")
    expect(page.locator("dl")).to_contain_text("The model had not seen this patient.")

    page.keyboard.press("h")
    bare = colour_at(page, *normal)
    assert bare == pytest.approx((226, 150, 195), abs=20)
    page.keyboard.press("h")
    page.fill("#opacity", "100")
    hot = colour_at(page, *tumour)
    cold = colour_at(page, *normal)
    assert hot == pytest.approx((255, 240, 0), abs=12)
    assert cold == pytest.approx(bare, abs=1)
    page.fill("#threshold", "50")
    assert colour_at(page, *normal) == pytest.approx(bare, abs=1)
    assert colour_at(page, *tumour) == pytest.approx(hot, abs=1)
    page.select_option("#class", "normal")
    assert colour_at(page, *normal)[1] > 150 > colour_at(page, *tumour)[1]
    page.fill("#threshold", "0")
    for layer, title in (("Signed evidence", "Evidence on normal"), ("Weight", "Weight")):
        page.select_option("#layer", layer)
        expect(page.locator("#legend")).to_contain_text(title)


def test_lesions_are_listed_and_outlined_and_the_overlay_spares_glass(visit, trained, tmp_path):
    scores = PatchScores.load(trained / "scores" / "s01.h5")
    shifted = replace(scores, coords=scores.coords - 128)
    (tmp_path / "a.html").write_text(render_page(shifted, None), encoding="utf-8")
    page = ready(visit((tmp_path / "a.html").as_uri()))
    assert colour_at(page, 24, 128) == pytest.approx(GLASS, abs=4)
    assert np.ptp(colour_at(page, 128, 128)) > 60

    (lesion,) = shifted.findings.lesions
    cells = page.locator("#findings tbody td").all_inner_texts()
    assert cells == ["1", f"{lesion.area_mm2:.3f}", f"{lesion.diameter_mm:.2f}", ">99%"]
    page.click("#findings button")
    assert centre(page) == pytest.approx(lesion.outline.envelope.centroid.coords[0], abs=2)
    expect(page.locator(".lesion-number")).to_be_visible()
    page.keyboard.press("h")
    expect(page.locator(".lesion-number")).to_be_hidden()


def test_hover_the_top_patches_and_the_scale_bar_tell_the_truth(visit, trained):
    scores = PatchScores.load(trained / "scores" / "s01.h5")
    page = ready(visit((trained / "heatmaps" / "s01.html").as_uri()))
    patch = scores.weight.argmax()
    page.mouse.move(*on_screen(page, *(scores.coords[patch] + 32).tolist()))
    shown = dict(row.split("\t") for row in page.locator("#values tr").all_inner_texts())
    assert shown.pop("x, y") == "{}, {}".format(*scores.coords[patch])
    probability, weight, evidence = (layer.raw[patch] for layer in layers(scores, "tumor"))
    assert float(shown["Probability of tumor"].strip(">%")) == pytest.approx(
        100 * probability, abs=1
    )
    share = float(shown["Weight"].removesuffix("% of the prediction"))
    assert share == pytest.approx(100 * weight / len(scores.coords), rel=0.05)
    assert float(shown["Evidence on tumor"]) == pytest.approx(evidence, rel=0.01, abs=0.01)

    button = page.locator(".patches button").first
    assert button.locator("img").evaluate("image => image.naturalWidth") >= scores.footprint_px
    button.click()
    before = centre(page)
    assert before == pytest.approx(scores.coords[scores.logits[:, 1].argmax()] + 32, abs=1)
    microns = float(page.inner_text(".scale-bar span").removesuffix(" µm"))
    length = on_screen(page, microns / 0.5, 0)[0] - on_screen(page, 0, 0)[0]
    assert page.locator(".scale-bar div").bounding_box()["width"] == pytest.approx(length, abs=1)

    page.mouse.move(700, 400)
    page.mouse.down()
    page.mouse.move(600, 400, steps=3)
    page.mouse.up()
    assert centre(page)[0] > before[0] + 10


def test_the_served_viewer_sorts_its_cases_and_zooms_to_the_slides_own_pixels(visit, trained):
    rows = by_slide(trained / "predictions.csv")
    with patchlight.view(trained) as viewer:
        page = visit(viewer.url)
        for _ in range(2):
            page.click("th:has-text('Probability')")
        link = page.locator("tbody a").first
        assert link.inner_text() == max(rows, key=lambda name: float(rows[name]["p_tumor"]))
        link.click()
        ready(page).keyboard.press("h")
        look_at(page, 128, 256, 2)
        wait_for(
            partial(
                page.evaluate,
                "[...document.querySelectorAll('img.leaflet-tile')].some(t => t.naturalWidth)",
            )
        )
        page.wait_for_load_state("networkidle")
        page.evaluate("void map.getPane('overview').remove()")
        assert colour_at(page, 124, 256)[0] > 190 > 150 > colour_at(page, 132, 256)[0]
        page.click("text=All slides")
        page.click("text=The report")
        expect(page.locator("h1")).to_contain_text("Cross-validation")
        links = page.eval_on_selector_all("a[href]", "links => links.map(link => link.href)")
        assert viewer.url + "cohort.csv" in links
        assert all(page.request.get(link).ok for link in {*links, viewer.url + "figures/roc.svg"})
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        page.click("text=All slides")
        expect(page.locator("h1")).to_have_text("12 slides")


def test_names_that_look_like_code_are_shown_and_linked(visit, awkward):
    out = awkward / "out"
    names = list(json.loads((out / "manifest.json").read_text())["slides"].keys() - {"garbage"})
    with patchlight.view(out) as viewer:
        for start, within in (((out / "report.html").as_uri(), out.as_uri()), (viewer.url, None)):
            for name in names:
                page = visit(start, within)
                page.evaluate(
                    "document.querySelectorAll('details').forEach(one => one.open = true)"
                )
                assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
                page.get_by_role("link", name=name, exact=True).first.click()
                assert ready(page).inner_text("h1") == name
                assert page.input_value("#class") == "</script><img src=x onerror=alert(2)>"
                wait_for(
                    partial(page.evaluate, "[...document.images].every(image => image.complete)")
                )


def test_a_normal_slide_leads_with_what_supports_its_prediction(visit, trained):
    page = ready(visit((trained / "heatmaps" / "s00.html").as_uri()))
    expect(page.locator("#call strong")).to_have_text("normal")
    expect(page.locator("#support")).to_contain_text("looks like tumor")
    expect(page.locator("aside h2").first).to_have_text("Most like normal")


def test_the_keyboard_reads_patches_and_the_slide_cannot_be_lost(visit, trained):
    page = ready(visit((trained / "heatmaps" / "s01.html").as_uri()))
    whole = centre(page)
    page.keyboard.press("Tab")
    expect(page.locator("#map")).to_be_focused()
    look_at(page, 224, 224, 1)
    expect(page.locator("#values")).to_contain_text("192, 192")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#values")).to_contain_text("256, 192")
    page.mouse.move(700, 400)
    page.evaluate("void map.panBy([300, 0], {animate: false})")  # As a finger would.
    expect(page.locator("#values")).to_be_hidden()
    look_at(page, 90_000, -5000, 1)
    assert centre(page) == pytest.approx([768, 0], abs=2)
    page.click(".locator")
    assert centre(page) == pytest.approx(whole, abs=8)
    page.keyboard.press("0")
    expect(page.locator(".locator")).to_be_hidden()


def test_it_suits_a_tablet_a_printer_and_an_old_browser(visit, trained, browser, tmp_path):
    address = (trained / "heatmaps" / "s01.html").as_uri()
    page = ready(visit(address))
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert 0 <= on_screen(page, 0, 0)[0] < on_screen(page, 768, 512)[0] <= 680
    page.emulate_media(media="screen")
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    page.set_viewport_size({"width": 820, "height": 1180})
    assert page.locator("#map").bounding_box()["height"] > 0.6 * 1180
    page.click("#fold")
    assert page.locator("#map").bounding_box() == {"x": 0, "y": 0, "width": 820, "height": 1180}
    with browser.new_context(java_script_enabled=False) as old:
        page = old.new_page()
        page.goto(address)
        for shown in ("#overview", "#call", "text=a browser from 2023"):
            expect(page.locator(shown)).to_be_visible()


def test_next_follows_the_list_and_settings_and_places_last(visit, trained):
    rows = by_slide(trained / "predictions.csv")
    order = sorted(rows, key=lambda name: abs(float(rows[name]["logit_tumor"])))
    with patchlight.view(trained) as viewer:
        page = ready(visit(viewer.url))
        page.select_option("#order", "doubt")
        assert page.locator("tbody a").all_inner_texts() == order
        open_case(page, order[0])
        next_at = page.locator("#next").bounding_box()
        page.fill("#opacity", "80")
        look_at(page, 300, 200, 1)
        page.keyboard.press("n")
        expect(page.locator("#place")).to_have_text("2 of 12")
        assert ready(page).inner_text("h1") == order[1]
        assert page.locator("#next").bounding_box() == next_at
        assert page.input_value("#opacity") == "80"
        for step in (page.go_back, page.reload):
            step()
            assert centre(ready(page)) == pytest.approx([300, 200], abs=1)
        page.click("text=All slides")
        assert ready(page).locator("tbody a").all_inner_texts() == order
        page.fill("#search", "S1 tumor")
        assert page.locator("tbody a:visible").all_inner_texts() == ["s11"]


def test_a_lost_server_a_changed_slide_and_damaged_scores_are_named(
    visit, faults, trained_copy, cohort, tmp_path
):
    slides = shutil.copytree(cohort / "slides", tmp_path / "slides")
    (trained_copy / "scores" / "s02.h5").write_bytes(b"x")
    with patchlight.view(trained_copy, slide_folder=slides) as viewer:
        page = visit(viewer.url + "heatmaps/s02.html", viewer.url)
        expect(page.locator(".caution")).to_contain_text("scores are damaged")
        page.click("#next")
        expect(page.locator("h1")).to_have_text("s03")
        ready(page).wait_for_load_state("networkidle")
        shutil.copy(slides / "s02.svs", slides / "s03.svs")
        page.evaluate(
            "map.eachLayer(layer => layer.getTileUrl && layer.setUrl(layer._url + '?again'))"
        )
        expect(page.locator("#notice")).to_contain_text("has changed since it was scored")
        ready(visit(viewer.url + "heatmaps/s01.html")).wait_for_load_state("networkidle")
    page.evaluate("map.eachLayer(layer => layer.getTileUrl && layer.setUrl(layer._url + '?again'))")
    expect(page.locator("#notice")).to_contain_text("The viewer has stopped")
    faults.clear()
