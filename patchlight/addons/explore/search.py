"""Comparing slides and patches: a search, a map, outliers and near duplicates."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from patchlight.addons.explore.collection import (
    SlideCollection,
    Standardiser,
    mean_feature,
    principal_axes,
    read_chunks,
    require_finite,
    sample_rows,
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

# The features' spread is measured on this many slides, and this many patches of each.
SPREAD_SLIDES = 200
SPREAD_PATCHES = 50
THUMBNAIL_PX = 480

MAP_AXES = 50
PERPLEXITY = 30
# With these, t-SNE keeps as many of each slide's neighbours as with scikit-learn's 1,000 steps and
# angle of 0.5, in under 40% of the time.
MAP_STEPS = 500
MAP_ANGLE = 0.8
FEWEST_PATIENTS = 8
NEIGHBOURS = 5
# An odd slide exceeds both this oddness, and this many robust standard deviations of log oddness.
LEAST_ODDNESS = 1.5
ODD_DEVIATIONS = 3
# A near duplicate's distance, relative to the distance to other neighbours.
DUPLICATE_DISTANCE = 0.4


class _Match(NamedTuple):
    """A slide's cosine with the query and, if patches are searched, its best patch's row."""

    cosine: float
    row: int | None = None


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
    """Find other patients' slides that are most like `query`, or most like its patch `at`."""
    others = [slide for slide in slides.names if slides.patient(slide) != slides.patient(query)]
    if not others:
        raise InputError(f"There is no slide of another patient than {query}'s to search.")
    row = None if at is None else _row_at(slides, query, at)
    mean_feature(slides.features.files[query])  # A damaged query raises before the search begins.
    if row is None:
        slides, matches = _match_slides(slides, query)
    else:
        slides, matches = _match_patches(slides, query, row, others)
    features = slides.features

    def hit(slide: str, match: _Match) -> Hit:
        return Hit(
            slide=slide,
            patient=slides.patient(slide),
            similarity=round(match.cosine, 4),
            patch=None if match.row is None else patch_at(features, slide, match.row),
            cells={name: groups.of_slide.get(slide) for name, groups in columns.items()},
        )

    ranked = [slide for slide in others if slide in matches]
    ranked.sort(key=lambda slide: -matches[slide].cosine)
    query_hit = hit(query, _Match(1.0, row))
    hits = [hit(slide, matches[slide]) for slide in ranked[:top]]

    shown = [query_hit, *hits]
    names = [one.slide for one in shown]
    _, drawn = slides.each("Drawing slides", lambda s: thumbnail(features, s, THUMBNAIL_PX), names)
    patches = patch_pictures(slides, [one.patch for one in shown if one.patch])
    lacking = [one.slide for one in shown if one.patch and one.patch not in patches]
    of_hits = SlideCollection(features.only(names), slides.known_patients, 1, slides.progress)
    missing = missing_thumbnails(of_hits) if row is None else missing_pictures(of_hits, lacking)
    return Search(
        slides=slides,
        query=query_hit,
        hits=hits,
        searched=len(ranked),
        cautions=list(slides.cautions()),
        missing=list(missing),
        thumbnails={slide: picture for slide, picture in drawn.items() if picture},
        patches=patches,
    )


def _row_at(slides: SlideCollection, slide: str, at: tuple[float, ...]) -> int:
    """Return the row of the patch that covers a point. Of several, the best centred is taken."""
    file = slides.features.files[slide]
    if cause := file.why_no_layout:
        raise InputError(
            f"--at needs the patches' places, but {cause}. Without it, slides are compared."
        )
    layout = file.layout()
    middles = layout.coords + (layout.footprint_px - 1) / 2
    distances = np.abs(middles - at).max(axis=1)
    row = int(distances.argmin())
    if distances[row] > layout.footprint_px / 2:
        x, y = middles[row].astype(int)
        raise InputError(
            f"{slide} has no patch at {at[0]:.0f},{at[1]:.0f}, so that is glass or off the slide. "
            f"--at counts level-0 pixels, and the nearest patch is at {x},{y}."
        )
    return row


def _match_slides(slides: SlideCollection, query: str) -> tuple[SlideCollection, dict[str, _Match]]:
    files = slides.features.files
    slides, means = slides.each("Searching", lambda slide: mean_feature(files[slide]))
    vectors = np.array(list(means.values()))
    directions = Standardiser.of(vectors).directions(vectors)
    cosines = directions @ directions[slides.names.index(query)]
    return slides, {
        slide: _Match(cosine) for slide, cosine in zip(means, cosines.tolist(), strict=True)
    }


