"""The default model with a background: a patch's probability means what it says."""

import numpy as np
import pytest

from patchlight import InputError, StoppedError
from patchlight.models import Bag, ModelSpec, Schedule, fit, score_bags
from patchlight.models.ensemble import Blend, fit_mean_pooling
from patchlight.models.objective import CrossEntropy
from tests.simulated_gpu import DEVICES, reaching

WIDTH = 24
TISSUES = 2 * np.random.default_rng(0).normal(size=(8, WIDTH))


def slide(label, seed, size, lesion):
    """Six normal tissues in shares of its own, under a stain of its own. The lesion comes first."""
    rng = np.random.default_rng(seed)
    kinds = rng.choice(6, size, p=rng.dirichlet(np.ones(6)))
    if label:
        kinds[:lesion] = 5 + label
    noise = rng.normal(size=(size, WIDTH)) + 0.3 * rng.normal(size=WIDTH)
    return Bag((TISSUES[kinds] + noise).astype(np.float32))


def trained(labels, size, lesion, background=0, device="cpu"):
    bags = [slide(label, seed, size, lesion) for seed, label in enumerate(labels)]
    classes = max(labels) + 1
    spec = ModelSpec("conjunctive", (WIDTH,), classes, {"background": background})
    return fit(spec, bags, (np.array(labels) + background) % classes, device=device).model


@pytest.fixture(scope="module", params=DEVICES)
def model(request):
    with reaching(request.param) as device:
        return trained([0, 1] * 12, size=10_000, lesion=10, device=device).cpu()


def test_ten_patches_in_ten_thousand_are_found_and_nothing_else(model):
    found = score_bags(model, [slide(1, seed, 10_000, 10) for seed in range(100, 110)])
    is_hot = np.array([scores.instance_logits[:, 1] > 0 for scores in found])
    assert is_hot[:, :10].mean() > 0.9
    assert np.median(is_hot[:, 10:].sum(axis=1)) <= 1
    assert all(scores.bag_logits[1] > 0 for scores in found)


@pytest.mark.parametrize("size", [5, 1000, 100_000])
def test_a_normal_slide_looks_normal_at_any_size(model, size):
    found = score_bags(model, [slide(0, seed, size, 0) for seed in range(100, 105)])
    assert np.median([np.sum(scores.instance_logits[:, 1] > 0) for scores in found]) <= 2
    assert all(scores.bag_logits[1] < 0 for scores in found)


def test_a_large_lesion_is_hot_all_over_and_not_only_at_its_clearest():
    model = trained([0, 1] * 10, size=1000, lesion=300)
    (scores,) = score_bags(model, [slide(1, 100, 1000, 300)])
    assert np.mean((scores.instance_logits[:, 1] > 0) == (np.arange(1000) < 300)) > 0.99


def test_two_kinds_of_lesion_are_told_apart_whichever_class_is_the_background():
    model = trained([0, 1, 2] * 8, size=300, lesion=10, background=1)
    for label in range(3):
        (scores,) = score_bags(model, [slide(label, 100, 300, 10)])
        called = (scores.instance_logits.argmax(axis=1) - 1) % 3
        assert (scores.bag_logits.argmax() - 1) % 3 == np.median(called[:10]) == label
        assert np.count_nonzero(called[10:]) <= 2


def test_bags_of_one_and_constant_features_train():
    bags = [Bag(np.array([[i % 2, 7, 0]] * (1 + i % 3), np.float32)) for i in range(12)]
    model = fit(ModelSpec("conjunctive", (3,), 2, {"background": 0}), bags, np.arange(12) % 2).model
    assert [scores.bag_logits.argmax() for scores in score_bags(model, bags)] == [0, 1] * 6


def test_bad_input_is_named():
    bags = [slide(label, label, 20, 5) for label in (0, 1)]
    spec = ModelSpec("conjunctive", (WIDTH,), 2, {"background": 0})
    with pytest.raises(InputError, match="class number from 0 to 1"):
        fit(ModelSpec("conjunctive", (WIDTH,), 2, {"background": 2}), bags, [0, 1])
    with pytest.raises(InputError, match="No bag has the label 0"):
        fit(spec, bags, [1, 1])
    bags[0].instances[0, 0] = np.nan
    with pytest.raises(StoppedError, match="NaN"):
        fit(spec, bags, [0, 1], schedule=Schedule(epochs=1))


@pytest.mark.parametrize("options", [{}, {"background": 0}], ids=str)
@pytest.mark.parametrize("classes", [2, 3])
def test_a_blend_averages_with_mean_pooling_and_its_evidence_adds_up(options, classes):
    labels = np.arange(12) % classes
    bags = [slide(label, seed, 20 + seed, 10) for seed, label in enumerate(labels)]
    network = ModelSpec("conjunctive", (WIDTH,), classes, options).build()
    pooling = fit_mean_pooling(CrossEntropy(), classes, bags, labels)
    alone, blended = (score_bags(m, bags) for m in (network, Blend.of(network, pooling, 0.75)))
    for single, both, pooled in zip(alone, blended, pooling.of_bags(bags), strict=True):
        assert both.bag_logits == pytest.approx(0.25 * single.bag_logits + 0.75 * pooled, abs=1e-4)
        assert both.evidence.sum(axis=0) == pytest.approx(both.bag_logits, abs=1e-4)
        assert np.array_equal(both.instance_logits, single.instance_logits) == bool(options)
