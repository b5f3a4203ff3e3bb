"""Bags of instances, and how they are sampled, batched and moved to a device."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

# In `Bag.marks`, the value of an instance that has no annotation.
UNANNOTATED = -1
FLOAT32_BYTES = 4


class Rows(Protocol):
    """An array, or something that reads like one. It is indexed by a slice or by sorted rows."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: Any, /) -> NDArray: ...


@dataclass(frozen=True)
class Bag:
    """The instances that share one label, such as the patches of a slide.

    Attributes:
        instances: (N, ...), in memory or on disk.
        positions: (N, 1 or 2), in steps of the series or of the patch grid.
        marks: (N,), the class number of each annotated instance, and -1 for the others.
        views: Other versions of the same instances, such as restained ones. Training draws one.
        means: (1 + views, features), the mean feature of the instances and of each view. If it is
            given, mean pooling does not have to read the bag.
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
        """The bag with its own instances or with one of its views, chosen at random."""
        if not self.views:
            return self
        versions = [self.instances, *self.views]
        return replace(self, instances=versions[rng.integers(len(versions))])

    def select(self, rows: NDArray) -> "Bag":
        """A bag of only these rows, without views."""
        positions = None if self.positions is None else self.positions[rows]
        marks = None if self.marks is None else self.marks[rows]
        return Bag(self.instances[rows], positions, marks)


@dataclass(frozen=True)
class Batch:
    """Bags padded to one length. `instances` is (B, N, ...); `mask` (B, N) is False at padding."""

    instances: Tensor
    mask: Tensor
    positions: Tensor | None = None

    def to(self, device: torch.device | str) -> "Batch":
        positions = None if self.positions is None else to_device(self.positions, device)
        return Batch(to_device(self.instances, device), to_device(self.mask, device), positions)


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


def cache_on_device(device: torch.device | str, bags: Sequence[Bag], room_bytes: int) -> list[Bag]:
    """All the bags, with a copy on the device for the first ones, as many as fit `room_bytes`."""

    def cached(rows: Rows) -> Rows:
        return _OnDevice(rows, _as_tensor(rows[:]).to(device))

    result = []
    needed_bytes = 0
    for bag in bags:
        needed_bytes += FLOAT32_BYTES * math.prod(bag.instances.shape) * (1 + len(bag.views))
        if needed_bytes <= room_bytes:
            instances = cached(bag.instances)
            bag = replace(bag, instances=instances, views=[cached(view) for view in bag.views])
        result.append(bag)
    return result


def to_device(tensor: Tensor, device: torch.device | str) -> Tensor:
    """The tensor on the device, without waiting for the work that is queued there."""
    if torch.device(device).type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def collate(bags: Sequence[Bag], rows: Sequence[NDArray | slice] | None = None) -> Batch:
    """Read the bags, or the given rows of each, into one batch.

    The batch has positions only if every bag has them.
    """
    if not rows:
        rows = [slice(None) for _ in bags]
    instances = []
    positions = []
    for bag, bag_rows in zip(bags, rows, strict=True):
        instances.append(read_rows(bag.instances, bag_rows))
        if bag.positions is not None:
            positions.append(read_rows(bag.positions, bag_rows))
    lengths = torch.tensor([part.shape[0] for part in instances])
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    have_positions = len(positions) == len(bags)
    return Batch(_pad(instances), mask, _pad(positions) if have_positions else None)


def sample_rows(length: int, size: int, rng: np.random.Generator) -> NDArray | slice:
    """`size` of `length` rows at random, in order; or all rows, if there are no more than that."""
    if size >= length:
        return slice(None)
    return np.sort(rng.permutation(length)[:size])


def group_by_size(sizes: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Group indices so that a padded group holds at most `budget` instances, or is one bag."""
    group: list[int] = []
    for index in sorted(range(len(sizes)), key=lambda i: sizes[i]):
        if group and (len(group) + 1) * sizes[index] > budget:
            yield group
            group = []
        group.append(index)
    if group:
        yield group


def read_rows(array: Rows, rows: NDArray | slice) -> Tensor:
    """The rows as float32, on the device that holds them. They may share the array's memory."""
    if not isinstance(array, _OnDevice):
        return _as_tensor(array[rows])
    if isinstance(rows, slice):
        return array.copy[rows]
    return array.copy[to_device(torch.from_numpy(rows), array.copy.device)]


def _as_tensor(array: NDArray) -> Tensor:
    return torch.from_numpy(np.require(array, np.float32, ["C", "W"]))


def _pad(parts: list[Tensor]) -> Tensor:
    """Stack the parts, padded with zeros. If any is on a GPU, the others are moved there."""
    if len(parts) == 1:
        return parts[0][None]
    device = next((part.device for part in parts if not part.is_cpu), "cpu")
    parts = [to_device(part, device) for part in parts]
    if len({len(part) for part in parts}) == 1:
        return torch.stack(parts)
    return pad_sequence(parts, batch_first=True)
