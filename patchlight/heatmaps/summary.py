"""What a heatmap takes from a model: its scale, its summary of a slide, and false-alarm rates."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from patchlight.cautions import CautionKind, first_sentence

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
