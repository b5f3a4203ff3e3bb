from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score

from patchlight import InputError, StoppedError
from patchlight.models import Bag, ModelSpec, Schedule, fit, score_bags, trainer
from patchlight.models.catalog import MODELS
from tests.cohorts import bag

QUICK = Schedule(epochs=12, learning_rate=5e-3)


def labelled(labels, seed=0):
    return [Bag(bag(label, 1000 * seed + i)) for i, label in enumerate(labels)], np.array(labels)


def logits(model, bags):
    return np.stack([scores.bag_logits for scores in score_bags(model, bags)])


@pytest.mark.parametrize("name", MODELS)
def test_every_model_learns_three_unbalanced_classes(name, device):
    spec = ModelSpec(name, (12,), 3)
    schedule = QUICK
    if MODELS[name].paper:
        spec = replace(spec, options={"width": 32})
        schedule = replace(spec.schedule, epochs=12, learning_rate=3e-3)
    training = labelled([0] * 20 + [1] * 8 + [2] * 6)
    model = fit(spec, *training, schedule=schedule, device=device).model
    bags, labels = labelled([0, 1, 2] * 10, seed=1)
    assert np.mean(logits(model, bags).argmax(axis=1) == labels) >= 0.8


def test_the_default_model_finds_four_instances_among_a_hundred():
    def haystacks(seed):
        return [Bag(bag(i % 2, seed + i, size=100)) for i in range(30)], np.arange(30) % 2

    model = fit(ModelSpec("conjunctive", (12,), 2), *haystacks(0)).model
    bags, labels = haystacks(100)
    found = np.concatenate([scores.instance_logits[:, 1] for scores in score_bags(model, bags)])
    truth = np.concatenate([np.arange(100) < 4 * label for label in labels])
    assert average_precision_score(truth, found) > 0.9
    assert np.mean(logits(model, bags).argmax(axis=1) == labels) > 0.9


def test_a_seed_gives_the_same_model_and_leaves_the_callers_random_state_alone():
    bags, labels = labelled([0, 1] * 4)
    before = torch.random.get_rng_state()
    first, again, other = (
        logits(
            fit(
                ModelSpec("mivae", (12,), 2), bags, labels, schedule=Schedule(epochs=2), seed=seed
            ).model,
            bags,
        )
        for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert torch.equal(before, torch.random.get_rng_state())


def test_validation_stops_training_and_reaches_neither_scaling_nor_weights():
    bags, labels = labelled([0, 1] * 10)
    others, truth = labelled([0, 1] * 10, seed=1)
    spec = ModelSpec("conjunctive", (12,), 2)
    stopped = fit(spec, bags, labels, validation=(others, 1 - truth))
    assert stopped.epoch < 3
    assert len(stopped.validation_losses) == stopped.epoch + Schedule.patience
    alone = fit(spec, bags, labels, schedule=Schedule(epochs=stopped.epoch))
    assert np.array_equal(logits(stopped.model, bags), logits(alone.model, bags))


def test_bags_of_one_and_constant_features_train():
    bags = [Bag(np.array([[i % 2, 7, 0]] * (1 + i % 3), np.float32)) for i in range(12)]
    model = fit(ModelSpec("conjunctive", (3,), 2), bags, np.arange(12) % 2, schedule=QUICK).model
    assert logits(model, bags).argmax(axis=1).tolist() == [0, 1] * 6


def test_large_bags_are_sampled_in_blocks_when_neighbours_matter():
    cells = np.indices((200, 200)).reshape(2, -1).T
    model = ModelSpec("conjunctive", (1,), 2, {"neighbours": True}).build()
    plan = trainer.plan_epoch(
        [Bag(np.zeros((len(cells), 1)), cells)], model, Schedule(), np.random.default_rng(0)
    )
    (rows,) = next(plan).rows
    assert len(rows) == Schedule.instances_per_bag
    assert np.isin(rows + 1, rows).mean() > 0.8


def test_bad_input_is_named():
    bags, labels = labelled([0, 1])
    spec = ModelSpec("conjunctive", (12,), 2)
    with pytest.raises(InputError, match="class numbers"):
        fit(spec, bags, [1, 2])
    with pytest.raises(InputError, match="Bag 1"):
        fit(spec, [bags[0], Bag(np.zeros((0, 12)))], labels)
    bags[0].instances[0, 0] = np.nan
    with pytest.raises(StoppedError, match="NaN"):
        fit(spec, bags, labels)
