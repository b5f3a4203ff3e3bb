"""Training one network, of any model and on any kind of bag. `fit` is the entry point."""

import copy
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn import functional

from patchlight.concurrency import available_cpus, keep_freed_memory, threaded_map
from patchlight.devices import free_gpu_memory, is_out_of_memory, stopping_without_memory
from patchlight.errors import InputError, StoppedError
from patchlight.models.bags import (
    UNANNOTATED,
    Bag,
    Batch,
    cache_on_device,
    collate,
    group_by_size,
    sample_rows,
    to_device,
)
from patchlight.models.base import MILModel
from patchlight.models.catalog import ModelSpec
from patchlight.models.inference import bag_logits, instances_per_pass
from patchlight.models.objective import CrossEntropy, Objective
from patchlight.models.optimisers import OPTIMISERS
from patchlight.models.schedule import Schedule
from patchlight.threads import MOST_THREADS, at_most_torch_threads

log = logging.getLogger(__name__)

# The standardisation is fitted on a sample of about this many feature values.
SCALING_VALUES = 16_000_000
READING_THREADS = 2
# Waking a thread pays only if a step has about this many multiplications for it.
PRODUCTS_PER_THREAD = 100_000_000
# The share of a GPU's free memory that may hold bags for all of training.
DEVICE_SHARE = 0.6
# A model that reads neighbours gets its sample in square blocks, this many instances on a side.
NEIGHBOURHOOD_BLOCK = 8
# A step that cannot be split may take the memory of this many passes. Larger bags are sampled.
WHOLE_STEP_PASSES = 8

# At most this many feature values of annotated instances are kept in memory.
MOST_ANNOTATED_VALUES = 32_000_000
ANNOTATED_PER_STEP = 256
# The weight of the loss on annotated instances. The loss on bags has weight 1.
ANNOTATION_LOSS = 2.0


@dataclass(frozen=True)
class Fit:
    """A trained model, the epoch that it is from (counting from 1), and each epoch's losses.

    A training loss is the mean of the model's own `loss` during the epoch. A validation loss is
    the objective's loss on the bags' outputs after the epoch.
    """

    model: MILModel
    epoch: int
    validation_losses: list[float]
    train_losses: list[float] = field(default_factory=list)


# Is called with an epoch, its training loss, and its validation loss if there is one.
OnLosses = Callable[[int, float, float | None], None]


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
    on_losses: OnLosses = lambda epoch, training, validation: None,
) -> Fit:
    """Train a model on labelled bags. Without an `objective`, labels are class numbers.

    A model that is given as an instance is copied, and the original stays unchanged.

    The schedule, by default the model's own, says how the loss on `validation` chooses the epoch.
    The standardisation is fitted on `bags` alone. `augment` may change the (B, N, ...) instances of
    each training batch.
    """
    objective = objective or CrossEntropy()
    if schedule is None:
        schedule = spec.schedule if isinstance(spec, ModelSpec) else Schedule()
    if objective.needs_whole_step and schedule.bags_per_step == 1:
        schedule = replace(schedule, bags_per_step=None)  # One bag has no others to be ranked with.
    shape, outputs = _shape_and_outputs(spec, bags)
    targets = checked_targets(shape, outputs, objective, bags, labels)
    held_out = None
    if validation is not None:
        validation_bags, validation_labels = validation
        validation_targets = checked_targets(
            shape, outputs, objective, validation_bags, validation_labels
        )
        held_out = (validation_bags, validation_targets)

    def train(bags: Sequence[Bag]) -> Fit:
        rng = np.random.default_rng(seed)
        validator = _Validator(*held_out) if held_out else None
        with torch.random.fork_rng([] if device == "cpu" else [device]), ExitStack() as stack:
            torch.manual_seed(seed)
            model = spec.build() if isinstance(spec, ModelSpec) else copy.deepcopy(spec).cpu()
            model.objective = objective
            stack.enter_context(at_most_torch_threads(_useful_threads(model, bags, schedule)))
            drawn = [bag.drawn(rng) for bag in bags]
            model.standardise.fit(_sample_for_scaling(drawn, rng))
            model.to(device).prepare(drawn, targets, rng)
            annotated = AnnotatedInstances.of(bags, targets, outputs, model, rng)
            learner = _Learner(model, schedule, augment, annotated)

            kept_model = learner.averaged
            kept_epoch = 0
            train_losses = []
            for epoch in range(1, schedule.epochs + 1):
                drawn = [bag.drawn(rng) for bag in bags]
                train_losses.append(learner.run_epoch(epoch, drawn, targets, rng))
                validation_loss = validator.measure(learner.averaged) if validator else None
                is_warming_up = epoch * len(bags) < schedule.warm_up_bags
                if validator is None or schedule.patience is None or is_warming_up:
                    kept_epoch = epoch
                elif validator.is_near_lowest(schedule.tolerance):
                    kept_model = copy.deepcopy(learner.averaged)
                    kept_epoch = epoch
                on_epoch(epoch)
                on_losses(epoch, train_losses[-1], validation_loss)
                if schedule.stops_after(epoch, kept_epoch):
                    break
        validation_losses = validator.losses if validator else []
        return Fit(kept_model.eval(), kept_epoch, validation_losses, train_losses)

    keep_freed_memory()
    if device == "cpu":
        return train(bags)
    return _train_on_gpu(device, bags, train)


