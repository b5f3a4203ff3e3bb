"""Which instances of which bags each training step sees."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from patchlight.models.bags import Bag, similar_sizes
from patchlight.models.base import MILModel
from patchlight.models.inference import instances_per_pass
from patchlight.models.schedule import Schedule

NEIGHBOURHOOD_BLOCK = 8
# A step that cannot be split may take the memory of so many passes. Beyond that, bags are sampled.
WHOLE_STEP_PASSES = 8


@dataclass(frozen=True)
class Pass:
    """One forward pass: its bags, the rows of each, and whether it is the last of its step."""

    bags: list[int]
    rows: list[NDArray | slice]
    ends_step: bool


def plan_epoch(
    bags: Sequence[Bag], model: MILModel, schedule: Schedule, rng: np.random.Generator
) -> Iterator[Pass]:
    dropout = (
        model.instance_dropout if schedule.instance_dropout is None else schedule.instance_dropout
    )

    def size_of(bag: Bag) -> int:
        if model.reads_series:  # Leaving out steps would put jumps into a series.
            return len(bag)
        kept = math.ceil(len(bag) * (1 - dropout))
        return min(kept, schedule.instances_per_bag)

    def rows_of(bag: Bag, size: int) -> NDArray | slice:
        if model.reads_neighbours and bag.positions is not None and size < len(bag):
            return _sample_blocks(bag.positions, size, rng)
        return sample_rows(len(bag), size, rng)

    order = rng.permutation(len(bags)).tolist()
    budget = instances_per_pass(bags[0])
    per_step = schedule.step_size(len(bags), model.objective.least_step)
    for start in range(0, len(order), per_step):
        step = order[start : start + per_step]
        sizes = [size_of(bags[index]) for index in step]
        groups = list(similar_sizes(sizes, budget))
        if model.objective.needs_whole_step:
            groups = [list(range(len(step)))]
            sizes = [min(size, max(1, WHOLE_STEP_PASSES * budget // len(step))) for size in sizes]
        for group in groups:
            rows = [rows_of(bags[step[i]], sizes[i]) for i in group]
            yield Pass([step[i] for i in group], rows, group is groups[-1])


def sample_rows(length: int, size: int, rng: np.random.Generator) -> NDArray | slice:
    return slice(None) if size >= length else np.sort(rng.permutation(length)[:size])


def _sample_blocks(positions: NDArray, size: int, rng: np.random.Generator) -> NDArray:
    """Rows in whole blocks: instances drawn one by one would have no neighbours left."""
    side = NEIGHBOURHOOD_BLOCK if len(positions) > 16 * NEIGHBOURHOOD_BLOCK**2 else 1
    shift = rng.integers(side, size=positions.shape[1])
    cells = ((positions - positions.min(axis=0) + shift) // side).astype(np.int64)
    keys = np.ravel_multi_index(tuple(cells.T), cells.max(axis=0) + 1)
    blocks, block_of = np.unique(keys, return_inverse=True)
    return np.sort(np.argsort(rng.permutation(len(blocks))[block_of], kind="stable")[:size])
