"""A slide's lesions and faint candidates as Microscopy Bulk Simple Annotations."""

from collections import defaultdict

import highdicom
import numpy as np
import shapely
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.sr.codedict import codes

from patchlight.dicom.names import short
from patchlight.dicom.series import GREEN, NO_UNITS, SQUARE_MM, Series, own_code
from patchlight.dicom.source import Source
from patchlight.heatmaps.lesions import Findings, Lesion
from patchlight.store.slide_record import INTENDED_USE

MOST_PARTS = 30
_MEASURES = {
    "area_mm2": (codes.SCT.Area, SQUARE_MM),
    "diameter_mm": (codes.SCT.LongAxis, codes.UCUM.Millimeter),
    "peak_probability": (own_code("Peak probability"), NO_UNITS),
    "false_alarm_rate": (own_code("False-alarm rate"), NO_UNITS),
    "number": (own_code("Finding number"), NO_UNITS),
}
_GREY = highdicom.color.CIELabColor.from_rgb(150, 150, 150)


def annotations(findings: Findings, source: Source, series: Series) -> Dataset:
    """A group for the lesions of each class, and one for its candidates. There must be some."""
    groups: dict[tuple[str, bool], dict[int, Lesion]] = defaultdict(dict)
    for number, lesion in enumerate(findings.lesions + findings.candidates, 1):
        groups[lesion.of_class, number > len(findings.lesions)][number] = lesion

    def group(number: int, name: str, is_faint: bool) -> highdicom.ann.AnnotationGroup:
        lesions = groups[name, is_faint]
        return highdicom.ann.AnnotationGroup(
            number=number,
            uid=series.uid("group", number),
            # As in the GeoJSON, a model's lesion must not pass for a reader's.
            label=short(f"Predicted {name}{', faint' * is_faint}"),
            description=f"{INTENDED_USE} Read the cautions in the report.",
            annotated_property_category=codes.SCT.Tissue,
            annotated_property_type=own_code(name),
            graphic_type="POLYGON",
            graphic_data=[_on_glass(_one_ring(each.outline), source) for each in lesions.values()],
            algorithm_type="AUTOMATIC",
            algorithm_identification=series.algorithm,
            measurements=_measurements(lesions),
            display_color=_GREY if is_faint else GREEN,
        )

    made = highdicom.ann.MicroscopyBulkSimpleAnnotations(
        source_images=[source.header],
        annotation_coordinate_type="3D",
        annotation_groups=[group(number, *key) for number, key in enumerate(groups, 1)],
        content_label="FINDINGS",
        content_description=INTENDED_USE,
        **series.keywords(),
    )
    return series.settled(made)


def _measurements(lesions: dict[int, Lesion]) -> list[highdicom.ann.Measurements]:
    rows = [lesion.measurements() | {"number": number} for number, lesion in lesions.items()]
    return [
        highdicom.ann.Measurements(concept, np.array([row[key] for row in rows], float), unit)
        for key, (concept, unit) in _MEASURES.items()
        if all(key in row for row in rows)
    ]


def _one_ring(outline: shapely.Geometry) -> shapely.LinearRing:
    """DICOM's polygons have no holes and one part, so bridges join a lesion's largest parts."""
    parts = sorted(shapely.get_parts(outline), key=lambda part: -part.area)[:MOST_PARTS]
    joined, *others = (shapely.Polygon(part.exterior) for part in parts)
    while others:
        nearest = others.pop(int(shapely.distance(joined, others).argmin()))
        bridge = shapely.shortest_line(joined, nearest).buffer(1, quad_segs=1)
        joined = shapely.union_all([joined, bridge, nearest])
    return joined.exterior


def _on_glass(ring: shapely.LinearRing, source: Source) -> NDArray[np.float64]:
    """Its corners, not closed, and clockwise as seen from above the glass."""
    points = source.on_glass(shapely.get_coordinates(ring)[:-1])
    return points[::-1] if shapely.LinearRing(points[:, :2]).is_ccw else points
