"""Figures of a slide, from `plot_heatmap` and as PDF and SVG."""

import io
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import shapely
from defusedxml import ElementTree
from matplotlib.figure import Figure
from PIL import Image
from pypdf import PdfReader

import patchlight
from patchlight import InputError
from patchlight.cli.app import execute
from patchlight.heatmaps.scores import PatchScores
from patchlight.tiling import Slide
from tests import slides
from tests.cohorts import GEOMETRY, TASK_SETTINGS, train, write_outcome_bags
from tests.heatmaps.maps import scores_of


def plotted(folder, slide, inches=5, **options):
    """The axes, and their artists by gid."""
    axes = Figure((inches, inches)).add_axes((0, 0, 1, 1))
    assert patchlight.plot_heatmap(folder, slide, axes, **options) is axes
    return axes, {artist.get_gid(): artist for artist in axes.get_children()}


def rendered(axes):
    file = io.BytesIO()
    axes.figure.savefig(file, format="png", dpi=100)
    return np.asarray(Image.open(file).convert("RGB")).astype(int)


def svg_texts(path):
    return [text.text for text in ElementTree.parse(path).iterfind(".//{*}text")]


def test_the_tissue_the_map_and_the_outlines_are_separate_and_in_level_0_pixels(trained, cohort):
    axes, parts = plotted(trained, "s01", annotations=cohort / "truth")
    assert (axes.get_xlim(), axes.get_ylim()) == ((0, 768), (512, 0))
    assert "s01: probability of tumor" in axes.get_title()
    with Slide(cohort / "slides" / "s01.tiff") as slide:
        assert np.array_equal(parts["tissue"].get_array(), slide.read_region(0, 0, 768, 512))

    # The map is transparent off the colours, which are those of the PNG.
    colours, alpha = np.split(np.asarray(parts["map"].get_array()), [3], axis=2)
    assert not alpha[:50].any()
    png = np.asarray(Image.open(trained / "heatmaps" / "s01.png"))
    tumour = np.s_[200:300, 200:300]
    assert alpha[tumour].all()
    assert np.abs(png[tumour].astype(int) - colours[tumour]).mean() < 5
    (lesion,) = PatchScores.load(trained / "scores" / "s01.h5").findings.lesions
    outline = shapely.Polygon(parts["lesions"].get_path().vertices)
    assert outline.symmetric_difference(lesion.outline).area < 0.01 * outline.area
    assert parts["annotations-1"].get_path().get_extents().bounds == (128, 128, 256, 256)
    legend = [text.get_text() for text in parts["legend"].get_texts()]
    assert legend == ["predicted tumor lesion", "annotated tumor"]

    (bar,) = parts["scale-bar"].size_bar.get_children()
    assert (bar.get_width(), parts["scale-bar"].txt_label.get_text()) == (100, "50 µm")
    assert "lesions" not in plotted(trained, "s01", output="normal")[1]
    with pytest.raises(InputError, match="classes are normal, tumor"):
        plotted(trained, "s01", output="polyp")


def test_the_key_lies_below_the_picture_and_lesions_have_their_numbers(trained):
    axes, parts = plotted(trained, "s01", region=(100, 200, 400, 300))
    rendered(axes)
    assert parts["scale-bar"].get_window_extent().y1 < axes.bbox.y0
    assert parts["scale-bar"].get_window_extent().y0 > parts["colour-bar"].bbox.y1
    assert parts["lesion-1"].get_text() == "1"
    assert axes.bbox.contains(*parts["lesion-1"].get_window_extent().max)
    (strip,) = parts["colour-bar"].get_images()
    assert strip.get_array()[0, [0, -1]].tolist() == [[255, 255, 255], [255, 240, 0]]


def test_a_figure_leaves_out_wide_glass_and_outlines_candidates(trained_copy):
    path = trained_copy / "scores" / "s01.h5"
    grid = 64 * np.indices((4, 3)).reshape(2, -1).T + 128
    stored = PatchScores.load(path)
    tissue = np.zeros_like(stored.tissue.mask)
    left, top, right, bottom = stored.overview.boxes([128, 128], 192)[0]
    tissue[top:bottom, left:right] = True
    is_hot = [True] * 6 + [False] * 5 + [True]
    named = {"summary": stored.summary, "background": "normal", "tissue_mask": tissue}
    planted = scores_of(grid, 64, stored.overview, is_hot, **named)
    replace(planted, slide="s01", model_id=stored.model_id).save(path)
    axes, parts = plotted(trained_copy, "s01")
    assert (axes.get_xlim(), axes.get_ylim()) == ((118, 394), (330, 118))
    assert parts["candidates"].get_path().get_extents().x0 > 256


