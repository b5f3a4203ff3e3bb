"""The clinical model, which is linear in the covariates, and its combination with the image.

Both give raw outputs on the scale of the network's, so the task calibrates them as it does that.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from patchlight.store.model_info import CLINICAL, COMBINED, Clinical, Term
from patchlight.store.predictions import Covariates
from patchlight.tasks.base import FOLD_TEMPERATURE_SD, HeldOut, Loss, Task

# The prior standard deviations of a term's weight in the clinical model, and of a bias.
WEIGHT_SD, BIAS_SD = 1.0, 10.0
# The prior of the image's weight. Its mean lies between adding nothing and being taken as it is.
IMAGE_MEAN, IMAGE_SD = 0.5, 1.5
# How far a term's weight, and the bias, may move for each unit of spread that the image adds.
TERM_SHIFT, BIAS_SHIFT = 0.25, 0.5
# The spread that an image of no use counts for, since a prior needs some width.
LEAST_SPREAD = 0.01
# How many held-out bags the training bags are worth, in finding what the image repeats.
TRAINED_BAGS_WORTH = 20
IN_WORDS = (
    "The clinical model was a ridge regression of the task's kind on {columns}. The combined model "
    "added the part of the image model's held-out output that those columns did not predict, with "
    "the other weights shrunk towards the clinical model's. A missing value counted as the "
    "training patients' mean."
)
Bags = Sequence[Sequence[Covariates]]
"""For each bag, the covariates of each of its slides."""


def fit_clinical(
    task: Task, trained: tuple[Bags, NDArray], tried: Bags, held_out: HeldOut
) -> tuple[Clinical, HeldOut]:
    """The two models' weights, and the combined model's outputs on which to calibrate it.

    The combined model is the clinical one, plus the part of the image's output that the covariates
    do not predict. The whole output would count twice an age that shows in the tissue. That part
    is weighed on the bags `tried`, since on the `trained` ones the image seems to need no help.
    """
    bags, targets = trained
    terms = _terms([covariates for slides in bags for covariates in slides])
    seen, unseen = _design(terms, bags), _design(terms, tried)
    zeros = np.zeros((len(terms) + 1, len(task.outputs)))
    alone, _ = _fit(task.loss(targets, targets), seen, 0, zeros, WEIGHT_SD, BIAS_SD)

    assert held_out.of_trained
    image_of_seen = held_out.of_trained()
    repeated = _ridge(seen, image_of_seen, 1)
    repeated += _ridge(unseen, held_out.outputs - unseen @ repeated, TRAINED_BAGS_WORTH)
    added = held_out.outputs - unseen @ repeated

    # The held-out bags may be few. They move the clinical model's weights and calibration only
    # as far as the image adds something, which a first fit with those weights held still tells.
    loss = task.loss(held_out.targets, targets, held_out.folds)
    _, image = _fit(loss, unseen, added, alone, LEAST_SPREAD, BIAS_SD)
    spread = np.linalg.norm(added * image, axis=0) / math.sqrt(len(added) or 1)
    spread = spread.clip(min=LEAST_SPREAD)
    weights, image = _fit(loss, unseen, added, alone, TERM_SHIFT * spread, BIAS_SHIFT * spread)

    combined = weights - repeated * image
    clinical = Clinical(
        terms=terms, alone=alone.tolist(), combined=combined.tolist(), image=image.tolist()
    )
    return clinical, held_out._replace(
        outputs=with_covariates(clinical, held_out.outputs, tried)[COMBINED],
        of_trained=with_covariates(clinical, image_of_seen, bags)[COMBINED].copy,
        doubt=FOLD_TEMPERATURE_SD * min(spread.max(), 1),
        offset_sd=BIAS_SHIFT * spread.max(),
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


def _ridge(design: NDArray, outputs: NDArray, penalty: float) -> NDArray:
    penalised = design.T @ design + penalty * np.eye(design.shape[1])
    return np.linalg.solve(penalised, design.T @ outputs)


def _fit(
    loss: Loss,
    design: NDArray,
    image: NDArray | float,
    expected: NDArray,
    term_sd: NDArray | float,
    bias_sd: NDArray | float,
) -> tuple[NDArray, NDArray]:
    """The likeliest weights of the terms, and of the image. Its map forbids a negative one."""
    from scipy.optimize import minimize

    outputs = expected.shape[1]
    prior = np.vstack([expected, np.full(outputs, IMAGE_MEAN)])
    sd = np.empty_like(prior)
    sd[:-2] = term_sd
    sd[-2] = bias_sd
    sd[-1] = IMAGE_SD

    # The search is in standard deviations from the prior, where narrow priors do not slow it.
    def posterior(steps: NDArray) -> tuple[float, NDArray]:
        weights = prior + sd * steps.reshape(prior.shape)
        value, gradient = loss(design @ weights[:-1] + image * weights[-1])
        slopes = np.vstack([design.T @ gradient, np.sum(gradient * image, axis=0)])
        return value + steps @ steps / 2, (sd * slopes).ravel() + steps

    bounds = [(None, None)] * expected.size + [(-IMAGE_MEAN / IMAGE_SD, None)] * outputs
    steps = minimize(posterior, np.zeros(prior.size), jac=True, bounds=bounds).x
    best = prior + sd * steps.reshape(prior.shape)
    return best[:-1], best[-1]
