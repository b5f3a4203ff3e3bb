"""What a researcher would write without patchlight: torchmil's gated ABMIL in five folds.

It reads the feature files, and prints the out-of-fold AUROC. The recipe is that of
`benchmarks.accuracy.fairness`. It imports nothing of patchlight, so that it is timed alone.
"""

import csv
import sys
from pathlib import Path

import h5py
import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold
from torch import nn
from torchmil.models import ABMIL

WIDTH, EPOCHS, RATE = 128, 8, 2e-4


def main(features: str, labels: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with Path(labels).open() as file:
        rows = list(csv.DictReader(file))
    stored = []
    for row in rows:
        with h5py.File(Path(features, f"{row['slide']}.h5")) as file:
            stored.append(torch.tensor(file["features"][:], dtype=torch.float32))
    is_cancer = torch.tensor([int(row["label"] == "cancer") for row in rows])
    patients = [row["patient"] for row in rows]

    scores = np.zeros(len(rows))
    for training, test in StratifiedGroupKFold(5).split(rows, is_cancer, patients):
        std, mean = torch.std_mean(torch.cat([stored[row] for row in training]), dim=0)
        bags = [((bag - mean) / std.clamp(min=1e-3))[None] for bag in stored]
        layer = nn.Sequential(nn.Linear(len(mean), WIDTH), nn.ReLU())
        network = ABMIL((len(mean),), feat_ext=layer, gated=True)
        optimiser = torch.optim.Adam(network.parameters(), RATE, fused=True)
        for _ in range(EPOCHS):
            for row in training[torch.randperm(len(training))]:
                _, losses = network.compute_loss(is_cancer[row, None], bags[row])
                optimiser.zero_grad()
                sum(losses.values()).backward()
                optimiser.step()
        with torch.no_grad():
            scores[test] = [float(network.eval()(bags[row])) for row in test]
    print(f"AUROC {roc_auc_score(is_cancer, scores):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
