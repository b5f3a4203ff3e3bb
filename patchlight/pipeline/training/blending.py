"""Blending a fold's network with mean pooling, so that it does not fall below that baseline."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort.splits import Split
from patchlight.models.bags import Bag
from patchlight.models.base import MILModel
from patchlight.models.blend import Blend
from patchlight.models.burden import fit_burden
from patchlight.models.inference import BagScores, bag_logits, score_bags
from patchlight.pipeline.training.study import Study
from patchlight.tasks.base import LinearModel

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


def blend(network: MILModel, study: Study, split: Split) -> Blended:
    task, cohort, validation = study.task, study.cohort, study.cohort.bags(split.validation)
    groups = cohort.bags(split.training) + validation
    means, targets = study.bags.means(groups), task.targets(cohort.labels(groups))
    is_held = np.arange(len(groups)) >= len(groups) - len(validation)
    views = [study.bags.means(groups, view) for view in range(1 + study.bags.views)]

    def mean_pooling(rows: NDArray | slice) -> LinearModel:
        fits = [task.mean_pooling(own[rows], targets[rows]) for own in views]
        return LinearModel(*(np.mean(part, axis=0) for part in zip(*fits, strict=True)))

    held_out = mean_pooling(~is_held)
    share, strata = USUAL_SHARE, Counter(cohort.stratum_numbers(validation))
    if len(validation) > 1 and math.isfinite(
        task.concordance(targets[is_held], held_out.outputs(means[is_held]))
    ):
        scores = score_bags(network, [study.bags.bag(group) for group in validation])
        share = mean_pooling_share(
            np.array([bag.bag_logits for bag in scores]),
            held_out.outputs(means[is_held]),
            partial(task.concordance, targets[is_held]),
            one_bag=1 / min(strata.values()),
            extent=_extent(scores, targets[is_held], network.background),
        )
    if share == 0:
        return Blended(network, network)
    whole = mean_pooling(slice(None))
    return Blended(Blend.of(network, *whole, share), Blend.of(network, *held_out, share), share)


def burden_if_better(blended: Blended, network: MILModel, study: Study, split: Split) -> Blended:
    """The burden of one kind of tissue in the blend's place, if it has under half of its error."""
    if not (network.objective.is_measurement and split.validation):
        return blended

    def measured(slides: Sequence[str]) -> tuple[list[Bag], NDArray]:
        bags, targets = study.labelled(slides)
        return bags, network.objective.encode(targets, 1).numpy()[:, 0]

    rng = np.random.default_rng(study.settings.seed)
    if (burden := fit_burden(network, *measured(split.training), rng)) is None:
        return blended
    bags, values = measured(split.validation)
    own, other = (
        np.mean((bag_logits(m, bags)[:, 0] - values) ** 2) for m in (burden, blended.held_out)
    )
    return Blended(burden, burden) if own < other / 2 else blended


def mean_pooling_share(
    network_logits: NDArray,
    pooled_logits: NDArray,
    concordance: Callable[[NDArray], float],
    one_bag: float,
    extent: float,
) -> float:
    """Mean pooling's share, from how many pairs of held-out bags each of the two misorders.

    Both may order a few bags perfectly. So `one_bag` more of errors is added, in the ratio to be
    expected: a mean sees as well as the network only what covers much of the slide.
    """
    network, pooled = 1 - concordance(network_logits), 1 - concordance(pooled_logits)
    ratios, shares = zip(*SHARE_BY_ERROR_RATIO.items(), strict=True)
    expected = np.interp(extent, (0, WIDE_EXTENT), (ratios[0], 1))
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
