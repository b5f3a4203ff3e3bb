"""A slide's row of the label table."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class LabelRow:
    """One slide's row.

    Attributes:
        label: Its cells in the target's columns as one text, if they hold enough to learn from.
        has_patient: Whether its patient is known. If not, `patient` is the slide's name.
        number: The row's number in the file.
        place: The row's index in the table, once that has a row for each slide.
        unselected_by: What excludes the row, such as --where, if not the table itself.
        cells: Its values in the columns that are used, after any recoding. None is unknown.
        written: The same cells as the table has them.
    """

    slide: str
    patient: str
    label: str | None = None
    mpp: float | None = None
    exclude: bool = False
    site: str | None = None
    fold: str | None = None
    has_patient: bool = True
    number: int = field(default=0, compare=False)
    place: int = field(default=0, compare=False)
    unselected_by: str = ""
    cells: dict[str, str | None] = field(default_factory=dict)
    written: dict[str, str] = field(default_factory=dict, compare=False)
