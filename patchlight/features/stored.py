"""The interface to a slide's stored features, whichever tool wrote them, and fast row reading."""

import math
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
        """An id that changes whenever the features change."""

    @property
    def slide_id(self) -> str:
        """An id that two files share if they are of the same slide."""
        return self.content_id

    @property
    def inputs(self) -> SlideInputs | None:
        """What decided the slide's patches, if patchlight chose them."""
        return None

    @property
    def given_geometry(self) -> list[float | None]:
        """The user's settings that decide where the patches lie. Empty for most files."""
        return []

    @property
    def crc32(self) -> int | None:
        """The checksum that was recorded when the features were written, if any."""
        return None

    @property
    def why_no_layout(self) -> str | None:
        """If the patches cannot be placed: the cause, and the option that would place them."""
        return None

    @abstractmethod
    def layout(self) -> Layout: ...

    @abstractmethod
    def overview(self) -> Overview: ...

    def packed_tissue(self) -> NDArray[np.uint8] | None:
        """The tissue under the heatmaps, if the file has it, from `ScoredTissue.pack`."""
        return None


def read_rows(array: Any, rows: Rows) -> NDArray[np.float32]:
    """Read a slice, or ascending row numbers, from a NumPy, HDF5 or zarr array."""
    if isinstance(rows, slice) or isinstance(array, np.ndarray):
        values = array[rows]
    else:
        places = RowPlaces.of(array) if isinstance(array, h5py.Dataset) else None
        if places:
            values = places.read(rows)
        else:
            span = array[rows[0] : rows[-1] + 1]
            values = span[rows - rows[0]]
    return np.require(values, np.float32, ["WRITEABLE", "ENSUREARRAY"])


@dataclass(frozen=True)
class RowPlaces:
    """The byte offsets of an HDF5 array's rows, for reading them without HDF5.

    Picking scattered rows through HDF5 is slower than reading them all, and reading chunks of one
    row, as TRIDENT writes them, is slower still.

    Attributes:
        stamp: The file's size and modification time when the offsets were read.
        first_rows: The first row of each run of rows that are contiguous in the file.
        offsets: The byte offset of each run.
    """

    path: str
    stamp: tuple[int, int]
    dtype: np.dtype
    width: int
    first_rows: NDArray[np.int64]
    offsets: NDArray[np.int64]

    @classmethod
    def of(cls, array: h5py.Dataset) -> "RowPlaces | None":
        """None if the rows are compressed, split between chunks or not all written."""
        *_, length, width = array.shape
        chunks = []  # The first row and the byte offset of each.
        if array.chunks is None:
            rows_per_chunk = length
            offset = array.id.get_offset()
            if offset:
                chunks.append((0, offset))
        elif array.chunks[-1] == width and not array.id.get_create_plist().get_nfilters():
            rows_per_chunk = array.chunks[-2]
            array.id.chunk_iter(
                lambda chunk: chunks.append((chunk.chunk_offset[-2], chunk.byte_offset))
            )
        else:
            return None
        if len(chunks) != math.ceil(length / rows_per_chunk):
            return None
        first_rows, offsets = np.array(sorted(chunks), np.int64).T
        follows_previous = np.diff(offsets) == np.diff(first_rows) * width * array.dtype.itemsize
        starts = np.append(True, ~follows_previous)
        path = array.file.filename
        return cls(path, _stamp(path), array.dtype, width, first_rows[starts], offsets[starts])

    def read(self, rows: NDArray) -> NDArray:
        if _stamp(self.path) != self.stamp:
            raise ValueError("it has changed while it was being read")
        row_bytes = self.width * self.dtype.itemsize
        run = self.first_rows.searchsorted(rows, "right") - 1
        offsets = self.offsets[run] + (rows - self.first_rows[run]) * row_bytes
        if len(rows) and (np.diff(offsets) == row_bytes).all():
            # The rows are contiguous, and one read is much faster than a memory map.
            values = np.fromfile(self.path, self.dtype, len(rows) * self.width, offset=offsets[0])
            return values.reshape(len(rows), self.width)
        file_bytes = np.memmap(self.path, mode="r")
        row_at_offset = np.lib.stride_tricks.sliding_window_view(file_bytes, row_bytes)
        return row_at_offset[offsets].view(self.dtype)


def _stamp(path: str) -> tuple[int, int]:
    status = os.stat(path)  # noqa: PTH116
    return status.st_size, status.st_mtime_ns
