"""Training on GPUs. Where there is none, the CPU and torch's "meta" device stand in."""

import numpy as np
import pytest
import torch

from patchlight.models import Bag, ModelSpec, Schedule, fit, score_bags
from patchlight.models.bags import collate, kept_on
from patchlight.models.objective import CrossEntropy
from tests.cohorts import bag, read_csv, train, write_bags
from tests.models.test_gpu_encoder import needs_gpu

LABELS = np.arange(16) % 2
BAGS = [Bag(bag(label, seed, size=20 + seed)) for seed, label in enumerate(LABELS)]
each_model = pytest.mark.parametrize("name", ["conjunctive", "mivae", "attention"])


def test_bags_that_fit_stay_on_the_device_and_give_the_same_batches():
    kept = kept_on("cpu", BAGS, room_bytes=sum(bag.instances.nbytes for bag in BAGS[:5]))
    assert [isinstance(bag.instances, np.ndarray) for bag in kept] == [False] * 5 + [True] * 11
    rows = [np.array([0, 3, 7])] * len(BAGS)
    for some in (None, rows):
        assert torch.equal(collate(kept, some).instances, collate(BAGS, some).instances)


@each_model
def test_a_pass_never_waits_for_a_value(name):
    """A "meta" tensor has no values, so asking for one is an error."""
    model = ModelSpec(name, (12,), 2).build().to("meta").train()
    model.objective = CrossEntropy()
    batch = collate(kept_on("meta", BAGS, room_bytes=10**9)).to("meta")
    loss = model.loss(batch, torch.from_numpy(LABELS).to("meta"))
    loss.sum().backward()
    assert loss.shape == LABELS.shape


@needs_gpu
@each_model
def test_a_model_learns_on_a_gpu(name):
    spec, schedule = ModelSpec(name, (12,), 2), Schedule(epochs=40)
    model = fit(spec, BAGS, LABELS, schedule=schedule, device="cuda:0").model
    calls = [scores.logits.argmax() for scores in score_bags(model, BAGS)]
    assert np.mean(calls == LABELS) > 0.9


def test_folds_spread_over_devices_give_the_same_result(tmp_path, monkeypatch):
    write_bags(tmp_path)
    results, device = [], "cuda:0" if torch.cuda.is_available() else "cpu"
    for count in (1, 2):
        devices = [device] * count
        monkeypatch.setattr("patchlight.pipeline.training.job.resolve_devices", lambda _: devices)  # noqa: B023
        train(tmp_path, out=f"on {count}")
        rows = read_csv(tmp_path / f"on {count}" / "predictions.csv")
        results.append([float(row["p_tumor"]) for row in rows])
        # From here on, only another process can train.
        monkeypatch.setattr("patchlight.pipeline.training.crossval.train_fold", None)
    assert results[1] == pytest.approx(results[0], abs=1e-3)
