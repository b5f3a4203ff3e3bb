import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st

from patchlight import InputError
from patchlight.models import Bag, ModelSpec, collate, inference, score_bags
from patchlight.models.catalog import MODELS
from patchlight.models.poolings import neighbourhood_mean, sinusoid

CONTEXTS = [
    ("conjunctive", {"neighbours": True}),
    *(("conjunctive", {"position": p}) for p in ("weights", "predictor", "both")),
]
DETECTORS = [
    ("conjunctive", {"background": 0} | more)
    for more in ({}, {"neighbours": True}, {"position": "weights"})
]
VARIANTS = [*((name, {}) for name in MODELS), *CONTEXTS, *DETECTORS]
each_model = pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)
sizes = st.lists(st.integers(1, 30), min_size=2, max_size=4)


def build(name, options, classes=3):
    torch.manual_seed(0)
    return ModelSpec(name, (6,), classes, options).build().eval()


def bags(lengths):
    rng = np.random.default_rng(sum(lengths))
    cells = np.indices((6, 6)).reshape(2, -1).T
    return [
        Bag(3 * rng.normal(size=(n, 6)).astype(np.float32), rng.permutation(cells)[:n])
        for n in lengths
    ]


def assert_same(found, expected, rows=slice(None)):
    np.testing.assert_allclose(found.bag_logits, expected.bag_logits, atol=1e-5)
    for field in ("instance_logits", "weights", "evidence"):
        if getattr(expected, field) is not None:
            np.testing.assert_allclose(
                getattr(found, field), getattr(expected, field)[rows], atol=1e-5
            )


@each_model
@settings(max_examples=8)
@given(lengths=sizes, classes=st.integers(2, 4))
def test_order_and_padding_change_nothing_and_evidence_adds_up(name, options, lengths, classes):
    model, some = build(name, options, classes), bags(lengths)
    for bag, together in zip(some, score_bags(model, some), strict=True):
        order = np.random.default_rng(0).permutation(len(bag))
        if name == "transmil":  # It takes the order for the patches' places.
            order.sort()
        assert_same(score_bags(model, [bag.select(order)])[0], together, order)
        assert together.bag_logits.sum() == pytest.approx(0, abs=1e-5)
        if together.evidence is not None:
            np.testing.assert_allclose(
                together.evidence.sum(axis=0), together.bag_logits, atol=1e-5
            )


@each_model
def test_a_model_says_truly_whether_an_instances_prediction_is_its_own(name, options):
    model, (one, other) = build(name, options), bags([9, 20])
    other.instances[5] = one.instances[0]
    first, second = (scores.instance_logits for scores in score_bags(model, [one, other]))
    is_same = first is not None and np.allclose(first[0], second[5], atol=1e-5)
    assert is_same == model.independent_instances


@each_model
def test_a_bag_read_in_pieces_scores_as_it_does_whole(name, options, monkeypatch):
    model, some = build(name, options), bags([30])
    (whole,) = score_bags(model, some)
    monkeypatch.setattr(inference, "instances_per_pass", lambda bag: 7)
    assert_same(score_bags(model, some)[0], whole)


@each_model
def test_stored_options_rebuild_the_model_whatever_the_defaults(name, options):
    spec = ModelSpec(name, (6,), 3, options)
    resolved = spec.resolved_options()
    assert {"width", "dropout", *options} <= set(resolved) or not MODELS[name].has_epochs
    assert_same(*(score_bags(build(name, one), bags([9]))[0] for one in (options, resolved)))


@pytest.mark.parametrize("name", [name for name in MODELS if MODELS[name].takes_position])
def test_softmax_weights_sum_to_one_and_sigmoid_gates_need_not(name):
    (scores,) = score_bags(build(name, {}), bags([25]))
    assert (scores.weights.sum() == pytest.approx(1)) == (name != "conjunctive-sigmoid")


@pytest.mark.parametrize(
    ("one", "other"), [("embedding-mean", "instance-mean"), ("attention", "additive")]
)
def test_poolings_that_millet_shows_to_be_equal_give_the_same_bag_logits(one, other):
    first, second = (score_bags(build(name, {}), bags([12]))[0] for name in (one, other))
    np.testing.assert_allclose(first.bag_logits, second.bag_logits, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "moved"),
    [
        ({}, ""),
        ({"neighbours": True}, "w"),
        ({"position": "weights"}, "w"),
        ({"position": "predictor"}, "l"),
        ({"position": "both"}, "wl"),
        ({"background": 0}, ""),
        ({"background": 0, "neighbours": True}, "w"),
        ({"background": 0, "position": "weights"}, "w"),
    ],
)
def test_position_reaches_only_the_part_that_it_is_given_to(options, moved):
    (bag,) = bags([20])
    here, there = score_bags(
        build("conjunctive", options), [bag, Bag(bag.instances, bag.positions[::-1])]
    )
    assert np.allclose(here.weights, there.weights, atol=1e-6) != ("w" in moved)
    assert np.allclose(here.instance_logits, there.instance_logits, atol=1e-6) != ("l" in moved)


def test_the_sinusoid_is_millets():
    found = sinusoid(torch.tensor([[[7.0]]]), 128)[0, 0]
    angle = 7 / 10_000 ** (10 / 128)
    assert found[10:12].tolist() == pytest.approx([np.sin(angle), np.cos(angle)], abs=1e-5)


def test_a_neighbourhood_is_the_touching_cells_of_the_same_bag():
    some = bags([17, 30])
    batch = collate(some)
    found = neighbourhood_mean(batch.instances, batch.mask, batch.positions).numpy()
    for row, bag in enumerate(some):
        touches = np.abs(bag.positions[:, None] - bag.positions).max(axis=2) <= 1
        expected = touches @ bag.instances / touches.sum(axis=1, keepdims=True)
        np.testing.assert_allclose(found[row, : len(bag)], expected, atol=1e-5)


def test_every_patch_of_a_bag_of_200_000_is_scored():
    bag = Bag(np.zeros((200_000, 6), np.float32), np.indices((400, 500)).reshape(2, -1).T)
    bag.instances[-1] = 9
    (scores,) = score_bags(build("conjunctive", {"neighbours": True, "width": 16}), [bag])
    assert not np.allclose(scores.instance_logits[-1], scores.instance_logits[0])
    np.testing.assert_allclose(
        scores.evidence.sum(axis=0, dtype=float), scores.bag_logits, atol=1e-4
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [("best", {}), ("instance-max", {"position": "weights"}), ("mivae", {"gate": "sigmoid"})],
)
def test_a_model_that_does_not_exist_is_refused(name, options):
    with pytest.raises(InputError):
        build(name, options)
