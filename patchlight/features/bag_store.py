"""Slides as bags: checked once, kept in memory as far as they fit, and joined by patient."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from patchlight.concurrency import Progress, available_cpus, free_memory, silent, threaded_map
from patchlight.errors import InputError, SlideError
from patchlight.features.cache import FeatureFile, Views, checksum
from patchlight.features.feature_set import FeatureSet
from patchlight.features.stored import StoredFeatures
from patchlight.models.bags import UNANNOTATED, Bag, Rows

# The share of free memory that may hold features. Training and drawing need the remainder.
MEMORY_SHARE = 0.5
VALUES_PER_READ = 8_000_000
READING_THREADS = 2


@dataclass(frozen=True)
class _CheckedBag:
    """A slide's verified features, in memory or on disk, with their mean and restained views."""

    rows: Rows
    mean: NDArray[np.float64]
    views: tuple["_CheckedBag", ...] = ()


class BagStore:
    """The bags of some slides. Each file is read through once on creation, to verify it.

    Attributes:
        damaged: The reason for each slide that failed verification and is left out.
    """

    def __init__(
        self,
        features: FeatureSet,
        slides: Collection[str],
        needs_positions: bool,
        progress: Progress = silent,
        with_views: bool = False,
        in_memory: bool = True,
    ) -> None:
        self._files = features.files
        self._needs_positions = needs_positions
        self._checked: dict[str, _CheckedBag] = {}
        self.damaged: dict[str, str] = {}

        files = [features.files[slide] for slide in slides]
        for file in files:
            if needs_positions and file.why_no_layout:
                raise InputError(f"The model needs the patches' places, but {file.why_no_layout}.")
        memory_budget = MEMORY_SHARE * free_memory() if in_memory else 0
        sizes = [_bytes_in_memory(file, with_views) for file in files]
        fits = np.cumsum(sizes) <= memory_budget

        def check(index: int) -> _CheckedBag | SlideError:
            return _check(files[index], keep=fits[index], with_views=with_views)

        threads = min(available_cpus(), READING_THREADS)
        results = threaded_map(check, range(len(files)), threads, ahead=threads)
        for done, (slide, result) in enumerate(zip(list(slides), results, strict=True), 1):
            if isinstance(result, SlideError):
                self.damaged[slide] = str(result)
            else:
                self._checked[slide] = result
            progress("Reading features", done, len(files))

    @property
    def views(self) -> int:
        """The most restained copies that a slide has."""
        return max((len(slide.views) for slide in self._checked.values()), default=0)

    def bag(self, slides: Sequence[str], annotations: Mapping[str, NDArray] | None = None) -> Bag:
        """One bag of all the slides' patches. `annotations` has some slides' patch labels."""
        positions = self._positions(slides) if self._needs_positions else None
        patch_labels = self._patch_labels(slides, annotations) if annotations else None
        copies = 1 + max(len(self._checked[slide].views) for slide in slides)
        rows, *views = (self._rows(slides, view) for view in range(copies))
        means = np.array([self.mean(slides, view) for view in range(copies)])
        return Bag(rows, positions, patch_labels, tuple(views), means)

    def mean(self, slides: Sequence[str], view: int = 0) -> NDArray[np.float64]:
        """The mean feature of all the slides' patches."""
        checked = self._in_view(slides, view)
        sizes = [slide.rows.shape[0] for slide in checked]
        return np.average([slide.mean for slide in checked], axis=0, weights=sizes)

    def means(self, bags: Iterable[Sequence[str]]) -> NDArray[np.float64]:
        """The mean feature of each bag, as (bags, features). A bag is given as its slides."""
        return np.array([self.mean(slides) for slides in bags])

    def _rows(self, slides: Sequence[str], view: int) -> Rows:
        parts = [slide.rows for slide in self._in_view(slides, view)]
        return parts[0] if len(parts) == 1 else _Concatenated(parts)

    def _in_view(self, slides: Sequence[str], view: int) -> list[_CheckedBag]:
        """One view of each slide. View 0 is the original. A slide with fewer views cycles them."""
        chosen = []
        for slide in slides:
            copies = (self._checked[slide], *self._checked[slide].views)
            chosen.append(copies[view % len(copies)])
        return chosen

    def _patch_labels(
        self, slides: Sequence[str], annotations: Mapping[str, NDArray]
    ) -> NDArray | None:
        """The patch labels of all the slides, or None if none of the slides is annotated."""
        if not any(slide in annotations for slide in slides):
            return None
        parts = []
        for slide in slides:
            if slide in annotations:
                parts.append(annotations[slide])
            else:
                parts.append(np.full(self._files[slide].shape[0], UNANNOTATED))
        return np.concatenate(parts)

    def _positions(self, slides: Sequence[str]) -> NDArray[np.float32]:
        """The patches' positions, in patch widths. The slides lie side by side, with a gap."""
        placed = []
        left = 0.0
        for slide in slides:
            layout = self._files[slide].layout()
            steps = (layout.coords - layout.coords.min(axis=0)) / layout.footprint_px
            placed.append(steps + np.array([left, 0]))
            left += np.ceil(steps[:, 0].max()) + 2
        return np.concatenate(placed, dtype=np.float32)


