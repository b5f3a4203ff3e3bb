"""The slides most like a slide, and the patches most like a place."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from patchlight.errors import InputError
from patchlight.pipeline.exploration.collection import (
    SlideCollection,
    drawn_rows,
    mean_feature,
    pieces,
    require_finite,
)
from patchlight.pipeline.exploration.columns import Groups
from patchlight.pipeline.exploration.pictures import (
    Thumbnail,
    missing_pictures,
    missing_thumbnails,
    patch_at,
    patch_pictures,
    thumbnail,
)
from patchlight.pipeline.exploration.space import Space
from patchlight.store.exploration import Hit, Patch

# The features' spread is measured on so many slides, and so many patches of each.
SPREAD_SLIDES, SPREAD_PATCHES = 200, 50
THUMBNAIL_PX = 480
Likeness = dict[str, tuple[float, int | None]]
"""For each slide, its cosine with the query and, if patches are searched, its best patch's row."""


@dataclass(frozen=True)
class Search:
    """A query and its hits, from the most similar. `searched` counts other patients' slides."""

    slides: SlideCollection
    query: Hit
    hits: list[Hit]
    searched: int
    cautions: list[str]
    missing: list[str]
    thumbnails: Mapping[str, Thumbnail]
    patches: Mapping[Patch, str]


def search(
    slides: SlideCollection,
    query: str,
    at: tuple[float, ...] | None,
    top: int,
    columns: Mapping[str, Groups],
) -> Search:
    others = [slide for slide in slides.names if slides.patient(slide) != slides.patient(query)]
    if not others:
        raise InputError(f"There is no slide of another patient than {query}'s to search.")
    row = None if at is None else _row_at(slides, query, at)
    mean_feature(slides.features.files[query])  # A damaged query ends the search before it begins.
    slides, likeness = (
        _of_slides(slides, query) if row is None else _of_patches(slides, query, row, others)
    )

    def hit(slide: str, similarity: float, row: int | None) -> Hit:
        return Hit(
            slide=slide,
            patient=slides.patient(slide),
            similarity=round(similarity, 4),
            patch=None if row is None else patch_at(slides.features, slide, row),
            cells={name: groups.of_slide.get(slide) for name, groups in columns.items()},
        )

    ranked = sorted((slide for slide in others if slide in likeness), key=lambda s: -likeness[s][0])
    shown = [hit(query, 1.0, row), *(hit(slide, *likeness[slide]) for slide in ranked[:top])]
    names, features = [one.slide for one in shown], slides.features
    drawn = slides.each("Drawing slides", lambda s: thumbnail(features, s, THUMBNAIL_PX), names)[1]
    thumbnails = {slide: picture for slide, picture in drawn.items() if picture}
    patches = patch_pictures(slides, [one.patch for one in shown if one.patch])
    lacking = [one.slide for one in shown if one.patch and one.patch not in patches]
    of_hits = SlideCollection(features.only(names), slides.known_patients, 1, slides.progress)
    missing = missing_thumbnails(of_hits) if row is None else missing_pictures(of_hits, lacking)
    return Search(
        slides,
        shown[0],
        shown[1:],
        len(ranked),
        list(slides.cautions()),
        list(missing),
        thumbnails,
        patches,
    )


def _row_at(slides: SlideCollection, slide: str, at: tuple[float, ...]) -> int:
    """Of the patches over a place, the one whose middle is nearest."""
    if cause := (file := slides.features.files[slide]).why_no_layout:
        raise InputError(
            f"--at needs the patches' places, but {cause}. Without it, slides are compared."
        )
    layout = file.layout()
    middles = layout.coords + (layout.footprint_px - 1) / 2
    distances = np.abs(middles - at).max(axis=1)
    if distances[row := int(distances.argmin())] > layout.footprint_px / 2:
        x, y = middles[row].astype(int)
        raise InputError(
            f"{slide} has no patch at {at[0]:.0f},{at[1]:.0f}, so that is glass or off the slide. "
            f"--at counts level-0 pixels, and the nearest patch is at {x},{y}."
        )
    return row


def _of_slides(slides: SlideCollection, query: str) -> tuple[SlideCollection, Likeness]:
    files = slides.features.files
    slides, means = slides.each("Searching", lambda slide: mean_feature(files[slide]))
    vectors = np.array(list(means.values()))
    directions = Space.of(vectors).directions(vectors)
    cosines = directions @ directions[slides.names.index(query)]
    return slides, {
        slide: (cosine, None) for slide, cosine in zip(means, cosines.tolist(), strict=True)
    }


def _of_patches(
    slides: SlideCollection, query: str, row: int, others: list[str]
) -> tuple[SlideCollection, Likeness]:
    """Each slide's best patch alone, since its neighbours would otherwise fill the sheet."""
    files, space = slides.features.files, _patch_space(slides)
    direction = space.directions(files[query][row : row + 1])[0]

    def best(slide: str) -> tuple[float, int | None]:
        cosines = np.concatenate(
            [space.cosines(piece, direction) for piece in pieces(files[slide])]
        )
        return float(cosines.max()), int(cosines.argmax())

    return slides.each("Searching", best, others)


def _patch_space(slides: SlideCollection) -> Space:
    def some_patches(slide: str) -> NDArray:
        file = slides.features.files[slide]
        require_finite(
            file, patches := file[drawn_rows(slide, file.shape[0], SPREAD_PATCHES, seed=0)]
        )
        return patches

    drawn = [slides.names[row] for row in drawn_rows("", len(slides.names), SPREAD_SLIDES, seed=0)]
    return Space.of(np.concatenate(list(slides.each("Sampling", some_patches, drawn)[1].values())))
