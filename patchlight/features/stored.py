"""What training and prediction need of a slide's features, whichever tool stored them."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from patchlight.store.recipe import Origin, SlideInputs
from patchlight.tiling.overview import Overview

Rows = slice | NDArray[np.integer]


@dataclass(frozen=True)
class Layout:
    """Where the patches lie, in level-0 pixels."""

    coords: NDArray[np.int64]
    footprint_px: int


class StoredFeatures(ABC):
    """A slide's features, read like an (N, D) array with no file kept open. Raises `SlideError`."""

    path: Path

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @abstractmethod
    def __getitem__(self, rows: Rows) -> NDArray[np.float32]: ...

    @property
    @abstractmethod
    def origin(self) -> Origin: ...

    @property
    @abstractmethod
    def content_id(self) -> str:
        """Changes when the features do."""

    @property
    def slide_id(self) -> str:
        """Tells whether two files are of the same slide."""
        return self.content_id

    @property
    def inputs(self) -> SlideInputs | None:
        """What decided the slide's patches, if patchlight chose them."""
        return None

    @property
    def given_geometry(self) -> list[float | None]:
        """What the user said that decides where the patches lie. Most files need nothing."""
        return []

    @property
    def crc32(self) -> int | None:
        return None

    @property
    def why_no_layout(self) -> str | None:
        """If the patches cannot be placed: the cause, and the option that would place them."""
        return None

    @abstractmethod
    def layout(self) -> Layout: ...

    @abstractmethod
    def overview(self) -> Overview: ...


def read_rows(array: Any, rows: Rows) -> NDArray[np.float32]:
    if isinstance(rows, slice) or isinstance(array, np.ndarray):
        values = array[rows]
    elif isinstance(array, h5py.Dataset) and (places := RowPlaces.of(array)):
        values = places.read(rows)
    else:
        values = array[rows[0] : rows[-1] + 1][rows - rows[0]]
    return np.require(values, np.float32, ["W", "E"])


@dataclass(frozen=True)
class RowPlaces:
    """Where an HDF5 array's rows lie in its file, as runs of rows that follow each other.

    Picking scattered rows through HDF5 is slower than reading them all, and reading chunks of one
    row, as TRIDENT writes them, is slower still.
    """

    path: str
    stamp: tuple[int, int]
    dtype: np.dtype
    width: int
    first_rows: NDArray[np.int64]
    offsets: NDArray[np.int64]

    @classmethod
    def of(cls, array: h5py.Dataset) -> "RowPlaces | None":
        """None if the rows are compressed, cut into pieces or not all written."""
        *_, length, width = array.shape
        if array.chunks is None:
            places = [(0, offset)] if (offset := array.id.get_offset()) else []
        elif array.chunks[-1] == width and not array.id.get_create_plist().get_nfilters():
            places = []
            array.id.chunk_iter(
                lambda chunk: places.append((chunk.chunk_offset[-2], chunk.byte_offset))
            )
        else:
            return None
        if len(places) != -(-length // (array.chunks or array.shape)[-2]):
            return None
        first_rows, offsets = np.array(sorted(places), np.int64).T
        follows = np.diff(offsets) == np.diff(first_rows) * width * array.dtype.itemsize
        starts, path = np.append(True, ~follows), array.file.filename
        return cls(path, _stamp(path), array.dtype, width, first_rows[starts], offsets[starts])

    def read(self, rows: NDArray) -> NDArray:
        if _stamp(self.path) != self.stamp:
            raise ValueError("it has changed while it was being read")
        size = self.width * self.dtype.itemsize
        run = self.first_rows.searchsorted(rows, "right") - 1
        offsets = self.offsets[run] + (rows - self.first_rows[run]) * size
        if len(rows) and (np.diff(offsets) == size).all():  # One read is far quicker than a map.
            values = np.fromfile(self.path, self.dtype, len(rows) * self.width, offset=offsets[0])
            return values.reshape(len(rows), self.width)
        at_each_byte = np.lib.stride_tricks.sliding_window_view(
            np.memmap(self.path, mode="r"), size
        )
        return at_each_byte[offsets].view(self.dtype)


def _stamp(path: str) -> tuple[int, int]:
    status = os.stat(path)  # noqa: PTH116
    return status.st_size, status.st_mtime_ns
