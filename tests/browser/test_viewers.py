"""Both viewers and the report, driven in headless Chromium."""

import io
import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import patchlight
from patchlight.heatmaps.page import render_page
from patchlight.heatmaps.scores import PatchScores
from tests.cohorts import by_slide
from tests.faults import wait_for
from tests.requirements import require
from tests.slides import GLASS

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    require(shutil.which("chromium"), "needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def visit(browser):
    """Opens an address. Any console error, dialog or request outside its folder fails the test."""
    page, faults, allowed = browser.new_page(viewport={"width": 1200, "height": 800}), [], ["data:"]

    def guard(route):
        if route.request.url.startswith(tuple(allowed)):
            route.continue_()
        else:
            faults.append(route.request.url)
            route.abort()

    page.route("**/*", guard)
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    for event in ("pageerror", "dialog", "requestfailed"):
        page.on(
            event,
            lambda what: "ABORTED" in str(getattr(what, "failure", "")) or faults.append(what),
        )

    def visit(address, within=None):
        allowed.append(within or address)
        page.goto(address)
        return page

    yield visit
    page.close()
    assert faults == []


def ready(page):
    page.wait_for_selector("body[data-ready]")
    return page


def on_screen(page, x, y):
    point = page.evaluate("([x, y]) => map.latLngToContainerPoint(at(x, y))", [x, y])
    corner = page.locator("#map").bounding_box()
    return corner["x"] + point["x"], corner["y"] + point["y"]


def colour_at(page, x, y):
    left, top = on_screen(page, x, y)
    shot = page.screenshot(clip={"x": left - 8, "y": top - 8, "width": 16, "height": 16})
    return np.asarray(Image.open(io.BytesIO(shot)).convert("RGB")).mean(axis=(0, 1))


def test_a_page_opens_alone_and_its_controls_work(visit, trained, tmp_path):
    path = shutil.copy(trained / "heatmaps" / "s01.html", tmp_path / "sent by mail.html")
    page, tumour, normal = ready(visit(path.as_uri())), (224, 224), (608, 224)
    fold = by_slide(trained / "predictions.csv")["s01"]["fold"]
    expect(page.locator("dl")).to_contain_text(f"fold {fold}, which did not see this patient")

    page.keyboard.press("h")
    bare = colour_at(page, *normal)
    assert bare == pytest.approx((226, 150, 195), abs=20)
    page.keyboard.press("h")
    page.fill("#opacity", "100")
    hot, cold = colour_at(page, *tumour), colour_at(page, *normal)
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


def test_lesions_are_listed_and_outlined_and_paint_stays_off_the_glass(visit, trained, tmp_path):
    scores = PatchScores.load(trained / "scores" / "s01.h5")
    shifted = replace(scores, coords=scores.coords - 128)
    (tmp_path / "a.html").write_text(render_page(shifted, None), encoding="utf-8")
    page = ready(visit((tmp_path / "a.html").as_uri()))
    assert colour_at(page, 24, 128) == pytest.approx(GLASS, abs=4)
    assert np.ptp(colour_at(page, 128, 128)) > 80

    (lesion,) = shifted.findings.lesions
    cells = page.locator("#findings tbody td").all_inner_texts()
    assert cells == ["1", f"{lesion.area_mm2:.3f}", f"{lesion.diameter_mm:.2f}", "1.00"]
    page.click("#findings button")
    centre = page.evaluate("[map.getCenter().lng, -map.getCenter().lat]")
    assert centre == pytest.approx(lesion.outline.envelope.centroid.coords[0], abs=2)
    expect(page.locator(".lesion-number")).to_be_visible()
    page.keyboard.press("h")
    expect(page.locator(".lesion-number")).to_be_hidden()


def test_hover_the_top_patches_and_the_scale_bar_tell_the_truth(visit, trained):
    scores = PatchScores.load(trained / "scores" / "s01.h5")
    page = ready(visit((trained / "heatmaps" / "s01.html").as_uri()))
    page.mouse.move(*on_screen(page, *(scores.coords[17] + 32).tolist()))
    shown = dict(row.split("\t") for row in page.locator("#values tr").all_inner_texts())
    assert shown.pop("x, y") == "{}, {}".format(*scores.coords[17])
    expected = {name: values[17] for name, values in scores.measurements().items()}
    assert {name: float(text) for name, text in shown.items()} == pytest.approx(expected, rel=0.01)

    button = page.locator(".patches button").first
    assert button.locator("img").evaluate("image => image.naturalWidth") == scores.footprint_px
    button.click()
    centre = page.evaluate("[map.getCenter().lng, -map.getCenter().lat]")
    assert centre == pytest.approx(scores.coords[scores.logits[:, 1].argmax()] + 32, abs=1)
    microns = float(page.inner_text(".scale-bar span").removesuffix(" µm"))
    length = on_screen(page, microns / 0.5, 0)[0] - on_screen(page, 0, 0)[0]
    assert page.locator(".scale-bar div").bounding_box()["width"] == pytest.approx(length, abs=1)

    page.mouse.move(700, 400)
    page.mouse.down()
    page.mouse.move(600, 400, steps=3)
    page.mouse.up()
    assert page.evaluate("map.getCenter().lng") > centre[0] + 10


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
        page.evaluate("void map.setView(at(128, 256), 2, {animate: false})")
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
