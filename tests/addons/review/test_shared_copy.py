"""What a shared copy holds, how large it is, and what it keeps from its reader."""

import json
import re
import shutil
import subprocess
import sys
from urllib.request import urlopen

import numpy as np
import pytest
from PIL import Image

import patchlight
from patchlight import InputError
from patchlight.cli.app import execute
from patchlight.cohort.slide_files import walk
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import read_outcomes, write_outcomes
from patchlight.tiling import Slide
from tests import slides


def share(folder, out, **options):
    return patchlight.export(folder, to="share", out=out, **options)


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def copied(folder):
    return json.loads((folder / "slides/1/page.js").read_text().splitlines()[1].removesuffix(");"))


@pytest.fixture
def large_result(large_result, tmp_path_factory):
    """A folder of its own, since an export writes its key there."""
    home = tmp_path_factory.mktemp("shared") / "large"
    return shutil.copytree(large_result.parent, home) / large_result.name


def test_all_tissue_is_there_in_few_files_and_the_size_is_said_first(
    large_result, tmp_path, caplog
):
    share(large_result, tmp_path / "copy", dry_run=True)
    said = float(re.search(r"about ([\d.]+) MB, with all tissue", caplog.text)[1]) * 1e6
    assert not (tmp_path / "copy").exists()
    share(large_result, tmp_path / "copy")
    assert size(tmp_path / "copy") == pytest.approx(said, rel=0.25)
    finest = [block for block in copied(tmp_path / "copy")["blocks"] if block["level"] == 0]
    assert [len(block["places"]) for block in finest] == [64, 32]
    with Slide(large_result.parent / "large.tiff") as slide:
        expected = next(slide.patches(slide.grid(0.5, 2048).select([2])))[0]
    assert (
        slides.mean_error(
            np.asarray(Image.open(tmp_path / "copy/slides/1" / finest[1]["file"]))[:2048], expected
        )
        < 4
    )


@pytest.mark.parametrize("max_mb", [2.5, 4])
def test_a_limit_is_kept_and_goes_to_the_finding(large_result, tmp_path, max_mb):
    share(large_result, tmp_path, max_mb=max_mb)
    assert 0.6 * max_mb < size(tmp_path) / 1e6 <= max_mb
    blocks = (block for block in copied(tmp_path)["blocks"] if block["level"] == 0)
    cells = {(b["left"] + x, b["top"] + y) for b in blocks for x, y in b["places"]}
    assert {(10, 5), (10, 6)} <= cells
    assert (0, 1) not in cells
    with pytest.raises(InputError, match="pages alone take"):
        share(large_result, tmp_path, max_mb=0.1)


def test_a_blind_copy_names_no_slide_patient_or_path_and_keeps_its_key(trained_copy, tmp_path):
    for _ in range(2):
        share(trained_copy, tmp_path / "copy", blind=True)
    assert not list(walk(tmp_path / "copy")), "Its pictures would be taken for slides."
    (key,) = (trained_copy / "share-keys").iterdir()
    names = list(json.loads(key.read_text())["slides"].values())
    assert names != sorted(names) == [f"s{index:02}" for index in range(12)]
    for path in (tmp_path / "copy").rglob("*.[hj][ts]*"):
        text = re.sub(r"[\w+/=]{24,}", "", path.read_text().partition("<script>")[0])
        assert not re.search(r"\bs\d\d\b|\bp1\d\b|>Label|/tmp", text), path


def test_other_files_are_never_replaced_and_a_damaged_slide_is_left_out(
    trained_copy, tmp_path, capsys
):
    (trained_copy / "scores" / "s00.h5").write_bytes(b"")
    words = ["export", str(trained_copy), "--to", "share", "--slides", "s00", "s01"]
    assert execute(words) == 1
    assert "index.html" in capsys.readouterr().out
    (trained_copy / "share" / "review.json").write_text("{}")
    assert execute(words) == 2
    assert execute(["export", str(trained_copy), "--blind"]) == 2
    assert (trained_copy / "share" / "review.json").exists()


def test_moved_slides_are_distinguished_from_other_files_of_their_name(
    trained_copy, cohort, tmp_path, caplog
):
    for name in "abc":
        (tmp_path / "moved" / name).mkdir(parents=True)
        shutil.copy(cohort / "slides" / "s04.tiff", tmp_path / "moved" / name / "scan.tiff")
        source = "s01.tiff" if name == "b" else "s00.tiff"
        shutil.copy(cohort / "slides" / source, tmp_path / "moved" / name / "s01.tiff")
    share(trained_copy, tmp_path / "copy", slides="s01", slide_folder=tmp_path / "moved")
    assert "Only an overview" not in caplog.text


def test_another_file_of_a_slides_name_gets_its_own_remedy(trained_copy, cohort, tmp_path, caplog):
    (tmp_path / "other").mkdir()
    shutil.copy(cohort / "slides" / "s00.tiff", tmp_path / "other" / "s01.tiff")
    folder = OutputFolder(trained_copy)
    gone = {"path": str(tmp_path / "gone.tiff")}
    write_outcomes(folder, [one.model_copy(update=gone) for one in read_outcomes(folder).values()])
    share(trained_copy, tmp_path / "copy", slides=["s01", "s02"], slide_folder=tmp_path / "other")
    remedy = "The file of this name in --slide-folder is not the one that was scored."
    assert f"(s01). {remedy}" in caplog.text
    assert "(s02). The slide's file is not found." in caplog.text
    with patchlight.view(trained_copy, slide_folder=tmp_path / "other") as viewer:
        assert remedy in urlopen(f"{viewer.url}heatmaps/s01.html").read().decode()
    assert f"shown of s01. {remedy}" in caplog.text
    explored = patchlight.explore(trained_copy, out=tmp_path / "e", slide_folder=tmp_path / "other")
    assert any(remedy in note for note in explored.notes)


def test_a_blind_copys_sizes_and_sharp_areas_do_not_reveal_the_prediction(
    trained_copy, large_result, tmp_path
):
    share(trained_copy, tmp_path / "copy", blind=True)
    assert len({page.stat().st_size for page in tmp_path.glob("copy/slides/*/page.js")}) == 1
    share(shutil.copytree(large_result, tmp_path / "large"), tmp_path / "b", blind=True, max_mb=3)
    blocks = (block for block in copied(tmp_path / "b")["blocks"] if block["level"] == 0)
    cells = {(b["left"] + x, b["top"] + y) for b in blocks for x, y in b["places"]}
    assert ((5, 3) in cells, (10, 6) in cells) == (True, False)
    assert size(tmp_path / "b") <= 3e6


def test_a_killed_export_leaves_nothing_hidden_and_the_next_clears_it_away(trained_copy, tmp_path):
    program = (
        "import os, sys, patchlight; patchlight.export(sys.argv[1], to='share', out=sys.argv[2], "
        "slides=['s00', 's01'], progress=lambda stage, *_: 'Copying' in stage and os._exit(9))"
    )
    assert (
        subprocess.run([sys.executable, "-c", program, trained_copy, tmp_path / "copy"]).returncode
        == 9
    )
    (left,) = tmp_path.glob("*copy*")
    assert left.name.startswith("copy.unfinished")
    assert not list(walk(left))
    shutil.copytree(left, tmp_path / ".0123abcd.partial")
    share(trained_copy, tmp_path / "copy", slides="s00")
    assert {path.name for path in tmp_path.iterdir()} == {"copy", trained_copy.name}
