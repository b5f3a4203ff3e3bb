"""Slides as bags: checked once, kept in memory as far as they fit, and joined by patient."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from patchlight.concurrency import Progress, free_memory, silent, threaded_map
from patchlight.errors import InputError, SlideError
from patchlight.features.cache import FeatureFile, Views, checksum
from patchlight.features.feature_set import FeatureSet
from patchlight.features.stored import StoredFeatures
from patchlight.models.bags import UNMARKED, Bag, Rows

# The rest of the memory is for training and drawing.
MEMORY_SHARE = 0.5
VALUES_PER_READ = 8_000_000


@dataclass(frozen=True)
class _Checked:
    rows: Rows
    mean: NDArray[np.float64]
    views: tuple["_Checked", ...] = ()


class BagStore:
    """Slides' bags, each read through once. `damaged` has the reason for any that is left out."""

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
        files = [features.files[slide] for slide in slides]
        if needs_positions and (causes := [f.why_no_layout for f in files if f.why_no_layout]):
            raise InputError(f"The model needs the patches' places, but {causes[0]}.")
        copies = [
            1 + views.info.views if with_views and (views := _views_of(f)) else 1 for f in files
        ]
        sizes = [4 * n * f.shape[0] * f.shape[1] for f, n in zip(files, copies, strict=True)]
        fits = np.cumsum(sizes) <= in_memory * MEMORY_SHARE * free_memory()
        self._checked: dict[str, _Checked] = {}
        self.damaged: dict[str, str] = {}
        results = threaded_map(
            lambda job: _check(*job, with_views), zip(files, fits, strict=True), threads=2, ahead=2
        )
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

    def bag(self, slides: Sequence[str], marks: Mapping[str, NDArray] | None = None) -> Bag:
        positions, joined = self._positions(slides) if self._needs_positions else None, None
        if marks is not None and not marks.keys().isdisjoint(slides):
            each = (marks.get(s, np.full(self._files[s].shape[0], UNMARKED)) for s in slides)
            joined = np.concatenate(list(each))
        most = max(len(self._checked[slide].views) for slide in slides)
        copies = ([copy.rows for copy in self._in_view(slides, view)] for view in range(1 + most))
        rows, *views = (parts[0] if len(parts) == 1 else _Joined(parts) for parts in copies)
        means = np.array([self.mean(slides, view) for view in range(1 + most)])
        return Bag(rows, positions, joined, tuple(views), means)

    def mean(self, slides: Sequence[str], view: int = 0) -> NDArray[np.float64]:
        """The mean feature of all the slides' patches."""
        checked = self._in_view(slides, view)
        sizes = [slide.rows.shape[0] for slide in checked]
        return np.average([slide.mean for slide in checked], axis=0, weights=sizes)

    def means(self, bags: Iterable[Sequence[str]]) -> NDArray[np.float64]:
        """(bags, features), for bags given as their slides."""
        return np.array([self.mean(slides) for slides in bags])

    def _in_view(self, slides: Sequence[str], view: int) -> list[_Checked]:
        """View 0 is the slide itself. One that has too few begins again."""
        copies = ((self._checked[slide], *self._checked[slide].views) for slide in slides)
        return [versions[view % len(versions)] for versions in copies]

    def _positions(self, slides: Sequence[str]) -> NDArray[np.float32]:
        """Patches' places, in patch sides. Slides lie side by side, and none touches another."""
        placed, left = [], 0.0
        for slide in slides:
            layout = self._files[slide].layout()
            steps = (layout.coords - layout.coords.min(axis=0)) / layout.footprint_px
            placed.append(steps + np.array([left, 0]))
            left += np.ceil(steps[:, 0].max()) + 2
        return np.concatenate(placed, dtype=np.float32)


class _Joined:
    """Several arrays that read like one."""

    def __init__(self, parts: Sequence[Rows]) -> None:
        self._parts = parts
        self._starts = np.cumsum([0, *(part.shape[0] for part in parts)])
        self.shape = (int(self._starts[-1]), *parts[0].shape[1:])

    def __getitem__(self, rows: slice | NDArray) -> NDArray:
        if isinstance(rows, slice) and rows == slice(None):
            return np.concatenate([part[:] for part in self._parts])
        rows = np.arange(self.shape[0])[rows]
        shares = np.split(rows, np.searchsorted(rows, self._starts[1:-1]))
        pieces = zip(self._parts, shares, self._starts, strict=False)
        return np.concatenate(
            [part[wanted - start] for part, wanted, start in pieces if len(wanted)]
        )


@dataclass(frozen=True)
class _Part:
    """Some rows of an array, which read like one."""

    whole: Rows
    start: int
    shape: tuple[int, ...]

    def __getitem__(self, rows: slice | NDArray) -> NDArray:
        return self.whole[np.arange(self.start, self.start + self.shape[0])[rows]]


def _views_of(file: StoredFeatures) -> Views | None:
    return file.views if isinstance(file, FeatureFile) else None


def _check(file: StoredFeatures, keep: bool, with_views: bool) -> _Checked | SlideError:
    try:
        (checked,) = _read_through(file, file.shape[0], keep)
        views = _views_of(file) if with_views else None
        return replace(checked, views=_read_through(views, file.shape[0], keep) if views else ())
    except SlideError as error:
        return error


def _read_through(array: StoredFeatures | Views, length: int, keep: bool) -> tuple[_Checked, ...]:
    """Check an array that holds one or more bags of this length."""
    width, bags, crc = array.shape[1], [], 0
    step = length if keep else max(1, VALUES_PER_READ // width)
    for first in range(0, array.shape[0], length):
        total = np.zeros(width)
        for start in range(first, first + length, step):
            piece = array[start : min(start + step, first + length)]
            total += piece.sum(axis=0, dtype=np.float64)
            crc = checksum(piece, crc)
        on_disk = array if array.shape[0] == length else _Part(array, first, (length, width))
        bags.append(_Checked(piece if keep else on_disk, total / length))
    if array.crc32 not in (None, crc):
        raise SlideError(f"{array.path} has changed since it was written. Delete it, and extract.")
    if not all(np.isfinite(bag.mean).all() for bag in bags):
        raise SlideError(f"{array.path} holds NaN or infinite values. Extract its features again.")
    return tuple(bags)
