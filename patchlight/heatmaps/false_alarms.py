"""How often a slide with no lesion shows a finding, as held-out background slides tell."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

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


def are_faint(rates: NDArray) -> NDArray[np.bool_]:
    """Which findings are only candidates. A rate of just the limit must survive rounding."""
    return rates > MOST_FALSE_ALARMS + 1e-9


def in_words(rate: float) -> str:
    return f"about 1 in {round(1 / rate):,}" if rate < 0.4 else "most" if rate > 0.6 else "half"
