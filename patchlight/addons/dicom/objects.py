"""A slide's results as DICOM objects: its heatmap, its findings and its structured report."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import highdicom
import numpy as np
import shapely
from highdicom import sr
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from patchlight.addons.dicom.names import short, uid
from patchlight.addons.dicom.source import (
    GREEN,
    NO_UNITS,
    SCHEME,
    SQUARE_MM,
    Series,
    Source,
    own_code,
)
from patchlight.heatmaps.exports import LEAST_PATCH_PX
from patchlight.heatmaps.layers import Layer, main_layer
from patchlight.heatmaps.lesions import Findings, Lesion
from patchlight.heatmaps.raster import TILE_PX, rasterise
from patchlight.heatmaps.scores import PatchScores
from patchlight.heatmaps.style import UNSCORED
from patchlight.report.records import INTENDED_USE, SlideRecord
from patchlight.tiling.overview import Window

# The pixels are stored uncompressed, which every archive takes. This bounds them, and memory.
MOST_PIXELS = 16_000_000
_LARGEST = np.iinfo(np.uint16).max
_NOMINAL_THICKNESS_MM = 0.004
# A lesion's polygon is made of at most this many of its parts.
MOST_PARTS = 30
_MEASURES = {
    "area_mm2": (codes.SCT.Area, SQUARE_MM),
    "diameter_mm": (codes.SCT.LongAxis, codes.UCUM.Millimeter),
    "peak_probability": (own_code("Peak probability"), NO_UNITS),
    "false_alarm_rate": (own_code("False-alarm rate"), NO_UNITS),
    "number": (own_code("Finding number"), NO_UNITS),
}
_GREY = highdicom.color.CIELabColor.from_rgb(150, 150, 150)
_PREDICTION = "Prediction"
_ALSO_RESTS_ON = "The prediction, but not the heatmap, also rests on"
_FIRST_NAMES = {_PREDICTION: "Call", _ALSO_RESTS_ON: "The call, but not the heatmap, also rests on"}
_QUALITATIVE_EVALUATIONS = Code("C0034375", "UMLS", "Qualitative Evaluations")


def heatmaps(scores: PatchScores, source: Source, series: Series) -> Iterator[Dataset]:
    """Yield a segmentation of the patch probabilities or, without those, parametric maps."""
    probabilities = scores.probabilities()
    if probabilities is not None:
        if scores.background:
            shown = [name for name in scores.classes if name != scores.background]
        else:
            shown = [scores.drawn_class]
        by_class = {name: probabilities[:, scores.classes.index(name)] for name in shown}
        yield _segmentation(by_class, _Raster(scores, source, len(shown)), series)
        return
    # With two classes, one's scores are the negative of the other's, so one map is enough.
    is_binary = len(scores.classes) == 2 and not scores.scale
    shown = [scores.drawn_class] if is_binary else list(scores.classes)
    layers = [main_layer(scores, name) for name in shown]
    distinct = {layer.title: layer for layer in layers}
    raster = _Raster(scores, source, 1)
    for index, layer in enumerate(distinct.values()):
        yield _parametric_map(layer, raster, replace(series, index=index))


@dataclass(frozen=True)
class _Raster:
    """The grid of a slide's maps. It starts at the source's corner, where viewers expect it."""

    scores: PatchScores
    source: Source
    maps: int

    @cached_property
    def window(self) -> Window:
        footprint_px = self.scores.footprint_px
        width, height = self.source.size_px
        step = 2 ** max(0, math.floor(math.log2(footprint_px / LEAST_PATCH_PX)))
        while self.maps * width * height > MOST_PIXELS * step**2 and 2 * step <= footprint_px:
            step *= 2
        size_px = (math.ceil(width / step), math.ceil(height / step))
        return Window(self.source.corner_px, step, size_px)

    def rasterise(self, values: NDArray) -> NDArray[np.float32]:
        """Each patch's value on its tissue, and 0 elsewhere."""
        scores = self.scores
        pixels = rasterise(values, scores.coords, scores.footprint_px, self.window, _nan_to_zero)
        return np.multiply(pixels, scores.tissue.within(self.window), out=pixels)

    def keywords(self) -> dict[str, Any]:
        step = self.window.downsample
        measures = self.source.measures
        # A pixel's position is that of its centre.
        ((x, y, z_mm),) = self.source.on_glass([np.add(self.source.corner_px, step / 2)])
        return {
            "source_images": [self.source.header],
            "pixel_measures": highdicom.PixelMeasuresSequence(
                [step * float(spacing) for spacing in measures.PixelSpacing],
                measures.get("SliceThickness") or _NOMINAL_THICKNESS_MM,
            ),
            "plane_positions": [
                highdicom.PlanePositionSequence("SLIDE", (x, y, 1000 * z_mm), (1, 1))
            ],
            "tile_pixel_array": True,
            "tile_size": (TILE_PX, TILE_PX),
            # Every tile is there, but each states its place, which older readers insist on.
            "dimension_organization_type": "TILED_SPARSE",
            "content_label": "HEATMAP",
        }


