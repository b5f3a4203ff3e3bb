"""The files that readers send back from a shared copy: finding them, and telling whose they are."""

import zipfile
from pathlib import Path

from patchlight.cohort.discovery import walk
from patchlight.errors import InputError
from patchlight.store.records import load_record, parse_record
from patchlight.store.review_log import Batch, Entry, read_entries
from patchlight.store.reviews import is_other_file
from patchlight.text import listing, read_text
from patchlight.tiling.annotations import LARGEST_ANNOTATION_BYTES
from patchlight.viewer.copy_folder import added_files, is_copy
from patchlight.viewer.pseudonyms import ShareKey
from patchlight.viewer.result import ShownResult

_HEAD_BYTES = 16_384
_ELSEWHERE = "Collect it into the folder from which its copy was made."


def files_in(folder: Path) -> list[Path]:
    """A folder's files, with those that were saved inside a shared copy there."""
    copies = (index.parent for index in folder.rglob("index.html") if is_copy(index.parent))
    return sorted({*walk(folder), *(path for copy in copies for path in added_files(copy))})


def is_returned(path: Path) -> bool:
    """Whether a file starts as a review does. Mail and browsers change its name and encoding."""
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES).replace(b"\0", b"")
    except OSError:
        return False
    return b'"entries"' in head and b'"FeatureCollection"' not in head


def returned_entries(result: ShownResult, path: Path) -> list[Entry]:
    """A file's entries, under the slides' own names. One from another study is refused."""
    if zipfile.is_zipfile(path):
        raise InputError(
            "It is an archive or an Office document. Unpack it, and give the review in it."
        )
    try:
        batch = parse_record(Batch, read_text(path, LARGEST_ANNOTATION_BYTES), path)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(
            "It is neither a review from a shared copy, nor named after a slide as a file from "
            "QuPath must be. If it was cut short, ask for it again."
        ) from error
    slides = _real_names(result, batch.pseudonyms)
    entries = [e.model_copy(update={"slide": slides.get(e.slide, e.slide)}) for e in batch.entries]
    models = {result.info.model_id, *(entry.model_id for entry in read_entries(result.folder))}
    # A key or a model of this folder shows that the copy was made here.
    if not batch.pseudonyms and not models & {entry.model_id for entry in entries} - {""}:
        _refuse_other_study(result, batch.study, entries)
    return entries


def _real_names(result: ShownResult, pseudonyms: str) -> dict[str, str]:
    if not pseudonyms:
        return {}
    if key := load_record(ShareKey, path := result.folder.share_key(pseudonyms)):
        return key.slides
    raise InputError(
        f"It is from a pseudonymous or blind copy whose key, {path}, is not there. {_ELSEWHERE}"
    )


def _refuse_other_study(result: ShownResult, study: str, entries: list[Entry]) -> None:
    known = {*result.task.display.diagnoses()}
    given = {entry.text for entry in entries if entry.kind == "diagnosis"} - {"", "other"}
    # A file of format version 1 names no study, but its diagnoses may tell.
    if not study and known and given and not given & known:
        study = listing(sorted(given))
    if study not in ("", result.study):
        raise InputError(
            f"It is from another study, of {study}, and this is of {result.study}. {_ELSEWHERE}"
        )
    files = {(e.slide, e.fingerprint) for e in entries if e.slide}
    if files and all(is_other_file(then, result.fingerprints.get(s, "")) for s, then in files):
        raise InputError(
            f"Its slides ({listing(sorted(dict(files)))}) are other files than those of their "
            f"names here, so it is from another study, or they were replaced. {_ELSEWHERE}"
        )
