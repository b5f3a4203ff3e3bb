"""Training one fold's model, as `train` does: the network, and its blend with mean pooling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from patchlight.models.bags import Bag
from patchlight.models.base import MILModel
from patchlight.models.blend import Blend, fit_mean_pooling, mean_pooling_share
from patchlight.models.catalog import ModelSpec, find_record, in_study
from patchlight.models.inference import bag_logits
from patchlight.models.objective import CrossEntropy, Objective
from patchlight.models.schedule import Schedule
from patchlight.models.trainer import fit


@dataclass(frozen=True)
class TrainedFold:
    """What `train_fold` gives.

    Attributes:
        model: The network, averaged with mean pooling if that has a share.
        network: The network alone.
        kind: Its name among the models, such as "lesion-detector".
        epoch: The epoch that it is from, counting from 1.
        mean_pooling_share: Mean pooling's part in the outputs, from 0 to 1.
        validation_logits: (bags, outputs), from a twin of `model` that has not seen those bags.
    """

    model: MILModel
    network: MILModel
    kind: str
    epoch: int
    mean_pooling_share: float
    validation_logits: NDArray


def train_fold(
    spec: ModelSpec,
    bags: Sequence[Bag],
    labels: ArrayLike,
    *,
    background: int | None = None,
    objective: Objective | None = None,
    validation: tuple[Sequence[Bag], ArrayLike] | None = None,
    schedule: Schedule | None = None,
    augment: Callable[[Tensor], Tensor] | None = None,
    seed: int = 0,
    device: str = "cpu",
    on_epoch: Callable[[int], None] = lambda epoch: None,
) -> TrainedFold:
    """Train the model that `train` makes of a name, where `fit` trains just its network.

    `background` is the number of the class whose bags hold no lesion. `validation` chooses the
    epoch and mean pooling's share. The other arguments are those of `fit`.
    """
    spec, objective = in_study(spec, background), objective or CrossEntropy()
    record, labels = find_record(spec.name), np.asarray(labels)
    checking, answers = validation if validation and len(validation[0]) else ([], labels[:0])
    fitted = fit(
        spec,
        bags,
        labels,
        objective=objective,
        validation=validation if checking and record.stops_early else None,
        schedule=schedule,
        augment=augment,
        seed=seed,
        device=device,
        on_epoch=on_epoch,
    )
    network = model = fitted.model
    logits, share = bag_logits(network, checking).reshape(-1, spec.classes), 0.0
    has_means = len(spec.instance_shape) == 1 and not network.reads_series
    if (
        has_means
        and record.is_blended(background is not None)
        and (twin := fit_mean_pooling(objective, spec.classes, bags, labels))
    ):
        pooled = twin.of_bags(checking)
        share = mean_pooling_share(objective, logits, pooled, np.asarray(answers))
        logits += share * (pooled - logits)
    if share:
        # On a weak signal, leaving out the validation bags would cost more than the network adds.
        everything = [*bags, *checking], np.concatenate([labels, answers])
        pooling = fit_mean_pooling(objective, spec.classes, *everything)
        assert pooling
        model = Blend.of(network, pooling, share)
    return TrainedFold(model, network, spec.name, fitted.epoch, share, logits)
