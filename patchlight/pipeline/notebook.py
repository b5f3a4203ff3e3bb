"""Stored results in the forms that a notebook's libraries take."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from patchlight.class_names import find_class
from patchlight.errors import InputError
from patchlight.export_table import FIGURE_DPI
from patchlight.features.feature_set import FeatureSet
from patchlight.heatmaps.raster import resampled
from patchlight.heatmaps.scores import PatchScores
from patchlight.heatmaps.style import OPACITY
from patchlight.pipeline.arguments import AnyPath, as_path
from patchlight.pipeline.reading import Prediction, located, scored_slide, slide_features
from patchlight.store.folder import OutputFolder
from patchlight.tiling.overview import Overview, Window

if TYPE_CHECKING:
    from anndata import AnnData
    from matplotlib.axes import Axes
    from matplotlib.colors import Colormap

log = logging.getLogger(__name__)

NEW_FIGURE_INCHES = (6.4, 6.0)
# The longer side of the slide's picture in an AnnData object.
SPATIAL_IMAGE_PX = 2000


@dataclass(frozen=True)
class _SlidePart:
    """One slide's part of an AnnData object.

    Attributes:
        obs: The columns of its patches.
        centres: The patches' centres in level-0 pixels, if their positions are known.
        image: The slide's entry in `uns["spatial"]`, if the patches' side is known too.
    """

    slide: str
    features: NDArray
    obs: dict[str, Any]
    centres: NDArray | None = None
    image: dict[str, Any] | None = None


def plot_heatmap(
    folder: AnyPath | Prediction,
    slide: str | None = None,
    ax: "Axes | None" = None,
    *,
    output: str | None = None,
    region: Sequence[float] | str | None = None,
    cmap: "str | Colormap | None" = None,
    annotations: AnyPath | None = None,
    annotation_value: Sequence[str] = (),
    opacity: float = OPACITY,
    dpi: float = FIGURE_DPI,
) -> "Axes":
    """Draw a slide's heatmap on `ax`, or in a new figure. The axes count level-0 pixels.

    Args:
        folder: An output folder, or what `Model.predict` gave for a slide.
        slide: The name of a slide in that folder.
        output: The class or biomarker to show, if not the one that the slide's PNG shows.
        region: The x, y, width and height of the part to show, in level-0 pixels.
        cmap: A matplotlib colour map, or its name.
        annotations: Outlines or masks, by slide, to draw over the map.
        annotation_value: What the values of masks mean, as in ["2=cancer"].
        opacity: The opacity of the colours, from 0 to 1.
        dpi: The tissue is read finely enough to print the axes at this resolution.
    """
    from patchlight.heatmaps.figure import FigureStyle, name_figure
    from patchlight.pipeline.exporting.figures import Figures, TrueOutlines

    style = FigureStyle.of(region, cmap, dpi, opacity)
    scores, outcome = scored_slide(folder, slide)
    shown = find_class(output, scores.classes, "output") if output else scores.drawn_class
    stored = None if isinstance(folder, Prediction) else OutputFolder(as_path(folder))
    figures = Figures(style, TrueOutlines.find(annotations, annotation_value, stored))
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(figsize=NEW_FIGURE_INCHES, layout="compressed")
    figures.plot(ax, scores, outcome, shown)
    name_figure(ax, scores, shown)
    return ax


def to_anndata(
    source: AnyPath,
    slide: str | Sequence[str] | None = None,
    *,
    slide_mpp: float | None = None,
    footprint_px: int | None = None,
) -> "AnnData":
    """The patches of a slide, of several or of all, with any scores that the folder has of them.

    `obsm["spatial"]` holds the patches' centres in level-0 pixels, and `uns["spatial"]` each
    slide's picture, as scanpy and squidpy expect. The keywords are as for `read_features`.
    """
    try:
        import anndata
    except ImportError as error:
        raise InputError(
            "to_anndata needs the package anndata. Install it, or patchlight's extra 'notebook'."
        ) from error

    import pandas as pd

    stored = located(source, slide_mpp, footprint_px)
    folder = OutputFolder(as_path(source))
    if slide is None:
        names = list(stored.files)
    elif isinstance(slide, str):
        names = [slide]
    else:
        names = list(dict.fromkeys(slide))
    if not names:
        raise InputError(f"There is no slide to read from {source}. {stored.why_unusable()}")
    if slide is None and len(stored.files) < len(stored.outcomes):
        log.warning(
            "Some slides have no usable features, and are left out.\n%s", stored.why_unusable()
        )
    parts = [_of_slide(stored, source, folder, name) for name in names]
    stored.only(names).origin()  # Raises InputError if the slides' features are not comparable.

    obs = pd.concat([pd.DataFrame(part.obs) for part in parts], ignore_index=True)
    # Plain objects, because anndata does not write pandas's own kind of text by default.
    obs["slide"] = pd.Categorical(obs["slide"], pd.Index(names, dtype=object))
    patch_ids = [f"{name}:{row}" for name, row in zip(obs["slide"], obs["patch"], strict=True)]
    obs.index = pd.Index(patch_ids, dtype=object)
    features = np.concatenate([part.features for part in parts])
    feature_ids = [f"feature_{index}" for index in range(features.shape[1])]
    var = pd.DataFrame(index=pd.Index(feature_ids, dtype=object))

    data = anndata.AnnData(features, obs=obs, var=var)
    centres = [part.centres for part in parts if part.centres is not None]
    if len(centres) == len(parts):
        data.obsm["spatial"] = np.concatenate(centres)
    images = {part.slide: part.image for part in parts if part.image is not None}
    if images:
        data.uns["spatial"] = images
    return data


def _of_slide(stored: FeatureSet, source: AnyPath, folder: OutputFolder, slide: str) -> _SlidePart:
    bag = slide_features(stored, source, slide)
    if not np.isfinite(bag.features).all():
        log.warning("The features of %s hold values that are not numbers.", slide)
    obs: dict[str, Any] = {"slide": slide, "patch": np.arange(len(bag.features))}
    if bag.coords is None:
        return _SlidePart(slide, bag.features, obs)

    obs["x"] = bag.coords[:, 0]
    obs["y"] = bag.coords[:, 1]
    centres = bag.coords + (bag.footprint_px or 0) / 2
    image = None
    if bag.footprint_px:
        image = _spatial_image(stored.files[slide].overview(), bag.footprint_px)
    if folder.is_ours() and folder.scores(slide).exists():
        scores = PatchScores.load(folder.scores(slide))
        if not np.array_equal(scores.coords, bag.coords):
            raise InputError(
                f"The features of '{slide}' are no longer those that were scored. Run the command "
                f"that made {folder.root} again."
            )
        # In an .h5ad file, a slash would split the name into a group and a member.
        obs |= {name.replace("/", "_"): values for name, values in scores.measurements().items()}
    return _SlidePart(slide, bag.features, obs, centres, image)


def _spatial_image(overview: Overview, footprint_px: int) -> dict[str, Any]:
    """A slide's picture in Visium's layout, which starts at level-0 pixel (0, 0)."""
    far_corner = np.add(overview.bounds[:2], overview.bounds[2:])
    step = max(overview.downsample, far_corner.max() / SPATIAL_IMAGE_PX)
    width, height = np.ceil(far_corner / step).astype(int).tolist()
    picture = resampled(overview.pixels, overview, Window((0, 0), step, (width, height)))
    return {
        "images": {"hires": picture},
        "scalefactors": {
            "tissue_hires_scalef": 1 / step,
            "spot_diameter_fullres": float(footprint_px),
        },
    }