def _train_on_gpu(device: str, bags: Sequence[Bag], train: Callable[[Sequence[Bag]], Fit]) -> Fit:
    """Train with as many bags on the GPU as fit. If memory runs out, retry with none there."""
    try:
        return train(cache_on_device(device, bags, int(DEVICE_SHARE * free_gpu_memory(device))))
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    # Outside the except block, the traceback no longer keeps the bags on the GPU.
    log.info("%s ran out of memory, so the bags are now sent to it for each step.", device)
    torch.cuda.empty_cache()
    return train(bags)


def checked_targets(
    shape: tuple[int, ...],
    outputs: int,
    objective: Objective,
    bags: Sequence[Bag],
    labels: ArrayLike,
) -> Tensor:
    """The labels as the objective encodes them. Raises InputError for unsuitable bags or labels."""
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


def _shape_and_outputs(
    spec: ModelSpec | MILModel, bags: Sequence[Bag]
) -> tuple[tuple[int, ...], int]:
    """An instance's shape and the number of outputs. A built model is run on a bag to find them."""
    if isinstance(spec, ModelSpec):
        return tuple(spec.instance_shape), spec.classes
    features = len(spec.standardise.mean)
    if not bags or bags[0].instances.shape[1] != features:
        raise InputError(f"The model needs bags of instances of {features} values.")
    logits = bag_logits(copy.deepcopy(spec), bags[:1])
    return tuple(bags[0].instances.shape[1:]), logits.shape[1]


def _useful_threads(model: MILModel, bags: Sequence[Bag], schedule: Schedule) -> int:
    """How many threads a training step can keep busy."""
    if model.reads_series or len(bags[0].instances.shape) > 2:
        return MOST_THREADS  # A convolution uses each weight many times for an instance.
    bag_size = np.mean([min(len(bag), schedule.instances_per_bag) for bag in bags])
    instances = bag_size * schedule.step_size(len(bags), model.objective.least_step)
    weights = sum(parameter.numel() for parameter in model.parameters())
    return math.ceil(instances * weights / PRODUCTS_PER_THREAD)


def _values_per_instance(bags: Sequence[Bag]) -> int:
    return int(np.prod(bags[0].instances.shape[1:]))


