"""The figures by which a heatmap is judged, from metrics.json."""

import math
from typing import Any

HEADINGS = {
    "auroc": "Slide AUROC",
    "baseline_auroc": "Mean pooling",
    "patch_ap": "Patch AP",
    "dice": "Dice",
    "froc": "Lesion FROC",
    "false_patches": "False patches",
}


def map_figures(metrics: dict[str, Any]) -> dict[str, float]:
    """NaN stands for a figure that the model, or the kind of folder, does not give."""
    patch, baseline = metrics["patch"], metrics.get("mean_pooling_baseline", {})
    return {
        "auroc": metrics["slide"]["auroc"],
        "baseline_auroc": baseline[metrics["main_level"]]["auroc"] if baseline else math.nan,
        "patch_ap": patch["average_precision"],
        "dice": patch.get("dice", math.nan),
        "froc": patch.get("froc", math.nan),
        "false_patches": patch["false_patches"]["median"] if "dice" in patch else math.nan,
    }
