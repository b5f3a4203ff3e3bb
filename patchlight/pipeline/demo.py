"""`demo`: the whole pipeline on a synthetic cohort."""

import json
import logging
from pathlib import Path

import cv2
import numpy as np
import shapely
import tifffile
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from patchlight.atomic import atomic, write_text
from patchlight.concurrency import Progress, silent
from patchlight.pipeline.arguments import (
    AnyPath,
    stopping_on_disk_errors,
    writable_folder,
)
from patchlight.pipeline.evaluate import evaluate
from patchlight.pipeline.result import Result
from patchlight.pipeline.train import run
from patchlight.store.records import write_table

log = logging.getLogger(__name__)

DEMO_ENCODER = "resnet18.a1_in1k"
SLIDES = 24
WIDTH_PX = 2464
HEIGHT_PX = 1792
MPP = 0.5

GLASS = (244, 243, 245)
STROMA = (232, 170, 200)
FIBRE = (214, 136, 178)
CYTOPLASM = (205, 140, 190)
LUMEN = (240, 226, 238)
NUCLEUS = (88, 48, 128)
TUMOUR = (176, 116, 178)


@stopping_on_disk_errors()
def demo(*, out: AnyPath = "patchlight-demo", progress: Progress = silent) -> Result:
    """Run the whole pipeline on a small synthetic cohort.

    Args:
        out: The output folder.
    """
    folder = writable_folder(out)
    cohort = folder.root / "synthetic"
    log.info("The slides are synthetic: drawn to look like H&E, so the figures prove nothing.")
    draw_cohort(cohort, progress)
    labels = cohort / "labels.csv"
    result = run(cohort / "slides", labels=labels, out=out, encoder=DEMO_ENCODER, progress=progress)
    if result.failed:
        return result
    return evaluate(out, labels=labels, annotations=cohort / "annotations", progress=progress)


def draw_cohort(folder: Path, progress: Progress) -> None:
    """Write slides/, annotations/ and labels.csv. Every second slide has a tumour."""
    rows = []
    for index in range(SLIDES):
        name = f"synthetic-{index:02d}"
        has_tumour = index % 2 == 1
        label = "tumor" if has_tumour else "normal"
        rows.append({"slide": name, "patient": f"p{index}", "label": label})
        path = folder / "slides" / f"{name}.tiff"
        if not path.exists():
            pixels, tumour = _draw_slide(np.random.default_rng(index), has_tumour)
            _write_annotation(tumour, folder / "annotations" / f"{name}.geojson")
            with atomic(path) as private:
                _write_pyramid(pixels, private)
        progress("Drawing slides", index + 1, SLIDES)
    write_table(folder / "labels.csv", list(rows[0]), rows)


def _draw_slide(rng: np.random.Generator, has_tumour: bool) -> tuple[NDArray, shapely.Polygon]:
    """The pixels of a slide, and the outline of its tumour, which may be empty."""
    size = np.array([WIDTH_PX, HEIGHT_PX])
    tissue = _blob(rng, size / 2, size * 0.41)
    tumour = shapely.Polygon()
    if has_tumour:
        tumour = _blob(rng, size * rng.uniform(0.37, 0.63, 2), rng.uniform(300, 400, 2))
    picture = Image.new("RGB", (WIDTH_PX, HEIGHT_PX), STROMA)
    draw = ImageDraw.Draw(picture)
    _draw_stroma(draw, rng)
    for centre in rng.uniform(0, size, (34, 2)):
        _draw_gland(draw, rng, centre)
    if has_tumour:
        draw.polygon(list(tumour.exterior.coords), TUMOUR)
        centres = rng.uniform(tumour.bounds[:2], tumour.bounds[2:], (1500, 2))
        _draw_nuclei(draw, rng, centres[shapely.contains_xy(tumour, centres)], (6, 13))
    outside = Image.new("L", picture.size, 255)
    ImageDraw.Draw(outside).polygon(list(tissue.exterior.coords), 0)
    stained = np.asarray(picture) * rng.uniform(0.95, 1.03, 3).astype(np.float32)
    stained += 7 * rng.standard_normal((HEIGHT_PX, WIDTH_PX, 1), np.float32)
    picture = Image.fromarray(cv2.GaussianBlur(stained, (5, 5), 1.0).clip(0, 255).astype(np.uint8))
    picture.paste(GLASS, mask=outside)
    return np.asarray(picture), tumour.intersection(tissue)


