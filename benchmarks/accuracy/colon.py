"""Colon nuclei in 5 folds: "frozen" features, "pixels" end to end, and why MIVAE falls short."""

import sys
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from sklearn.tree import DecisionTreeClassifier
from torch import Tensor

from benchmarks.accuracy.bag_sets import Method
from benchmarks.accuracy.data import DEVELOPMENT_FOLDS, colon_bags
from benchmarks.accuracy.released_mivae import RELEASED
from benchmarks.common import column, print_table, remembered
from patchlight.models import Schedule, score_bags
from patchlight.tasks.calibration import softmax


def turned(images: Tensor) -> Tensor:
    """A nucleus has no up or left."""
    for axis in (-1, -2):
        is_flipped = torch.rand(*images.shape[:2], 1, 1, 1) < 0.5
        images = torch.where(is_flipped, images.flip(axis), images)
    return images.transpose(-1, -2) if torch.rand(()) < 0.5 else images


_alone = partial(Method, alone=True)
FROZEN = {
    "lesion-detector": Method(background=0),
    "mivae, with a background": Method("mivae", background=0),
    **{model: Method(model) for model in ("conjunctive", "mivae", "instance-max", "attention")},
    **{f"{model} alone": _alone(model) for model in ("conjunctive", "mivae")},
    "mivae alone, no decoder": _alone("mivae", {"decoder": False}),
    "mivae alone, no bag factor": _alone("mivae", {"bag_factor": False}),
    "mivae alone, neither": _alone("mivae", {"decoder": False, "bag_factor": False}),
    **{model: Method(model) for model in ("mivae-instance", "mivae-joint")},
}
# Convolutions start from nothing, so they get more epochs and less decay than the defaults.
_PIXELS = Schedule(epochs=30, weight_decay=0.01, anneal=True, instances_per_bag=48, averaging=0.9)
_LONGER = replace(_PIXELS, epochs=90, instances_per_bag=16)
_JOINT = {"latent": 64, "classifier": "joint", "width": 256, "alpha": 1e4}
_on_pixels = partial(Method, validate=False, augment=turned)
PIXELS = {
    "conjunctive": _on_pixels("conjunctive", {}, _PIXELS),
    "mivae": _on_pixels("mivae", {"latent": 64}, _PIXELS),
    "mivae-joint, longer": _on_pixels("mivae", _JOINT, _LONGER, offset=True),
}
# On the development folds, and with no decoder, which is two fifths of the time.
_BARE = {"latent": 64, "decoder": False}
STEPS = {
    "Ours": _on_pixels("mivae", _BARE, _PIXELS),
    "No instance dropout": _on_pixels("mivae", _BARE, replace(_PIXELS, instance_dropout=0.0)),
    "The released classifier and alpha": _on_pixels("mivae", _BARE | _JOINT, _PIXELS),
    "That, for three times the steps": _on_pixels("mivae", _BARE | _JOINT, _LONGER),
}
# The methods, and on how many of the folds.
PARTS = {
    "frozen": (FROZEN, 5),
    "pixels": (PIXELS, 5),
    "steps": (STEPS, DEVELOPMENT_FOLDS),
    "released": ({"As released": RELEASED}, DEVELOPMENT_FOLDS),
}


def read_outs(fold: int) -> dict[str, float]:
    """The bags' accuracy from one MIVAE's nuclei, pooled in two ways and cut on training bags."""
    data = colon_bags(frozen=False)
    is_test = data.folds(5) == fold
    scores = score_bags(STEPS["Ours"].train(data.select(~is_test), fold), data.bags)
    found = {"Its own logit": np.array([bag.bag_logits[1] for bag in scores])}
    nuclei = [softmax(bag.instance_logits)[:, 1] for bag in scores]
    for name, pool in (("The strongest nucleus", np.max), ("The mean of its nuclei", np.mean)):
        found[name] = np.array([pool(likely) for likely in nuclei])
    cut = DecisionTreeClassifier(max_depth=1)
    return {
        name: cut.fit(values[~is_test, None], data.labels[~is_test]).score(
            values[is_test, None], data.labels[is_test]
        )
        for name, values in found.items()
    }


def print_read_outs() -> None:
    runs = [remembered(f"colon/pooling/{fold}", partial(read_outs, fold)) for fold in range(5)]
    print_table(["Read from", "Accuracy"], ([name, column(runs, name)] for name in runs[0]))


def print_methods(part: str) -> None:
    (methods, first), data, rows = PARTS[part], colon_bags(frozen=part == "frozen"), []
    for name, method in methods.items():
        runs = method.cross_validated(f"colon/{part} {name}", data, folds=5, first=first)
        figures = (column(runs, figure) for figure in ("accuracy", "auroc", "instance_ap"))
        untouched = (
            column(runs[DEVELOPMENT_FOLDS:], figure) for figure in ("accuracy", "instance_ap")
        )
        rows.append([name, *figures, *untouched])
    print_table([part, "Accuracy", "AUROC", "Nucleus AP", "Untouched: accuracy", "AP"], rows)


def main() -> None:
    for part in sys.argv[1:] or [*PARTS, "pooling"]:
        if part == "pooling":
            print_read_outs()
        else:
            print_methods(part)


if __name__ == "__main__":
    main()
