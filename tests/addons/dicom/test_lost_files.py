"""An export that lacks an input fails that slide, and keeps what it wrote before."""

import json
import shutil
import subprocess
import sys

import pydicom
import pytest

import patchlight
from patchlight import StoppedError
from patchlight.cli.app import execute
from tests.addons.dicom.objects import results


def objects(out):
    files = (path for path in (out / "dicom").rglob("*") if path.is_file())
    return {path.relative_to(out).as_posix(): path.read_bytes() for path in files}


def test_missing_scores_fail_the_slide_and_its_objects_stay(exported_copy):
    before = objects(exported_copy)
    (exported_copy / "scores" / "aperio.h5").unlink()
    assert execute(["export", str(exported_copy), "--to", "dicom"]) == 1
    assert objects(exported_copy) == before


@pytest.mark.parametrize("lost", ["aperio.h5", "aperio.json"])
@pytest.mark.parametrize("form", ["dicom", "table", "share"])
def test_no_form_passes_over_a_slide_whose_result_is_lost(exported_copy, form, lost):
    shutil.rmtree(exported_copy / "dicom")
    (exported_copy / "scores" / lost).unlink()
    result = patchlight.export(exported_copy, to=form, slides=["aperio", "turned"])
    assert (result.counts["done"], list(result.failed)) == (1, ["aperio"])
    assert lost in result.failed["aperio"]
    assert not (exported_copy / "dicom" / "aperio").exists()


def test_a_slide_with_no_prediction_is_not_counted_as_done(exported_copy):
    counts = patchlight.export(exported_copy, to="json").counts
    assert (counts["done"], counts["pending"]) == (4, 1)


def test_a_folder_that_is_renamed_midway_stops_the_export(exported_copy, tmp_path):
    before = objects(exported_copy)
    renamed = tmp_path / "renamed"
    with pytest.raises(StoppedError, match="was moved"):
        patchlight.export(
            exported_copy, to=["dicom", "json"], progress=lambda *_: exported_copy.rename(renamed)
        )
    assert (exported_copy.exists(), objects(renamed)) == (False, before)


def test_a_report_alone_never_replaces_a_heatmap(task_folders, tmp_path):
    out = shutil.copytree(task_folders["survival"], tmp_path / "out")
    before = objects(out)
    assert "--slide-folder" in patchlight.export(out, to="dicom").failed["s100"]
    assert objects(out) == before


def test_an_overview_never_replaces_a_sharper_picture(large_result, tmp_path):
    out = shutil.copytree(large_result, tmp_path / "out")
    patchlight.export(out, to="ome-tiff", mpp=1.0)
    before = (out / "heatmaps" / "large.ome.tif").read_bytes()
    path = out / "outcomes" / "large.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"path": "/gone/large.tiff"}))
    assert "coarser" in patchlight.export(out, to="ome-tiff").failed["large"]
    assert (out / "heatmaps" / "large.ome.tif").read_bytes() == before


def test_a_users_file_among_the_patches_outlasts_an_export(trained_copy):
    patchlight.export(trained_copy, to="patches", slides="s01", top=3)
    home = trained_copy / "patches" / "s01"
    home.joinpath("notes.txt").write_text("mine")
    patchlight.export(trained_copy, to="patches", slides="s01", top=1)
    assert sorted(path.suffix for path in home.iterdir()) == [".png", ".png", ".txt"]


def test_a_killed_export_leaves_nothing_to_be_sent_and_the_next_clears_up(exported_copy):
    before = objects(exported_copy)
    home = exported_copy / "dicom" / "aperio"
    (home / "results" / "report.dcm").unlink()
    shutil.copytree(home / "results", home / ".0123abcd.partial")  # As earlier releases left it.
    program = (
        "import os, sys, patchlight, patchlight.addons.dicom.objects as last; "
        "last.report = lambda *_: os._exit(9); patchlight.export(sys.argv[1], to='dicom')"
    )
    assert subprocess.run([sys.executable, "-c", program, exported_copy]).returncode == 9
    assert before.keys() - objects(exported_copy).keys() == {"dicom/aperio/results/report.dcm"}
    assert objects(exported_copy).keys() < before.keys()
    assert not patchlight.export(exported_copy, to="dicom").failed
    assert objects(exported_copy).keys() == before.keys()
    assert not [*exported_copy.rglob("*.partial"), *exported_copy.glob(".dicom*")]


def test_objects_with_a_bare_patient_id_are_made_again_with_new_uids(exported_copy, monkeypatch):
    with monkeypatch.context() as earlier_release:
        for module in ("source", "export"):
            earlier_release.setattr(f"patchlight.addons.dicom.{module}.made_up_patient", str)
        patchlight.export(exported_copy, to="dicom", slides="aperio")
    old = results(exported_copy, "aperio")["report"]
    assert old.PatientID == "aperio"
    assert not patchlight.export(exported_copy, to="dicom").failed
    for path in exported_copy.glob("dicom/aperio/*/*"):
        new = pydicom.dcmread(path)
        assert (new.PatientID, new.PatientName) == ("patchlight-aperio", "patchlight-aperio^")
        assert new.StudyInstanceUID != old.StudyInstanceUID
