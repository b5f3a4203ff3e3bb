"""What a reader must know before trusting a result. The report and the terminal both say it."""

from patchlight.tasks.base import Metrics, Task
from patchlight.tasks.catalog import TASKS

NOTABLE_FALL = 0.05
NOTABLE_AUROC = 0.7


def task_type(metrics: Metrics) -> type[Task]:
    return TASKS[metrics.get("task", "classification")]


def cautions(metrics: Metrics) -> list[str]:
    sentences, key = [], task_type(metrics).main_measure()
    name = task_type(metrics).measures[key]
    sites = metrics.get("sites") or {}
    mixed, apart = (sites.get(f"linear_{key}_sites_{how}") for how in ("mixed", "apart"))
    if mixed is not None and apart is not None and mixed - apart >= NOTABLE_FALL:
        advice = "" if sites["folds_keep_sites_whole"] else " Train again with --folds-by-site."
        sentences.append(
            f"A mean-pooling model falls from {name} {mixed:.2f} to {apart:.2f} when each "
            f"'{sites['column']}' is kept apart, so expect less at a new site.{advice}"
        )
    if (alone := sites.get(f"site_alone_{key}") or 0) >= NOTABLE_AUROC:
        sentences.append(
            f"'{sites['column']}' alone predicts the label with {name} {alone:.2f}: a model can "
            "score well by recognising the site."
        )
    if (ink := metrics.get("ink_alone_auroc") or 0) >= NOTABLE_AUROC:
        sentences.append(
            f"The area of pen ink alone predicts the label with AUROC {ink:.2f}. Check in the "
            "masks that no ink is left in the patches."
        )
    return sentences
