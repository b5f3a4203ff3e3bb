"""`collect`: taking returned reviews, and files corrected in QuPath, into an output folder."""

import logging
import zipfile
from contextlib import suppress
from pathlib import Path

from patchlight.addons.review.agreement import Readers
from patchlight.addons.review.log import Batch, Entry, ReadersWork, read_entries
from patchlight.addons.review.result import ShareKey, ShownResult
from patchlight.addons.review.shared_copy import added_files, is_copy
from patchlight.addons.review.taking_back import (
    QUPATH_READER,
    TANGLED,
    Joined,
    corrections,
    is_as_written,
    store_entries,
    update_files,
)
from patchlight.cautions import Caution, CautionKind
from patchlight.cohort.slide_files import annotated_slide, walk
from patchlight.errors import InputError
from patchlight.file_index import file_index
from patchlight.heatmaps.scores import PatchScores
from patchlight.pipeline.arguments import (
    AnyPath,
    as_path,
    stopping_on_disk_errors,
    writable_folder,
)
from patchlight.pipeline.prediction.drawing import draw_page, renew_page
from patchlight.pipeline.result import Result
from patchlight.report.page import write_report
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import is_other_file, read_outcomes
from patchlight.store.records import load_record, parse_record
from patchlight.store.result import open_result
from patchlight.text import count, listing, read_text, same_text
from patchlight.tiling.annotations import LARGEST_ANNOTATION_BYTES

log = logging.getLogger(__name__)

_HEAD_BYTES = 16_384
_ELSEWHERE = "Collect it into the folder from which its copy was made."


@stopping_on_disk_errors()
def collect(folder: AnyPath, *files: AnyPath, reader: str = QUPATH_READER) -> Result:
    """Take returned reviews and corrected regions into an output folder.

    With no files, the folder's reviews/ is read.

    Args:
        folder: An output folder.
        files: Returned reviews, QuPath files named like the slides, or folders of either.
        reader: Who made the QuPath or ASAP files.

    Returns:
        A result whose `counts` and `failed` are about files. Its `metrics` have each reader's
        agreement with the model as `readers`, and also `between_readers` and `cautions`.
    """
    open_result(OutputFolder(as_path(folder))).finished()
    output = writable_folder(folder)
    with file_index(output.root):
        return _collect(output, [as_path(source) for source in files], reader)


def _collect(output: OutputFolder, given: list[Path], reader: str) -> Result:
    result = ShownResult.read(output)
    sources = given
    if not sources and output.reviews.is_dir():
        sources = [output.reviews]
    paths = [path for source in sources for path in _review_files(source)]
    failed = {}
    for path in paths:
        try:
            _collect_file(result, path, reader.strip() or QUPATH_READER)
        except InputError as error:
            failed[str(path)] = str(error)

    work = ReadersWork.read(output)
    remedy = "Give the files that were sent back, unpacked."
    if given and not paths:
        raise InputError(f"No file in {listing(sources)} is a review. {remedy}")
    if not paths and not work.names:
        raise InputError(f"There are no reviews yet. {remedy}")
    update_files(result, {entry.slide for entry in work.entries if entry.slide})
    readers = Readers.read(output, result.task, result.info.model_id)
    _draw_pages(output, readers)
    write_report(output)
    metrics = {
        "readers": {name: figures.document() for name, figures in readers.with_model.items()},
        "between_readers": [pair.document() for pair in readers.pairs],
        "cautions": [caution.text for caution in work.left_out() + _namesake_cautions(work)],
    }
    counts = {"done": len(paths) - len(failed), "failed": len(failed)}
    return Result(output.root, counts, failed, metrics)


def _review_files(source: Path) -> list[Path]:
    """The file itself, or a folder's files that are reviews or annotations."""
    if not source.exists():
        raise InputError(f"{source} does not exist. Give a returned file, or a folder of them.")
    if not source.is_dir():
        return [source]
    reviews = []
    others = []
    for path in _files_in(source):
        if annotated_slide(path) or _is_returned_review(path):
            reviews.append(path)
        else:
            others.append(path.name)
    if others:
        log.warning("Passed over in %s, as no reviews: %s.", source, listing(others))
    return reviews


def _files_in(folder: Path) -> list[Path]:
    """A folder's files, with those that were saved inside a shared copy there."""
    paths = set(walk(folder))
    for index in folder.rglob("index.html"):
        if is_copy(index.parent):
            paths.update(added_files(index.parent))
    return sorted(paths)


def _is_returned_review(path: Path) -> bool:
    """Whether a file starts as a review does. Mail and browsers change its name and encoding."""
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES).replace(b"\0", b"")  # UTF-16 has these between letters.
    except OSError:
        return False
    return b'"entries"' in head and b'"FeatureCollection"' not in head