def test_a_shared_border_shows_both_classes_in_the_viewers_colours(trained, tmp_path):
    mask = np.ones((512, 768), np.uint8)
    mask[:, :384] = 2
    mask[100:400:8, 500:700:8] = 3
    Image.fromarray(mask).save(tmp_path / "s01.png")
    values = ["2=tumor", "1=normal", "3=gland"]
    axes, parts = plotted(
        trained, "s01", 20, annotations=tmp_path / "s01.png", annotation_value=values
    )
    across = rendered(axes)[1600, 996:1004]
    redness = across[:, 0] - across[:, 2]
    assert redness[:4].max() > 150
    assert redness[4:].min() < -150
    widths = {one.get_label(): one.get_linewidth() for one in axes.patches}
    assert widths["annotated gland"] < widths["annotated tumor"] / 3
    assert parts["annotations-3"].get_edgecolor() != parts["annotations-1"].get_edgecolor()


def test_the_default_colours_leave_cold_tissue_bare_and_a_colour_map_does_not(trained):
    changes = {}
    for cmap in (None, "viridis"):
        axes, parts = plotted(trained, "s01", cmap=cmap)
        with_map = rendered(axes)
        parts["map"].set_visible(False)
        change = np.abs(with_map - rendered(axes)).max(axis=2)
        # The picture is 500 px wide and starts 83 px down.
        changes[cmap] = change[250, 167], change[250, 400], change[100, 15]
    tumour, stroma, glass = changes[None]
    assert tumour > 20
    assert stroma == glass == 0
    tumour, stroma, glass = changes["viridis"]
    assert min(tumour, stroma) > 20
    assert glass == 0


