"""A figure of one slide, for `plot_heatmap` and for `export --to pdf` and `svg`.

This reads the pixels and the annotations that `heatmaps.figure` draws.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import shapely
from matplotlib.axes import Axes

from patchlight.atomic import atomic
from patchlight.cohort.slide_files import find_annotations
from patchlight.concurrency import available_cpus
from patchlight.errors import InputError, SlideError
from patchlight.features.slide_files import opened_slide, why_no_pixels
from patchlight.heatmaps.figure import (
    FigureStyle,
    draw_figure,
    figure_file,
    picture_px,
    window_over,
)
from patchlight.heatmaps.raster import MOST_READ_PIXELS, Backdrop, resampled
from patchlight.heatmaps.scores import PatchScores
from patchlight.heatmaps.style import LARGEST_PX
from patchlight.pipeline.arguments import AnyPath, as_path
from patchlight.store.config import resolve_settings
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome
from patchlight.store.scores import stored_ids
from patchlight.text import listing
from patchlight.tiling.annotations import is_predicted, mask_classes, unused_notes
from patchlight.tiling.label_masks import is_mask, read_regions
from patchlight.tiling.overview import Overview, Window
from patchlight.tiling.reader import Box
from patchlight.tiling.slide import stored_pixels

log = logging.getLogger(__name__)

# The stored overview can stand in for a slide's file if it is enlarged by no more than this.
MOST_ENLARGEMENT = 2.0
# The glass that a figure keeps around the tissue, as a share of the tissue's longer side.
MARGIN = 0.04
# A slide is shown whole if its tissue, with that margin, spans over this share of its area.
NEARLY_WHOLE = 0.7


@dataclass(frozen=True)
class TrueOutlines:
    """The annotation file of each slide that has one, and what the values of masks mean."""

    files: Mapping[str, Path] = field(default_factory=dict)
    values: Sequence[str] = ()

    @classmethod
    def find(
        cls,
        source: AnyPath | None,
        values: Sequence[str],
        folder: OutputFolder | None,
    ) -> "TrueOutlines":
        """Find the files as `evaluate` does. Without `values`, the folder's settings give them."""
        if source is None:
            if values:
                raise InputError("--annotation-value is for masks. Give them with --annotations.")
            return cls()
        given = {"annotation_value": values} if values else {}
        values = resolve_settings(given, folder=folder).annotation_value
        files = find_annotations(as_path(source), bool(values))
        slides = folder.scored_slides() if folder else []
        if slides and files.keys().isdisjoint(slides):
            raise InputError(
                f"No file in {source} is named after one of these slides. The files are for "
                f"{listing(sorted(files), 3)}, and the slides are {listing(slides, 3)}. Call each "
                "SLIDE.geojson, SLIDE.xml or SLIDE.png."
            )
        first = next(iter(files.values()))
        if is_mask(first) and not values:
            read_regions(first, values)  # This refuses the mask, and lists its values.
        return cls(files, values)

    def of(self, scores: PatchScores) -> dict[str, shapely.Geometry]:
        """The area of each annotated class. Ignored areas and a model's findings are no truth."""
        if scores.slide not in self.files:
            if self.files:
                log.warning("%s has no file among the annotations.", scores.slide)
            return {}
        drawn = read_regions(self.files[scores.slide], self.values, scores.overview.canvas)
        kept = drawn.without_ignored().only(lambda name: not is_predicted(name))
        for note in unused_notes([kept]):
            log.warning("%s: %s", scores.slide, note)
        # Every class of the masks is listed, so that it has one colour in all slides' figures.
        shapes: dict[str, list[shapely.Geometry]] = {name: [] for name in mask_classes(self.values)}
        for region in sorted(kept.regions, key=lambda region: region.name or ""):
            shapes.setdefault(region.name or "", []).append(region.shape)
        return {name: shapely.union_all(parts) for name, parts in shapes.items()}


