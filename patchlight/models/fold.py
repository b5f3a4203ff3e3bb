"""Training one fold's model, as `train` does: its networks, and their blend with mean pooling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from patchlight.devices import stopping_without_memory
from patchlight.errors import InputError
from patchlight.folds import assign_folds
from patchlight.models.bags import Bag
from patchlight.models.base import MILModel
from patchlight.models.catalog import MEAN_POOLING, ModelSpec, find_record, in_study
from patchlight.models.ensemble import (
    Blend,
    Ensemble,
    MeanPooling,
    fit_mean_pooling,
    mean_pooling_share,
)
from patchlight.models.inference import bag_logits
from patchlight.models.mean_pooling import LinearModel
from patchlight.models.objective import CrossEntropy, Objective
from patchlight.models.schedule import Schedule
from patchlight.models.trainer import Fit, checked_targets, fit

FEWEST_MEMBER_EPOCHS = 3
SMALL_COHORT_BAGS = 40

# Is called with a member's number, an epoch, its training loss and its validation loss.
OnMemberLosses = Callable[[int, int, float, float | None], None]


@dataclass(frozen=True)
class TrainedFold:
    """What `train_fold` gives. Rows count through the training bags, and then the validation bags.

    Attributes:
        model: The network, averaged with mean pooling if that has a share.
        network: The network alone, which may be the mean of several members.
        kind: Its name among the models, such as "lesion-detector".
        epoch: The epoch that it is from, counting from 1.
        mean_pooling_share: Mean pooling's weight in the outputs, from 0 to 1.
        members: Each member of the network, with the rows of the bags that it has not seen.
        held_out_logits: The logits of those bags, member after member. They come from inner-fold
            models that have not seen the bag, whereas `model` has seen every bag.
        fits: Each member's training, with its losses in every epoch.
    """

    model: MILModel
    network: MILModel
    kind: str
    epoch: int
    mean_pooling_share: float
    members: list[tuple[MILModel, NDArray[np.int64]]]
    held_out_logits: NDArray
    fits: list[Fit] = field(default_factory=list)


@dataclass(frozen=True)
class FoldBags:
    """All bags of a fold's training part, and for each member the rows that it leaves out."""

    bags: list[Bag]
    labels: NDArray
    parts: list[NDArray[np.int64]]

    @classmethod
    def of(
        cls,
        members: int,
        training: tuple[Sequence[Bag], ArrayLike],
        validation: tuple[Sequence[Bag], ArrayLike],
        groups: Sequence[str] | None = None,
        validation_apart: bool = False,
    ) -> "FoldBags":
        """Choose the held-out rows. `training` and `validation` are each (bags, labels).

        A single member holds out the validation bags. Several members split all bags among them.
        With `validation_apart` they split only the training bags, and one more member holds out
        the validation bags.
        """
        training_bags, training_labels = training
        validation_bags, validation_labels = validation
        bags = [*training_bags, *validation_bags]
        labels = np.asarray(training_labels)
        if len(validation_bags):
            labels = np.concatenate([labels, validation_labels])
        validation_rows = np.arange(len(training_bags), len(bags))
        if members == 1:
            return cls(bags, labels, [validation_rows])

        names = [str(row) for row in range(len(bags))] if groups is None else list(groups)
        if len(names) != len(bags):
            raise InputError(f"Got {len(names)} groups. Give one for each of the {len(bags)} bags.")
        if validation_apart and len(validation_bags):
            training_rows = slice(len(training_bags))
            parts = _split_among(members, names[training_rows], labels[training_rows])
            return cls(bags, labels, [*parts, validation_rows])
        return cls(bags, labels, _split_among(members, names, labels))

    def only(self, rows: NDArray) -> tuple[list[Bag], NDArray]:
        return [self.bags[row] for row in rows], self.labels[rows]

    def without(self, rows: NDArray) -> tuple[list[Bag], NDArray]:
        return self.only(np.setdiff1d(np.arange(len(self.bags)), rows))

    def mean_pooling(
        self, objective: Objective, outputs: int
    ) -> tuple[LinearModel, NDArray] | None:
        """Mean pooling fitted on all bags, and the held-out rows' logits from inner-fold models.

        The final model is fitted on all bags because, with a weak signal, leaving some out would
        cost more than the network adds. Returns None if the objective has no linear model.
        """
        pooling = fit_mean_pooling(objective, outputs, self.bags, self.labels)
        if pooling is None:
            return None
        held_out_logits = []
        for rows in self.parts:
            inner_model = fit_mean_pooling(objective, outputs, *self.without(rows))
            assert inner_model is not None
            held_out_bags, _ = self.only(rows)
            held_out_logits.append(inner_model.of_bags(held_out_bags))
        return pooling, np.concatenate(held_out_logits)


def _split_among(members: int, groups: list[str], labels: NDArray) -> list[NDArray[np.int64]]:
    """The rows that each member of an ensemble holds out. A group is never split."""
    member_of = assign_folds(groups, labels.astype(int).tolist(), members, seed=0)
    # Every member must train on every class. If all bags of a class fall to one member, no member
    # holds out their groups.
    for label in np.unique(labels):
        has_label = labels == label
        if len(set(member_of[has_label])) == 1:
            member_of[np.isin(groups, np.array(groups)[has_label])] = -1
    return [np.flatnonzero(member_of == member) for member in range(members)]


