"""The feature cache: one immutable file of patch features, or of a slide vector, for each slide."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from patchlight.atomic import atomic
from patchlight.errors import SlideError
from patchlight.features.stored import Layout, Rows, StoredFeatures, read_rows
from patchlight.store.outcomes import Outcome
from patchlight.store.recipe import Origin, Recipe, SlideInputs
from patchlight.store.records import Record, parse_record
from patchlight.tiling.overview import Overview

ZARR_CHUNK_ROWS = 1024
INFO_ATTRIBUTE = "patchlight"


class FeatureInfo(Record):
    """`views` counts the restained copies in the array of that name.

    `precision` is what the encoder computed in. Checksums are of the values as float32.
    """

    format_version: int = 3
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
        with _reading(path) as group:
            file = cls(path, parse_record(FeatureInfo, group.attrs[INFO_ATTRIBUTE], path))
            if group["features"].shape != file.shape or len(group["coords"][:]) != file.shape[0]:
                raise ValueError("its arrays have the wrong shapes")
            if file.info.views and group["views"].shape[0] != file.info.views * file.shape[0]:
                raise ValueError("its views have the wrong shape")
            if path.is_dir():
                _check_shards(path, group)
        return file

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

    def overview(self) -> Overview:
        with _reading(self.path) as group:
            return Overview.unpack(group["overview"][:], self.info.overview)


@dataclass(frozen=True)
class Views:
    """A file's restained copies of its features, one below the other."""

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


def oldest_version(recipe: Recipe, store: str) -> int:
    """The first format version whose readers take such features rightly.

    Older ones would mix int8 with other features, would not know that new slides must be
    normalised too, and would take float16 for damage.
    """
    if recipe.precision == "int8":
        return 3
    return 1 if (recipe.stain, store) == ("none", "float32") else 2


def as_stored(features: NDArray[np.float32], store: str) -> NDArray:
    if (largest := max(features.max(initial=0), -features.min(initial=0))) > np.finfo(store).max:
        raise SlideError(f"A feature of {largest:.3g} does not fit {store}. Use --store float32.")
    return features.astype(store, copy=False)


def checksum(features: NDArray[np.float32], so_far: int = 0) -> int:
    """The CRC of some rows, going on from `so_far`, which is that of the rows before them."""
    return zlib.crc32(np.ascontiguousarray(features, np.float32).data, so_far)


def write_features(path: Path, arrays: dict[str, NDArray], info: FeatureInfo) -> None:
    """Write `features`, `coords` and `overview` in the format that the path's suffix names."""
    with atomic(path) as private:
        if path.suffix == ".zarr":
            _write_zarr(private, arrays, path.stem, info)
        else:
            with h5py.File(private, "w", locking=False) as file:
                file.update(arrays)
                _describe(file, path.stem, info)


def _write_zarr(path: Path, arrays: dict[str, NDArray], slide: str, info: FeatureInfo) -> None:
    """Write a zarr group through memory: zarr's own way needs hard links, which some disks lack."""
    import zarr

    files: dict[str, Any] = {}
    group = zarr.open_group(zarr.storage.MemoryStore(files), mode="w")
    for name, array in arrays.items():
        rows = min(len(array), ZARR_CHUNK_ROWS) if array.ndim > 1 else len(array)
        group.create_array(
            name,
            data=array,
            chunks=(rows, *array.shape[1:]),
            shards=(-(-len(array) // rows) * rows, *array.shape[1:]),
            compressors=None,
            config={"write_empty_chunks": True},
        )
    _describe(group, slide, info)
    for name, data in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(data.as_numpy_array().data)


def _describe(group: Any, slide: str, info: FeatureInfo) -> None:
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
    """Refuse a shard that is missing or short, which zarr would read as zeros."""
    for name in ("features", "coords", "overview", *["views"] * ("views" in group)):
        array = group[name]
        shard = path.joinpath(name, "c", *"0" * array.ndim)
        if shard.stat().st_size <= np.prod(array.shards) * array.dtype.itemsize:
            raise ValueError(f"its {name} are cut short")


@contextmanager
def _reading(path: Path) -> Iterator[Any]:
    try:
        if path.is_dir():
            import zarr

            yield zarr.open_group(path, mode="r")
        else:
            # Files never change once named, and many cluster file systems have no locks.
            with h5py.File(path, "r", locking=False) as file:
                yield file
    except (OSError, KeyError, ValueError) as error:
        raise SlideError(
            f"{path} is not a whole patchlight feature file ({error}). "
            "Run 'patchlight extract' again to replace it."
        ) from error


VECTOR_ATTRIBUTE = "patchlight_vector"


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
                info = parse_record(VectorInfo, file.attrs[VECTOR_ATTRIBUTE], path)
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
            {"format_version": info.format_version, VECTOR_ATTRIBUTE: info.model_dump_json()}
        )


def current_vector(path: Path, source: StoredFeatures) -> VectorFile | None:
    """The vector, if it is whole and was made from these very features."""
    try:
        file = VectorFile.open(path)
    except SlideError:
        return None
    return file if file.info.source == source.content_id else None
