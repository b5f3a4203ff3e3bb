"""Exploring a cohort in two passes: fit tissue types on a sample, then assign every patch."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from patchlight.addons.explore.collection import (
    SlideCollection,
    Standardiser,
    mean_and_rows,
    principal_axes,
    read_chunks,
    sample_rows,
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
from patchlight.addons.explore.probes import Columns, Groups, associated_columns, probe_features
from patchlight.addons.explore.records import Duplicate, Exploration, MappedSlide, Patch, TissueType
from patchlight.addons.explore.search import FEWEST_PATIENTS, Neighbours, slide_map
from patchlight.cautions import CautionKind
from patchlight.features.stored import StoredFeatures
from patchlight.text import count, listing

MOST_SAMPLED_PATCHES = 50_000
MOST_SAMPLED_VALUES = 24_000_000
USUAL_TYPES = 12
FEWEST_PER_TYPE = 5
# The principal axes on which patches are clustered, and those that the linear probes are given.
AXES = 64
PROBE_AXES = 256
# Most initialisations of k-means split a common type in two, and miss a small one such as ink.
INITIALISATIONS = 16
GALLERY = 12
SMALLEST_GALLERY = 4
# A type gets a note if some slides hold this share of it, and are this many times as rich in it.
MOSTLY = 2 / 3
TIMES_AS_RICH = 5
FEW_SLIDES = 3
FEW_SLIDES_SHARE = 0.02
MOST_ODD = 24
MOST_PAIRS = 24
# These keep a page to some tens of megabytes.
MOST_THUMBNAILS = 1500
ALL_THUMBNAILS_PX = 60_000_000
LARGEST_THUMBNAIL_PX = 640


def sample_sizes(slides: SlideCollection) -> dict[str, int]:
    """How many of each slide's patches to fit on. Every patient gives the same number."""
    total = min(MOST_SAMPLED_PATCHES, MOST_SAMPLED_VALUES // slides.features.origin().dimensions)
    return {s: math.ceil(total * w) for s, w in zip(slides.names, slides.weights, strict=True)}


@dataclass(frozen=True)
class TissueTypes:
    """A k-means of the patches' directions, as a linear score of which the highest type wins.

    Attributes:
        of_sample: The type of each patch that it was fitted on. Type 0 is the commonest.
        typicality: The dot product of each of those patches with its type's centre.
    """

    standardiser: Standardiser
    weights: NDArray[np.float32]
    offsets: NDArray[np.float32]
    of_sample: NDArray[np.int64]
    typicality: NDArray[np.float32]

    @classmethod
    def fit(cls, sample: NDArray[np.float32], wanted: int | None, seed: int) -> "TissueTypes":
        from sklearn.cluster import KMeans

        standardiser = Standardiser.of(sample)
        directions = standardiser.directions(sample)
        middle = directions.mean(axis=0)
        directions -= middle
        axes = principal_axes(directions, AXES)
        reduced = directions @ axes
        if not wanted:
            wanted = max(1, min(USUAL_TYPES, len(sample) // FEWEST_PER_TYPE))
        distinct = len(np.unique(reduced.round(4), axis=0))
        kmeans = KMeans(min(wanted, distinct), n_init=INITIALISATIONS, random_state=seed).fit(
            reduced
        )

        # Renumber the clusters from the largest.
        sizes = np.bincount(kmeans.labels_, minlength=kmeans.n_clusters)
        order = np.argsort(-sizes, kind="stable")
        centres = kmeans.cluster_centers_[order]
        of_sample = np.argsort(order)[kmeans.labels_]

        # The centre c that is nearest to x has the highest x·c - |c|²/2, which is linear in x.
        weights = axes @ centres.T
        offsets = -middle @ weights - np.square(centres).sum(axis=1) / 2
        typicality = np.einsum("ij,ij->i", reduced, centres[of_sample])
        return cls(standardiser, weights, offsets, of_sample, typicality)

    def __len__(self) -> int:
        return len(self.offsets)

    def of(self, file: StoredFeatures) -> NDArray[np.int64]:
        """The type of each of a slide's patches."""
        scores = (
            self.standardiser.directions(p) @ self.weights + self.offsets for p in read_chunks(file)
        )
        return np.concatenate([chunk.argmax(axis=1) for chunk in scores])

    def gallery(
        self, index: int, patients: NDArray, usable: NDArray[np.bool_], seed: int
    ) -> list[int]:
        """Choose a type's example patches, as indices into the sample.

        They are drawn from the type's most typical quarter, since the very most typical would make
        any type look purer than it is. A patient is repeated only to fill the smallest gallery.
        """
        members = np.flatnonzero((self.of_sample == index) & usable)
        members = members[np.argsort(-self.typicality[members], kind="stable")]
        np.random.default_rng(seed).shuffle(members[: len(members) // 4])
        _, first_of_patient = np.unique(patients[members], return_index=True)
        chosen = members[np.sort(first_of_patient)][:GALLERY].tolist()
        repeats = np.delete(members, first_of_patient).tolist()
        lacking = max(0, SMALLEST_GALLERY - len(chosen))
        return chosen + repeats[:lacking]


def concentration_notes(
    slides: SlideCollection, shares: NDArray, columns: Mapping[str, Groups]
) -> Iterator[str]:
    """Yield a sentence if a type comes mostly from a few slides, or from one value of a column."""
    held = shares * slides.weights
    slide_count = len(slides.names)

    def concentrated_share(inside: NDArray[np.bool_], outside: NDArray[np.bool_]) -> float:
        """Return the share of the type that the slides inside hold, or 0 unless they stand out."""
        if not (held[inside].sum() and outside.any()):
            return 0.0
        richness_inside = held[inside].sum() / slides.weights[inside].sum()
        richness_outside = held[outside].sum() / slides.weights[outside].sum()
        share = held[inside].sum() / held[inside | outside].sum()
        stands_out = share >= MOSTLY and richness_inside >= TIMES_AS_RICH * richness_outside
        return share if stands_out else 0.0

    order = np.argsort(-held, kind="stable")
    few = min(max(FEW_SLIDES, round(FEW_SLIDES_SHARE * slide_count)), slide_count // 4)
    needed = 1 + np.searchsorted(held[order].cumsum(), MOSTLY * held.sum())
    is_rich = np.isin(np.arange(slide_count), order[:needed])
    share = concentrated_share(is_rich, ~is_rich) if needed <= few else 0.0
    if share:
        richest = [slides.names[row] for row in order[:needed]]
        yield f"{share:.0%} of it is in {count(len(richest), 'slide')}: {listing(richest, 3)}."
    for column, groups in columns.items():
        places = groups.numbered(slides.names)
        has_value = places >= 0
        if not has_value.any():
            continue
        place = np.bincount(places[has_value], held[has_value]).argmax()
        value = groups.values[place]
        share = concentrated_share(places == place, has_value & (places != place))
        if share:
            yield f"{share:.0%} of it is from slides whose '{column}' is {value}."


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
class _SlideSample:
    """One slide's mean feature, and the rows and features of its sampled patches."""

    mean: NDArray
    rows: NDArray
    features: NDArray


@dataclass(frozen=True)
class Sample:
    """The first pass: each slide's mean, and the types with the patches behind them."""

    means: dict[str, NDArray]
    types: TissueTypes
    patches: list[tuple[str, int]]


@dataclass(frozen=True)
class _Typed:
    """The second pass over one slide. If `evidence` is text, it says why there is none."""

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
    """Explore a cohort: its tissue types, map, probes, outliers and what drives its model."""
    slides, sample = sample_cohort(slides, clusters, seed)
    vectors = _slide_vectors(slides, sample)
    neighbours = Neighbours.of(slides, vectors)
    slides, typed = _type_slides(slides, sample, _pictured(neighbours, seed), result)
    if len(typed) < len(vectors):  # Some slides could not be read a second time.
        vectors = _slide_vectors(slides, sample)
        neighbours = Neighbours.of(slides, vectors)
    shares = np.array([one.shares for one in typed.values()])
    evidence = {s: t.evidence for s, t in typed.items() if isinstance(t.evidence, SlideEvidence)}
    drivers = find_drivers(slides, result, evidence) if result and evidence else None
    types = _described_types(slides, sample, shares, columns, seed)
    shown = [patch for one in types for patch in one.gallery]
    for driver in drivers.outputs if drivers else ():
        shown += [*driver.strongest_for, *driver.strongest_against]
    pictures = patch_pictures(slides, shown)

    reduced = vectors @ principal_axes(vectors, PROBE_AXES)
    together = tuple(associated_columns(slides, columns.examined, seed))
    duplicates = neighbours.duplicates()
    found = Exploration(
        seed=seed,
        encoder=_encoder_name(slides),
        patients=len(set(slides.patients)),
        sampled_patches=len(sample.patches),
        cautions=(
            *(pair.sentence for pair in together),
            *_duplicate_cautions(duplicates),
            *slides.cautions(),
        ),
        missing=(
            *missing_pictures(slides, [patch.slide for patch in shown if patch not in pictures]),
            *_missing_evidence(typed),
            *_limits(slides, columns, len(types), clusters),
        ),
        predictable={
            c: probe_features(slides, reduced, c, columns.shown[c], seed) for c in columns.asked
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
    """Read each slide's mean and a sample of its patches, and fit the tissue types on those."""
    sizes = sample_sizes(slides)
    files = slides.features.files

    def read(slide: str) -> _SlideSample:
        rows = sample_rows(slide, files[slide].shape[0], sizes[slide], seed)
        mean, features = mean_and_rows(files[slide], rows)
        return _SlideSample(mean, rows, features)

    slides, samples = slides.each("Reading features", read)
    features = np.concatenate([sample.features for sample in samples.values()])
    types = TissueTypes.fit(features, clusters, seed)
    means = {slide: sample.mean for slide, sample in samples.items()}
    patches = [(slide, row) for slide, sample in samples.items() for row in sample.rows.tolist()]
    return slides, Sample(means, types, patches)


def _slide_vectors(slides: SlideCollection, sample: Sample) -> NDArray:
    means = np.array([sample.means[slide] for slide in slides.names])
    return Standardiser.of(means).standardised(means)


def _type_slides(
    slides: SlideCollection, sample: Sample, pictured: set[str], result: HeldOutResult | None
) -> tuple[SlideCollection, dict[str, _Typed]]:
    features = slides.features
    type_count = len(sample.types)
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


def _pictured(neighbours: Neighbours, seed: int) -> set[str]:
    """Choose the slides that get a thumbnail. Outliers and duplicates have priority."""
    slides = neighbours.slides
    if len(slides.names) <= MOST_THUMBNAILS:
        return set(slides.names)
    duplicated = (slide for pair in neighbours.duplicates()[:MOST_PAIRS] for slide in pair.slides)
    drawn = np.random.default_rng(seed).permutation(slides.names).tolist()
    by_priority = list(dict.fromkeys([*neighbours.odd_slides()[:MOST_ODD], *duplicated, *drawn]))
    return set(by_priority[:MOST_THUMBNAILS])


def _described_types(
    slides: SlideCollection, sample: Sample, shares: NDArray, columns: Columns, seed: int
) -> tuple[TissueType, ...]:
    features = slides.features
    placed = {slide for slide, file in features.files.items() if not file.why_no_layout}
    with_file = {slide for slide in placed if has_slide_file(features, slide)}
    patients = np.array([slides.patient(slide) for slide, _ in sample.patches])
    has_file = np.array([slide in with_file for slide, _ in sample.patches])
    has_coordinates = np.array([slide in placed for slide, _ in sample.patches])

    def described(index: int, share: NDArray) -> TissueType:
        # Patches whose slide file is found have the sharpest pictures.
        places = sample.types.gallery(index, patients, has_file, seed)
        if not places:
            places = sample.types.gallery(index, patients, has_coordinates, seed)
        patches = [patch_at(features, *sample.patches[place]) for place in places]
        return TissueType(
            type=index + 1,
            share=share @ slides.weights,
            patients=len(set(slides.patients[share > 0])),
            marks=tuple(concentration_notes(slides, share, columns.examined)),
            gallery=tuple(patch for patch in patches if patch),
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
    """Return the last part of the encoder's name, which may be a path that no page should hold."""
    name = slides.features.origin().encoder
    if name is None:
        return None
    return name.replace("\\", "/").rstrip("/").rpartition("/")[2]


def _duplicate_cautions(duplicates: Sequence[Duplicate]) -> Iterator[str]:
    pairs = [" and ".join(pair.slides) for pair in duplicates if not pair.same_patient]
    if pairs:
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
