"""The pages and tables of `explore` and `similar`."""

import math
from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import to_hex

from patchlight.addons.explore.probes import Groups
from patchlight.addons.explore.records import Driver, ExplorationFolder
from patchlight.addons.explore.search import Search
from patchlight.addons.explore.survey import MOST_ODD, MOST_PAIRS, Survey
from patchlight.atomic import atomic_files, write_text
from patchlight.heatmaps.html import templates
from patchlight.store.records import write_rows
from patchlight.text import count

RICHEST_SLIDES, FARTHEST_SLIDES, MOST_ROWS = 6, 4, 40


def write_survey(folder: ExplorationFolder, survey: Survey) -> None:
    with atomic_files(folder.explore_files) as private:
        _write_survey(ExplorationFolder(private), survey)


def write_search(folder: ExplorationFolder, search: Search) -> None:
    with atomic_files(folder.similar_files) as private:
        staged = ExplorationFolder(private)
        write_rows(staged.hits, hit_rows(search))
        write_text(staged.similar_page, _render("similar.html", search=search))


def _write_survey(folder: ExplorationFolder, survey: Survey) -> None:
    found, names = survey.found, survey.slides.names
    types = [f"type_{one.type}" for one in found.types]
    shares = zip(names, survey.shares.tolist(), strict=True)
    write_rows(
        folder.clusters, [{"slide": s, **dict(zip(types, row, strict=True))} for s, row in shares]
    )
    if rows := list(_evidence_rows(survey, types)):
        write_rows(folder.evidence, rows)
    found.save(folder.exploration)
    colours = _palette(len(types))
    by_oddness = sorted((s for s in found.slides if s.oddness), key=lambda s: -(s.oddness or 0))
    page = _render(
        "explore.html",
        found=found,
        survey=survey,
        has_patients=bool(survey.slides.known_patients),
        colours=colours,
        data=_page_data(survey, colours),
        richest=[_richest(survey, share) for share in survey.shares.T],
        main_type=dict(zip(names, survey.shares.argmax(axis=1).tolist(), strict=True)),
        farthest=by_oddness[: min(len(found.odd_slides), MOST_ODD) or FARTHEST_SLIDES],
        pairs=found.duplicates[:MOST_PAIRS],
        bar_places=_bar_places,
        signed=_signed,
        most_rows=MOST_ROWS,
    )
    write_text(folder.explore_page, page)


def hit_rows(search: Search) -> list[dict[str, Any]]:
    rows = []
    for rank, hit in enumerate(search.hits, 1):
        row = {
            "rank": rank,
            "slide": hit.slide,
            "patient": hit.patient,
            "similarity": hit.similarity,
        }
        if search.query.patch:
            row |= {"x": hit.patch and hit.patch.x, "y": hit.patch and hit.patch.y}
        rows.append(
            row
            | {
                f"{name} in the table" if name in row else name: cell
                for name, cell in hit.cells.items()
            }
        )
    return rows


def _render(template: str, **values: Any) -> str:
    return (
        templates(__package__, "patchlight.report")
        .get_template(template)
        .render(count=count, **values)
    )


def _evidence_rows(survey: Survey, types: list[str]) -> Iterator[dict[str, Any]]:
    for slide, evidence in survey.evidence.items():
        for index, output in enumerate(survey.outputs):
            sums = {"total": float(evidence.outputs[index]), "baseline": evidence.baseline[index]}
            parts = dict(zip(types, evidence.parts[:, index], strict=True))
            yield {"slide": slide, "output": output, **sums, **parts}


def _richest(survey: Survey, shares: np.ndarray) -> list[tuple[str, float]]:
    """Of different patients, the slides richest in a type. Those with a picture come first."""
    by_patient: dict[str, tuple[str, float]] = {}
    having = [pair for pair in zip(survey.slides.names, shares.tolist(), strict=True) if pair[1]]
    for slide, share in sorted(having, key=lambda p: (p[0] not in survey.thumbnails, -p[1])):
        by_patient.setdefault(survey.slides.patient(slide), (slide, share))
    return list(by_patient.values())[:RICHEST_SLIDES]


def _bar_places(driver: Driver) -> dict[float, float]:
    """For 0 and each type's evidence and interval, its place along the chart in percent."""
    values = [0.0, *(v for one in driver.types for v in (one.evidence, *(one.interval or ())))]
    low, span = min(values), np.ptp(values) or 1
    return {value: round(100 * (value - low) / span, 2) for value in values}


def _signed(value: float, driver: Driver) -> str:
    """With the decimals that give the output's largest part three digits."""
    largest = max(abs(one.evidence) for one in driver.types) or 1
    return f"{value:+z,.{max(0, 2 - math.floor(math.log10(largest)))}f}"


def _palette(colours: int) -> list[str]:
    """Ten strong colours first. Grey is kept for what has none of its own."""
    pairs = [to_hex(colour) for colour in matplotlib.colormaps["tab20"](range(20))]
    further = [
        to_hex(c) for name in ("tab20b", "tab20c") for c in matplotlib.colormaps[name](range(16))
    ]
    del pairs[14:16]
    strong = [*pairs[::2], further[0], "#ffd700", "#00503c"]
    return list(dict.fromkeys([*strong, *pairs[1::2], *further]))[:colours]


def _page_data(survey: Survey, colours: list[str]) -> dict[str, Any]:
    """What the page's script draws from."""
    names, main = survey.slides.names, survey.shares.argmax(axis=1)
    by_type = {"name": "Main tissue type", "colours": colours, "of": main.tolist()}
    by_type["values"] = [f"Type {one.type}" for one in survey.found.types]
    slides = []
    for mapped, shares in zip(survey.found.slides, survey.shares.round(3).tolist(), strict=True):
        slide = mapped.model_dump() | {"shares": shares}
        if picture := survey.thumbnails.get(mapped.slide):
            slide |= {"picture": picture.url, "types": picture.types}
        slides.append(slide)
    columns = [_colouring(name, groups, names) for name, groups in survey.columns.items()]
    return {"slides": slides, "colours": colours, "columns": [*columns, by_type]}


def _colouring(name: str, groups: Groups, slides: list[str]) -> dict[str, Any]:
    """Of many values, the commonest come first and get the colours."""
    values, cells = groups.values, [groups.of_slide.get(slide) for slide in slides]
    colours = _palette(min(len(values), 20))
    if len(values) > len(colours):
        values = sorted(values, key=cells.count, reverse=True)
    if groups.are_quartiles:
        name = f"{name}, by quartile"
        colours = list(
            map(to_hex, matplotlib.colormaps["viridis"](np.linspace(0, 0.95, len(values))))
        )
    places = {value: place for place, value in enumerate(values)}
    return {
        "name": name,
        "values": values,
        "colours": colours,
        "of": [places.get(cell or "") for cell in cells],
    }
