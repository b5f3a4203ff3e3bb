"""Slides among each other: a map, the odd ones, and near duplicates."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from patchlight.pipeline.exploration.collection import SlideCollection
from patchlight.pipeline.exploration.space import principal_axes
from patchlight.store.exploration import Duplicate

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
