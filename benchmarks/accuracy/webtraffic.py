"""WebTraffic with InceptionTime, in the parts "full", which is the paper's model, and "narrow"."""

import sys
from dataclasses import replace
from functools import cache, partial

import numpy as np
import safetensors.torch
import torch

from benchmarks.accuracy.bag_sets import BagSet, measure
from benchmarks.accuracy.millet import POOLINGS, millet
from benchmarks.common import WORK, data_folder, print_table, remembered
from patchlight.atomic import atomic
from patchlight.models import (
    Bag,
    MILModel,
    ModelSpec,
    Schedule,
    aopcr,
    explanation,
    fit,
    ndcg_at_n,
    score_bags,
)

AOPCR_EVERY = 5
_NARROW = {"series": 500, "epochs": 20, "backbone": "inceptiontime", "width": 32}
NARROW = {
    **{name: millet(name, **_NARROW) for name in POOLINGS},
    **{
        f"Conjunctive, position: {place}": millet("Conjunctive", position=place, **_NARROW)
        for place in ("none", "weights", "predictor")
    },
}
# The paper's model is trained in stages, after each of which it can be stopped.
STAGES, STAGE_EPOCHS, PEAK_RATE = 30, 10, 3e-3


@cache
def read(part: str) -> tuple[BagSet, np.ndarray]:
    arrays = np.load(data_folder() / "papers" / "webtraffic" / f"WebTraffic_{part}.npz")
    bags = [Bag.of_series(series) for series in arrays["X"]]
    return BagSet(bags, arrays["y"].astype(np.int64)), arrays["signature_mask"] > 0


def full_model() -> MILModel:
    method, data = (
        millet("Conjunctive", 500, STAGE_EPOCHS, backbone="inceptiontime"),
        read("TRAIN")[0],
    )
    torch.manual_seed(0)
    model = ModelSpec(method.model, (1,), 10, method.options).build()
    rates = Schedule(epochs=STAGES, learning_rate=PEAK_RATE, anneal=True)
    for stage in range(1, STAGES + 1):
        path = WORK / "runs" / "webtraffic" / f"{stage}.safetensors"
        if not path.exists():
            schedule = replace(method.schedule, learning_rate=rates.rate_at(stage), anneal=False)
            trained = fit(model, data.bags, data.labels, schedule=schedule, seed=stage).model
            with atomic(path) as private:
                safetensors.torch.save_file(trained.state_dict(), private)
            accuracy = measure(trained, data)["accuracy"]
            print(f"Stage {stage}: training accuracy {accuracy:.3f}", file=sys.stderr, flush=True)
        model.load_state_dict(safetensors.torch.load_file(path))
    return model


def figures(name: str) -> list[float]:
    model = NARROW[name].train(read("TRAIN")[0], seed=0) if name in NARROW else full_model()
    test, signatures = read("TEST")
    scored = zip(score_bags(model, test.bags), test.labels, signatures, strict=True)
    ndcg = np.array([ndcg_at_n(explanation(s, label), marked) for s, label, marked in scored])
    return [
        measure(model, test)["accuracy"],
        # The paper counts every step of class 0 as relevant, so those series always score 1.
        np.nan_to_num(ndcg, nan=1.0).mean(),
        np.nanmean(ndcg),
        np.mean([aopcr(model, bag) for bag in test.bags[::AOPCR_EVERY]]),
    ]


def main(parts: list[str]) -> None:
    names = {"full": [f"Conjunctive, {STAGES * STAGE_EPOCHS} epochs"], "narrow": list(NARROW)}
    chosen = [name for part in parts or names for name in names[part]]
    found = {name: remembered(f"webtraffic/{name}", partial(figures, name)) for name in chosen}
    header = ["Model", "Accuracy", "NDCG@n", "Without class 0", "AOPCR"]
    print_table(header, ([name, *(f"{v:.3f}" for v in values)] for name, values in found.items()))


if __name__ == "__main__":
    main(sys.argv[1:])
