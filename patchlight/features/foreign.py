"""Features that another tool or a user's own script stored, read in place."""

import math
import pickle
import threading
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from patchlight.cohort.slide_files import fingerprint
from patchlight.errors import SlideError
from patchlight.features.sidecars import Sidecar, read_sidecar
from patchlight.features.stored import Layout, RowPlaces, Rows, StoredFeatures, read_rows
from patchlight.file_index import indexed
from patchlight.hdf5 import open_hdf5
from patchlight.store.recipe import Origin
from patchlight.store.records import digest
from patchlight.text import listing
from patchlight.tiling.overview import Overview, blank_overview

_FEATURE_NAMES = ("features", "feats", "patch_embeddings", "X")
# How many of the files of a zarr array are sampled for its id.
_FINGERPRINTED_FILES = 8

# NumPy reads its header with `ast`, which in Python 3.11 can fail if two threads do so at once.
_PARSING = threading.Lock()

_PATCH_GREY = 205  # The colour of patches in the overview of a slide whose file is absent.

_KNOWN_ATTRIBUTES = {"encoder", "extractor", "feat_type", "unit", "tile_size", "tile_size_um"}


@contextmanager
def naming_errors(path: Path) -> Iterator[None]:
    """Turn an error in reading a file into a `SlideError` that names the file."""
    try:
        yield
    except (OSError, LookupError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile) as error:
        raise SlideError(
            f"{path} cannot be read as patch features: {error}. Store them as an (N, D) array "
            "called 'features' in an .h5 file."
        ) from error


@contextmanager
def arrays_in(path: Path) -> Iterator[tuple[Any, Any]]:
    """Open a file, and yield its array of features and its array of coordinates, or None."""
    with naming_errors(path):
        if path.is_dir():
            import zarr

            group = zarr.open_group(path, mode="r")
            yield _choose_arrays(dict(group.arrays()), zarr.Array)
        elif path.suffix.lower() == ".npz":
            with _PARSING, np.load(path) as archive:
                array = archive["features"]
            yield array, None
        elif path.suffix.lower() == ".npy":
            with _PARSING:
                array = np.lib.format.open_memmap(path, mode="r")
            yield array, None
        elif path.suffix.lower() == ".pt":
            yield _choose_arrays(_load_torch_file(path), np.ndarray)
        else:
            with open_hdf5(path) as file:
                yield _choose_arrays(file, h5py.Dataset)


def _choose_arrays(arrays: Mapping[str, Any], kind: type) -> tuple[Any, Any]:
    """The features and coordinates among a file's named arrays, which are of type `kind`."""
    arrays = dict(arrays.items())  # Each look-up in an HDF5 file is slow, and a failed one slower.
    names = [name for name in _FEATURE_NAMES if isinstance(arrays.get(name), kind)]
    if not names:
        # Any other name will do, except for coordinates and attention scores.
        names = [name for name in arrays if name != "coords" and not name.startswith("att")]
    if len(names) != 1 or not isinstance(arrays[names[0]], kind):
        contents = listing(
            f"{name} {getattr(array, 'shape', '')}".strip() for name, array in arrays.items()
        )
        raise ValueError(f"it has {contents or 'nothing'} and no single array of features")
    return arrays[names[0]], arrays.get("coords")


