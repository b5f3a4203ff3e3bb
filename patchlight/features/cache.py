"""The feature cache: one immutable file of patch features, or of a slide vector, for each slide."""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchlight.atomic import atomic
from patchlight.errors import SlideError
from patchlight.features.stored import Layout, Rows, StoredFeatures, read_rows
from patchlight.file_index import indexed
from patchlight.hdf5 import open_hdf5
from patchlight.store.outcomes import Outcome
from patchlight.store.recipe import Origin, Recipe, SlideInputs
from patchlight.store.records import Record, parse_record
from patchlight.tiling.overview import Overview

FORMAT_VERSION = 3
ZARR_CHUNK_ROWS = 1024
# The attributes that hold a file's `FeatureInfo` or `VectorInfo`, as JSON.
INFO_ATTRIBUTE = "patchlight"
VECTOR_ATTRIBUTE = "patchlight_vector"


class FeatureInfo(Record):
    """What a feature file records about itself. Checksums are of the values as float32.

    Attributes:
        overview: Where the overview picture lies on the slide, from `Overview.pack`.
        detector: The version of the tissue detector that chose the patches.
        views: How many restained copies of the features the array `views` holds.
        precision: The precision in which the encoder computed.
    """

    format_version: int = FORMAT_VERSION
    recipe: Recipe
    inputs: SlideInputs
    slide_mpp: float
    mpp_source: str
    slide_size_px: tuple[int, int]
    footprint_px: int
    patches: int
    damaged_patches: int
    has_icc_profile: bool
    crc32: int
    overview: dict[str, Any]
    detector: int = 1
    views: int = 0
    views_crc32: int = 0
    precision: str = ""


@dataclass(frozen=True)
class FeatureFile(StoredFeatures):
    """A feature file that patchlight wrote."""

    path: Path
    info: FeatureInfo

    @classmethod
    def open(cls, path: Path) -> "FeatureFile":
        """Read the file's record and check the shapes of its arrays. No features are read."""
        return cls(path, _read_feature_info(path))

    @property
    def shape(self) -> tuple[int, int]:
        return self.info.patches, self.info.recipe.dimensions

    @property
    def origin(self) -> Origin:
        return Origin.of(self.info.recipe)

    @property
    def content_id(self) -> str:
        views = f"-{self.info.views_crc32}" if self.info.views else ""
        return f"{self.slide_id}-{self.info.crc32}{views}"

    @property
    def slide_id(self) -> str:
        return self.info.inputs.fingerprint

    @property
    def inputs(self) -> SlideInputs:
        return self.info.inputs

    @property
    def crc32(self) -> int:
        return self.info.crc32

    def __getitem__(self, rows: Rows) -> NDArray[np.float32]:
        with _reading(self.path) as group:
            return read_rows(group["features"], rows)

    @property
    def views(self) -> "Views | None":
        return Views(self.path, self.info) if self.info.views else None

    def layout(self) -> Layout:
        with _reading(self.path) as group:
            return Layout(group["coords"][:], self.info.footprint_px)

    def damaged_coords(self) -> NDArray[np.int64]:
        """The corners of the patches that lie on damaged tiles, and so have no features."""
        if not self.info.damaged_patches:
            return np.empty((0, 2), np.int64)
        with _reading(self.path) as group:
            return group["damaged_coords"][:]

    def overview(self) -> Overview:
        with _reading(self.path) as group:
            return Overview.unpack(group["overview"][:], self.info.overview)

    def packed_tissue(self) -> NDArray[np.uint8] | None:
        with _reading(self.path) as group:
            return group["tissue"][:] if "tissue" in group else None


@indexed()
def _read_feature_info(path: Path) -> FeatureInfo:
    with _reading(path) as group:
        info = parse_record(FeatureInfo, group.attrs[INFO_ATTRIBUTE], path)
        shape = info.patches, info.recipe.dimensions
        if group["features"].shape != shape or len(group["coords"][:]) != info.patches:
            raise ValueError("its arrays have the wrong shapes")
        if info.views and group["views"].shape[0] != info.views * info.patches:
            raise ValueError("its views have the wrong shape")
        if path.is_dir():
            _check_shards(path, group)
    return info


@dataclass(frozen=True)
class Views:
    """The features of a slide's restained copies, stacked row-wise in one array."""

    path: Path
    info: FeatureInfo

    @property
    def shape(self) -> tuple[int, int]:
        return self.info.views * self.info.patches, self.info.recipe.dimensions

    @property
    def crc32(self) -> int:
        return self.info.views_crc32

    def __getitem__(self, rows: Rows) -> NDArray[np.float32]:
        with _reading(self.path) as group:
            return read_rows(group["views"], rows)


def finished(job: Outcome, file: FeatureFile) -> Outcome:
    """A slide's outcome once this file holds its features."""
    info = file.info
    reason = f"{info.damaged_patches:,} patches lie on damaged tiles and are left out."
    return job.with_status(
        "done",
        reason if info.damaged_patches else "",
        mpp=info.slide_mpp,
        patches=info.patches,
        damaged_patches=info.damaged_patches,
        has_icc_profile=info.has_icc_profile,
        inputs=info.inputs,
        detector=info.detector,
        crashes=0,
        precision=info.precision,
    )


def as_stored(features: NDArray[np.float32], store: str) -> NDArray:
    """Convert features to the dtype of --store. A value that would overflow is refused."""
    largest = max(features.max(initial=0), -features.min(initial=0))
    if largest > np.finfo(store).max:
        raise SlideError(f"A feature of {largest:.3g} does not fit {store}. Use --store float32.")
    return features.astype(store, copy=False)


def checksum(features: NDArray[np.float32], so_far: int = 0) -> int:
    """The CRC-32 of some rows. `so_far` is the CRC-32 of the rows before them."""
    return zlib.crc32(np.ascontiguousarray(features, np.float32).data, so_far)


