"""What a task tells a heatmap. Every command imports the tasks, so this imports no library."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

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
