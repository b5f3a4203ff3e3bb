"""The contact sheet of tissue masks, with the doubtful ones first."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from PIL import Image

from patchlight.heatmaps.html import data_url, jpeg_bytes
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome

MOST_MASKS = 96
THUMBNAIL_PX = 320
UNUSUAL_RATIO = 4.0
MUCH_INK_SHARE = 0.1


@dataclass(frozen=True)
class Mask:
    slide: str
    doubt: str
    url: str
    is_local: bool


def contact_sheet(folder: OutputFolder, outcomes: Iterable[Outcome]) -> tuple[list[Mask], int]:
    """The masks to show, and how many there are in all."""
    tiled = [outcome for outcome in outcomes if _picture(folder, outcome).is_file()]
    usual = median([outcome.patches for outcome in tiled if outcome.patches] or [1])
    masks = []
    for outcome in sorted(tiled, key=lambda outcome: _doubt(outcome, usual))[:MOST_MASKS]:
        with Image.open(_picture(folder, outcome)) as picture:
            picture.thumbnail((THUMBNAIL_PX, THUMBNAIL_PX))
            url = data_url(jpeg_bytes(picture, quality=75))
        masks.append(
            Mask(outcome.slide, _doubt(outcome, usual)[1], url, is_local=not outcome.features_from)
        )
    return masks, len(tiled)


def _picture(folder: OutputFolder, outcome: Outcome) -> Path:
    home = OutputFolder(Path(outcome.features_from).parent) if outcome.features_from else folder
    return home.tissue(outcome.slide)


def _doubt(outcome: Outcome, usual_patches: float) -> tuple[float, str]:
    """A rank, lowest for the most doubtful, and the reason."""
    ratio = (outcome.patches or 0) / usual_patches
    ink, tissue = outcome.ink_mm2 or 0, outcome.tissue_mm2 or 0
    if outcome.status in ("failed", "no_tissue"):
        return 0, "failed" if outcome.status == "failed" else "no tissue found"
    if outcome.damaged_patches:
        return 1, f"{outcome.damaged_patches:,} damaged patches"
    if outcome.patches and not 1 / UNUSUAL_RATIO < ratio < UNUSUAL_RATIO:
        return 2 + min(ratio, 1 / ratio), f"{ratio:.2g} times the usual number of patches"
    if ink > MUCH_INK_SHARE * (ink + tissue):
        return 4 - ink / (ink + tissue), f"{ink:.2g} mm² left out as ink"
    return 5, ""
