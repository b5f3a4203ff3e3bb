"""The labelled slides that a model is trained on."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from patchlight.cohort.rows import LabelRow
from patchlight.text import count


@dataclass(frozen=True)
class Cohort:
    """Each slide's row, and its stratum: the group, such as a class, that folds spread evenly."""

    rows: dict[str, LabelRow]
    strata: tuple[str, ...]
    stratum_of: dict[str, str]
    stratum_noun: str = "class"

    def labels(self, bags: Iterable[Sequence[str]]) -> list[str]:
        """Each bag's label, which all of its slides share."""
        return [str(self.rows[bag[0]].label) for bag in bags]

    def stratum_numbers(self, bags: Iterable[list[str]]) -> list[int]:
        return [self.strata.index(self.stratum_of[bag[0]]) for bag in bags]

    def patients(self, slides: Iterable[str]) -> list[list[str]]:
        by_patient = defaultdict(list)
        for slide in sorted(slides):
            by_patient[self.rows[slide].patient].append(slide)
        return list(by_patient.values())

    def bags(self, slides: Iterable[str]) -> list[list[str]]:
        """A patient's slides are one bag, unless their labels differ."""
        bags = []
        for of_patient in self.patients(slides):
            is_one_bag = len({self.rows[slide].label for slide in of_patient}) == 1
            bags += [of_patient] if is_one_bag else [[slide] for slide in of_patient]
        return bags

    def patient_counts(self) -> Counter[str]:
        """How many patients each stratum has."""
        pairs = {(row.patient, self.stratum_of[slide]) for slide, row in self.rows.items()}
        return Counter(stratum for _, stratum in sorted(pairs))

    @property
    def has_patients(self) -> bool:
        return all(row.has_patient for row in self.rows.values())

    @property
    def unit(self) -> str:
        """The word for what folds keep whole."""
        return "patient" if self.has_patients else "slide"

    def describe(self) -> str:
        slides = count(len(self.rows), "labelled slide")
        if not self.has_patients:
            return f"{slides}."
        return f"{slides} of {count(len(self.patients(self.rows)), 'patient')}."
