"""The pages of `explore` and `similar`, opened from the disk."""

import pandas as pd
from playwright.sync_api import expect

import patchlight

PIXEL = "(canvas, [x, y]) => [...canvas.getContext('2d').getImageData(x, y, 1, 1).data].slice(0, 3)"


def test_the_map_is_coloured_by_any_column_and_a_type_is_shown_on_its_slide(
    visit, trained, cohort, tmp_path
):
    table = pd.read_csv(cohort / "labels.csv").assign(scanner=["new"] * 4 + ["old"] * 7 + [None])
    found = patchlight.explore(trained, labels=table, out=tmp_path, clusters=3).metrics
    page = visit((tmp_path / "explore.html").as_uri())
    page.select_option("#colouring", "scanner")
    expect(page.locator("#legend button")).to_have_text(["new4", "old7", "unknown1"])
    page.locator("#legend button").first.click()
    expect(page.locator("#map circle:not(.dim)")).to_have_count(4)
    page.locator("#map circle").nth(11).dispatch_event("click")
    expect(page.locator("#viewed")).to_have_text("s11")
    page.keyboard.press("Escape")

    tumour = found["drivers"]["outputs"][0]["types"][0]["type"]
    page.locator(f"#type-{tumour} .gallery button").first.click()
    canvas = page.locator("#canvas")
    expect(canvas).to_have_attribute("data-shown", str(tumour))
    expect(page.locator("#box")).to_be_visible()
    inside, outside = (canvas.evaluate(PIXEL, place) for place in ([185, 185], [450, 185]))
    page.get_by_text("The slide alone").click()
    expect(canvas).to_have_attribute("data-shown", "0")
    assert canvas.evaluate(PIXEL, [185, 185]) == inside
    assert canvas.evaluate(PIXEL, [450, 185])[1] < outside[1] - 20


def test_names_stay_text_and_a_slide_opens_by_its_name(visit, awkward, tmp_path):
    name = "<img src=x onerror=alert(1)>"
    patchlight.explore(awkward / "out", labels=awkward / "labels.csv", out=tmp_path)
    patchlight.similar(awkward / "out", slide=name, at="200,200", out=tmp_path)
    page = visit((tmp_path / "explore.html").as_uri())
    page.fill("#finder", name)
    page.keyboard.press("Enter")
    expect(page.locator("#viewed")).to_have_text(name)
    expect(page.locator("#facts")).to_contain_text("label: </script>")
    expect(page.locator("#viewer")).to_be_visible()
    expect(visit((tmp_path / "similar.html").as_uri()).locator("h1")).to_contain_text(name)
