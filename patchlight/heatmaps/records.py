"""The stored form of a slide's findings, from which tables and exports take their columns.

A finding is a set of hot patches that touch. It is a lesion, unless normal slides often have one
as strong; then it is a candidate. This module imports only pydantic, so that reading a stored
prediction needs no image library.
"""

from pydantic import BaseModel, ConfigDict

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

    @property
    def listed_candidates(self) -> tuple[LesionRecord, ...]:
        return self.largest[self.lesions :]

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
