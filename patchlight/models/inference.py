"""Scoring whole bags of any size, and measuring how well instance scores explain a model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from patchlight.concurrency import threaded_map
from patchlight.devices import stopping_without_memory
from patchlight.errors import InputError
from patchlight.models.bags import Bag, Batch, collate, similar_sizes
from patchlight.models.base import MILModel, Output
from patchlight.models.ensemble import mean_output

VALUES_PER_PASS = 8_000_000


@dataclass(frozen=True)
class BagScores:
    """A model's `Output` for one bag, as arrays without the batch axis."""

    bag_logits: NDArray[np.float32]
    instance_logits: NDArray[np.float32] | None = None
    weights: NDArray[np.float32] | None = None
    evidence: NDArray[np.float32] | None = None

    @property
    def has_instance_scores(self) -> bool:
        return any(part is not None for part in (self.instance_logits, self.weights, self.evidence))


def instances_per_pass(bag: Bag) -> int:
    """How many such instances one pass holds. Even the smallest has an embedding."""
    return max(1, VALUES_PER_PASS // max(int(np.prod(bag.instances.shape[1:])), 256))


@stopping_without_memory()
def score_bags(models: MILModel | Sequence[MILModel], bags: Sequence[Bag]) -> list[BagScores]:
    """Score every instance of every bag. An ensemble's outputs are averaged."""
    scores = dict(_each_scored(models, bags))
    return [scores[index] for index in range(len(bags))]


@stopping_without_memory()
def bag_logits(models: MILModel | Sequence[MILModel], bags: Sequence[Bag]) -> NDArray[np.float32]:
    """(bags, classes). Unlike `score_bags`, it keeps nothing that grows with the bags' size."""
    logits = {index: scores.bag_logits for index, scores in _each_scored(models, bags)}
    return np.array([logits[index] for index in range(len(bags))])


@torch.no_grad()
def _each_scored(
    models: MILModel | Sequence[MILModel], bags: Sequence[Bag]
) -> Iterator[tuple[int, BagScores]]:
    ensemble = [model.eval() for model in ([models] if isinstance(models, MILModel) else models)]
    if any(len(bag) == 0 for bag in bags):
        raise InputError("A bag has no instances. Leave empty bags out.")
    budget = instances_per_pass(bags[0]) if bags else 1
    for group in similar_sizes([len(bag) for bag in bags], budget):
        outputs = _outputs(ensemble, [bags[index] for index in group], budget)
        means = {k: v.cpu() for k, v in vars(mean_output(outputs)).items() if v is not None}
        logits = means.pop("bag_logits").numpy()
        for row, index in enumerate(group):
            of_instances = {
                name: mean[row, : len(bags[index])].numpy() for name, mean in means.items()
            }
            yield index, BagScores(logits[row], **of_instances)


def _outputs(ensemble: list[MILModel], bags: list[Bag], budget: int) -> list[Output]:
    """Each model's output. A lone bag that exceeds the budget is read and embedded in pieces."""
    device = ensemble[0].device
    if len(bags[0]) <= budget or ensemble[0].reads_series:
        batch = collate(bags).to(device)
        return [model(batch) for model in ensemble]

    embedded, positions = embed_bag(ensemble, bags[0])
    mask = torch.ones(1, len(bags[0]), dtype=torch.bool, device=device)
    return [model.pool(embedded.pop(0), mask, positions) for model in ensemble]


@torch.no_grad()
def embed_bag(ensemble: list[MILModel], bag: Bag) -> tuple[list[Tensor], Tensor | None]:
    """Each model's (1, N, width), from pieces that fit a pass, and the (1, N, axes) positions."""
    device, budget = ensemble[0].device, instances_per_pass(bag)

    def read(start: int) -> Batch:
        return collate([bag], [slice(start, start + budget)]).to(device)

    embedded: list[list[Tensor]] = [[] for _ in ensemble]
    for piece in threaded_map(read, range(0, len(bag), budget), threads=1, ahead=1):
        for model, parts in zip(ensemble, embedded, strict=True):
            parts.append(model.embed(piece.instances, piece.mask))
    places = bag.positions
    positions = None if places is None else torch.tensor(places, device=device).float()[None]
    return [torch.cat(embedded.pop(0), dim=1) for _ in ensemble], positions


DELETIONS = 10
DELETED_PERCENT = 5
RANDOM_ORDERS = 3


def explanation(scores: BagScores, of_class: int) -> NDArray[np.float32]:
    """The score by which MILLET ranks instances, from whatever the model has."""
    logits = None if scores.instance_logits is None else scores.instance_logits[:, of_class]
    if logits is not None:
        return logits if scores.weights is None else scores.weights * logits
    if scores.evidence is not None:
        return scores.evidence[:, of_class]
    assert scores.weights is not None
    return scores.weights


@stopping_without_memory()
def aopcr(models: MILModel | Sequence[MILModel], bag: Bag, seed: int = 0) -> float:
    """How much more the predicted class's logit falls when its top instances go than random ones.

    5%, 10%, ... 50% of the bag are deleted. The rest keep their order and their positions.
    """
    ensemble = [models] if isinstance(models, MILModel) else list(models)
    whole = Bag(bag.instances[:], bag.positions)
    (scores,) = score_bags(ensemble, [whole])
    logits_of = _scorer_of_parts(ensemble, whole)
    predicted = int(scores.bag_logits.argmax())
    rng = np.random.default_rng(seed)
    orders = [np.argsort(-explanation(scores, predicted), kind="stable")]
    orders += [rng.permutation(len(bag)) for _ in range(RANDOM_ORDERS)]
    falls = np.zeros(len(orders))
    for step in range(1, DELETIONS + 1):
        deleted = len(bag) * step * DELETED_PERCENT // 100
        rests = logits_of([np.sort(order[deleted:]) for order in orders])
        falls += scores.bag_logits[predicted] - rests[:, predicted]
    # MILLET's code counts the step that deletes nothing, and published figures follow it.
    return float(falls[0] - falls[1:].mean()) / (DELETIONS + 1)


def _scorer_of_parts(ensemble: list[MILModel], bag: Bag) -> Callable[[list[NDArray]], NDArray]:
    """From sets of rows, all of one size, to the logits of the bags that hold only those."""
    if ensemble[0].reads_series:
        return lambda parts: bag_logits(ensemble, [bag.select(rows) for rows in parts])
    # An instance's embedding is the same whichever others are deleted.
    embedded, positions = embed_bag(ensemble, bag)

    @torch.no_grad()
    def logits_of(parts: list[NDArray]) -> NDArray:
        rows = torch.from_numpy(np.stack(parts)).to(ensemble[0].device)
        mask, places = rows >= 0, None if positions is None else positions[0, rows]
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
