"""Lines, derived classes, HALO and NDP.view, and what a file holds that is not used."""

import json

import numpy as np
import pytest

import patchlight
from patchlight import InputError
from patchlight.tiling import Slide
from patchlight.tiling.annotations import read_annotations, unused_notes
from patchlight.tiling.reader import Box, Canvas
from patchlight.tiling.slide import canvas_of
from tests.cohorts import by_slide
from tests.slides import square, texture, write_annotations, write_tiff

CANVAS = Canvas(bounds=Box(0, 0, 1000, 1000))
RING = [[0, 0], [400, 0], [400, 400], [0, 400]]


def read(folder, text, canvas=CANVAS):
    (folder / "a").write_text(text if isinstance(text, str) else json.dumps(text))
    return read_annotations(folder / "a", canvas)


def areas(annotations):
    return [(region.name, round(region.shape.area, -2)) for region in annotations.regions]


def line(*points):
    return square(0, 0, 1) | {"geometry": {"type": "LineString", "coordinates": points}}


def derived(x, y, side, *names):
    feature = square(x, y, side)
    feature["properties"]["classification"] = {"names": names}
    return feature


def test_a_closed_line_is_an_outline_and_all_else_is_counted(tmp_path):
    cell = square(0, 0, 9) | {"properties": {"objectType": "cell"}}
    point = {"type": "Point", "coordinates": [1, 1]}
    drawn = [line(*RING, [0, 0]), line(*RING, [0, 6]), line(*RING), line(*RING[:2]), cell, point]
    found = read(tmp_path, [*drawn, square(5000, 0, 10)])
    assert areas(found) == [("tumor", 160_000)] * 2
    assert unused_notes([found]) == [
        "Not used of the annotations: 1 detection, 2 lines left open, 1 point, 1 region outside "
        "the slide."
    ]


def test_a_derived_class_belongs_to_its_nearest_known_parent(tmp_path):
    drawn = [
        derived(0, 0, 10, "Tumor", "Positive", "2+"),
        square(0, 0, 10, "Tumorlet"),
        derived(0, 0, 10, "Stroma", "Tumor"),
    ]
    found = read(tmp_path, drawn).only({"Tumor"}.__contains__)
    assert (areas(found), found.unused) == (
        [("Tumor", 100)],
        ("region of 'Tumorlet'", "region of 'Stroma: Tumor'"),
    )
    assert areas(read(tmp_path, drawn).only({"Tumor", "Tumor: Positive"}.__contains__)) == [
        ("Tumor: Positive", 100)
    ]


def test_asaps_groups_belong_to_their_parents(tmp_path):
    points = "".join(f'<Coordinate Order="{i}" X="{x}" Y="{y}"/>' for i, (x, y) in enumerate(RING))
    text = (
        f'<ASAP_Annotations><Annotations><Annotation Type="Polygon" PartOfGroup="DCIS">'
        f"<Coordinates>{points}</Coordinates></Annotation></Annotations><AnnotationGroups>"
        '<Group Name="DCIS" '
        'PartOfGroup="Tumor"/><Group Name="Tumor" PartOfGroup="DCIS"/></AnnotationGroups>'
        "</ASAP_Annotations>"
    )
    assert areas(read(tmp_path, text).only({"Tumor"}.__contains__)) == [("Tumor", 160_000)]


def halo(**layers):
    def region(kind, points, is_negative=0):
        vertices = "".join(f'<V X="{x}" Y="{y}"/>' for x, y in points)
        about = f'Type="{kind}" HasEndcaps="0" NegativeROA="{is_negative}"'
        return f"<Region {about}><Vertices>{vertices}</Vertices><Comments/></Region>"

    parts = (
        f'<Annotation Name="{name}"><Regions>'
        + "".join(region(*r) for r in regions)
        + "</Regions></Annotation>"
        for name, regions in layers.items()
    )
    return f"<Annotations>{''.join(parts)}</Annotations>"


def test_halos_tools_and_its_exclusions_which_belong_to_their_layer(tmp_path):
    box = [[100, 100], [200, 300]]
    ellipse = ("Ellipse", [[0, 0], [400, 400]])
    tumor = [("Polygon", RING), ("Rectangle", box, 1), ("Pin", box[:1]), ("Ruler", box)]
    found = read(tmp_path, halo(Tumor=tumor, Stroma=[ellipse]))
    assert areas(found) == [("Tumor", 140_000), ("Stroma", 125_500)]
    assert found.unused == ("point", "line drawn as a ruler or arrow")


