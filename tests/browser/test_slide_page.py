"""What a slide's page shows and says, and the lists that lead to it."""

import io
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import tifffile
from PIL import Image
from playwright.sync_api import expect

import patchlight
from patchlight.heatmaps.html import jpeg_bytes
from patchlight.heatmaps.page import render_page
from patchlight.heatmaps.raster import slide_backdrop
from patchlight.heatmaps.records import FalseAlarms, Summary
from patchlight.heatmaps.scores import PatchScores
from patchlight.tiling import Slide
from tests.browser.pages import (
    colour_at,
    on_screen,
    open_case,
    open_copy,
    open_served,
    ready,
    saved,
    to_list,
)
from tests.cohorts import bag, read_csv, train, write_csv
from tests.heatmaps.maps import scores_of
from tests.slides import PURPLE, scene, texture, write_tiff

UNDECIDED = "The model is undecided. It cannot rule out tumor."
SCORES_NO_PATCH = """
from patchlight.models import Output
from patchlight.models.poolings import EmbeddingMean

class Net(EmbeddingMean):
    def pool(self, embedded, mask, positions):
        return Output(super().pool(embedded, mask, positions).bag_logits)
"""


def lone_page(visit, folder, scores, slide=None):
    (folder / "a.html").write_text(render_page(scores, slide), encoding="utf-8")
    return ready(visit((folder / "a.html").as_uri()))


def test_a_page_with_the_slide_in_full_cuts_its_patches_from_that(visit, tmp_path):
    pixels = scene(896, 672)
    pixels[224:448, 448:672] = PURPLE
    with Slide(write_tiff(tmp_path / "a.tiff", pixels)) as slide:
        coords = slide.grid().coords
        scores = scores_of(coords, 224, slide.overview(), (coords == (448, 224)).all(axis=1))
        text = render_page(scores, slide, slide_backdrop(scores.overview, slide, 2000))
    (tmp_path / "a.html").write_text(text, encoding="utf-8")
    page = ready(visit((tmp_path / "a.html").as_uri()))
    shown = Image.open(io.BytesIO(page.locator(".patches .cut-out").first.screenshot()))
    inner = np.asarray(shown.convert("RGB"), int)[3:-3, 3:-3]
    assert np.abs(inner - PURPLE).max() < 20


