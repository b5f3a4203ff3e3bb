"""Scoring whole bags, of any size, with one model or an ensemble."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from patchlight.concurrency import threaded_map
from patchlight.errors import InputError
from patchlight.models.bags import Bag, Batch, collate, similar_sizes
from patchlight.models.base import MILModel, Output
from patchlight.models.committee import mean_output
from patchlight.models.devices import stopping_without_memory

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
