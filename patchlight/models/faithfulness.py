"""How well a model's instance scores explain it: MILLET's AOPCR and NDCG@n."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from patchlight.models.bags import Bag
from patchlight.models.base import MILModel
from patchlight.models.devices import stopping_without_memory
from patchlight.models.inference import BagScores, bag_logits, embed_bag, score_bags

DELETIONS = 10
DELETED_PERCENT = 5
RANDOM_ORDERS = 3


def explanation(scores: BagScores, of_class: int) -> NDArray[np.float32]:
    """The score by which MILLET ranks instances, from whatever the model has."""
    logits = None if scores.instance_logits is None else scores.instance_logits[:, of_class]
    if logits is not None:
        return logits if scores.weights is None else scores.weights * logits
    if scores.evidence is not None:
        return scores.evidence[:, of_class]
    assert scores.weights is not None
    return scores.weights


@stopping_without_memory()
def aopcr(models: MILModel | Sequence[MILModel], bag: Bag, seed: int = 0) -> float:
    """How much more the predicted class's logit falls when its top instances go than random ones.

    5%, 10%, ... 50% of the bag are deleted. The rest keep their order and their positions.
    """
    ensemble = [models] if isinstance(models, MILModel) else list(models)
    whole = Bag(bag.instances[:], bag.positions)
    (scores,) = score_bags(ensemble, [whole])
    logits_of = _scorer_of_parts(ensemble, whole)
    predicted = int(scores.bag_logits.argmax())
    rng = np.random.default_rng(seed)
    orders = [np.argsort(-explanation(scores, predicted), kind="stable")]
    orders += [rng.permutation(len(bag)) for _ in range(RANDOM_ORDERS)]
    falls = np.zeros(len(orders))
    for step in range(1, DELETIONS + 1):
        deleted = len(bag) * step * DELETED_PERCENT // 100
        rests = logits_of([np.sort(order[deleted:]) for order in orders])
        falls += scores.bag_logits[predicted] - rests[:, predicted]
    # MILLET's code counts the step that deletes nothing, and published figures follow it.
    return float(falls[0] - falls[1:].mean()) / (DELETIONS + 1)


def _scorer_of_parts(ensemble: list[MILModel], bag: Bag) -> Callable[[list[NDArray]], NDArray]:
    """From sets of rows, all of one size, to the logits of the bags that hold only those."""
    if ensemble[0].reads_series:
        return lambda parts: bag_logits(ensemble, [bag.select(rows) for rows in parts])
    # An instance's embedding is the same whichever others are deleted.
    embedded, positions = embed_bag(ensemble, bag)

    @torch.no_grad()
    def logits_of(parts: list[NDArray]) -> NDArray:
        rows = torch.from_numpy(np.stack(parts)).to(ensemble[0].device)
        mask, places = rows >= 0, None if positions is None else positions[0, rows]
        pairs = zip(ensemble, embedded, strict=True)
        logits = [model.pool(vectors[0, rows], mask, places).bag_logits for model, vectors in pairs]
        return torch.stack(logits).mean(dim=0).cpu().numpy()

    return logits_of


def ndcg_at_n(scores: ArrayLike, is_relevant: ArrayLike) -> float:
    """1 if the n relevant instances have the n highest scores; NaN if none is relevant."""
    relevant = np.asarray(is_relevant, bool)
    gains = 1 / np.log2(np.arange(relevant.sum()) + 2)
    top = np.argsort(-np.asarray(scores), kind="stable")[: len(gains)]
    return float(gains[relevant[top]].sum() / gains.sum()) if len(gains) else float("nan")
