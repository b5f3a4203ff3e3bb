"""The metrics that need a label table's further columns, and neither a model nor training."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort.labels import Labels
from patchlight.cohort.tables import column_in_words, key
from patchlight.cohort.vocabulary import number
from patchlight.pipeline.evaluation.confounders import (
    PREPARATION,
    by_group,
    by_subgroup,
    groups_of,
    preparations,
    subgroups_of,
)
from patchlight.pipeline.evaluation.labelled import labelled_levels, main_rows
from patchlight.settings import Settings
from patchlight.stats.regressions import FEWEST_EVENTS, Fit
from patchlight.store.metrics import Adjusted, Effect, Metrics, Performance, Sites
from patchlight.store.model_info import IMAGE
from patchlight.store.predictions import Covariates, SlidePrediction
from patchlight.tasks.base import Task
from patchlight.tasks.calibration import at_prevalence
from patchlight.tasks.scoring import LabelledPredictions, Scoring
from patchlight.text import count, listing, natural_order

FEWEST_IN_A_GROUP = 5
IMAGE_TERM = "The image's score, per standard deviation"
MOST_GROUPS = 5


def with_table(
    metrics: Metrics,
    task: Task,
    predictions: Collection[SlidePrediction],
    labels: Labels,
    settings: Settings,
) -> Metrics:
    """The metrics with what --by, the sites, --prevalence and the covariates add to them."""
    levels = labelled_levels(task, predictions)
    labelled, slides = main_rows(levels)
    by_slide = {prediction.slide: prediction for prediction in predictions}
    cells = _cells(labels, [by_slide[slide] for slide in slides])
    outcomes = [task.display.group(str(by_slide[slide].label)) for slide in slides]
    metrics = metrics.without("subgroups", "adjusted", "at_prevalence", "where", "renamed_labels")
    metrics = metrics.having(
        endpoint=", ".join(map(column_in_words, labels.columns.of_label)),
        characteristics=characteristics(metrics.main_level, cells, outcomes),
    )
    if settings.where:
        metrics = metrics.having(where=settings.where)
    renamed = _renamed_labels(labels)
    if renamed:
        metrics = metrics.having(renamed_labels=renamed)

    subgroups = {
        column: by_subgroup(task, levels, grouping)
        for column, grouping in subgroups_of(labels).items()
    }
    if subgroups:
        metrics = metrics.having(subgroups=subgroups)

    measure = task.scoring.main_measure()
    sites = None
    if labels.site:
        sites = groups_of(levels, {slide: row.site for slide, row in labels.rows.items()})
        earlier = metrics.sites or Sites(column=labels.site, measure=measure)
        metrics = metrics.having(sites=by_group(task, labelled, sites, outcomes, earlier))
        cells = [_without_column(row, labels.site) for row in cells]
    else:
        metrics = metrics.without("sites")
    barcodes = {slide: row.barcode for slide, row in labels.rows.items()}
    preparation = preparations({name: barcodes.get(name) or name for name in levels["slide"].names})
    if preparation:
        about = Sites(column=PREPARATION, measure=measure)
        kinds = groups_of(levels, preparation)
        metrics = metrics.having(preparation=by_group(task, labelled, kinds, outcomes, about))

    image_alone = labelled.of_model(IMAGE) or labelled
    regression = adjusted(task.scoring, image_alone, cells, sites)
    if regression:
        metrics = metrics.having(adjusted=regression)
    if settings.prevalence:
        metrics = metrics.having(
            at_prevalence=_at_prevalence(task, metrics.main, settings.prevalence)
        )
    return metrics


def _renamed_labels(labels: Labels) -> dict[str, list[str]]:
    """The table's values that --classes or --recode made into each label, if it has one target."""
    if len(labels.columns.targets) != 1:
        return {}
    new_of = labels.recoded.get(labels.columns.targets[0], {})
    renamed: dict[str, list[str]] = {}
    for old in sorted(new_of, key=natural_order):
        if new_of[old] not in ("", old):
            renamed.setdefault(new_of[old], []).append(old or "empty cell")
    return renamed


