"""The clinical model, which is linear in the covariates, and its combination with the image.

Both give raw outputs on the scale of the network's, so the task calibrates all three alike.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from patchlight.store.model_info import CLINICAL, COMBINED, Clinical, Term
from patchlight.store.predictions import Covariates
from patchlight.tasks.base import FOLD_TEMPERATURE_SD, HeldOut, Loss, Task

# The prior standard deviations of a term's weight in the clinical model, and of a bias.
WEIGHT_SD = 1.0
BIAS_SD = 10.0
# The prior of the image's weight. Its mean lies between adding nothing and being taken as it is.
IMAGE_MEAN = 0.5
IMAGE_SD = 1.5
# How far a term's weight, and the bias, may move for each unit of spread that the image adds.
TERM_SHIFT = 0.25
BIAS_SHIFT = 0.5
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
    task: Task, trained: tuple[Bags, NDArray], held_out_bags: Bags, held_out: HeldOut
) -> tuple[Clinical, HeldOut]:
    """The two models' weights, and the combined model's outputs on which to calibrate it.

    The combined model is the clinical one, plus the part of the image's output that the covariates
    do not predict. The whole output would count twice an age that shows in the tissue. That part
    is weighted on the held-out bags, since on the `trained` ones the image seems to need no help.
    """
    bags, targets = trained
    terms = _terms([covariates for slides in bags for covariates in slides])
    trained_design = _design(terms, bags)
    held_out_design = _design(terms, held_out_bags)
    zeros = np.zeros((len(terms) + 1, len(task.outputs)))
    alone, _ = _fit(task.loss(targets, targets), trained_design, 0, zeros, WEIGHT_SD, BIAS_SD)

    assert held_out.of_trained
    image_of_trained = held_out.of_trained()
    repeated = _ridge(trained_design, image_of_trained, 1)
    repeated += _ridge(
        held_out_design, held_out.outputs - held_out_design @ repeated, TRAINED_BAGS_WORTH
    )
    added = held_out.outputs - held_out_design @ repeated

    # The held-out bags may be few. They move the clinical model's weights and calibration only
    # as far as the image adds something. A first fit, with those weights fixed, measures how far.
    loss = task.loss(held_out.targets, targets, held_out.folds)
    _, image = _fit(loss, held_out_design, added, alone, LEAST_SPREAD, BIAS_SD)
    spread = np.linalg.norm(added * image, axis=0) / math.sqrt(len(added) or 1)
    spread = spread.clip(min=LEAST_SPREAD)
    weights, image = _fit(
        loss, held_out_design, added, alone, TERM_SHIFT * spread, BIAS_SHIFT * spread
    )

    combined = weights - repeated * image
    clinical = Clinical(
        terms=terms, alone=alone.tolist(), combined=combined.tolist(), image=image.tolist()
    )
    return clinical, held_out._replace(
        outputs=with_covariates(clinical, held_out.outputs, held_out_bags)[COMBINED],
        of_trained=with_covariates(clinical, image_of_trained, bags)[COMBINED].copy,
        temperature_sd=FOLD_TEMPERATURE_SD * min(spread.max(), 1),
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
    """A standardised term for each numeric column, and a centred one for each group of the rest."""
    terms = []
    for column in rows[0]:
        values = np.array([row[column] for row in rows if row[column] is not None])
        if len(values) and values.dtype.kind == "f":
            scale = values.std() or 1
            span = (values.min(), values.max())
            terms.append(Term(column=column, centre=values.mean(), scale=scale, span=span))
        else:
            for group in np.unique(values).tolist():
                terms.append(Term(column=column, group=group, centre=np.mean(values == group)))
    return terms


def _design(terms: Sequence[Term], bags: Bags) -> NDArray:
    """The design matrix: a row for each bag, a column for each term, and a last column of ones."""
    design = np.ones((len(bags), len(terms) + 1))
    for row, slides in enumerate(bags):
        design[row, :-1] = [_term_value(term, slides) for term in terms]
    return design


def _term_value(term: Term, slides: Sequence[Covariates]) -> float:
    """A term's standardised mean in a bag's slides. If all lack it, 0 is the training mean."""
    cells = [slide.get(term.column) for slide in slides]
    known = [cell for cell in cells if cell is not None]
    if not known:
        return 0.0
    if term.group is None:
        numbers = [float(cell) for cell in known]
    else:
        numbers = [float(cell == term.group) for cell in known]
    return (sum(numbers) / len(numbers) - term.centre) / term.scale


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
    """The likeliest weights of the terms, and the likeliest weight of the image.

    The image's weight is never negative, since its heatmap would then contradict the prediction.
    """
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
