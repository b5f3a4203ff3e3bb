"""Build pyramidal slides with known tumour regions out of real H&E tiles.

    python -m benchmarks.make_cohort TILES OUT --slides 40 --seed 1

Writes OUT/slides/, OUT/labels.csv and OUT/truth/<slide>.geojson (QuPath annotations in level-0
pixels). Scanner and pen marks are independent of the label. Tiles recur between the slides of
one cohort, so cross-validation inside it is optimistic: quote the external cohort, whose tiles
come from other patients. --other-lab gives the same slides, each with a simulated stain, tone curve
and focus of its own.
"""

import argparse
import csv
import json
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image, ImageDraw, ImageFilter

CELL_PX = 150
CELL_MPP = 0.495
COLUMNS, ROWS = 19, 14
REGIONS = 8
GLASS = 243
INKS = [(20, 130, 100), (30, 70, 170), (25, 25, 30)]
# Optical densities of haematoxylin and eosin (Ruifrok and Johnston 2001), and what is left over.
STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [-0.33, -0.08, 0.94]])


def draw_regions(rng: np.random.Generator) -> np.ndarray:
    """Give each cell a region number, or -1 for glass."""
    y, x = np.mgrid[:ROWS, :COLUMNS] + 0.5
    u, v = 2 * x / COLUMNS - 1, 2 * y / ROWS - 1
    outline = 0.85 + 0.08 * np.sin(3 * np.arctan2(v, u) + rng.uniform(0, 2 * np.pi))
    tissue = np.hypot(u, v) < outline
    cells = np.argwhere(tissue) + 0.5
    centres = cells[rng.choice(len(cells), REGIONS, replace=False)]
    nearest = np.argmin([np.hypot(y - cy, x - cx) for cy, cx in centres], axis=0)
    return np.where(tissue, nearest, -1)


def rasterise(
    tiles: dict[str, list[Path]], positive: bool, rng: np.random.Generator
) -> tuple[Image.Image, np.ndarray]:
    """Return the picture of one slide and which of its cells are tumour."""
    regions = draw_regions(rng)
    kinds = list(rng.choice([kind for kind in tiles if kind != "tumor"], REGIONS))
    tumour = np.zeros_like(regions, dtype=bool)
    if positive:
        sizes = np.bincount(regions[regions >= 0], minlength=REGIONS)
        chosen = rng.choice(np.flatnonzero(sizes >= 8))
        kinds[chosen] = "tumor"
        tumour = regions == chosen
    glass = rng.normal(GLASS, 1.5, (ROWS * CELL_PX, COLUMNS * CELL_PX, 1)).clip(0, 255)
    picture = Image.fromarray(glass.astype(np.uint8).repeat(3, axis=2))
    for row, column in np.argwhere(regions >= 0):
        pool = tiles[kinds[regions[row, column]]]
        with Image.open(pool[rng.integers(len(pool))]) as tile:
            turned = tile.convert("RGB").rotate(90 * int(rng.integers(4)))
        picture.paste(turned, (column * CELL_PX, row * CELL_PX))
    if rng.random() < 0.3:
        start = rng.uniform(0, 360)
        box = (20, 20, picture.width - 20, picture.height - 20)
        ImageDraw.Draw(picture).arc(box, start, start + 80, INKS[rng.integers(len(INKS))], 130)
    return picture, tumour


def restain(picture: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Change each dye's strength and hue, the scanner's tone curve and its focus. Glass stays."""
    density = -np.log(np.maximum(np.asarray(picture, np.float32), 1) / GLASS)
    dyes = STAINS + np.vstack([rng.normal(0, 0.08, (2, 3)), np.zeros(3)])
    strengths = np.append(np.exp(rng.uniform(np.log(0.45), np.log(1.5), 2)), 1)
    mixing = np.linalg.inv(STAINS) @ (strengths[:, None] * dyes) * rng.uniform(0.8, 1.2)
    pixels = GLASS * np.exp(-density @ mixing.astype(np.float32))
    restained = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    return restained.filter(ImageFilter.GaussianBlur(rng.uniform(0, 1)))


def write_slide(picture: Image.Image, stem: Path, scale: int) -> None:
    """Write an Aperio-style 20x SVS (scale 1) or a generic 40x YCbCr TIFF (scale 2)."""
    if scale == 1:
        path = stem.with_suffix(".svs")
        options = {
            "tile": (240, 240),
            "compressionargs": {"level": 80, "outcolorspace": "rgb"},
            "subsampling": (1, 1),
            "description": f"Aperio Image Library v12\n|AppMag = 20|MPP = {CELL_MPP}",
        }
    else:
        path = stem.with_suffix(".tiff")
        picture = picture.resize((picture.width * 2, picture.height * 2), Image.Resampling.BICUBIC)
        options = {"tile": (256, 256), "compressionargs": {"level": 80}}
    with tifffile.TiffWriter(path) as tiff:
        for downsample in (1, 4, 16):
            pixels_per_cm = 1e4 * scale / CELL_MPP / downsample
            tiff.write(
                np.asarray(picture.reduce(downsample)),
                compression="jpeg",
                photometric="rgb",
                metadata=None,
                subfiletype=int(scale == 2 and downsample > 1),
                resolution=(pixels_per_cm, pixels_per_cm),
                resolutionunit="CENTIMETER",
                **options,
            )


def write_truth(tumour: np.ndarray, path: Path, scale: int) -> None:
    """Write one square annotation for each tumour cell."""
    side = CELL_PX * scale
    features = []
    for y, x in (np.argwhere(tumour) * side).tolist():
        ring = [[x, y], [x + side, y], [x + side, y + side], [x, y + side], [x, y]]
        features.append(
            {
                "type": "Feature",
                "geometry": {"type": "Polygon", "coordinates": [ring]},
                "properties": {
                    "objectType": "annotation",
                    "classification": {"name": "tumor", "color": [200, 0, 0]},
                },
            }
        )
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tiles", type=Path, help="folder with one subfolder per tissue kind")
    parser.add_argument("out", type=Path)
    parser.add_argument("--slides", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--other-lab", action="store_true")
    args = parser.parse_args()

    tiles = {kind.name: sorted(kind.iterdir()) for kind in sorted(args.tiles.iterdir())}
    rng = np.random.default_rng(args.seed)
    for folder in ("slides", "truth"):
        (args.out / folder).mkdir(parents=True, exist_ok=True)
    with (args.out / "labels.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["slide", "patient", "label", "scanner"])
        for index in range(args.slides):
            name = f"{args.tiles.name}-{index:03d}"
            positive, scale = index % 2 == 1, 1 + index // 2 % 2
            picture, tumour = rasterise(tiles, positive, rng)
            if args.other_lab:
                picture = restain(picture, np.random.default_rng([args.seed, index]))
            write_slide(picture, args.out / "slides" / name, scale)
            write_truth(tumour, args.out / "truth" / f"{name}.geojson", scale)
            table.writerow(
                [name, f"case-{name}", "tumor" if positive else "normal", f"{20 * scale}x"]
            )


if __name__ == "__main__":
    main()
