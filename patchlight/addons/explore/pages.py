"""The pages and tables of `explore` and `similar`."""

import math
from collections import Counter, defaultdict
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
from patchlight.cohort.cohort import without_paths
from patchlight.heatmaps.html import templates
from patchlight.store.records import write_rows
from patchlight.text import count

RICHEST_SLIDES = 6
FARTHEST_SLIDES = 4
MOST_ROWS = 40


def write_survey(folder: ExplorationFolder, survey: Survey) -> None:
    with atomic_files(folder.explore_files) as private:
        _write_survey(ExplorationFolder(private), survey)


def write_search(folder: ExplorationFolder, search: Search) -> None:
    with atomic_files(folder.similar_files) as private:
        staged = ExplorationFolder(private)
        write_rows(staged.hits, hit_rows(search))
        write_text(staged.similar_page, _render("similar.html", search=search))


def _write_survey(folder: ExplorationFolder, survey: Survey) -> None:
    found = survey.found
    names = survey.slides.names
    types = [f"type_{one.type}" for one in found.types]
    share_rows = []
    for slide, shares in zip(names, survey.shares.tolist(), strict=True):
        share_rows.append({"slide": slide, **dict(zip(types, shares, strict=True))})
    write_rows(folder.clusters, share_rows)
    evidence_rows = list(_evidence_rows(survey, types))
    if evidence_rows:
        write_rows(folder.evidence, evidence_rows)
    found.save(folder.exploration)
    colours = _palette(len(types))
    by_oddness = sorted((s for s in found.slides if s.oddness), key=lambda s: -(s.oddness or 0))
    odd_count = min(len(found.odd_slides), MOST_ODD) if found.odd_slides else FARTHEST_SLIDES
    page = _render(
        "explore.html",
        found=found,
        survey=survey,
        has_patients=bool(survey.slides.known_patients),
        colours=colours,
        data=_page_data(survey, colours),
        richest=[_richest(survey, share) for share in survey.shares.T],
        main_type=dict(zip(names, survey.shares.argmax(axis=1).tolist(), strict=True)),
        farthest=by_oddness[:odd_count],
        pairs=found.duplicates[:MOST_PAIRS],
        left_out=_left_out(survey),
        bar_places=_bar_places,
        signed=_signed,
        most_rows=MOST_ROWS,
    )
    write_text(folder.explore_page, page)


def hit_rows(search: Search) -> list[dict[str, Any]]:
    """Return the rows of similar.csv."""
    rows = []
    for rank, hit in enumerate(search.hits, 1):
        row: dict[str, Any] = {
            "rank": rank,
            "slide": hit.slide,
            "patient": hit.patient,
            "similarity": hit.similarity,
        }
        if search.query.patch:
            row["x"] = hit.patch.x if hit.patch else None
            row["y"] = hit.patch.y if hit.patch else None
        own_columns = set(row)
        for name, cell in hit.cells.items():
            column = f"{name} in the table" if name in own_columns else name
            row[column] = cell
        rows.append(row)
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


def _left_out(survey: Survey) -> dict[tuple[str, str], list[str]]:
    """Return the slides that were not used, by their status and its reason."""
    slides = defaultdict(list)
    for slide, status in survey.found.left_out.items():
        reason = without_paths(survey.slides.features.outcomes[slide].reason)
        slides[status, reason].append(slide)
    return slides


def _richest(survey: Survey, shares: np.ndarray) -> list[tuple[str, float]]:
    """Return the slides with most of a type, one per patient. Slides with a picture come first."""
    share_of = dict(zip(survey.slides.names, shares.tolist(), strict=True))
    having = [slide for slide, share in share_of.items() if share]
    having.sort(key=lambda slide: (slide not in survey.thumbnails, -share_of[slide]))
    by_patient: dict[str, tuple[str, float]] = {}
    for slide in having:
        by_patient.setdefault(survey.slides.patient(slide), (slide, share_of[slide]))
    return list(by_patient.values())[:RICHEST_SLIDES]


def _bar_places(driver: Driver) -> dict[float, float]:
    """For 0 and each type's evidence and interval, its place along the chart in percent."""
    values = [0.0]
    for one in driver.types:
        values.append(one.evidence)
        values.extend(one.interval or ())
    low = min(values)
    span = np.ptp(values) or 1
    return {value: round(100 * (value - low) / span, 2) for value in values}


def _signed(value: float, driver: Driver) -> str:
    """Format a value with a sign, and the decimals that give the largest part three digits."""
    largest = max(abs(one.evidence) for one in driver.types) or 1
    decimals = max(0, 2 - math.floor(math.log10(largest)))
    return f"{value:+z,.{decimals}f}"


def _palette(size: int) -> list[str]:
    """Return distinct colours, the strong ones first. Grey is kept for values without a colour."""

    def first_colours(colour_map: str, number: int) -> list[str]:
        return [to_hex(colour) for colour in matplotlib.colormaps[colour_map](range(number))]

    # tab20 alternates strong and pale colours.
    pairs = first_colours("tab20", 20)
    del pairs[14:16]  # These are its greys.
    further = first_colours("tab20b", 16) + first_colours("tab20c", 16)
    strong = [*pairs[::2], further[0], "#ffd700", "#00503c"]
    pale = pairs[1::2]
    return list(dict.fromkeys([*strong, *pale, *further]))[:size]


def _page_data(survey: Survey, colours: list[str]) -> dict[str, Any]:
    """What the page's script draws from."""
    names = survey.slides.names
    main = survey.shares.argmax(axis=1)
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
    """Return how a column colours the map. If colours run out, the commonest values get them."""
    values = groups.values
    cells = [groups.of_slide.get(slide) for slide in slides]
    colours = _palette(min(len(values), 20))
    if len(values) > len(colours):
        sizes = Counter(cells)
        values = sorted(values, key=lambda value: sizes[value], reverse=True)
    if groups.are_quartiles:
        name = f"{name}, by quartile"
        ramp = matplotlib.colormaps["viridis"](np.linspace(0, 0.95, len(values)))
        colours = [to_hex(colour) for colour in ramp]
    places = {value: place for place, value in enumerate(values)}
    return {
        "name": name,
        "values": values,
        "colours": colours,
        "of": [places.get(cell or "") for cell in cells],
    }
