"""Splitting a cohort the same way on every node."""

import heapq
from collections import defaultdict
from collections.abc import Mapping

from patchlight.cohort.labels import Labels
from patchlight.cohort.patients import patient_in_name
from patchlight.settings import Settings


def shard_of(sizes: Mapping[str, int], labels: Labels | None, settings: Settings) -> list[str]:
    """The slides of shard "I/N", balanced by size. A patient stays whole, to be scored as one."""
    if settings.shard is None:
        return list(sizes)
    index, shards = map(int, settings.shard.split("/"))
    rows = labels.rows if labels else {}
    patients = defaultdict(list)
    for slide in sorted(sizes):
        patient = (
            rows[slide].patient if slide in rows else patient_in_name(slide, settings) or slide
        )
        patients[patient].append(slide)
    weighed = [(sum(sizes[s] + 1 for s in slides), slides) for slides in patients.values()]
    loads, chosen = [(0, number) for number in range(shards)], []
    for size, slides in sorted(weighed, reverse=True):
        load, number = loads[0]
        heapq.heapreplace(loads, (load + size, number))
        if number == index:
            chosen += slides
    return sorted(chosen)
