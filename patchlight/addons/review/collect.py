"""`collect`: returned reviews, and files corrected in QuPath, join their output folder."""

import logging
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from patchlight.addons.review.agreement import Readers
from patchlight.addons.review.log import Batch, Entry, ReadersWork, is_other_file, read_entries
from patchlight.addons.review.result import ShareKey, ShownResult
from patchlight.addons.review.shared_copy import added_files, is_copy
from patchlight.addons.review.taking_back import (
    QUPATH_READER,
    TANGLED,
    Joined,
    corrections,
    is_as_written,
    join_entries,
    update_files,
)
from patchlight.cautions import Caution, CautionKind
from patchlight.cohort.slide_files import annotated_slide, walk
from patchlight.errors import InputError
from patchlight.pipeline.arguments import (
    AnyPath,
    as_path,
    stopping_on_disk_errors,
    writable_folder,
)
from patchlight.pipeline.prediction.heatmap_files import renew_page
from patchlight.pipeline.result import Result
from patchlight.report.page import write_report
from patchlight.store.outcomes import read_outcomes
from patchlight.store.records import load_record, parse_record
from patchlight.store.result import require_result
from patchlight.text import count, listing, read_text, same_text
from patchlight.tiling.annotations import LARGEST_ANNOTATION_BYTES

log = logging.getLogger(__name__)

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


@stopping_on_disk_errors()
def collect(folder: AnyPath, *files: AnyPath, reader: str = QUPATH_READER) -> Result:
    """Take returned reviews and corrected regions into an output folder.

    With no files, the folder's reviews/ is read.

    Args:
        folder: An output folder.
        files: Returned reviews, or QuPath files named by slide; or folders of them.
        reader: Who made the QuPath or ASAP files.

    Returns:
        A result whose `counts` and `failed` are about files. Its `metrics` have each reader's
        agreement with the model as `readers`, and also `between_readers` and `cautions`.
    """
    require_result(as_path(folder))
    result = ShownResult.read(output := writable_folder(folder))
    given = [as_path(source) for source in files] or [output.reviews] * output.reviews.is_dir()
    paths, failed = [path for source in given for path in _files(source)], {}
    for path in paths:
        try:
            _take(result, path, reader.strip() or QUPATH_READER)
        except InputError as error:
            failed[str(path)] = str(error)
    work = ReadersWork.read(output)
    if not paths and (files or not work.names):
        where = f"No file in {listing(given)} is a review" if files else "There are no reviews yet"
        raise InputError(f"{where}. Give the files that were sent back, unpacked.")
    update_files(result, {entry.slide for entry in work.entries} - {""})
    write_report(output)
    readers = Readers.read(output, result.task, result.info.model_id)
    for slide, outcome in read_outcomes(output).items():
        if slide in readers.slides:
            with suppress(InputError):  # Its scores are damaged, as `status` and `view` tell.
                renew_page(output, outcome)
    metrics = {
        "readers": {name: figures.document() for name, figures in readers.with_model.items()},
        "between_readers": [pair.document() for pair in readers.pairs],
        "cautions": [caution.text for caution in (*work.left_out(), *_namesakes(work))],
    }
    counts = {"done": len(paths) - len(failed), "failed": len(failed)}
    return Result(output.root, counts, failed, metrics)


def _files(source: Path) -> list[Path]:
    if not source.exists():
        raise InputError(f"{source} does not exist. Give a returned file, or a folder of them.")
    if not source.is_dir():
        return [source]
    is_taken = {path: bool(annotated_slide(path)) or is_returned(path) for path in files_in(source)}
    if others := [path.name for path in is_taken if not is_taken[path]]:
        log.warning("Passed over in %s, as no reviews: %s.", source, listing(others))
    return [path for path in is_taken if is_taken[path]]


def _take(result: ShownResult, path: Path, reader: str) -> None:
    slide = annotated_slide(path)
    if slide not in result.predictions or is_returned(path):
        entries = returned_entries(result, path)
    elif path.resolve() == result.folder.review(slide).resolve() and is_as_written(path):
        return
    else:
        entries = corrections(result, slide, path, _reader_id(result, reader))
    joined = join_entries(result, entries)
    _say_what_came(result, path, joined)
    if tangled := [slide for fault, slide in joined.faults if fault == TANGLED]:
        raise InputError(
            f"A region {TANGLED} is not taken, on {listing(tangled)}. Ask for it to be drawn "
            "again. The rest of the file is taken."
        )


def _say_what_came(result: ShownResult, path: Path, joined: Joined) -> None:
    new = joined.new
    removed = sum(entry.from_file and not entry.polygons for entry in new)
    log.info(
        "%s: %s on %s%s.",
        path.name,
        count(len(new), "new change"),
        count(len({entry.slide for entry in new} - {""}), "slide"),
        f", removing {count(removed, 'region')}" if removed else "",
    )
    for (fault, slide), number in joined.faults.items():
        if fault != TANGLED:
            log.warning(
                "%s: not taken on %s: %s %s.", path.name, slide, count(number, "region"), fault
            )
    if models := {entry.model_id for entry in new} - {"", result.info.model_id}:
        log.warning(
            "%s was read against the model %s, and this folder's is %s. Its diagnoses and marks "
            "are taken, but its verdicts are on that model's calls.",
            path.name,
            listing(sorted(models)),
            result.info.model_id,
        )


def _reader_id(result: ShownResult, name: str) -> str:
    """The one reader who is called so. A new name is its own id."""
    names = ReadersWork.read(result.folder).names
    known = next((r for r in names if same_text(names[r]) == same_text(name)), None)
    if known is None and (alike := [n for n in names.values() if n.startswith(f"{name} (")]):
        raise InputError(f"--reader may mean {' or '.join(alike)}. Give one of those in full.")
    return known or name


def _namesakes(work: ReadersWork) -> Iterator[Caution]:
    if told_apart := [n for r, n in work.names.items() if n.endswith(f" ({r[:4]})")]:
        yield CautionKind.NAMESAKES(readers=listing(told_apart))
