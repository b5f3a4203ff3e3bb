"""The published baselines give what torchmil's give, once they have the same weights."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torchmil.models
from torch import nn

from patchlight import InputError
from patchlight.models import Bag, ModelSpec, collate, fit, score_bags, train_fold
from patchlight.models.catalog import MODELS
from patchlight.models.objective import LeastSquares
from patchlight.models.optimisers import OPTIMISERS
from tests.cohorts import bag

BASELINES = [name for name, record in MODELS.items() if record.paper]
FEATURES, WIDTH = 12, 32


def built(name, classes=2, **options):
    torch.manual_seed(0)
    return ModelSpec(name, (FEATURES,), classes, {"width": WIDTH} | options).build().eval()


def batch_of(*sizes):
    return collate([Bag(bag(1, seed, size)) for seed, size in enumerate(sizes)])


def layer_of(model):
    return nn.Sequential(model.project, nn.ReLU())


def log_odds(logits):
    return logits[..., 1] - logits[..., 0]


@torch.no_grad()
def copy_log_odds(ours, theirs):
    """torchmil has one output, which is the difference of our two."""
    theirs.weight.copy_(ours.weight[1:] - ours.weight[:1])
    theirs.bias.copy_(ours.bias[1:] - ours.bias[:1])


def same_attention_model(ours, kind, **options):
    hidden = ours.attention.value.out_features
    theirs = kind((FEATURES,), att_dim=hidden, gated=True, feat_ext=layer_of(ours), **options)
    theirs.pool.fc1 = ours.attention.value
    theirs.pool.fc_gated = ours.attention.gate
    theirs.pool.fc2 = ours.attention.score
    theirs.classifier = nn.Linear(WIDTH, 1)
    copy_log_odds(ours.classifier, theirs.classifier)
    return theirs.eval()


@pytest.mark.parametrize(
    ("name", "kind"), [("abmil", torchmil.models.ABMIL), ("clam", torchmil.models.CLAM_SB)]
)
def test_attention_and_its_logits_are_torchmils(name, kind):
    ours, batch = built(name), batch_of(30, 19)
    logit, attention = same_attention_model(ours, kind)(batch.instances, batch.mask, True)
    output = ours(batch)
    torch.testing.assert_close(log_odds(output.bag_logits), logit)
    torch.testing.assert_close(output.attention_logits[batch.mask], attention[batch.mask])


class SmoothSVM(nn.Module):
    """Berrada et al.'s loss as they define it. torchmil 1.0.2's mixes up the rows of a batch."""

    def forward(self, logits, targets):
        own = logits.gather(1, targets.long())
        is_other = torch.arange(2) != targets
        return (logits + is_other - own).logsumexp(dim=1).mean()


@pytest.mark.parametrize("label", [0, 1])
@pytest.mark.parametrize("subtyping", [False, True])
def test_clams_loss_on_instances_is_torchmils(label, subtyping):
    ours, batch = built("clam", subtyping=subtyping), batch_of(30)
    theirs = same_attention_model(ours, torchmil.models.CLAM_SB, k_sample=8)
    theirs.inst_loss_fn = SmoothSVM()
    _, attention, embedded = theirs(batch.instances, return_att=True, return_emb=True)

    def classifier(of_class):
        return lambda rows: ours.instance_classifiers(rows)[:, 2 * of_class : 2 * of_class + 2]

    expected, *_ = theirs.inst_eval(attention[0], embedded[0], classifier(label))
    if subtyping:
        other, *_ = theirs.inst_eval_out(attention[0], embedded[0], classifier(1 - label))
        expected = (expected + other) / 2
    labels = torch.tensor([label])
    bag_loss = nn.functional.cross_entropy(ours(batch).bag_logits, labels)
    torch.testing.assert_close(ours.loss(batch, labels)[0], 0.7 * bag_loss + 0.3 * expected)


def test_dsmils_two_streams_and_their_loss_are_torchmils():
    ours, batch = built("dsmil", background=0), batch_of(30)
    theirs = torchmil.models.DSMIL((FEATURES,), feat_ext=layer_of(ours)).eval()
    theirs.q_nn = ours.query
    copy_log_odds(ours.instance_classifier, theirs.inst_classifier)
    copy_log_odds(ours.bag_classifier, theirs.bag_classifier)
    logit, of_instances = theirs.predict(batch.instances, return_inst_pred=True)
    output = ours(batch)
    torch.testing.assert_close(log_odds(output.bag_logits), logit)
    torch.testing.assert_close(log_odds(output.instance_logits), of_instances)
    labels = torch.tensor([1])
    _, losses = theirs.compute_loss(labels, batch.instances)
    torch.testing.assert_close(ours.loss(batch, labels)[0], sum(losses.values()) / 2)


@pytest.mark.parametrize("size", [40, 100, 207])
@torch.no_grad()
def test_transmil_is_torchmils_without_the_two_layers_that_it_lacks(size):
    ours, batch = built("transmil"), batch_of(size)
    theirs = torchmil.models.TransMIL((FEATURES,), WIDTH, n_heads=8, feat_ext=layer_of(ours)).eval()
    theirs.cls_token.copy_(ours.class_token)
    position = theirs.pos_layer
    position.proj, position.proj1, position.proj2 = ours.position.convolutions
    for layer, their_layer in zip((ours.first, ours.last), theirs.layers, strict=True):
        layer.value_convolution.weight.zero_()
        layer.output.weight.copy_(torch.eye(WIDTH))
        layer.output.bias.zero_()
        weights = torch.cat([layer.query.weight, layer.key.weight, layer.value.weight])
        their_layer.att_module.qkv_nn.weight.copy_(weights)
    copy_log_odds(ours.classifier, theirs.classifier)
    found = log_odds(ours(batch).bag_logits)
    torch.testing.assert_close(found, theirs(batch.instances), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [9, 60])
@torch.no_grad()
def test_transmils_last_layer_gives_the_class_token_as_a_whole_layer_would(size):
    layer, tokens = built("transmil").last, torch.randn(size, WIDTH)
    (whole, _), (first, _) = layer(tokens), layer(tokens, outputs=1)
    torch.testing.assert_close(first, whole[:1])


@pytest.mark.parametrize("name", BASELINES)
def test_a_bag_gets_the_same_scores_and_loss_beside_any_other(name):
    model, labels = built(name, classes=3), torch.tensor([1, 2, 0])
    bags = [Bag(bag(1, seed, size)[:size]) for seed, size in enumerate([40, 5, 1])]
    together = model.loss(collate(bags), labels)
    for row, scores in enumerate(score_bags(model, bags)):
        (alone,) = score_bags(model, [bags[row]])
        for field, values in vars(alone).items():
            if values is not None:
                np.testing.assert_allclose(getattr(scores, field), values, atol=1e-5)
        loss = model.loss(collate([bags[row]]), labels[row : row + 1])
        torch.testing.assert_close(together[row], loss[0])


@pytest.mark.parametrize("name", BASELINES)
def test_each_learns_unblended_and_points_to_the_lesion(name):
    labels = np.arange(136) % 2
    bags = [Bag(bag(label, seed)) for seed, label in enumerate(labels)]
    schedule = replace(MODELS[name].schedule, epochs=4, learning_rate=3e-3)
    spec = ModelSpec(name, (FEATURES,), 2, {"width": WIDTH})
    validation = (bags[120:126], labels[120:126])
    fold = train_fold(
        spec, bags[:120], labels[:120], background=0, validation=validation, schedule=schedule
    )
    assert fold.model is fold.network
    scores = score_bags(fold.model, bags[126:])
    assert np.mean([each.bag_logits.argmax() for each in scores] == labels[126:]) >= 0.9
    if name != "transmil":  # Its first layer has already spread the lesion over all tokens.
        maps = [s.attention_logits if name != "dsmil" else s.instance_logits[:, 1] for s in scores]
        assert np.mean([values.argmax() < 4 for values in maps[1::2]]) >= 0.8


def test_a_recipe_keeps_the_lowest_loss_after_its_warm_up_and_then_waits():
    labels = np.arange(30) % 2
    # The validation bags have the other label, so their loss rises from the first epoch.
    bags = [Bag(bag(label ^ (seed >= 20), seed)) for seed, label in enumerate(labels)]
    recipe = MODELS["abmil"].schedule
    schedule = replace(recipe, learning_rate=0.01, warm_up_bags=80, patience=3, least_epochs=9)
    spec = ModelSpec("abmil", (FEATURES,), 2, {"width": WIDTH})
    validation = (bags[20:], labels[20:])
    fitted = fit(spec, bags[:20], labels[:20], validation=validation, schedule=schedule)
    losses = fitted.validation_losses
    assert np.argmin(losses) < 3
    assert fitted.epoch == 4 + np.argmin(losses[3:])
    assert len(losses) == len(fitted.train_losses) == max(9, fitted.epoch + 3)


def test_clam_refuses_a_number():
    with pytest.raises(InputError, match="Use abmil"):
        fit(built("clam", 1), [Bag(bag(0, 0))], [0.5], objective=LeastSquares(0, 1))


def descend(step, weight, steps):
    for number in range(steps):
        (weight - number % 3).square().sum().backward()
        step()


@pytest.mark.parametrize(("name", "kind"), [("Adam", "Adam"), ("AdamW", "AdamW")])
def test_the_optimisers_are_torchs(name, kind):
    ours, theirs = (torch.linspace(-1, 2, 5, requires_grad=True) for _ in range(2))
    optimiser = OPTIMISERS[name]([ours], 0.3)
    reference = getattr(torch.optim, kind)([theirs], 0.05, weight_decay=0.3)
    descend(lambda: optimiser.step(0.05), ours, 20)
    descend(lambda: (reference.step(), reference.zero_grad()), theirs, 20)
    torch.testing.assert_close(ours, theirs)


def test_lookahead_radam_follows_timms_and_torchs():
    from timm.optim import Lookahead

    ours, theirs = (torch.linspace(-1, 2, 5, requires_grad=True) for _ in range(2))
    optimiser = OPTIMISERS["RAdam with Lookahead"]([ours], 0.0)
    reference = Lookahead(torch.optim.RAdam([theirs], 0.0))

    def reference_step():
        # torch's RAdam begins with five steps of plain momentum, and timm's Lookahead takes its
        # first slow weights at the sixth.
        steps = reference.param_groups[0]["lookahead_step"]
        reference.param_groups[0]["lr"] = 0.05 if steps >= 5 else 0.0
        reference.step()
        reference.zero_grad()

    descend(lambda: optimiser.step(0.05), ours, 200)
    descend(reference_step, theirs, 200)
    assert (ours - torch.linspace(-1, 2, 5)).abs().max() > 0.5
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=0)
