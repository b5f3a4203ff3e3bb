import numpy as np
import pytest
import torch

from patchlight.models import Bag, ModelSpec, aopcr, explanation, ndcg_at_n, score_bags
from patchlight.models.series import SERIES_BACKBONES, EdgeConvolution, _convolved_together


@pytest.mark.parametrize(
    ("name", "count"), [("fcn", 264_704), ("resnet", 504_000), ("inceptiontime", 421_376)]
)
def test_backbones_have_the_published_size_and_see_no_edge_in_a_flat_series(name, count):
    network = SERIES_BACKBONES[name](1, 128).eval()
    assert sum(weight.numel() for weight in network.parameters()) == count
    output = network(torch.ones(1, 50, 1))
    assert output.shape == (1, 50, 128)
    torch.testing.assert_close(output[:, 0], output[:, 25])


@pytest.mark.parametrize("name", SERIES_BACKBONES)
def test_series_of_unequal_lengths_score_as_they_do_alone(name):
    options = {"backbone": name, "width": 16, "position": "both"}
    model = ModelSpec("conjunctive-sigmoid", (1,), 3, options).build()
    series = [Bag.of_series(np.random.default_rng(n).normal(size=n)) for n in (1, 40, 25, 40)]
    assert not model.independent_instances
    for one, together in zip(series, score_bags(model, series), strict=True):
        np.testing.assert_allclose(
            score_bags(model, [one])[0].evidence, together.evidence, atol=1e-5
        )


@pytest.mark.parametrize("length", [1, 24, 217, 218, 1008])
def test_convolving_by_fft_is_convolving(length):
    torch.manual_seed(0)
    layers, series = [EdgeConvolution(3, 2, k) for k in (10, 20, 40)], torch.randn(2, length, 3)
    plain = []
    for layer, k in zip(layers, (10, 20, 40), strict=True):
        padded = torch.nn.functional.pad(series.mT, ((k - 1) // 2, k // 2), mode="replicate")
        plain.append(torch.nn.functional.conv1d(padded, layer.weight, layer.bias).mT)
    torch.testing.assert_close(_convolved_together(series, layers), torch.cat(plain, dim=-1))
    torch.testing.assert_close(layers[0](series), plain[0])


def test_a_series_is_scaled_by_its_own_sample_deviation():
    assert Bag.of_series([1, 2, 3]).instances.ravel().tolist() == [-1, 0, 1]
    assert not Bag.of_series([5, 5]).instances.any()


def test_ndcg_by_hand():
    assert ndcg_at_n([9, 8, 7, 0], [0, 1, 0, 1]) == pytest.approx(
        (1 / np.log2(3)) / (1 + 1 / np.log2(3))
    )
    assert ndcg_at_n([9, 0, 8], [1, 0, 1]) == 1


def test_aopcr_by_hand():
    torch.manual_seed(0)
    model, bag = (
        ModelSpec("instance-mean", (4,), 2).build(),
        Bag(np.random.default_rng(0).normal(size=(400, 4))),
    )
    (scores,) = score_bags(model, [bag])
    ranked = np.sort(400 * explanation(scores, scores.bag_logits.argmax()))[::-1]
    # Deleting at random leaves a mean where it was, give or take chance.
    expected = sum(ranked.mean() - ranked[20 * step :].mean() for step in range(1, 11)) / 11
    assert aopcr(model, bag) == pytest.approx(expected, rel=0.08)
