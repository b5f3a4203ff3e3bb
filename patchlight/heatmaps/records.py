"""What is stored of a slide's heatmap: its scale, summary, findings and false-alarm rates.

A finding is a set of hot patches that touch. It is a lesion if it carries the slide's prediction,
or if normal slides seldom have one as strong. Otherwise it is a candidate. This module imports only
pydantic, so that reading a stored prediction needs no image library.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel, ConfigDict

from patchlight.cautions import CautionKind, first_sentence
from patchlight.text import count

HOT_PROBABILITY = 0.5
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

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True, defer_build=True)

    of_class: str
    area_mm2: float | None = None
    diameter_mm: float | None = None
    peak_probability: float
    patches: int
    x: int
    """Its peak, in level-0 pixels. Unless patches overlap, the centre of its likeliest patch."""
    y: int
    false_alarm_rate: float | None = None
    """The share of normal slides that would show one as strong, if that is known."""
    carries_prediction: bool = False
    """Whether the slide's prediction rests on it. It is then a lesion, whatever its rate."""

    @property
    def is_rare(self) -> bool:
        """Whether normal slides are known to seldom show one as strong."""
        return self.false_alarm_rate is not None and bool(are_rare(self.false_alarm_rate))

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

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True, defer_build=True)

    lesions: int
    """The number of lesions, including any that are not listed."""
    positive_share: float
    """The share of the scored tissue that is hot, in lesions and candidates together."""
    largest: tuple[LesionRecord, ...]
    """The listed findings: the lesions first, and then the strongest candidates."""
    unsure_patches: int = 0
    """The number of patches whose probability is near a half."""
    candidates: int = 0
    """The number of candidates, including any that are not listed."""
    positive_mm2: float | None = None
    """The area of the hot tissue, if the slide's scale is known."""
    predicted_class: str | None = None
    """The slide's prediction, if it is a class that has lesions."""
    why_no_rates: str | None = None
    """Why the findings have no false-alarm rates, or empty. None in records before 0.4.0."""
    explains_little: bool = False
    """Whether most of the prediction comes from the slide's mean feature, and not from its map."""

    @property
    def is_of_earlier_release(self) -> bool:
        return self.why_no_rates is None

    @property
    def listed_lesions(self) -> tuple[LesionRecord, ...]:
        return self.largest[: self.lesions]

    @property
    def has_rates(self) -> bool:
        return any(finding.false_alarm_rate is not None for finding in self.largest)

    @property
    def raises_alarm(self) -> bool:
        """Whether the map itself marks the slide, which is what the check of the map counts.

        That takes a finding that is rare in normal slides or, with no rates, any lesion.
        """
        if self.has_rates:
            return any(finding.is_rare for finding in self.largest)
        return self.lesions > 0

    def describe(self) -> str:
        """How many findings there are and how large they are, in words."""
        if not self.lesions and not self.candidates:
            return f"No lesion: the map is nowhere over {HOT_PROBABILITY:.0%}."
        share = f"{100 * self.positive_share:.3g}%"
        if self.positive_share < 1e-4:
            share = "under 0.01%"
        candidates = count(self.candidates, "candidate")
        if not self.lesions:
            return f"{candidates}, in {share} of the tissue, but none stands out as a lesion."
        found = count(self.lesions, "lesion")
        if self.candidates:
            found += f" and {candidates}"
        text = f"{found}, in {share} of the tissue."
        longest_mm = max(lesion.diameter_mm or 0 for lesion in self.listed_lesions)
        if longest_mm:
            text += f" Longest diameter {longest_mm:.2f} mm."
        return text

    def describe_risk(self) -> str:
        """What the prediction rests on, and how often normal slides show the like, in words."""
        # These are listed first, so their count is the last one's number.
        carrying = [lesion for lesion in self.largest if lesion.carries_prediction]
        sentences = []
        if carrying:
            sentences.append(f"{self._subject} rests on {_first_lesions(len(carrying))}.")
        elif self.predicted_class:
            sentences.append(
                f"The prediction of {self.predicted_class} rests on signs too weak to outline."
            )
        if self.largest:
            sentences.append(self._describe_rate(carrying or self.largest))
        if carrying and self.has_rates and not any(lesion.is_rare for lesion in carrying):
            sentences.append(
                f"So {self._subject.lower()} rests on something that normal slides often show."
            )
        if self.candidates and not self.lesions:
            sentences.append("That does not clear this slide.")
        return " ".join(sentences)

    def describe_all(self) -> str:
        return f"{self.describe()} {self.describe_risk()}".strip()

    def describe_one(self, finding: LesionRecord) -> str:
        rate = self._describe_rate([finding])
        return f"{self._subject} rests on it. {rate}" if finding.carries_prediction else rate

    @property
    def _subject(self) -> str:
        return "The map's part of the prediction" if self.explains_little else "The prediction"

    def _describe_rate(self, findings: Sequence[LesionRecord]) -> str:
        rates = [one.false_alarm_rate for one in findings if one.false_alarm_rate is not None]
        if rates:
            which = "as strong" if len(findings) == 1 else "like the strongest"
            return f"A finding {which} occurs in {in_words(min(rates))} normal slides."
        why = self.why_no_rates or "it was not measured for this model"
        return f"How often normal slides show such a finding is unknown, because {why}."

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


