"""What a TCGA barcode, such as TCGA-3C-AALI-01Z-00-DX1, says of a slide."""

import re
from collections import defaultdict
from collections.abc import Sequence

from patchlight.class_names import named_background, names_a_lesion
from patchlight.cohort.rows import LabelRow

# --where knows this column although no table has it.
SAMPLE_COLUMN = "tcga_sample"
_BARCODE = re.compile(r"(TCGA-\w{2}-\w{4})(?:-(\d\d).*)?", re.IGNORECASE)
_SITE = re.compile(r"TCGA[-_.](\w{2})[-_.]\w{4}", re.IGNORECASE)
# The sample's number is 01 to 09 for a tumour, and 10 to 19 for normal tissue.
_SAMPLES = {"0": "tumor", "1": "normal"}


def barcode_patient(slide: str) -> str | None:
    """The patient whom a TCGA slide's name begins with."""
    return match[1].upper() if (match := _BARCODE.fullmatch(slide)) else None


def barcode_site(name: str) -> str | None:
    """The tissue source site in the barcode of a slide or patient."""
    return match[1].upper() if (match := _SITE.search(name)) else None


def barcode_sample(slide: str) -> str:
    """'tumor' or 'normal', or nothing if the name does not say."""
    match = _BARCODE.fullmatch(slide)
    return _SAMPLES.get(match[2][0], "") if match and match[2] else ""


def normal_with_cancer_label(
    rows: Sequence[LabelRow], target: str | None, is_survival: bool
) -> list[str]:
    """Those of the labelled slides that show normal tissue, and have a label of the tumour's.

    A study of tumour against normal tissue gives them a label of their own, and one of normal
    tissue alone has no tumour slides.
    """
    of_label = defaultdict(list)
    for row in rows:
        of_label[str(row.label)].append(row)
    if not any(barcode_sample(row.slide) == "tumor" for row in rows):
        return []
    are_classes = 2 * len(of_label) <= len(rows)
    background = named_background(of_label, target)
    slides = []
    for label, alike in of_label.items():
        normal = [row for row in alike if barcode_sample(row.slide) == "normal"]
        # A label that a single patient has, such as a score, is that patient's own.
        is_shared = are_classes or len({row.patient for row in normal}) > 1
        is_of_normal = is_shared and 2 * len(normal) > len(alike) and not names_a_lesion(label)
        if is_survival or not (is_of_normal or label == background):
            slides += [row.slide for row in normal]
    return slides
