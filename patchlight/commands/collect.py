"""`collect`: returned reviews, and files corrected in QuPath, join their output folder."""

import logging
from pathlib import Path

from patchlight.cohort.discovery import annotated_slide, walk
from patchlight.commands.arguments import as_path, stopping_on_disk_errors, writable_folder
from patchlight.commands.keywords import AnyPath
from patchlight.commands.result import Result
from patchlight.errors import InputError
from patchlight.pipeline.evaluation.agreement import agreement
from patchlight.report.page import write_report
from patchlight.store.result import require_result
from patchlight.store.reviews import read_reviews
from patchlight.text import count
from patchlight.viewer.result import ShownResult
from patchlight.viewer.review_files import is_as_written
from patchlight.viewer.taking_back import (
    QUPATH_READER,
    corrections,
    join_entries,
    returned_entries,
    update_files,
)

log = logging.getLogger(__name__)


@stopping_on_disk_errors()
def collect(folder: AnyPath, *files: AnyPath, reader: str = QUPATH_READER) -> Result:
    """Take readers' files, or folders of them, into a result. With none, its reviews/ is read.

    `reader` is who made the QuPath or ASAP files. In the result, `counts` and `failed` are about
    files, and `metrics["readers"]` has each reader's agreement with the model.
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
    if not (reviews := read_reviews(output)) and not paths:
        raise InputError(f"{output.root} has no reviews yet. Give the files that were sent back.")
    update_files(result, {review.slide for review in reviews})
    write_report(output)
    calls = {
        slide: prediction.of_slide.prediction for slide, prediction in result.predictions.items()
    }
    readers = agreement(result.task, result.info.model_id, calls, read_reviews(output))
    counts = {"done": len(paths) - len(failed), "failed": len(failed)}
    documents = {name: reader.document() for name, reader in readers.items()}
    return Result(output.root, counts, failed, {"readers": documents})


def _files(source: Path) -> list[Path]:
    if not source.exists():
        raise InputError(f"{source} does not exist. Give a returned file, or a folder of them.")
    return [path for path in walk(source) if annotated_slide(path)] if source.is_dir() else [source]


def _take(result: ShownResult, path: Path, reader: str) -> None:
    slide = annotated_slide(path)
    if slide not in result.predictions:
        entries = returned_entries(result, path)
    elif path.resolve() == result.folder.review(slide).resolve() and is_as_written(path):
        return
    else:
        entries = corrections(result, slide, path, reader)
    new = join_entries(result, entries)
    removed = sum(entry.from_file and not entry.polygons for entry in new)
    log.info(
        "%s: %s on %s%s.",
        path.name,
        count(len(new), "new change"),
        count(len({entry.slide for entry in new} - {""}), "slide"),
        f", removing {count(removed, 'region')}" if removed else "",
    )
