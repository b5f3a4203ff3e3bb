"""Stored results in the forms that a notebook's libraries take."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from patchlight.class_names import find_class
from patchlight.errors import InputError
from patchlight.features.feature_set import FeatureSet
from patchlight.features.slide_files import opened_slide
from patchlight.heatmaps.paint import resampled, slide_backdrop
from patchlight.heatmaps.scores import PatchScores
from patchlight.pipeline.arguments import AnyPath, as_path
from patchlight.pipeline.reading import located, slide_features, stored_scores
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import read_outcomes
from patchlight.tiling.overview import Overview, Window

if TYPE_CHECKING:
    from anndata import AnnData
    from matplotlib.axes import Axes

log = logging.getLogger(__name__)

PLOTTED_PX, SPATIAL_IMAGE_PX = 1600, 2000


def plot_heatmap(
    folder: AnyPath, slide: str, ax: "Axes | None" = None, *, output: str | None = None
) -> "Axes":
    """Draw a slide's heatmap on `ax`, or in a new figure. The axes count level-0 pixels.

    `output` is the class or biomarker to show, if not the one that the slide's PNG shows.
    """
    from patchlight.heatmaps.plot import draw_heatmap

    scores = stored_scores(folder, slide)
    shown = find_class(output, scores.classes, "output") if output else scores.drawn_class
    with opened_slide(read_outcomes(OutputFolder(as_path(folder)))[slide]) as pixels:
        backdrop = slide_backdrop(scores.overview, pixels, PLOTTED_PX)
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="compressed")[1]
    draw_heatmap(ax, scores, backdrop, shown)
    return ax


def to_anndata(
    source: AnyPath,
    slide: str | Sequence[str] | None = None,
    *,
    slide_mpp: float | None = None,
    footprint_px: int | None = None,
) -> "AnnData":
    """The patches of a slide, of several or of all, with any scores that the folder has of them.

    `obsm["spatial"]` holds the patches' middles in level-0 pixels, and `uns["spatial"]` each
    slide's picture, as scanpy and squidpy expect. The keywords are as for `read_features`.
    """
    try:
        import anndata
    except ImportError as error:
        raise InputError(
            "to_anndata needs the package anndata. Install it, or patchlight's extra 'notebook'."
        ) from error

    stored, folder = located(source, slide_mpp, footprint_px), OutputFolder(as_path(source))
    names = [slide] if isinstance(slide, str) else list(stored.files if slide is None else slide)
    if not names:
        raise InputError(f"There is no slide to read from {source}. {stored.why_unusable()}")
    if slide is None and len(stored.files) < len(stored.outcomes):
        log.warning(
            "Some slides have no usable features, and are left out.\n%s", stored.why_unusable()
        )
    parts = [_of_slide(stored, source, folder, name) for name in dict.fromkeys(names)]
    stored.only(names).origin()
    import pandas as pd

    obs = pd.concat([pd.DataFrame(part["obs"]) for part in parts], ignore_index=True)
    # Plain objects, because anndata does not write pandas's own kind of text by default.
    obs["slide"] = pd.Categorical(obs["slide"], pd.Index(list(dict.fromkeys(names)), dtype=object))
    obs.index = pd.Index(
        [f"{s}:{row}" for s, row in zip(obs["slide"], obs["patch"], strict=True)], dtype=object
    )
    features = np.concatenate([part["features"] for part in parts])
    var = pd.DataFrame(
        index=pd.Index([f"feature_{i}" for i in range(features.shape[1])], dtype=object)
    )
    data = anndata.AnnData(features, obs=obs, var=var)
    if all("middles" in part for part in parts):
        data.obsm["spatial"] = np.concatenate([part["middles"] for part in parts])
    if images := {part["obs"]["slide"]: part["image"] for part in parts if "image" in part}:
        data.uns["spatial"] = images
    return data


def _of_slide(
    stored: FeatureSet, source: AnyPath, folder: OutputFolder, slide: str
) -> dict[str, Any]:
    bag = slide_features(stored, source, slide)
    if not np.isfinite(bag.features).all():
        log.warning("The features of %s hold values that are not numbers.", slide)
    obs: dict[str, Any] = {"slide": slide, "patch": np.arange(len(bag.features))}
    part: dict[str, Any] = {"features": bag.features, "obs": obs}
    if bag.coords is None:
        return part
    obs |= dict(zip("xy", bag.coords.T, strict=True))
    part["middles"] = bag.coords + (bag.footprint_px or 0) / 2
    if bag.footprint_px:
        part["image"] = _spatial_image(stored.files[slide].overview(), bag.footprint_px)
    if folder.is_ours() and folder.scores(slide).exists():
        if not np.array_equal(
            (scores := PatchScores.load(folder.scores(slide))).coords, bag.coords
        ):
            raise InputError(
                f"The features of '{slide}' are no longer those that were scored. Run the command "
                f"that made {folder.root} again."
            )
        # A slash would part the name in an .h5ad file.
        obs |= {name.replace("/", "_"): values for name, values in scores.measurements().items()}
    return part


def _spatial_image(overview: Overview, footprint_px: int) -> dict[str, Any]:
    """In Visium's layout, whose picture starts at the canvas's corner and not at the bounds."""
    far_corner = np.add(overview.bounds[:2], overview.bounds[2:])
    step = max(overview.downsample, far_corner.max() / SPATIAL_IMAGE_PX)
    width, height = np.ceil(far_corner / step).astype(int).tolist()
    return {
        "images": {
            "hires": resampled(overview.pixels, overview, Window((0, 0), step, (width, height)))
        },
        "scalefactors": {
            "tissue_hires_scalef": 1 / step,
            "spot_diameter_fullres": float(footprint_px),
        },
    }
