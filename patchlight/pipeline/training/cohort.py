"""The labelled slides that a model is trained on, and their classes."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from patchlight.errors import InputError
from patchlight.pipeline.cohort.labels import LabelRow, Labels
from patchlight.pipeline.text import count, listing, same_text

MOST_CLASSES = 100
_NEGATIVE = re.compile(
    r"(normal|benign|negative|neg|healthy|control|none|no|non|not|absent|false|wt|wild.?type|"
    r"low|mss|pmmr|0|-)($|[\s_-].*)|non.+|.+(-|[\s_-]neg(ative)?)",
    re.IGNORECASE,
)
_POSITIVE = re.compile(r"tumou?r|cancer|malignant|positive|pos|yes|true|1|.*\+", re.IGNORECASE)


@dataclass(frozen=True)
class Cohort:
    """Of two classes, the positive one is last. Of more, `positive` may be None."""

    rows: dict[str, LabelRow]
    classes: tuple[str, ...]
    positive: str | None

    def number(self, slide: str) -> int:
        return self.classes.index(str(self.rows[slide].label))

    def patients(self, slides: Iterable[str]) -> list[list[str]]:
        by_patient = defaultdict(list)
        for slide in sorted(slides):
            by_patient[self.rows[slide].patient].append(slide)
        return list(by_patient.values())

    def bags(self, slides: Iterable[str]) -> list[list[str]]:
        """A patient's slides are one bag, unless their labels differ."""
        bags = []
        for own in self.patients(slides):
            is_one_bag = len({self.rows[slide].label for slide in own}) == 1
            bags += [own] if is_one_bag else [[slide] for slide in own]
        return bags

    def patient_counts(self) -> Counter[str]:
        return Counter(
            label for _, label in {(r.patient, str(r.label)) for r in self.rows.values()}
        )

    def describe(self) -> str:
        patients = self.patient_counts()
        classes = listing((f"{patients[name]:,} {name}" for name in self.classes), 20)
        drawn = f"The positive class is '{self.positive}'"
        if self.positive is None:
            background = background_class(self.classes)
            other = f" other than '{background}'" if background else ""
            drawn = f"Each heatmap shows its slide's likeliest class{other}"
        return (
            f"{count(len(self.rows), 'labelled slide')} of "
            f"{count(len(self.patients(self.rows)), 'patient')} ({classes}). "
            f"{drawn}; --positive chooses another."
        )


def build_cohort(labels: Labels, usable: Collection[str], positive: str | None) -> Cohort:
    rows = {
        slide: row
        for slide, row in sorted(labels.rows.items())
        if slide in usable and row.label is not None and not row.exclude
    }
    sizes = Counter(str(row.label) for row in rows.values())
    if not 2 <= len(sizes) <= MOST_CLASSES:
        raise InputError(
            f"The usable slides have {count(len(sizes), 'class')} in the column '{labels.target}' "
            f"({listing(sizes) or 'none has a label'}). Training needs 2 to {MOST_CLASSES}: check "
            "the table, or name another column with --target."
        )
    classes = sorted(sizes)
    if positive is not None:
        positive = find_class(positive, classes)
    if len(classes) == 2:
        positive = positive or _likely_positive(sizes)
        classes.sort(key=lambda name: name == positive)
    return Cohort(rows, tuple(classes), positive)


def find_class(name: str, classes: Collection[str]) -> str:
    for known in classes:
        if same_text(known) == same_text(name):
            return known
    raise InputError(f"--positive is '{name}', but the classes are {listing(classes, 20)}.")


def background_class(classes: Iterable[str]) -> str | None:
    """The one class, if there is one, whose name says that nothing was found."""
    found = [name for name in classes if _NEGATIVE.fullmatch(name)]
    return found[0] if len(found) == 1 else None


def _likely_positive(sizes: Counter[str]) -> str:
    """By the names if they tell, and otherwise the rarer class."""
    background = background_class(sizes)
    return max(sizes, key=lambda c: (c != background, bool(_POSITIVE.fullmatch(c)), -sizes[c], c))
