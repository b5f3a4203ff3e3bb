"""Training and scoring, on the CPU and on a GPU, which is simulated where there is none."""

import numpy as np
import pytest
import torch

import patchlight
from patchlight import StoppedError
from patchlight.devices import free_gpu_memory
from patchlight.models import Bag, ModelSpec, Schedule, fit, score_bags, train_fold
from patchlight.models.bags import cache_on_device, collate
from patchlight.models.catalog import MODELS
from patchlight.models.inference import aopcr
from patchlight.models.objective import CrossEntropy
from tests.cohorts import (
    GEOMETRY,
    TASK_SETTINGS,
    bag,
    read_csv,
    train,
    write_bags,
    write_outcome_bags,
)

LABELS = np.arange(16) % 2
BAGS = [Bag(bag(label, seed, size=20 + seed)) for seed, label in enumerate(LABELS)]
BRIEF = Schedule(epochs=1, bags_per_step=8)
each_model = pytest.mark.parametrize("name", ["conjunctive", "mivae", "attention"])


def test_the_simulation_holds_to_cudas_rules(simulated_gpu):
    here, there = torch.ones(3), torch.ones(3).to("cuda:0")
    for slip in (lambda: here + there, lambda: here[there.long()], (2 * there[1:]).numpy):
        with pytest.raises((RuntimeError, TypeError), match="cuda:0"):
            slip()
    assert (there[here.long()] * here.sum()).cpu().numpy().tolist() == [3, 3, 3]


def test_bags_that_fit_stay_on_the_device_and_give_the_same_batches():
    kept = cache_on_device("cpu", BAGS, room_bytes=sum(bag.instances.nbytes for bag in BAGS[:5]))
    assert [isinstance(bag.instances, np.ndarray) for bag in kept] == [False] * 5 + [True] * 11
    rows = [np.array([0, 3, 7])] * len(BAGS)
    for some in (None, rows):
        assert torch.equal(collate(kept, some).instances, collate(BAGS, some).instances)


@each_model
def test_a_pass_never_waits_for_a_value(name):
    """A "meta" tensor has no values, so asking for one is an error."""
    model = ModelSpec(name, (12,), 2).build().to("meta").train()
    model.objective = CrossEntropy()
    batch = collate(cache_on_device("meta", BAGS, room_bytes=10**9)).to("meta")
    loss = model.loss(batch, torch.from_numpy(LABELS).to("meta"))
    loss.sum().backward()
    assert loss.shape == LABELS.shape


@each_model
def test_a_model_learns(name, device):
    spec, schedule = ModelSpec(name, (12,), 2), Schedule(epochs=12, learning_rate=0.01)
    model = fit(spec, BAGS, LABELS, schedule=schedule, device=device).model
    assert model.device == torch.device(device)
    calls = [scores.bag_logits.argmax() for scores in score_bags(model, BAGS)]
    assert np.mean(calls == LABELS) > 0.9


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in MODELS),
        ("conjunctive", {"neighbours": True, "position": "weights"}),
        ("conjunctive", {"position": "both"}),
    ],
)
def test_every_model_is_trained_scored_and_explained_on_the_device(name, options, device):
    marks = MODELS[name].scores_patches_alone and not options
    bags = [
        Bag(
            each.instances,
            np.column_stack(np.divmod(np.arange(len(each)), 5)),
            np.where(np.arange(len(each)) < 2, label, -1) if marks else None,
            views=[each.instances + 0.1],
        )
        for each, label in zip(BAGS, LABELS, strict=True)
    ]
    model = train_fold(
        ModelSpec(name, (12,), 2, options), bags[:12], LABELS[:12], background=0,
        validation=(bags[12:], LABELS[12:]), schedule=BRIEF, device=device,
    ).model  # fmt: skip
    (there,) = score_bags(model, bags[:1])
    assert not there.has_instance_scores or np.isfinite(aopcr(model, bags[1]))
    (here,) = score_bags(model.cpu(), bags[:1])
    np.testing.assert_allclose(there.bag_logits, here.bag_logits, atol=1e-3)


@pytest.mark.parametrize("task", TASK_SETTINGS)
def test_every_task_is_trained_and_predicted_on_the_device(task, device, tmp_path):
    write_outcome_bags(tmp_path, 30)
    settings = {"device": device, **GEOMETRY}
    train(tmp_path, folds=2, epochs=1, **settings, **TASK_SETTINGS[task])
    new = tmp_path / "bags" / "s000.h5"
    assert patchlight.predict(tmp_path / "out", new, out=tmp_path / "new", **settings).counts[
        "done"
    ]


def test_torchs_own_cache_counts_as_free(simulated_gpu):
    before = free_gpu_memory("cuda:0")
    torch.ones(10**6, device="cuda:0")
    assert torch.cuda.mem_get_info("cuda:0")[0] < before == free_gpu_memory("cuda:0")


def test_bags_leave_a_gpu_that_is_short_of_memory_and_the_model_is_the_same(simulated_gpu, caplog):
    caplog.set_level("INFO")
    spec = ModelSpec("attention", (256,), 2, {"width": 4})
    bags = [Bag(bag(label, seed, 500, 256)) for seed, label in enumerate(LABELS)]
    schedule = Schedule(epochs=1, bags_per_step=2)
    roomy = fit(spec, bags, LABELS, schedule=schedule, device="cuda:0").model.cpu()
    simulated_gpu.total_bytes = 7_000_000
    tight = fit(spec, bags, LABELS, schedule=schedule, device="cuda:0").model.cpu()
    assert "ran out of memory" in caplog.text
    torch.testing.assert_close(tight.state_dict(), roomy.state_dict())


def test_a_full_gpu_stops_training_and_scoring_with_a_remedy(simulated_gpu):
    spec = ModelSpec("conjunctive", (12,), 2)
    model = spec.build().to("cuda:0")
    simulated_gpu.total_bytes = 0
    for work in (lambda: fit(spec, BAGS, LABELS, device="cuda:0"), lambda: score_bags(model, BAGS)):
        with pytest.raises(StoppedError, match="--device cpu"):
            work()


def test_folds_spread_over_devices_give_the_same_result(tmp_path, monkeypatch):
    write_bags(tmp_path)
    results, device = [], "cuda:0" if torch.cuda.is_available() else "cpu"
    for count in (1, 2):
        devices = [device] * count
        monkeypatch.setattr("patchlight.pipeline.train.resolve_devices", lambda _: devices)  # noqa: B023
        train(tmp_path, out=f"on {count}")
        rows = read_csv(tmp_path / f"on {count}" / "predictions.csv")
        results.append([float(row["p_tumor"]) for row in rows])
        # From here on, only another process can train.
        monkeypatch.setattr("patchlight.pipeline.training.crossval.train_fold", None)
    assert results[1] == pytest.approx(results[0], abs=1e-3)
