"""Moving a staged result into its folder, so that a kill at any moment leaves one whole result.

One rename makes the stage the folder's successor. From then on the old result is dead, and whoever
opens the folder next finishes the move. Each step goes through a path that only its mover knows,
so a mover whose work was taken over by another fails at once, and can do no harm.
"""

import errno
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from patchlight.errors import StoppedError
from patchlight.store.folder import RESULT_FILES, RESULT_FOLDERS, REVIEW_FILES, OutputFolder
from patchlight.store.outcomes import forget_slides, read_outcomes, write_slides_table

_SUCCESSOR = ".successor"


def replace_result(staged: OutputFolder, check: Callable[[OutputFolder], None]) -> None:
    """Make a stage the folder's result, unless `check` refuses it."""
    folder = OutputFolder(staged.root)
    # A twin job shares the stage, so it is checked where that one can no longer write.
    private = folder.checkpoints / uuid.uuid4().hex
    (private / private.name).mkdir(parents=True)
    new = staged.home.rename(private / private.name / "new")
    while private.exists():
        finish_replacement(folder)
        check(OutputFolder(folder.root, new))
        try:
            private.rename(folder.root / _SUCCESSOR)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # Else another came first.
                raise
        else:
            return finish_replacement(folder)
    raise StoppedError(f"Another job has written {folder.root} meanwhile. Run the command again.")


def finish_replacement(folder: OutputFolder) -> None:
    """Finish any move that was begun. In a folder that has none, this writes nothing."""
    waiting = folder.root / _SUCCESSOR
    while begun := list(waiting.glob("[!.]*")):
        with suppress(FileNotFoundError):
            _move_in(begun[0].rename(waiting / uuid.uuid4().hex), folder)
    with suppress(OSError):
        waiting.rmdir()


def _move_in(successor: Path, folder: OutputFolder) -> None:
    new, ready, old = successor / "new", successor / "ready", successor / "old"
    names = RESULT_FOLDERS + RESULT_FILES  # result.json is the first to go and the last to come.
    if new.is_dir():
        old.mkdir(exist_ok=True)
        folder.remove_exports(*(path.stem for path in folder.prediction_files()))
        for name in reversed(names):
            if (folder.root / name).exists():
                (folder.root / name).replace(old / name)
        _forget_imported_slides(OutputFolder(new), folder)
        new.rename(ready)
    _move_outcomes_in(OutputFolder(ready), folder)
    for name in (*REVIEW_FILES, *names):
        if (ready / name).exists():
            if (folder.root / name).is_dir():  # A job that was still at work has made it again.
                (folder.root / name).rename(successor / uuid.uuid4().hex)
            (ready / name).replace(folder.root / name)
    for path in _users_files(old):
        (target := folder.root / path.relative_to(old)).parent.mkdir(parents=True, exist_ok=True)
        if not target.exists():
            path.rename(target)
    folder.checkpoints.mkdir(exist_ok=True)
    successor.rename(folder.checkpoints / successor.name)
    shutil.rmtree(folder.checkpoints, ignore_errors=True)


def _forget_imported_slides(new: OutputFolder, folder: OutputFolder) -> None:
    """Slides whose features lie elsewhere were only listed for the result that is replaced."""
    if new.outcomes.is_dir():
        kept = read_outcomes(new)
        imported = [slide for slide, of in read_outcomes(folder).items() if of.features_from]
        forget_slides(folder, [slide for slide in imported if slide not in kept])


def _move_outcomes_in(ready: OutputFolder, folder: OutputFolder) -> None:
    """One by one, since the folder may have outcomes of further slides, which stay."""
    if ready.outcomes.is_dir():
        folder.outcomes.mkdir(exist_ok=True)
        for path in list(ready.outcomes.glob("[!.]*.json")):
            path.replace(folder.outcomes / path.name)
        write_slides_table(folder)


def _users_files(old: Path) -> list[Path]:
    """What people have put into a result's folders, which outlives the result."""
    result = OutputFolder(old)
    ours = {
        *result.prediction_files(),
        result.model / "model.json",
        result.model / "weights.safetensors",
    }
    ours |= {path for path in result.figures.glob("*") if path.suffix in (".svg", ".csv")}
    for slide in result.scored_slides():
        ours |= {result.scores(slide), *result.made_from_scores(slide)}
    files = (path for name in RESULT_FOLDERS for path in (old / name).rglob("[!.]*"))
    return [path for path in files if path not in ours and path.is_file()]
