"""How overlays look. This imports little, because `export --help` shows its defaults."""

from dataclasses import dataclass

from patchlight.errors import InputError

OPACITY = 0.4
# The legend's name for tissue that no patch covers, and for ink.
UNSCORED = "not scored"
SMALLEST_PX = 100
LARGEST_PX = 8000


@dataclass(frozen=True)
class OverlayStyle:
    """How the PNG looks: the slide's longer side, and whether the bare slide is on its left."""

    size_px: int = 2000
    opacity: float = OPACITY
    side_by_side: bool = False

    def __post_init__(self) -> None:
        if not SMALLEST_PX <= self.size_px <= LARGEST_PX:
            raise InputError(
                f"--size is {self.size_px}. Give {SMALLEST_PX} to {LARGEST_PX} pixels, or use "
                "'--to ome-tiff' for a larger picture."
            )
        if not 0 <= self.opacity <= 1:
            raise InputError(f"--opacity is {self.opacity:g}. Give a share from 0 to 1.")
