"""MIVAE (Zhang 2021): a latent for each instance, and one shared by the bag."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, cast

import numpy as np
import torch
from torch import Tensor, nn

from patchlight.errors import InputError
from patchlight.models.bags import Bag, Batch
from patchlight.models.base import BIAS_GAIN, MILModel, Output, masked_mean, one_of, per_instance
from patchlight.models.lesion_search import find_lesions
from patchlight.models.poolings import Dropout, image_convolutions, image_decoder

LOG_VARIANCE_LIMIT = 8.0


@dataclass(frozen=True)
class Gaussian:
    """A diagonal Gaussian. It stores the variance, because the bag's posterior averages that."""

    mean: Tensor
    variance: Tensor

    @classmethod
    def of(cls, parameters: Tensor) -> "Gaussian":
        """From the means followed by the log variances, along the last axis."""
        mean, log_variance = parameters.chunk(2, dim=-1)
        return cls(mean, log_variance.clamp(-LOG_VARIANCE_LIMIT, LOG_VARIANCE_LIMIT).exp())

    def sample(self) -> Tensor:
        return self.mean + self.variance.sqrt() * torch.randn_like(self.mean)

    def divergence(self, prior: "Gaussian") -> Tensor:
        """KL(self || prior) in each dimension."""
        ratio = self.variance / prior.variance
        return (ratio + (self.mean - prior.mean).square() / prior.variance - 1 - ratio.log()) / 2


