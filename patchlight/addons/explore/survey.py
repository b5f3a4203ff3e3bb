"""Exploring a cohort, in two passes: one to fit on a sample, and one to type every patch."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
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
)
from patchlight.addons.explore.drivers import (
    HeldOutResult,
    NoEvidenceError,
    SlideEvidence,
    find_drivers,
)
from patchlight.addons.explore.pictures import (
    Thumbnail,
    has_slide_file,
    missing_pictures,
    patch_at,
    patch_pictures,
    thumbnail,
)
from patchlight.addons.explore.probes import Columns, Groups, from_features, going_together
from patchlight.addons.explore.records import Duplicate, Exploration, MappedSlide, Patch, TissueType
from patchlight.addons.explore.search import FEWEST_PATIENTS, Neighbours, slide_map
from patchlight.cautions import CautionKind
from patchlight.features.stored import StoredFeatures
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


PROBE_AXES = 256
MOST_ODD, MOST_PAIRS = 24, 24
# These keep a page to some tens of megabytes.
MOST_THUMBNAILS, ALL_THUMBNAILS_PX, LARGEST_THUMBNAIL_PX = 1500, 60_000_000, 640


@dataclass(frozen=True)
class Survey:
    """What was found, with all that the page and the tables need beside it.

    `shares` is (slides, types), in the order of the slides' names.
    """

    found: Exploration
    slides: SlideCollection
    columns: Mapping[str, Groups]
    shares: NDArray[np.float64]
    evidence: Mapping[str, SlideEvidence]
    outputs: Sequence[str]
    thumbnails: Mapping[str, Thumbnail]
    patches: Mapping[Patch, str]


@dataclass(frozen=True)
class Sample:
    """The first pass: each slide's mean, and the types with the patches behind them."""

    means: dict[str, NDArray]
    types: TissueTypes
    patches: list[tuple[str, int]]


@dataclass(frozen=True)
class _Typed:
    """The second pass over one slide. Its `evidence` may be the cause why there is none."""

    shares: NDArray
    thumbnail: Thumbnail | None
    evidence: SlideEvidence | str | None


def survey(
    slides: SlideCollection,
    columns: Columns,
    result: HeldOutResult | None,
    clusters: int | None,
    seed: int,
) -> Survey:
    slides, sample = sample_cohort(slides, clusters, seed)
    slides, typed = _type_slides(slides, sample, result, seed)
    vectors = _slide_vectors(slides, sample)
    neighbours, shares = (
        Neighbours.of(slides, vectors),
        np.array([t.shares for t in typed.values()]),
    )
    evidence = {s: t.evidence for s, t in typed.items() if isinstance(t.evidence, SlideEvidence)}
    drivers = find_drivers(slides, result, evidence) if result and evidence else None
    types = _described_types(slides, sample, shares, columns, seed)
    shown = [patch for one in types for patch in one.gallery]
    for driver in drivers.outputs if drivers else ():
        shown += [*driver.strongest_for, *driver.strongest_against]
    pictures = patch_pictures(slides, shown)

    reduced = vectors @ principal_axes(vectors, PROBE_AXES)
    together, duplicates = (
        tuple(going_together(slides, columns.examined, seed)),
        neighbours.duplicates(),
    )
    found = Exploration(
        seed=seed,
        encoder=_encoder_name(slides),
        patients=len(set(slides.patients)),
        sampled_patches=len(sample.patches),
        cautions=(
            *(pair.sentence for pair in together),
            *_leaks(duplicates),
            *slides.cautions(),
        ),
        missing=(
            *missing_pictures(slides, [patch.slide for patch in shown if patch not in pictures]),
            *_missing_evidence(typed),
            *_limits(slides, columns, len(types), clusters),
        ),
        predictable={
            c: from_features(slides, reduced, c, columns.shown[c], seed) for c in columns.asked
        },
        together=together,
        types=types,
        drivers=drivers,
        odd_slides=tuple(neighbours.odd_slides()),
        duplicates=tuple(duplicates),
        columns=columns.read,
        left_out={
            s: o.status for s, o in sorted(slides.features.outcomes.items()) if s not in typed
        },
        slides=_mapped(slides, slide_map(vectors, seed), neighbours.oddness()),
    )
    thumbnails = {slide: t.thumbnail for slide, t in typed.items() if t.thumbnail}
    outputs = result.info.classes if result else ()
    return Survey(found, slides, columns.shown, shares, evidence, outputs, thumbnails, pictures)


def sample_cohort(
    slides: SlideCollection, clusters: int | None, seed: int
) -> tuple[SlideCollection, Sample]:
    sizes, files = sample_sizes(slides), slides.features.files

    def read(slide: str) -> tuple[NDArray, NDArray, NDArray]:
        rows = drawn_rows(slide, files[slide].shape[0], sizes[slide], seed)
        return mean_feature(files[slide]), rows, files[slide][rows]

    slides, read_slides = slides.each("Reading features", read)
    types = TissueTypes.fit(
        np.concatenate([part for *_, part in read_slides.values()]), clusters, seed
    )
    patches = [(slide, row) for slide, (_, rows, _) in read_slides.items() for row in rows.tolist()]
    return slides, Sample(
        {slide: mean for slide, (mean, *_) in read_slides.items()}, types, patches
    )


