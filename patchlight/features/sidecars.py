"""LazySlide's and slide2vec's layouts, which keep the patches' places apart from their features."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from patchlight.errors import InputError
from patchlight.text import listing, read_text

_LARGEST_JSON_BYTES = 10_000_000
_NO_PYARROW = "LazySlide's coordinates are in Parquet files. Install patchlight[lazyslide]"
_NO_SHAPES = "LazySlide's stores lack the shapes of their tiles. Write the whole stores again"
_NO_TILES = "slide2vec's coordinates are not found. Put its tiles/ beside tile_embeddings/"


@dataclass(frozen=True)
class Sidecar:
    """What another tool's files say of the features beside them, in level-0 pixels.

    Attributes:
        coords: The top-left corner of each row's patch, if that is stored and can be read.
        why_no_coords: The cause and remedy, if there are none.
    """

    encoder: str | None = None
    coords: NDArray | None = None
    why_no_coords: str | None = None
    footprint_px: int | None = None
    slide_mpp: float | None = None
    slide_size_px: tuple[int, int] | None = None


def read_sidecar(path: Path) -> Sidecar | None:
    """What is stored beside the features at a path, if they are in one of these layouts."""
    if store_of(path):
        return _read_lazyslide(path)
    return _read_slide2vec(path)


# LazySlide: SLIDE.zarr has a table of features for each encoder, and the tiles as shapes.


def store_of(path: Path) -> Path | None:
    """The store that a path such as SLIDE.zarr/tables/uni_tiles lies in."""
    store = path.parent.parent
    return store if path.parent.name == "tables" and store.suffix == ".zarr" else None


def feature_table(store: Path) -> Path:
    """The one table of features in a LazySlide store. Any other path is returned as it is."""
    if store.suffix != ".zarr":
        return store
    tables = sorted(path.parent for path in store.glob("tables/*/X"))
    # Tables that were derived from features, such as text similarities, have a longer name.
    named_for_tiles = [table for table in tables if table.name.endswith("_tiles")]
    tables = named_for_tiles or tables
    if len(tables) > 1:
        example = store.with_name("*.zarr") / "tables" / tables[0].name
        raise InputError(
            f"LazySlide's {store} has the tables {listing(table.name for table in tables)}. "
            f"Name one encoder's features in place of the folder, with the quotes: '{example}'."
        )
    return tables[0] if tables else store


def _read_lazyslide(path: Path) -> Sidecar:
    import zarr

    store = path.parent.parent
    table = zarr.open_group(path, mode="r")
    about: Mapping[str, Any] = zarr.open_group(store, mode="r").attrs.asdict()
    tiles = str(table.attrs.get("region", "tiles"))
    encoder = path.name.removesuffix(f"_{tiles}")
    shapes_file = store / "shapes" / Path(tiles).name / "shapes.parquet"
    if not shapes_file.is_file():
        return Sidecar(encoder, why_no_coords=_NO_SHAPES)
    if find_spec("pyarrow") is None:
        return Sidecar(encoder, why_no_coords=_NO_PYARROW)
    boxes = _tile_boxes(shapes_file, table["obs/tile_id"][:])  # type: ignore[index]
    footprint_px = round(np.median(boxes[:, 2] - boxes[:, 0])) if len(boxes) else None
    slide = about.get("slide_properties", {})
    slide_mpp = slide.get("mpp")
    # LazySlide may have been told a scale that the slide does not state.
    spec = about.get("tile_spec", {}).get(tiles, {})
    if not slide_mpp and spec.get("mpp") and footprint_px:
        slide_mpp = spec["mpp"] * spec["width"] / footprint_px
    return Sidecar(
        encoder=encoder,
        coords=boxes[:, :2],
        footprint_px=footprint_px,
        slide_mpp=slide_mpp,
        slide_size_px=(slide["shape"][1], slide["shape"][0]) if "shape" in slide else None,
    )


def _tile_boxes(shapes_file: Path, tile_ids: Any) -> NDArray:
    """These tiles' bounds. A table may have been filtered or sorted since its tiles were made."""
    import pandas

    shapes = pandas.read_parquet(shapes_file)
    if "tile_id" in shapes:
        shapes = shapes.set_index("tile_id")
    return shapely.bounds(shapely.from_wkb(shapes.loc[tile_ids, "geometry"].to_numpy()))


# slide2vec: tile_embeddings/SLIDE.pt and SLIDE.meta.json go with tiles/SLIDE.coordinates.npz.
# Its first versions had features/SLIDE.pt and coordinates/SLIDE.npy.


def is_slide2vec_archive(path: Path) -> bool:
    """Whether a file holds slide2vec's features as .npz, which it can write in place of .pt."""
    if path.suffix != ".npz" or path.name.endswith(".coordinates.npz"):
        return False
    return path.with_suffix(".meta.json").is_file()


def _read_slide2vec(path: Path) -> Sidecar | None:
    first_layout = path.parent.parent / "coordinates" / f"{path.stem}.npy"
    if path.parent.name == "features" and first_layout.is_file():
        return _from_records(np.load(first_layout))
    about = _read_json(path.with_suffix(".meta.json"))
    if "encoder_name" not in about:
        return None
    coords_file = _coordinates_file(path, about)
    if coords_file is None:
        return Sidecar(about["encoder_name"], why_no_coords=_NO_TILES)
    with np.load(coords_file) as stored:
        coords = np.column_stack([stored["x"], stored["y"]])
    if path.suffix == ".npz":
        with np.load(path) as stored:
            if "tile_index" in stored:
                coords = coords[stored["tile_index"]]
    slide = _read_json(coords_file.with_suffix(".meta.json")).get("slide", {})
    size = slide.get("dimensions")
    return Sidecar(
        encoder=about["encoder_name"],
        coords=coords,
        footprint_px=about.get("tile_size_lv0"),
        slide_mpp=slide.get("base_spacing_um"),
        slide_size_px=(size[0], size[1]) if size else None,
    )


def _coordinates_file(path: Path, about: Mapping[str, Any]) -> Path | None:
    """The slide's file in tiles/, which moves with the features, or else where it once was."""
    candidates = []
    for folder in path.parents[:2]:  # Features of one annotation class lie a folder deeper.
        if folder.name == "tile_embeddings":
            tiles = folder.with_name("tiles") / path.parent.relative_to(folder)
            candidates.append(tiles / f"{path.stem}.coordinates.npz")
    if about.get("coordinates_npz_path"):
        candidates.append(Path(about["coordinates_npz_path"]))
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def _from_records(tiles: NDArray) -> Sidecar | None:
    if not {"x", "y", "tile_size_lv0"}.issubset(tiles.dtype.names or ()) or not len(tiles):
        return None
    coords = np.column_stack([tiles["x"], tiles["y"]])
    return Sidecar(coords=coords, footprint_px=int(tiles["tile_size_lv0"][0]))


def _read_json(path: Path) -> dict[str, Any]:
    """A JSON object, which is empty if the file is absent or is something else."""
    try:
        return dict(json.loads(read_text(path, _LARGEST_JSON_BYTES)))
    except (InputError, TypeError, ValueError):
        return {}
