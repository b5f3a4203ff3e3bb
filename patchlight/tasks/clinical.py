"""The clinical model, which is linear in the covariates, and its combination with the image.

Both give raw outputs on the scale of the network's, so the task calibrates them as it does that.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from patchlight.store.model_info import CLINICAL, COMBINED, Clinical, Term
from patchlight.store.predictions import Covariates
from patchlight.tasks.base import HeldOut, Loss, Task

# The priors' standard deviations: of a term's weight around 0, of how far the image moves it from
# there, of the image's own weight around 1, and of a bias.
WEIGHT_DOUBT, SHIFT_DOUBT, IMAGE_DOUBT, BIAS_DOUBT = 1.0, 0.25, 1.0, 10.0
IN_WORDS = (
    "The clinical model was a ridge regression of the task's kind on {columns}. The combined model "
    "added the image model's held-out output, with the other weights shrunk towards the clinical "
    "model's. A missing value counted as the training patients' mean."
)
Bags = Sequence[Sequence[Covariates]]
"""For each bag, the covariates of each of its slides."""


def fit_clinical(
    task: Task, trained: tuple[Bags, NDArray], tried: Bags, held_out: HeldOut
) -> Clinical:
    """From all `trained` bags, and from the image's outputs for the bags `tried`, which it has not
    seen: on the others it would seem to need no help.
    """
    (bags, targets), outputs = trained, len(task.outputs)
    terms = _terms([covariates for slides in bags for covariates in slides])
    doubts = np.array([WEIGHT_DOUBT] * len(terms) + [BIAS_DOUBT])
    zeros = np.zeros((len(doubts), outputs))
    alone = _fit(task.loss(targets, targets), _design(terms, bags), 0, zeros, doubts)[0]
    combined, image = _fit(
        task.loss(held_out.targets, targets, held_out.folds),
        _design(terms, tried),
        held_out.outputs,
        alone,
        np.where(doubts == BIAS_DOUBT, BIAS_DOUBT, SHIFT_DOUBT),
    )
    return Clinical(
        terms=terms, alone=alone.tolist(), combined=combined.tolist(), image=image.tolist()
    )


def with_covariates(clinical: Clinical | None, image: NDArray, bags: Bags) -> dict[str, NDArray]:
    """The raw outputs of the clinical and combined models, by name, if there are such."""
    if clinical is None:
        return {}
    design = _design(clinical.terms, bags)
    combined = design @ clinical.combined + image * clinical.image
    return {CLINICAL: design @ clinical.alone, COMBINED: combined}


def _terms(rows: Sequence[Covariates]) -> list[Term]:
    terms = []
    for column in rows[0]:
        values = np.array([row[column] for row in rows if row[column] is not None])
        if len(values) and values.dtype.kind == "f":
            scale, span = values.std() or 1, (values.min(), values.max())
            terms.append(Term(column=column, centre=values.mean(), scale=scale, span=span))
        else:
            groups = np.unique(values).tolist()
            terms += [Term(column=column, group=g, centre=np.mean(values == g)) for g in groups]
    return terms


def _design(terms: Sequence[Term], bags: Bags) -> NDArray:
    """A row for each bag: each term's mean in the slides that have it, or else 0; and then 1."""

    def value(term: Term, slides: Sequence[Covariates]) -> float:
        known = [cell for slide in slides if (cell := slide.get(term.column)) is not None]
        numbers = [float(cell if term.group is None else cell == term.group) for cell in known]
        return (sum(numbers) / len(numbers) - term.centre) / term.scale if known else 0.0

    rows = [[*(value(term, slides) for term in terms), 1.0] for slides in bags]
    return np.reshape(rows, (len(bags), len(terms) + 1))


def _fit(
    loss: Loss, design: NDArray, image: NDArray | float, expected: NDArray, doubts: NDArray
) -> tuple[NDArray, NDArray]:
    """The likeliest weights of the terms, and of the image. Its map forbids a negative one."""
    from scipy.optimize import minimize

    outputs = expected.shape[1]
    prior, doubt = np.vstack([expected, np.ones(outputs)]), np.append(doubts, IMAGE_DOUBT)[:, None]

    def posterior(values: NDArray) -> tuple[float, NDArray]:
        weights = values.reshape(prior.shape)
        value, gradient = loss(design @ weights[:-1] + image * weights[-1])
        pull = (weights - prior) / doubt
        slopes = np.vstack([design.T @ gradient, np.sum(gradient * image, axis=0)])
        return value + np.square(pull).sum() / 2, (slopes + pull / doubt).ravel()

    bounds = [(None, None)] * expected.size + [(0, None)] * outputs
    best = minimize(posterior, prior.ravel(), jac=True, bounds=bounds).x.reshape(prior.shape)
    return best[:-1], best[-1]