def _slide_vectors(slides: SlideCollection, sample: Sample) -> NDArray:
    means = np.array([sample.means[slide] for slide in slides.names])
    return Space.of(means).standardised(means)


def _type_slides(
    slides: SlideCollection, sample: Sample, result: HeldOutResult | None, seed: int
) -> tuple[SlideCollection, dict[str, _Typed]]:
    features, type_count, pictured = (
        slides.features,
        len(sample.types),
        _pictured(slides, sample, seed),
    )
    side_px = min(LARGEST_THUMBNAIL_PX, math.isqrt(ALL_THUMBNAILS_PX // len(pictured)))

    def read(slide: str) -> _Typed:
        types = sample.types.of(features.files[slide])
        evidence: SlideEvidence | str | None = None
        try:
            if result:
                evidence = SlideEvidence.of(result.evidence(features, slide), types, type_count)
        except NoEvidenceError as cause:
            evidence = str(cause)
        picture = thumbnail(features, slide, side_px, types) if slide in pictured else None
        return _Typed(np.bincount(types, minlength=type_count) / len(types), picture, evidence)

    return slides.each("Typing patches", read)


def _pictured(slides: SlideCollection, sample: Sample, seed: int) -> set[str]:
    """All slides or, of a large cohort, the odd ones and the duplicates and then a draw."""
    if len(slides.names) <= MOST_THUMBNAILS:
        return set(slides.names)
    neighbours = Neighbours.of(slides, _slide_vectors(slides, sample))
    twins = (slide for pair in neighbours.duplicates()[:MOST_PAIRS] for slide in pair.slides)
    drawn = np.random.default_rng(seed).permutation(slides.names).tolist()
    return set(
        list(dict.fromkeys([*neighbours.odd_slides()[:MOST_ODD], *twins, *drawn]))[:MOST_THUMBNAILS]
    )


def _described_types(
    slides: SlideCollection, sample: Sample, shares: NDArray, columns: Columns, seed: int
) -> tuple[TissueType, ...]:
    features = slides.features
    placed = {slide for slide, file in features.files.items() if not file.why_no_layout}
    at_hand = {slide for slide in placed if has_slide_file(features, slide)}
    patients = np.array([slides.patient(slide) for slide, _ in sample.patches])
    choices = [np.array([s in some for s, _ in sample.patches]) for some in (at_hand, placed)]

    def described(index: int, share: NDArray) -> TissueType:
        galleries = (sample.types.gallery(index, patients, usable, seed) for usable in choices)
        places: list[int] = next(filter(None, galleries), [])
        return TissueType(
            type=index + 1,
            share=share @ slides.weights,
            patients=len(set(slides.patients[share > 0])),
            marks=tuple(marks(slides, share, columns.examined)),
            gallery=tuple(filter(None, (patch_at(features, *sample.patches[p]) for p in places))),
        )

    return tuple(described(index, share) for index, share in enumerate(shares.T))


def _mapped(
    slides: SlideCollection, places: NDArray, oddness: NDArray | None
) -> tuple[MappedSlide, ...]:
    return tuple(
        MappedSlide(
            slide=slide,
            patient=slides.patient(slide),
            patches=slides.features.files[slide].shape[0],
            map=places[row].round(4).tolist(),
            oddness=None if oddness is None else round(oddness[row], 3),
        )
        for row, slide in enumerate(slides.names)
    )


def _encoder_name(slides: SlideCollection) -> str | None:
    """Its last part alone, since an encoder may be called by its path."""
    name = slides.features.origin().encoder
    return name and name.replace("\\", "/").rstrip("/").rpartition("/")[2]


def _leaks(duplicates: Sequence[Duplicate]) -> Iterator[str]:
    if pairs := [" and ".join(pair.slides) for pair in duplicates if not pair.same_patient]:
        named = f"{count(len(pairs), 'pair')}: {listing(pairs, 3)}"
        yield CautionKind.NEAR_DUPLICATES(pairs=named).text


def _missing_evidence(typed: Mapping[str, _Typed]) -> Iterator[str]:
    by_cause = defaultdict(list)
    for slide, one in typed.items():
        if isinstance(one.evidence, str):
            by_cause[one.evidence].append(slide)
    for cause, names in by_cause.items():
        yield f"What drives the model is not shown for {count(len(names), 'slide')}: {cause}."


def _limits(
    slides: SlideCollection, columns: Columns, types: int, asked: int | None
) -> Iterator[str]:
    if not slides.has_patches:
        yield "Each slide is one vector, so the types are groups of whole slides."
    if asked and types < asked:
        yield f"There are too few different vectors for {asked} types, so there are {types}."
    if len(set(slides.patients)) < FEWEST_PATIENTS:
        yield f"Odd slides are looked for only among {FEWEST_PATIENTS} patients or more."
    if len(slides.names) > MOST_THUMBNAILS:
        yield f"The page has pictures of at most {MOST_THUMBNAILS:,} slides. --where picks some."
    if columns.unshown:
        yield (
            f"The map is not coloured by {listing(map(repr, columns.unshown))}, whose values are "
            "empty, all alike, mostly different, or not readable without a guess. To use one, "
            "give --by."
        )
