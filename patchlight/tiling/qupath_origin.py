"""Where the coordinates of a QuPath file start, on a slide that QuPath can show in several ways.

QuPath counts from the corner of what it shows, and its GeoJSON does not say what that was.
"""

from collections.abc import Sequence

import shapely

from patchlight.text import listing
from patchlight.tiling.reader import Box, Canvas

# The class of a rectangle that covers all that QuPath showed. Its size tells which view that was.
FULL_IMAGE = "Full image"
_SAME_SIZE_PX = 2


class UnknownOriginError(Exception):
    """The regions could lie in several places. The message follows the file's name."""


def qupath_origin(
    canvas: Canvas, shapes: Sequence[shapely.Geometry], full_images: Sequence[shapely.Geometry]
) -> tuple[int, int]:
    """The level-0 point from which these shapes are counted."""
    views = canvas.qupath_views
    if not views or not shapes:
        return canvas.qupath_corner
    if full_images:
        return _origin_by_size(views, shapely.union_all(full_images))
    possible = [view for view in views if _reaches_all(view, shapes)]
    if len(possible) == 1:
        return possible[0].x, possible[0].y
    raise UnknownOriginError(
        "does not say where its coordinates start. QuPath can show this slide whole, or cropped to "
        "a scene or to its scanned part, and regions are off by the offset between those. In "
        "QuPath, add Objects > Annotations > Create full image annotation, give that the class "
        f"'{FULL_IMAGE}', and export it with the regions."
    )


def _reaches_all(view: Box, shapes: Sequence[shapely.Geometry]) -> bool:
    """Nothing can have been drawn beyond the edge of the view."""
    return bool(shapely.intersects(shapely.box(0, 0, view.width, view.height), shapes).all())


def _origin_by_size(views: Sequence[Box], full_image: shapely.Geometry) -> tuple[int, int]:
    _, _, width, height = full_image.bounds
    origins = {
        (view.x, view.y)
        for view in views
        if max(abs(view.width - width), abs(view.height - height)) <= _SAME_SIZE_PX
    }
    if len(origins) == 1:
        return origins.pop()
    sizes = listing(f"{view.width:,} × {view.height:,}" for view in views)
    raise UnknownOriginError(
        f"has a '{FULL_IMAGE}' of {width:,.0f} × {height:,.0f} pixels, which does not single out "
        f"the slide or one of its scenes ({sizes}). Export the scene to a file of its own, and use "
        "that as the slide."
    )
