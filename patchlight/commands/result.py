"""What a command gives back."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from patchlight.store.metrics import Metrics
from patchlight.store.outcomes import STATUSES, Outcome


@dataclass(frozen=True)
class Result:
    """A summary of what a command did. The details are the files in `folder`.

    Attributes:
        folder: The output folder.
        counts: How many slides have each status.
        failed: The reason for each slide that failed.
        metrics: The contents of metrics.json or compare.json. After `predict`, only `cautions`.
        notes: What `status` says of a result that is unfinished or damaged.
    """

    folder: Path
    counts: dict[str, int]
    failed: dict[str, str]
    metrics: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def summarise(folder: Path, outcomes: Iterable[Outcome], metrics: Metrics | None = None) -> Result:
    counts: dict[str, int] = dict.fromkeys(STATUSES, 0)
    failed = {}
    for outcome in outcomes:
        counts[outcome.status] += 1
        if outcome.status == "failed":
            failed[outcome.slide] = outcome.reason
    return Result(folder, counts, failed, metrics.document() if metrics else {})