def _load_torch_file(path: Path) -> dict[str, Any]:
    import torch

    _allow_numpy_arrays()
    try:
        loaded = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise ValueError("it is not a plain tensor, and anything else could run code") from None

    def as_array(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if value.dtype == torch.bfloat16:  # NumPy has no such type.
            value = value.float()
        return value.detach().numpy()

    named = loaded if isinstance(loaded, dict) else {"features": loaded}
    return {str(name): as_array(value) for name, value in named.items()}


@cache
def _allow_numpy_arrays() -> None:
    """TRIDENT's .pt files hold NumPy arrays. Allow torch to load arrays of plain numbers only."""
    import torch

    rebuild: Any = np.empty(0).__reduce__()[0]
    numbers = [type(np.dtype(code)) for code in "efdilq"]
    as_in_numpy_1 = (rebuild, "numpy.core.multiarray._reconstruct")
    torch.serialization.add_safe_globals([rebuild, as_in_numpy_1, np.ndarray, np.dtype, *numbers])


@dataclass(frozen=True)
class Stated:
    """What a file says of its patches. With `side_um`, its coordinates are in microns."""

    has_coords: bool = False
    encoder: str | None = None
    footprint_px: int | None = None
    side_um: float | None = None
    magnification: float | None = None
    slide_size_px: tuple[int, int] | None = None
    patch_size: int | None = None
    is_slide_vector: bool = False
    slide_mpp: float | None = None
    why_no_coords: str | None = None


@dataclass(frozen=True)
class Given:
    """What the user adds: the slide's file and scale, and the patches' side."""

    slide: Path | None = None
    mpp: float | None = None
    footprint_px: int | None = None


@dataclass(frozen=True)
class ForeignFile(StoredFeatures):
    """Another tool's feature file.

    Attributes:
        cohort_side_um: The patch size that the whole cohort shares, which a model records.
    """

    path: Path
    rows: int
    dimensions: int
    stated: Stated
    given: Given = field(default_factory=Given)
    cohort_side_um: float | None = None

    @classmethod
    def open(cls, path: Path, patch_file: Path | None = None) -> "ForeignFile":
        header = _read_foreign_header(path, patch_file)
        stated = header.stated
        if header.lacks_coords:
            with naming_errors(path):
                sidecar = _sidecar(path)
                if sidecar:
                    stated = _stated_beside(sidecar, header.rows)
        return cls(path, header.rows, header.dimensions, stated)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.dimensions

    def __getitem__(self, rows: Rows) -> NDArray[np.float32]:
        if self._places:
            with naming_errors(self.path):
                return self._places.read(np.arange(self.rows)[rows]).astype(np.float32, copy=False)
        with arrays_in(self.path) as (array, _):
            return read_rows(array if array.ndim == 2 else array[...].reshape(self.shape), rows)

    @cached_property
    def _places(self) -> RowPlaces | None:
        if self.path.suffix.lower() not in (".h5", ".hdf5"):
            return None
        with arrays_in(self.path) as (array, _):
            return RowPlaces.of(array) if array.ndim > 1 else None

    @property
    def origin(self) -> Origin:
        stated = self.stated
        return Origin(
            dimensions=self.dimensions,
            vectors="for each slide" if stated.is_slide_vector else "for each patch",
            side_um=stated.side_um or self.cohort_side_um,
            encoder=stated.encoder,
            magnification=stated.magnification,
            patch_size=stated.patch_size,
        )

    @property
    def side_um(self) -> float | None:
        """The side of a patch in microns, if it follows from the file and the user's settings."""
        stated = self.stated
        if stated.side_um:
            return stated.side_um
        if stated.magnification and stated.patch_size:
            return stated.patch_size * 10 / stated.magnification
        if self._footprint_px and self.given.mpp:
            return self._footprint_px * self.given.mpp
        return None

    @property
    def _footprint_px(self) -> int | None:
        """The side of a patch in level-0 pixels. The file's own value wins over the user's."""
        return self.stated.footprint_px or self.given.footprint_px

    @cached_property
    def content_id(self) -> str:
        return _store_id(self.path) if self.path.is_dir() else fingerprint(self.path)

    @property
    def given_geometry(self) -> list[float | None]:
        is_stated = self.stated.side_um or self.stated.footprint_px
        return [] if is_stated else [self.given.footprint_px]

    @property
    def why_no_layout(self) -> str | None:
        if self.stated.is_slide_vector:
            return "each file is one vector for a whole slide. For maps, give its patch features"
        if not self.stated.has_coords:
            return self.stated.why_no_coords or (
                "the files have no coordinates. Use the tool's .h5 files, or 'patchlight extract'"
            )
        if self.stated.side_um and self.given.mpp is None:
            return (
                "the coordinates are in microns, and the slides' scale is not known. Give the "
                "slides with --slide-folder, or their scale with --slide-mpp"
            )
        if not self.stated.side_um and not self._footprint_px:
            return (
                "the files state neither the unit of their coordinates nor the size of a patch. If "
                "they are level-0 pixels, as CLAM's are, give a patch's side with --footprint-px"
            )
        return None

    def layout(self) -> Layout:
        with arrays_in(self.path) as (_, stored):
            sidecar = _sidecar(self.path) if stored is None else None
            if sidecar:
                stored = sidecar.coords
            if stored is None:
                raise ValueError("its coordinates are gone")
            coords = stored[...].reshape(self.rows, -1)[:, :2].astype(np.float64)
            if not (np.abs(coords) < 2**31).all():
                raise ValueError("its coordinates are not places on a slide")
        side_px = self._footprint_px or 0.0
        if self.stated.side_um and self.given.mpp:
            coords = coords / self.given.mpp
            side_px = self.stated.side_um / self.given.mpp
        return Layout(np.rint(coords).astype(np.int64), round(side_px))

    def overview(self) -> Overview:
        layout = self.layout()
        if self.given.slide is None:
            return self._placeholder_overview(layout)
        from patchlight.tiling.slide import Slide

        with Slide(self.given.slide, mpp=self.given.mpp) as slide:
            is_resized = self.stated.slide_size_px not in (None, slide.size_px)
            if is_resized or (layout.coords >= slide.size_px).any():
                raise SlideError(f"Its patches do not fit {slide.path}. Check --slide-folder.")
            return slide.overview()

    def _placeholder_overview(self, layout: Layout) -> Overview:
        """Grey patches on a blank slide, which show the tissue where a heatmap has no colour."""
        if self.stated.slide_size_px:
            width, height = self.stated.slide_size_px
        else:
            width, height = layout.coords.max(axis=0) + layout.footprint_px
        blank = blank_overview(int(width), int(height), self.given.mpp)
        boxes = blank.boxes(layout.coords, layout.footprint_px)
        # By column, since a list for each patch would keep the garbage collector busy.
        for left, top, right, bottom in zip(*boxes.T.tolist(), strict=True):
            blank.pixels[top:bottom, left:right] = _PATCH_GREY
        return blank


@dataclass(frozen=True)
class _Header:
    """What a file says by itself. If it `lacks_coords`, files beside it may have them."""

    rows: int
    dimensions: int
    stated: Stated
    lacks_coords: bool


@indexed()
def _read_foreign_header(path: Path, patch_file: Path | None) -> _Header:
    with arrays_in(path) as (array, coords):
        *outer, rows, dimensions = _shape(array)
        is_one_table = outer in ([], [1])
        is_numeric = array.dtype.kind in "fiu"
        has_empty_rows = rows > 0 and dimensions == 0
        if not is_one_table or not is_numeric or has_empty_rows:
            raise ValueError(f"it holds {array.dtype} of shape {array.shape}, not (N, D) numbers")
        # zarr reads a chunk that is missing as zeros.
        if path.is_dir() and array.nchunks_initialized < array.nchunks:
            raise SlideError(f"{path} lacks some of its features. Copy it again.")
        stated = _read_stated(array, coords, patch_file)
        return _Header(rows, dimensions, stated, lacks_coords=coords is None and array.ndim > 1)


@indexed()
def _store_id(path: Path) -> str:
    """The `fingerprint` of a zarr store's features."""
    with arrays_in(path) as (array, _):
        files = sorted(file for file in (path / array.path).rglob("*") if file.is_file())
    step = math.ceil(len(files) / _FINGERPRINTED_FILES)
    return digest([fingerprint(file) for file in files[::step]])


def _shape(array: Any) -> tuple[int, ...]:
    """An array's shape with at least two axes."""
    if array.shape == (0,):  # TRIDENT stores a slide with no patches so.
        return 0, 0
    if array.ndim == 1:
        return 1, len(array)
    if array.ndim == 0:
        return 1, 0
    return array.shape


def _sidecar(path: Path) -> Sidecar | None:
    with _PARSING:
        return read_sidecar(path)


def _stated_beside(sidecar: Sidecar, rows: int) -> Stated:
    if sidecar.coords is not None:
        _require_a_place_for_each(rows, len(sidecar.coords))
    return Stated(
        has_coords=sidecar.coords is not None,
        encoder=sidecar.encoder,
        footprint_px=sidecar.footprint_px,
        slide_size_px=sidecar.slide_size_px,
        slide_mpp=sidecar.slide_mpp,
        why_no_coords=sidecar.why_no_coords,
    )


def _require_a_place_for_each(rows: int, positions: int) -> None:
    if positions != rows:
        raise ValueError(f"it has {rows:,} features but {positions:,} coordinates")


def _read_stated(features: Any, coords: Any, patch_file: Path | None) -> Stated:
    """What a file's attributes say about its encoder and its patches."""
    is_h5 = isinstance(features, h5py.Dataset)
    of_file = _known_attributes(features.file) if is_h5 else {}
    of_features = _known_attributes(features) if is_h5 else {}
    encoder = _encoder_name(of_features, of_file)
    if features.ndim == 1 or _text(of_file.get("feat_type", "tile")) != "tile":
        return Stated(encoder=encoder, is_slide_vector=True)
    if getattr(coords, "ndim", 0) < 2 or coords.shape[-1] < 2:
        return Stated(encoder=encoder)
    _require_a_place_for_each(_shape(features)[-2], math.prod(coords.shape[:-1]))

    side_um = _stamp_side_um(of_file)
    if side_um:
        return Stated(has_coords=True, encoder=encoder, side_um=side_um)

    of_coords = dict(coords.attrs) if is_h5 else {}
    if not of_coords and patch_file:
        of_coords = _patch_file_attributes(patch_file, coords)
    width = _number(of_coords.get("level0_width"))
    height = _number(of_coords.get("level0_height"))
    magnification = _number(of_coords.get("target_magnification"))
    # CLAM has a `patch_size` too, but it is at a level whose scale is not known.
    patch_size = _number(of_coords.get("patch_size")) if magnification else None
    return Stated(
        has_coords=True,
        encoder=encoder,
        footprint_px=_footprint(of_coords),
        magnification=magnification,
        patch_size=round(patch_size) if patch_size else None,
        slide_size_px=(int(width), int(height)) if width and height else None,
    )


def _encoder_name(of_features: Mapping[str, Any], of_file: Mapping[str, Any]) -> str | None:
    for name in (of_features.get("encoder"), of_file.get("encoder")):
        if name:
            return _text(name)
    return _text(of_file.get("extractor"))


def _stamp_side_um(of_file: Mapping[str, Any]) -> float | None:
    """The side of a patch in microns, in either of the two ways in which STAMP records it."""
    if _text(of_file.get("unit")) == "um":
        side_um = _number(of_file.get("tile_size"))
        if side_um:
            return side_um
    return _number(of_file.get("tile_size_um"))


def _patch_file_attributes(patch_file: Path, coords: Any) -> dict[str, Any]:
    """The attributes in CLAM's patch file, if that has the same coordinates."""
    with open_hdf5(patch_file) as file:
        # A file of the same name from another tiling would give a wrong size.
        if np.array_equal(file["coords"][:], coords[:]):
            return dict(file["coords"].attrs)
    return {}


def _known_attributes(node: h5py.HLObject) -> dict[str, Any]:
    """The attributes that we use, read at once. Asking HDF5 for an absent attribute is slow."""
    stored = node.attrs
    return {name: stored[name] for name in stored if name in _KNOWN_ATTRIBUTES}


def _footprint(attributes: Mapping[str, Any]) -> int | None:
    """The side of a patch in level-0 pixels, from TRIDENT's or CLAM's attributes."""
    level0_side = _number(attributes.get("patch_size_level0"))
    if level0_side:
        return round(level0_side)
    # CLAM counts a patch's side in the pixels of the level that it was read from.
    side = _number(attributes.get("patch_size"))
    downsample = _number(attributes.get("downsample"))
    if not downsample and _number(attributes.get("patch_level")) == 0:
        downsample = 1.0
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
