"""A model that was trained inside --roi is kept, and is used only inside regions."""

import json
import shutil

import pytest

import patchlight
from patchlight import InputError
from tests.cohorts import by_slide, snapshot

QUICK = {"workers": 1, "device": "cpu"}


def write_regions(folder, slides):
    def box(name, left, right):
        ring = [[left, 0], [right, 0], [right, 2000], [left, 2000], [left, 0]]
        return {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [ring]},
            "properties": {"classification": {"name": name}},
        }

    folder.mkdir()
    for slide in slides.iterdir():
        features = [box("left", 0, 256), box("right", 256, 2000)]
        collection = {"type": "FeatureCollection", "features": features}
        (folder / f"{slide.stem}.geojson").write_text(json.dumps(collection))
    return folder


@pytest.fixture(scope="module")
def inside(cohort, new_cohort, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inside")
    write_regions(folder / "new roi", new_cohort / "slides")
    roi = {"roi": write_regions(folder / "roi", cohort / "slides"), "roi_class": "left"}
    labels = cohort / "labels.csv"
    patchlight.run(
        cohort / "slides", labels=labels, out=folder / "out", folds=3, epochs=1, **roi, **tiny
    )
    return folder


def test_whole_slides_and_their_features_are_refused(inside, new_cohort, predicted, tmp_path):
    with pytest.raises(InputError, match=r"inside annotated regions of left.*--roi"):
        patchlight.predict(inside / "out", new_cohort / "slides", out=tmp_path / "a", **QUICK)
    assert not (tmp_path / "a" / "features").exists()
    with pytest.raises(InputError, match="whole of 4 slides"):
        patchlight.predict(inside / "out", predicted, out=tmp_path / "b", **QUICK)
    with pytest.raises(InputError, match="inside annotated regions"):
        patchlight.calibrate(
            inside / "out", predicted, labels=new_cohort / "labels.csv", out=tmp_path / "c"
        )


def test_new_slides_are_tiled_in_the_models_class_of_regions(inside, cohort, new_cohort, tmp_path):
    labels = cohort / "labels.csv"
    patchlight.train(inside / "out", labels=labels, out=tmp_path / "other", folds=3, epochs=1)
    slides, out = new_cohort / "slides", tmp_path / "out"
    patchlight.predict(tmp_path / "other", slides, roi=inside / "new roi", out=out, **QUICK)
    for slide in by_slide(out / "slides.csv"):
        assert patchlight.read_features(out / "features" / f"{slide}.h5").coords[:, 0].max() < 256


def test_another_class_of_regions_replaces_the_model_only_when_asked(inside, cohort, tmp_path):
    out = shutil.copytree(inside / "out", tmp_path / "out")
    before = snapshot(out)
    again = {"labels": cohort / "labels.csv", "out": out, **QUICK}
    with pytest.raises(InputError, match=r"--roi-class.*--overwrite"):
        patchlight.run(cohort / "slides", roi_class="right", **again)
    assert snapshot(out) == before
    patchlight.extract(cohort / "slides", roi_class="right", **again)
    with pytest.raises(InputError, match=r"other features.*--overwrite"):
        patchlight.train(out, **again)
    patchlight.train(out, overwrite=True, **again)
    assert json.loads((out / "model" / "model.json").read_text())["roi_classes"] == ["right"]
