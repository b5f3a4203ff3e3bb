"""Assigning slides to each fold's training, validation and test parts. A patient is never split."""

import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort.cohort import Cohort
from patchlight.cohort.columns import LabelRow
from patchlight.cohort.slide_names import SlideNames
from patchlight.cohort.tables import key, read_table
from patchlight.errors import InputError
from patchlight.folds import assign_folds
from patchlight.settings import Settings
from patchlight.store.records import digest
from patchlight.text import count, listing, same_id

log = logging.getLogger(__name__)

VALIDATION_SHARE = 0.2
# Each class needs one patient for testing, one for validation and one for training.
FEWEST_PATIENTS = 3
# The columns of CLAM's split files.
PARTS = ("train", "val", "test")
# What a fold column may call each part.
_PART_OF_NAME = {
    **dict.fromkeys(("train", "training", "trainset", "trainingset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "validationset"), "val"),
    **dict.fromkeys(("dev", "tune", "tuning"), "val"),
    **dict.fromkeys(("test", "testing", "testset", "holdout", "heldout", "external"), "test"),
}


@dataclass(frozen=True)
class Split:
    """One fold's slides. A validation part that the user has not given is chosen at random."""

    name: str
    training: tuple[str, ...]
    validation: tuple[str, ...]
    test: tuple[str, ...]
    has_given_validation: bool = False

    @property
    def seen(self) -> tuple[str, ...]:
        """All slides that influence the fold's model."""
        return self.training + self.validation


def make_splits(
    cohort: Cohort,
    settings: Settings,
    earlier: Mapping[str, str],
    quiet: bool = False,
    annotated: Collection[str] = (),
) -> list[Split]:
    """The folds that the settings ask for.

    Args:
        cohort: The labelled slides.
        settings: The options that choose the folds.
        earlier: Patients' folds in an earlier training, which they keep if possible.
        quiet: Whether to log no warnings.
        annotated: Slides whose patients are trained on, if others can replace them in validation.
    """
    sources = [settings.splits, settings.fold_column, settings.folds_by_site]
    if len([source for source in sources if source]) > 1:
        raise InputError("Give only one of --splits, --fold-column and --folds-by-site.")
    if settings.splits:
        splits = _from_files(cohort, Path(settings.splits), quiet)
    elif settings.fold_column:
        splits = _from_column(cohort, settings.fold_column)
    elif settings.folds_by_site:
        splits = splits_by_site(cohort, settings.folds, settings.seed_of_folds)
        as_before = _sites_as_before(cohort, earlier, len(splits))
        if as_before:
            splits = as_before
    else:
        _check_size(cohort, settings.folds)
        splits = _by_patient(cohort, settings, earlier, quiet)
    if not any(split.test for split in splits):
        raise InputError("No labelled slide is in a test part. Check the folds that were given.")
    return [with_validation(cohort, split, settings.seed_of_folds, annotated) for split in splits]


def _cross_validation(fold_of_slide: dict[str, str]) -> list[Split]:
    """A split for each fold, which tests on that fold and trains on all others."""
    splits = []
    for name in sorted(set(fold_of_slide.values()), key=lambda name: (len(name), name)):
        training = sorted(slide for slide, fold in fold_of_slide.items() if fold != name)
        test = sorted(slide for slide, fold in fold_of_slide.items() if fold == name)
        splits.append(Split(name, training=tuple(training), validation=(), test=tuple(test)))
    return splits


def _are_usable(cohort: Cohort, splits: list[Split], folds: int) -> bool:
    """Whether there are so many folds, and each trains on every stratum."""
    return len(splits) == folds and not any(_untrained_strata(cohort, split) for split in splits)


def _untrained_strata(cohort: Cohort, split: Split) -> set[str]:
    return set(cohort.strata) - {cohort.stratum_of[slide] for slide in split.training}


# Folds by patient


def _check_size(cohort: Cohort, folds: int) -> None:
    rarest, patients = cohort.patient_counts().most_common()[-1]
    fewest_left_to_train = patients - math.ceil(patients / folds)
    if patients >= folds and fewest_left_to_train >= FEWEST_PATIENTS - 1:
        return
    noun = cohort.stratum_noun
    if patients >= FEWEST_PATIENTS:
        remedy = f"Use --folds {patients}, or add slides of that {noun}."
    else:
        remedy = f"Add slides of that {noun}, or exclude it."
    raise InputError(
        f"The {noun} '{rarest}' has {count(patients, cohort.unit)}: too few for {folds} folds, "
        f"each of which needs one to test and two to train on. {remedy}"
    )


def _by_patient(
    cohort: Cohort, settings: Settings, earlier: Mapping[str, str], quiet: bool
) -> list[Split]:
    # A patient whose slides are of several strata counts towards the rarest.
    sizes = cohort.patient_counts()
    stratum_of_patient = {}
    for slides in cohort.patients(cohort.rows):
        patient = cohort.rows[slides[0]].patient
        strata = [cohort.stratum_of[slide] for slide in slides]
        stratum_of_patient[patient] = min(strata, key=lambda name: (sizes[name], name))
    known = {same_id(patient): int(fold) for patient, fold in earlier.items()}
    kept = {p: known[same_id(p)] for p in stratum_of_patient if same_id(p) in known}
    fold_of = stable_folds(stratum_of_patient, settings.folds, settings.seed_of_folds, kept)
    splits = _cross_validation({s: str(fold_of[row.patient]) for s, row in cohort.rows.items()})
    if kept and not _are_usable(cohort, splits, settings.folds):
        if not quiet:
            log.warning("The earlier folds no longer suit the cohort, so new ones are assigned.")
        return _by_patient(cohort, settings, {}, quiet)
    return splits


def stable_folds(
    strata: Mapping[str, str], folds: int, seed: int, earlier: Mapping[str, int]
) -> dict[str, int]:
    """Assign each patient a fold that adding or removing other patients seldom changes.

    The patients in `earlier` keep their folds. Each other patient ranks the folds by a hash of
    their id, and takes the first that has room for their stratum.
    """
    fold_of = {patient: earlier[patient] for patient in strata if patient in earlier}
    for stratum, size in Counter(strata.values()).items():
        patients = [patient for patient in strata if strata[patient] == stratum]
        sizes = Counter(fold_of[patient] for patient in patients if patient in fold_of)
        even_size, remainder = divmod(size, folds)
        preferences = [
            (digest(seed, same_id(patient), fold), patient, fold)
            for patient in patients
            if patient not in fold_of
            for fold in range(folds)
        ]
        for _, patient, fold in sorted(preferences):
            if patient in fold_of:
                continue
            remainder_placed = sum(max(n - even_size, 0) for n in sizes.values())
            capacity = even_size + 1 if remainder_placed < remainder else even_size
            if sizes[fold] < capacity:
                fold_of[patient] = fold
                sizes[fold] += 1
    return fold_of


# Folds by site or another group


def splits_by_site(cohort: Cohort, folds: int, seed: int) -> list[Split]:
    sites = {row.site for row in cohort.rows.values()}
    if sites == {None}:
        raise InputError(
            "--folds-by-site needs slides from several sites, and no column with such sites was "
            "found. Name it with --site COLUMN."
        )
    without = [slide for slide, row in cohort.rows.items() if row.site is None]
    if without:
        raise InputError(
            f"--folds-by-site needs a site for every labelled slide, and {listing(without)} have "
            "none. Fill them in, or name another column with --site COLUMN."
        )
    if len(sites) < 2:
        raise InputError("All slides are from one site, so folds cannot keep sites apart.")
    return splits_by_group(cohort, lambda row: str(row.site), min(folds, len(sites)), seed)


def splits_by_group(
    cohort: Cohort, group_of: Callable[[LabelRow], str], folds: int, seed: int
) -> list[Split]:
    """Stratified folds that keep each group together."""
    bags = cohort.bags(cohort.rows)
    groups = [group_of(cohort.rows[bag[0]]) for bag in bags]
    fold_of_bag = assign_folds(groups, cohort.stratum_numbers(bags), folds, seed)
    fold_of_slide = {}
    for bag, fold in zip(bags, fold_of_bag, strict=True):
        for slide in bag:
            fold_of_slide[slide] = str(fold)
    return _cross_validation(fold_of_slide)


def _sites_as_before(cohort: Cohort, earlier: Mapping[str, str], folds: int) -> list[Split] | None:
    """Keep each known site in its earlier fold, and put each new site in the smallest fold."""
    rows = cohort.rows.values()
    fold_of_site = {row.site: earlier[row.patient] for row in rows if row.patient in earlier}
    if not fold_of_site:
        return None
    sizes = Counter(fold_of_site[row.site] for row in rows if row.site in fold_of_site)
    new_sites = Counter(row.site for row in rows if row.site not in fold_of_site)
    names = [str(fold) for fold in range(folds)]
    for site, size in new_sites.most_common():
        smallest = min(names, key=lambda name: sizes[name])
        fold_of_site[site] = smallest
        sizes[smallest] += size
    splits = _cross_validation({row.slide: fold_of_site[row.site] for row in rows})
    return splits if _are_usable(cohort, splits, folds) else None


# Folds that the user gives


def _from_column(cohort: Cohort, column: str) -> list[Split]:
    """The folds of a column that holds either the names of folds, or train, val and test."""
    empty = [slide for slide, row in cohort.rows.items() if row.fold is None]
    if empty:
        raise InputError(f"The column '{column}' is empty for {listing(empty)}. Fill it in.")
    fold_of_slide = {slide: str(row.fold) for slide, row in cohort.rows.items()}
    names = {key(fold) for fold in fold_of_slide.values()}
    if names.isdisjoint(_PART_OF_NAME):
        return _cross_validation(fold_of_slide)
    # 'test' and 'testing' are one set. 'test' and 'holdout' are two that the user keeps apart.
    test_sets = {name[:4] for name in names if _PART_OF_NAME.get(name) == "test"}
    if not names.issubset(_PART_OF_NAME) or len(test_sets) > 1:
        raise InputError(
            f"The column '{column}' holds {listing(sorted(set(fold_of_slide.values())))}, which "
            "are neither folds nor just train, val and test. Rename them, or keep some with "
            "--where."
        )

    def slides_in(part: str) -> tuple[str, ...]:
        return tuple(s for s, fold in fold_of_slide.items() if _PART_OF_NAME[key(fold)] == part)

    return [Split("0", slides_in("train"), slides_in("val"), slides_in("test"))]


def _from_files(cohort: Cohort, path: Path, quiet: bool) -> list[Split]:
    """CLAM's splits. Where test sets overlap, a patient is tested in the first that has them."""

    def in_cohort(slides: list[str]) -> tuple[str, ...]:
        return tuple(slide for slide in slides if slide in cohort.rows)

    def warn(slides: set[str], problem: str) -> None:
        if slides and not quiet:
            log.warning("%s %s: %s.", count(len(slides), "slide"), problem, listing(sorted(slides)))

    splits = []
    tested_patients: set[str] = set()
    listed: set[str] = set()
    for name, (training, validation, test) in read_split_files(path, cohort.rows).items():
        split = Split(name, in_cohort(training), in_cohort(validation), in_cohort(test))
        _check_split(cohort, split)
        untested = tuple(s for s in split.test if cohort.rows[s].patient not in tested_patients)
        splits.append(replace(split, test=untested))
        tested_patients.update(cohort.rows[slide].patient for slide in untested)
        listed.update(training, validation, test)
    warn(listed - set(cohort.rows), "in the split files have no label or no features")
    warn(set(cohort.rows) - listed, "are in no split file and are left out")
    return splits


def read_split_files(path: Path, slides: Collection[str] = ()) -> dict[str, list[list[str]]]:
    """For each of CLAM's splits, by its number, the slides of its three `PARTS`."""
    if not path.is_dir():
        return {"0": _read_parts(path, slides)}
    numbered = []
    for file in path.iterdir():
        match = re.fullmatch(r"splits_(\d+)\.csv", file.name)
        if match:
            numbered.append((int(match[1]), file))
    if not numbered:
        raise InputError(f"{path} has no splits_0.csv. Give the folder of CLAM's split files.")
    return {str(number): _read_parts(file, slides) for number, file in sorted(numbered)}


def _read_parts(path: Path, slides: Collection[str]) -> list[list[str]]:
    table = read_table(path, PARTS)
    cells_of = {}
    for part in PARTS:
        place = table.find([part])
        if place is not None:
            cells_of[part] = [cell for cell in table.column(place) if cell]
    if "train" not in cells_of or "test" not in cells_of:
        raise InputError(f"{path} needs the columns train and test, as in CLAM's splits_0.csv.")
    if set(cells_of["train"]) <= {"True", "False"}:
        raise InputError(f"{path} lists no slides under 'train'. Give splits_0.csv and the like.")
    names = SlideNames(slides, Settings())
    return [[names.find(cell) for cell in cells_of.get(part, [])] for part in PARTS]


def _check_split(cohort: Cohort, split: Split) -> None:
    """Refuse a split that has a patient in two parts, or cannot train on every stratum."""
    parts_of_patient = defaultdict(set)
    for part, slides in enumerate((split.training, split.validation, split.test)):
        for slide in slides:
            parts_of_patient[cohort.rows[slide].patient].add(part)
    leaks = [patient for patient, parts in parts_of_patient.items() if len(parts) > 1]
    if leaks:
        raise InputError(
            f"In fold {split.name}, {count(len(leaks), 'patient')} would be in more than one of "
            f"training, validation and test: {listing(leaks)}. Keep each patient in one."
        )
    absent = _untrained_strata(cohort, split)
    if absent:
        raise InputError(
            f"Fold {split.name} would have no slide of {listing(sorted(absent))} to train on. "
            f"Spread each {cohort.stratum_noun} over at least two folds, or exclude it."
        )


# The validation part


def with_validation(
    cohort: Cohort, split: Split, seed: int, annotated: Collection[str] = ()
) -> Split:
    """The split with a validation part, which is chosen without a look at the test part."""
    _check_split(cohort, split)
    if split.validation:
        return replace(split, has_given_validation=True)
    bags = cohort.bags(split.training)
    patients = [cohort.rows[bag[0]].patient for bag in bags]
    is_chosen = validation_mask(patients, cohort.stratum_numbers(bags), seed)
    validation: set[str] = set()
    for index in np.flatnonzero(is_chosen):
        validation.update(bags[index])
    if annotated:
        validation = _without_annotated(cohort, split, validation, set(annotated), seed)
    training = tuple(slide for slide in split.training if slide not in validation)
    return replace(split, training=training, validation=tuple(sorted(validation)))


def validation_mask(groups: Sequence[str], strata: Sequence[int], seed: int) -> NDArray[np.bool_]:
    """Select about a fifth of the bags, but none if that would take all bags of a stratum."""
    inner_fold = assign_folds(groups, strata, round(1 / VALIDATION_SHARE), seed)
    totals = Counter(strata)
    best = np.zeros(len(inner_fold), bool)
    most_strata = 0
    for fold in range(inner_fold.max() + 1):
        is_taken = inner_fold == fold
        taken = Counter(np.asarray(strata)[is_taken].tolist())
        leaves_every_stratum = all(taken[stratum] < totals[stratum] for stratum in totals)
        if leaves_every_stratum and len(taken) > most_strata:
            best = is_taken
            most_strata = len(taken)
    return best


def _without_annotated(
    cohort: Cohort, split: Split, validation: set[str], annotated: set[str], seed: int
) -> set[str]:
    """The validation part, with each annotated patient exchanged for one of the same strata."""
    leaving = defaultdict(list)
    replacements = defaultdict(list)
    for slides in cohort.patients(split.training):
        strata = frozenset(cohort.stratum_of[slide] for slide in slides)
        is_in_validation = slides[0] in validation
        is_annotated = not annotated.isdisjoint(slides)
        if is_in_validation and is_annotated:
            leaving[strata].append(slides)
        elif not is_in_validation and not is_annotated:
            replacements[strata].append(slides)
    exchanged = set(validation)
    for strata, patients in leaving.items():
        entering = sorted(replacements[strata], key=lambda slides: digest(seed, slides))
        for old, new in zip(patients, entering, strict=False):
            exchanged.difference_update(old)
            exchanged.update(new)
    return exchanged
