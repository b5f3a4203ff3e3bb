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


def precise_percent(share: float, decimals: int) -> str:
    return f"{share:.{decimals}%}" if decimals else percent(share)
