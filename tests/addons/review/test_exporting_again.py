"""A second `export --to share` does just the work that is needed, and ends as a first one would."""

import errno
import json
import shutil
from collections import Counter
from pathlib import Path

import h5py
import pytest
from jinja2 import Template

import patchlight
from patchlight import StoppedError
from patchlight.addons.review import copied_pixels
from patchlight.addons.review.copy_contents import CopiedFile
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import read_outcomes, write_outcomes
from patchlight.tiling.squares import SquareReader
from tests.addons.review.test_pseudonyms import contents
from tests.addons.review.test_taking_back import entry, returned
from tests.cohorts import snapshot

THREE = ["s00", "s01", "s02"]


@pytest.fixture
def share(monkeypatch):
    """Exports a copy, and counts its renderings, its reads of pixels and its encoded files."""
    work = Counter()

    def count(owner, name, kind):
        original = getattr(owner, name)

        def counting(*arguments, **options):
            work[kind(*arguments)] += 1
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, counting)

    count(Template, "render", lambda page, *_: "index" if page.name == "copy.html" else "pages")
    count(SquareReader, "read", lambda *_: "reads")
    count(CopiedFile, "write", lambda path, *_: path.suffix)

    def share(folder, **options):
        work.clear()
        patchlight.export(folder, to="share", **{"slides": THREE} | options)
        return work.copy()

    return share


@pytest.fixture
def large(large_result, tmp_path):
    home = shutil.copytree(large_result.parent, tmp_path / "large")
    return {"folder": home / large_result.name, "slides": (), "slide_folder": home}


def assert_as_first(folder, **options):
    fresh = folder.parent / "fresh"
    shutil.rmtree(fresh, ignore_errors=True)
    patchlight.export(folder, to="share", out=fresh, **{"slides": THREE} | options)
    assert contents(folder / "share") == contents(fresh)


def made(work):
    return work["index"], work["pages"], work[".jpg"]


@pytest.mark.parametrize(
    "options", [{}, {"with_names": True}, {"blind": True}, {"blind": True, "max_mb": 0.9}]
)
def test_each_page_is_rendered_once_and_an_unchanged_export_does_nothing(
    trained_copy, share, options
):
    first = share(trained_copy, **options)
    assert (first["index"], first["pages"]) == (1, 3)
    returned(trained_copy, entry("diagnosis", text="normal"))
    before = snapshot(trained_copy)
    assert not share(trained_copy, **options)
    assert snapshot(trained_copy) == before


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [flip_a_byte, Path.unlink])
@pytest.mark.parametrize(
    ("name", "needed"),
    [
        ("slides/2/page.js", (0, 1, 0)),
        ("slides/2/0-0-0.jpg", (0, 0, 1)),
        ("slides/contents.json", None),
    ],
)
def test_only_a_damaged_file_is_made_again(trained_copy, share, damage, name, needed):
    first = share(trained_copy)
    before = contents(trained_copy / "share")
    damage(trained_copy / "share" / name)
    assert made(share(trained_copy)) == (needed or made(first))
    assert contents(trained_copy / "share") == before


def test_an_edited_list_and_a_stray_slide_are_repaired(trained_copy, share):
    share(trained_copy)
    copy = trained_copy / "share"
    before = contents(copy)
    flip_a_byte(copy / "index.html")
    assert made(share(trained_copy)) == (1, 0, 0)
    (copy / "index.html").unlink()
    assert made(share(trained_copy)) == (1, 0, 0)
    shutil.copytree(copy / "slides" / "1", copy / "slides" / "9")
    assert made(share(trained_copy)) == (0, 0, 0)
    assert contents(copy) == before


def test_new_scores_labels_and_names_cost_pages_and_no_pixels(trained_copy, share):
    share(trained_copy)
    with h5py.File(trained_copy / "scores" / "s01.h5", "r+") as file:
        file["logits"][0, 0] += 5
    assert made(share(trained_copy)) == (0, 1, 0)
    assert_as_first(trained_copy)
    shutil.rmtree(trained_copy / "share-keys")
    assert not share(trained_copy)[".jpg"]
    assert_as_first(trained_copy)
    assert made(share(trained_copy, with_names=True)) == (1, 3, 0)
    path = trained_copy / "scores" / "s01.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"label": "normal"}))
    assert made(share(trained_copy, with_names=True)) == (1, 1, 0)
    assert_as_first(trained_copy, with_names=True)


def test_other_slides_cost_only_the_new_ones_even_without_hard_links(
    trained_copy, share, monkeypatch
):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    files_of_one = share(trained_copy, slides="s01", with_names=True)[".jpg"]
    monkeypatch.setattr(Path, "hardlink_to", refuse)
    assert made(share(trained_copy, with_names=True)) == (1, 2, 2 * files_of_one)
    fewer = {"slides": "s02", "with_names": True}
    assert not share(trained_copy, **fewer)["reads"]
    assert_as_first(trained_copy, **fewer)


def test_a_blind_copys_pages_keep_one_size_as_slides_are_added(trained_copy, share):
    for chosen in (["s00"], ["s00", "s01"], ["s00", "s01", "s03"]):
        assert share(trained_copy, slides=chosen, blind=True)["pages"] == 1
        pages = trained_copy.glob("share/slides/*/page.js")
        assert len({page.stat().st_size for page in pages}) == 1


def test_a_slide_that_is_lost_or_found_again_changes_the_copy(trained_copy, share, cohort):
    folder = OutputFolder(trained_copy)
    share(trained_copy)
    before = contents(trained_copy / "share")
    write_outcomes(folder, [read_outcomes(folder)["s01"].model_copy(update={"path": "gone.tiff"})])
    assert made(share(trained_copy)) == (0, 1, 0)
    assert_as_first(trained_copy)
    assert share(trained_copy, slide_folder=cohort / "slides")["pages"] == 1
    assert contents(trained_copy / "share") == before
    (trained_copy / "scores" / "s02.h5").write_bytes(b"")
    assert made(share(trained_copy, slide_folder=cohort / "slides")) == (1, 0, 0)
    assert len(list(trained_copy.glob("share/slides/*/page.js"))) == 2


def test_another_limit_keeps_the_page_and_the_files_that_it_can(large, share):
    first = share(**large)
    limited = share(**large, max_mb=4)
    assert limited["pages"] == 0
    assert 0 < limited[".jpg"] < first[".jpg"]
    assert not share(**large, max_mb=4)
    assert_as_first(**large, max_mb=4)


def test_cells_that_were_damaged_are_copied_once_the_slide_is_written_again(
    large, share, monkeypatch
):
    read = copied_pixels._read
    with monkeypatch.context() as damaged:
        damaged.setattr(copied_pixels, "_read", lambda *job: dict(list(read(*job).items())[1:]))
        share(**large)
    assert not share(**large)
    (large["slide_folder"] / "large.tiff").touch()
    share(**large)
    assert_as_first(**large)


def test_a_copy_that_another_export_changes_meanwhile_lends_no_file(trained_copy):
    def swap_slides(stage, *_):
        numbered = trained_copy / "share" / "slides"
        shutil.copy(numbered / "2" / "0-0-0.jpg", numbered / "1" / "0-0-0.jpg")

    named = {"to": "share", "with_names": True}
    patchlight.export(trained_copy, slides=["s00", "s01"], **named)
    with pytest.raises(StoppedError, match="another export"):
        patchlight.export(trained_copy, slides=THREE, progress=swap_slides, **named)