def _nan_to_zero(cells: NDArray) -> NDArray[np.float32]:
    return np.nan_to_num(cells).astype(np.float32)


def _segmentation(probabilities: dict[str, NDArray], raster: _Raster, series: Series) -> Dataset:
    segments = [
        highdicom.seg.SegmentDescription(
            segment_number=number,
            segment_label=short(f"Patch probability of {name}"),
            segmented_property_category=codes.SCT.Tissue,
            segmented_property_type=own_code(name),
            algorithm_type="AUTOMATIC",
            algorithm_identification=series.algorithm,
            tracking_id=short(name),
            tracking_uid=series.uid("segment", number),
            display_color=GREEN if len(probabilities) == 1 else None,
        )
        for number, name in enumerate(probabilities, 1)
    ]
    planes = [raster.rasterise(values) for values in probabilities.values()]
    # A probability of 0 would otherwise stand for normal tissue and for unscored tissue alike.
    unscored = raster.scores.unscored_within(raster.window)
    if unscored.any():
        segments.append(_unscored_segment(len(segments) + 1, series))
        planes.append(unscored.astype(np.float32))
    pixels = np.stack(planes, axis=-1)
    dataset = highdicom.seg.Segmentation(
        pixel_array=pixels.clip(0, 1, out=pixels)[None],
        segmentation_type="FRACTIONAL",
        segment_descriptions=segments,
        omit_empty_frames=False,
        content_description=INTENDED_USE,
        **raster.keywords() | series.keywords(),
    )
    return _with_comments(series.make_reproducible(dataset), raster.scores)


def _unscored_segment(number: int, series: Series) -> highdicom.seg.SegmentDescription:
    name = f"Tissue {UNSCORED}"
    return highdicom.seg.SegmentDescription(
        segment_number=number,
        segment_label=name,
        segmented_property_category=codes.SCT.Tissue,
        segmented_property_type=own_code(name),
        algorithm_type="AUTOMATIC",
        algorithm_identification=series.algorithm,
        tracking_id=name,
        tracking_uid=series.uid("segment", number),
        display_color=_GREY,
    )


def _parametric_map(layer: Layer, raster: _Raster, series: Series) -> Dataset:
    """Store a layer as integers with a slope, since archives serve no floating-point frames.

    No value is clipped. The display window is the colour scale that all slides share.
    """
    shown = float(layer.cutoffs[-1])
    largest_value = max(shown, float(np.abs(layer.raw).max()))
    zero = _LARGEST // 2 if layer.is_signed else 0
    slope = largest_value / (_LARGEST - zero - 1)
    mapping = highdicom.pm.RealWorldValueMapping(
        lut_label=layer.kind,
        lut_explanation=short(layer.title),
        unit=NO_UNITS,
        value_range=(0, int(_LARGEST)),
        slope=slope,
        intercept=-zero * slope,
        quantity_definition=own_code(layer.title),
    )
    width = round(shown / slope) * (2 if layer.is_signed else 1)
    centre = zero if layer.is_signed else width // 2
    window = highdicom.VOILUTTransformation(centre, max(width, 2))
    dataset = highdicom.pm.ParametricMap(
        pixel_array=np.rint(raster.rasterise(layer.raw / slope) + zero).astype(np.uint16)[None],
        contains_recognizable_visual_features=False,
        real_world_value_mappings=[mapping],
        voi_lut_transformations=[window],
        content_description=short(layer.title),
        **raster.keywords() | series.keywords(),
    )
    scale = f"{layer.title}: from {layer.ticks[0]} to {layer.ticks[-1]}."
    return _with_comments(series.make_reproducible(dataset), raster.scores, scale)


def _with_comments(dataset: Dataset, scores: PatchScores, *sentences: str) -> Dataset:
    dataset.PatientOrientation = None
    dataset.ImageComments = " ".join([INTENDED_USE, *sentences, *scores.summary.cautions])
    return dataset


