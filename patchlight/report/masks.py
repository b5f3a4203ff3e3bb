"""The contact sheet of tissue masks, with the masks that most need a look first."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import NamedTuple

from PIL import Image

from patchlight.atomic import write_text
from patchlight.cautions import Caution, CautionKind
from patchlight.cohort.cohort import without_paths
from patchlight.heatmaps.html import data_url, jpeg_bytes, templates
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome, read_outcomes, tissue_cautions

# The most masks in a report, and on the contact sheet's own page.
MOST_MASKS = 96
MOST_ON_THE_SHEET = 1000
THUMBNAIL_PX = 320
# A slide is pointed out if it has this many times more or fewer patches than the median slide.
UNUSUAL_RATIO = 4.0


@dataclass(frozen=True)
class Mask:
    """One picture on the sheet.

    Attributes:
        concerns: The reasons to check the mask, if there are any.
        url: The thumbnail as a data URL.
        is_local: Whether the full-size picture is in this folder, and so can be linked.
    """

    slide: str
    concerns: str
    url: str
    is_local: bool


class _Concern(NamedTuple):
    """How much a mask needs a look, and why."""

    severity: float
    reasons: str


def write_contact_sheet(folder: OutputFolder) -> None:
    masks, total = contact_sheet(folder, read_outcomes(folder).values(), MOST_ON_THE_SHEET)
    page = templates(__package__).get_template("tissue.html")
    write_text(folder.contact_sheet, page.render(masks=masks, mask_count=total))


def contact_sheet(
    folder: OutputFolder, outcomes: Collection[Outcome], most: int = MOST_MASKS
) -> tuple[list[Mask], int]:
    """The masks to show, and how many there are in all."""
    tiled = [outcome for outcome in outcomes if _belongs_on_sheet(folder, outcome)]
    patch_counts = [outcome.patches for outcome in tiled if outcome.patches]
    usual_patches = median(patch_counts) if patch_counts else 1
    cautions = tissue_cautions(outcomes)
    concerns = {
        outcome.slide: _concern(outcome, usual_patches, cautions.get(outcome.slide, []))
        for outcome in tiled
    }
    tiled.sort(key=lambda outcome: concerns[outcome.slide].severity, reverse=True)
    masks = [
        Mask(
            slide=outcome.slide,
            concerns=concerns[outcome.slide].reasons,
            url=_thumbnail(_picture(folder, outcome)),
            is_local=not outcome.features_from,
        )
        for outcome in tiled[:most]
    ]
    return masks, len(tiled)


def _belongs_on_sheet(folder: OutputFolder, outcome: Outcome) -> bool:
    if outcome.status == "failed" and outcome.path:
        return True
    return _picture(folder, outcome).is_file()


def _thumbnail(path: Path) -> str:
    """A data URL of the picture. Empty for a slide that failed before its mask was drawn."""
    if not path.is_file():
        return ""
    with Image.open(path) as picture:
        # With no gap, the JPEG is decoded at the smallest scale that is large enough.
        picture.thumbnail((THUMBNAIL_PX, THUMBNAIL_PX), reducing_gap=1)
        return data_url(jpeg_bytes(picture, quality=75))


def _picture(folder: OutputFolder, outcome: Outcome) -> Path:
    home = OutputFolder(Path(outcome.features_from).parent) if outcome.features_from else folder
    return home.tissue(outcome.slide)


def _concern(outcome: Outcome, usual_patches: float, cautions: list[Caution]) -> _Concern:
    reasons = list(outcome.notes)
    # An enlarged scan says nothing about its mask, and often a whole cohort is enlarged.
    reasons += [each.first_sentence for each in cautions if each.kind != CautionKind.ENLARGED]
    if outcome.status == "failed":
        failure = f"It failed. {without_paths(outcome.reason)}"
        return _Concern(math.inf, " ".join([failure, *reasons]))
    if outcome.status == "no_tissue":
        return _Concern(math.inf, " ".join(["No tissue is found.", *reasons]))

    if outcome.damaged_patches:
        reasons.append(f"It has {outcome.damaged_patches:,} damaged patches.")
    if outcome.patches:
        ratio = outcome.patches / usual_patches
        if not 1 / UNUSUAL_RATIO < ratio < UNUSUAL_RATIO:
            reasons.append(f"It has {ratio:.2g} times the usual number of patches.")
    lost_share = outcome.blurred_share or 0
    if outcome.ink_mm2:
        lost_share += outcome.ink_mm2 / (outcome.ink_mm2 + (outcome.tissue_mm2 or 0))
    return _Concern(len(reasons) + lost_share, " ".join(reasons))
