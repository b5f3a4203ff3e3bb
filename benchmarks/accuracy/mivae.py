"""What MIVAE's parts are worth: on "large" bags, under another "stain", and at other "sites"."""

import sys
from collections.abc import Callable
from functools import cache, partial

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.accuracy.bag_sets import BagSet, Method, measure
from benchmarks.accuracy.data import large_bags, mosaic_bags, read_large_bags, tcga_bags
from benchmarks.common import data_folder, print_table, remembered, spread
from patchlight.models import Schedule, collate
from patchlight.models.mivae import MIVAE

_network = partial(Method, alone=True)
_BARE = {"decoder": False, "bag_factor": False}
FACTORS = {
    "As it is": _network("mivae"),
    "The ELBO's proportions": _network("mivae", {"elbo": "sum"}),
    "No bag factor": _network("mivae", {"bag_factor": False}),
}
PARTS = {
    **FACTORS,
    "No bag factor or decoder": _network("mivae", _BARE),
    "Neither, and no KL term": _network("mivae", _BARE | {"alpha": 1e4}),
    "Neither, and no instance dropout": _network("mivae", _BARE, Schedule(instance_dropout=0.0)),
    "Neither, and no weight decay": _network("mivae", _BARE, Schedule(weight_decay=0.0)),
    "The searched initialisation": _network("mivae", {"witness_start": True}),
    "That, with neither": _network("mivae", _BARE | {"witness_start": True}),
}
COHORTS, SITE_FOLDS, LEAST_OF_A_SITE = ("external", "other-lab"), 3, 15


@cache
def _large(name: str) -> BagSet:
    return read_large_bags(large_bags(name, 100 if name == "train" else 60, 64, 256))


def on_large_bags(method: Method, seed: int) -> dict[str, float]:
    model = method.train(_large("train"), seed)
    found = {name: measure(model, _large(name)) for name in COHORTS}
    return {f"{n} {k}": found[n][k] for n in COHORTS for k in ("auroc", "instance_ap", "dice")}


@torch.no_grad()
def factors(model: MIVAE, data: BagSet) -> dict[str, NDArray]:
    """For each bag, the mean of its instances' z_j, and its z_B if the model has one."""
    rows = []
    for batch in (collate([bag]) for bag in data.bags):
        instance, shared = model.posteriors(model.embed(batch.instances, batch.mask), batch.mask)
        rows.append([instance.mean[0].mean(dim=0), *([shared.mean[0]] if shared else [])])
    return dict(zip(("z_j", "z_B"), np.swapaxes(rows, 0, 1), strict=False))


@torch.no_grad()
def explained_by_bag_factor(model: MIVAE, data: BagSet) -> float:
    """The share of the features' variance that is lost when every bag gets the mean z_B."""
    if (shared := factors(model, data).get("z_B")) is None:
        return np.nan
    errors = []
    for bag, of_bag in zip(data.bags, shared, strict=True):
        batch = collate([bag])
        z_j = model.posteriors(model.embed(batch.instances, batch.mask), batch.mask)[0].mean[0]
        choices = (torch.tensor(z).expand_as(z_j) for z in (of_bag, shared.mean(axis=0)))
        decoded = (model.decoder(torch.cat([z_j, z], dim=1)) for z in choices)
        errors.append(
            [(x - model.standardise(batch.instances[0])).square().mean() for x in decoded]
        )
    variance = model.standardise(torch.tensor(np.concatenate([b.instances for b in data.bags])))
    return float(np.diff(np.mean(errors, axis=0))[0] / variance.var(dim=0).mean())


def probed(model: MIVAE, data: BagSet, targets: NDArray, groups: NDArray) -> dict[str, float]:
    """How well a logistic regression tells `targets` from each factor, as balanced accuracy."""
    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    score = partial(cross_val_score, groups=groups, cv=GroupKFold(4), scoring="balanced_accuracy")
    found = {name: score(probe, z, targets).mean() for name, z in factors(model, data).items()}
    return {"z_j": np.nan, "z_B": np.nan, "explained": explained_by_bag_factor(model, data)} | found


def under_another_stain(method: Method, seed: int) -> dict[str, float]:
    model, cohorts = method.train(mosaic_bags("train", views=1), seed), [*map(mosaic_bags, COHORTS)]
    is_restained, slide = np.divmod(np.arange(2 * len(cohorts[0].bags)), len(cohorts[0].bags))
    aps = {
        n: measure(model, cohort)["instance_ap"] for n, cohort in zip(COHORTS, cohorts, strict=True)
    }
    return probed(model, BagSet.joined(cohorts), is_restained, slide) | aps


def at_other_sites(method: Method, fold: int) -> dict[str, float]:
    data, table = tcga_bags("breast"), pd.read_csv(data_folder() / "tcga" / "breast.csv")
    sites = table.groupby("case_id").site.first().astype(str)
    rows = list(GroupKFold(SITE_FOLDS).split(sites, groups=sites))[fold][1]
    is_test = np.isin(np.arange(len(sites)), rows)
    model, test = method.train(data.select(~is_test), fold), data.select(is_test)
    is_probed = is_test & (sites.map(sites.value_counts()) >= LEAST_OF_A_SITE).to_numpy()
    found = probed(model, data.select(is_probed), sites[is_probed], np.flatnonzero(is_probed))
    with torch.no_grad():
        outputs = [model(collate([bag])) for bag in test.bags]
    whole = np.array([output.bag_logits[0, 1] for output in outputs])
    strongest = np.array([output.instance_logits[0, :, 1].max() for output in outputs])
    means = [
        np.stack([b.instances.mean(axis=0) for b in data.select(part).bags])
        for part in (~is_test, is_test)
    ]
    pooling = make_pipeline(StandardScaler(), LogisticRegression(C=0.05, max_iter=1000))
    pooled = pooling.fit(means[0], data.labels[~is_test]).decision_function(means[1])
    scores = {"auroc": whole, "max alone": strongest, "mean pooling": pooled}
    found["chance"] = 1 / sites[is_probed].nunique()
    return found | {name: roc_auc_score(test.labels, values) for name, values in scores.items()}


# What is measured, for which methods, and in how many seeds or folds.
STUDIES: dict[str, tuple[Callable[[Method, int], dict[str, float]], dict[str, Method], int]] = {
    "large": (on_large_bags, PARTS, 2),
    "stain": (under_another_stain, FACTORS, 3),
    "sites": (at_other_sites, FACTORS, SITE_FOLDS),
}


def summary(values: list[float]) -> str:
    """Two runs are both given, since their mean would hide that one of them failed."""
    return spread(values) if len(values) > 2 else ", ".join(f"{value:.3f}" for value in values)


def main() -> None:
    for part in sys.argv[1:] or STUDIES:
        (study, methods, repeats), rows = STUDIES[part], []
        for name, method in methods.items():
            runs = [
                remembered(f"mivae/{part} {name} {index}", partial(study, method, index))
                for index in range(repeats)
            ]
            rows.append([name, *(summary([run[key] for run in runs]) for key in runs[0])])
        print_table([part, *runs[0]], rows)


if __name__ == "__main__":
    main()
