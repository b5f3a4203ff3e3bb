"""A slide's tissue mask, corrected by regions that someone has drawn."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely

from patchlight.errors import InputError
from patchlight.text import listing, same_text
from patchlight.tiling.annotations import Corner, read_annotations
from patchlight.tiling.label_masks import is_mask
from patchlight.tiling.overview import Overview
from patchlight.tiling.planes import Mask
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


class Corrections(NamedTuple):
    added: shapely.Geometry
    removed: shapely.Geometry


def read_corrections(path: Path, corner: Corner) -> Corrections:
    if is_mask(path):
        raise InputError(
            f"{path} is a picture, and --masks takes outlines in GeoJSON or XML. Label masks go "
            "with --annotations, or with --roi to choose what is tiled."
        )
    # QuPath ends the names of its classes for such things with a star.
    named = [(same_text(r.name or "").rstrip("*"), r.shape) for r in read_annotations(path, corner)]
    if unknown := sorted({name for name, _ in named} - {*_ADDING, *_REMOVING}):
        raise InputError(
            f"{path} has regions of {listing(unknown)}. For --masks, call each 'tissue' to add it, "
            "or 'ignore' to remove it."
        )
    groups = ([shape for name, shape in named if name in names] for names in (_ADDING, _REMOVING))
    return Corrections(*map(shapely.union_all, groups))


def corrected(mask: TissueMask, overview: Overview, corrections: Corrections) -> TissueMask:
    """Where the two kinds of region overlap, the tissue is removed."""
    added, removed = (_covered(shape, overview) for shape in corrections)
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