class MIVAE(MILModel):
    """Training minimises classification + (reconstruction + both KL terms) / `alpha`.

    Args:
        classifier: "paper" is max_j f_I(z_j) + f_B(z_B) per class. The released code's two are
            "instance", max_j f(z_j), and "joint", max_j f([z_j, z_B]).
        width: The hidden layers' size.
        latent: The size of z_j and of z_B.
        alpha: The weight of classification against the rest.
        decoder: False leaves out the reconstruction, for ablation.
        bag_factor: False leaves out z_B, for ablation.
        elbo: With "mean", as in the released code, each term is a mean over its instances and
            dimensions. "sum" gives them the ELBO's proportions, in which a bag pays for z_B once
            and for z_j in every instance, so what they share is cheaper in z_B.
        mean_loss: The weight of a loss on the bag's mean instance logit. That gives every instance
            a gradient, whereas a max that begins on the wrong instances may never leave them.
        witness_start: Whether the weights are initialised by a search for the lesion.
    """

    # A max trains one instance of a bag. Leaving some out lets other instances be trained too.
    instance_dropout = 0.6

    def __init__(
        self,
        instance_shape: tuple[int, ...],
        classes: int,
        classifier: Literal["paper", "instance", "joint"] = "paper",
        width: int = 128,
        latent: int = 32,
        dropout: float = 0.25,
        input_dropout: float = 0.0,
        alpha: float = 1.0,
        decoder: bool = True,
        bag_factor: bool = True,
        elbo: Literal["mean", "sum"] = "mean",
        mean_loss: float = 0.0,
        witness_start: bool = False,
    ) -> None:
        super().__init__(instance_shape)
        classifiers = ["paper", "instance"]
        if bag_factor:
            classifiers.append("joint")
        self._is_joint = one_of("classifier", classifier, classifiers) == "joint"
        has_vectors = len(instance_shape) == 1
        if witness_start and not (has_vectors and classes == 2 and classifier == "paper"):
            raise InputError(
                "witness_start needs feature vectors, two classes and the paper's classifier."
            )
        self.witness_start = witness_start
        self.independent_instances = not self._is_joint
        self.alpha = alpha
        self.mean_loss = mean_loss
        self._is_summed = one_of("elbo", elbo, ["mean", "sum"]) == "sum"
        # The reconstruction stays a mean, so that `alpha` means the same with either `elbo`.
        self._kl_weight = 2 * latent / math.prod(instance_shape) if self._is_summed else 1.0
        self.mean_bias = nn.Parameter(torch.zeros(classes)) if mean_loss else None
        factors = 2 if bag_factor else 1
        self.input_dropout = Dropout(input_dropout if has_vectors else 0.0)
        self.encoders = nn.ModuleList(
            _encoder(instance_shape, width, 2 * latent, dropout) for _ in range(factors)
        )
        self.prior = nn.Parameter(0.1 * torch.randn(classes, 2 * latent)) if bag_factor else None
        self.decoder = _decoder(factors * latent, width, instance_shape) if decoder else None
        self.instance_classifier: nn.Module = nn.Linear(latent, classes)
        if classifier != "paper":
            inputs = 2 * latent if self._is_joint else latent
            self.instance_classifier = _perceptron(inputs, width, classes, dropout)
        has_bag_term = bag_factor and classifier == "paper"
        self.bag_classifier = nn.Linear(latent, classes) if has_bag_term else None

    @torch.no_grad()
    def prepare(self, bags: Sequence[Bag], labels: Tensor, rng: np.random.Generator) -> None:
        if self.witness_start:
            for weight, bias in find_lesions(self, bags, labels, 0, rng).values():
                self._initialise_from(weight, bias)

    def _initialise_from(self, weight: Tensor, bias: Tensor) -> None:
        """Make a linear discriminant the first dimension of z_j, and that the instance's logit."""
        first, *_, last = cast(Sequence[nn.Linear], self.encoders[0])
        classifier = cast(nn.Linear, self.instance_classifier)
        # A pair of opposite ReLUs is linear. There are several pairs, so that some survive dropout.
        width = first.out_features
        pairs = width // 8 if width >= 8 else width // 2
        signs = weight.new_tensor([1, -1]).repeat(pairs)
        first.weight[: 2 * pairs] = signs[:, None] * weight
        first.bias[: 2 * pairs] = 0
        for parameter in (last.weight[0], last.bias[0], *classifier.parameters()):
            parameter.zero_()
        last.weight[0, : 2 * pairs] = signs / pairs
        classifier.weight[1, 0] = 1
        classifier.bias[1] = bias

    def embed(self, instances: Tensor, mask: Tensor) -> Tensor:
        def encode(real: Tensor) -> Tensor:
            scaled = self.input_dropout(self.standardise(real))
            return torch.cat([encoder(scaled) for encoder in self.encoders], dim=-1)

        return per_instance(encode, instances, mask)

    def pool(self, embedded: Tensor, mask: Tensor, positions: Tensor | None) -> Output:
        """Predicts from the posterior means."""
        instance, shared = self.posteriors(embedded, mask)
        return self._classify(instance.mean, shared.mean if shared else None, mask)

    def posteriors(self, embedded: Tensor, mask: Tensor) -> tuple[Gaussian, Gaussian | None]:
        """q(z_j | x_j), and q(z_B | bag), whose mean and variance are averages over the bag."""
        parameters = embedded.chunk(len(self.encoders), dim=-1)
        instance = Gaussian.of(parameters[0])
        if len(parameters) == 1:
            return instance, None
        shared = Gaussian.of(parameters[1])
        mean = masked_mean(shared.mean, mask)
        return instance, Gaussian(mean, masked_mean(shared.variance, mask))
        # HERE

    def loss(self, batch: Batch, labels: Tensor) -> Tensor:
        terms = self.loss_terms(batch, labels)
        classification = terms.pop("bag") + terms.pop("max", 0) + terms.pop("mean", 0)
        return classification + sum(terms.values()) / self.alpha

    def loss_terms(self, batch: Batch, labels: Tensor) -> dict[str, Tensor]:
        """Each term of the loss by name, with a value for each bag."""
        mask = batch.mask
        instance, shared = self.posteriors(self.embed(batch.instances, mask), mask)
        z = instance.sample()
        z_shared = shared.sample() if shared else None
        output = self._classify(z, z_shared, mask)
        terms = self._classification(output, mask, labels)
        terms |= self._divergences(instance, shared, mask, labels)
        if self.decoder is not None:
            decoded = per_instance(self.decoder, _concatenate_latents(z, z_shared), mask)
            errors = (decoded - self.standardise(batch.instances)).square().flatten(2)
            terms["reconstruction"] = masked_mean(errors.mean(-1, keepdim=True), mask)[:, 0]
        return terms

    def _classification(self, output: Output, mask: Tensor, labels: Tensor) -> dict[str, Tensor]:
        losses = self.objective.losses
        logits = output.instance_logits
        assert logits is not None
        terms = {"bag": losses(output.bag_logits, labels)}
        if self.bag_classifier is not None:
            # Without a loss of its own, the max term lets the bag factor do all the work.
            terms["max"] = losses(self.objective.strongest(logits, mask), labels)
        if self.mean_bias is not None:
            mean_logits = masked_mean(logits, mask) + BIAS_GAIN * self.mean_bias
            terms["mean"] = self.mean_loss * losses(mean_logits, labels)
        return terms

    def _divergences(
        self, instance: Gaussian, shared: Gaussian | None, mask: Tensor, labels: Tensor
    ) -> dict[str, Tensor]:
        standard = Gaussian.of(instance.mean.new_zeros(2))
        terms = {"instance_kl": masked_mean(instance.divergence(standard), mask).mean(-1)}
        if shared and self.prior is not None:
            prior = Gaussian.of(self.objective.condition(self.prior, labels))
            divisor = mask.sum(dim=1) if self._is_summed else 1
            terms["bag_kl"] = shared.divergence(prior).mean(-1) / divisor
        return {name: self._kl_weight * term for name, term in terms.items()}

    def _classify(self, z: Tensor, z_shared: Tensor | None, mask: Tensor) -> Output:
        inputs = _concatenate_latents(z, z_shared) if self._is_joint else z
        logits = self.objective.centre(self.instance_classifier(inputs))
        bag_logits = self.objective.strongest(logits, mask)
        if self.bag_classifier is not None:
            bag_logits = bag_logits + self.objective.centre(self.bag_classifier(z_shared))
        return Output(bag_logits, logits)


def _concatenate_latents(z: Tensor, z_shared: Tensor | None) -> Tensor:
    return z if z_shared is None else torch.cat([z, z_shared[:, None].expand_as(z)], -1)


def _encoder(
    instance_shape: tuple[int, ...], width: int, outputs: int, dropout: float
) -> nn.Module:
    if len(instance_shape) == 1:
        return _perceptron(instance_shape[0], width, outputs, dropout)
    convolutions, flat = image_convolutions(instance_shape)
    return nn.Sequential(convolutions, nn.Linear(flat, outputs))


def _decoder(inputs: int, width: int, instance_shape: tuple[int, ...]) -> nn.Module:
    if len(instance_shape) == 1:
        return _perceptron(inputs, width, instance_shape[0], 0.0)
    return image_decoder(inputs, instance_shape)


def _perceptron(inputs: int, width: int, outputs: int, dropout: float) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, width), nn.ReLU(), Dropout(dropout), nn.Linear(width, outputs)
    )
