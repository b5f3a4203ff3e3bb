"""MILLET's five poolings, as settings of patchlight's models."""

from typing import Any

from benchmarks.accuracy.bag_sets import Method
from patchlight.models import Schedule

POOLINGS: dict[str, tuple[str, dict[str, Any]]] = {
    "Average pooling with CAM": ("embedding-mean", {"position": "none", "dropout": 0.0}),
    "Instance": ("instance-mean", {"position": "predictor"}),
    "Attention": ("attention", {"gate": "sigmoid"}),
    "Additive": ("additive", {"gate": "sigmoid"}),
    "Conjunctive": ("conjunctive-sigmoid", {"logit_limit": None}),
}


def millet(pooling: str, series: int, epochs: int, **options: Any) -> Method:
    """The paper's batch size. A higher, falling learning rate stands in for its 1,500 epochs."""
    model, of_pooling = POOLINGS[pooling]
    schedule = Schedule(
        epochs=epochs,
        learning_rate=5e-3,
        weight_decay=0.0,
        anneal=True,
        bags_per_step=max(2, min(16, series // 10)),
        averaging=0.0,
    )
    return Method(
        model, {"position": "both", "dropout": 0.1} | of_pooling | options, schedule, False
    )
