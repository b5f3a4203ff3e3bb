"""An epoch of the default model with no background, against torchmil's ABMIL of its size."""

import time
from itertools import pairwise

import numpy as np
import torch
from tensordict import TensorDict
from torchmil.data import collate_fn
from torchmil.models import ABMIL

from benchmarks.accuracy.bag_sets import BagSet
from benchmarks.accuracy.data import tcga_bags
from benchmarks.common import print_table
from patchlight.models import Bag, ModelSpec, Schedule, fit
from patchlight.threads import use_cpus

EPOCHS, WIDTH = 5, 128


def ours(data: BagSet, schedule: Schedule, **options: float) -> float:
    ends: list[float] = []
    spec = ModelSpec(
        "conjunctive", data.bags[0].instances.shape[1:], int(data.labels.max()) + 1, options
    )
    fit(
        spec,
        data.bags,
        data.labels,
        schedule=schedule,
        on_epoch=lambda _: ends.append(time.perf_counter()),
    )
    return min(end - start for start, end in pairwise(ends))


def torchmil(data: BagSet, batch_size: int) -> float:
    """Its own collation and model, with no dropout, in the plainest possible loop."""
    shape = data.bags[0].instances.shape[1:]
    embed = torch.nn.Sequential(torch.nn.Linear(shape[0], WIDTH), torch.nn.ReLU())
    model = ABMIL(shape, att_dim=WIDTH // 2, gated=True, feat_ext=embed)
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    items = [
        TensorDict({"X": torch.from_numpy(bag.instances[:]), "Y": torch.tensor(float(label > 0))})
        for bag, label in zip(data.bags, data.labels, strict=True)
    ]
    loader = torch.utils.data.DataLoader(items, batch_size, shuffle=True, collate_fn=collate_fn)
    seconds = []
    for _ in range(EPOCHS - 1):
        start = time.perf_counter()
        for batch in loader:
            _, losses = model.compute_loss(batch["Y"], batch["X"], batch["mask"])
            sum(losses.values()).backward()
            optimiser.step()
            optimiser.zero_grad()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def main() -> None:
    rng = np.random.default_rng(0)
    large = BagSet(
        [Bag(rng.random((10_000, 768), np.float32)) for _ in range(20)], np.arange(20) % 2
    )
    sets = {
        "20 bags of 10,000 × 768": large,
        **{f"TCGA {o}": tcga_bags(o) for o in ("breast", "kidney")},
    }
    whole = Schedule(epochs=EPOCHS, instances_per_bag=10**6)
    rows = []
    with use_cpus(1):
        for name, data in sets.items():
            theirs = min(torchmil(data, size) for size in (1, whole.step_size(len(data.bags))))
            timings = (
                ours(data, Schedule(epochs=EPOCHS)),
                ours(data, whole, dropout=0, input_dropout=0),
            )
            rows.append(
                [name, f"{theirs:.3f}", *(f"{seconds / theirs:.2f}" for seconds in timings)]
            )
    print_table(
        ["Bags", "torchmil, s", "Our time over its", "With every patch and no dropout"], rows
    )
