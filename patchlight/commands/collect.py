"""`collect`: returned reviews, and files corrected in QuPath, join their output folder."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from patchlight.cautions import Caution, CautionKind
from patchlight.cohort.discovery import annotated_slide
from patchlight.commands.arguments import as_path, stopping_on_disk_errors, writable_folder
from patchlight.commands.keywords import AnyPath
from patchlight.commands.result import Result
from patchlight.errors import InputError
from patchlight.pipeline.prediction.heatmap_files import renew_page
from patchlight.report.page import write_report
from patchlight.report.readers import Readers
from patchlight.store.outcomes import read_outcomes
from patchlight.store.result import require_result
from patchlight.store.reviews import ReadersWork
from patchlight.text import count, listing, same_text
from patchlight.viewer.corrections import QUPATH_READER, corrections
from patchlight.viewer.result import ShownResult
from patchlight.viewer.returned_files import files_in, is_returned, returned_entries
from patchlight.viewer.review_files import is_as_written
from patchlight.viewer.taking_back import TANGLED, Joined, join_entries, update_files

log = logging.getLogger(__name__)


@stopping_on_disk_errors()
def collect(folder: AnyPath, *files: AnyPath, reader: str = QUPATH_READER) -> Result:
    """Take readers' files, or folders of them, into a result. With none, its reviews/ is read.

    `reader` is who made the QuPath or ASAP files. In the result, `counts` and `failed` are about
    files, and `metrics` has each of the `readers`' agreement with the model, that
    `between_readers`, and `cautions`.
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
