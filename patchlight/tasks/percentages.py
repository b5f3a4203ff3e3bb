"""Showing a probability beside its threshold, so that a reader sees on which side it lies."""

from patchlight.text import percent

MOST_DECIMALS = 6


def decimals_to_distinguish(probability: float, threshold: float) -> int:
    """The fewest decimals with which the two read differently as percentages."""
    if probability == threshold:
        return 0
    for decimals in range(MOST_DECIMALS):
        if precise_percent(probability, decimals) != precise_percent(threshold, decimals):
            return decimals
    return MOST_DECIMALS


def threshold_percent(threshold: float, decimals: int) -> str:
    """A threshold as a number, also where a probability would read "under 1%" or "over 99%"."""
    if not decimals and not 0.01 <= threshold <= 0.99:
        return f"{100 * threshold:.4g}%"
    return precise_percent(threshold, decimals)


def precise_percent(share: float, decimals: int) -> str:
    return f"{share:.{decimals}%}" if decimals else percent(share)
