"""From pixels to areas."""

import contourpy
import numpy as np
import shapely
from numpy.typing import NDArray


def contours(field: NDArray, level: float) -> shapely.Geometry:
    """The area above a level, in pixels from the centre of the field's first."""
    generator = contourpy.contour_generator(z=field, fill_type="ChunkCombinedOffsetOffset")
    (points,), (rings,), (polygons,) = generator.filled(level, np.inf)  # type: ignore[misc]
    if points is None:
        return shapely.MultiPolygon()
    kind = shapely.GeometryType.POLYGON
    return shapely.multipolygons(shapely.from_ragged_array(kind, points, (rings, polygons)))


def area_of(mask: NDArray[np.bool_]) -> shapely.Geometry:
    """A mask's true pixels, in pixels from its corner."""
    return shapely.transform(contours(np.pad(mask, 1), 0.5), lambda points: points - 0.5)
