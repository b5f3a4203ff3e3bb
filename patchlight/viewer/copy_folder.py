"""Telling a shared copy's own files from those that people have put there."""

import re
import shutil
from pathlib import Path

from patchlight.atomic import PARTIAL_SUFFIX, UNFINISHED
from patchlight.errors import InputError
from patchlight.store.folder import check_writable
from patchlight.text import listing

_OWN_MARK = '<div id="page">'
_OWN_FILE = re.compile(r"index\.html|slides/\d+/(page\.js|\d+-\d+-\d+\.jpg)")
_LITTER = re.compile(r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini")
UNFINISHED_PAGE = (
    f"<!doctype html><title>Unfinished</title>{_OWN_MARK}This copy is unfinished. If no export is "
    "running, delete it; exporting again does that too.</div>"
)


def is_copy(folder: Path) -> bool:
    index = folder / "index.html"
    return index.is_file() and _OWN_MARK.encode() in index.read_bytes()


def added_files(copy: Path) -> list[Path]:
    """The files in a copy that are not its own."""
    files = (p for p in sorted(copy.rglob("*")) if not (p.is_dir() or _LITTER.fullmatch(p.name)))
    return [path for path in files if not _OWN_FILE.fullmatch(path.relative_to(copy).as_posix())]


def check_place(out: Path) -> None:
    """Refuse a place that holds anything but an earlier copy."""
    if is_copy(out):
        if added := [path.relative_to(out) for path in added_files(out)]:
            raise InputError(
                f"The copy in {out} holds other files, which would be lost: {listing(added)}. Move "
                "them out of it, or choose another folder with --out."
            )
    elif out.is_file() or any(not _LITTER.fullmatch(path.name) for path in out.glob("*")):
        raise InputError(
            f"{out} holds other files than a shared copy's, which would be lost. Choose an empty "
            "folder with --out."
        )
    check_writable(out)


def remove_unfinished(out: Path) -> list[Path]:
    """Remove what killed exports have left beside `out`, and give it. Earlier releases hid it."""
    name = re.compile(rf"{re.escape(out.name + UNFINISHED)}\w+|\.\w+{re.escape(PARTIAL_SUFFIX)}")
    left = [p for p in out.parent.glob("*") if name.fullmatch(p.name) and (p / "slides").is_dir()]
    left = [folder for folder in left if not added_files(folder)]
    for folder in left:
        shutil.rmtree(folder, ignore_errors=True)
    return left
