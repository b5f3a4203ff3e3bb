"""A slide that has left the inbox must not make the daily export fail for ever."""

import shutil

import pydicom
import pytest

import patchlight
from patchlight.cli.app import execute
from patchlight.report.records import slide_records
from patchlight.store.folder import OutputFolder
from tests.addons.dicom.conftest import lopsided
from tests.addons.dicom.objects import results, said, verified, write_series
from tests.addons.dicom.test_lost_files import objects
from tests.slides import write_svs


@pytest.fixture
def daily(trained, tmp_path):
    """inbox/ with two slides in left/ and one that stays, and their predictions in out/."""
    inbox = tmp_path / "inbox"
    write_series(inbox / "left" / "series", lopsided())
    write_svs(inbox / "left" / "aperio.svs", lopsided())
    write_svs(inbox / "stays.svs", lopsided(tumour=False))
    patchlight.predict(trained, inbox, out=tmp_path / "out", workers=1, device="cpu")
    return tmp_path


def test_a_slide_that_left_before_its_export_gets_a_report_until_it_is_found(daily, caplog):
    out = daily / "out"
    (daily / "inbox" / "left").rename(daily / "archive")
    assert execute(["export", str(out), "--to", "json", "dicom"]) == 0
    alone = {slide: results(out, slide) for slide in ("aperio", "series")}
    for made in alone.values():
        assert list(made) == ["report"]
        assert "tumor" in dict(said(made["report"])).values()
        assert verified(made["report"].filename) == ("Comprehensive3DSR", [])

    first_day = objects(out)
    caplog.clear()
    assert not patchlight.export(out, to="dicom").failed
    assert (objects(out), caplog.text) == (first_day, "")

    assert not patchlight.export(out, to="dicom", slide_folder=daily / "archive").failed
    for slide, made in alone.items():
        complete = results(out, slide)
        assert "heatmap-1" in complete
        assert complete["report"].SOPInstanceUID != made["report"].SOPInstanceUID
    found = objects(out)
    assert not patchlight.export(out, to="dicom").failed
    assert objects(out) == found


def test_slides_that_have_all_moved_are_asked_for(daily):
    (daily / "inbox").rename(daily / "archive")
    failed = patchlight.export(daily / "out", to="dicom").failed
    assert ["--slide-folder" in reason for reason in failed.values()] == [True] * 3


def test_a_later_caution_gives_the_same_report_without_the_dicom_slide(daily, monkeypatch):
    out = daily / "out"
    patchlight.export(out, to="dicom", slides="series")
    before = objects(out)
    with_file = shutil.copytree(out, daily / "with file")
    records = slide_records(OutputFolder(out))
    records["series"] = records["series"].model_copy(update={"cautions": ("The stain drifts.",)})
    monkeypatch.setattr("patchlight.pipeline.export.slide_records", lambda *_: records)

    patchlight.export(with_file, to="dicom", slides="series")
    shutil.rmtree(daily / "inbox" / "left")
    assert not patchlight.export(out, to="dicom", slides="series").failed
    report = "dicom/series/results/report.dcm"
    changed = {name for name, _ in objects(out).items() ^ before.items() if name.endswith(".dcm")}
    assert changed == {report}
    assert b"The stain drifts." in objects(out)[report]
    assert pydicom.dcmread(out / report) == pydicom.dcmread(with_file / report)