@pytest.mark.parametrize("dpi", [100, 200])
def test_a_region_is_read_from_the_slide_at_the_asked_resolution(large_result, tmp_path, dpi):
    out = shutil.copytree(large_result, tmp_path / "out")
    flags = ["--to", "pdf", "--region", "4800,2600,1000,750", "--dpi", str(dpi)]
    assert execute(["export", str(out), *flags]) == 0
    (page,) = PdfReader(out / "heatmaps" / "large.pdf").pages
    pictures = [image.image for image in page.images]
    (tissue,) = [one for one in pictures if one.mode == "RGB" and one.height > 100]
    assert tissue.size == (5 * dpi, 5 * dpi * 3 // 4)
    with Slide(large_result.parent / "large.tiff") as slide:
        expected = slide.read_region(4800, 2600, 1000, 750, mpp=100 / dpi)
    assert np.array_equal(np.flipud(tissue), expected)  # Its rows are stored from the bottom.
    text = page.extract_text()
    assert all(words in text for words in ("100 µm", "Patch probability of tumor"))
    fonts = page["/Resources"]["/Font"].values()
    assert {font.get_object()["/Subtype"] for font in fonts} == {"/Type0"}


def test_a_region_is_never_drawn_blurred_for_want_of_the_slide(large_result, tmp_path, caplog):
    out = shutil.copytree(large_result, tmp_path / "out")
    record = out / "outcomes" / "large.json"
    record.write_text(record.read_text().replace("large.tiff", "gone.tiff"))
    assert (
        "--slide-folder" in patchlight.export(out, to="svg", region="0,0,900,900").failed["large"]
    )
    assert "sharp pictures" in patchlight.export(out, to="page").failed["large"]
    assert not (out / "heatmaps" / "large.svg").exists()
    assert not patchlight.export(out, to="svg", dpi=50).failed
    assert "shows its overview" in caplog.text
    found = patchlight.export(out, to="svg", region="0,0,900,900", slide_folder=large_result.parent)
    assert not found.failed


def test_masks_are_outlined_and_tissue_outside_the_roi_is_hatched(trained, cohort, tmp_path):
    slides.write_annotations(tmp_path / "roi" / "s01.geojson", slides.square(64, 64, 384))
    out = tmp_path / "out"
    slide = cohort / "slides" / "s01.tiff"
    patchlight.predict(trained, slide, out=out, roi=tmp_path / "roi", workers=1, device="cpu")
    mask = np.zeros((256, 384), np.uint8)
    mask[64:192, 64:192] = 2
    mask[:, 300:] = 255
    Image.fromarray(mask).save(tmp_path / "s01.png")
    with pytest.raises(InputError, match="values 0, 2, 255"):
        patchlight.export(out, to="svg", annotations=tmp_path / "s01.png")
    options = {"annotations": tmp_path / "s01.png", "annotation_value": ["2=tumor", "255=ignore"]}
    _, parts = plotted(out, "s01", **options)
    bounds = parts["annotations-1"].get_path().get_extents().bounds
    assert bounds == pytest.approx((128, 128, 256, 256), abs=1)
    assert "annotations-2" not in parts
    hatched = parts["unscored"].get_path()
    assert hatched.contains_point((600, 256))
    assert not hatched.contains_point((256, 256))

    patchlight.export(out, to="svg", **options)
    svg = out / "heatmaps" / "s01.svg"
    assert {"not scored", "annotated tumor", "50 µm"} <= set(svg_texts(svg))
    assert not any(text.endswith(".") or "s01" in text for text in svg_texts(svg))
    ids = {element.get("id") for element in ElementTree.parse(svg).iter()}
    assert {"tissue", "map", "unscored", "annotations-1", "legend"} <= ids


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"region": "1,2,3"}, "Give X,Y,W,H"),
        ({"region": "0,0,nan,9"}, "Give X,Y,W,H"),
        ({"region": "0,0,-5,9"}, "Give X,Y,W,H"),
        ({"region": "9000,0,50,50"}, "x runs from 0 to 768"),
        ({"cmap": "Viridiss"}, "Did you mean 'viridis'"),
        ({"dpi": 100_000}, "Give 10 to 1200"),
        ({"annotation_value": ["2=tumor"]}, "Give them with --annotations"),
        ({"to": "png", "cmap": "magma"}, "Add '--to pdf'"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_written(trained, options, remedy):
    with pytest.raises(InputError, match=remedy):
        patchlight.export(trained, **{"to": ["table", "pdf"]} | options)
    assert not list(trained.glob("heatmaps/*.csv"))


def test_annotations_of_other_slides_are_refused_and_an_overhang_is_cut(
    trained, new_cohort, caplog
):
    with pytest.raises(InputError, match="named after one of these slides"):
        plotted(trained, "s01", annotations=new_cohort / "truth")
    axes, _ = plotted(trained, "s01", region=(700, -50, 10**12, 100))
    assert (axes.get_xlim(), axes.get_ylim()) == ((700, 768), (50, 0))
    assert "cut to 700,0,68,50" in caplog.text


def test_names_that_look_like_code_stay_text(awkward, tmp_path):
    out = shutil.copytree(awkward / "out", tmp_path / "out")
    name = "<img src=x onerror=alert(1)>"
    assert not patchlight.export(out, to=["svg", "pdf"], slides=[name], dpi=30).failed
    svg = out / "heatmaps" / f"{name}.svg"
    assert "</script><img src=x onerror=alert(2)>" in " ".join(svg_texts(svg))
    axes, parts = plotted(out, "007", output="@none $1$")
    rendered(axes)
    assert not parts["colour-bar"].xaxis.label.get_parse_math()


@pytest.mark.parametrize(
    "settings", [*TASK_SETTINGS.values(), {"target": "grade", "model": "abmil"}], ids=str
)
def test_every_task_has_a_figure_even_with_no_slide_and_nothing_drawn(tmp_path, settings):
    write_outcome_bags(tmp_path, 30)
    out = train(tmp_path, epochs=1, folds=2, heatmaps="none", **GEOMETRY, **settings).folder
    assert not patchlight.export(out, to="svg", slides=["s001"], dpi=30).failed
    texts = svg_texts(out / "heatmaps" / "s001.svg")
    assert "100 µm" in texts
    assert len(texts) >= 5


def test_a_slide_that_failed_is_refused_with_its_reason(trained, new_cohort, tmp_path):
    folder = shutil.copytree(new_cohort / "slides", tmp_path / "slides")
    (folder / "broken.svs").write_bytes(b"no slide" * 100)
    os.utime(folder / "broken.svs", (0, 0))  # A new file would be taken for one still being copied.
    result = patchlight.predict(trained, folder, out=tmp_path / "out", heatmaps="none")
    with pytest.raises(InputError, match="is failed") as refusal:
        plotted(result.folder, "broken")
    assert result.failed["broken"] in str(refusal.value)


def test_what_was_not_drawn_can_be_exported_later(trained, new_cohort, tmp_path):
    slide = new_cohort / "slides" / "s21.tiff"
    options = {"out": tmp_path, "workers": 1, "device": "cpu"}
    patchlight.predict(trained, slide, heatmaps="none", **options)
    assert not list(tmp_path.glob("heatmaps/*"))
    patchlight.export(tmp_path, to=["png", "geojson", "page"])
    report = (tmp_path / "report.html").read_text()
    assert '<a href="heatmaps/s21.html"' in report
    assert "export --to page" not in report
    assert ">1 prediction<" in report
    exported = {path.name: path.read_bytes() for path in tmp_path.glob("heatmaps/*")}
    shutil.rmtree(tmp_path / "heatmaps")
    patchlight.predict(trained, slide, **options)
    drawn = {path.name: path.read_bytes() for path in tmp_path.glob("heatmaps/*")}
    assert list(exported) == list(drawn)
    assert [name for name in drawn if drawn[name] != exported[name]] == []
