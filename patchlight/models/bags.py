"""Bags of instances, and batches of them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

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
    `means`, (1 + views, features), saves reading the bag for its mean feature in each view.
    """

    instances: Rows
    positions: NDArray | None = None
    marks: NDArray | None = None
    views: Sequence[Rows] = ()
    means: NDArray | None = None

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
            None if array is None else array[rows] for array in (self.positions, self.marks)
        )
        return Bag(self.instances[rows], positions, marks)


@dataclass(frozen=True)
class Batch:
    """Bags padded to one length: `instances` is (B, N, ...) and `mask` (B, N) marks real ones."""

    instances: Tensor
    mask: Tensor
    positions: Tensor | None = None

    def to(self, device: torch.device | str) -> "Batch":
        positions = None if self.positions is None else sent(self.positions, device)
        return Batch(sent(self.instances, device), sent(self.mask, device), positions)


@dataclass(frozen=True)
class _OnDevice:
    """Instances with a copy on the training device, from which batches are gathered there."""

    source: Rows
    copy: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    def __getitem__(self, rows: Any, /) -> NDArray:
        return self.source[rows]


def kept_on(device: torch.device | str, bags: Sequence[Bag], room_bytes: int) -> list[Bag]:
    """The bags, of which as many as fit the room have a copy on the device."""

    def keep(rows: Rows) -> Rows:
        return _OnDevice(rows, _as_tensor(rows[:]).to(device))

    sizes = [4 * math.prod(bag.instances.shape) * (1 + len(bag.views)) for bag in bags]
    return [
        replace(bag, instances=keep(bag.instances), views=[*map(keep, bag.views)]) if fits else bag
        for bag, fits in zip(bags, np.cumsum(sizes) <= room_bytes, strict=True)
    ]


def sent(tensor: Tensor, device: torch.device | str) -> Tensor:
    """The tensor on the device, without waiting for the work that is queued there."""
    if torch.device(device).type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def collate(bags: Sequence[Bag], rows: Sequence[NDArray | slice] | None = None) -> Batch:
    """Read the bags, or the given rows of each, into one batch."""
    chosen = list(zip(bags, rows or [slice(None)] * len(bags), strict=True))
    instances = [_read(bag.instances, some) for bag, some in chosen]
    lengths = torch.tensor([len(part) for part in instances])
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    places = [_read(bag.positions, some) for bag, some in chosen if bag.positions is not None]
    return Batch(_pad(instances), mask, _pad(places) if len(places) == len(bags) else None)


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


def _read(array: Rows, rows: NDArray | slice) -> Tensor:
    if not isinstance(array, _OnDevice):
        return _as_tensor(array[rows])
    if isinstance(rows, slice):
        return array.copy[rows]
    return array.copy[sent(torch.from_numpy(rows), array.copy.device)]


def _as_tensor(array: NDArray) -> Tensor:
    return torch.from_numpy(np.require(array, np.float32, ["C", "W"]))


def _pad(parts: list[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0][None]
    device = next((part.device for part in parts if not part.is_cpu), "cpu")
    parts = [sent(part, device) for part in parts]
    if len(set(map(len, parts))) == 1:
        return torch.stack(parts)
    return pad_sequence(parts, batch_first=True)
