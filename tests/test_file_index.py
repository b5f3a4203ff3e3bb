"""Facts about files are kept for as long as the files stay the same, and no longer."""

import os
import time
from pathlib import Path

import pytest

from patchlight import file_index as module
from patchlight.concurrency import map_files
from patchlight.file_index import INDEX_FILE, file_index, indexed

TICK_S = 0.02


@pytest.fixture
def reads(monkeypatch):
    monkeypatch.setattr(module, "SETTLED_S", TICK_S)
    monkeypatch.setattr(module, "FEWEST_TO_SAVE", 1)
    return []


@pytest.fixture
def command(tmp_path, reads):
    """Reads a file or a folder in a thread, as one command of the folder `tmp_path` would."""

    @indexed()
    def contents(path: Path) -> str:
        reads.append(path.name)
        files = sorted(path.rglob("*.txt")) if path.is_dir() else [path]
        return "".join(file.read_text() for file in files)

    def run(path):
        time.sleep(2 * TICK_S)
        with file_index(tmp_path):
            return map_files(contents, [path])[0]

    return run


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "store" / "inner" / "a.txt"
    path.parent.mkdir(parents=True)
    path.write_text("old")
    return path


def test_an_unchanged_file_is_read_by_one_command_only(command, file, reads):
    assert [command(file), command(file)] == ["old", "old"]
    assert reads == ["a.txt"]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no time of the last change.")
def test_an_edit_that_keeps_the_size_and_the_date_is_noticed(command, file):
    command(file)
    before = file.stat()
    file.write_text("new")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert command(file) == "new"


def test_a_folder_changes_with_a_file_deep_inside(command, file):
    store = file.parents[1]
    command(store)
    file.write_text("new")
    assert command(store) == "new"
    file.unlink()
    assert command(store) == ""


def test_a_file_that_was_just_written_is_not_remembered(command, file, reads, monkeypatch):
    monkeypatch.setattr(module, "SETTLED_S", 600)
    command(file)
    command(file)
    assert len(reads) == 2


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data.replace(b"old", b"x")]
)
def test_a_damaged_index_is_ignored_and_replaced(command, file, reads, tmp_path, damage):
    command(file)
    index = tmp_path / INDEX_FILE
    index.write_bytes(damage(index.read_bytes()))
    assert [command(file), command(file)] == ["old", "old"]
    assert len(reads) == 2


def test_another_release_reads_the_files_itself(command, file, reads, monkeypatch):
    command(file)
    monkeypatch.setattr(module, "VERSION", "99.0")
    command(file)
    assert len(reads) == 2


def test_a_file_that_is_gone_fails_and_leaves_the_index(command, file, tmp_path):
    command(file)
    moved = file.rename(file.with_name("b.txt"))
    with pytest.raises(FileNotFoundError):
        command(file)
    command(moved)
    assert b"a.txt" not in (tmp_path / INDEX_FILE).read_bytes()


def test_a_file_with_times_in_whole_seconds_must_be_older_to_be_trusted(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("a")
    soon = path.stat().st_ctime + 1
    assert module.file_stamp([path], now=soon)
    os.utime(path, (0, 0))
    assert module.file_stamp([path], now=soon) is None
    assert module.file_stamp([path], now=soon + 2)