def _blob(rng: np.random.Generator, centre: NDArray, radii: NDArray) -> shapely.Polygon:
    """An ellipse with a wavy outline."""
    angles = np.linspace(0, 2 * np.pi, 120, endpoint=False)
    reach = 1 + sum(0.14 / k * np.sin(k * angles + rng.uniform(0, 7)) for k in (2, 3, 5))
    directions = np.column_stack([np.cos(angles), np.sin(angles)])
    return shapely.Polygon(centre + radii * (directions.T * reach).T)


def _draw_stroma(draw: ImageDraw.ImageDraw, rng: np.random.Generator) -> None:
    starts = rng.uniform(0, (WIDTH_PX, HEIGHT_PX), (7000, 2))
    angles = np.sin(starts @ rng.normal(0, 0.003, 2)) * 2 + rng.normal(0, 0.2, len(starts))
    steps = np.column_stack([np.cos(angles), np.sin(angles)])
    for index, (start, step) in enumerate(zip(starts, steps, strict=True)):
        if index % 7 == 0:
            draw.line([*start, *(start + 14 * step)], NUCLEUS, width=5)
        else:
            draw.line([*start, *(start + 60 * step)], FIBRE, width=3)


def _draw_gland(draw: ImageDraw.ImageDraw, rng: np.random.Generator, centre: NDArray) -> None:
    radii = rng.uniform(55, 95, 2)
    draw.ellipse([*(centre - radii), *(centre + radii)], CYTOPLASM)
    draw.ellipse([*(centre - 0.45 * radii), *(centre + 0.45 * radii)], LUMEN)
    angles = np.linspace(0, 2 * np.pi, 30, endpoint=False)
    ring = centre + 0.86 * radii * np.column_stack([np.cos(angles), np.sin(angles)])
    _draw_nuclei(draw, rng, ring, (4, 6))


def _draw_nuclei(
    draw: ImageDraw.ImageDraw, rng: np.random.Generator, centres: NDArray, radii_px: tuple[int, int]
) -> None:
    for centre in centres:
        radii = rng.uniform(*radii_px, 2)
        shade = rng.uniform(0.75, 1.3)
        colour = tuple(int(shade * channel) for channel in NUCLEUS)
        draw.ellipse([*(centre - radii), *(centre + radii)], colour)


def _write_annotation(tumour: shapely.Polygon, path: Path) -> None:
    properties = {
        "objectType": "annotation",
        "classification": {"name": "tumor", "color": [200, 0, 0]},
    }
    feature = {
        "type": "Feature",
        "geometry": shapely.geometry.mapping(tumour),
        "properties": properties,
    }
    features = [] if tumour.is_empty else [feature]
    write_text(path, json.dumps({"type": "FeatureCollection", "features": features}))


def _write_pyramid(pixels: NDArray, path: Path) -> None:
    with tifffile.TiffWriter(path) as tiff:
        for downsample in (1, 4, 16):
            pixels_per_cm = 1e4 / MPP / downsample
            tiff.write(
                np.asarray(Image.fromarray(pixels).reduce(downsample)),
                tile=(256, 256),
                compression="jpeg",
                photometric="rgb",
                subfiletype=int(downsample > 1),
                resolution=(pixels_per_cm, pixels_per_cm),
                resolutionunit="CENTIMETER",
                metadata=None,
            )
