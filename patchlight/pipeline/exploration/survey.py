"""Exploring a cohort, in two passes: one to fit on a sample, and one to type every patch."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from patchlight.cautions import CautionKind
from patchlight.pipeline.exploration.collection import SlideCollection, drawn_rows, mean_feature
from patchlight.pipeline.exploration.columns import Columns, Groups
from patchlight.pipeline.exploration.drivers import SlideEvidence, find_drivers
from patchlight.pipeline.exploration.evidence import HeldOutResult, NoEvidenceError
from patchlight.pipeline.exploration.neighbours import FEWEST_PATIENTS, Neighbours, slide_map
from patchlight.pipeline.exploration.pictures import (
    Thumbnail,
    has_slide_file,
    missing_pictures,
    patch_at,
    patch_pictures,
    thumbnail,
)
from patchlight.pipeline.exploration.probes import from_features, going_together
from patchlight.pipeline.exploration.space import Space, principal_axes
from patchlight.pipeline.exploration.tissue_types import TissueTypes, marks, sample_sizes
from patchlight.store.exploration import Duplicate, Exploration, MappedSlide, Patch, TissueType
from patchlight.text import count, listing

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
