"""What is said of slides' quality, and what a new detector and a corrected mask do again."""

import json
import shutil

import cv2
import h5py
import numpy as np
from PIL import Image

import patchlight
from patchlight.tiling.quality import Sample
from tests.cohorts import by_slide, snapshot, write_slides
from tests.slides import GLASS, scene, square, write_annotations, write_tiff

TILING = {"patch_size": 32, "mpp": 1.0, "workers": 1}


def test_real_stroma_and_fat_are_not_blur(data):
    for kind in (data / "tiles" / "external").iterdir():
        tiles = np.stack(
            [np.asarray(Image.open(p))[:128, :128] for p in sorted(kind.iterdir())[:40]]
        )
        soft = np.stack([cv2.GaussianBlur(tile, (0, 0), 2.5) for tile in tiles])
        assert (
            Sample(tiles, GLASS).blurred_share() < 0.05 < 0.9 < Sample(soft, GLASS).blurred_share()
        )


def test_the_contact_sheet_has_the_worst_first_and_names_what_is_wrong(tmp_path, caplog):
    def sharp(seed):
        pixels = scene(seed=seed).astype(float)
        pixels[64:-64, 64:-64] += np.random.default_rng(seed).normal(0, 25, (384, 640, 1))
        return pixels.clip(0, 255).astype(np.uint8)

    slides = {f"a{seed}": sharp(seed) for seed in range(8)} | {
        "blurred": cv2.GaussianBlur(sharp(8), (0, 0), 2.5),
        "dark": (243 * (sharp(9) / 243) ** 2.5).clip(0, 255).astype(np.uint8),
        "glowing": (243 - sharp(0).clip(max=243)) // (1, 3, 255),
    }
    for name, pixels in slides.items():
        write_tiff(tmp_path / "slides" / f"{name}.tiff", pixels.astype(np.uint8))
    result = patchlight.tile(tmp_path / "slides", out=tmp_path / "out", **TILING)
    assert "fluorescence" in result.failed["glowing"]
    assert "1 slide (blurred): Over 25% of the tissue is out of focus." in caplog.text
    assert "1 slide (dark): The stain is much darker" in caplog.text
    sheet = (tmp_path / "out" / "tissue.html").read_text()
    assert sheet.index(">blurred<") < sheet.index(">dark<") < sheet.index(">a0<")


def test_one_mask_is_corrected_and_the_other_slides_stay(tmp_path, tiny):
    slides = write_slides(tmp_path, 2) / "slides"
    out = tmp_path / "out"
    patchlight.extract(slides, out=out, **tiny)
    before = snapshot(out)
    patches = int(by_slide(out / "slides.csv")["s00"]["patches"])
    write_annotations(tmp_path / "masks" / "s00.geojson", square(192, 192, 128, "Ignore*"))
    patchlight.extract(slides, out=out, masks=tmp_path / "masks", **tiny)
    assert int(by_slide(out / "slides.csv")["s00"]["patches"]) == patches - 4
    assert snapshot(out)["features/s01.h5"] == before["features/s01.h5"]
    write_annotations(tmp_path / "masks" / "s00.geojson", square(0, 0, 768, "Tissue"))
    write_annotations(tmp_path / "masks" / "s01.geojson", square(0, 0, 768, "Tumor"))
    result = patchlight.tile(slides, out=out, **TILING)
    assert by_slide(out / "slides.csv")["s00"]["patches"] == "96"
    assert "call each 'tissue'" in result.failed["s01"]


def test_an_earlier_detectors_features_are_kept_until_asked(tmp_path, tiny, caplog):
    slides = write_slides(tmp_path, 1) / "slides"
    out = tmp_path / "out"
    patchlight.extract(slides, out=out, **tiny)
    with h5py.File(out / "features" / "s00.h5", "r+") as file:
        info = json.loads(file.attrs["patchlight"])
        file.attrs["patchlight"] = json.dumps({k: v for k, v in info.items() if k != "detector"})
    before = snapshot(out)["features/s00.h5"]
    write_slides(tmp_path, 1, first=1)
    patchlight.extract(slides, out=out, **tiny)
    assert snapshot(out)["features/s00.h5"] == before
    assert "The features are mixed" in caplog.text
    caplog.clear()
    before = snapshot(out)
    patchlight.extract(slides, out=out, retile=True, **tiny)
    assert [
        snapshot(out)[f"features/s0{i}.h5"] == before[f"features/s0{i}.h5"] for i in (0, 1)
    ] == [False, True]
    assert "mixed" not in caplog.text


def test_files_beside_the_slides_are_named(cohort, tmp_path):
    names = [
        "a.tiff",
        "a_mask.tif",
        "a.jpg",
        "a-thumbnail.png",
        "b.svs.partial",
        "c.scan",
        "d_mask.tif",
    ]
    for name in names:
        shutil.copy(cohort / "slides" / "s00.tiff", tmp_path / name)
    report = patchlight.check(tmp_path, workers=1)
    assert (report.slides, report.refusals) == (2, [])
    notes = " ".join(report.notes)
    for named in (
        "(a-thumbnail.png, a.jpg, a_mask.tif), taken for",
        "(b.svs.partial), not fully",
        "(c.scan)",
    ):
        assert named in notes


def test_several_classes_of_annotations_count_together(trained_copy, cohort, tmp_path):
    halves = square(128, 128, 128, "_0"), square(256, 256, 128, "_1"), square(448, 128, 128, "x")
    write_annotations(tmp_path / "annotations" / "s01.geojson", *halves)
    named = {"labels": cohort / "labels.csv", "annotations": tmp_path / "annotations"}
    result = patchlight.evaluate(trained_copy, annotation_class=["_0", "_1"], **named)
    assert result.metrics["patch"]["positives"] == 8
    roi = {"roi": tmp_path / "annotations", "roi_class": ["_0", "_1"]}
    patchlight.tile(cohort / "slides" / "s01.tiff", out=tmp_path / "out", **roi, **TILING)
    assert by_slide(tmp_path / "out" / "slides.csv")["s01"]["patches"] == "8"
    assert "format_version: 4" in (tmp_path / "out" / "config.yaml").read_text()
