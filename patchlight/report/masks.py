"""The contact sheet of tissue masks, with the doubtful ones first."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from PIL import Image

from patchlight.atomic import write_text
from patchlight.cautions import CautionKind
from patchlight.cohort.cohort import without_paths
from patchlight.heatmaps.html import data_url, jpeg_bytes, templates
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome, read_outcomes, tissue_cautions

MOST_MASKS = 96
THUMBNAIL_PX = 320
UNUSUAL_RATIO = 4.0
MOST_ON_THE_SHEET = 1000


@dataclass(frozen=True)
class Mask:
    slide: str
    doubt: str
    url: str
    is_local: bool


def write_contact_sheet(folder: OutputFolder) -> None:
    masks, total = contact_sheet(folder, read_outcomes(folder).values(), MOST_ON_THE_SHEET)
    page = templates(__package__).get_template("tissue.html")
    write_text(folder.contact_sheet, page.render(masks=masks, mask_count=total))


def contact_sheet(
    folder: OutputFolder, outcomes: Collection[Outcome], most: int = MOST_MASKS
) -> tuple[list[Mask], int]:
    """The masks to show, and how many there are in all."""
    tiled = [
        o for o in outcomes if (o.status == "failed" and o.path) or _picture(folder, o).is_file()
    ]
    usual = median([slide.patches for slide in tiled if slide.patches] or [1])
    cautions, ranked = tissue_cautions(outcomes), {}
    for slide in tiled:
        # An enlarged scan says nothing of its mask, and is often true of a whole cohort.
        of_mask = [c for c in cautions.get(slide.slide, ()) if c.kind != CautionKind.ENLARGED]
        remarks = [*slide.notes, *(caution.first_sentence for caution in of_mask)]
        ranked[slide.slide] = _doubt(slide, usual, remarks)
    masks = []
    for outcome in sorted(tiled, key=lambda outcome: ranked[outcome.slide])[:most]:
        url = _thumbnail(_picture(folder, outcome))
        masks.append(
            Mask(outcome.slide, ranked[outcome.slide][1], url, is_local=not outcome.features_from)
        )
    return masks, len(tiled)


def _thumbnail(path: Path) -> str:
    """Nothing, for a slide that failed before it could be drawn."""
    if not path.is_file():
        return ""
    with Image.open(path) as picture:
        picture.draft("RGB", (THUMBNAIL_PX, THUMBNAIL_PX))
        picture.thumbnail((THUMBNAIL_PX, THUMBNAIL_PX))
        return data_url(jpeg_bytes(picture, quality=75))


def _picture(folder: OutputFolder, outcome: Outcome) -> Path:
    home = OutputFolder(Path(outcome.features_from).parent) if outcome.features_from else folder
    return home.tissue(outcome.slide)


def _doubt(outcome: Outcome, usual_patches: float, sentences: list[str]) -> tuple[float, str]:
    """A rank, lowest for the most doubtful, and the reasons."""
    if outcome.status in ("failed", "no_tissue"):
        what = (
            f"It failed. {without_paths(outcome.reason)}"
            if outcome.status == "failed"
            else "No tissue is found."
        )
        return -math.inf, " ".join([what, *sentences])
    reasons, ratio = list(sentences), (outcome.patches or 0) / usual_patches
    if outcome.damaged_patches:
        reasons.append(f"It has {outcome.damaged_patches:,} damaged patches.")
    if outcome.patches and not 1 / UNUSUAL_RATIO < ratio < UNUSUAL_RATIO:
        reasons.append(f"It has {ratio:.2g} times the usual number of patches.")
    ink, tissue = outcome.ink_mm2 or 0, outcome.tissue_mm2 or 0
    lost = (outcome.blurred_share or 0) + ink / (ink + tissue or 1)
    return -len(reasons) - lost, " ".join(reasons)
