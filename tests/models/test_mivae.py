import numpy as np
import pytest
import torch

from patchlight.errors import InputError
from patchlight.models import Bag, ModelSpec, Schedule, collate, fit, score_bags
from patchlight.models.ensemble import Blend
from patchlight.models.mean_pooling import LinearModel
from patchlight.models.mivae import Gaussian

TERMS = {"bag", "max", "instance_kl", "bag_kl", "reconstruction"}


def batch_of(shape, lengths=(3, 5)):
    return collate([Bag(np.random.default_rng(n).normal(size=(n, *shape))) for n in lengths])


def test_the_divergence_is_torchs():
    one, other = (Gaussian.of(torch.randn(4, 6)) for _ in range(2))
    normals = (torch.distributions.Normal(g.mean, g.variance.sqrt()) for g in (one, other))
    torch.testing.assert_close(one.divergence(other), torch.distributions.kl_divergence(*normals))


def test_the_bags_posterior_averages_means_and_variances():
    model, batch = ModelSpec("mivae", (6,), 2).build().eval(), batch_of((6,))
    _, shared = model.posteriors(model.embed(batch.instances, batch.mask), batch.mask)
    each = Gaussian.of(model.encoders[1](batch.instances[0, :3]))
    torch.testing.assert_close(shared.mean[0], each.mean.mean(0))
    torch.testing.assert_close(shared.variance[0], each.variance.mean(0))


def test_the_bag_logit_is_the_strongest_instance_plus_the_bag_factor():
    model, batch = ModelSpec("mivae", (6,), 3).build().eval(), batch_of((6,), [5])
    _, shared = model.posteriors(model.embed(batch.instances, batch.mask), batch.mask)
    output = model(batch)
    expected = output.instance_logits.max(dim=1).values + model.bag_classifier(shared.mean)
    torch.testing.assert_close(output.bag_logits, expected - expected.mean())


@pytest.mark.parametrize("shape", [(6,), (3, 27, 27), (1, 28, 28)])
@pytest.mark.parametrize(
    ("options", "absent"),
    [
        ({}, set()),
        ({"elbo": "sum"}, set()),
        ({"decoder": False}, {"reconstruction"}),
        ({"bag_factor": False}, {"bag_kl", "max"}),
        ({"classifier": "instance"}, {"max"}),
        ({"classifier": "joint"}, {"max"}),
    ],
)
def test_each_variant_has_its_terms_and_trains_every_weight(shape, options, absent):
    model, batch, labels = (
        ModelSpec("mivae", shape, 2, options).build(),
        batch_of(shape),
        torch.tensor([0, 1]),
    )
    assert set(model.loss_terms(batch, labels)) == TERMS - absent
    model.loss(batch, labels).sum().backward()
    assert all(weight.grad is not None and weight.grad.any() for weight in model.parameters())


def test_the_prior_of_the_bag_factor_depends_on_the_label():
    model, batch = ModelSpec("mivae", (6,), 2).build().eval(), batch_of((6,), [4, 4])
    first, second = model.loss_terms(batch, torch.tensor([0, 1]))["bag_kl"]
    assert first != second


def test_the_summed_elbo_charges_a_bag_once_for_its_factor():
    def terms(elbo):
        torch.manual_seed(0)
        model = ModelSpec("mivae", (6,), 2, {"elbo": elbo, "latent": 12}).build().eval()
        return model.loss_terms(batch_of((6,)), torch.tensor([0, 1]))

    mean, summed = terms("mean"), terms("sum")
    torch.testing.assert_close(summed["reconstruction"], mean["reconstruction"])
    # The sum over 12 dimensions, against half of the sum of 6 squared errors.
    torch.testing.assert_close(summed["instance_kl"], mean["instance_kl"] * 12 / 3)
    torch.testing.assert_close(summed["bag_kl"], mean["bag_kl"] * 12 / 3 / torch.tensor([3, 5]))


@pytest.mark.parametrize(("mean_loss", "trained"), [(0.0, 1), (1.0, 5)])
def test_the_loss_on_the_mean_reaches_every_instance(mean_loss, trained):
    options = {"mean_loss": mean_loss, "bag_factor": False, "alpha": np.inf}
    model, batch = ModelSpec("mivae", (6,), 2, options).build(), batch_of((6,), [5])
    batch.instances.requires_grad_()
    model.loss(batch, torch.tensor([1])).sum().backward()
    assert batch.instances.grad.any(dim=-1).sum() == trained


def test_mean_pooling_moves_the_map_with_the_prediction():
    model, batch = ModelSpec("mivae", (6,), 2).build().eval(), batch_of((6,), [5])
    weight = np.random.default_rng(0).normal(size=(2, 6)).astype(np.float32)
    alone, blended = model(batch), Blend.of(model, LinearModel(weight, np.zeros(2)), 0.75)(batch)
    linear = batch.instances @ torch.tensor(weight).T
    torch.testing.assert_close(blended.bag_logits, alone.bag_logits / 4 + 0.75 * linear.mean(dim=1))
    torch.testing.assert_close(blended.instance_logits, alone.instance_logits / 4 + 0.75 * linear)


@pytest.mark.parametrize("width", [4, 128])
def test_the_witness_start_finds_a_speck_that_a_random_start_misses(width):
    rng, labels = np.random.default_rng(0), np.arange(16) % 2
    instances = rng.normal(size=(16, 500, 24))
    instances[labels == 1, :2, :8] += 3

    def specks_found(witness_start):
        spec = ModelSpec("mivae", (24,), 2, {"witness_start": witness_start, "width": width})
        model = fit(spec, [*map(Bag, instances)], labels, schedule=Schedule(epochs=1)).model
        scores = score_bags(model, [*map(Bag, instances[labels == 1])])
        return sum(bag.instance_logits[:, 1].argmax() < 2 for bag in scores)

    assert specks_found(False) < specks_found(True) == 8


def test_the_witness_start_is_for_two_classes():
    with pytest.raises(InputError, match="two classes"):
        ModelSpec("mivae", (6,), 3, {"witness_start": True}).build()
