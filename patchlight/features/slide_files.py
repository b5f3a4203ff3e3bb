"""Going back to a slide's file for pixels at full resolution."""

from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from patchlight.cohort.slide_files import fingerprint
from patchlight.errors import SlideError
from patchlight.features.geometry import moved_slides
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome, read_outcomes
from patchlight.tiling.slide import Slide


class Namesake(Outcome):
    """A slide whose `path` is another file of its name, which is all that --slide-folder has."""


def located_outcomes(folder: OutputFolder, slide_folder: Path | None) -> dict[str, Outcome]:
    """The folder's outcomes, with the paths of slides that have moved to `slide_folder`."""
    outcomes = dict(read_outcomes(folder))
    if slide_folder:
        for slide, path in moved_slides(outcomes, slide_folder).items():
            outcomes[slide] = located(outcomes[slide], path)
    return outcomes


def located(outcome: Outcome, path: Path) -> Outcome:
    """The outcome, given a file of its slide's name in --slide-folder."""
    moved = outcome.model_copy(update={"path": str(path)})
    is_in_place = path.resolve() == Path(outcome.path).resolve()
    return moved if is_in_place or is_as_scored(moved) else Namesake(**dict(moved))


def why_no_pixels(outcome: Outcome) -> str:
    """The cause and the remedy, for a slide for which `open_slide` returns None."""
    if isinstance(outcome, Namesake):
        return (
            "The file of this name in --slide-folder is not the one that was scored. Give the "
            "folder that has the scored file, or leave the option out if that has not moved."
        )
    if Path(outcome.path).is_file():
        return (
            "The slide's file has changed since it was scored, or cannot be read. Restore it, or "
            "run the command that made this result again."
        )
    return "The slide's file is not found. Say where it is with --slide-folder."


def open_slide(outcome: Outcome, threads: int = 1, direct: bool = False) -> Slide | None:
    """The slide, or None if its file is gone or is no longer the one that was scored.

    `direct` decoding is faster only for many or long reads, because the first read of each level
    compares some of its pixels with OpenSlide's.
    """
    with suppress(SlideError):
        if is_as_scored(outcome):
            # These pixels are shown to people, so the scanner's colour profile is applied.
            return Slide(outcome.path, mpp=outcome.mpp, threads=threads, icc=True, direct=direct)
    return None


def is_as_scored(outcome: Outcome) -> bool:
    """Whether the slide's file is there, and is still the one that was scored."""
    path = Path(outcome.path)
    with suppress(OSError):
        if path.is_file():
            return not outcome.inputs or outcome.inputs.fingerprint == fingerprint(path)
    return False


def opened_slide(outcome: Outcome, threads: int = 1) -> AbstractContextManager[Slide | None]:
    """`open_slide` as a context manager, with direct decoding for long reads."""
    slide = open_slide(outcome, threads, direct=True)
    return nullcontext() if slide is None else slide
