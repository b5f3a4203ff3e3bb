"""A slide's tissue mask, corrected by regions that someone has drawn."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely

from patchlight.errors import InputError
from patchlight.text import listing, same_text
from patchlight.tiling.annotations import Annotations, read_annotations
from patchlight.tiling.label_masks import is_mask
from patchlight.tiling.overview import Overview
from patchlight.tiling.planes import Mask
from patchlight.tiling.reader import Canvas
from patchlight.tiling.tissue import TissueMask

_ADDING = ("", "tissue", "region")
_REMOVING = (
    "ignore",
    "remove",
    "ink",
    "pen",
    "glass",
    "background",
    "artefact",
    "artifact",
    "blur",
)


def read_corrections(path: Path, canvas: Canvas) -> Annotations:
    if is_mask(path):
        raise InputError(
            f"{path} is a picture, and --masks takes outlines in GeoJSON or XML. Label masks go "
            "with --annotations, or with --roi to choose what is tiled."
        )
    drawn = read_annotations(path, canvas).as_classes(
        lambda name: _kind(name) in _ADDING + _REMOVING
    )
    if unknown := sorted({_kind(region.name) for region in drawn.regions} - {*_ADDING, *_REMOVING}):
        raise InputError(
            f"{path} has regions of {listing(unknown)}. For --masks, call each 'tissue' to add it, "
            "or 'ignore' to remove it."
        )
    return drawn


def _kind(name: str | None) -> str:
    """QuPath ends the names of its classes for such things with a star."""
    return same_text(name or "").rstrip("*")


def corrected(mask: TissueMask, overview: Overview, corrections: Annotations) -> TissueMask:
    """Where the two kinds of region overlap, the tissue is removed."""
    groups = (
        [r.shape for r in corrections.regions if _kind(r.name) in kinds]
        for kinds in (_ADDING, _REMOVING)
    )
    added, removed = (_covered(shapely.union_all(shapes), overview) for shapes in groups)
    doubtful = mask.doubtful & ~(added | removed)
    tissue = (mask.tissue | added) & ~removed
    return replace(mask, tissue=tissue, ink=mask.ink & ~tissue, doubtful=doubtful)


def _covered(shape: shapely.Geometry, overview: Overview) -> Mask:
    rows, columns = np.ogrid[: overview.pixels.shape[0], : overview.pixels.shape[1]]
    x, y = (
        at + (steps + 0.5) * overview.downsample
        for at, steps in zip(overview.origin_px, (columns, rows), strict=True)
    )
    shapely.prepare(shape)
    return shapely.contains_xy(shape, x, y)