def annotations(findings: Findings, source: Source, series: Series) -> Dataset:
    """Return the findings, which must not be empty, with a class's lesions and candidates apart."""
    groups: dict[tuple[str, bool], dict[int, Lesion]] = defaultdict(dict)
    for number, lesion in enumerate(findings.lesions + findings.candidates, 1):
        is_candidate = number > len(findings.lesions)
        groups[lesion.of_class, is_candidate][number] = lesion

    def group(number: int, name: str, is_candidate: bool) -> highdicom.ann.AnnotationGroup:
        lesions = groups[name, is_candidate]
        label = f"Predicted {name}, candidate" if is_candidate else f"Predicted {name}"
        return highdicom.ann.AnnotationGroup(
            number=number,
            uid=series.uid("group", number),
            # As in the GeoJSON, a model's lesion must not pass for a reader's.
            label=short(label),
            description=f"{INTENDED_USE} Read the cautions in the report.",
            annotated_property_category=codes.SCT.Tissue,
            annotated_property_type=own_code(name),
            graphic_type="POLYGON",
            graphic_data=[_on_glass(_one_ring(each.outline), source) for each in lesions.values()],
            algorithm_type="AUTOMATIC",
            algorithm_identification=series.algorithm,
            measurements=_measurements(lesions),
            display_color=_GREY if is_candidate else GREEN,
        )

    dataset = highdicom.ann.MicroscopyBulkSimpleAnnotations(
        source_images=[source.header],
        annotation_coordinate_type="3D",
        annotation_groups=[group(number, *key) for number, key in enumerate(groups, 1)],
        content_label="FINDINGS",
        content_description=INTENDED_USE,
        **series.keywords(),
    )
    return series.make_reproducible(dataset)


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


def report(series: Series, study: Dataset, images: Sequence[Dataset]) -> Dataset:
    """Return the structured report, in the study of the header `study`.

    `images` are the headers of the slide and of its other result objects.
    """
    record = series.record
    device = sr.DeviceObserverIdentifyingAttributes(uid(record.model_id), name=series.model)
    observer = sr.ObserverContext(codes.DCM.Device, device)
    group = sr.MeasurementsAndQualitativeEvaluations(
        tracking_identifier=sr.TrackingIdentifier(series.uid("slide"), "Whole slide"),
        algorithm_id=sr.AlgorithmIdentification(series.model, record.patchlight_version),
        measurements=[
            sr.Measurement(own_code(name), n, unit) for name, n, unit in _numbers(record)
        ],
        qualitative_evaluations=[
            sr.QualitativeEvaluation(_code(_PREDICTION), own_code(str(record.prediction)))
        ],
        source_images=[
            sr.SourceImageForMeasurementGroup.from_source_image(image) for image in images[:1]
        ],
    )
    (root,) = sr.MeasurementReport(
        sr.ObservationContext(observer_device_context=observer),
        codes.DCM.WholeSlideImaging,
        [group],
    )
    words = sr.ContainerContentItem(_QUALITATIVE_EVALUATIONS, relationship_type="CONTAINS")
    words.ContentSequence = sr.ContentSequence(
        [sr.TextContentItem(_code(name), text, "CONTAINS") for name, text in _sentences(record)]
    )
    root.ContentSequence.append(words)
    dataset = sr.Comprehensive3DSR(
        [study, *images[1:]],
        root,
        is_complete=True,
        record_evidence=bool(images),
        **series.keywords(),
    )
    if not images:
        dataset.pop("CurrentRequestedProcedureEvidenceSequence", None)
    return series.make_reproducible(dataset)


def _code(name: str) -> Code:
    """A text item's code. Archives search by its value, which stays when the name is reworded."""
    return Code(own_code(_FIRST_NAMES.get(name, name)).value, SCHEME, short(name))


def _numbers(record: SlideRecord) -> Iterator[tuple[str, float, Code]]:
    plain = {
        **{f"Probability of {name}": p for name, p in record.probabilities.items()},
        **{f"Threshold for {name}": least for name, least in record.thresholds.items()},
        **{name: value for name, value in record.values.items() if not name.startswith("logit_")},
        "Novelty": record.novelty,
        "Lesions": record.lesion_count,
        "Hot share of the tissue": record.positive_share,
    }
    for name, value in plain.items():
        if isinstance(value, int | float):
            yield name, float(f"{value:.6g}"), NO_UNITS
    if record.positive_mm2 is not None:
        yield "Hot area", float(f"{record.positive_mm2:.6g}"), SQUARE_MM


def _sentences(record: SlideRecord) -> Iterator[tuple[str, str]]:
    """Yield the report's text items. Their codes come from their names: see `_code`."""
    yield "Intended use", INTENDED_USE
    yield "Target", f"{record.target} ({record.task})"
    yield _PREDICTION, str(record.prediction)
    if record.findings_text:
        yield "Findings", record.findings_text
    for name, value in record.covariates.items():
        text = "unknown" if value is None else value
        yield _ALSO_RESTS_ON, f"{name}: {text}"
    for name in record.prediction_set or ():
        if name != record.prediction:
            yield "Not ruled out", name
    for caution in record.cautions:
        yield "Caution", caution
