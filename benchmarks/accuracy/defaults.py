"""What each default of the conjunctive model is worth, on the development data alone."""

from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.accuracy.bag_sets import Method, measure
from benchmarks.accuracy.data import colon_bags, development_part, mosaic_bags, tcga_bags
from benchmarks.common import print_table, remembered
from patchlight.models import Schedule

VARIANTS = {
    "The defaults": Method(),
    "No spread loss": Method(options={"spread": 0.0}),
    "No limit on logits": Method(options={"logit_limit": None}),
    "No dropout": Method(options={"dropout": 0.0, "input_dropout": 0.0}),
    "No weight averaging": Method(schedule=Schedule(averaging=0.0)),
    "Weight decay 0.01": Method(schedule=Schedule(weight_decay=0.01)),
    "Instance dropout 0.5": Method(schedule=replace(Schedule(), instance_dropout=0.5)),
}


def figures(method: Method) -> list[float]:
    pairs = ("ab", "ba", "cd", "dc")
    mosaic = [measure(method.train(mosaic_bags(a), 0), mosaic_bags(b)) for a, b in pairs]
    others = []
    for whole in (colon_bags(frozen=True), tcga_bags("breast")):
        data = whole.select(development_part(whole))
        others.append([method.on_fold(data, data.folds(3, seed=1) == k, 0) for k in range(3)])
    wanted = [
        *((mosaic, figure) for figure in ("auroc", "instance_ap", "warm_in_negative")),
        *((others[0], figure) for figure in ("auroc", "instance_ap")),
        (others[1], "auroc"),
    ]
    return [float(np.mean([run[figure] for run in runs])) for runs, figure in wanted]


def main() -> None:
    header = ["", "Mosaic AUROC", "Patch AP", "Warm", "Colon AUROC", "Nucleus AP", "Breast AUROC"]
    found = {
        name: remembered(f"defaults/{name}", partial(figures, m)) for name, m in VARIANTS.items()
    }
    print_table(header, ([name, *(f"{v:.3f}" for v in values)] for name, values in found.items()))


if __name__ == "__main__":
    main()
