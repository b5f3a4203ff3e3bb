"""Reviews that come back: from a page, as a file, and through QuPath."""

import json
import urllib.error
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import patchlight
from patchlight.addons.review import taking_back
from patchlight.tiling.annotations import read_annotations
from tests.cohorts import read_csv, write_csv
from tests.slides import square, write_annotations


def entry(kind, time=1, **fields):
    return {
        "id": str(uuid.uuid4()),
        "time": time,
        "reader": "A",
        "slide": "s01",
        "kind": kind,
    } | fields


def region(x, name="tumor", **fields):
    polygons = [square(x, 100, 50)["geometry"]["coordinates"]]
    return entry(
        "region", **{"key": str(uuid.uuid4()), "of_class": name, "polygons": polygons} | fields
    )


def batch(*entries, **fields):
    return json.dumps({"format_version": 1, "entries": entries} | fields).encode()


def returned(folder, *entries):
    path = folder.parent / f"{uuid.uuid4()}.json"
    path.write_bytes(batch(*entries))
    return patchlight.collect(folder, path)


def post(url, body, **headers):
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"} | headers)
    try:
        return urllib.request.urlopen(request).status
    except urllib.error.HTTPError as error:
        return error.code


def annotations(folder):
    regions = read_annotations(folder / "reviews" / "s01.geojson", None).regions
    return sorted((region.shape.bounds[0], region.name) for region in regions)


def test_only_the_viewers_own_pages_can_write(trained_copy):
    with patchlight.view(trained_copy) as viewer:
        url = viewer.url + "entries"
        body = batch(region(0))
        assert post(url.replace(url.split("/")[3], "guess"), body) == 403
        assert post(url, body, Origin="http://elsewhere.invalid") == 403
        assert post(url, body, **{"Content-Type": "text/plain"}) == 403
        assert post(url, batch(entry("region", polygons=[[[[0, 0]]]]))) == 400
        assert post(url, batch(region(0, slide="../s01"))) == 500
        assert not (trained_copy / "review-log").exists()
        assert post(url, body) == 200


def test_two_servers_and_many_readers_at_once_lose_nothing(trained_copy):
    with patchlight.view(trained_copy) as first, patchlight.view(trained_copy) as second:
        urls = [viewer.url + "entries" for viewer in (first, second)] * 8
        bodies = [batch(region(10 * i, reader=f"R{i % 4}")) for i in range(16)]
        with ThreadPoolExecutor(8) as pool:
            assert set(pool.map(post, urls, bodies)) == {200}
    assert len(annotations(trained_copy)) == 16
    assert [row["regions"] for row in read_csv(trained_copy / "reviews.csv")] == ["4"] * 4


def test_an_older_file_that_comes_later_undoes_nothing(trained_copy):
    drawn = region(0)
    first = [drawn, entry("diagnosis", text="normal")]
    later = [entry("region", 5, key=drawn["key"]), region(60), entry("diagnosis", 5, text="tumor")]
    returned(trained_copy, *first, *later)
    returned(trained_copy, *first)
    assert annotations(trained_copy) == [(60, "tumor")]
    assert read_csv(trained_copy / "reviews.csv")[0]["diagnosis"] == "tumor"


@pytest.mark.parametrize("in_place", [False, True])
def test_qupath_edits_spare_newer_annotations(trained_copy, tmp_path, in_place):
    returned(trained_copy, region(0), region(100, time=2), region(200, time=3))
    kept, changed, _ = json.loads((trained_copy / "reviews/s01.geojson").read_text())["features"]
    changed["properties"]["classification"]["name"] = "normal"
    returned(trained_copy, region(300, time=9))
    folder = trained_copy / "reviews" if in_place else tmp_path / "qupath"
    write_annotations(folder / "s01.geojson", kept, changed, square(400, 0, 50))
    if in_place:
        returned(trained_copy, entry("comment", text="Saved while QuPath's file lay there."))
    for _ in range(2):
        assert not patchlight.collect(trained_copy, folder, reader="B").failed
    assert annotations(trained_copy) == [
        (0, "tumor"),
        (100, "normal"),
        (300, "tumor"),
        (400, "tumor"),
    ]
    assert [row["regions"] for row in read_csv(trained_copy / "reviews.csv")] == ["2", "2"]


