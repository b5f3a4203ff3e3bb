"""The benchmark slides, built from real H&E tiles."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image

from benchmarks.common import WORK, data_folder
from patchlight.atomic import atomic

SOURCE_PX, GLASS = 150, 243
# 32 by 32 patches of tissue at 0.5 µm, with a patch of glass around them.
TISSUE_PX, MARGIN_PX = 32 * 224, 224
TILE_PX, PERIOD_PX = 256, 4096


@cache
def tissue() -> NDArray[np.uint8]:
    paths = sorted((data_folder() / "tiles" / "train").glob("*/*"))
    paths = [path for path in paths if path.parent.name != "fat"]
    cells = -(-TISSUE_PX // SOURCE_PX)
    chosen = np.random.default_rng(0).choice(len(paths), (cells, cells))
    rows = [np.hstack([np.asarray(Image.open(paths[i])) for i in row]) for row in chosen]
    return np.vstack(rows)[:TISSUE_PX, :TISSUE_PX]


def benchmark_slide(colours: str, mpp: float) -> Path:
    """An SVS with "rgb" JPEG tiles of 240 px, or a generic TIFF with "ycbcr" ones of 256."""
    path = WORK / "slides" / f"{colours}-{mpp}.{'svs' if colours == 'rgb' else 'tiff'}"
    if path.exists():
        return path
    pixels = np.pad(tissue(), ((MARGIN_PX,) * 2, (MARGIN_PX,) * 2, (0, 0)), constant_values=GLASS)
    pixels = cv2.resize(pixels, None, fx=0.5 / mpp, fy=0.5 / mpp, interpolation=cv2.INTER_CUBIC)
    options: dict = {"tile": (256, 256), "compressionargs": {"level": 80}}
    if colours == "rgb":
        options = {
            "tile": (240, 240),
            "compressionargs": {"level": 80, "outcolorspace": "rgb"},
            "subsampling": (1, 1),
            "description": f"Aperio Image Library v12\n|MPP = {mpp}",
        }
    with atomic(path) as private, tifffile.TiffWriter(private) as tiff:
        for step in (1, 4, 16):
            level = cv2.resize(pixels, None, fx=1 / step, fy=1 / step, interpolation=cv2.INTER_AREA)
            is_reduced = colours != "rgb" and step > 1
            tiff.write(level, subfiletype=int(is_reduced), **_tags(mpp * step), **options)
    return path


def huge_slide(width_px: int, height_px: int, pyramid: bool) -> Path:
    """A 40x slide of repeating tissue in an ellipse. Equal tiles share their bytes on disk."""
    path = WORK / "slides" / f"huge-{width_px}-{pyramid}.tiff"
    if path.exists():
        return path
    steps = (1, 4, 16, 64) if pyramid else (1,)
    with atomic(path) as private:
        with tifffile.TiffWriter(private, bigtiff=True) as tiff:
            for step in steps:
                shape = (height_px // step, width_px // step, 3)
                options = {"shape": shape, "dtype": np.uint8, "tile": (TILE_PX, TILE_PX)}
                tiles = _first_tiles(step, -(-shape[0] // TILE_PX) * -(-shape[1] // TILE_PX))
                tiff.write(tiles, subfiletype=int(step > 1), **options, **_tags(0.25 * step))
        with tifffile.TiffFile(private, mode="r+b") as tiff:
            for step, page in zip(steps, list(tiff.pages), strict=True):
                _point_at_first_tiles(page.aspage(), _period(step))
    return path


def _period(step: int) -> int:
    return max(1, PERIOD_PX // step // TILE_PX)


def _first_tiles(step: int, total: int) -> Iterator[bytes]:
    """One period of the texture and a tile of glass, and then a byte for each other tile."""
    texture = np.asarray(Image.fromarray(tissue()[:PERIOD_PX, :PERIOD_PX]).reduce(step))
    texture, side = np.tile(texture, (4, 4, 1)), _period(step) * TILE_PX
    starts = range(0, side, TILE_PX)
    tiles = [texture[y : y + TILE_PX, x : x + TILE_PX] for y in starts for x in starts]
    for tile in (*tiles, np.full_like(tiles[0], GLASS)):
        yield bytes(
            imagecodecs.jpeg8_encode(np.ascontiguousarray(tile), level=80, subsampling="420")
        )
    yield from [b"\0"] * (total - len(tiles) - 1)


def _point_at_first_tiles(page: tifffile.TiffPage, period: int) -> None:
    row, column = np.indices(page.chunked[:2])
    from_centre = np.hypot((row + 0.5) / len(row) - 0.5, (column + 0.5) / len(row.T) - 0.5)
    source = np.where(
        from_centre < 0.45, row % period * period + column % period, period**2
    ).ravel()
    for name, values in (
        ("TileOffsets", page.dataoffsets),
        ("TileByteCounts", page.databytecounts),
    ):
        page.tags[name].overwrite(np.array(values)[source].tolist())


def _tags(mpp: float) -> dict:
    scale = {"resolution": (1e4 / mpp, 1e4 / mpp), "resolutionunit": "CENTIMETER"}
    return {"compression": "jpeg", "photometric": "rgb", "metadata": None, **scale}