class _Concatenated:
    """Several arrays that read like one."""

    def __init__(self, parts: Sequence[Rows]) -> None:
        self._parts = parts
        self._starts = np.cumsum([0, *(part.shape[0] for part in parts)])
        self.shape = (int(self._starts[-1]), *parts[0].shape[1:])

    def __getitem__(self, rows: slice | NDArray) -> NDArray:
        if isinstance(rows, slice) and rows == slice(None):
            return np.concatenate([part[:] for part in self._parts])
        rows = np.arange(self.shape[0])[rows]
        rows_by_part = np.split(rows, np.searchsorted(rows, self._starts[1:-1]))
        pieces = []
        for part, wanted, start in zip(self._parts, rows_by_part, self._starts[:-1], strict=True):
            if len(wanted):
                pieces.append(part[wanted - start])
        return np.concatenate(pieces)


@dataclass(frozen=True)
class _RowRange:
    """Consecutive rows of an array, which read like an array of their own."""

    array: Rows
    start: int
    shape: tuple[int, ...]

    def __getitem__(self, rows: slice | NDArray) -> NDArray:
        return self.array[np.arange(self.start, self.start + self.shape[0])[rows]]


def _views_of(file: StoredFeatures) -> Views | None:
    return file.views if isinstance(file, FeatureFile) else None


def _bytes_in_memory(file: StoredFeatures, with_views: bool) -> int:
    patches, dimensions = file.shape
    views = _views_of(file) if with_views else None
    copies = 1 + views.info.views if views else 1
    return np.dtype(np.float32).itemsize * copies * patches * dimensions


def _check(file: StoredFeatures, keep: bool, with_views: bool) -> _CheckedBag | SlideError:
    """Verify a file and, if `keep`, hold it in memory. An error is returned, and not raised."""
    patches = file.shape[0]
    try:
        (checked,) = _read_through(file, patches, keep)
        views = _views_of(file) if with_views else None
        if views:
            checked = replace(checked, views=_read_through(views, patches, keep))
    except SlideError as error:
        return error
    return checked


def _read_through(
    array: StoredFeatures | Views, patches: int, keep: bool
) -> tuple[_CheckedBag, ...]:
    """Verify an array that holds one or more bags of `patches` rows each, and return the bags."""
    length, width = array.shape
    rows_per_read = patches if keep else max(1, VALUES_PER_READ // width)
    bags = []
    crc = 0
    for first in range(0, length, patches):
        end = first + patches
        total = np.zeros(width)
        for start in range(first, end, rows_per_read):
            piece = array[start : min(start + rows_per_read, end)]
            total += piece.sum(axis=0, dtype=np.float64)
            crc = checksum(piece, crc)
        rows: Rows
        if keep:
            rows = piece  # The one read was of the whole bag.
        elif length == patches:
            rows = array
        else:
            rows = _RowRange(array, first, (patches, width))
        bags.append(_CheckedBag(rows, total / patches))
    if array.crc32 not in (None, crc):
        raise SlideError(f"{array.path} has changed since it was written. Delete it, and extract.")
    if not all(np.isfinite(bag.mean).all() for bag in bags):
        raise SlideError(f"{array.path} holds NaN or infinite values. Extract its features again.")
    return tuple(bags)
