"""The one trainer, with objectives other than classification's."""

import numpy as np
import pytest

from patchlight.models import Bag, ModelSpec, Objective, Schedule, fit, inference, score_bags


class LeastSquares(Objective):
    def losses(self, outputs, targets):
        return (outputs - targets).square().sum(dim=1)


def bags_and_values():
    rng = np.random.default_rng(0)
    values = rng.normal(size=48)
    return [Bag(rng.normal(value, 0.3, (12, 6))) for value in values], values


@pytest.mark.parametrize("name", ["conjunctive", "attention", "instance-max", "mivae"])
def test_a_head_with_one_output_learns_a_number(name):
    bags, values = bags_and_values()
    model = fit(
        ModelSpec(name, (6,), 1),
        bags,
        values,
        objective=LeastSquares(),
        schedule=Schedule(epochs=4),
    ).model
    outputs = [scores.bag_logits[0] for scores in score_bags(model, bags)]
    assert np.corrcoef(outputs, values)[0, 1] > 0.9


@pytest.mark.parametrize(("needs_whole_step", "seen"), [(True, 8), (False, 1)])
def test_a_ranking_sees_all_bags_of_a_step_however_large(monkeypatch, needs_whole_step, seen):
    sizes = set()

    class Watched(LeastSquares):
        def losses(self, outputs, targets):
            sizes.add(len(outputs))
            return super().losses(outputs, targets)

    Watched.needs_whole_step = needs_whole_step
    monkeypatch.setattr(inference, "VALUES_PER_PASS", 12 * 256)
    schedule = Schedule(epochs=1, bags_per_step=8)
    fit(ModelSpec("attention", (6,), 1), *bags_and_values(), objective=Watched(), schedule=schedule)
    assert sizes == {seen}
