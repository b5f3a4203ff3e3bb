"""The one trainer, for every model and every kind of bag."""

import copy
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn import functional
from torch.optim.adamw import adamw

from patchlight.concurrency import threaded_map
from patchlight.devices import free_gpu_memory, is_out_of_memory, stopping_without_memory
from patchlight.errors import InputError, StoppedError
from patchlight.models.bags import UNMARKED, Bag, Batch, collate, kept_on, sent, similar_sizes
from patchlight.models.base import MILModel
from patchlight.models.catalog import ModelSpec, Schedule
from patchlight.models.inference import bag_logits, instances_per_pass
from patchlight.models.objective import CrossEntropy, Objective

log = logging.getLogger(__name__)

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


MOST_VALUES = 32_000_000
MARKS_PER_STEP = 256
MARK_LOSS = 2.0


@dataclass(frozen=True)
class Marks:
    """Marked instances of all bags together, so that every step learns from the few marked bags.

    `chances` makes classes count alike, and a large region count less than its size.
    """

    instances: Tensor
    classes: Tensor
    chances: Tensor

    @classmethod
    def of(
        cls, bags: Sequence[Bag], outputs: int, model: MILModel, rng: np.random.Generator
    ) -> "Marks | None":
        groups = [
            (Bag(view), int(label), np.flatnonzero(bag.marks == label))
            for bag in bags
            if bag.marks is not None
            for view in (bag.instances, *bag.views)
            for label in np.unique(_checked(bag, outputs))
            if label != UNMARKED
        ]
        if not groups:
            return None
        if not model.independent_instances:
            raise InputError("Marks need a model that scores each instance alone.")
        most = max(1, MOST_VALUES // (len(groups) * int(np.prod(bags[0].instances.shape[1:]))))
        instances, classes, chances = [], [], []
        for bag, label, rows in groups:
            kept = rows[sample_rows(len(rows), most, rng)]
            instances.append(collate([bag], [kept]).instances[0].cpu())
            classes.append(torch.full((len(kept),), label))
            chances.append(torch.full((len(kept),), len(rows) ** 0.5 / len(kept)))
        labels, weights = torch.cat(classes), torch.cat(chances)
        weights = weights / labels.bincount(weights)[labels]
        return cls(*(part.to(model.device) for part in (torch.cat(instances), labels, weights)))

    def loss(self, model: MILModel) -> Tensor:
        rows = self.chances.multinomial(MARKS_PER_STEP, replacement=True)
        # Each is a bag of its own, whose place cannot move its logits.
        mask = torch.ones(len(rows), 1, dtype=torch.bool, device=rows.device)
        batch = Batch(self.instances[rows, None], mask, self.instances.new_zeros(len(rows), 1, 2))
        logits = model(model.varied(batch)).instance_logits[:, 0]
        return MARK_LOSS * functional.cross_entropy(logits, self.classes[rows])


def _checked(bag: Bag, outputs: int) -> np.ndarray:
    marks = np.asarray(bag.marks)
    if marks.shape != (len(bag),) or not np.isin(marks, np.arange(UNMARKED, outputs)).all():
        raise InputError(f"Marks must be one for each instance: -1, or from 0 to {outputs - 1}.")
    return marks


SCALING_VALUES = 16_000_000
READING_THREADS = 2
# Of a GPU's free memory, for bags that stay there.
DEVICE_SHARE = 0.6


@dataclass(frozen=True)
class Fit:
    """A trained model, the epoch it is from (counting from 1), and each epoch's validation loss."""

    model: MILModel
    epoch: int
    validation_losses: list[float]


@stopping_without_memory()
def fit(
    spec: ModelSpec | MILModel,
    bags: Sequence[Bag],
    labels: ArrayLike,
    *,
    objective: Objective | None = None,
    validation: tuple[Sequence[Bag], ArrayLike] | None = None,
    schedule: Schedule | None = None,
    augment: Callable[[Tensor], Tensor] | None = None,
    seed: int = 0,
    device: str = "cpu",
    on_epoch: Callable[[int], None] = lambda epoch: None,
) -> Fit:
    """Train a model on labelled bags. Without an `objective`, labels are class numbers.

    A model of your own is copied, and so left as it is.
    The last epoch whose loss on `validation` is not clearly above the lowest is kept. Scaling is
    fitted on `bags` alone. `augment` may change each training batch's (B, N, ...) instances.
    """
    schedule, objective = schedule or Schedule(), objective or CrossEntropy()
    shape, outputs = _sizes(spec, bags)
    targets = checked_targets(shape, outputs, objective, bags, labels)
    held_out = None
    if validation is not None:
        held_out = validation[0], checked_targets(shape, outputs, objective, *validation)

    def train(bags: Sequence[Bag]) -> Fit:
        rng, stopping = np.random.default_rng(seed), _Stopping(*held_out) if held_out else None
        with torch.random.fork_rng([device] if device != "cpu" else []):
            torch.manual_seed(seed)
            model = spec.build() if isinstance(spec, ModelSpec) else copy.deepcopy(spec).cpu()
            model.objective = objective
            first = [bag.drawn(rng) for bag in bags]
            model.standardise.fit(_sample_for_scaling(first, rng))
            model.to(device).prepare(first, targets, rng)
            learner = _Learner(model, schedule, augment, Marks.of(bags, outputs, model, rng))
            kept, kept_epoch = learner.averaged, 0
            for epoch in range(1, schedule.epochs + 1):
                learner.run_epoch(epoch, [bag.drawn(rng) for bag in bags], targets, rng)
                if stopping is None:
                    kept_epoch = epoch
                elif stopping.is_no_worse(learner.averaged):
                    kept, kept_epoch = copy.deepcopy(learner.averaged), epoch
                on_epoch(epoch)
                if epoch - kept_epoch >= schedule.patience:
                    break
        return Fit(kept.eval(), kept_epoch, stopping.losses if stopping else [])

    return train(bags) if device == "cpu" else _with_bags_on(device, bags, train)


def _with_bags_on(device: str, bags: Sequence[Bag], train: Callable[[Sequence[Bag]], Fit]) -> Fit:
    """Train with the bags that fit on the GPU. If that leaves too little, start again with none."""
    try:
        return train(kept_on(device, bags, int(DEVICE_SHARE * free_gpu_memory(device))))
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    # Out here, the traceback no longer holds the bags.
    log.info("%s ran out of memory, so the bags are now sent to it for each step.", device)
    torch.cuda.empty_cache()
    return train(bags)


class _Stopping:
    """Early stopping that allows for noise: the lowest loss of a few bags comes far too early."""

    def __init__(self, bags: Sequence[Bag], labels: Tensor) -> None:
        self._bags = bags
        self._labels = labels
        self._best = torch.zeros(len(bags))
        self.losses: list[float] = []

    def is_no_worse(self, model: MILModel) -> bool:
        """Whether the loss is within one standard error, bag for bag, of the lowest so far."""
        logits = torch.from_numpy(bag_logits(model, self._bags))
        each = model.objective.losses(logits, self._labels) * model.objective.weights(self._labels)
        self.losses.append(float(each.mean()))
        if self.losses[-1] <= min(self.losses):
            self._best = each
        rise = each - self._best
        return bool(rise.mean() <= rise.std(correction=0) / len(rise) ** 0.5)


class _Learner:
    def __init__(
        self,
        model: MILModel,
        schedule: Schedule,
        augment: Callable[[Tensor], Tensor] | None,
        marks: Marks | None,
    ) -> None:
        self._model = model
        self._schedule = schedule
        self._augment = augment
        self._marks = marks
        self._device = model.device
        self._steps = 0
        self.averaged = copy.deepcopy(model) if schedule.averaging else model
        self._latest, self._means = _float_state(model), _float_state(self.averaged)
        self._optimiser = _AdamW(model, schedule.weight_decay)

    def run_epoch(
        self, epoch: int, bags: Sequence[Bag], labels: Tensor, rng: np.random.Generator
    ) -> None:
        self._model.train()
        self._optimiser.rate = self._schedule.rate_at(epoch)
        weights = self._model.objective.weights(labels) / self._schedule.step_size(
            len(bags), self._model.objective.least_step
        )
        total = torch.zeros((), device=self._device)
        for part, batch in self._read(bags, plan_epoch(bags, self._model, self._schedule, rng)):
            if self._augment:
                batch = replace(batch, instances=self._augment(batch.instances))
            targets, shares = (sent(each[part.bags], self._device) for each in (labels, weights))
            loss = self._model.loss(batch, targets) @ shares
            if self._marks and part.ends_step:
                loss = loss + self._marks.loss(self._model)
            loss.backward()
            total += loss.detach()
            if part.ends_step:
                self._step()
        if not total.isfinite():
            raise StoppedError(
                "The training loss is not finite. Check the features for NaN or infinite values, "
                "or lower the learning rate (--learning-rate)."
            )

    def _read(self, bags: Sequence[Bag], plan: Iterable[Pass]) -> Iterable[tuple[Pass, Batch]]:
        def read(part: Pass) -> tuple[Pass, Batch]:
            return part, collate([bags[index] for index in part.bags], part.rows).to(self._device)

        if self._device.type == "cpu" and isinstance(bags[0].instances, np.ndarray):
            return map(read, plan)  # With nothing to wait for, threads only cost time.
        return threaded_map(read, plan, READING_THREADS, ahead=READING_THREADS)

    @torch.no_grad()
    def _step(self) -> None:
        self._optimiser.step()
        self._steps += 1
        if self.averaged is not self._model:
            # Early on the average forgets faster, or it would hold on to the random start.
            keep = min(self._schedule.averaging, self._steps / (self._steps + 9))
            torch._foreach_lerp_(self._means, self._latest, 1 - keep)


class _AdamW:
    """torch's fused step. Its optimiser class imports the compiler, which takes two seconds."""

    rate = 0.0

    def __init__(self, model: MILModel, weight_decay: float) -> None:
        self._weight_decay = weight_decay
        self._states = [
            (weight, torch.zeros_like(weight), torch.zeros_like(weight), weight.new_zeros(()))
            for weight in model.parameters()
        ]

    def step(self) -> None:
        """Move the weights that have a gradient, and clear those."""
        moved = [state for state in self._states if state[0].grad is not None]
        weights, means, squares, steps = ([state[k] for state in moved] for k in range(4))
        gradients = [cast(Tensor, weight.grad) for weight in weights]
        adamw(
            weights, gradients, means, squares, [], steps, fused=True, amsgrad=False, beta1=0.9,
            beta2=0.999, lr=self.rate, weight_decay=self._weight_decay, eps=1e-8, maximize=False,
        )  # fmt: skip
        for weight in weights:
            weight.grad = None


def _float_state(model: MILModel) -> list[Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]


def _sample_for_scaling(bags: Sequence[Bag], rng: np.random.Generator) -> Tensor:
    per_bag = max(1, SCALING_VALUES // (len(bags) * int(np.prod(bags[0].instances.shape[1:]))))
    samples = [bag.instances[sample_rows(len(bag), per_bag, rng)] for bag in bags]
    return torch.from_numpy(np.concatenate(samples, dtype=np.float32))


def _sizes(spec: ModelSpec | MILModel, bags: Sequence[Bag]) -> tuple[tuple[int, ...], int]:
    """An instance's shape and the number of outputs. A model of your own shows them on a bag."""
    if isinstance(spec, ModelSpec):
        return tuple(spec.instance_shape), spec.classes
    if not bags or bags[0].instances.shape[1] != len(spec.standardise.mean):
        raise InputError(
            f"The model needs bags of instances of {len(spec.standardise.mean)} values."
        )
    return tuple(bags[0].instances.shape[1:]), bag_logits(copy.deepcopy(spec), bags[:1]).shape[1]


def checked_targets(
    shape: tuple[int, ...],
    outputs: int,
    objective: Objective,
    bags: Sequence[Bag],
    labels: ArrayLike,
) -> Tensor:
    values = np.atleast_1d(labels)
    if not bags or len(values) != len(bags):
        raise InputError(f"Got {len(bags)} bags and {len(values)} labels. Give one label per bag.")
    for index, bag in enumerate(bags):
        if not isinstance(bag, Bag):
            raise InputError(f"Bag {index} is a {type(bag).__name__}. Give Bag(array).")
        if len(bag) == 0 or tuple(bag.instances.shape[1:]) != shape:
            raise InputError(
                f"Bag {index} has shape {bag.instances.shape}. The model needs at least one "
                f"instance of shape {shape}."
            )
    return objective.encode(values, outputs)