def test_predicted_lesions_become_annotations_only_with_a_class(trained_copy, tmp_path, caplog):
    features = json.loads((trained_copy / "heatmaps" / "s01.geojson").read_text())["features"]
    candidates = [square(x, 400, 50, "Predicted tumor, candidate") for x in (100, 200)]
    path = write_annotations(tmp_path / "s01.geojson", *features, *candidates)
    patchlight.collect(trained_copy, path)
    assert "1 lesion and 2 candidates with the model's class" in caplog.text
    assert not (trained_copy / "reviews").exists()
    features[-1]["properties"]["classification"]["name"] = "Tumor"
    patchlight.collect(trained_copy, write_annotations(tmp_path / "s01.geojson", *features))
    assert [name for _, name in annotations(trained_copy)] == ["Tumor"]


@pytest.mark.parametrize(
    ("verdict", "note"),
    [("agree", "a lesion is rejected"), ("disagree", "disagreement with the model")],
)
def test_rejecting_a_lesion_is_not_disagreeing_with_the_prediction(trained_copy, verdict, note):
    model_id = patchlight.status(trained_copy).metrics["model_id"]
    rejected = entry("finding", key=f"{model_id} 1 1 tumor", text="rejected", model_id=model_id)
    returned(trained_copy, entry("verdict", text=verdict, model_id=model_id), rejected)
    assert f'<span class="dispute">{note}</span>' in (trained_copy / "report.html").read_text()


def test_a_bad_file_is_named_and_the_rest_are_taken(trained_copy, tmp_path):
    files = {
        "good": batch(entry("diagnosis", text="tumor")).decode().encode("utf-16"),
        "cut short": batch(region(0))[:40],
        "this folder lacks": batch(region(0, slide="other")),
        "blind copy whose key": batch(region(0), pseudonyms="abc"),
        "Unpack it": b"PK\x05\x06" + bytes(18),
        "Upgrade patchlight": batch(format_version=9),
    }
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_bytes(content)
    result = patchlight.collect(trained_copy, *tmp_path.glob("*.json"))
    for name in files.keys() - {"good"}:
        assert name in result.failed[str(tmp_path / f"{name}.json")].replace(
            str(tmp_path / name), ""
        )
    assert result.metrics["readers"]["A"]["agrees"]["yes"] == 1


def test_a_label_changed_after_seeing_the_prediction_is_a_caution(trained_copy, cohort, tmp_path):
    blind = entry("diagnosis", slide="s03", text="normal", had_seen_call=False)
    returned(trained_copy, entry("diagnosis", text="normal"), blind)
    rows = [
        r | {"label": "normal"} if r["slide"] in ("s01", "s03") else r
        for r in read_csv(cohort / "labels.csv")
    ]
    labels = write_csv(tmp_path / "new.csv", rows)
    evaluated = patchlight.evaluate(trained_copy, labels=labels)
    retrained = patchlight.train(trained_copy, labels=labels, out=tmp_path / "b", folds=2, epochs=1)
    for result in (evaluated, retrained):
        (caution,) = (
            text for text in result.metrics["cautions"] if "after seeing the prediction" in text
        )
        assert "1 slide (s01)" in caution


