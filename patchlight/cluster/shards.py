"""Splitting a cohort the same way on every node."""

import heapq
from collections import defaultdict
from collections.abc import Mapping

from patchlight.cohort.labels import Labels
from patchlight.cohort.patients import patient_in_name
from patchlight.settings import Settings


def shard_of(sizes: Mapping[str, int], labels: Labels | None, settings: Settings) -> list[str]:
    """The slides of shard "I/N", balanced by file size.

    A patient's slides stay in one shard, so that they can be scored together.
    """
    if settings.shard is None:
        return list(sizes)
    wanted, shard_count = (int(number) for number in settings.shard.split("/"))
    groups = []
    for slides in _slides_by_patient(sorted(sizes), labels, settings).values():
        # The extra byte spreads empty files over the shards too.
        groups.append((sum(sizes[slide] + 1 for slide in slides), slides))

    # From the largest patient down, each goes to the shard that has the least so far.
    loads = [(0, shard) for shard in range(shard_count)]
    chosen = []
    for size, slides in sorted(groups, reverse=True):
        load, shard = heapq.heappop(loads)
        heapq.heappush(loads, (load + size, shard))
        if shard == wanted:
            chosen += slides
    return sorted(chosen)


def _slides_by_patient(
    slides: list[str], labels: Labels | None, settings: Settings
) -> dict[str, list[str]]:
    by_patient = defaultdict(list)
    for slide in slides:
        if labels and slide in labels.rows:
            patient = labels.rows[slide].patient
        else:
            patient = patient_in_name(slide, settings) or slide
        by_patient[patient].append(slide)
    return by_patient
