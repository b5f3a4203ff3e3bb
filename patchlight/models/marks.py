"""Instances whose class someone has marked, and the loss that holds a model to them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from patchlight.errors import InputError
from patchlight.models.bags import UNMARKED, Bag, Batch, collate
from patchlight.models.base import MILModel
from patchlight.models.sampling import sample_rows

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
