"""Which slides each fold trains on, stops on and is tested on. A patient is never split."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort.cohort import Cohort
from patchlight.cohort.columns import LabelRow
from patchlight.cohort.slide_files import slide_named
from patchlight.cohort.tables import key, read_table
from patchlight.errors import InputError
from patchlight.folds import assign_folds
from patchlight.settings import Settings
from patchlight.store.records import digest
from patchlight.text import count, listing, same_id

log = logging.getLogger(__name__)

VALIDATION_SHARE = 0.2


def validation_mask(groups: Sequence[str], strata: Sequence[int], seed: int) -> NDArray[np.bool_]:
    """Marks about a fifth of a fold's training part, leaving each stratum something to train on."""
    inner = assign_folds(groups, strata, round(1 / VALIDATION_SHARE), seed)
    totals = Counter(strata)

    def merit(fold: int) -> tuple[bool, int]:
        taken = Counter(np.asarray(strata)[inner == fold].tolist())
        return all(taken[stratum] < totals[stratum] for stratum in totals), len(taken)

    best = max(range(inner.max() + 1), key=merit)
    return (inner == best) & merit(best)[0]


def stable_folds(
    strata: Mapping[str, str], folds: int, seed: int, earlier: Mapping[str, int]
) -> dict[str, int]:
    """A fold for each patient, which a change to other patients seldom moves.

    Those in `earlier` stay. Each other patient ranks the folds by a hash of their id, and takes the
    first that has room for their stratum.
    """
    fold_of = {patient: earlier[patient] for patient in strata if patient in earlier}
    for stratum, size in Counter(strata.values()).items():
        patients = [patient for patient in strata if strata[patient] == stratum]
        sizes = Counter(fold_of[patient] for patient in patients if patient in fold_of)
        share, spare = divmod(size, folds)
        waiting = (patient for patient in patients if patient not in fold_of)
        wishes = [(digest(seed, same_id(p), f), p, f) for p in waiting for f in range(folds)]
        for _, patient, fold in sorted(wishes):
            if patient in fold_of:
                continue
            has_spare = sum(max(n - share, 0) for n in sizes.values()) < spare
            if sizes[fold] < share + has_spare:
                fold_of[patient] = fold
                sizes[fold] += 1
    return fold_of


PARTS = ("train", "val", "test")


def read_split_files(path: Path, slides: Collection[str] = ()) -> dict[str, list[list[str]]]:
    """For each split, by its number, the slides of its three parts."""
    if not path.is_dir():
        return {"0": _read_parts(path, slides)}
    named = ((re.fullmatch(r"splits_(\d+)\.csv", file.name), file) for file in path.iterdir())
    files = sorted((int(match[1]), file) for match, file in named if match)
    if not files:
        raise InputError(f"{path} has no splits_0.csv. Give the folder of CLAM's split files.")
    return {str(number): _read_parts(file, slides) for number, file in files}


def _read_parts(path: Path, slides: Collection[str]) -> list[list[str]]:
    table = read_table(path, PARTS)
    columns = [table.find([name]) for name in PARTS]
    if columns[0] is None or columns[2] is None:
        raise InputError(f"{path} needs the columns train and test, as in CLAM's splits_0.csv.")
    parts = [
        [] if i is None else [cells[i] for _, cells in table.rows if cells[i]] for i in columns
    ]
    if set(parts[0]) <= {"True", "False"}:
        raise InputError(f"{path} lists no slides under 'train'. Give splits_0.csv and the like.")
    return [[slide_named(cell, slides) for cell in part] for part in parts]


# One patient of each class to test, one to stop on and one to learn from.
FEWEST_PATIENTS = 3
_PART_NAMES = (
    ("train", "training", "trainset", "trainingset"),
    ("val", "valid", "validation", "validate", "validationset", "dev", "tune", "tuning"),
    ("test", "testing", "testset", "holdout", "heldout", "external"),
)
_PARTS = {name: part for part, names in enumerate(_PART_NAMES) for name in names}


@dataclass(frozen=True)
class Split:
    """One fold's slides."""

    name: str
    training: tuple[str, ...]
    validation: tuple[str, ...]
    test: tuple[str, ...]

    @property
    def seen(self) -> tuple[str, ...]:
        """The training part: all that has a say in the fold's model."""
        return self.training + self.validation


