"""The round trip in Firefox and WebKit, which are driven through WebDriver."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver import ActionChains
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

import patchlight
from patchlight.tiling.annotations import read_annotations
from tests.cohorts import read_csv
from tests.requirements import require

FROM_THE_MIDDLE = """
    return map.latLngToContainerPoint(at(...arguments)).subtract(map.getSize().divideBy(2))"""


@contextmanager
def firefox(downloads):
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    driver = "geckodriver"
    require(program and shutil.which(driver), "needs Firefox and geckodriver")
    options = webdriver.FirefoxOptions()
    options.binary_location = program
    options.add_argument("--headless")
    options.set_preference("browser.download.folderList", 2)
    options.set_preference("browser.download.dir", str(downloads))
    with webdriver.Firefox(options, webdriver.FirefoxService(shutil.which(driver))) as browser:
        yield browser


@contextmanager
def webkit(downloads):
    driver = shutil.which("WebKitWebDriver")
    require(driver and shutil.which("Xvfb"), "needs WebKitGTK's driver and Xvfb")
    screen = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-screen", "0", "1400x1000x24"]
    with subprocess.Popen(screen, stdout=subprocess.PIPE, text=True) as xvfb:
        try:
            own = {"DISPLAY": f":{xvfb.stdout.readline().strip()}", "HOME": str(downloads)}
            service = webdriver.WebKitGTKService(driver, env=os.environ | own)
            with webdriver.WebKitGTK(webdriver.WebKitGTKOptions(), service) as browser:
                yield browser
        finally:
            xvfb.terminate()


class Window:
    def __init__(self, browser, downloads):
        self.browser, self.downloads = browser, downloads
        browser.set_window_size(1280, 900)

    def until(self, holds):
        wait = WebDriverWait(self.browser, 30, 0.05, [StaleElementReferenceException])
        return wait.until(lambda _: holds())

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def shows(self, selector, text):
        self.until(lambda: text in self.find(f"body[data-ready] {selector}").text)

    def press(self, keys):
        ActionChains(self.browser).send_keys(keys).perform()

    def drag_around(self, x, y, side):
        self.press("m")
        mouse = ActionChains(self.browser, duration=0)
        for corner in ((x, y), (x + side, y), (x + side, y + side), (x, y + side)):
            point = self.browser.execute_script(FROM_THE_MIDDLE, *corner)
            mouse.move_to_element_with_offset(self.find("#map"), int(point["x"]), int(point["y"]))
            if corner == (x, y):
                mouse.click_and_hold()
        mouse.release().perform()

    def send_back(self):
        if self.browser.name == "firefox":
            self.find("#download").click()
            path = self.downloads / "review Reader A.json"
            return self.until(lambda: path.exists() and path.stat().st_size and path)
        # WebKit's test browser asks where to save in a dialog that WebDriver cannot reach.
        self.browser.execute_script("""
            URL.createObjectURL = (file) => { window.file = file; };
            HTMLAnchorElement.prototype.click = () => {};""")
        self.find("#download").click()
        text = self.browser.execute_async_script("file.text().then(arguments[0])")
        path = self.downloads / "review.json"
        path.write_text(text, encoding="utf-8")
        return path


@pytest.fixture(params=[firefox, webkit])
def window(request, tmp_path):
    downloads = tmp_path / "downloads"
    downloads.mkdir()
    with request.param(downloads) as browser:
        yield Window(browser, downloads)


def test_send_read_blind_load_collect_and_view(window, trained_copy):
    copy = patchlight.export(trained_copy, to="share", slides="s01", blind=True).folder
    window.browser.get((copy / "index.html").as_uri())
    window.shows("h1", "1 slide")
    window.find("#reader").send_keys("Reader A")
    window.find("tbody a").click()
    window.shows("h1", "Case 1")
    assert not window.find("#call").is_displayed()
    Select(window.find("#diagnosis")).select_by_value("normal")
    window.find("#reveal").click()
    window.shows("#call", "tumor")
    window.until(lambda: window.find(".leaflet-heat-pane canvas"))
    window.press("ya")
    window.drag_around(448, 128, 192)
    window.find("#comment").send_keys("Très net")
    window.browser.refresh()
    window.shows("#comments", "Très net")
    returned = window.send_back()

    window.find("nav a").click()
    window.shows(".review", "agree: tumor")
    window.browser.execute_script("localStorage.clear(); sessionStorage.clear()")
    window.browser.refresh()
    window.shows("#count", "0 of 1")
    window.find("#load").send_keys(str(returned))
    window.shows(".review", "agree: tumor")

    assert not patchlight.collect(trained_copy, returned).failed
    regions = read_annotations(trained_copy / "reviews/s01.geojson", None).regions
    assert regions[-1].shape.bounds == pytest.approx((448, 128, 640, 320), abs=3)
    window.browser.get((trained_copy / "report.html").as_uri())
    window.find("#readings a").click()
    window.shows("#readers", "Reader A: tumor (normal when read blind)")
    with patchlight.view(trained_copy) as viewer:
        window.browser.get(viewer.url + "heatmaps/s01.html")
        window.shows("#readers", "Très net")
        window.press("d")
        window.shows("#readers", "readers differ")
    theirs = {row["verdict"]: row for row in read_csv(trained_copy / "reviews.csv")}
    columns = ("reader", "blind_diagnosis", "findings_accepted", "regions")
    assert [theirs["agree"][column] for column in columns] == ["Reader A", "normal", "1", "1"]
    assert "disagree" in theirs
