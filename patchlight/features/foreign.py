"""Features that CLAM, TRIDENT, STAMP or a user's own script stored, read in place."""

import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from patchlight.cohort.discovery import fingerprint
from patchlight.errors import SlideError
from patchlight.features.cache import read_rows
from patchlight.features.stored import Layout, Rows, StoredFeatures
from patchlight.store.recipe import Origin
from patchlight.tiling.overview import Overview, blank_overview

_DATASETS = ("features", "feats", "patch_embeddings")
_PATCH_GREY = 205


@dataclass(frozen=True)
class Stated:
    """What a file says of its patches. With `side_um`, its coordinates are in microns."""

    has_coords: bool = False
    encoder: str | None = None
    footprint_px: int | None = None
    side_um: float | None = None
    magnification: float | None = None
    slide_size_px: tuple[int, int] | None = None


@dataclass(frozen=True)
class Given:
    """What the user adds: the slide's file and scale, and the patches' side."""

    slide: Path | None = None
    mpp: float | None = None
    footprint_px: int | None = None


@dataclass(frozen=True)
class ForeignFile(StoredFeatures):
    path: Path
    rows: int
    dimensions: int
    stated: Stated
    given: Given = field(default_factory=Given)

    @classmethod
    def open(cls, path: Path, patch_file: Path | None = None) -> "ForeignFile":
        with _features(path) as array:
            if len(array.shape) != 2 or array.dtype.kind not in "fiu" or not array.shape[1]:
                raise ValueError(
                    f"it holds {array.dtype} of shape {array.shape}, not (N, D) numbers"
                )
            is_h5 = isinstance(array, h5py.Dataset)
            stated = _read_stated(array, patch_file) if is_h5 else Stated()
            return cls(path, array.shape[0], array.shape[1], stated)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.dimensions

    def __getitem__(self, rows: Rows) -> NDArray[np.float32]:
        with _features(self.path) as array:
            return np.array(read_rows(array, rows), np.float32)

    @property
    def origin(self) -> Origin:
        facts = {
            name: getattr(self.stated, name) for name in ("encoder", "side_um", "magnification")
        }
        return Origin(dimensions=self.dimensions, **facts)

    @cached_property
    def content_id(self) -> str:
        return fingerprint(self.path)

    @property
    def given_geometry(self) -> list[float | None]:
        is_stated = self.stated.side_um or self.stated.footprint_px
        return [] if is_stated else [self.given.footprint_px]

    @property
    def why_no_layout(self) -> str | None:
        if not self.stated.has_coords:
            return (
                "the files have no coordinates. Use the tool's .h5 files, or 'patchlight extract'"
            )
        if self.stated.side_um and self.given.mpp is None:
            return (
                "the coordinates are in microns, and the slides' scale is not known. Give the "
                "slides with --slide-folder, or their scale with --slide-mpp"
            )
        if not (self.stated.side_um or self.stated.footprint_px or self.given.footprint_px):
            return (
                "the files state neither the unit of their coordinates nor the size of a patch. If "
                "they are level-0 pixels, as CLAM's are, give a patch's side with --footprint-px"
            )
        return None

    def layout(self) -> Layout:
        with _features(self.path) as array:
            coords = array.file["coords"][:, :2].astype(np.float64)
            if not (np.abs(coords) < 2**31).all():
                raise ValueError("its coordinates are not places on a slide")
        side_px = self.stated.footprint_px or self.given.footprint_px or 0.0
        if self.stated.side_um and self.given.mpp:
            coords, side_px = coords / self.given.mpp, self.stated.side_um / self.given.mpp
        return Layout(np.rint(coords).astype(np.int64), round(side_px))

    def overview(self) -> Overview:
        layout = self.layout()
        if self.given.slide is None:
            size_px = self.stated.slide_size_px or layout.coords.max(axis=0) + layout.footprint_px
            blank = blank_overview(int(size_px[0]), int(size_px[1]), self.given.mpp)
            # Cold patches get no paint, so without this nothing would show where the tissue is.
            for left, top, right, bottom in blank.boxes(
                layout.coords, layout.footprint_px
            ).tolist():
                blank.pixels[top:bottom, left:right] = _PATCH_GREY
            return blank
        from patchlight.tiling.slide import Slide

        with Slide(self.given.slide, mpp=self.given.mpp) as slide:
            is_resized = self.stated.slide_size_px not in (None, slide.size_px)
            if is_resized or (layout.coords >= slide.size_px).any():
                raise SlideError(f"Its patches do not fit {slide.path}. Check --slide-folder.")
            return slide.overview()


