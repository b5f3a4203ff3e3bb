"""A slide encoder's vector for a slide, which reads as a bag of one with no coordinates."""

from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray

from patchlight.atomic import atomic
from patchlight.errors import SlideError
from patchlight.features.cache import FeatureFile, checksum
from patchlight.features.stored import Layout, Rows, StoredFeatures
from patchlight.store.recipe import Origin, Recipe, SlideInputs
from patchlight.store.records import Record, parse_record
from patchlight.tiling.overview import Overview

INFO_ATTRIBUTE = "patchlight_vector"


class VectorInfo(Record):
    """`source` identifies the patch features that the vector was made from."""

    format_version: int = 3
    recipe: Recipe
    inputs: SlideInputs
    source: str
    crc32: int


@dataclass(frozen=True)
class VectorFile(StoredFeatures):
    path: Path
    info: VectorInfo
    vector: NDArray[np.float32]

    @classmethod
    def open(cls, path: Path) -> "VectorFile":
        try:
            with h5py.File(path, "r", locking=False) as file:
                info = parse_record(VectorInfo, file.attrs[INFO_ATTRIBUTE], path)
                vector = file["features"][:]
            if checksum(vector) != info.crc32:
                raise ValueError("it has changed since it was written")
        except (OSError, KeyError, ValueError) as error:
            raise SlideError(
                f"{path} is not a whole slide vector ({error}). Run 'patchlight extract' again."
            ) from error
        return cls(path, info, vector)

    @property
    def shape(self) -> tuple[int, int]:
        return 1, len(self.vector)

    def __getitem__(self, rows: Rows) -> NDArray[np.float32]:
        return self.vector[None][rows].copy()

    @property
    def origin(self) -> Origin:
        return Origin.of(self.info.recipe)

    @property
    def inputs(self) -> SlideInputs:
        return self.info.inputs

    @property
    def content_id(self) -> str:
        return f"{self.info.source}-{self.info.crc32}"

    @property
    def slide_id(self) -> str:
        return self.info.inputs.fingerprint

    @property
    def why_no_layout(self) -> str:
        return "each file is one vector for a whole slide. For maps, give its patch features"

    def layout(self) -> Layout:
        raise SlideError(f"{self.path} is one vector for a whole slide, and has no patches.")

    def overview(self) -> Overview:
        raise SlideError(f"{self.path} is one vector for a whole slide, and has no picture.")


def write_vector(path: Path, vector: NDArray, recipe: Recipe, source: FeatureFile) -> None:
    """As a 1-D `features`, which is how TRIDENT stores one."""
    info = VectorInfo(
        recipe=recipe, inputs=source.inputs, source=source.content_id, crc32=checksum(vector)
    )
    with atomic(path) as private, h5py.File(private, "w", locking=False) as file:
        file["features"] = vector
        file.attrs.update(
            {"format_version": info.format_version, INFO_ATTRIBUTE: info.model_dump_json()}
        )


def current_vector(path: Path, source: StoredFeatures) -> VectorFile | None:
    """The vector, if it is whole and was made from these very features."""
    try:
        file = VectorFile.open(path)
    except SlideError:
        return None
    return file if file.info.source == source.content_id else None