def _collect_file(result: ShownResult, path: Path, reader: str) -> None:
    """Add one file's entries to the folder's log. `reader` made it, if it is from QuPath."""
    slide = annotated_slide(path)
    if slide not in result.predictions or _is_returned_review(path):
        entries = _returned_entries(result, path)
    elif path.resolve() == result.folder.review(slide).resolve() and is_as_written(path):
        return  # It is the folder's own file, and nobody has edited it.
    else:
        entries = corrections(result, slide, path, _reader_id(result, reader))
    joined = store_entries(result, entries)
    # The slides' files are written once, after the last review. But a file that was edited in
    # QuPath cannot wait, or its edits would be logged after the later reviews, and undo them.
    slides = {entry.slide for entry in entries if entry.slide}
    edited = {slide for slide in slides if not is_as_written(result.folder.review(slide))}
    if edited:
        update_files(result, edited)
    _log_changes(result, path, joined)
    tangled = [slide for fault, slide in joined.faults if fault == TANGLED]
    if tangled:
        raise InputError(
            f"A region {TANGLED} is not taken, on {listing(tangled)}. Ask for it to be drawn "
            "again. The rest of the file is taken."
        )


def _returned_entries(result: ShownResult, path: Path) -> list[Entry]:
    """A file's entries, under the slides' real names. A file from another study is refused."""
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
    names = _real_names(result, batch.pseudonyms)
    entries = [e.model_copy(update={"slide": names.get(e.slide, e.slide)}) for e in batch.entries]
    # A key or a model of this folder shows that the copy was made here.
    own_models = {result.info.model_id, *(e.model_id for e in read_entries(result.folder))} - {""}
    has_own_model = any(entry.model_id in own_models for entry in entries)
    if not batch.pseudonyms and not has_own_model:
        _refuse_other_study(result, batch.study, entries)
        _refuse_other_slides(result, entries)
    return entries


def _real_names(result: ShownResult, copy_id: str) -> dict[str, str]:
    """The slide behind each pseudonym of a shared copy."""
    if not copy_id:
        return {}
    path = result.folder.share_key(copy_id)
    key = load_record(ShareKey, path)
    if key is None:
        raise InputError(
            f"It is from a pseudonymous or blind copy whose key, {path}, is not there. {_ELSEWHERE}"
        )
    return key.slides


def _refuse_other_study(result: ShownResult, study: str, entries: list[Entry]) -> None:
    known = set(result.task.display.diagnoses())
    given = {entry.text for entry in entries if entry.kind == "diagnosis"} - {"", "other"}
    # A file of format version 1 names no study, but its diagnoses may show that it is another.
    if not study and known and given and given.isdisjoint(known):
        study = listing(sorted(given))
    if study and study != result.study:
        raise InputError(
            f"It is from another study, of {study}, and this is of {result.study}. {_ELSEWHERE}"
        )


def _refuse_other_slides(result: ShownResult, entries: list[Entry]) -> None:
    """Refuse entries of which none was made on the file that its slide has in this folder."""
    of_slides = [entry for entry in entries if entry.slide]
    is_other = [
        is_other_file(entry.fingerprint, result.fingerprints.get(entry.slide, ""))
        for entry in of_slides
    ]
    if of_slides and all(is_other):
        slides = sorted({entry.slide for entry in of_slides})
        raise InputError(
            f"Its slides ({listing(slides)}) are other files than those of their names here, so it "
            f"is from another study, or they were replaced. {_ELSEWHERE}"
        )


def _reader_id(result: ShownResult, name: str) -> str:
    """The id of the one reader who has this name. A new name is its own id."""
    names = ReadersWork.read(result.folder, only=()).names
    for reader_id, known in names.items():
        if same_text(known) == same_text(name):
            return reader_id
    namesakes = [known for known in names.values() if known.startswith(f"{name} (")]
    if namesakes:
        raise InputError(f"--reader may mean {' or '.join(namesakes)}. Give one of those in full.")
    return name


def _log_changes(result: ShownResult, path: Path, joined: Joined) -> None:
    new = joined.new
    slides = {entry.slide for entry in new if entry.slide}
    removed = [entry for entry in new if entry.from_file and not entry.polygons]
    log.info(
        "%s: %s on %s%s.",
        path.name,
        count(len(new), "new change"),
        count(len(slides), "slide"),
        f", removing {count(len(removed), 'region')}" if removed else "",
    )
    for (fault, slide), number in joined.faults.items():
        if fault != TANGLED:
            log.warning(
                "%s: not taken on %s: %s %s.", path.name, slide, count(number, "region"), fault
            )
    other_models = {entry.model_id for entry in new} - {"", result.info.model_id}
    if other_models:
        log.warning(
            "%s was read against the model %s, and this folder's is %s. Its diagnoses and "
            "annotations are taken, but its verdicts are on that model's predictions.",
            path.name,
            listing(sorted(other_models)),
            result.info.model_id,
        )


def _draw_pages(folder: OutputFolder, readers: Readers) -> None:
    """Make sure that each reviewed slide has a page that can show reviews, for the report."""
    for slide, outcome in read_outcomes(folder).items():
        if slide not in readers.slides or not folder.scores(slide).exists():
            continue
        with suppress(InputError):  # Its scores are damaged, which `status` and `view` report.
            if folder.heatmap(slide, ".html").exists():
                renew_page(folder, outcome)
            else:
                draw_page(folder, PatchScores.load(folder.scores(slide)), outcome)


def _namesake_cautions(work: ReadersWork) -> list[Caution]:
    """A caution about readers of one name, who are distinguished by the start of their ids."""
    namesakes = [name for reader, name in work.names.items() if name.endswith(f" ({reader[:4]})")]
    return [CautionKind.NAMESAKES(readers=listing(namesakes))] if namesakes else []
