"""What is stored of a slide's heatmap: its scale, summary, findings and false-alarm rates.

A finding is a set of hot patches that touch. It is a lesion, unless normal slides often have one
as strong; then it is a candidate. This module imports only pydantic, so that reading a stored
prediction needs no image library.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from patchlight.cautions import CautionKind, first_sentence

# The measurements of one finding in GeoJSON and DICOM, in their order there.
MEASUREMENTS = ("area_mm2", "diameter_mm", "peak_probability", "patches", "false_alarm_rate")
MEASUREMENT_DECIMALS = 6
# The columns of predictions.csv that `FindingsRecord.cells` fills, in their order there.
FINDINGS_COLUMNS = (
    "lesions",
    "positive_share",
    "largest_area_mm2",
    "longest_diameter_mm",
    "positive_mm2",
    "candidates",
)


class LesionRecord(BaseModel):
    """Hot patches that touch: a lesion or a candidate, and a row of lesions.csv."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    of_class: str
    area_mm2: float | None = None
    diameter_mm: float | None = None
    peak_probability: float
    patches: int
    x: int
    """The centre of its likeliest patch, in level-0 pixels."""
    y: int
    false_alarm_rate: float | None = None
    """The share of normal slides that would show one as strong, if that was measured."""

    def measurements(self) -> dict[str, float]:
        """The known measurements, rounded. A slide of unknown scale has no sizes."""
        known = {}
        for name in MEASUREMENTS:
            value = getattr(self, name)
            if value is not None:
                known[name] = round(value, MEASUREMENT_DECIMALS)
        return known

    def stored(self) -> "LesionRecord":
        """The record as it is stored: rounded, and without the fields of a subclass."""
        fields = {name: getattr(self, name) for name in LesionRecord.model_fields}
        return LesionRecord.model_validate(fields | self.measurements())


class FindingsRecord(BaseModel):
    """The totals of a slide's findings, and the findings that are listed."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    lesions: int
    """The number of lesions, including any that are not listed."""
    positive_share: float
    """The share of the scored tissue that is hot, in lesions and candidates together."""
    largest: tuple[LesionRecord, ...]
    """The listed findings: the largest lesions first, and then the strongest candidates."""
    unsure_patches: int = 0
    """The number of patches whose probability is near a half."""
    candidates: int = 0
    """The number of candidates, including any that are not listed."""
    positive_mm2: float | None = None
    """The area of the hot tissue, if the slide's scale is known."""

    @property
    def listed_lesions(self) -> tuple[LesionRecord, ...]:
        return self.largest[: self.lesions]

    def totals(self) -> dict[str, object]:
        """The numbers of lesions and candidates and the amount of hot tissue, by exported name."""
        return self.model_dump(include=set(FINDINGS_COLUMNS))

    def cells(self) -> dict[str, object]:
        """The slide's cells in predictions.csv. With no lesion, the greatest sizes are 0."""
        lesions = self.listed_lesions
        return {
            **self.totals(),
            "largest_area_mm2": _greatest([lesion.area_mm2 for lesion in lesions]),
            "longest_diameter_mm": _greatest([lesion.diameter_mm for lesion in lesions]),
        }


def _greatest(sizes: list[float | None]) -> float | None:
    known = [size for size in sizes if size is not None]
    if len(known) < len(sizes):
        return None
    return max(known, default=0)


# A finding is only a candidate if more than this share of background slides have one as strong.
MOST_FALSE_ALARMS = 0.1
# With fewer background slides, not even the strongest finding could get a rate that low.
FEWEST_SLIDES = 9


@dataclass(frozen=True)
class Scale:
    """How to show outputs that are each a number of their own, and not one class among others.

    Attributes:
        slide_values: Each output's value for the slide, in words.
        ends: What a low and a high value mean, such as "lower risk" and "higher risk".
        neutral: For each output, the value that is left uncoloured.
        unit: The distance from the neutral value that counts as 1 on every slide's colour scale.
    """

    slide_values: Sequence[str]
    ends: Sequence[str]
    neutral: Sequence[float]
    unit: float = 1.0


@dataclass(frozen=True)
class Summary:
    """The text about a slide on its page.

    Attributes:
        prediction: The prediction in words.
        facts: Further texts, by their headings.
        cautions: The first sentence of each can be used alone.
    """

    prediction: str = ""
    facts: dict[str, str] = field(default_factory=dict)
    cautions: list[str] = field(default_factory=list)

    @property
    def is_undecided(self) -> bool:
        """Whether the prediction is undecided. A scores file keeps only the cautions' text."""
        return first_sentence(CautionKind.UNDECIDED.wording) in self.short_cautions

    @property
    def short_cautions(self) -> list[str]:
        return [first_sentence(caution) for caution in self.cautions]

    def packed(self) -> str:
        parts = {"Prediction": self.prediction, **self.facts, "Caution": "\n".join(self.cautions)}
        return json.dumps({heading: text for heading, text in parts.items() if text})

    @classmethod
    def unpack(cls, packed: str) -> "Summary":
        facts = json.loads(packed)
        prediction = facts.pop("Prediction", "")
        cautions = facts.pop("Caution", "").splitlines()
        return cls(prediction, facts, cautions)


@dataclass(frozen=True)
class FalseAlarms:
    """What the model finds in held-out background slides.

    Attributes:
        strengths: For each slide, the strength of its strongest finding, or 0. A finding's
            strength is the sum of its patches' log-odds.
        patches: The slides' mean number of patches.
    """

    strengths: tuple[float, ...]
    patches: float

    @property
    def why_no_rates(self) -> str:
        """Why no rates can be given, or an empty string if they can."""
        slides = len(self.strengths)
        if slides >= FEWEST_SLIDES:
            return ""
        return f"that takes {FEWEST_SLIDES} held-out background slides, and there are {slides}"

    def rates(self, strengths: NDArray, patches: int) -> NDArray[np.float64] | None:
        """For each strength, the share of background slides of this size that would reach it.

        The rate is a conformal p-value. A larger slide has proportionally more chances of a false
        alarm, so its rate is raised. For that, false alarms that are stronger than any seen are
        taken to be rarer in proportion to their strength.
        """
        if self.why_no_rates:
            return None
        seen = np.sort(self.strengths)
        as_strong = len(seen) - np.searchsorted(seen, strengths)
        conformal = (as_strong + 1) / (len(seen) + 1)
        unseen = np.minimum(1, max(seen[-1], 1) / np.maximum(strengths, 1e-9))
        in_usual_slide = (as_strong + unseen) / (len(seen) + 1)
        in_this_slide = 1 - (1 - in_usual_slide) ** (patches / self.patches)
        return np.maximum(conformal, in_this_slide)


def are_candidates(rates: NDArray) -> NDArray[np.bool_]:
    """Which findings are only candidates. A rate at the limit is a lesion, despite rounding."""
    return rates > MOST_FALSE_ALARMS + 1e-9


def in_words(rate: float) -> str:
    """A share of slides, such as "about 1 in 20"."""
    if rate < 0.4:
        return f"about 1 in {round(1 / rate):,}"
    return "most" if rate > 0.6 else "half"
