"""Options about annotations that match nothing."""

import shutil

import numpy as np
import pytest
from PIL import Image

import patchlight
from patchlight import InputError
from tests.cohorts import snapshot
from tests.slides import scene, square, write_annotations, write_tiff


@pytest.fixture
def slides(tmp_path):
    for name, classes in {"a": ["Tumor: Positive"], "b": ["Tumor", "Stroma"]}.items():
        write_tiff(tmp_path / "slides" / f"{name}.tiff", scene(seed=ord(name)))
        regions = (square(224 * k, 0, 448, of) for k, of in enumerate(classes))
        write_annotations(tmp_path / "roi" / f"{name}.geojson", *regions)
    return tmp_path / "slides"


@pytest.mark.parametrize("classes", [["Tumro"], ["Stroma", "Tumro"]])
def test_a_misspelt_class_is_refused_and_the_folder_stays_as_it_was(
    slides, predicted, trained, tmp_path, classes
):
    out = shutil.copytree(predicted, tmp_path / "out")
    message = "names 'Tumro'.*'Stroma', 'Tumor'"
    options = {"roi": tmp_path / "roi", "roi_class": classes}
    before = snapshot(out)
    for command in (patchlight.tile, patchlight.extract):
        with pytest.raises(InputError, match=message):
            command(slides, out=out, **options)
    with pytest.raises(InputError, match=message):
        patchlight.predict(trained, slides, out=out, **options)
    assert snapshot(out) == before
    assert "'Tumro'" in patchlight.check(slides, **options).refusals[0]


def test_a_class_that_only_some_slides_have_is_ordinary(slides, tmp_path):
    options = {"roi": tmp_path / "roi", "roi_class": "stroma", "workers": 1}
    counts = patchlight.tile(slides, out=tmp_path / "out", **options).counts
    assert (counts["pending"], counts["no_tissue"]) == (1, 1)


def test_a_class_needs_its_annotations(slides, tmp_path):
    with pytest.raises(InputError, match=r"--roi-class .* Give them with --roi"):
        patchlight.tile(slides, out=tmp_path / "out", roi_class="Tumor")


def test_a_class_of_mask_values_that_no_mask_has_is_refused(slides, tmp_path):
    (tmp_path / "masks").mkdir()
    for name in "ab":
        Image.fromarray(np.full((64, 96), 2, np.uint8)).save(tmp_path / "masks" / f"{name}.png")

    def refusals(*values):
        return patchlight.check(slides, roi=tmp_path / "masks", annotation_value=values).refusals

    assert refusals("2=cancer", "3=cancer", "255=ignore") == []
    assert "names 'cancer'" in refusals("2=stroma", "3=cancer")[0]


@pytest.mark.parametrize("option", ["roi", "masks"])
def test_a_folder_for_other_slides_is_refused(slides, tmp_path, option):
    other = write_annotations(tmp_path / "other" / "z.geojson", square(0, 0, 99, "tissue")).parent
    with pytest.raises(InputError, match=f"No file in --{option}"):
        patchlight.tile(slides, out=tmp_path / "out", **{option: other})
    assert not (tmp_path / "out").exists()


def test_remembered_masks_do_not_stop_the_next_slides(slides, tmp_path):
    masks = write_annotations(tmp_path / "masks" / "a.geojson", square(0, 0, 99, "ignore")).parent
    patchlight.tile(slides / "a.tiff", out=tmp_path / "out", masks=masks, workers=1)
    assert not patchlight.tile(slides / "b.tiff", out=tmp_path / "out", workers=1).failed


def test_a_misspelt_annotation_class_beside_a_right_one_is_refused(
    trained, cohort, predicted, new_cohort, tmp_path
):
    classes = {"annotation_class": ["tumor", "metastasis"]}
    message = "names 'metastasis'.*'tumor'"
    with pytest.raises(InputError, match=message):
        patchlight.train(
            trained,
            labels=cohort / "labels.csv",
            out=tmp_path / "annotated",
            annotations=cohort / "truth",
            **classes,
        )
    with pytest.raises(InputError, match=message):
        patchlight.evaluate(
            shutil.copytree(predicted, tmp_path / "out"),
            labels=new_cohort / "labels.csv",
            annotations=new_cohort / "truth",
            **classes,
        )
