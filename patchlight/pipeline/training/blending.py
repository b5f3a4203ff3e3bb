"""Blending a fold's network with mean pooling, so that it does not fall below that baseline."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from patchlight.models.base import MILModel
from patchlight.models.inference import BagScores, score_bags
from patchlight.models.mean_pooling import BASELINE_INVERSE_PENALTY, Blend, MeanPooling
from patchlight.pipeline.features.bag_store import BagStore
from patchlight.pipeline.results.metrics import auroc
from patchlight.pipeline.results.predictions import softmax
from patchlight.pipeline.training.cohort import Cohort
from patchlight.pipeline.training.splits import Split

# A weak signal wants a stronger penalty. Averaging the two is steadier than choosing on few bags.
INVERSE_PENALTIES = (BASELINE_INVERSE_PENALTY, 0.005)
USUAL_SHARE = 0.75
# Mean pooling's share, by the network's errors over its own. With half as many the network stands
# alone, as it must where lesions are small. Near 1, a few validation bags cannot tell them apart.
SHARE_BY_ERROR_RATIO = {0.5: 0.0, 0.8: USUAL_SHARE, 1.0: USUAL_SHARE, 1.3: 1.0}
WIDE_EXTENT = 0.5


@dataclass(frozen=True)
class Blended:
    """A fold's model, and what is needed to calibrate it.

    Attributes:
        model: Its mean pooling has seen the validation part too. On a weak signal, leaving out
            those patients would cost more than the network adds.
        held_out: Its twin, which has not seen the validation part.
        share: Mean pooling's share of the logits.
    """

    model: MILModel
    held_out: MILModel
    share: float = 0.0


def blend(network: MILModel, store: BagStore, cohort: Cohort, split: Split) -> Blended:
    validation = cohort.bags(split.validation)
    bags = [*cohort.bags(split.training), *validation]
    means, labels = store.means(bags), np.array(cohort.numbers(bags))
    is_held = np.arange(len(bags)) >= len(bags) - len(validation)
    held_out = MeanPooling.fit(means[~is_held], labels[~is_held], INVERSE_PENALTIES)
    share = USUAL_SHARE
    if len(set(labels[is_held])) > 1:
        scores = score_bags(network, [store.bag(bag) for bag in validation])
        share = mean_pooling_share(
            np.array([bag.bag_logits for bag in scores]),
            held_out.logits(means[is_held]),
            labels[is_held],
            _extent(scores, labels[is_held], network.background),
        )
    if share == 0:
        return Blended(network, network)
    whole = MeanPooling.fit(means, labels, INVERSE_PENALTIES)
    return Blended(Blend.of(network, whole, share), Blend.of(network, held_out, share), share)


def mean_pooling_share(
    network_logits: NDArray, pooled_logits: NDArray, labels: NDArray, extent: float
) -> float:
    """From how many pairs of held-out bags each of the two puts in the wrong order.

    Both may order a few bags perfectly. So one more bag's worth of errors is added, in the ratio
    to be expected: a mean sees as well as the network only what covers much of the slide.
    """
    network, pooled = (1 - auroc(labels, softmax(own)) for own in (network_logits, pooled_logits))
    ratios, shares = zip(*SHARE_BY_ERROR_RATIO.items(), strict=True)
    expected = np.interp(extent, (0, WIDE_EXTENT), (ratios[0], 1))
    one_bag = 1 / np.unique(labels, return_counts=True)[1].min()
    ratio = (network + one_bag * expected) / (pooled + one_bag)
    share = np.interp(ratio, ratios, shares)
    # A network that has learned its training bags by heart is loud, and must not outvote its share.
    loudness = max(1, network_logits.std(axis=0).sum() / (pooled_logits.std(axis=0).sum() + 1e-9))
    return round(float(share * loudness / (share * loudness + 1 - share)), 2)


def _extent(scores: list[BagScores], labels: NDArray, background: int | None) -> float:
    """How much of the median positive bag the network takes for lesion. A subtype is all over."""
    if background is None:
        return 1.0
    own = (bag.instance_logits for bag, c in zip(scores, labels, strict=True) if c != background)
    shares = [np.mean(logits.argmax(axis=1) != background) for logits in own if logits is not None]
    return float(np.median(shares))
