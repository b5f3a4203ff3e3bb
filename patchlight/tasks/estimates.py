"""Measures and differences as text."""

from typing import NamedTuple

from patchlight.store.metrics import Adjusted, Difference, Performance


class Estimate(NamedTuple):
    """A value and its interval as text, which together read "0.912 (0.850 to 0.951)"."""

    value: str
    interval: str = ""

    def __str__(self) -> str:
        return f"{self.value} ({self.interval})" if self.interval else self.value


def estimate(measured: Performance | Adjusted, key: str, lead: str = "") -> Estimate:
    if (value := measured.measures.get(key)) is None:
        return Estimate("not defined" if key in measured.measures else "")
    if key.endswith("_p"):
        return Estimate(p_text(value))
    text = "{:.2g}".format if 0 < abs(value) < 0.002 else _number_text
    bounds = " to ".join(map(text, measured.intervals.get(key, ())))
    return Estimate(text(value), bounds and lead + bounds)


def paired_estimate(paired: Difference) -> Estimate:
    value = "+" * (paired.difference >= 0) + _number_text(paired.difference)
    return Estimate(value, " to ".join(map(_number_text, paired.interval)))


def p_text(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"


def _number_text(value: float) -> str:
    """Three decimals, or as many fewer as a value in its own units needs."""
    return f"{value:,.{0 if abs(value) >= 1000 else 1 if abs(value) >= 100 else 3}f}"
