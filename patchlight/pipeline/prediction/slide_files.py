"""Going back to a slide's file for pixels at full resolution."""

from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from patchlight.cohort.discovery import find_slides, fingerprint
from patchlight.errors import SlideError
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome, read_outcomes
from patchlight.tiling.slide import Slide


def located_outcomes(folder: OutputFolder, slide_folder: Path | None) -> dict[str, Outcome]:
    """The folder's outcomes, with the paths of slides that have moved to `slide_folder`."""
    moved = find_slides(slide_folder) if slide_folder else {}
    return {
        name: outcome.model_copy(update={"path": str(moved.get(name, outcome.path))})
        for name, outcome in read_outcomes(folder).items()
    }


def open_slide(outcome: Outcome, threads: int = 1, direct: bool = False) -> Slide | None:
    """The slide, or None if its file is gone or is no longer the one that was scored.

    `direct` pays only for long reads, since each first checks itself against OpenSlide.
    """
    with suppress(OSError, SlideError):
        path = Path(outcome.path)
        if path.is_file() and (
            not outcome.inputs or outcome.inputs.fingerprint == fingerprint(path)
        ):
            # People see these pixels, so they get the colours that the scanner meant.
            return Slide(path, mpp=outcome.mpp, threads=threads, icc=True, direct=direct)
    return None


def opened_slide(outcome: Outcome, threads: int = 1) -> AbstractContextManager[Slide | None]:
    """The same for a `with` block and long reads."""
    return open_slide(outcome, threads, direct=True) or nullcontext()