def test_regions_with_no_area_off_the_slide_or_past_the_limit_are_named_and_the_rest_is_taken(
    trained_copy, tmp_path, caplog
):
    scribble = np.random.default_rng(0).integers(0, 500, (100_000, 2)).tolist()
    line = [[0, 0], [50, 50], [100, 100]]
    bow = [[0, 0], [100, 100], [100, 0], [0, 100]]
    drawn = [region(0, polygons=[[ring]]) for ring in (scribble, line, bow, bow * 25_000)]
    (why,) = returned(trained_copy, *drawn, region(5000)).failed.values()
    assert "the limit of 1,000 times" in why
    assert "1 region with no area" in caplog.text
    assert "1 region off the slide" in caplog.text
    assert annotations(trained_copy) == [(0, "tumor")]
    assert read_csv(trained_copy / "reviews.csv")[0]["regions"] == "1"
    outline = square(0, 0, 1) | {"geometry": {"type": "Polygon", "coordinates": [scribble]}}
    result = patchlight.collect(trained_copy, write_annotations(tmp_path / "s01.geojson", outline))
    assert "the limit of 1,000 times" in str(result.failed)


def test_disagreeing_with_ones_own_blind_diagnosis_is_a_change(trained_copy):
    blind = entry("diagnosis", 1, text="tumor", had_seen_call=False)
    denial = entry("verdict", 2, text="disagree", call="tumor")
    returned(trained_copy, blind, denial, entry("diagnosis", 3, text=""))
    assert read_csv(trained_copy / "reviews.csv")[0]["changed_after_call"] == "True"


def test_only_the_first_diagnosis_before_any_prediction_is_blind(trained_copy):
    blind = {"had_seen_call": False}
    twice = [
        entry("diagnosis", k, text=text, **blind) for k, text in enumerate(["normal", "tumor"])
    ]
    late = [entry("verdict", 1, text="agree"), entry("diagnosis", 2, text="tumor", **blind)]
    returned(trained_copy, *twice, *(one | {"slide": "s03"} for one in late))
    first, second = read_csv(trained_copy / "reviews.csv")
    assert (first["blind_diagnosis"], first["changed_after_call"]) == ("normal", "True")
    assert second["blind_diagnosis"] == ""


def test_a_file_from_qupath_goes_to_the_one_reader_of_that_name(trained_copy, tmp_path):
    ids = [str(uuid.uuid4()) for _ in "abc"]
    for reader, name in zip(ids, "BCC", strict=True):
        named = entry("reader", reader=reader, slide="", text=name)
        returned(trained_copy, named, entry("comment", reader=reader, text="seen"))
    path = write_annotations(tmp_path / "s01.geojson", square(400, 0, 50))
    assert f"C ({ids[1][:4]})" in str(patchlight.collect(trained_copy, path, reader="C").failed)
    readers = patchlight.collect(trained_copy, path, reader="b").metrics["readers"]
    assert (len(readers), readers["B"]["regions"]) == (3, 1)


def test_a_log_of_format_version_1_is_tied_to_the_files_that_it_finds(trained_copy):
    (trained_copy / "review-log").mkdir()
    (trained_copy / "review-log" / "old.json").write_bytes(batch(region(0)))
    assert patchlight.collect(trained_copy).metrics["cautions"] == []
    path = trained_copy / "outcomes" / "s01.json"
    outcome = json.loads(path.read_text())
    outcome["inputs"]["fingerprint"] = "another file's"
    path.write_text(json.dumps(outcome))
    assert "s01 by A" in patchlight.collect(trained_copy).metrics["cautions"][0]


def test_a_page_that_cannot_show_reviews_is_drawn_again_once_it_has_some(trained_copy):
    pages = [trained_copy / "heatmaps" / f"{slide}.html" for slide in ("s01", "s02")]
    for page in pages:
        page.write_text("<html></html>")
    returned(trained_copy, entry("verdict", text="agree"))
    assert ['id="readers"' in page.read_text() for page in pages] == [True, False]


def test_the_table_is_written_once_however_many_files_are_collected(trained_copy, monkeypatch):
    for slide in ("s01", "s02", "s03"):
        path = trained_copy.parent / "returned" / f"{slide}.geojson"
        write_annotations(path, square(100, 100, 50))
    written = []
    monkeypatch.setattr(taking_back, "write_reviews_table", lambda *job: written.append(job))
    assert patchlight.collect(trained_copy, trained_copy.parent / "returned").counts["done"] == 3
    assert len(written) == 1
    assert len(list(trained_copy.glob("reviews/*.geojson"))) == 3
