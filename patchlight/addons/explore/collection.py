"""The slides that are explored, and how their features are read and standardised."""

import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from patchlight.cautions import CautionKind
from patchlight.cohort.labels import Labels
from patchlight.cohort.patients import patient_in_name
from patchlight.cohort.vocabulary import is_no_column
from patchlight.concurrency import Progress, threaded_map
from patchlight.errors import InputError, SlideError
from patchlight.features.cache import checksum
from patchlight.features.feature_set import FeatureSet
from patchlight.features.stored import StoredFeatures
from patchlight.settings import Settings
from patchlight.store.predictions import SlidePrediction
from patchlight.text import count, listing

Found = TypeVar("Found")
VALUES_PER_READ = 2_000_000


@dataclass(frozen=True)
class SlideCollection:
    """Slides with features. A slide that is not in `known_patients` counts as its own patient."""

    features: FeatureSet
    known_patients: Mapping[str, str]
    threads: int
    progress: Progress

    def __post_init__(self) -> None:
        if not self.features.files:
            reasons = self.features.why_unusable() or "All are excluded, or not yet extracted."
            raise InputError(f"No slide has usable features.\n{reasons}")

    @cached_property
    def names(self) -> list[str]:
        return sorted(self.features.files)

    @cached_property
    def patients(self) -> NDArray[np.str_]:
        return np.array([self.patient(slide) for slide in self.names])

    @cached_property
    def weights(self) -> NDArray[np.float64]:
        """Each slide's share of the cohort, if every patient counts the same."""
        slides = Counter(self.patients)
        return np.array([1 / slides[patient] for patient in self.patients]) / len(slides)

    @property
    def has_patches(self) -> bool:
        """False if each slide is one vector, as a slide encoder gives."""
        return any(file.shape[0] > 1 for file in self.features.files.values())

    def patient(self, slide: str) -> str:
        return self.known_patients.get(slide, slide)

    def each(
        self, stage: str, read: Callable[[str], Found], slides: Collection[str] | None = None
    ) -> tuple["SlideCollection", dict[str, Found]]:
        """Run `read` on each slide, in threads.

        Returns the collection without the slides on which `read` failed, and the results by slide.
        """

        def attempt(slide: str) -> Found | SlideError:
            try:
                return read(slide)
            except SlideError as error:
                return SlideError(str(error))  # Its traceback would keep the slide's arrays.

        slides = self.names if slides is None else slides
        found: dict[str, Found] = {}
        failed: dict[str, str] = {}
        results = threaded_map(attempt, slides, self.threads, ahead=2 * self.threads)
        for slide, result in zip(slides, results, strict=True):
            if isinstance(result, SlideError):
                failed[slide] = str(result)
            else:
                found[slide] = result
            self.progress(stage, len(found) + len(failed), len(slides))
        if not failed:
            return self, found
        return replace(self, features=self.features.with_failures(failed)), found

    def cautions(self) -> Iterator[str]:
        unknown = [slide for slide in self.names if slide not in self.known_patients]
        if not unknown:
            return
        if unknown == self.names:
            which = "any slide"
        else:
            which = f"{count(len(unknown), 'slide')} ({listing(unknown, 3)})"
        yield CautionKind.PATIENTS_UNKNOWN(slides=which).text


def known_patients(
    slides: Collection[str],
    labels: Labels | None,
    predictions: Mapping[str, SlidePrediction],
    settings: Settings,
) -> dict[str, str]:
    """Map slides to patients: by the table or --patient-pattern, the result, or a TCGA barcode."""
    if is_no_column(settings.patient_column) and not settings.patient_pattern:
        return {slide: slide for slide in slides}
    named = {slide: patient_in_name(slide, settings) for slide in slides}
    known = {slide: patient for slide, patient in named.items() if patient}
    if not settings.patient_pattern:
        known |= {slide: p.patient for slide, p in predictions.items() if p.has_patient}
    if labels and (labels.columns.patient or settings.patient_pattern):
        known |= {slide: row.patient for slide, row in labels.rows.items() if row.has_patient}
    return known


def read_chunks(file: StoredFeatures) -> Iterator[NDArray[np.float32]]:
    """Yield a slide's features, a few megabytes at a time. Damage raises `SlideError`."""
    rows, width = file.shape
    crc = 0
    step = max(1, VALUES_PER_READ // width)
    for start in range(0, rows, step):
        chunk = file[start : start + step]
        require_finite(file, chunk)
        if file.crc32 is not None:
            crc = checksum(chunk, crc)
        yield chunk
    if file.crc32 not in (None, crc):
        raise SlideError(f"{file.path} has changed since it was written. Delete it, and extract.")


def require_finite(file: StoredFeatures, values: NDArray) -> None:
    if not np.isfinite(values).all():
        raise SlideError(f"{file.path} holds NaN or infinite values. Extract its features again.")


def mean_feature(file: StoredFeatures) -> NDArray[np.float64]:
    mean, _ = mean_and_rows(file, np.zeros(0, np.int64))
    return mean


def mean_and_rows(
    file: StoredFeatures, rows: NDArray[np.int64]
) -> tuple[NDArray[np.float64], NDArray[np.float32]]:
    """A slide's mean feature and the features of some ascending rows, from one pass."""
    total = np.zeros(file.shape[1])
    picked = []
    start = 0
    for chunk in read_chunks(file):
        total += chunk.sum(axis=0, dtype=np.float64)
        first, end = rows.searchsorted([start, start + len(chunk)])
        picked.append(chunk[rows[first:end] - start])
        start += len(chunk)
    return total / file.shape[0], np.concatenate(picked)


def sample_rows(slide: str, patches: int, most: int, seed: int) -> NDArray[np.int64]:
    """Draw rows of a slide's features at random, independently of the other slides."""
    rng = np.random.default_rng([seed, zlib.crc32(slide.encode())])
    return np.sort(rng.choice(patches, min(most, patches), replace=False))


@dataclass(frozen=True)
class Standardiser:
    """Subtracts the cohort's mean from features, and divides them by their spread."""

    centre: NDArray
    scale: NDArray

    @classmethod
    def of(cls, vectors: NDArray) -> "Standardiser":
        centre = vectors.mean(axis=0, dtype=np.float64)
        spread = vectors.std(axis=0)
        # A feature that hardly varies in the cohort must not decide a distance alone.
        scale = spread + 0.25 * spread.mean() + 1e-12
        return cls(centre.astype(vectors.dtype), scale.astype(vectors.dtype))

    def standardised(self, vectors: NDArray) -> NDArray:
        centred = vectors - self.centre
        centred /= self.scale
        return centred

    def directions(self, vectors: NDArray) -> NDArray:
        """Return the standardised vectors at length 1, so that a dot product is a cosine."""
        rows = self.standardised(vectors)
        rows /= _lengths(rows)[:, None]
        return rows

    def cosines(self, vectors: NDArray, direction: NDArray) -> NDArray:
        rows = self.standardised(vectors)
        return rows @ direction / _lengths(rows)


def _lengths(rows: NDArray) -> NDArray:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows)).clip(min=1e-12)


def principal_axes(centred: NDArray, most: int) -> NDArray:
    """Return (features, axes) PCA axes. Unlike scikit-learn's, it takes one row or equal rows."""
    from sklearn.utils.extmath import randomized_svd

    _, _, axes = randomized_svd(centred, min(most, *centred.shape), n_iter=3, random_state=0)
    return axes.T