def make_splits(
    cohort: Cohort,
    settings: Settings,
    earlier: Mapping[str, str],
    quiet: bool = False,
    marked: Collection[str] = (),
) -> list[Split]:
    """The folds that the settings ask for. Patients in `earlier` keep the fold that they had.

    Patients with a slide in `marked` are trained on, if others can take their place in validation.
    """
    if sum(map(bool, (settings.splits, settings.fold_column, settings.folds_by_site))) > 1:
        raise InputError("Give only one of --splits, --fold-column and --folds-by-site.")
    if settings.splits:
        splits = _from_files(cohort, Path(settings.splits), quiet)
    elif settings.fold_column:
        splits = _from_column(cohort, settings.fold_column)
    elif settings.folds_by_site:
        splits = splits_by_site(cohort, settings.folds, settings.seed)
        splits = _sites_as_before(cohort, earlier, len(splits)) or splits
    else:
        _check_size(cohort, settings.folds)
        splits = _by_patient(cohort, settings, earlier, quiet)
    if not any(split.test for split in splits):
        raise InputError("No labelled slide is in a test part. Check the folds that were given.")
    return [with_validation(cohort, split, settings.seed, marked) for split in splits]


def splits_by_site(cohort: Cohort, folds: int, seed: int) -> list[Split]:
    sites = {row.site for row in cohort.rows.values()}
    if sites == {None}:
        raise InputError(
            "--folds-by-site needs slides from several sites, and no column with such sites was "
            "found. Name it with --site COLUMN."
        )
    if without := [slide for slide, row in cohort.rows.items() if row.site is None]:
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
    bags = cohort.bags(cohort.rows)
    groups = [group_of(cohort.rows[bag[0]]) for bag in bags]
    numbers = assign_folds(groups, cohort.stratum_numbers(bags), folds, seed)
    return _each_tested({s: str(n) for bag, n in zip(bags, numbers, strict=True) for s in bag})


def _by_patient(
    cohort: Cohort, settings: Settings, earlier: Mapping[str, str], quiet: bool
) -> list[Split]:
    sizes, strata = cohort.patient_counts(), {}
    for slides in cohort.patients(cohort.rows):
        of_slides = (cohort.stratum_of[slide] for slide in slides)
        strata[cohort.rows[slides[0]].patient] = min(
            of_slides, key=lambda name: (sizes[name], name)
        )
    known = {same_id(patient): int(fold) for patient, fold in earlier.items()}
    kept = {patient: known[same_id(patient)] for patient in strata if same_id(patient) in known}
    fold_of = stable_folds(strata, settings.folds, settings.seed, kept)
    splits = _each_tested({slide: str(fold_of[row.patient]) for slide, row in cohort.rows.items()})
    if kept and not _are_usable(cohort, splits, settings.folds):
        if not quiet:
            log.warning("The earlier folds no longer suit the cohort, so new ones are assigned.")
        return _by_patient(cohort, settings, {}, quiet)
    return splits


def _sites_as_before(cohort: Cohort, earlier: Mapping[str, str], folds: int) -> list[Split] | None:
    """Each known site in its earlier fold, and each new one in the fold that is smallest."""
    rows = cohort.rows.values()
    fold_of = {row.site: earlier[row.patient] for row in rows if row.patient in earlier}
    if not fold_of:
        return None
    sizes = Counter(fold_of.get(row.site) for row in rows)
    for site, size in Counter(row.site for row in rows if row.site not in fold_of).most_common():
        fold_of[site] = min(map(str, range(folds)), key=sizes.__getitem__)
        sizes[fold_of[site]] += size
    splits = _each_tested({row.slide: fold_of[row.site] for row in rows})
    return splits if _are_usable(cohort, splits, folds) else None


def _are_usable(cohort: Cohort, splits: list[Split], folds: int) -> bool:
    trained = ({cohort.stratum_of[slide] for slide in split.training} for split in splits)
    return len(splits) == folds and all(strata == set(cohort.strata) for strata in trained)


def _each_tested(fold_of: dict[str, str]) -> list[Split]:
    def slides(name: str, is_tested: bool) -> tuple[str, ...]:
        return tuple(sorted(s for s, fold in fold_of.items() if (fold == name) == is_tested))

    names = sorted(set(fold_of.values()), key=lambda name: (len(name), name))
    return [Split(name, slides(name, False), (), slides(name, True)) for name in names]


