"""The regression of a paper's forest plot: the outcome on some columns and the image's score."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchlight.store.metrics import Adjusted, Effect
from patchlight.store.predictions import Covariates
from patchlight.tasks.regressions import FEWEST_EVENTS, LARGEST_ERROR
from patchlight.tasks.scoring import LabelledPredictions, Scoring

FEWEST_IN_A_GROUP = 5
IMAGE_TERM = "The image's score, per standard deviation"
_NOT_FITTED = (
    "The regression cannot be fitted: there are too few patients or events for its terms, or one "
    "column repeats another. Leave out a column, or merge its rare values."
)


def adjusted(
    scoring: Scoring,
    labelled: LabelledPredictions,
    cells: Sequence[Covariates],
    sites: NDArray | None,
) -> Adjusted | None:
    """For the rows that have every column. It describes these patients, and predicts no others."""
    is_whole = np.array([None not in row.values() for row in cells])
    rows, whole, names = labelled.select(is_whole), list(compress(cells, is_whole)), list(cells[0])
    terms = dict(term for name in names for term in _terms(name, [row[name] for row in whole]))
    found = Adjusted(n=len(whole), columns=names, measures={})
    if len(whole) < FEWEST_EVENTS + len(terms):
        return found.having(why_not=_NOT_FITTED) if names else None
    effects: list[Effect] = []
    for name, (outcomes, scores) in scoring.contrasts(rows).items():
        known = np.isfinite(outcomes).reshape(len(scores), -1).all(axis=1)
        columns = {**terms, IMAGE_TERM: scores / (scores.std() or 1)}
        columns = {
            term: values[known] for term, values in columns.items() if len(set(values[known])) > 1
        }
        if IMAGE_TERM in columns:
            compared, design = (
                replace(rows, targets=outcomes).select(known),
                np.column_stack([*columns.values()]),
            )
            effects += _effects(scoring, name, list(columns), scoring.regress(compared, design))
            found = (
                scoring.adjusted(
                    compared, design, None if sites is None else sites[is_whole][known]
                )
                or found
            )
    if not (names or found.measures):
        return None
    return found.having(
        columns=names, effects=effects, **{} if effects else {"why_not": _NOT_FITTED}
    )


def _effects(scoring: Scoring, outcome: str, terms: list[str], fitted: Any) -> Iterator[Effect]:
    """The terms that the data determine."""
    is_ratio = scoring.effect.endswith("ratio")
    shown = math.exp if is_ratio else float
    for k, term in enumerate(terms if fitted else (), -len(terms)):
        if 0 < fitted.bse[k] < (LARGEST_ERROR if is_ratio else math.inf):
            low, high = map(shown, fitted.conf_int()[k])
            yield Effect(
                outcome=outcome,
                term=term,
                estimate=shown(fitted.params[k]),
                interval=(low, high),
                p_value=fitted.pvalues[k],
            )


def _terms(name: str, cells: list) -> Iterator[tuple[str, NDArray]]:
    """A number by standard deviations, or each group against the commonest and the very rare."""
    values = np.array(cells)
    if values.dtype.kind == "f":
        if len(values) and (spread := values.std()):
            yield f"{name}, per {spread:.3g} (a standard deviation)", values / spread
        return
    (usual, _), *others = Counter(cells).most_common()
    usual += " and rare values" * any(size < FEWEST_IN_A_GROUP for _, size in others)
    for value, size in sorted(others):
        if size >= FEWEST_IN_A_GROUP:
            yield f"{name} {value}, against {usual}", (values == value).astype(float)
