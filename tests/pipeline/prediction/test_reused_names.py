"""Another scan under a name whose prediction the folder holds."""

import shutil

import numpy as np
import pydicom
import pytest

import patchlight
from tests.cohorts import bag, by_slide, read_csv, snapshot, write_bags, write_csv
from tests.slides import scene, write_svs


@pytest.fixture(scope="module")
def bag_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bags")
    write_bags(folder)
    options = {"folds": 2, "epochs": 1, "workers": 1}
    patchlight.train(folder / "bags", labels=folder / "labels.csv", out=folder / "out", **options)
    return folder / "out"


class Inbox:
    """Anna's slides a and b, predicted and exported, as scans or as another tool's features."""

    def __init__(self, folder, model, suffix):
        self.model, self.suffix = model, suffix
        self.folder, self.out = folder / "inbox", folder / "out"
        self.folder.mkdir()
        self.put("a", 100)
        self.put("b", 102)
        rows = [{"slide": slide, "patient": "anna"} for slide in "ab"]
        self.predict(labels=write_csv(folder / "table.csv", rows))
        patchlight.export(self.out, to="json")

    def put(self, slide, seed):
        path = self.folder / f"{slide}{self.suffix}"
        if self.suffix == ".npy":
            np.save(path, bag(seed % 2, seed))
        else:
            write_svs(path, scene(tumour=seed % 2, seed=seed))
        return path

    def predict(self, source=None, **options):
        source = source or self.folder
        return patchlight.predict(self.model, source, out=self.out, workers=1, **options)

    def patients(self):
        return {s: row["patient"] for s, row in by_slide(self.out / "predictions.csv").items()}


@pytest.fixture(params=[("trained", ".svs"), ("bag_model", ".npy")], ids=["scans", "features"])
def inbox(request, tmp_path):
    model, suffix = request.param
    return Inbox(tmp_path, request.getfixturevalue(model), suffix)


def test_the_new_scan_fails_on_every_run_and_the_earlier_result_stays(inbox):
    before = snapshot(inbox.out)
    inbox.put("a", 101)
    for _ in range(2):
        result = inbox.predict()
        assert (list(result.failed), result.counts["done"]) == (["a"], 1)
        assert "--overwrite" in result.failed["a"]
        assert snapshot(inbox.out) == before
    inbox.put("c", 103)
    inbox.predict()
    assert inbox.patients() == {"a": "anna", "b": "anna", "c": "c"}


def test_overwrite_replaces_the_result_and_carries_no_patient_over(inbox):
    assert not inbox.predict(inbox.put("a", 101), overwrite=True).failed
    assert inbox.patients() == {"a": "a", "b": "anna"}
    assert not (inbox.out / "results" / "a.json").exists()
    anna = next(row for row in read_csv(inbox.out / "patients.csv") if row["patient"] == "anna")
    alone = by_slide(inbox.out / "predictions.csv")["b"]
    assert (anna["slides"], anna["logit_tumor"]) == ("1", alone["logit_tumor"])
    assert not inbox.predict().failed


def test_a_moved_file_keeps_its_patient_and_a_broken_one_costs_no_result(inbox, tmp_path):
    inbox.folder = inbox.folder.rename(tmp_path / "moved")
    assert not inbox.predict().failed
    (inbox.folder / f"a{inbox.suffix}").write_text("This is neither a slide nor features.")
    assert list(inbox.predict().failed) == ["a"]
    assert inbox.patients() == {"a": "anna", "b": "anna"}


def test_extract_does_not_replace_the_features_of_a_prediction(trained, tmp_path):
    inbox = Inbox(tmp_path, trained, ".svs")
    before = snapshot(inbox.out / "features")
    assert list(patchlight.extract(inbox.put("a", 101), out=inbox.out).failed) == ["a"]
    assert snapshot(inbox.out / "features") == before


def test_a_new_file_does_not_inherit_an_exclusion(tmp_path):
    slide, out = write_svs(tmp_path / "a.svs", scene()), tmp_path / "out"
    table = write_csv(tmp_path / "table.csv", [{"slide": "a", "exclude": "yes"}])
    assert patchlight.tile(slide, out=out, labels=table).counts["excluded"] == 1
    assert patchlight.tile(slide, out=out).counts["excluded"] == 1
    write_svs(slide, scene(seed=1))
    assert patchlight.tile(slide, out=out, workers=1).counts["pending"] == 1


def test_a_dicom_series_that_gains_a_finer_level_is_the_same_scan(trained, data, tmp_path):
    series, out = tmp_path / "inbox" / "a", tmp_path / "out"
    series.mkdir(parents=True)
    finest, thumbnail = sorted((data / "slides" / "dicom-series").glob("*.dcm"))
    shutil.copy(thumbnail, series)
    coarser = pydicom.dcmread(finest)
    coarser.TotalPixelMatrixColumns = coarser.TotalPixelMatrixRows = 15
    coarser.SOPInstanceUID = "1.2.3"
    coarser.save_as(series / "coarser.dcm")
    table = write_csv(tmp_path / "table.csv", [{"slide": "a", "patient": "anna", "mpp": 4}])
    options = {"out": out, "workers": 1, "min_tissue": 0}
    assert patchlight.predict(trained, series.parent, labels=table, **options).counts["done"] == 1
    shutil.copy(finest, series)
    scale = write_csv(tmp_path / "scale.csv", [{"slide": "a", "mpp": 4}])
    assert patchlight.predict(trained, series.parent, labels=scale, **options).counts["done"] == 1
    assert by_slide(out / "slides.csv")["a"]["path"].endswith(finest.name)
    assert by_slide(out / "predictions.csv")["a"]["patient"] == "anna"


def test_the_new_scans_features_are_not_exported_under_the_earlier_result(bag_model, tmp_path):
    inbox = Inbox(tmp_path, bag_model, ".npy")
    patchlight.export(inbox.out, to="pt")
    before = (inbox.out / "pt_files" / "a.pt").read_bytes()
    inbox.put("a", 101)
    inbox.predict()
    assert list(patchlight.export(inbox.out, to="pt").failed) == ["a"]
    assert (inbox.out / "pt_files" / "a.pt").read_bytes() == before