@dataclass(frozen=True)
class Figures:
    """Makes figures in one style, with each slide's true outlines."""

    style: FigureStyle
    outlines: TrueOutlines

    def check_region(self, folder: OutputFolder, slides: Sequence[str]) -> None:
        """Refuse a region that is on none of these slides, with the first one's size."""
        refusals = []
        for slide in slides:
            if self.style.region and stored_ids(folder.scores(slide)):
                try:
                    _shown_box(PatchScores.load(folder.scores(slide)), self.style.region)
                except InputError as error:
                    refusals.append(error)
                else:
                    return
        if refusals:
            raise refusals[0]

    def write(self, path: Path, scores: PatchScores, outcome: Outcome) -> None:
        """Write the figure in the format that the path's suffix names."""
        with (
            atomic(path) as private,
            private.open("wb") as file,
            figure_file(file, path.suffix.removeprefix(".")) as axes,
        ):
            self.plot(axes, scores, outcome, scores.drawn_class)

    def plot(self, axes: Axes, scores: PatchScores, outcome: Outcome, output: str) -> None:
        """Read what the figure needs, and draw it on the axes."""
        style = self.style
        annotations = self.outlines.of(scores)
        box = _shown_box(scores, style.region or _around_tissue(scores, annotations))
        if style.region not in (None, box):
            shown = ",".join(map(str, box))
            log.warning("--region reaches beyond %s, so it is cut to %s.", scores.slide, shown)
        # A picture that is finer than the scan would show no more.
        size_px = min(picture_px(axes, box, style.dpi), max(box.width, box.height), LARGEST_PX)
        tissue = _tissue(
            scores, outcome, box, window_over(box, size_px), is_region=bool(style.region)
        )
        draw_figure(axes, scores, output, box, tissue, annotations, style)
        # A figure has no sentences, so its author is told what its caption may need to say.
        for caution in scores.summary.short_cautions:
            log.warning("For the caption of %s: %s", scores.slide, caution)


def _around_tissue(scores: PatchScores, annotations: Mapping[str, shapely.Geometry]) -> Box:
    """A box around the patches, the tissue that was not scored, and the annotations."""
    overview = scores.overview
    unscored = np.argwhere(scores.unscored)[:, ::-1] * overview.downsample + overview.origin_px
    annotated = shapely.get_coordinates(list(annotations.values()))
    points = np.vstack([scores.coords, scores.coords + scores.footprint_px, unscored, annotated])
    margin = MARGIN * np.ptp(points, axis=0).max()
    corner = points.min(axis=0) - margin
    size = np.ptp(points, axis=0) + 2 * margin
    box = _shown_box(scores, Box(*np.rint([*corner, *size]).astype(int).tolist()))
    whole = overview.bounds
    return whole if box.width * box.height > NEARLY_WHOLE * whole.width * whole.height else box


def _shown_box(scores: PatchScores, region: Box) -> Box:
    """The part of the region that is on the slide. Raises InputError if there is none."""
    bounds = scores.overview.bounds
    right = bounds.x + bounds.width
    bottom = bounds.y + bounds.height
    x = max(region.x, bounds.x)
    y = max(region.y, bounds.y)
    width = min(region.x + region.width, right) - x
    height = min(region.y + region.height, bottom) - y
    if min(width, height) < 1:
        raise InputError(
            f"--region lies outside {scores.slide}, whose x runs from {bounds.x} to {right} and y "
            f"from {bounds.y} to {bottom}. Give X,Y,W,H in level-0 pixels, as in lesions.csv."
        )
    return Box(x, y, width, height)


def _tissue(
    scores: PatchScores, outcome: Outcome, box: Box, window: Window, *, is_region: bool
) -> Backdrop:
    """The box from the slide's file or, where that will do, from the stored overview."""
    overview = scores.overview
    try:
        return _from_slide(outcome, box, window)
    except SlideError as error:
        is_blurred = overview.downsample > MOST_ENLARGEMENT * window.downsample
        # Another tool's features may never have had a slide. Their overview is blank.
        if is_blurred and is_region and box != overview.bounds and not overview.is_blank:
            raise SlideError(f"{error} Without it, this region would be blurred.") from error
        log.warning("%s: %s The figure shows its overview.", scores.slide, error)
        return _from_overview(overview, window)


def _from_slide(outcome: Outcome, box: Box, window: Window) -> Backdrop:
    with opened_slide(outcome, available_cpus()) as slide:
        if slide is None:
            raise SlideError(why_no_pixels(outcome))
        share = box.width * box.height / (slide.bounds.width * slide.bounds.height)
        if share * stored_pixels(slide, window.downsample) > MOST_READ_PIXELS:
            raise SlideError(
                "The slide has no level that is coarse enough to be read for this figure. Give a "
                "smaller --region, or a lower --dpi."
            )
        width, height = window.size_px
        step = window.downsample
        pixels = slide.read_region(
            box.x, box.y, round(width * step), round(height * step), mpp=slide.mpp * step
        )
    return Backdrop(pixels, window)


def _from_overview(overview: Overview, window: Window) -> Backdrop:
    """The overview's own pixels under the window."""
    width, height = np.multiply(window.size_px, window.downsample / overview.downsample)
    cut = Window(window.origin_px, overview.downsample, (math.ceil(width), math.ceil(height)))
    return Backdrop(resampled(overview.pixels, overview, cut), cut)