def write_features(path: Path, arrays: dict[str, NDArray], info: FeatureInfo) -> None:
    """Write `features`, `coords` and `overview` in the format that the path's suffix names."""
    with atomic(path) as private:
        if path.suffix == ".zarr":
            _write_zarr(private, arrays, path.stem, info)
        else:
            with open_hdf5(private, "w") as file:
                file.update(arrays)
                _write_attributes(file, path.stem, info)


def _write_zarr(path: Path, arrays: dict[str, NDArray], slide: str, info: FeatureInfo) -> None:
    """Build a zarr group in memory and save it: zarr's own store needs hard links on the disk."""
    import zarr

    files: dict[str, Any] = {}
    group = zarr.open_group(zarr.storage.MemoryStore(files), mode="w")
    for name, array in arrays.items():
        rows = min(len(array), ZARR_CHUNK_ROWS) if array.ndim > 1 else len(array)
        chunks = math.ceil(len(array) / rows)
        group.create_array(
            name,
            data=array,
            chunks=(rows, *array.shape[1:]),
            shards=(chunks * rows, *array.shape[1:]),  # One file for the whole array.
            compressors=None,
            config={"write_empty_chunks": True},
        )
    _write_attributes(group, slide, info)
    for name, data in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(data.as_numpy_array().data)


def _write_attributes(group: Any, slide: str, info: FeatureInfo) -> None:
    """Add our own record, and the attributes that TRIDENT's and torchmil's loaders look for."""
    recipe = info.recipe
    magnification = 10 / recipe.mpp
    group.attrs.update(
        {"format_version": info.format_version, INFO_ATTRIBUTE: info.model_dump_json()}
    )
    group["features"].attrs.update({"name": slide, "encoder": recipe.encoder})
    group["coords"].attrs.update(
        {
            "name": slide,
            "patch_size": recipe.patch_size,
            "patch_size_level0": info.footprint_px,
            "target_magnification": magnification,
            "level0_magnification": magnification * info.footprint_px / recipe.patch_size,
            "overlap": round(info.inputs.tissue.overlap * recipe.patch_size),
            "level0_width": info.slide_size_px[0],
            "level0_height": info.slide_size_px[1],
        }
    )


def _check_shards(path: Path, group: Any) -> None:
    """Refuse a zarr shard that is missing or truncated, which zarr would read as zeros."""
    names = ["features", "coords", "overview"]
    if "views" in group:
        names.append("views")
    for name in names:
        array = group[name]
        first_index = ["0"] * array.ndim
        shard = path.joinpath(name, "c", *first_index)
        if shard.stat().st_size <= np.prod(array.shards) * array.dtype.itemsize:
            raise ValueError(f"its {name} are cut short")


@contextmanager
def _reading(path: Path) -> Iterator[Any]:
    """Open an HDF5 file or a zarr group. Any fault in reading it becomes a `SlideError`."""
    try:
        if path.is_dir():
            import zarr

            yield zarr.open_group(path, mode="r")
        else:
            with open_hdf5(path) as file:
                yield file
    except (OSError, KeyError, ValueError) as error:
        raise SlideError(
            f"{path} is not a complete patchlight feature file ({error}). "
            "Run 'patchlight extract' again to replace it."
        ) from error


class VectorInfo(Record):
    """What a vector file records. `source` is the content id of the patch features behind it."""

    format_version: int = FORMAT_VERSION
    recipe: Recipe
    inputs: SlideInputs
    source: str
    crc32: int


@dataclass(frozen=True)
class VectorFile(StoredFeatures):
    """A slide encoder's vector for one slide, which reads like a bag of one patch."""

    path: Path
    info: VectorInfo
    dimensions: int

    @classmethod
    def open(cls, path: Path) -> "VectorFile":
        return cls(path, *_read_vector_info(path))

    @property
    def shape(self) -> tuple[int, int]:
        return 1, self.dimensions

    def __getitem__(self, rows: Rows) -> NDArray[np.float32]:
        return self.vector[None][rows]

    @property
    def vector(self) -> NDArray[np.float32]:
        _, vector = _read_vector(self.path)
        return vector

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


def _read_vector(path: Path) -> tuple[VectorInfo, NDArray[np.float32]]:
    try:
        with open_hdf5(path) as file:
            info = parse_record(VectorInfo, file.attrs[VECTOR_ATTRIBUTE], path)
            vector = file["features"][:]
        if checksum(vector) != info.crc32:
            raise ValueError("it has changed since it was written")
    except (OSError, KeyError, ValueError) as error:
        raise SlideError(
            f"{path} is not a complete slide vector ({error}). Run 'patchlight extract' again."
        ) from error
    return info, vector


@indexed()
def _read_vector_info(path: Path) -> tuple[VectorInfo, int]:
    """The record and the length of a vector that is intact."""
    info, vector = _read_vector(path)
    return info, len(vector)


def write_vector(path: Path, vector: NDArray, recipe: Recipe, source: FeatureFile) -> None:
    """Write the vector as a 1-D array called `features`, as TRIDENT does."""
    info = VectorInfo(
        recipe=recipe, inputs=source.inputs, source=source.content_id, crc32=checksum(vector)
    )
    with atomic(path) as private, open_hdf5(private, "w") as file:
        file["features"] = vector
        file.attrs.update(
            {"format_version": info.format_version, VECTOR_ATTRIBUTE: info.model_dump_json()}
        )


def current_vector(path: Path, source: StoredFeatures) -> VectorFile | None:
    """The vector file, if it is complete and was made from exactly these patch features."""
    try:
        file = VectorFile.open(path)
    except SlideError:
        return None
    return file if file.info.source == source.content_id else None