def ndpa(*objects):
    states = (
        f"<ndpviewstate><title>{title}</title><coordformat>nanometers</coordformat><x>7</x><y>7</y>"
        f'<annotation type="{kind}">{body}</annotation></ndpviewstate>'
        for title, kind, body in objects
    )
    return f'<?xml version="1.0" encoding="utf-8"?><annotations>{"".join(states)}</annotations>'


def test_ndp_view_counts_nanometres_from_the_middle_of_the_glass(tmp_path, data):
    import openslide

    path = data / "slides" / "test3-TRITC 2 (560).ndpi"
    with openslide.OpenSlide(path) as slide:
        (width, height), stated = slide.dimensions, dict(slide.properties)
    x, y = (int(stated[f"hamamatsu.{axis}OffsetFromSlideCentre"]) for axis in "XY")
    side = 100_000 * float(stated["openslide.mpp-x"])
    points = "".join(
        f"<point><x>{x + a * side}</x><y>{y + b * side}</y></point>"
        for a, b in [(0, 0), (1, 0), (1, 1), (0, 1)]
    )
    text = ndpa(
        ("Tumor", "freehand", f"<closed>1</closed><pointlist>{points}</pointlist>"),
        ("", "circle", f"<x>{x}</x><y>{y}</y><radius>{side}</radius>"),
        ("Margin", "freehand", f"<closed>0</closed><pointlist>{points}</pointlist>"),
        ("Look", "pin", f"<x>{x}</x><y>{y}</y>"),
    )
    with Slide(path, mpp=0.5) as slide:
        overview = slide.overview()
        stored = overview.unpack(*overview.pack()).glass
        assert stored == canvas_of(slide).glass
        found = read(tmp_path, text, canvas_of(slide))
    assert ([region.name for region in found.regions], found.unused) == (
        ["Tumor", None],
        ("line left open", "point"),
    )
    from_middle = (
        np.array([region.shape.bounds for region in found.regions]) - [width / 2, height / 2] * 2
    )
    np.testing.assert_allclose(from_middle, [[0, 0, 100, 100], [-100, -100, 100, 100]], atol=0.5)
    with pytest.raises(InputError, match="only Hamamatsu's own slides"):
        read(tmp_path, text)


def test_tile_uses_them_and_says_what_it_left(tmp_path):
    for name in ("derived", "open", "halo"):
        write_tiff(tmp_path / "slides" / f"{name}.tiff", texture(896, 896))
    regions = [
        derived(0, 0, 448, "Tumor", "Positive"),
        line(*np.add([*RING, [0, 6]], 448).tolist()),
        square(448, 0, 448, "Stroma"),
    ]
    write_annotations(tmp_path / "roi" / "derived.geojson", *regions)
    write_annotations(tmp_path / "roi" / "open.geojson", line(*RING))
    (tmp_path / "roi" / "halo.annotations").write_text(halo(Tumor=[("Polygon", RING)]))
    patchlight.tile(
        tmp_path / "slides",
        out=tmp_path / "out",
        roi=tmp_path / "roi",
        roi_class="tumor",
        workers=1,
    )
    rows = by_slide(tmp_path / "out" / "slides.csv")
    assert {slide: row["patches"] for slide, row in rows.items()} == {
        "derived": "8",
        "halo": "4",
        "open": "0",
    }
    assert "1 region of 'Stroma'" in rows["derived"]["notes"]
    assert "1 line left open" in (tmp_path / "out" / "tissue.html").read_text()


def test_training_and_evaluation_take_derived_classes_and_count_the_rest(trained, cohort, tmp_path):
    for index in range(1, 12, 2):
        drawn = (
            derived(128, 128, 256, "Tumor", "Positive"),
            line(*RING),
            square(400, 200, 99, "Fold"),
        )
        write_annotations(tmp_path / "annotations" / f"s{index:02d}.geojson", *drawn)
    named = {"labels": cohort / "labels.csv", "annotations": tmp_path / "annotations"}
    result = patchlight.train(trained, out=tmp_path / "out", folds=2, epochs=1, workers=1, **named)
    assert result.metrics["marks"]["slides"] == 6
    assert (
        "Not used of the annotations: 6 lines left open, 6 regions of 'Fold'."
        in result.metrics["marks"]["notes"]
    )
    patch = patchlight.evaluate(tmp_path / "out", **named).metrics["patch"]
    assert patch["positives"] == result.metrics["marks"]["patches"]["tumor"]
    assert patch["notes"] == ["Not used of the annotations: 6 lines left open."]


def test_qupaths_ignore_is_cut_out_of_the_other_regions(tmp_path):
    drawn = read(tmp_path, [square(0, 0, 400), derived(0, 0, 100, "Ignore*")])
    assert areas(drawn.without_ignored()) == [("tumor", 150_000)]
