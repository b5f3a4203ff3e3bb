"""Build bags the size of real slides, with small lesions, from a mosaic cohort's features.

    python -m benchmarks.make_large_bags EXTRACTED TRUTH OUT --slides 60 --seed 1

A mosaic slide has about 80 patches, an eighth of them tumour. A lymph node has thousands, and often
under 1% tumour. Here each slide is a square of patches; every other one holds one round lesion of
0.1% to 10% of its area. A patch is a blend of two real patches' features, which stands for a field
that shows some of each, as the encoder averages over the field. Each slide takes its normal tissue
from three mosaic slides and its tumour from one. Neighbours are alike, as in tissue, so smoothing
does not remove false alarms. The features are real and the slides are not.

Writes OUT/features/<slide>.h5 (`features`, `coords`, and each patch's tumour `share`, for scoring
only), OUT/labels.csv and OUT/truth/<slide>.geojson. A patch's footprint is 224 px.
"""

import argparse
import csv
import json
from pathlib import Path

import h5py
import numpy as np
import shapely
from scipy.spatial import KDTree
from shapely.geometry import mapping, shape

FOOTPRINT_PX = 224
LESION_SHARES = (0.001, 0.1)
PATCHES_PER_AREA = 16


def covered(coords: np.ndarray, side: int, region: shapely.Geometry) -> np.ndarray:
    boxes = shapely.box(*coords.T, *(coords + side).T)
    return shapely.area(shapely.intersection(boxes, region)) / side**2


def read_pools(extracted: Path, truth: Path) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Each mosaic slide's patches with no tumour, and those that are mostly tumour."""
    normal, tumour = [], []
    for path in sorted((extracted / "features").glob("*.h5")):
        marked = json.loads((truth / f"{path.stem}.geojson").read_text())["features"]
        region = shapely.union_all([shape(one["geometry"]) for one in marked])
        with h5py.File(path) as file:
            features, coords = file["features"][:].astype("f4"), file["coords"]
            share = covered(coords[:], coords.attrs["patch_size_level0"], region)
        normal.append(features[share == 0])
        if np.count_nonzero(share >= 0.6) >= 3:
            tumour.append(features[share >= 0.6])
    return normal, tumour


def tissue(pool: np.ndarray, coords: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Features for every place. Those of one small area are at least half the same real patch."""
    centres = coords[
        rng.choice(len(coords), max(1, len(coords) // PATCHES_PER_AREA), replace=False)
    ]
    area = KDTree(centres).query(coords)[1]
    first = pool[rng.integers(len(pool), size=len(centres))[area]]
    second = pool[rng.integers(len(pool), size=len(coords))]
    return first + rng.uniform(0, 0.5, (len(coords), 1)).astype("f4") * (second - first)


def write_bags(
    normal: list[np.ndarray],
    tumour: list[np.ndarray],
    out: Path,
    slides: int,
    side: int,
    width: int | None,
    seed: int,
) -> None:
    if width:
        # The same projection for every cohort, so that a model trained on one fits the others.
        basis = np.linalg.qr(np.random.default_rng(0).normal(size=(normal[0].shape[1], width)))[0]
        normal, tumour = ([one @ basis.astype("f4") for one in pool] for pool in (normal, tumour))
    rng = np.random.default_rng(seed)
    coords = np.argwhere(np.ones((side, side)))[:, ::-1] * FOOTPRINT_PX
    edge_px = side * FOOTPRINT_PX
    for folder in ("features", "truth"):
        (out / folder).mkdir(parents=True, exist_ok=True)
    rows = [["slide", "patient", "label", "lesion_share"]]
    for index in range(slides):
        name = f"{out.name}-{index:03d}"
        sources = rng.choice(len(normal), 3, replace=False)
        features = tissue(np.concatenate([normal[one] for one in sources]), coords, rng)
        share, marked = np.zeros(len(coords), "f4"), []
        if index % 2:
            radius = edge_px * np.sqrt(np.exp(rng.uniform(*np.log(LESION_SHARES))) / np.pi)
            lesion = shapely.Point(rng.uniform(radius, edge_px - radius, 2)).buffer(radius)
            share = covered(coords, FOOTPRINT_PX, lesion).astype("f4")
            cancer = tissue(tumour[rng.integers(len(tumour))], coords, rng)
            features += share[:, None] * (cancer - features)
            properties = {"objectType": "annotation", "classification": {"name": "tumor"}}
            marked = [{"type": "Feature", "geometry": mapping(lesion), "properties": properties}]
        with h5py.File(out / "features" / f"{name}.h5", "w") as file:
            file["features"], file["coords"], file["share"] = features, coords, share
        collection = {"type": "FeatureCollection", "features": marked}
        (out / "truth" / f"{name}.geojson").write_text(json.dumps(collection))
        rows.append([name, f"case-{name}", "tumor" if marked else "normal", f"{share.mean():.5f}"])
    with (out / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("extracted", type=Path, help="output folder of a mosaic cohort")
    parser.add_argument("truth", type=Path, help="that cohort's truth folder")
    parser.add_argument("out", type=Path)
    parser.add_argument("--slides", type=int, default=100)
    parser.add_argument("--side", type=int, default=64, help="patches along a slide's edge")
    parser.add_argument("--width", type=int, help="project the features to this many, for speed")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    pools = read_pools(args.extracted, args.truth)
    write_bags(*pools, args.out, args.slides, args.side, args.width, args.seed)


if __name__ == "__main__":
    main()