def _without_column(row: Covariates, name: str) -> Covariates:
    return {column: value for column, value in row.items() if key(column) != key(name)}


def _at_prevalence(task: Task, main: Performance, prevalence: float) -> dict[str, Performance]:
    """The predictive values of each target, or of the positive class, at another prevalence."""
    tests = main.targets if main.targets else {str(task.positive): main}
    found = {}
    for name, test in tests.items():
        if moved := at_prevalence(test, prevalence):
            found[name] = moved
    return found


def _cells(labels: Labels, predictions: list[SlidePrediction]) -> list[Covariates]:
    """Each prediction's covariates, as the model took them, and its further columns of --by."""
    rows = [dict(prediction.covariates) for prediction in predictions]
    covariates = {key(name) for name in rows[0]}
    for column, reading in labels.subgroups(labels.rows).items():
        if key(column) in covariates:
            continue
        value_of = reading.of_slide
        for row, prediction in zip(rows, predictions, strict=True):
            row[column] = value_of.get(prediction.slide)
    return rows


def adjusted(
    scoring: Scoring,
    labelled: LabelledPredictions,
    cells: Sequence[Covariates],
    sites: NDArray | None,
) -> Adjusted | None:
    """A regression on the columns of `cells` and the image's score, in the rows that have all.

    It describes these patients, and predicts no others.
    """
    names = list(cells[0])
    if not names and not scoring.has_adjusted_tests:
        return None
    is_complete = np.array([None not in row.values() for row in cells])
    rows = labelled.select(is_complete)
    complete_cells = list(compress(cells, is_complete))
    terms: dict[str, NDArray] = {}
    for name in names:
        terms.update(_terms(name, [row[name] for row in complete_cells], rows.patients))
    found = Adjusted(n=len(complete_cells), columns=names, measures={})
    patients = len(set(rows.patients))
    needed = FEWEST_EVENTS + len(terms)
    if patients < needed:
        return found.having(why_not=_too_few(cells, patients, needed)) if names else None

    effects: list[Effect] = []
    reasons: list[str] = []
    contrasts = scoring.contrasts(rows)
    for name, (outcomes, scores) in contrasts.items():
        known = np.isfinite(outcomes).reshape(len(scores), -1).all(axis=1)
        of_outcome = f" for {name}" if len(contrasts) > 1 else ""
        if len(set(rows.patients[known])) < needed:
            reasons.append(f"No estimate{of_outcome}: it is known in under {needed} patients.")
            continue
        columns = {term: values[known] for term, values in terms.items() if np.ptp(values[known])}
        columns[IMAGE_TERM] = scores[known] / (scores.std() or 1)
        compared = replace(rows, targets=outcomes).select(known)
        design = np.column_stack(list(columns.values()))
        fit = scoring.regress(compared, design)
        effects += _effects(scoring, name, list(columns), fit)
        reasons += _reasons(of_outcome, list(columns), fit)
        known_sites = None if sites is None else sites[is_complete][known]
        tests = scoring.adjusted(compared, design, known_sites)
        if tests:
            found = tests
    if not names and not found.measures:
        return None
    found = found.having(columns=names, effects=effects)
    why_not = " ".join([*reasons, found.why_not]).strip()
    return found.having(why_not=why_not) if why_not else found


def _too_few(cells: Sequence[Covariates], patients: int, needed: int) -> str:
    missing = Counter(name for row in cells for name in row if row[name] is None)
    why = (
        f"The regression needs {needed} patients with a value in every column, and has {patients}."
    )
    if missing:
        name, rows = missing.most_common(1)[0]
        why += f" The column '{name}' lacks {count(rows, 'value')}."
    return why


