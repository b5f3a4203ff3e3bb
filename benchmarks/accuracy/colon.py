"""Colon nuclei in 5 folds: on frozen features, MIVAE's ablations, and end to end."""

import torch
from torch import Tensor

from benchmarks.accuracy.bag_sets import Method
from benchmarks.accuracy.data import DEVELOPMENT_FOLDS, colon_bags
from benchmarks.common import column, print_table
from patchlight.models import Schedule


def turned(images: Tensor) -> Tensor:
    """A nucleus has no up or left."""
    for axis in (-1, -2):
        is_flipped = torch.rand(*images.shape[:2], 1, 1, 1) < 0.5
        images = torch.where(is_flipped, images.flip(axis), images)
    return images.transpose(-1, -2) if torch.rand(()) < 0.5 else images


FROZEN = {
    **{model: Method(model) for model in ("conjunctive", "mivae", "instance-max", "attention")},
    "mivae, no decoder": Method("mivae", {"decoder": False}),
    "mivae, no bag factor": Method("mivae", {"bag_factor": False}),
    "mivae, neither": Method("mivae", {"decoder": False, "bag_factor": False}),
    **{model: Method(model) for model in ("mivae-instance", "mivae-joint")},
}
# Convolutions start from nothing, so they get more epochs and less decay than the defaults.
_PIXELS = Schedule(epochs=30, weight_decay=0.01, anneal=True, instances_per_bag=48, averaging=0.9)
END_TO_END = {
    "conjunctive": Method("conjunctive", {}, _PIXELS, validate=False, augment=turned),
    "mivae": Method("mivae", {"latent": 64}, _PIXELS, validate=False, augment=turned),
}


def main() -> None:
    rows = []
    for kind, methods in (("frozen", FROZEN), ("end to end", END_TO_END)):
        data = colon_bags(frozen=kind == "frozen")
        for name, method in methods.items():
            runs = method.cross_validated(f"colon/{kind} {name}", data, folds=5)
            figures = (column(runs, figure) for figure in ("accuracy", "auroc", "instance_ap"))
            rows.append([name, kind, *figures, column(runs[DEVELOPMENT_FOLDS:], "instance_ap")])
    print_table(["Model", "Input", "Accuracy", "AUROC", "Nucleus AP", "AP, untouched folds"], rows)


if __name__ == "__main__":
    main()