def write_long_slide(path):
    """10 by 3 mm at 0.5 µm. Each level repeats one tile, which has detail down to its pixels."""
    grain = np.random.default_rng(0).integers(-40, 40, (128, 128, 1)).repeat(2, 0).repeat(2, 1)
    tile = jpeg_bytes(
        Image.fromarray((texture(256, 256) + grain).clip(0, 255).astype(np.uint8)), 60
    )
    with tifffile.TiffWriter(path) as tiff:
        for step in (1, 2, 4, 8):
            shape = (6144 // step, 20480 // step, 3)
            tiff.write(
                iter([tile] * (shape[0] * shape[1] // 256**2)),
                **{"shape": shape, "dtype": np.uint8, "tile": (256, 256), "compression": "jpeg"},
                **{"resolution": (2e4 / step,) * 2, "resolutionunit": "CENTIMETER"},
                subfiletype=int(step > 1),
                metadata=None,
            )
    return path


def detail(page):
    """The mean step between neighbouring screen pixels in the middle of the map."""
    box = page.locator("#map").bounding_box()
    middle = {"x": box["x"] + box["width"] / 2 - 40, "y": box["height"] / 2 - 40}
    shot = Image.open(io.BytesIO(page.screenshot(clip=middle | {"width": 80, "height": 80})))
    return np.abs(np.diff(np.asarray(shot.convert("L"), int))).mean()


def test_every_listed_finding_of_a_10_mm_slide_opens_sharp(visit, tmp_path):
    with Slide(write_long_slide(tmp_path / "long.tiff")) as slide:
        coords = slide.grid().coords
        column, row = (coords // 224).T
        is_large = (abs(column - 10) < 6) & (abs(row - 12) < 6)
        is_small = (column > 20) & (column % 8 < 2) & (row == 5)
        is_candidate = (column % 30 == 25) & (row == 20)
        rates = FalseAlarms((0,) * 15 + (9,) * 5, len(coords))
        scores = scores_of(coords, 224, slide.overview(), is_large | is_small | is_candidate)
        mask = np.ones(scores.overview.pixels.shape[:2], bool)
        scores = replace(scores, background="normal", false_alarms=rates, tissue_mask=mask)
        page = lone_page(visit, tmp_path, scores, slide)
    assert (scores.findings.record.lesions, scores.findings.record.candidates) == (10, 3)
    assert (tmp_path / "a.html").stat().st_size < 6e6
    page.keyboard.press("h")
    page.click("#candidates summary")
    for button in page.locator("#findings button").all():
        button.click()
        expect(page.locator("#notice")).to_be_hidden()
        assert detail(page) > 4, button.inner_text()
    page.evaluate("void map.panBy([0, -1500], {animate: false})")
    expect(page.locator("#notice")).to_be_visible()
    assert detail(page) < 2


def test_the_tumour_of_a_slide_twenty_times_the_training_size_is_its_first_and_sharpest_lesion(
    visit, tmp_path
):
    with Slide(write_long_slide(tmp_path / "long.tiff")) as slide:
        coords = slide.grid().coords
        coords = coords[coords[:, 0] < 80 * 224]
        column, row = (coords // 224).T
        is_tumour = (abs(column - 14) < 11) & (abs(row - 13) < 11)
        is_speck = (column > 30) & (column % 5 == 0) & (row % 9 == 2)
        size = len(coords) / 20
        scores = scores_of(
            coords,
            224,
            slide.overview(),
            is_tumour | is_speck,
            summary=Summary("tumor"),
            background="normal",
            false_alarms=FalseAlarms((0,) * 45 + (9,) * 8 + (4000,), size, size),
            tissue_mask=np.ones(slide.overview().pixels.shape[:2], bool),
        )
        page = lone_page(visit, tmp_path, scores, slide)
    findings = page.locator("#findings")
    for said in ("1 lesion and 27 candidates", "rests on lesion 1", "unknown", "20 times"):
        expect(findings).to_contain_text(said)
    expect(findings).not_to_contain_text(re.compile(r"\d in \d"))
    first_row = findings.locator("tbody tr").first
    expect(first_row).to_be_in_viewport()
    assert first_row.locator("td").all_inner_texts()[:3] == ["1", "5.532", "3.33"]
    expect(page.locator(".lesion-number")).to_have_text("1")
    close_up = page.evaluate(
        "Math.max(...[...document.querySelectorAll('.leaflet-overlay-pane img')]"
        ".map((image) => image.naturalWidth))"
    )
    assert close_up > 2000, "The specks have not taken its pixels."

    expect(page.locator("#unscored")).to_have_text("Tissue not scored")
    left_out, cold = colour_at(page, 19000, 3000), colour_at(page, 6200, 5700)
    assert np.ptp(left_out) < 0.6 * np.ptp(cold)
    page.keyboard.press("f")
    page.keyboard.press("h")
    expect(page.locator("#notice")).to_be_hidden()


def test_the_layer_and_opacity_are_a_few_tabs_away(visit, trained):
    page = ready(visit((trained / "heatmaps" / "s01.html").as_uri()))
    reached = []
    for _ in range(9):
        page.keyboard.press("Tab")
        reached.append(page.evaluate("document.activeElement.id"))
    assert {"layer", "opacity"} <= set(reached)
    page.select_option("#layer", "Signed evidence")
    for said in ("≥ +31 for", "log-odds times weight"):
        expect(page.locator("#legend")).to_contain_text(said)


@pytest.mark.parametrize("is_undecided", [False, True])
def test_a_normal_prediction_has_one_account(visit, trained, tmp_path, is_undecided):
    scores = PatchScores.load(trained / "scores" / "s00.h5")
    odds = np.linspace(-2, -9, len(scores.coords))
    odds[0] = 0.16
    inside = np.abs(scores.coords - 256).sum(axis=1).argmin()
    logits = np.float32(np.outer(odds, [-0.5, 0.5]))
    weight = np.float32(0.4 * 0.6 ** np.arange(len(odds)))
    scores = replace(
        scores,
        coords=np.roll(scores.coords, -inside, axis=0),
        logits=logits,
        weight=weight,
        evidence=weight[:, None] * (logits + np.float32([1, -1])),
        false_alarms=FalseAlarms((5,) * 20, len(odds)),
        summary=Summary("normal", {}, [UNDECIDED] if is_undecided else []),
    )
    page = lone_page(visit, tmp_path, scores)
    headings = page.locator("aside h2").all_inner_texts()
    assert headings == ["Most like normal", "Most like tumor"][:: -1 if is_undecided else 1]
    expect(page.locator("#undecided")).to_have_count(int(is_undecided))
    captions = sorted(page.locator(".patches span").all_inner_texts())
    assert captions == ["54% tumor", *[">99% normal"] * 8]
    expect(page.locator("#lead")).to_contain_text("probability for that patch alone")
    page.select_option("#layer", "Signed evidence")
    page.fill("#opacity", "100")
    middle = (scores.coords[0] + 32).tolist()
    red, _, blue = colour_at(page, *middle)
    assert red > blue + 40, "It is coloured as evidence for tumor."
    page.mouse.move(*on_screen(page, *middle))
    expect(page.locator("#values")).to_contain_text("Weight40% of the predictionEvidence on tumor+")
    page.click(".patches button:has-text('normal')")
    expect(page.locator("#values")).to_contain_text("no part in the prediction")


def test_the_legend_and_its_switch_are_on_the_map_and_no_setting_blanks_the_next_slide(
    another_browser, trained
):
    with patchlight.view(trained) as viewer:
        page = open_served(another_browser(viewport={"width": 1280, "height": 800}), viewer, "s01")
        expect(page.locator("dl")).to_contain_text("Not calibrated")
        for control, value, said in (("#threshold", "100", "only from"), ("#opacity", "0", "0%")):
            page.fill(control, value)
            expect(page.locator("#key")).to_contain_text(said)
        page.click("#fold")
        for part in ("#legend", "#shown"):
            expect(page.locator(part)).to_be_in_viewport(ratio=1)
        page.keyboard.press("n")
        expect(page.locator("h1")).to_have_text("s02")
        assert [ready(page).input_value(one) for one in ("#opacity", "#threshold")] == ["40", "0"]


def test_next_from_the_reports_worst_errors_stays_among_them(visit, trained, cohort, tmp_path):
    rows = read_csv(cohort / "labels.csv")
    rows = [row | {"label": "normal"} if row["slide"] in ("s01", "s07") else row for row in rows]
    out = tmp_path / "out"
    patchlight.train(trained, labels=write_csv(tmp_path / "wrong.csv", rows), out=out, folds=2)
    with patchlight.view(out) as viewer:
        page = ready(visit(viewer.url))
        page.click("text=The report")
        links = page.locator("h2:text('The worst errors') ~ div").first.locator("a")
        links.first.wait_for()
        page.wait_for_load_state()
        errors = links.all_inner_texts()
        links.first.click()
        expect(page.locator("#place")).to_have_text(f"1 of {len(errors)}")
        page.keyboard.press("n")
        expect(page.locator("h1")).to_have_text(errors[1])


def test_a_model_with_no_heatmaps_is_reviewed_over_the_bare_slide(
    visit, trained, cohort, tmp_path, monkeypatch
):
    (tmp_path / "whole_slides.py").write_text(SCORES_NO_PATCH)
    monkeypatch.syspath_prepend(tmp_path)
    named = {"labels": cohort / "labels.csv", "folds": 2, "epochs": 1, "model": "whole_slides:Net"}
    out = patchlight.train(trained, out=tmp_path / "out", **named).folder
    assert not list(out.glob("scores/*.h5"))
    copy = patchlight.export(out, to="share", slides="s01", with_names=True).folder
    with patchlight.view(out) as viewer:
        for start in (lambda: open_copy(visit, copy), lambda: ready(visit(viewer.url))):
            page = open_case(start(), "s01")
            expect(page.locator("#no-map")).to_be_visible()
            expect(page.locator("#key, #controls")).to_have_count(0)
            assert colour_at(page, 224, 224)[0] < 150 < colour_at(page, 608, 224)[0]
        page.keyboard.press("d")
        saved(page)
    assert read_csv(out / "reviews.csv")[0]["verdict"] == "disagree"


def test_lists_sort_naturally_keep_their_scroll_and_offer_only_what_applies(visit, tmp_path):
    (tmp_path / "bags").mkdir()
    names = [f"S{number}" for number in range(1, 41)]
    for number, name in enumerate(names):
        np.save(tmp_path / "bags" / f"{name}.npy", bag(number % 2, number))
    write_csv(tmp_path / "labels.csv", [{"slide": s, "size": k} for k, s in enumerate(names)])
    out = train(tmp_path, folds=2, epochs=1, task="regression", target="size").folder
    new = patchlight.predict(out, shutil.copytree(tmp_path / "bags", tmp_path / "b"), out=out / "p")
    with patchlight.view(new.folder) as viewer:
        page = ready(visit(viewer.url))
        assert page.locator("tbody a").all_inner_texts() == names
        expect(page.locator("#order, #filter [value=wrong], #filter [value=left]")).to_have_count(0)
        page.locator("tbody a").last.scroll_into_view_if_needed()
        scrolled = page.evaluate("scrollY")
        expect(open_case(page, "S39").locator("#draw")).to_be_hidden()
        assert to_list(page).evaluate("scrollY") == scrolled > 0