def _match_patches(
    slides: SlideCollection, query: str, row: int, others: list[str]
) -> tuple[SlideCollection, dict[str, _Match]]:
    """Match each slide's best patch only, since its neighbours would otherwise fill the page."""
    files = slides.features.files
    standardiser = _patch_standardiser(slides)
    direction = standardiser.directions(files[query][row : row + 1])[0]

    def best(slide: str) -> _Match:
        cosines = np.concatenate(
            [standardiser.cosines(chunk, direction) for chunk in read_chunks(files[slide])]
        )
        return _Match(float(cosines.max()), int(cosines.argmax()))

    return slides.each("Searching", best, others)


def _patch_standardiser(slides: SlideCollection) -> Standardiser:
    """Fit a standardiser on a sample of the cohort's patches."""

    def some_patches(slide: str) -> NDArray:
        file = slides.features.files[slide]
        patches = file[sample_rows(slide, file.shape[0], SPREAD_PATCHES, seed=0)]
        require_finite(file, patches)
        return patches

    drawn = [slides.names[row] for row in sample_rows("", len(slides.names), SPREAD_SLIDES, seed=0)]
    _, samples = slides.each("Sampling", some_patches, drawn)
    return Standardiser.of(np.concatenate(list(samples.values())))


def slide_map(vectors: NDArray, seed: int) -> NDArray[np.float64]:
    """(slides, 2) places within a unit square: by t-SNE or, for a handful, by principal axes."""
    from sklearn.manifold import TSNE

    reduced = vectors @ principal_axes(vectors, MAP_AXES)
    places = np.pad(reduced, ((0, 0), (0, 1)))[:, :2]
    if len(np.unique(vectors, axis=0)) >= FEWEST_PATIENTS and reduced.shape[1] > 2:
        perplexity = min(PERPLEXITY, (len(vectors) - 1) / 3)
        tsne = TSNE(perplexity=perplexity, max_iter=MAP_STEPS, angle=MAP_ANGLE, random_state=seed)
        places = tsne.fit_transform(reduced)
    middle = (places.max(axis=0) + places.min(axis=0)) / 2
    side = np.ptp(places, axis=0).max()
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
        patients = self.slides.patients
        if len(set(patients)) < FEWEST_PATIENTS:
            return None
        are_others = patients[self.rows] != patients[:, None]
        counted = are_others & (are_others.cumsum(axis=1) <= NEIGHBOURS)
        distances = self.distances.mean(axis=1, where=counted)
        usual = np.median(distances)
        return distances / usual if usual else None

    def odd_slides(self) -> list[str]:
        """Return the slides whose oddness is far beyond the cohort's spread, the oddest first."""
        oddness = self.oddness()
        if oddness is None:
            return []
        # The median absolute deviation, scaled to a standard deviation.
        spread = 1.4826 * np.median(np.abs(np.log(oddness.clip(min=1e-9))))
        limit = max(LEAST_ODDNESS, np.exp(ODD_DEVIATIONS * spread))
        order = np.argsort(-oddness, kind="stable")
        return [self.slides.names[row] for row in order if oddness[row] > limit]

    def duplicates(self) -> list[Duplicate]:
        """Return pairs far nearer to each other than to the rest. Two-patient pairs come first."""
        if not self.rows.size:
            return []
        # Each slide has its own distance scale, since slides of a common kind lie close together.
        reach = self.distances[:, :NEIGHBOURS][:, -1]
        reach = np.minimum(reach, np.median(reach))
        relative = self.distances / np.minimum(reach[:, None], reach[self.rows]).clip(min=1e-12)
        limit = DUPLICATE_DISTANCE if len(self.rows) >= FEWEST_PATIENTS else 0
        distance_of = {}
        for row, place in np.argwhere(relative <= limit):
            first, second = sorted((row, self.rows[row, place]))
            distance_of[first, second] = round(float(relative[row, place]), 3)
        names = self.slides.names
        patients = self.slides.patients
        found = [
            Duplicate(
                slides=(names[first], names[second]),
                distance=distance,
                same_patient=bool(patients[first] == patients[second]),
            )
            for (first, second), distance in distance_of.items()
        ]
        return sorted(found, key=lambda pair: (pair.same_patient, pair.distance, pair.slides))