def _first_lesions(number: int) -> str:
    if number == 1:
        return "lesion 1"
    return "lesions 1 and 2" if number == 2 else f"lesions 1 to {number}"


def _greatest(sizes: list[float | None]) -> float | None:
    known = [size for size in sizes if size is not None]
    if len(known) < len(sizes):
        return None
    return max(known, default=0)


# A finding is rare if at most this share of background slides have one as strong.
MOST_FALSE_ALARMS = 0.1
# With fewer background slides, not even the strongest finding could get a rate that low.
FEWEST_SLIDES = 9
# No rate is given for a slide that is over this many times the size of the largest measured one.
MOST_TIMES_LARGER = 4
# Earlier models stored only their slides' mean size. The largest is taken for this many times that.
_LARGEST_OVER_MEAN = 2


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
    def has_bad_map(self) -> bool:
        """Whether the model's maps have failed their check."""
        return first_sentence(CautionKind.BAD_MAP.wording) in self.short_cautions

    @property
    def map_explains_little(self) -> bool:
        return first_sentence(CautionKind.MAP_EXPLAINS_LITTLE.wording) in self.short_cautions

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
        patches: The slides' mean size, in patches that would not overlap.
        most_patches: The size of the largest. None in models of format 3 or before.
    """

    strengths: tuple[float, ...]
    patches: float
    most_patches: float | None = None

    @property
    def why_no_rates(self) -> str:
        """Why no rates can be given, or an empty string if they can."""
        slides = len(self.strengths)
        if slides >= FEWEST_SLIDES:
            return ""
        return f"that takes {FEWEST_SLIDES} held-out background slides, and there are {slides}"

    def why_too_large(self, patches: float) -> str:
        """Why the rates say nothing of a slide of this size, or an empty string if they do."""
        largest = self.most_patches or _LARGEST_OVER_MEAN * self.patches
        if patches <= MOST_TIMES_LARGER * largest:
            return ""
        return (
            f"this slide has {patches / self.patches:,.0f} times the tissue of the normal slides "
            "on which that was measured"
        )

    def rates(self, strengths: NDArray, patches: float) -> NDArray[np.float64] | None:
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


def are_rare(rates: ArrayLike) -> NDArray[np.bool_]:
    """Which false-alarm rates make a finding a lesion. One at the limit does, despite rounding."""
    return np.less_equal(rates, MOST_FALSE_ALARMS + 1e-9)


def in_words(rate: float) -> str:
    """A share of slides, such as "about 1 in 20"."""
    if rate >= 0.95:
        return "nearly all"
    if rate >= 0.4:
        return f"about {round(10 * rate)} in 10"
    # Rounding must not make a rate that is over the limit read as the limit.
    slides = round(1 / rate)
    if not are_rare(rate):
        slides = min(slides, round(1 / MOST_FALSE_ALARMS) - 1)
    return f"about 1 in {slides:,}"
