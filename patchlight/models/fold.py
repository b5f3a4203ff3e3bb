"""Training one fold's model, as `train` does: its networks, and their blend with mean pooling."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from patchlight.devices import stopping_without_memory
from patchlight.errors import InputError
from patchlight.folds import assign_folds
from patchlight.models.bags import Bag
from patchlight.models.base import MILModel
from patchlight.models.catalog import ModelSpec, Schedule, find_record, in_study
from patchlight.models.ensemble import Blend, Ensemble, fit_mean_pooling, mean_pooling_share
from patchlight.models.inference import bag_logits
from patchlight.models.mean_pooling import LinearModel
from patchlight.models.objective import CrossEntropy, Objective
from patchlight.models.trainer import checked_targets, fit

# A member that sees only some hospitals' patients learns less of their stain if it is held back.
MEMBER_DECAY = 5


@dataclass(frozen=True)
class TrainedFold:
    """What `train_fold` gives. Rows count through the training bags, and then the validation bags.

    Attributes:
        model: The network, averaged with mean pooling if that has a share.
        network: The network alone, which may be the mean of several members.
        kind: Its name among the models, such as "lesion-detector".
        epoch: The epoch that it is from, counting from 1.
        mean_pooling_share: Mean pooling's part in the outputs, from 0 to 1.
        members: Each member of the network, with the rows of the bags that it has not seen.
        held_out_logits: Those bags' logits, member after member, each from a twin of `model` that
            has not seen the bag. `model` itself has seen every bag.
    """

    model: MILModel
    network: MILModel
    kind: str
    epoch: int
    mean_pooling_share: float
    members: list[tuple[MILModel, NDArray[np.int64]]]
    held_out_logits: NDArray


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
    ) -> "FoldBags":
        bags = [*training[0], *validation[0]]
        labels = np.concatenate([part for some, part in (training, validation) if len(some)])
        if members == 1:
            return cls(bags, labels, [np.arange(len(training[0]), len(bags))])
        names = np.arange(len(bags)).astype(str).tolist() if groups is None else list(groups)
        if len(names) != len(bags):
            raise InputError(f"Got {len(names)} groups. Give one for each of the {len(bags)} bags.")
        part_of = assign_folds(names, labels.astype(int).tolist(), members, seed=0)
        for label in np.unique(labels):  # Every member needs every class.
            if len(set(part_of[labels == label])) == 1:
                part_of[np.isin(names, np.array(names)[labels == label])] = -1
        return cls(bags, labels, [np.flatnonzero(part_of == k) for k in range(members)])

    def only(self, rows: NDArray) -> tuple[list[Bag], NDArray]:
        return [self.bags[row] for row in rows], self.labels[rows]

    def without(self, rows: NDArray) -> tuple[list[Bag], NDArray]:
        return self.only(np.setdiff1d(np.arange(len(self.bags)), rows))

    def mean_pooling(
        self, objective: Objective, outputs: int
    ) -> tuple[LinearModel, NDArray] | None:
        """Mean pooling of all bags, and each part's logits from a twin that has not seen them.

        On a weak signal, leaving bags out of the model would cost more than a network adds.
        """
        if (pooling := fit_mean_pooling(objective, outputs, self.bags, self.labels)) is None:
            return None
        twins = (fit_mean_pooling(objective, outputs, *self.without(rows)) for rows in self.parts)
        pairs = zip(filter(None, twins), self.parts, strict=True)
        return pooling, np.concatenate([twin.of_bags(self.only(rows)[0]) for twin, rows in pairs])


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
    schedule: Schedule | None = None,
    augment: Callable[[Tensor], Tensor] | None = None,
    seed: int = 0,
    device: str = "cpu",
    on_epoch: Callable[[int], None] = lambda epoch: None,
) -> TrainedFold:
    """Train the model that `train` makes of a name, where `fit` trains just one network.

    `background` is the number of the class whose bags hold no lesion. `groups` names the patient
    of each training bag and then of each validation bag. The other arguments are those of `fit`.
    """
    spec, objective = in_study(spec, background), objective or CrossEntropy()
    record, schedule, validation = (
        find_record(spec.name),
        schedule or Schedule(),
        validation or ([], []),
    )
    if len(validation) != 2 or isinstance(validation[0], Bag):
        raise InputError("Give validation as a pair of bags and their labels.")
    checked_targets(tuple(spec.instance_shape), spec.classes, objective, bags, labels)
    if len(validation[0]):
        checked_targets(tuple(spec.instance_shape), spec.classes, objective, *validation)
    data = FoldBags.of(record.members, (bags, labels), validation, groups)
    if others := record.members - 1:  # Each bag is still seen about as often as `epochs` says.
        decay = MEMBER_DECAY * schedule.weight_decay
        schedule = replace(schedule, epochs=math.ceil(schedule.epochs / others), weight_decay=decay)
    fits = [
        fit(
            spec,
            *data.without(rows),
            objective=objective,
            validation=data.only(rows) if len(rows) and not others else None,
            schedule=schedule,
            augment=augment,
            seed=seed * record.members + number,
            device=device,
            on_epoch=partial(_tell, on_epoch, number * schedule.epochs, record.members),
        )
        for number, rows in enumerate(data.parts)
    ]
    members = [(fitted.model, rows) for fitted, rows in zip(fits, data.parts, strict=True)]
    network = model = Ensemble.of([fitted.model for fitted in fits])
    each = (bag_logits(member, data.only(rows)[0]) for member, rows in members)
    logits, share = np.concatenate([part.reshape(-1, spec.classes) for part in each]), 0.0
    has_means = len(spec.instance_shape) == 1 and not network.reads_series
    is_blended = has_means and record.is_blended(background is not None)
    if fitted := is_blended and data.mean_pooling(objective, spec.classes):
        pooling, pooled = fitted
        held_out = data.labels[np.concatenate(data.parts)]
        share = mean_pooling_share(objective, logits, pooled, held_out, refit=bool(others))
        logits += share * (pooled - logits)
        model = Blend.of(network, pooling, share) if share else network
    return TrainedFold(model, network, spec.name, fits[0].epoch, share, members, logits)


def _tell(on_epoch: Callable[[int], None], before: int, members: int, epoch: int) -> None:
    """Count the members' epochs as the share of the asked epochs that they are."""
    on_epoch((before + epoch) * max(1, members - 1) // members)
