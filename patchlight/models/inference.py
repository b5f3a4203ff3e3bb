"""Scoring complete bags of any size, and measuring how well instance scores explain a model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from patchlight.concurrency import threaded_map
from patchlight.devices import stopping_without_memory
from patchlight.errors import InputError
from patchlight.models.bags import Bag, Batch, collate, group_by_size
from patchlight.models.base import MILModel, Output
from patchlight.models.ensemble import mean_output

# One forward pass holds about this many feature values.
VALUES_PER_PASS = 8_000_000
# Small bags share a pass, up to this part of one. The copy that joins them then stays in the cache.
SHARED_PASS = 1 / 8
# A small instance counts as this many values, because its embedding needs memory too.
LEAST_VALUES_PER_INSTANCE = 256

# AOPCR deletes instances in this many steps, and compares with this many random orders.
DELETIONS = 10
DELETED_PERCENT = 5
RANDOM_ORDERS = 3


@dataclass(frozen=True)
class BagScores:
    """A model's `Output` for one bag, as arrays without the batch axis."""

    bag_logits: NDArray[np.float32]
    instance_logits: NDArray[np.float32] | None = None
    weights: NDArray[np.float32] | None = None
    evidence: NDArray[np.float32] | None = None
    attention_logits: NDArray[np.float32] | None = None

    @property
    def has_instance_scores(self) -> bool:
        return any(part is not None for part in (self.instance_logits, self.weights, self.evidence))


