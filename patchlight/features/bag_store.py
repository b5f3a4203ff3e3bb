"""Slides as bags: checked once, kept in memory if they are few, and joined by patient."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from patchlight.concurrency import threaded_map
from patchlight.errors import InputError, SlideError
from patchlight.features.cache import checksum
from patchlight.features.feature_set import FeatureSet
from patchlight.features.stored import StoredFeatures
from patchlight.models.bags import UNMARKED, Bag, Rows
from patchlight.progress import Progress, silent

IN_MEMORY_BYTES = 700_000_000
VALUES_PER_READ = 8_000_000


@dataclass(frozen=True)
class _Checked:
    rows: Rows
    mean: NDArray[np.float64]


class BagStore:
    """Slides' bags, each read through once. `damaged` has the reason for any that is left out."""

    def __init__(
        self,
        features: FeatureSet,
        slides: Collection[str],
        needs_positions: bool,
        progress: Progress = silent,
    ) -> None:
        self._files = features.files
        self._needs_positions = needs_positions
        files = [features.files[slide] for slide in slides]
        if needs_positions and (causes := [f.why_no_layout for f in files if f.why_no_layout]):
            raise InputError(f"The model needs the patches' places, but {causes[0]}.")
        keep = 4 * sum(file.shape[0] * file.shape[1] for file in files) <= IN_MEMORY_BYTES
        self._checked: dict[str, _Checked] = {}
        self.damaged: dict[str, str] = {}
        results = threaded_map(lambda file: _check(file, keep), files, threads=2, ahead=2)
        for done, (slide, result) in enumerate(zip(list(slides), results, strict=True), 1):
            if isinstance(result, SlideError):
                self.damaged[slide] = str(result)
            else:
                self._checked[slide] = result
            progress("Reading features", done, len(files))

    def bag(self, slides: Sequence[str], marks: Mapping[str, NDArray] | None = None) -> Bag:
        parts = [self._checked[slide].rows for slide in slides]
        rows = parts[0] if len(parts) == 1 else _Joined(parts)
        positions = self._positions(slides) if self._needs_positions else None
        if marks is None or marks.keys().isdisjoint(slides):
            return Bag(rows, positions)
        each = (marks.get(s, np.full(self._files[s].shape[0], UNMARKED)) for s in slides)
        return Bag(rows, positions, np.concatenate(list(each)))

    def mean(self, slides: Sequence[str]) -> NDArray[np.float64]:
        """The mean feature of all the slides' patches."""
        checked = [self._checked[slide] for slide in slides]
        sizes = [slide.rows.shape[0] for slide in checked]
        return np.average([slide.mean for slide in checked], axis=0, weights=sizes)

    def means(self, bags: Iterable[Sequence[str]]) -> NDArray[np.float64]:
        """(bags, features), for bags given as their slides."""
        return np.array([self.mean(slides) for slides in bags])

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
        rows = np.arange(self.shape[0])[rows]
        shares = np.split(rows, np.searchsorted(rows, self._starts[1:-1]))
        pieces = zip(self._parts, shares, self._starts, strict=False)
        return np.concatenate([part[own - start] for part, own, start in pieces if len(own)])


def _check(file: StoredFeatures, keep: bool) -> _Checked | SlideError:
    length, width = file.shape
    step = length if keep else max(1, VALUES_PER_READ // width)
    total, crc = np.zeros(width), 0
    try:
        for start in range(0, length, step):
            piece = file[start : start + step]
            total += piece.sum(axis=0, dtype=np.float64)
            crc = checksum(piece, crc)
    except SlideError as error:
        return error
    if file.crc32 not in (None, crc):
        return SlideError(f"{file.path} has changed since it was written. Delete it, and extract.")
    if not np.isfinite(total).all():
        return SlideError(f"{file.path} holds NaN or infinite values. Extract its features again.")
    return _Checked(piece if keep else file, total / length)