@stopping_without_memory()
def train_fold(
    spec: ModelSpec,
    bags: Sequence[Bag],
    labels: ArrayLike,
    *,
    background: int | None = None,
    objective: Objective | None = None,
    validation: tuple[Sequence[Bag], ArrayLike] | None = None,
    groups: Sequence[str] | None = None,
    validation_apart: bool = False,
    schedule: Schedule | None = None,
    augment: Callable[[Tensor], Tensor] | None = None,
    seed: int = 0,
    device: str = "cpu",
    on_epoch: Callable[[int], None] = lambda epoch: None,
    on_losses: OnMemberLosses = lambda member, epoch, training, validation: None,
) -> TrainedFold:
    """Train one fold's model as `train` does: each network by `fit`, and then the blend.

    `background` is the number of the class whose bags hold no lesion. `groups` names the patient
    of each training bag and then of each validation bag. With `validation_apart`, the last member
    trains on the training bags alone, also in an ensemble. The other arguments are those of `fit`.
    """
    spec = in_study(spec, background)
    record = find_record(spec.name)
    objective = objective or CrossEntropy()
    schedule = schedule or record.schedule
    validation = validation or ([], [])
    _check_bags(spec, objective, (bags, labels), validation)
    data = FoldBags.of(record.members, (bags, labels), validation, groups, validation_apart)
    if not record.has_epochs:
        return _mean_pooling_alone(data, objective, spec.classes, device)
    asked_epochs = schedule.epochs
    if record.members > 1:
        schedule = _member_schedule(schedule, len(data.bags))

    def report_epoch(member: int, epoch: int) -> None:
        """Report the progress of all members together, on the scale of the epochs asked for."""
        done = member * schedule.epochs + epoch
        on_epoch(done * asked_epochs // (len(data.parts) * schedule.epochs))

    fits = []
    members = []
    logits_of_members = []
    for number, rows in enumerate(data.parts):
        held_out_bags, held_out_labels = data.only(rows)
        fitted = fit(
            spec,
            *data.without(rows),
            objective=objective,
            validation=(held_out_bags, held_out_labels) if len(rows) else None,
            schedule=schedule,
            augment=augment,
            seed=seed * len(data.parts) + number,
            device=device,
            on_epoch=partial(report_epoch, number),
            on_losses=partial(on_losses, number),
        )
        fits.append(fitted)
        members.append((fitted.model, rows))
        logits_of_members.append(bag_logits(fitted.model, held_out_bags).reshape(-1, spec.classes))
    network = Ensemble.of([fitted.model for fitted in fits])
    logits = np.concatenate(logits_of_members)
    unblended = TrainedFold(network, network, spec.name, fits[0].epoch, 0.0, members, logits, fits)

    has_mean_feature = len(spec.instance_shape) == 1 and not network.reads_series
    if has_mean_feature and record.is_blended(background is not None):
        return _blended(unblended, data, objective, spec.classes)
    return unblended


def _check_bags(
    spec: ModelSpec,
    objective: Objective,
    training: tuple[Sequence[Bag], ArrayLike],
    validation: tuple[Sequence[Bag], ArrayLike],
) -> None:
    """Refuse bags or labels that do not suit the model, before any member is trained."""
    if len(validation) != 2 or isinstance(validation[0], Bag):
        raise InputError("Give validation as a pair of bags and their labels.")
    shape = tuple(spec.instance_shape)
    checked_targets(shape, spec.classes, objective, *training)
    validation_bags, validation_labels = validation
    if len(validation_bags):
        checked_targets(shape, spec.classes, objective, validation_bags, validation_labels)


def _member_schedule(schedule: Schedule, bags: int) -> Schedule:
    """The schedule of one member of an ensemble, which runs a quarter of the epochs.

    Several members train on each bag, and the search for the lesion has given each a good start.
    In a small cohort an epoch has few steps and costs little, so a member runs half of them.
    """
    divisor = 2 if bags < SMALL_COHORT_BAGS else 4
    epochs = max(schedule.epochs // divisor, min(schedule.epochs, FEWEST_MEMBER_EPOCHS))
    return replace(schedule, epochs=epochs, patience=None)


def _mean_pooling_alone(
    data: FoldBags, objective: Objective, outputs: int, device: str
) -> TrainedFold:
    fitted = data.mean_pooling(objective, outputs)
    if fitted is None:
        raise InputError("This objective has no mean pooling. Use embedding-mean, a network.")
    pooling, held_out_logits = fitted
    model = MeanPooling.of(pooling, objective).to(device)
    members: list[tuple[MILModel, NDArray[np.int64]]] = [(model, data.parts[0])]
    return TrainedFold(model, model, MEAN_POOLING, 0, 0.0, members, held_out_logits)


def _blended(fold: TrainedFold, data: FoldBags, objective: Objective, outputs: int) -> TrainedFold:
    """The fold with its network averaged with mean pooling, if the objective has mean pooling."""
    fitted = data.mean_pooling(objective, outputs)
    if fitted is None:
        return fold
    pooling, pooled_logits = fitted
    labels = data.labels[np.concatenate(data.parts)]
    logits = fold.held_out_logits.copy()
    is_ensemble = len(fold.members) > 1
    share = mean_pooling_share(objective, logits, pooled_logits, labels, refit=is_ensemble)
    logits += share * (pooled_logits - logits)  # In place, so that they stay float32.
    model = Blend.of(fold.network, pooling, share) if share else fold.network
    return replace(fold, model=model, mean_pooling_share=share, held_out_logits=logits)
