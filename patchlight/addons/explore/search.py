"""Slides and patches among each other: a map, outliers, near duplicates, and a search."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from patchlight.addons.explore.collection import (
    SlideCollection,
    Space,
    drawn_rows,
    mean_feature,
    pieces,
    principal_axes,
    require_finite,
)
from patchlight.addons.explore.pictures import (
    Thumbnail,
    missing_pictures,
    missing_thumbnails,
    patch_at,
    patch_pictures,
    thumbnail,
)
from patchlight.addons.explore.probes import Groups
from patchlight.addons.explore.records import Duplicate, Hit, Patch
from patchlight.errors import InputError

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


MAP_AXES, PERPLEXITY = 50, 30
FEWEST_PATIENTS, NEIGHBOURS = 8, 5
LEAST_ODDNESS, ODD_DEVIATIONS = 1.5, 3
DUPLICATE_DISTANCE = 0.4


def slide_map(vectors: NDArray, seed: int) -> NDArray[np.float64]:
    """(slides, 2) places within a unit square: by t-SNE or, for a handful, by principal axes."""
    from sklearn.manifold import TSNE

    reduced = vectors @ principal_axes(vectors, MAP_AXES)
    places = np.pad(reduced, ((0, 0), (0, 1)))[:, :2]
    if len(np.unique(vectors, axis=0)) >= FEWEST_PATIENTS and reduced.shape[1] > 2:
        perplexity = min(PERPLEXITY, (len(vectors) - 1) / 3)
        places = TSNE(perplexity=perplexity, random_state=seed).fit_transform(reduced)
    middle, side = (places.max(axis=0) + places.min(axis=0)) / 2, np.ptp(places, axis=0).max()
    return 0.5 + (places - middle).astype(np.float64) / (side or 1)


@dataclass(frozen=True)
class Neighbours:
    """Each slide's nearest others, from the nearest, and how far they are."""

    slides: SlideCollection
    rows: NDArray[np.int64]
    distances: NDArray[np.float64]

    @classmethod
    def of(cls, slides: SlideCollection, vectors: NDArray) -> "Neighbours":
        from sklearn.neighbors import NearestNeighbors

        # Enough that some are left when the patient's own are taken away.
        wanted = min(NEIGHBOURS + max(Counter(slides.patients).values()), len(vectors) - 1)
        if not wanted:
            return cls(slides, np.zeros((1, 0), np.int64), np.zeros((1, 0)))
        distances, rows = NearestNeighbors(n_neighbors=wanted).fit(vectors).kneighbors()
        # Equal vectors come out a rounding error apart.
        return cls(slides, rows, np.where(distances < 1e-4, 0, distances))

    def oddness(self) -> NDArray[np.float64] | None:
        """The mean distance to the nearest slides of other patients, over the cohort's median."""
        if len(set(patients := self.slides.patients)) < FEWEST_PATIENTS:
            return None
        are_others = patients[self.rows] != patients[:, None]
        counted = are_others & (are_others.cumsum(axis=1) <= NEIGHBOURS)
        distances = self.distances.mean(axis=1, where=counted)
        return distances / usual if (usual := np.median(distances)) else None

    def odd_slides(self) -> list[str]:
        """Those far beyond the cohort's own spread, from the oddest."""
        if (oddness := self.oddness()) is None:
            return []
        spread = 1.4826 * np.median(np.abs(np.log(oddness.clip(min=1e-9))))
        limit = max(LEAST_ODDNESS, np.exp(ODD_DEVIATIONS * spread))
        order = np.argsort(-oddness, kind="stable")
        return [self.slides.names[row] for row in order if oddness[row] > limit]

    def duplicates(self) -> list[Duplicate]:
        """Pairs far nearer to each other than to the rest. Those of two patients come first."""
        if not self.rows.size:
            return []
        # Each slide has its own yardstick, since slides of a common kind lie close together.
        reach = self.distances[:, :NEIGHBOURS][:, -1]
        reach = np.minimum(reach, np.median(reach))
        shares = self.distances / np.minimum(reach[:, None], reach[self.rows]).clip(min=1e-12)
        limit = DUPLICATE_DISTANCE if len(self.rows) >= FEWEST_PATIENTS else 0
        pairs = {
            tuple(sorted((row, self.rows[row, place]))): round(float(shares[row, place]), 3)
            for row, place in np.argwhere(shares <= limit)
        }
        names, patients = self.slides.names, self.slides.patients
        found = (
            Duplicate(
                slides=(names[a], names[b]),
                distance=share,
                same_patient=bool(patients[a] == patients[b]),
            )
            for (a, b), share in sorted(pairs.items(), key=lambda item: item[::-1])
        )
        return sorted(found, key=lambda pair: pair.same_patient)
