"""A heatmap as a fractional Segmentation, or as Parametric Maps where it is no probability."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import highdicom
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.sr.codedict import codes

from patchlight.dicom.names import short
from patchlight.dicom.series import GREEN, NO_UNITS, Series, own_code
from patchlight.dicom.source import Source
from patchlight.heatmaps.backdrop import TILE_PX
from patchlight.heatmaps.layers import Layer, main_layer
from patchlight.heatmaps.ome_tiff import LEAST_PATCH_PX
from patchlight.heatmaps.paint import paint
from patchlight.heatmaps.scores import PatchScores
from patchlight.store.slide_record import INTENDED_USE
from patchlight.tiling.overview import Window

# The pixels are stored uncompressed, which every archive takes. This bounds them, and memory.
MOST_PIXELS = 16_000_000
_LARGEST = np.iinfo(np.uint16).max
_NOMINAL_THICKNESS_MM = 0.004


def heatmaps(scores: PatchScores, source: Source, series: Series) -> Iterator[Dataset]:
    if (probabilities := scores.probabilities()) is not None:
        names = [name for name in scores.classes if name != scores.background]
        shown = names if scores.background else [scores.drawn_class]
        by_class = {name: probabilities[:, scores.classes.index(name)] for name in shown}
        yield _segmentation(by_class, _Raster(scores, source, len(shown)), series)
        return
    # Of two classes, each one's scores are the other's with their sign turned.
    is_pair = len(scores.classes) == 2 and not scores.scale
    layers = [main_layer(scores, c) for c in ([scores.drawn_class] if is_pair else scores.classes)]
    raster = _Raster(scores, source, 1)
    for index, layer in enumerate({layer.title: layer for layer in layers}.values()):
        yield _parametric_map(layer, raster, replace(series, index=index))


@dataclass(frozen=True)
class _Raster:
    """The grid of a slide's maps. It starts at the source's corner, where viewers expect it."""

    scores: PatchScores
    source: Source
    maps: int

    @cached_property
    def window(self) -> Window:
        footprint_px, (width, height) = self.scores.footprint_px, self.source.size_px
        step = 2 ** max(0, math.floor(math.log2(footprint_px / LEAST_PATCH_PX)))
        while self.maps * width * height > MOST_PIXELS * step**2 and 2 * step <= footprint_px:
            step *= 2
        return Window(self.source.corner_px, step, (-(-width // step), -(-height // step)))

    def painted(self, values: NDArray) -> NDArray[np.float32]:
        """Each patch's value on its tissue, and 0 elsewhere."""
        scores = self.scores
        pixels = paint(values, scores.coords, scores.footprint_px, self.window, _known)
        return np.multiply(pixels, scores.tissue.within(self.window), out=pixels)

    def keywords(self) -> dict[str, Any]:
        step, measures = self.window.downsample, self.source.measures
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


def _known(cells: NDArray) -> NDArray[np.float32]:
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
    pixels = np.stack([raster.painted(values) for values in probabilities.values()], axis=-1)
    made = highdicom.seg.Segmentation(
        pixel_array=pixels.clip(0, 1, out=pixels)[None],
        segmentation_type="FRACTIONAL",
        segment_descriptions=segments,
        omit_empty_frames=False,
        content_description=INTENDED_USE,
        **raster.keywords() | series.keywords(),
    )
    return _commented(series.settled(made), raster.scores)


def _parametric_map(layer: Layer, raster: _Raster, series: Series) -> Dataset:
    """Whole numbers with a slope, as archives serve no floating-point frames. Nothing is clipped.

    The window is the colour scale that all slides share.
    """
    shown = float(layer.cutoffs[-1])
    reach = max(shown, float(np.abs(layer.raw).max()))
    zero = _LARGEST // 2 if layer.is_signed else 0
    slope = reach / (_LARGEST - zero - 1)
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
    window = highdicom.VOILUTTransformation(zero or width // 2, max(width, 2))
    made = highdicom.pm.ParametricMap(
        pixel_array=np.rint(raster.painted(layer.raw / slope) + zero).astype(np.uint16)[None],
        contains_recognizable_visual_features=False,
        real_world_value_mappings=[mapping],
        voi_lut_transformations=[window],
        content_description=short(layer.title),
        **raster.keywords() | series.keywords(),
    )
    scale = f"{layer.title}: from {layer.ticks[0]} to {layer.ticks[-1]}."
    return _commented(series.settled(made), raster.scores, scale)


def _commented(made: Dataset, scores: PatchScores, *sentences: str) -> Dataset:
    made.PatientOrientation = None
    made.ImageComments = " ".join([INTENDED_USE, *sentences, *scores.summary.cautions])
    return made
