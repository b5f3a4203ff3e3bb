"""What a reader must know before trusting a result. The report and the terminal both say it."""

from collections.abc import Mapping
from typing import Any

NOTABLE_FALL = 0.05
NOTABLE_AUROC = 0.7


def cautions(metrics: Mapping[str, Any]) -> list[str]:
    found = []
    sites = metrics.get("sites") or {}
    mixed, apart = sites.get("linear_auroc_sites_mixed"), sites.get("linear_auroc_sites_apart")
    if mixed is not None and apart is not None and mixed - apart >= NOTABLE_FALL:
        advice = "" if sites["folds_keep_sites_whole"] else " Train again with --folds-by-site."
        found.append(
            f"A mean-pooling model falls from AUROC {mixed:.2f} to {apart:.2f} when each "
            f"'{sites['column']}' is kept apart, so expect less at a new site.{advice}"
        )
    if (alone := sites.get("site_alone_auroc") or 0) >= NOTABLE_AUROC:
        found.append(
            f"'{sites['column']}' alone predicts the label with AUROC {alone:.2f}: a model can "
            "score well by recognising the site."
        )
    if (ink := metrics.get("ink_alone_auroc") or 0) >= NOTABLE_AUROC:
        found.append(
            f"The area of pen ink alone predicts the label with AUROC {ink:.2f}. Check in the "
            "masks that no ink is left in the patches."
        )
    return found
