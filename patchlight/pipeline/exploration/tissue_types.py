"""Tissue types: clusters of patches, fitted on a sample of the cohort."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from patchlight.features.stored import StoredFeatures
from patchlight.pipeline.exploration.collection import SlideCollection, pieces
from patchlight.pipeline.exploration.columns import Groups
from patchlight.pipeline.exploration.space import Space, principal_axes
from patchlight.text import count, listing

MOST_SAMPLED_PATCHES, MOST_SAMPLED_VALUES = 50_000, 24_000_000
USUAL_TYPES, FEWEST_PER_TYPE, AXES = 12, 5, 64
# Most starts split a common type in two, and miss a small one such as ink.
STARTS = 16
GALLERY, SMALLEST_GALLERY = 12, 4
# A type is marked if some slides hold this much of it, and are so many times as rich as the rest.
MOSTLY, TIMES_AS_RICH = 2 / 3, 5
FEW_SLIDES, FEW_SLIDES_SHARE = 3, 0.02


def sample_sizes(slides: SlideCollection) -> dict[str, int]:
    """How many of each slide's patches to fit on. Every patient gives the same number."""
    total = min(MOST_SAMPLED_PATCHES, MOST_SAMPLED_VALUES // slides.features.origin().dimensions)
    return {s: math.ceil(total * w) for s, w in zip(slides.names, slides.weights, strict=True)}


@dataclass(frozen=True)
class TissueTypes:
    """A k-means of the patches' directions, as a linear score of which the highest type wins.

    Attributes:
        of_sample: The type of each patch that it was fitted on. Type 0 is the commonest.
        typicality: How far each of those points the way of its type's centre.
    """

    space: Space
    weights: NDArray[np.float32]
    offsets: NDArray[np.float32]
    of_sample: NDArray[np.int64]
    typicality: NDArray[np.float32]

    @classmethod
    def fit(cls, sample: NDArray[np.float32], wanted: int | None, seed: int) -> "TissueTypes":
        from sklearn.cluster import KMeans

        space = Space.of(sample)
        directions = space.directions(sample)
        directions -= (middle := directions.mean(axis=0))
        reduced = directions @ (axes := principal_axes(directions, AXES))
        wanted = wanted or max(1, min(USUAL_TYPES, len(sample) // FEWEST_PER_TYPE))
        distinct = len(np.unique(reduced.round(4), axis=0))
        means = KMeans(min(wanted, distinct), n_init=STARTS, random_state=seed).fit(reduced)
        sizes = np.bincount(means.labels_, minlength=means.n_clusters)
        centres = means.cluster_centers_[order := np.argsort(-sizes, kind="stable")]
        weights, of_sample = axes @ centres.T, np.argsort(order)[means.labels_]
        offsets = -middle @ weights - np.square(centres).sum(axis=1) / 2
        typicality = np.einsum("ij,ij->i", reduced, centres[of_sample])
        return cls(space, weights, offsets, of_sample, typicality)

    def __len__(self) -> int:
        return len(self.offsets)

    def of(self, file: StoredFeatures) -> NDArray[np.int64]:
        """The type of each of a slide's patches."""
        scores = (self.space.directions(p) @ self.weights + self.offsets for p in pieces(file))
        return np.concatenate([piece.argmax(axis=1) for piece in scores])

    def gallery(
        self, index: int, patients: NDArray, usable: NDArray[np.bool_], seed: int
    ) -> list[int]:
        """Places in the sample: a draw from the type's most typical quarter, of different patients.

        The most typical of all would make any type look purer than it is.
        """
        members = np.flatnonzero((self.of_sample == index) & usable)
        members = members[np.argsort(-self.typicality[members], kind="stable")]
        np.random.default_rng(seed).shuffle(members[: len(members) // 4])
        firsts = np.sort(np.unique(patients[members], return_index=True)[1])
        chosen = [*members[firsts], *np.delete(members, firsts)[:SMALLEST_GALLERY]]
        return list(map(int, chosen[: max(min(len(firsts), GALLERY), SMALLEST_GALLERY)]))


def marks(slides: SlideCollection, shares: NDArray, columns: Mapping[str, Groups]) -> Iterator[str]:
    """Where a type comes from, if that is a few slides or one value of a column."""
    names, held = np.array(slides.names), shares * slides.weights

    def holding(chosen: Collection[str], among: Sequence[str]) -> float:
        """The chosen slides' part of the type, or 0 unless it stands out."""
        inside = np.isin(names, list(chosen))
        outside = np.isin(names, among) & ~inside
        if not (held[inside].sum() and outside.any()):
            return 0.0
        richness = [held[part].sum() / slides.weights[part].sum() for part in (inside, outside)]
        part = held[inside].sum() / held[inside | outside].sum()
        return part if part >= MOSTLY and richness[0] >= TIMES_AS_RICH * richness[1] else 0.0

    order = np.argsort(-held, kind="stable")
    few = min(max(FEW_SLIDES, round(FEW_SLIDES_SHARE * len(names))), len(names) // 4)
    richest = names[order[: 1 + np.searchsorted(held[order].cumsum(), MOSTLY * held.sum())]]
    if len(richest) <= few and (part := holding(richest, slides.names)):
        yield f"{part:.0%} of it is in {count(len(richest), 'slide')}: {listing(richest, 3)}."
    for column, groups in columns.items():
        cells = np.array([groups.of_slide.get(slide, "") for slide in names])
        value = max(groups.values, key=lambda value: held[cells == value].sum(), default="")
        if value and (part := holding(names[cells == value], list(groups.of_slide))):
            yield f"{part:.0%} of it is from slides whose '{column}' is {value}."
