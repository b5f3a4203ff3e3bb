"""The regression of a paper's forest plot: the outcome on some columns and the image's score."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from patchlight.store.metrics import Adjusted, Effect
from patchlight.store.predictions import Covariates
from patchlight.tasks.regressions import FEWEST_EVENTS, Fit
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
    is_whole = np.array([None not in row.values() for row in cells])
    rows, whole, names = labelled.select(is_whole), list(compress(cells, is_whole)), list(cells[0])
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
        of_sites = None if sites is None else sites[is_whole][known]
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
