"""The picture for reviewing a slide's mask and grid."""

from pathlib import Path

from PIL import Image, ImageDraw

from patchlight.heatmaps.footer import Footer
from patchlight.tiling.glass import grown, shrunk
from patchlight.tiling.grid import Grid
from patchlight.tiling.overview import Overview
from patchlight.tiling.tissue import TissueMask

PATCH = (0, 70, 200)
TISSUE = (0, 170, 60)
INK = (255, 160, 0)
# Patches that are smaller than this in the picture are filled, and not outlined.
_SMALLEST_OUTLINED_PX = 5


def write_tissue_picture(
    slide: str, overview: Overview, mask: TissueMask, grid: Grid, path: Path
) -> None:
    pixels = overview.pixels.copy()
    for area, colour in ((mask.ink, INK), (mask.tissue, TISSUE)):
        edge = grown(area, 1) & ~shrunk(area, 1)
        pixels[edge] = colour
    picture = Image.fromarray(pixels)
    draw = ImageDraw.Draw(picture, "RGBA")
    is_outlined = grid.footprint_px / overview.downsample >= _SMALLEST_OUTLINED_PX
    for left, top, right, bottom in overview.boxes(grid.coords, grid.footprint_px).tolist():
        if is_outlined:
            draw.rectangle((left, top, right, bottom), outline=(*PATCH, 90))
        else:
            draw.rectangle((left, top, right - 1, bottom - 1), fill=(*PATCH, 45))

    tissue_mm2 = overview.area_mm2(mask.tissue)
    ink_mm2 = overview.area_mm2(mask.ink)
    footer = Footer(picture.width, overview.mpp, slide)
    footer.key(
        {
            f"{len(grid):,} patches of {grid.size_px * grid.mpp:.4g} µm": PATCH,
            f"tissue, {tissue_mm2:.2f} mm²": TISSUE,
            f"ink and dark artefacts, left out, {ink_mm2:.2f} mm²": INK,
        }
    )
    canvas = Image.new("RGB", (footer.canvas.width, picture.height + footer.canvas.height), "white")
    canvas.paste(picture)
    canvas.paste(footer.canvas, (0, picture.height))
    canvas.save(path, "JPEG", quality=85, subsampling=0)
