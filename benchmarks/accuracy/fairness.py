"""Are the baselines as good as torchmil's, and does tuning stay at chance on shuffled labels?"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torchmil.models
from numpy.typing import NDArray
from sklearn.metrics import average_precision_score, roc_auc_score
from torch import nn

import patchlight
from benchmarks.accuracy import ocelot
from benchmarks.common import WORK, column, print_table, remembered, spread

SEEDS = range(3)
# torchmil has no recipes. This is a plain one: a layer of 128, and 8 epochs of Adam.
WIDTH, EPOCHS, RATE = 128, 8, 2e-4
NETWORKS = {
    "abmil": partial(torchmil.models.ABMIL, gated=True),
    "clam": partial(torchmil.models.CLAM_SB, gated=True),
    "dsmil": torchmil.models.DSMIL,
    "transmil": partial(torchmil.models.TransMIL, att_dim=WIDTH),
}
TWELVE_SETTINGS = {"dropout": [0, 0.25, 0.5], "weight_decay": [0.1, 2.5], "width": [16, 64]}


def run_of(model: str, seed: int) -> Path:
    """A run of `benchmarks.accuracy.models ocelot`."""
    return WORK / "runs" / "models-ocelot" / "runs" / "ocelot" / model / f"seed-{seed}"


def figures(table: pd.DataFrame, maps: dict[str, NDArray]) -> dict[str, float]:
    """From each slide's `score`, and its patches'. Slides are ranked within their folds."""
    by_fold = [
        roc_auc_score(rows.label == "cancer", rows.score) for _, rows in table.groupby("fold")
    ]
    shares = np.concatenate([ocelot.cancer_shares(slide) for slide in maps])
    scores = np.concatenate(list(maps.values()))
    is_known = ~np.isnan(shares)
    precision = average_precision_score(shares[is_known] >= 0.5, scores[is_known])
    return {"auroc": float(np.mean(by_fold)), "patch_ap": precision}


def ours(model: str, seed: int) -> dict[str, float]:
    table = pd.read_csv(run_of(model, seed) / "predictions.csv")
    name = "p_cancer" if model == "dsmil" else "attention_logit"
    maps = {
        slide: patchlight.read_scores(run_of(model, seed), slide)[name] for slide in table.slide
    }
    return figures(table.assign(score=table.logit_cancer), maps)


def theirs(model: str, seed: int) -> dict[str, float]:
    """torchmil's model in a loop of its own, on the folds of our run."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    table = pd.read_csv(run_of(model, 0) / "predictions.csv").set_index("slide")
    features = {slide: torch.tensor(ocelot.features(slide).features) for slide in table.index}
    maps = {}
    for fold, tested in table.groupby("fold"):
        training = table[table.fold != fold]
        std, mean = torch.std_mean(torch.cat([features[slide] for slide in training.index]), dim=0)
        bags = {
            slide: ((rows - mean) / std.clamp(min=1e-3))[None] for slide, rows in features.items()
        }
        layer = nn.Sequential(nn.Linear(len(mean), WIDTH), nn.ReLU())
        network = NETWORKS[model]((len(mean),), feat_ext=layer)
        optimiser = torch.optim.Adam(network.parameters(), RATE, fused=True)
        for epoch in range(EPOCHS):
            for slide, label in training.label.sample(frac=1, random_state=seed + epoch).items():
                _, losses = network.compute_loss(
                    torch.tensor([int(label == "cancer")]), bags[slide]
                )
                optimiser.zero_grad()
                sum(losses.values()).backward()
                optimiser.step()
        with torch.no_grad():
            for slide in tested.index:
                logit, of_patches = network.eval().predict(bags[slide], return_inst_pred=True)
                table.loc[slide, "score"] = float(logit)
                maps[slide] = of_patches[0].numpy()
    return figures(table, maps)


def against_torchmil(models: list[str]) -> None:
    rows = []
    for model in models:
        own = [ours(model, seed) for seed in SEEDS]
        other = [remembered(f"torchmil/{model} {s}", partial(theirs, model, s)) for s in SEEDS]
        rows.append([model, *(column(runs, key) for key in own[0] for runs in (own, other))])
    print_table(["", "AUROC", "torchmil's", "Patch AP", "torchmil's"], rows)


def tuned_on_shuffled_labels(seed: int) -> dict[str, float]:
    """The out-of-fold AUROC, and the held-out AUROC by which the folds chose."""
    table = ocelot.fields().sample(120, random_state=seed)[["slide", "patient", "label"]]
    table["label"] = np.random.default_rng(seed).permutation(np.resize(["cancer", "normal"], 120))
    out = WORK / "runs" / f"shuffled {seed}"
    settings = {"folds": 3, "epochs": 8, "heatmaps": "none", "workers": 1, "site": "none"}
    result = patchlight.train(
        ocelot.extracted(), labels=table, out=out, tune=TWELVE_SETTINGS, seed=seed, **settings
    )
    folds = pd.read_json(out / "model" / "model.json", typ="series")["folds"]
    chosen_by = [max(trial["measure"] for trial in fold["trials"]) for fold in folds]
    return {"tested": result.metrics["slide"]["auroc"], "chosen_by": float(np.mean(chosen_by))}


def shuffled() -> None:
    runs = [remembered(f"shuffled/{s}", partial(tuned_on_shuffled_labels, s)) for s in range(4)]
    print_table(
        ["Out of fold", "What it chose by"], [[spread(r[k] for r in runs) for k in runs[0]]]
    )


def main() -> None:
    names = sys.argv[1:] or [*NETWORKS, "shuffled"]
    if "shuffled" in names:
        shuffled()
    against_torchmil([name for name in names if name in NETWORKS])


if __name__ == "__main__":
    main()