def instances_per_pass(bag: Bag) -> int:
    """How many instances of this bag's shape one forward pass holds."""
    values = int(np.prod(bag.instances.shape[1:]))
    return max(1, VALUES_PER_PASS // max(values, LEAST_VALUES_PER_INSTANCE))


@stopping_without_memory()
def score_bags(models: MILModel | Sequence[MILModel], bags: Sequence[Bag]) -> list[BagScores]:
    """Score every instance of every bag. An ensemble's outputs are averaged."""
    scores = dict(_each_scored(models, bags))
    return [scores[index] for index in range(len(bags))]


@stopping_without_memory()
def bag_logits(models: MILModel | Sequence[MILModel], bags: Sequence[Bag]) -> NDArray[np.float32]:
    """The bags' logits, (bags, classes). Unlike `score_bags`, it keeps no scores of instances."""
    logits = {index: scores.bag_logits for index, scores in _each_scored(models, bags)}
    return np.array([logits[index] for index in range(len(bags))])


@torch.no_grad()
def _each_scored(
    models: MILModel | Sequence[MILModel], bags: Sequence[Bag]
) -> Iterator[tuple[int, BagScores]]:
    """Yield each bag's index and scores, from the smallest bag to the largest."""
    ensemble = [model.eval() for model in _as_list(models)]
    if any(len(bag) == 0 for bag in bags):
        raise InputError("A bag has no instances. Leave empty bags out.")
    budget = instances_per_pass(bags[0]) if bags else 1
    for group in group_by_size([len(bag) for bag in bags], int(SHARED_PASS * budget)):
        outputs = _outputs(ensemble, [bags[index] for index in group], budget)
        mean = vars(mean_output(outputs))
        arrays = {name: tensor.cpu().numpy() for name, tensor in mean.items() if tensor is not None}
        logits = arrays.pop("bag_logits")
        for row, index in enumerate(group):
            length = len(bags[index])
            unpadded = {name: array[row, :length] for name, array in arrays.items()}
            yield index, BagScores(logits[row], **unpadded)


def _as_list(models: MILModel | Sequence[MILModel]) -> list[MILModel]:
    return [models] if isinstance(models, MILModel) else list(models)


def _outputs(ensemble: list[MILModel], bags: list[Bag], budget: int) -> list[Output]:
    """Each model's output. A single bag that exceeds the budget is read and embedded in pieces."""
    device = ensemble[0].device
    if len(bags[0]) <= budget or ensemble[0].reads_series:
        batch = collate(bags).to(device)
        return [model(batch) for model in ensemble]

    embedded, positions = embed_bag(ensemble, bags[0])
    mask = torch.ones(1, len(bags[0]), dtype=torch.bool, device=device)
    # Popping frees each model's embeddings as soon as they are pooled.
    return [model.pool(embedded.pop(0), mask, positions) for model in ensemble]


@torch.no_grad()
def embed_bag(ensemble: list[MILModel], bag: Bag) -> tuple[list[Tensor], Tensor | None]:
    """Embed a bag in pieces. Returns each model's (1, N, width), and the (1, N, axes) positions."""
    device = ensemble[0].device
    budget = instances_per_pass(bag)

    def read(start: int) -> Batch:
        return collate([bag], [slice(start, start + budget)]).to(device)

    embedded: list[list[Tensor]] = [[] for _ in ensemble]
    for piece in threaded_map(read, range(0, len(bag), budget), threads=1, ahead=1):
        for model, parts in zip(ensemble, embedded, strict=True):
            parts.append(model.embed(piece.instances, piece.mask))
    positions = None
    if bag.positions is not None:
        positions = torch.tensor(bag.positions, device=device).float()[None]
    # Popping frees each model's pieces as soon as they are joined.
    return [torch.cat(embedded.pop(0), dim=1) for _ in ensemble], positions


def explanation(scores: BagScores, of_class: int) -> NDArray[np.float32]:
    """The score by which MILLET ranks instances, from whatever the model has."""
    if scores.instance_logits is not None:
        logits = scores.instance_logits[:, of_class]
        return logits if scores.weights is None else scores.weights * logits
    if scores.evidence is not None:
        return scores.evidence[:, of_class]
    assert scores.weights is not None
    return scores.weights


@stopping_without_memory()
def aopcr(models: MILModel | Sequence[MILModel], bag: Bag, seed: int = 0) -> float:
    """MILLET's area over the perturbation curve, relative to random orders.

    It is how much further the predicted class's logit falls when the top instances are deleted than
    when random ones are. 5%, 10%, ... 50% of the bag are deleted. The remaining instances keep
    their order and their positions.
    """
    ensemble = _as_list(models)
    loaded = Bag(bag.instances[:], bag.positions)
    (scores,) = score_bags(ensemble, [loaded])
    logits_of = _subset_scorer(ensemble, loaded)
    predicted = int(scores.bag_logits.argmax())
    rng = np.random.default_rng(seed)
    orders = [np.argsort(-explanation(scores, predicted), kind="stable")]
    orders += [rng.permutation(len(bag)) for _ in range(RANDOM_ORDERS)]
    falls = np.zeros(len(orders))
    for step in range(1, DELETIONS + 1):
        deleted = len(bag) * step * DELETED_PERCENT // 100
        remaining_logits = logits_of([np.sort(order[deleted:]) for order in orders])
        falls += scores.bag_logits[predicted] - remaining_logits[:, predicted]
    # MILLET's code counts the step that deletes nothing, and published figures follow it.
    return float(falls[0] - falls[1:].mean()) / (DELETIONS + 1)


def _subset_scorer(ensemble: list[MILModel], bag: Bag) -> Callable[[list[NDArray]], NDArray]:
    """A function from sets of the bag's rows, all of one size, to the logits of each set."""
    if ensemble[0].reads_series:
        return lambda parts: bag_logits(ensemble, [bag.select(rows) for rows in parts])
    # An instance's embedding is the same whichever others are deleted.
    embedded, positions = embed_bag(ensemble, bag)

    @torch.no_grad()
    def logits_of(parts: list[NDArray]) -> NDArray:
        rows = torch.from_numpy(np.stack(parts)).to(ensemble[0].device)
        mask = torch.ones_like(rows, dtype=torch.bool)
        places = None if positions is None else positions[0, rows]
        pairs = zip(ensemble, embedded, strict=True)
        logits = [model.pool(vectors[0, rows], mask, places).bag_logits for model, vectors in pairs]
        return torch.stack(logits).mean(dim=0).cpu().numpy()

    return logits_of


def ndcg_at_n(scores: ArrayLike, is_relevant: ArrayLike) -> float:
    """1 if the n relevant instances have the n highest scores; NaN if none is relevant."""
    relevant = np.asarray(is_relevant, bool)
    gains = 1 / np.log2(np.arange(relevant.sum()) + 2)
    top = np.argsort(-np.asarray(scores), kind="stable")[: len(gains)]
    return float(gains[relevant[top]].sum() / gains.sum()) if len(gains) else float("nan")