def _from_column(cohort: Cohort, column: str) -> list[Split]:
    if empty := [slide for slide, row in cohort.rows.items() if row.fold is None]:
        raise InputError(f"The column '{column}' is empty for {listing(empty)}. Fill it in.")
    fold_of = {slide: str(row.fold) for slide, row in cohort.rows.items()}
    names = sorted({key(fold) for fold in fold_of.values()})
    if _PARTS.keys().isdisjoint(names):
        return _each_tested(fold_of)
    # Test beside holdout are two sets that the user keeps apart, so they are not merged.
    if not _PARTS.keys() >= set(names) or len({n[:4] for n in names if _PARTS[n] == 2}) > 1:
        raise InputError(
            f"The column '{column}' holds {listing(sorted(set(fold_of.values())))}, which are "
            "neither folds nor just train, val and test. Rename them, or keep some with --where."
        )
    parts = (tuple(s for s, fold in fold_of.items() if _PARTS[key(fold)] == i) for i in range(3))
    return [Split("0", *parts)]


def _from_files(cohort: Cohort, path: Path, quiet: bool) -> list[Split]:
    """CLAM's splits. Where test sets overlap, a patient is scored by the first that has them."""
    splits, tested, listed = [], set(), set()
    for name, parts in read_split_files(path, cohort.rows).items():
        split = Split(name, *(tuple(s for s in part if s in cohort.rows) for part in parts))
        _check_split(cohort, split)
        fresh = tuple(s for s in split.test if cohort.rows[s].patient not in tested)
        splits.append(replace(split, test=fresh))
        tested |= {cohort.rows[slide].patient for slide in fresh}
        listed |= {slide for part in parts for slide in part}
    for slides, problem in (
        (listed - set(cohort.rows), "in the split files have no label or no features"),
        (set(cohort.rows) - listed, "are in no split file and are left out"),
    ):
        if slides and not quiet:
            log.warning("%s %s: %s.", count(len(slides), "slide"), problem, listing(sorted(slides)))
    return splits


def _check_size(cohort: Cohort, folds: int) -> None:
    rarest, patients = cohort.patient_counts().most_common()[-1]
    if patients >= folds and patients - -(-patients // folds) >= FEWEST_PATIENTS - 1:
        return
    noun = cohort.stratum_noun
    remedy = f"Add slides of that {noun}, or exclude it."
    if patients >= FEWEST_PATIENTS:
        remedy = f"Use --folds {patients}, or add slides of that {noun}."
    raise InputError(
        f"The {noun} '{rarest}' has {count(patients, cohort.unit)}: too few for {folds} folds, "
        f"each of which needs one to test and two to train on. {remedy}"
    )


def _check_split(cohort: Cohort, split: Split) -> None:
    parts_of = defaultdict(set)
    for part in ("training", "validation", "test"):
        for slide in getattr(split, part):
            parts_of[cohort.rows[slide].patient].add(part)
    if leaks := [patient for patient, parts in parts_of.items() if len(parts) > 1]:
        raise InputError(
            f"In fold {split.name}, {count(len(leaks), 'patient')} would be in more than one of "
            f"training, validation and test: {listing(leaks)}. Keep each patient in one."
        )
    if absent := set(cohort.strata) - {cohort.stratum_of[slide] for slide in split.training}:
        raise InputError(
            f"Fold {split.name} would have no slide of {listing(sorted(absent))} to train on. "
            f"Spread each {cohort.stratum_noun} over at least two folds, or exclude it."
        )


def with_validation(cohort: Cohort, split: Split, seed: int, marked: Collection[str] = ()) -> Split:
    """The split with a validation part, chosen without a look at the test part."""
    _check_split(cohort, split)
    if split.validation:
        return split
    bags = cohort.bags(split.training)
    patients = [cohort.rows[bag[0]].patient for bag in bags]
    is_chosen = validation_mask(patients, cohort.stratum_numbers(bags), seed)
    validation = set(chain.from_iterable(compress(bags, is_chosen)))
    if marked:
        validation = _without_marked(cohort, split, validation, set(marked), seed)
    training = tuple(slide for slide in split.training if slide not in validation)
    return replace(split, training=training, validation=tuple(sorted(validation)))


def _without_marked(
    cohort: Cohort, split: Split, validation: set[str], marked: set[str], seed: int
) -> set[str]:
    """The validation part, with each marked patient exchanged for one of the same strata."""
    leaving, spare = defaultdict(list), defaultdict(list)
    for slides in cohort.patients(split.training):
        strata = frozenset(cohort.stratum_of[slide] for slide in slides)
        if slides[0] in validation and not marked.isdisjoint(slides):
            leaving[strata].append(slides)
        elif slides[0] not in validation and marked.isdisjoint(slides):
            spare[strata].append(slides)
    for strata, patients in leaving.items():
        entering = sorted(spare[strata], key=partial(digest, seed))
        for old, new in zip(patients, entering, strict=False):
            validation ^= {*old, *new}
    return validation
