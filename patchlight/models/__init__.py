"""Multiple-instance models and their trainer, for bags of any kind. Knows no slide or table."""

from typing import TYPE_CHECKING

from patchlight.lazy import lazy_exports

if TYPE_CHECKING:
    from patchlight.models.bags import Bag, Batch, collate
    from patchlight.models.base import MILModel, Output
    from patchlight.models.catalog import ModelSpec
    from patchlight.models.faithfulness import aopcr, explanation, ndcg_at_n
    from patchlight.models.inference import BagScores, score_bags
    from patchlight.models.schedule import Schedule
    from patchlight.models.trainer import Fit, fit

__all__ = [
    "Bag",
    "BagScores",
    "Batch",
    "Fit",
    "MILModel",
    "ModelSpec",
    "Output",
    "Schedule",
    "aopcr",
    "collate",
    "explanation",
    "fit",
    "ndcg_at_n",
    "score_bags",
]
__getattr__ = lazy_exports(
    __name__,
    {
        "bags": ("Bag", "Batch", "collate"),
        "base": ("MILModel", "Output"),
        "catalog": ("ModelSpec",),
        "faithfulness": ("aopcr", "explanation", "ndcg_at_n"),
        "inference": ("BagScores", "score_bags"),
        "schedule": ("Schedule",),
        "trainer": ("Fit", "fit"),
    },
)
