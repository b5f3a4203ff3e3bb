"""What a command gives back."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from patchlight.store.metrics import Metrics
from patchlight.store.outcomes import STATUSES, Outcome
from patchlight.text import count, listing

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True)
class Result:
    """A summary of what a command did. The details are the files in `folder`.

    Attributes:
        folder: The output folder.
        counts: How many slides have each status.
        failed: The reason for each slide that failed.
        metrics: The contents of metrics.json, compare.json or explore.json. After `predict`, only
            `cautions`.
        notes: What `status` says of a result that is unfinished or damaged, or what `explore` and
            `similar` could not show.
    """

    folder: Path
    counts: dict[str, int]
    failed: dict[str, str]
    metrics: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def predictions(self) -> "DataFrame":
        """The folder's predictions.csv as it is now. Ids and classes are text."""
        return self._frame("predictions")

    @property
    def patients(self) -> "DataFrame":
        """The folder's patients.csv as it is now. Ids and classes are text."""
        return self._frame("patients")

    def _frame(self, name: str) -> "DataFrame":
        from patchlight.pipeline.frames import read_frame

        return read_frame(self.folder, name)

    def __repr__(self) -> str:
        parts = [f"{number:,} {status}" for status, number in self.counts.items() if number]
        if self.notes:
            parts.append(count(len(self.notes), "note"))
        cautions = self.metrics.get("cautions")
        if cautions:
            parts.append(count(len(cautions), "caution"))
        metrics = f"; metrics: {listing(self.metrics, 4)}" if self.metrics else ""
        return f"<Result in {self.folder}: {', '.join(parts) or 'no slides'}{metrics}>"


def summarise(folder: Path, outcomes: Iterable[Outcome], metrics: Metrics | None = None) -> Result:
    """Count the slides' outcomes into a `Result`."""
    counts: dict[str, int] = dict.fromkeys(STATUSES, 0)
    failed = {}
    for outcome in outcomes:
        counts[outcome.status] += 1
        if outcome.status == "failed":
            failed[outcome.slide] = outcome.reason
    return Result(folder, counts, failed, metrics.document() if metrics else {})
