import gzip
import json
import zipfile

import numpy as np
import pytest
from hypothesis import given, strategies as st

from patchlight import InputError
from patchlight.tiling import annotations
from patchlight.tiling.annotations import is_annotated, read_annotations
from patchlight.tiling.reader import Box, Canvas
from tests.slides import square

BOUNDS = Box(0, 0, 10_000, 10_000)
FEATURE = square(100, 200, 50, "Tumör")
TEXT = json.dumps({"type": "FeatureCollection", "features": [FEATURE]}, ensure_ascii=False)


def asap(points, decimal="."):
    listed = [
        f'<Coordinate Order="{i}" X="{x}{decimal}0" Y="{y}{decimal}0"/>'
        for i, (x, y) in enumerate(points)
    ]
    return (
        '<?xml version="1.0"?><ASAP_Annotations><Annotations><Annotation Type="Polygon" '
        f'PartOfGroup="Tumör"><Coordinates>{"".join(listed[1::2] + listed[::2])}</Coordinates>'
        "</Annotation></Annotations></ASAP_Annotations>"
    )


def read(folder, data, bounds=BOUNDS):
    (folder / "a").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_annotations(folder / "a", Canvas(bounds[:2])).regions


RING = FEATURE["geometry"]["coordinates"][0][:-1]
SAVED = {
    "plain": TEXT,
    "with-bom": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "windows": TEXT.encode("cp1252"),
    "gzip": gzip.compress(TEXT.encode()),
    "lower case": TEXT.replace("Feature", "feature"),
    "list": json.dumps([FEATURE]),
    "one": json.dumps(FEATURE),
    "with cells": json.dumps([FEATURE, square(0, 0, 9) | {"properties": {"objectType": "cell"}}]),
    "with a point": json.dumps([FEATURE, {"type": "Point", "coordinates": [1, 1]}]),
    "asap": asap(RING),
    "asap with commas": asap(RING, ","),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_region(tmp_path, name):
    (region,) = read(tmp_path, SAVED[name])
    assert (region.name, region.shape.bounds, region.shape.area) == (
        "Tumör",
        (100, 200, 150, 250),
        2500,
    )


def test_a_zipped_export(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.geojson.zip", "w") as archive:
        archive.writestr("a.geojson", TEXT)
    assert len(read_annotations(tmp_path / "a.geojson.zip", None).regions) == 1


def test_qupath_counts_from_the_bounds_and_asap_from_the_canvas(tmp_path):
    bounds = Box(3000, 5000, 999, 999)
    assert read(tmp_path, TEXT, bounds)[0].shape.bounds[:2] == (3100, 5200)
    assert read(tmp_path, asap(RING), bounds)[0].shape.bounds[:2] == (100, 200)


def test_half_a_patch_counts_and_overlapping_regions_count_once(tmp_path):
    regions = read(
        tmp_path, json.dumps([square(0, 0, 150), square(0, 0, 150), square(200, 0, 70)] * 2)
    )
    coords = np.array([[0, 0], [100, 0], [101, 0], [200, 0]])
    assert is_annotated(regions, coords, 100).tolist() == [True, True, False, False]


@given(st.lists(st.integers(0, 5000), min_size=2, max_size=2), st.integers(1, 900), st.booleans())
def test_any_square_reads_back_from_either_tool(tmp_path_factory, corner, side, is_asap):
    feature = square(*corner, side)
    text = asap(feature["geometry"]["coordinates"][0][:-1]) if is_asap else json.dumps(feature)
    (region,) = read(tmp_path_factory.mktemp("a"), text)
    assert region.shape.bounds == (*corner, corner[0] + side, corner[1] + side)


@given(
    st.sampled_from([TEXT, asap(RING)]),
    st.integers(0, 400),
    st.integers(0, 30),
    st.text('[]{}"<>,:e-9 ', max_size=4),
)
def test_a_mangled_file_is_read_or_refused_and_never_crashes(
    tmp_path_factory, text, start, cut, put
):
    try:
        regions = read(tmp_path_factory.mktemp("a"), text[:start] + put + text[start + cut :])
    except InputError:
        return
    assert all(region.shape.is_valid for region in regions)


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ("[" * 40 + "]" * 40, "nested"),
        ("[" * 100_000, "nested"),
        (gzip.compress(b" " * 2_000_000), "limit"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><ASAP_Annotations>&b;</ASAP_Annotations>', "Entities"),
        ("<svg/>", "not ASAP's"),
        (json.dumps(FEATURE | {"properties": {"objectType": "tile"}}), "no annotation"),
    ],
    ids=range(6),
)
def test_refusals(tmp_path, monkeypatch, data, said):
    monkeypatch.setattr(annotations, "LARGEST_ANNOTATION_BYTES", 1_000_000)
    with pytest.raises(InputError, match=said):
        read(tmp_path, data)


def test_real_files(data):
    found = {
        path.name: read_annotations(path, None).regions for path in (data / "annotations").iterdir()
    }
    assert all(found.values())
    assert {region.name for region in found["asap.xml"]} == {"malignant", "benign"}
    parts = (
        p for r in found["qupath-holes.geojson"] for p in annotations.shapely.get_parts(r.shape)
    )
    assert any(part.interiors for part in parts)