def _sample_for_scaling(bags: Sequence[Bag], rng: np.random.Generator) -> Tensor:
    per_bag = max(1, SCALING_VALUES // (len(bags) * _values_per_instance(bags)))
    samples = [bag.instances[sample_rows(len(bag), per_bag, rng)] for bag in bags]
    return torch.from_numpy(np.concatenate(samples, dtype=np.float32))


@dataclass(frozen=True)
class Pass:
    """One forward pass: its bags, the rows of each, and whether it is the last of its step."""

    bags: list[int]
    rows: list[NDArray | slice]
    ends_step: bool


def plan_epoch(
    bags: Sequence[Bag], model: MILModel, schedule: Schedule, rng: np.random.Generator
) -> Iterator[Pass]:
    """Shuffle the bags into steps, and split each step into passes that fit in memory."""
    dropout = schedule.instance_dropout
    if dropout is None:
        dropout = model.instance_dropout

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
        if model.objective.needs_whole_step:
            groups = [list(range(len(step)))]
            largest = max(1, WHOLE_STEP_PASSES * budget // len(step))
            sizes = [min(size, largest) for size in sizes]
        else:
            groups = list(group_by_size(sizes, budget))
        for group in groups:
            rows = [rows_of(bags[step[i]], sizes[i]) for i in group]
            yield Pass([step[i] for i in group], rows, ends_step=group is groups[-1])


def _sample_blocks(positions: NDArray, size: int, rng: np.random.Generator) -> NDArray:
    """Sample rows in blocks, because instances drawn one by one would have no neighbours left."""
    side = NEIGHBOURHOOD_BLOCK if len(positions) > 16 * NEIGHBOURHOOD_BLOCK**2 else 1
    shift = rng.integers(side, size=positions.shape[1])
    cells = ((positions - positions.min(axis=0) + shift) // side).astype(np.int64)
    keys = np.ravel_multi_index(tuple(cells.T), cells.max(axis=0) + 1)
    blocks, block_of = np.unique(keys, return_inverse=True)
    block_order = rng.permutation(len(blocks))
    rows = np.argsort(block_order[block_of], kind="stable")
    return np.sort(rows[:size])


@dataclass(frozen=True)
class AnnotatedInstances:
    """The annotated instances of all bags, pooled so that every step can learn from them.

    `chances` are sampling weights. They make the classes count equally, and a region count by the
    square root of its size.
    """

    instances: Tensor
    classes: Tensor
    chances: Tensor

    @classmethod
    def of(
        cls,
        bags: Sequence[Bag],
        targets: Tensor,
        outputs: int,
        model: MILModel,
        rng: np.random.Generator,
    ) -> "AnnotatedInstances | None":
        """Collect the instances on the model's device. Returns None if no bag has any."""
        regions = list(_annotated_regions(bags, outputs))
        if not regions:
            return None
        if not model.independent_instances:
            raise InputError("Annotations (marks) need a model that scores each instance alone.")
        background = model.background
        if background is not None and all(label != background for _, label, _ in regions):
            # Lesions alone would only ever raise the scores. Background bags are normal throughout.
            for index in np.flatnonzero(targets == background).tolist():
                bag = bags[index]
                regions.append((Bag(bag.instances), background, np.arange(len(bag))))
        per_region = max(1, MOST_ANNOTATED_VALUES // (len(regions) * _values_per_instance(bags)))
        instances = []
        classes = []
        chances = []
        for view, label, rows in regions:
            kept = rows[sample_rows(len(rows), per_region, rng)]
            instances.append(collate([view], [kept]).instances[0].cpu())
            classes.append(torch.full((len(kept),), label))
            chances.append(torch.full((len(kept),), len(rows) ** 0.5 / len(kept)))
        labels = torch.cat(classes)
        weights = torch.cat(chances)
        weights = weights / labels.bincount(weights)[labels]
        device = model.device
        return cls(torch.cat(instances).to(device), labels.to(device), weights.to(device))

    def loss(self, model: MILModel) -> Tensor:
        """The loss on a fresh sample of the instances."""
        rows = self.chances.multinomial(ANNOTATED_PER_STEP, replacement=True)
        # Each instance is a bag of its own. Its position does not affect its logits, so 0 serves.
        mask = torch.ones(len(rows), 1, dtype=torch.bool, device=rows.device)
        positions = self.instances.new_zeros(len(rows), 1, 2)
        logits = model(Batch(self.instances[rows, None], mask, positions)).instance_logits[:, 0]
        return ANNOTATION_LOSS * functional.cross_entropy(logits, self.classes[rows])


def _annotated_regions(bags: Sequence[Bag], outputs: int) -> Iterator[tuple[Bag, int, NDArray]]:
    """For each view of each bag and each class annotated in it: the view, class and rows."""
    for bag in bags:
        if bag.marks is None:
            continue
        marks = np.asarray(bag.marks)
        if marks.shape != (len(bag),) or not np.isin(marks, np.arange(UNANNOTATED, outputs)).all():
            raise InputError(
                f"A bag's marks must be one for each instance: -1, or from 0 to {outputs - 1}."
            )
        for view in (bag.instances, *bag.views):
            for label in np.unique(marks[marks != UNANNOTATED]):
                yield Bag(view), int(label), np.flatnonzero(marks == label)


class _Learner:
    """Runs epochs on a model. `averaged` is a copy with the running average of its weights."""

    def __init__(
        self,
        model: MILModel,
        schedule: Schedule,
        augment: Callable[[Tensor], Tensor] | None,
        annotated: AnnotatedInstances | None,
    ) -> None:
        self._model = model
        self._schedule = schedule
        self._augment = augment
        self._annotated = annotated
        self._device = model.device
        self._steps = 0
        self.averaged = copy.deepcopy(model) if schedule.averaging else model
        self._latest_state = _float_state(model)
        self._averaged_state = _float_state(self.averaged)
        self._optimiser = OPTIMISERS[schedule.optimiser](model.parameters(), schedule.weight_decay)

    def run_epoch(
        self, epoch: int, bags: Sequence[Bag], labels: Tensor, rng: np.random.Generator
    ) -> float:
        """Train on every bag once. Returns the mean loss of a bag."""
        self._model.train()
        objective = self._model.objective
        step_size = self._schedule.step_size(len(bags), objective.least_step)
        weights = objective.weights(labels) / step_size
        total = torch.zeros((), device=self._device)
        plan = plan_epoch(bags, self._model, self._schedule, rng)
        for part, batch in self._read(bags, plan):
            if self._augment:
                batch = replace(batch, instances=self._augment(batch.instances))
            targets = to_device(labels[part.bags], self._device)
            bag_weights = to_device(weights[part.bags], self._device)
            loss = self._model.loss(batch, targets) @ bag_weights
            if self._annotated and part.ends_step:
                loss = loss + self._annotated.loss(self._model)
            loss.backward()
            total += loss.detach()
            if part.ends_step:
                self._step(self._schedule.rate_at(epoch))
        if not total.isfinite():
            raise StoppedError(
                "The training loss is not finite. Check the features for NaN or infinite values, "
                "or lower the learning rate (--learning-rate)."
            )
        return float(total) * step_size / len(bags)

    def _read(self, bags: Sequence[Bag], plan: Iterable[Pass]) -> Iterable[tuple[Pass, Batch]]:
        def read(part: Pass) -> tuple[Pass, Batch]:
            return part, collate([bags[index] for index in part.bags], part.rows).to(self._device)

        if self._device.type == "cpu" and isinstance(bags[0].instances, np.ndarray):
            return map(read, plan)  # With nothing to wait for, threads only cost time.
        threads = min(available_cpus(), READING_THREADS)
        return threaded_map(read, plan, threads, ahead=READING_THREADS)

    @torch.no_grad()
    def _step(self, rate: float) -> None:
        self._optimiser.step(rate)
        self._steps += 1
        if self.averaged is not self._model:
            # Early on the average forgets faster, or it would hold on to the initial weights.
            keep = min(self._schedule.averaging, self._steps / (self._steps + 9))
            torch._foreach_lerp_(self._averaged_state, self._latest_state, 1 - keep)


def _float_state(model: MILModel) -> list[Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]


class _Validator:
    """Measures the loss on held-out bags after each epoch."""

    def __init__(self, bags: Sequence[Bag], labels: Tensor) -> None:
        self._bags = bags
        self._labels = labels
        self._latest = torch.zeros(len(bags))
        self._lowest: Tensor | None = None
        self.losses: list[float] = []

    def measure(self, model: MILModel) -> float:
        logits = torch.from_numpy(bag_logits(model, self._bags))
        weights = model.objective.weights(self._labels)
        self._latest = model.objective.losses(logits, self._labels) * weights
        self.losses.append(float(self._latest.mean()))
        return self.losses[-1]

    def is_near_lowest(self, standard_errors: float) -> bool:
        """Whether the latest loss is within so many standard errors of the lowest, bag for bag.

        This allows for noise. On a few bags, the lowest loss comes far too early. The lowest is
        that of the epochs for which this was asked.
        """
        if self._lowest is None or self._latest.mean() <= self._lowest.mean():
            self._lowest = self._latest
        rise = self._latest - self._lowest
        return bool(rise.mean() <= standard_errors * rise.std(correction=0) / len(rise) ** 0.5)