def _read_stated(features: h5py.Dataset, patch_file: Path | None) -> Stated:
    root, coords = features.file.attrs, features.file.get("coords")
    encoder = _text(features.attrs.get("encoder") or root.get("extractor"))
    if not isinstance(coords, h5py.Dataset) or coords.ndim != 2 or coords.shape[1] < 2:
        return Stated(encoder=encoder)
    if len(coords) != len(features):
        raise ValueError(f"it has {len(features):,} features but {len(coords):,} coordinates")
    side_um = root.get("tile_size") if _text(root.get("unit")) == "um" else None
    if side_um := _number(side_um) or _number(root.get("tile_size_um")):
        return Stated(True, encoder, side_um=side_um)
    attributes = dict(coords.attrs)
    if not attributes and patch_file:
        with h5py.File(patch_file, "r", locking=False) as file:
            # A file of the same name from another tiling would give a wrong size.
            if np.array_equal(file["coords"][:], coords[:]):
                attributes = dict(file["coords"].attrs)
    width, height = (_number(attributes.get(f"level0_{side}")) for side in ("width", "height"))
    return Stated(
        has_coords=True,
        encoder=encoder,
        footprint_px=_footprint(attributes),
        magnification=_number(attributes.get("target_magnification")),
        slide_size_px=(int(width), int(height)) if width and height else None,
    )


def _footprint(attributes: Mapping[str, Any]) -> int | None:
    if side := _number(attributes.get("patch_size_level0")):
        return round(side)
    # CLAM counts a patch's side in the pixels of the level that it was read from.
    downsample = 1.0 if _number(attributes.get("patch_level")) == 0 else None
    downsample = _number(attributes.get("downsample")) or downsample
    side = _number(attributes.get("patch_size"))
    return round(side * downsample) if side and downsample else None


def _number(value: Any) -> float | None:
    """An attribute as a number, or None. TRIDENT stores a missing value as the text 'None'."""
    try:
        return float(np.ravel(value)[0])
    except (TypeError, ValueError, IndexError):
        return None


def _text(value: Any) -> str | None:
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return None if text == "None" else text


@contextmanager
def _features(path: Path) -> Iterator[Any]:
    try:
        if path.suffix.lower() == ".npy":
            yield np.load(path, mmap_mode="r", allow_pickle=False)
        elif path.suffix.lower() == ".pt":
            yield _tensor(path)
        else:
            with h5py.File(path, "r", locking=False) as file:
                yield _dataset(file)
    except (OSError, KeyError, ValueError, EOFError, RuntimeError) as error:
        raise SlideError(
            f"{path} cannot be read as patch features: {error}. Store them as an (N, D) array "
            "called 'features' in an .h5 file."
        ) from error


def _dataset(file: h5py.File) -> h5py.Dataset:
    if (kind := _text(file.attrs.get("feat_type", "tile"))) != "tile":
        raise ValueError(f"it holds features of a whole {kind}")
    names = [name for name in _DATASETS if isinstance(file.get(name), h5py.Dataset)]
    names = names or [name for name in file if name != "coords" and not name.startswith("att")]
    if len(names) != 1 or not isinstance(file[names[0]], h5py.Dataset):
        raise ValueError(f"it has {', '.join(file) or 'nothing'} and no single array of features")
    return file[names[0]]


def _tensor(path: Path) -> NDArray:
    import torch

    try:
        tensor = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError("it is not a plain tensor, and anything else could run code") from None
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"it holds a {type(tensor).__name__}, not a tensor")
    return tensor.detach().float().numpy()
