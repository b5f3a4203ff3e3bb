"""Bags of instances, and batches of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

UNMARKED = -1


class Rows(Protocol):
    """An array, or something that reads like one. It is indexed by a slice or by sorted rows."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: Any, /) -> NDArray: ...


@dataclass(frozen=True)
class Bag:
    """Instances, (N, ...), in memory or on disk, and their positions, (N, 1 or 2), in steps.

    `marks`, (N,), has the class number of each instance that someone has marked, and -1 elsewhere.
    `views` are other versions of the same instances, such as restained ones, for training to draw.
    """

    instances: Rows
    positions: NDArray | None = None
    marks: NDArray | None = None
    views: Sequence[Rows] = ()

    def __len__(self) -> int:
        return self.instances.shape[0]

    @classmethod
    def of_series(cls, values: ArrayLike) -> "Bag":
        """A series of (steps,) or (steps, channels), z-normalised by itself as in MILLET."""
        steps = np.asarray(values, np.float32)
        steps = steps.reshape(len(steps), -1)
        std = steps.std(axis=0, ddof=min(1, len(steps) - 1))
        scaled = (steps - steps.mean(axis=0)) / np.where(std > 0, std, 1)
        return cls(scaled, np.arange(len(steps))[:, None])

    def drawn(self, rng: np.random.Generator) -> "Bag":
        """The bag with its own instances or one of its views, at random."""
        if not self.views:
            return self
        return replace(
            self, instances=(self.instances, *self.views)[rng.integers(1 + len(self.views))]
        )

    def select(self, rows: NDArray) -> "Bag":
        positions, marks = (
            None if own is None else own[rows] for own in (self.positions, self.marks)
        )
        return Bag(self.instances[rows], positions, marks)


@dataclass(frozen=True)
class Batch:
    """Bags padded to one length: `instances` is (B, N, ...) and `mask` (B, N) marks real ones."""

    instances: Tensor
    mask: Tensor
    positions: Tensor | None = None

    def to(self, device: torch.device | str) -> "Batch":
        positions = None if self.positions is None else self.positions.to(device)
        return Batch(self.instances.to(device), self.mask.to(device), positions)


def collate(bags: Sequence[Bag], rows: Sequence[NDArray | slice] | None = None) -> Batch:
    """Read the bags, or the given rows of each, into one batch."""
    chosen = list(zip(bags, rows or [slice(None)] * len(bags), strict=True))
    instances = [bag.instances[some] for bag, some in chosen]
    lengths = torch.tensor([len(array) for array in instances])
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    positions = [bag.positions[some] for bag, some in chosen if bag.positions is not None]
    return Batch(_pad(instances), mask, _pad(positions) if len(positions) == len(bags) else None)


def similar_sizes(sizes: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Group indices so that a padded group holds at most `budget` instances, or is one bag."""
    group: list[int] = []
    for index in sorted(range(len(sizes)), key=sizes.__getitem__):
        if group and (len(group) + 1) * sizes[index] > budget:
            yield group
            group = []
        group.append(index)
    if group:
        yield group


def _pad(arrays: list[NDArray]) -> Tensor:
    if len(arrays) == 1:
        return torch.from_numpy(np.require(arrays[0], np.float32, ["C", "W"]))[None]
    padded = np.zeros((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), np.float32)
    for row, array in zip(padded, arrays, strict=True):
        row[: len(array)] = array
    return torch.from_numpy(padded)
