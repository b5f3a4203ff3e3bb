"""What reaches other people: no identity, no path, and names only as text."""

import http.client
import re
import shutil
import xml.etree.ElementTree
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image

import patchlight
from tests.cohorts import read_csv
from tests.slides import MARKER


def test_no_output_holds_the_label_the_macro_or_the_header(awkward):
    out = awkward / "out"
    patchlight.export(out, to=("ome-tiff", "scores-tiff", "table", "patches"), slides=["=1+1"])
    assert MARKER.encode() in (awkward / "slides" / "=1+1.svs").read_bytes()
    for path in (path for path in out.rglob("*") if path.is_file()):
        assert MARKER.encode() not in path.read_bytes(), path
    for path in (*out.glob("tissue/*"), *out.glob("patches/*/*"), *out.glob("heatmaps/*.png")):
        red, green, blue = np.asarray(Image.open(path), int).T
        assert np.sum((green > 235) & (red < 30) & (blue < 30)) == 0, path


def test_pages_and_the_model_hold_no_path_and_the_model_no_name(awkward):
    out = awkward / "out"
    assert "garbage" in (out / "report.html").read_text()
    for path in (
        out / "report.html",
        *out.glob("heatmaps/*.html"),
        *out.glob("heatmaps/*.geojson"),
    ):
        assert str(awkward.parent) not in path.read_text(), path
    assert "=1+1" not in (out / "model" / "model.json").read_text()


def test_names_stay_text_in_tables_pages_and_figures(awkward):
    out = awkward / "out"
    for path in out.glob("*.csv"):
        assert not any(
            cell.startswith(("=", "@")) for row in read_csv(path) for cell in row.values()
        )
    for path in (out / "report.html", *out.glob("heatmaps/*.html")):
        assert "<img src=x" not in path.read_text()
    assert "$1$" in "".join(
        xml.etree.ElementTree.parse(out / "figures" / "confusion.svg").getroot().itertext()
    )


@pytest.fixture
def get(trained):
    with patchlight.view(trained) as viewer:
        address = urlsplit(viewer.url)
        assert address.hostname == viewer._server.server_address[0] == "127.0.0.1"

        def get(path, token=address.path):
            connection = http.client.HTTPConnection(address.netloc)
            connection.request("GET", token + path)
            response = connection.getresponse()
            return response.status, response.read()

        yield get


def test_the_viewer_needs_its_token(get):
    assert [get("report.html", token)[0] for token in ("/", "/wrong/", "/%C3%A9/")] == [403] * 3
    assert len(re.findall(rb'href="heatmaps/', get("")[1])) == 12


@pytest.mark.parametrize(
    "path",
    [
        "config.yaml",
        "features/s00.h5",
        "../slides.csv",
        "tissue/..%2Ftissue%2Fs00.jpg",
        "heatmaps/nobody.html",
        "tiles/s00/-40/0/0.jpg",
    ],
)
def test_the_viewer_serves_nothing_but_its_pages(get, path):
    assert get(path)[0] == 404


def test_slides_that_moved_are_found_again_and_changed_ones_are_not_shown(
    predicted, new_cohort, tmp_path
):
    out = shutil.copytree(predicted, tmp_path / "out")
    moved = shutil.copytree(new_cohort / "slides", tmp_path / "moved")
    shutil.copy(moved / "s20.tiff", moved / "s21.tiff")
    result = patchlight.export(out, to=["patches"], slide_folder=moved)
    assert (result.counts["done"], list(result.failed)) == (3, ["s21"])
