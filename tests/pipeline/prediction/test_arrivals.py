import os
import shutil
import threading
import time

import pytest
from PIL import Image

import patchlight
from patchlight.pipeline.extraction.batch import SlideBatch
from patchlight.tiling.formats import is_unfinished
from tests.cohorts import by_slide
from tests.slides import scene, write_svs, write_tiff


@pytest.fixture
def daily(trained, tmp_path):
    """The daily job on tmp_path/inbox, which holds one complete slide."""
    write_svs(tmp_path / "inbox" / "old.svs", scene())
    return lambda: patchlight.predict(
        trained, tmp_path / "inbox", out=tmp_path / "out", workers=1, device="cpu"
    )


@pytest.fixture
def complete(tmp_path):
    return write_svs(tmp_path / "complete.svs", scene(tumour=True, seed=50)).read_bytes()


def statuses(tmp_path):
    return {s: row["status"] for s, row in by_slide(tmp_path / "out" / "slides.csv").items()}


def test_a_copy_that_stalls_waits_and_then_is_done_forgotten_or_failed(daily, complete, tmp_path):
    inbox, half = tmp_path / "inbox", len(complete) // 2
    for name in ("resumed", "given-up", "stuck"):
        (inbox / f"{name}.svs").write_bytes(complete[:half])
    (inbox / "windows.svs").write_bytes(complete[:half].ljust(len(complete), b"\0"))
    (inbox / "empty.svs").touch()
    result = daily()
    assert (result.counts["done"], result.counts["pending"], result.failed) == (1, 5, {})
    assert "still being copied" in by_slide(tmp_path / "out" / "slides.csv")["stuck"]["reason"]

    for name in ("resumed", "windows", "empty"):
        (inbox / f"{name}.svs").write_bytes(complete)
    (inbox / "given-up.svs").unlink()
    os.utime(inbox / "stuck.svs", (time.time() - 3600,) * 2)
    assert list(daily().failed) == ["stuck"]
    done = dict.fromkeys(("old", "resumed", "windows", "empty"), "done")
    assert statuses(tmp_path) == done | {"stuck": "failed"}


def test_a_file_that_grows_waits_and_a_slide_that_it_replaces_keeps_its_result(
    daily, tmp_path, monkeypatch
):
    monkeypatch.setattr("patchlight.pipeline.prediction.arrivals.QUIET_S", 1.0)
    daily()
    before, stop = (tmp_path / "out" / "scores" / "old.json").read_bytes(), threading.Event()

    def grow():
        while not stop.wait(0.02):
            with (tmp_path / "inbox" / "old.svs").open("ab") as file:
                file.write(b"more")

    copy = threading.Thread(target=grow)
    copy.start()
    time.sleep(0.1)
    try:
        result = daily()
    finally:
        stop.set()
        copy.join()
    assert (result.counts["pending"], result.failed) == (1, {})
    assert (tmp_path / "out" / "scores" / "old.json").read_bytes() == before


def test_a_file_that_changes_while_it_is_read_gets_no_prediction(daily, tmp_path, monkeypatch):
    extract = SlideBatch.extract

    def overtaken(*arguments):
        outcomes = extract(*arguments)
        write_svs(tmp_path / "inbox" / "old.svs", scene(seed=1))
        return outcomes

    monkeypatch.setattr(SlideBatch, "extract", overtaken)
    assert daily().counts["pending"] == 1
    assert statuses(tmp_path) == {"old": "pending"}
    assert not by_slide(tmp_path / "out" / "predictions.csv")


def check_every_cut(path):
    data = path.read_bytes()
    assert not is_unfinished(path)
    for share in (0, 0.02, 0.3, 0.7, 0.97):
        path.write_bytes(data[: int(share * len(data))])
        assert is_unfinished(path), (path.name, share)


def test_a_truncated_file_is_detected(tmp_path):
    check_every_cut(write_tiff(tmp_path / "a.tiff", scene()))
    for name in ("a.png", "a.jpg"):
        Image.fromarray(scene()).save(tmp_path / name)
        check_every_cut(tmp_path / name)
    (tmp_path / "text.svs").write_text("No copy will mend this.")
    assert not is_unfinished(tmp_path / "text.svs")


@pytest.mark.parametrize(
    "name",
    [
        "CMU-1-Small-Region.svs",
        "test3-TRITC 2 (560).ndpi",
        "lymph-node-29um.dcm",
        "dicom-tiny/sm_image.dcm",
    ],
)
def test_a_truncated_file_of_a_real_scanner_is_detected(data, name, tmp_path):
    source = data / "slides" / name
    check_every_cut(shutil.copyfile(source, tmp_path / source.name))


def test_a_mirax_slide_is_unfinished_until_all_of_its_data_is_there(tmp_path):
    slide = tmp_path / "a.mrxs"
    Image.fromarray(scene()).save(slide, "JPEG")
    folder = tmp_path / "a"
    folder.mkdir()
    for name, text in {"Slidedat.ini": "FILE_0 = Data0.dat\r\n", "Data0.dat": "1"}.items():
        assert is_unfinished(slide)
        (folder / name).write_text(text)
    assert not is_unfinished(slide)
