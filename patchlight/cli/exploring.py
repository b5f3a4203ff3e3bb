"""What is printed when `explore` or `similar` ends. Each function gives the exit status."""

from dataclasses import replace
from operator import attrgetter
from typing import TYPE_CHECKING

from patchlight.cli.summaries import print_result
from patchlight.cli.terminal import say
from patchlight.store.exploration import Exploration
from patchlight.text import aligned, count, listing

if TYPE_CHECKING:
    from patchlight import Result

MOST_HITS = 20


def print_exploration(result: "Result") -> int:
    found = Exploration.model_validate(result.metrics)
    for column in found.predictable.values():
        say(column.sentence)
    say(f"{count(len(found.types), 'tissue type')}.")
    for one in filter(attrgetter("marks"), found.types):
        say(f"Type {one.type}: {' '.join(one.marks)}")
    say(f"Odd slides: {listing(found.odd_slides) or 'none'}.")
    pairs = (" and ".join(pair.slides) for pair in found.duplicates)
    say(f"Near duplicates: {listing(pairs, 3) or 'none'}.")
    for driver in found.drivers.outputs if found.drivers else ():
        ends = ((driver.types[0], driver.ends[1], 1), (driver.types[-1], driver.ends[0], -1))
        parts = (
            f"type {t.type} ({t.evidence:+.3g}, {end})"
            for t, end, sign in ends
            if sign * t.evidence > 0
        )
        say(f"Most evidence on {driver.output}: {' and '.join(parts) or 'none'}.")
    return _print_end(result, "explore.html", "clusters.csv")


def print_hits(result: "Result") -> int:
    if hits := result.metrics["hits"][:MOST_HITS]:
        rows = [["" if cell is None else str(cell) for cell in hit.values()] for hit in hits]
        say("\n".join(aligned([list(hits[0]), *rows])))
    return _print_end(result, "similar.html", "similar.csv")


def _print_end(result: "Result", *to_open: str) -> int:
    return print_result(replace(result, metrics={"cautions": result.metrics["cautions"]}), *to_open)
