"""The figures that need a table's further columns. None of them needs a model or any training."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort.labels import Labels
from patchlight.cohort.tables import key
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
from patchlight.store.metrics import Adjusted, Effect, Metrics, Sites
from patchlight.store.model_info import IMAGE
from patchlight.store.predictions import Covariates, SlidePrediction
from patchlight.tasks.base import Task
from patchlight.tasks.calibration import at_prevalence
from patchlight.tasks.scoring import LabelledPredictions, Scoring
from patchlight.text import count, listing

FEWEST_IN_A_GROUP = 5
IMAGE_TERM = "The image's score, per standard deviation"


def adjusted(
    scoring: Scoring,
    labelled: LabelledPredictions,
    cells: Sequence[Covariates],
    sites: NDArray | None,
) -> Adjusted | None:
    """For the rows that have every column. It describes these patients, and predicts no others."""
    is_intact = np.array([None not in row.values() for row in cells])
    rows, whole, names = (
        labelled.select(is_intact),
        list(compress(cells, is_intact)),
        list(cells[0]),
    )
    terms: dict[str, NDArray] = {}
    for name in names:
        terms.update(_terms(name, [row[name] for row in whole], rows.patients))
    found = Adjusted(n=len(whole), columns=names, measures={})
    patients, needed = len(set(rows.patients)), FEWEST_EVENTS + len(terms)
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
        design = np.column_stack([*columns.values()])
        fit = scoring.regress(compared, design)
        effects += _effects(scoring, name, list(columns), fit)
        reasons += _reasons(of_outcome, list(columns), fit)
        of_sites = None if sites is None else sites[is_intact][known]
        found = scoring.adjusted(compared, design, of_sites) or found
    if not (names or found.measures):
        return None
    found = found.having(columns=names, effects=effects)
    why_not = " ".join([*reasons, found.why_not]).strip()
    return found.having(why_not=why_not) if why_not else found


def _too_few(cells: Sequence[Covariates], patients: int, needed: int) -> str:
    missing = Counter(name for row in cells for name in row if row[name] is None)
    why = (
        f"The regression needs {needed} patients with a value in every column, and has {patients}."
    )
    for name, rows in missing.most_common(1):
        why += f" The column '{name}' lacks {count(rows, 'value')}."
    return why


def _effects(scoring: Scoring, outcome: str, terms: list[str], fit: Fit) -> Iterator[Effect]:
    """The terms that the data determine."""
    for column, coefficient in fit.coefficients.items():
        shown = coefficient.as_ratio() if scoring.effect.endswith("ratio") else coefficient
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
    """A number by standard deviations, or each group against the commonest and the very rare."""
    values = np.array(cells)
    if values.dtype.kind == "f":
        if len(values) and np.ptp(values):
            yield f"{name}, per {values.std():.3g} (a standard deviation)", values / values.std()
        return
    # Patients are counted, since one patient's slides would give a group a far too narrow interval.
    pairs = dict.fromkeys(zip(cells, patients, strict=True))
    (usual, _), *others = Counter(value for value, _ in pairs).most_common()
    if any(size < FEWEST_IN_A_GROUP for _, size in others):
        usual += " and rare values"
    for value, size in sorted(others):
        if size >= FEWEST_IN_A_GROUP:
            yield f"{name} {value}, against {usual}", (values == value).astype(float)


MOST_GROUPS = 5


def characteristics(
    unit: str, cells: Sequence[Covariates], groups: Sequence[str | None]
) -> list[dict[str, str]]:
    """A row for each number or group: for all, and for each outcome if those are few."""
    chosen = {"All": np.ones(len(cells), bool)}
    if 1 < len(outcomes := sorted(set(filter(None, groups)))) <= MOST_GROUPS:
        chosen |= {f"Outcome: {name}": np.array(groups) == name for name in outcomes}
    table = {f"{unit.capitalize()}s": {name: f"{rows.sum():,}" for name, rows in chosen.items()}}
    for column in cells[0]:
        values = np.array([row[column] for row in cells], object)
        for name, rows in chosen.items():
            for heading, text in _described(column, values, values[rows]).items():
                table.setdefault(heading, {})[name] = text
    return [{"Characteristic": heading, **row} for heading, row in table.items()]


def _described(column: str, everyone: NDArray, values: NDArray) -> dict[str, str]:
    kinds, sizes = set(everyone), Counter(values)

    def share(value: object) -> str:
        return f"{sizes[value]:,} ({sizes[value] / len(values):.0%})"

    if any(isinstance(kind, float) for kind in kinds):
        known = [value for value in values if value is not None]
        text = (
            "{1:.4g} ({0:.4g} to {2:.4g})".format(*np.quantile(known, [0.25, 0.5, 0.75]))
            if known
            else ""
        )
        lines = {f"{column}, median (quartiles)": text}
    else:
        ordered = sorted(kinds - {None}, key=lambda kind: (number(kind) or 0, kind))
        lines = {f"{column}: {kind}": share(kind) for kind in ordered}
    return lines | ({f"{column}, not given": share(None)} if None in kinds else {})


def with_table(
    metrics: Metrics,
    task: Task,
    predictions: Collection[SlidePrediction],
    labels: Labels,
    settings: Settings,
) -> Metrics:
    """The metrics with what --by, the sites, --prevalence and the covariates add to them."""
    levels, by_slide = labelled_levels(task, predictions), {p.slide: p for p in predictions}
    labelled, slides = main_rows(levels)
    cells = _cells(labels, [by_slide[slide] for slide in slides])
    groups = [task.display.group(str(by_slide[slide].label)) for slide in slides]
    metrics = metrics.without("subgroups", "adjusted", "at_prevalence").having(
        endpoint=", ".join(labels.columns.of_label),
        characteristics=characteristics(metrics.main_level, cells, groups),
    )
    if groupings := subgroups_of(labels):
        metrics = metrics.having(
            subgroups={c: by_subgroup(task, levels, g) for c, g in groupings.items()}
        )
    sites = None
    if labels.site:
        sites = groups_of(levels, {slide: row.site for slide, row in labels.rows.items()})
        earlier = metrics.sites or Sites(column=labels.site, measure=task.scoring.main_measure())
        metrics = metrics.having(sites=by_group(task, labelled, sites, groups, earlier))
        cells = [{c: v for c, v in row.items() if key(c) != key(labels.site)} for row in cells]
    else:
        metrics = metrics.without("sites")
    if preparation := preparations(levels["slide"].names):
        about = Sites(column=PREPARATION, measure=task.scoring.main_measure())
        kinds = groups_of(levels, preparation)
        metrics = metrics.having(preparation=by_group(task, labelled, kinds, groups, about))
    if found := adjusted(task.scoring, labelled.of_model(IMAGE) or labelled, cells, sites):
        metrics = metrics.having(adjusted=found)
    if settings.prevalence:
        tests = metrics.main.targets or {str(task.positive): metrics.main}
        each = {name: at_prevalence(test, settings.prevalence) for name, test in tests.items()}
        metrics = metrics.having(at_prevalence={name: at for name, at in each.items() if at})
    return metrics


def _cells(labels: Labels, predictions: list[SlidePrediction]) -> list[Covariates]:
    """Each one's covariates, as the model took them, and its further columns of --by."""
    taken = set(map(key, predictions[0].covariates))
    by = {c: r.of_slide for c, r in labels.subgroups(labels.rows).items() if key(c) not in taken}
    return [p.covariates | {column: by[column].get(p.slide) for column in by} for p in predictions]
