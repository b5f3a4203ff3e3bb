"""What a model tells a heatmap: its scale, its words for a slide, and its false-alarm rates."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from patchlight.cautions import CautionKind, first_sentence


@dataclass(frozen=True)
class Scale:
    """How to show outputs that are each a number of their own, and not one class among others.

    Attributes:
        slide_values: Each output's value for the slide, in words.
        ends: What a low and a high value mean, such as "lower risk" and "higher risk".
        neutral: For each output, the value that is left unpainted.
        unit: The distance from it that counts as 1 on every slide's colour scale.
    """

    slide_values: Sequence[str]
    ends: Sequence[str]
    neutral: Sequence[float]
    unit: float = 1.0


@dataclass(frozen=True)
class Summary:
    """What a page says of a slide. The first sentence of a caution can stand alone."""

    call: str = ""
    facts: dict[str, str] = field(default_factory=dict)
    cautions: list[str] = field(default_factory=list)

    @property
    def is_undecided(self) -> bool:
        """A scores file holds its cautions as text alone."""
        return first_sentence(CautionKind.UNDECIDED.wording) in self.short_cautions

    @property
    def short_cautions(self) -> list[str]:
        return [first_sentence(caution) for caution in self.cautions]

    def packed(self) -> str:
        parts = {"Prediction": self.call, **self.facts, "Caution": "\n".join(self.cautions)}
        return json.dumps({heading: text for heading, text in parts.items() if text})

    @classmethod
    def unpack(cls, packed: str) -> "Summary":
        facts = json.loads(packed)
        return cls(facts.pop("Prediction", ""), facts, facts.pop("Caution", "").splitlines())


# A lesion whose like more background slides than this show is only a faint candidate.
MOST_FALSE_ALARMS = 0.1
# With fewer, not even the strongest lesion could reach that rate.
FEWEST_SLIDES = 9


@dataclass(frozen=True)
class FalseAlarms:
    """The strongest lesion of each background slide, or 0, and those slides' mean patch count.

    A lesion's strength is the sum of its patches' log-odds.
    """

    strengths: tuple[float, ...]
    patches: float

    @property
    def why_no_rates(self) -> str:
        slides = len(self.strengths)
        why = f"that takes {FEWEST_SLIDES} held-out background slides, and there are {slides}"
        return why if slides < FEWEST_SLIDES else ""

    def rates(self, strengths: NDArray, patches: int) -> NDArray[np.float64] | None:
        """For each strength, the share of background slides of this size that would reach it.

        It is a conformal rank. A larger slide has as many more chances as it is larger, and beyond
        the strongest that was seen, a false lesion is taken to be as much rarer as it is stronger.
        """
        if self.why_no_rates:
            return None
        seen = np.sort(self.strengths)
        as_strong = len(seen) - np.searchsorted(seen, strengths)
        unseen = np.minimum(1, max(seen[-1], 1) / np.maximum(strengths, 1e-9))
        in_larger = 1 - (1 - (as_strong + unseen) / (len(seen) + 1)) ** (patches / self.patches)
        return np.maximum((as_strong + 1) / (len(seen) + 1), in_larger)


def are_candidates(rates: NDArray) -> NDArray[np.bool_]:
    """Which findings are only candidates. A rate of just the limit must survive rounding."""
    return rates > MOST_FALSE_ALARMS + 1e-9


def in_words(rate: float) -> str:
    return f"about 1 in {round(1 / rate):,}" if rate < 0.4 else "most" if rate > 0.6 else "half"
