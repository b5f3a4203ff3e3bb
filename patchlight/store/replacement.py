"""Moving a staged result into its folder, so that a kill at any moment leaves a complete result.

One rename turns the stage into the folder's `.successor`. From then on the old result no longer
counts, and whoever opens the folder next finishes the move.

A process first renames the successor to a random name, and does every step through that name. If
another process takes the move over, the first one's next step fails, and so it can do no harm.
"""

import errno
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from patchlight.errors import StoppedError
from patchlight.store.card_file import set_aside_edited_card
from patchlight.store.folder import RESULT_FILES, RESULT_FOLDERS, REVIEW_FILES, OutputFolder
from patchlight.store.outcomes import forget_slides, read_outcomes, write_slides_table

_SUCCESSOR = ".successor"
# In the order in which they are moved in. result.json is the first to go and the last to come.
_RESULT_PARTS = (*RESULT_FOLDERS, *RESULT_FILES)


def replace_result(staged: OutputFolder, check: Callable[[OutputFolder], None]) -> None:
    """Make a stage the folder's result, unless `check` refuses it."""
    folder = OutputFolder(staged.root)
    # An identical job shares the stage, so move it out of that job's reach before checking it.
    private = folder.checkpoints / uuid.uuid4().hex
    (private / private.name).mkdir(parents=True)
    new = staged.home.rename(private / private.name / "new")
    while private.exists():
        finish_replacement(folder)
        check(OutputFolder(folder.root, new))
        try:
            private.rename(folder.root / _SUCCESSOR)
        except OSError as error:
            has_other_successor = error.errno in (errno.ENOTEMPTY, errno.EEXIST)
            if not has_other_successor:
                raise
        else:
            finish_replacement(folder)
            return
    stop_for_other_job(folder)


def stop_for_other_job(folder: OutputFolder) -> NoReturn:
    """Stop a job whose stage was taken or cleared away by another that finished first."""
    raise StoppedError(f"Another job has written {folder.root} meanwhile. Run the command again.")


def finish_replacement(folder: OutputFolder) -> None:
    """Finish any move that was begun. In a folder that has none, this writes nothing."""
    waiting = folder.root / _SUCCESSOR
    while begun := list(waiting.glob("[!.]*")):
        with suppress(FileNotFoundError):
            claimed = begun[0].rename(waiting / uuid.uuid4().hex)
            _move_in(claimed, folder)
    with suppress(OSError):
        waiting.rmdir()


def _move_in(successor: Path, folder: OutputFolder) -> None:
    """Do the steps of a move that are still missing.

    The new result is in `new` until the old one has been moved to `old`, and then in `ready`.
    """
    new = successor / "new"
    ready = successor / "ready"
    old = successor / "old"
    if new.is_dir():
        _move_old_result_out(folder, old)
        _forget_imported_slides(OutputFolder(new), folder)
        new.rename(ready)
    _move_outcomes_in(OutputFolder(ready), folder)
    for name in (*REVIEW_FILES, *_RESULT_PARTS):
        if (ready / name).exists():
            if (folder.root / name).is_dir():  # A job that was still running has made it again.
                (folder.root / name).rename(successor / uuid.uuid4().hex)
            (ready / name).replace(folder.root / name)
    _restore_users_files(old, folder)
    folder.checkpoints.mkdir(exist_ok=True)
    successor.rename(folder.checkpoints / successor.name)
    shutil.rmtree(folder.checkpoints, ignore_errors=True)


def _move_old_result_out(folder: OutputFolder, old: Path) -> None:
    old.mkdir(exist_ok=True)
    folder.remove_all_records_and_dicom()
    for name in reversed(_RESULT_PARTS):
        if (folder.root / name).exists():
            (folder.root / name).replace(old / name)


def _forget_imported_slides(new: OutputFolder, folder: OutputFolder) -> None:
    """Drop the slides whose features lie elsewhere, and which only the old result used."""
    if new.outcomes.is_dir():
        kept = read_outcomes(new)
        imported = [slide for slide, one in read_outcomes(folder).items() if one.features_from]
        forget_slides(folder, [slide for slide in imported if slide not in kept])


def _move_outcomes_in(ready: OutputFolder, folder: OutputFolder) -> None:
    """Move the outcomes one by one, since those of the folder's other slides must stay."""
    if ready.outcomes.is_dir():
        folder.outcomes.mkdir(exist_ok=True)
        for path in list(ready.outcomes.glob("[!.]*.json")):
            path.replace(folder.outcomes / path.name)
        write_slides_table(folder)


def _restore_users_files(old: Path, folder: OutputFolder) -> None:
    set_aside_edited_card(OutputFolder(old).model)
    for path in _users_files(old):
        target = folder.root / path.relative_to(old)
        target.parent.mkdir(parents=True, exist_ok=True)
        if not target.exists():
            path.rename(target)


def _users_files(old: Path) -> list[Path]:
    """The files that people have saved in a result's folders, which must outlive the result."""
    result = OutputFolder(old)
    ours = {
        *result.prediction_files(),
        *result.figure_files(),
        result.model / "model.json",
        result.model / "weights.safetensors",
    }
    for slide in result.scored_slides():
        ours |= {result.scores(slide), *result.made_from_scores(slide)}
    files = (path for name in RESULT_FOLDERS for path in (old / name).rglob("[!.]*"))
    return [path for path in files if path not in ours and path.is_file()]
