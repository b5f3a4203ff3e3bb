"""What training and prediction need of a slide's features, whichever tool stored them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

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
