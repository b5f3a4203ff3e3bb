"""Reading and working a slide's page as a user does."""

import io

import numpy as np
from PIL import Image
from playwright.sync_api import expect


def ready(page):
    page.wait_for_selector("body[data-ready]")
    return page


def on_screen(page, x, y):
    point = page.evaluate("([x, y]) => map.latLngToContainerPoint(at(x, y))", [x, y])
    corner = page.locator("#map").bounding_box()
    return corner["x"] + point["x"], corner["y"] + point["y"]


def colour_at(page, x, y):
    """The colour once it has settled: Leaflet fades in a tile that is under 200 ms old."""
    left, top = on_screen(page, x, y)
    clip = {"x": left - 8, "y": top - 8, "width": 16, "height": 16}
    earlier, shot = None, page.screenshot(clip=clip)
    while shot != earlier:
        page.wait_for_timeout(50)
        earlier, shot = shot, page.screenshot(clip=clip)
    return np.asarray(Image.open(io.BytesIO(shot)).convert("RGB")).mean(axis=(0, 1))


def centre(page):
    return page.evaluate("[map.getCenter().lng, -map.getCenter().lat]")


def look_at(page, x, y, zoom):
    page.evaluate(
        "([x, y, zoom]) => void map.setView(at(x, y), zoom, {animate: false})", [x, y, zoom]
    )


def open_case(page, name):
    page.get_by_role("link", name=name, exact=True).click()
    expect(page.locator("h1")).to_have_text(name)
    return ready(page)


def drag_around(page, x, y, side, name):
    """Mark a square, in level-0 pixels."""
    page.select_option("#region-class", name)
    page.keyboard.press("m")
    page.mouse.move(*on_screen(page, x, y))
    page.mouse.down()
    for corner in ((x + side, y), (x + side, y + side), (x, y + side)):
        page.mouse.move(*on_screen(page, *corner), steps=3)
    page.mouse.up()


def open_copy(visit, copy, **options):
    return ready(visit((copy / "index.html").as_uri(), copy.as_uri(), **options))


def open_served(visit, viewer, slide, **options):
    return ready(visit(f"{viewer.url}heatmaps/{slide}.html", viewer.url, **options))


def to_list(page):
    page.click("text=All slides")
    page.wait_for_selector("#list")
    return ready(page)


def give_name(page, name):
    """Give a first name, or correct it."""
    if page.is_enabled("#rename"):
        page.click("#rename")
    page.fill("#reader", name)
    page.press("#reader", "Enter")
    expect(page.locator("#rename")).to_be_enabled()


def change_reader(page, choice="A new reader"):
    page.click("#change-reader")
    with page.expect_navigation():
        page.locator("#changing button", has_text=choice).click()
    return ready(page)


def load_file(page, path):
    """In a browser that has no work yet, so that it goes on as the file's reader."""
    with page.expect_navigation():
        page.set_input_files("#load", path)
    return ready(page)


def send_back(page, folder):
    with page.expect_download() as download:
        page.click("#download")
    path = folder / download.value.suggested_filename
    download.value.save_as(path)
    return path


def saved(page):
    expect(page.locator("#saved")).to_have_text("All is saved.", timeout=15_000)
