"""The labelled slides that a model is trained on, and their classes."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal

from patchlight.errors import InputError
from patchlight.pipeline.cohort.labels import LabelRow, Labels
from patchlight.pipeline.text import count, listing, same_text
from patchlight.pipeline.training.background import NO_BACKGROUND, likely_background

MOST_CLASSES = 100
_NEGATIVE = re.compile(
    r"(normal|benign|negative|neg|healthy|control|none|no|non|not|absent|false|wt|wild.?type|"
    r"low|mss|pmmr|0|-)($|[\s_-].*)|non.+|.+(-|[\s_-]neg(ative)?)",
    re.IGNORECASE,
)
_POSITIVE = re.compile(r"tumou?r|cancer|malignant|positive|pos|yes|true|1|.*\+", re.IGNORECASE)


@dataclass(frozen=True)
class Cohort:
    """Of two classes, the positive one is last. Of more, `positive` may be None.

    `background` is the class whose slides hold no positive patch, if there is one.
    """

    rows: dict[str, LabelRow]
    classes: tuple[str, ...]
    positive: str | None
    background: str | None

    def number(self, slide: str) -> int:
        return self.classes.index(str(self.rows[slide].label))

    def numbers(self, bags: Iterable[list[str]]) -> list[int]:
        """Each bag's class, which all of its slides share."""
        return [self.number(bag[0]) for bag in bags]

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
            other = f" other than '{self.background}'" if self.background else ""
            drawn = f"Each heatmap shows its slide's likeliest class{other}"
        return (
            f"{count(len(self.rows), 'labelled slide')} of "
            f"{count(len(self.patients(self.rows)), 'patient')} ({classes}). "
            f"{drawn}; --positive chooses another."
        )

    def describe_background(self) -> str:
        if self.background:
            return (
                f"The background is '{self.background}': its slides are taken to hold no positive "
                f"patch. If they do, give --background {NO_BACKGROUND}."
            )
        return (
            "No class is taken for background, so heatmaps show scores, and no probabilities or "
            "lesions. If one class's slides hold no lesion, name it with --background."
        )


def build_cohort(
    labels: Labels,
    usable: Collection[str],
    positive: str | None,
    background: str | Literal[False] | None = None,
) -> Cohort:
    """`positive` and `background` are as the options give them: None leaves it to the names.

    A `background` of False is none, whatever the classes are called.
    """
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
    background = (
        None if background is False else _choose_background(background, classes, labels.target)
    )
    if len(classes) == 2:
        positive = positive or _likely_positive(sizes, background)
        classes.sort(key=lambda name: name == positive)
    return Cohort(rows, tuple(classes), positive, background)


def find_class(name: str, classes: Collection[str], option: str = "--positive") -> str:
    for known in classes:
        if same_text(known) == same_text(name):
            return known
    raise InputError(f"{option} is '{name}', but the classes are {listing(classes, 20)}.")


def _choose_background(given: str | None, classes: list[str], target: str | None) -> str | None:
    if given is None:
        return likely_background(classes, target)
    if given == NO_BACKGROUND and given in classes:
        raise InputError(
            f"--background {given} could mean the class '{given}', or no background. For the "
            "class, write --background None. For no background, rename the class in the table."
        )
    names_a_class = given != NO_BACKGROUND and same_text(given) in map(same_text, classes)
    if same_text(given) == NO_BACKGROUND and not names_a_class:
        return None
    return find_class(given, classes, "--background")


def _likely_positive(sizes: Counter[str], background: str | None) -> str:
    """By the names if they tell, and otherwise the rarer class."""
    negative = [background] if background else list(filter(_NEGATIVE.fullmatch, sizes))
    return max(sizes, key=lambda c: ([c] != negative, bool(_POSITIVE.fullmatch(c)), -sizes[c], c))
