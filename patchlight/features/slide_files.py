"""Going back to a slide's file for pixels at full resolution."""

from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from patchlight.cohort.slide_files import fingerprint
from patchlight.errors import SlideError
from patchlight.features.geometry import moved_slides
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome, read_outcomes
from patchlight.tiling.slide import Slide


def located_outcomes(folder: OutputFolder, slide_folder: Path | None) -> dict[str, Outcome]:
    """The folder's outcomes, with the paths of slides that have moved to `slide_folder`."""
    outcomes = read_outcomes(folder)
    moved = moved_slides(outcomes, slide_folder) if slide_folder else {}
    return outcomes | {s: outcomes[s].model_copy(update={"path": str(moved[s])}) for s in moved}


def why_no_pixels(outcome: Outcome) -> str:
    """For a slide that `open_slide` does not give."""
    if Path(outcome.path).is_file():
        return (
            "The slide's file has changed since it was scored, or cannot be read. Restore it, or "
            "run the command that made this result again."
        )
    return "The slide's file is not found. Say where it is with --slide-folder."


def open_slide(outcome: Outcome, threads: int = 1, direct: bool = False) -> Slide | None:
    """The slide, or None if its file is gone or is no longer the one that was scored.

    `direct` pays only for long reads, since each first checks itself against OpenSlide.
    """
    with suppress(SlideError):
        if is_as_scored(outcome):
            # People see these pixels, so they get the colours that the scanner meant.
            return Slide(outcome.path, mpp=outcome.mpp, threads=threads, icc=True, direct=direct)
    return None


def is_as_scored(outcome: Outcome) -> bool:
    """Whether the slide's file is there, and is still the one that was scored."""
    with suppress(OSError):
        if (path := Path(outcome.path)).is_file():
            return not outcome.inputs or outcome.inputs.fingerprint == fingerprint(path)
    return False


def opened_slide(outcome: Outcome, threads: int = 1) -> AbstractContextManager[Slide | None]:
    """The same for a `with` block and long reads."""
    return open_slide(outcome, threads, direct=True) or nullcontext()
