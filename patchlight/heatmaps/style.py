"""How overlays look. This imports little, because `export --help` shows its defaults."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

from patchlight.errors import InputError

OPACITY = 0.4
# The legend's name for tissue that no patch covers, and for ink.
UNSCORED = "not scored"
SMALLEST_PX = 100
LARGEST_PX = 8000
# So many lesions have their number beside them in a picture.
MOST_NUMBERED = 10
# The colours of annotations. The heatmap uses none of them.
BACKGROUND_COLOUR = "#0033cc"
_LESION_COLOURS = ("#d50000", "#ff7700", "#7a00cc", "#00707a", "#8a4b00", "#d1008f")


def class_colours(classes: Sequence[str], background: str | None) -> dict[str, str]:
    """The colour in which each class is annotated, in the viewer, in QuPath and in figures."""
    lesions = [name for name in classes if name != background]
    colours = dict(zip(lesions, cycle(_LESION_COLOURS), strict=False))
    if background:
        colours[background] = BACKGROUND_COLOUR
    return colours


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