def _effects(scoring: Scoring, outcome: str, terms: list[str], fit: Fit) -> Iterator[Effect]:
    """The terms that the data determine."""
    for column, coefficient in fit.coefficients.items():
        shown = coefficient.as_ratio() if scoring.is_effect_a_ratio else coefficient
        yield Effect(
            outcome=outcome,
            term=terms[column],
            estimate=shown.value,
            interval=shown.interval,
            p_value=shown.p_value,
        )


def _reasons(of_outcome: str, terms: list[str], fit: Fit) -> Iterator[str]:
    """A sentence for each reason why some terms have no estimate."""
    terms_by_reason = defaultdict(list)
    for column, why in fit.why_not.items():
        terms_by_reason[why].append(f"'{terms[column]}'")
    for why, named in terms_by_reason.items():
        of_terms = f" of {listing(named)}" if len(named) < len(terms) else ""
        yield f"No estimate{of_terms}{of_outcome}: {why}."


def _terms(name: str, cells: list, patients: NDArray) -> Iterator[tuple[str, NDArray]]:
    """A column's terms in the regression, each with its caption.

    A number is in standard deviations. Each group is set against a reference, which is the
    commonest group together with any that are too rare for a term of their own.
    """
    values = np.array(cells)
    if values.dtype.kind == "f":
        if len(values) and np.ptp(values):
            yield f"{name}, per {values.std():.3g} (a standard deviation)", values / values.std()
        return
    # Patients are counted, since one patient's slides would give a group a far too narrow interval.
    pairs = dict.fromkeys(zip(cells, patients, strict=True))
    sizes = Counter(value for value, _ in pairs).most_common()
    reference, _ = sizes[0]
    others = sizes[1:]
    if any(size < FEWEST_IN_A_GROUP for _, size in others):
        reference += " and rare values"
    for value, size in sorted(others):
        if size >= FEWEST_IN_A_GROUP:
            yield f"{name} {value}, against {reference}", (values == value).astype(float)


def characteristics(
    unit: str, cells: Sequence[Covariates], groups: Sequence[str | None]
) -> list[dict[str, str]]:
    """The table of the cohort's characteristics.

    It has a row for each numeric column or group, and columns for all cases and for each outcome
    in `groups`, if the outcomes are few.
    """
    chosen = {"All": np.ones(len(cells), bool)}
    outcomes = sorted({group for group in groups if group})
    if 1 < len(outcomes) <= MOST_GROUPS:
        chosen |= {f"Outcome: {name}": np.array(groups) == name for name in outcomes}
    table = {f"{unit.capitalize()}s": {name: f"{rows.sum():,}" for name, rows in chosen.items()}}
    for column in cells[0]:
        values = np.array([row[column] for row in cells], object)
        for name, rows in chosen.items():
            for heading, text in _described(column, values, values[rows]).items():
                table.setdefault(heading, {})[name] = text
    return [{"Characteristic": heading, **row} for heading, row in table.items()]


def _described(column: str, everyone: NDArray, values: NDArray) -> dict[str, str]:
    """The cells that describe some cases' `values`, by the headings that `everyone` needs."""
    distinct = set(everyone)
    sizes = Counter(values)

    def share(value: object) -> str:
        return f"{sizes[value]:,} ({sizes[value] / len(values):.0%})"

    if any(isinstance(value, float) for value in distinct):
        lines = {f"{column}, median (quartiles)": _median_text(values)}
    else:
        groups = sorted(distinct - {None}, key=lambda group: (number(group) or 0, group))
        lines = {f"{column}: {group}": share(group) for group in groups}
    if None in distinct:
        lines[f"{column}, not given"] = share(None)
    return lines


def _median_text(values: NDArray) -> str:
    known = [value for value in values if value is not None]
    if not known:
        return ""
    lower, median, upper = np.quantile(known, [0.25, 0.5, 0.75])
    return f"{median:.4g} ({lower:.4g} to {upper:.4g})"
