"""The pathology data sets as bags."""

import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image

import patchlight
from benchmarks.accuracy.bag_sets import BagSet
from benchmarks.common import WORK, data_folder
from patchlight.atomic import atomic
from patchlight.concurrency import available_cpus
from patchlight.models import Bag
from patchlight.models.encoders.load import load_encoder
from patchlight.pipeline.features.cache import FeatureFile
from patchlight.tiling.annotations import is_annotated, read_annotations

RESNET18 = "resnet18.a1_in1k"
DEVELOPMENT_FOLDS = 3
NUCLEUS_PX, ENLARGED_PX = 27, 64
# Folder of tiles, patients, slides, seed. The last four are for tuning: a against b, c against d.
MOSAICS = {
    "train": ("train", ("",), 60, 0),
    "external": ("external", ("",), 40, 1),
    "a": ("train", ("p01", "p03"), 60, 11),
    "b": ("train", ("p05", "p08"), 60, 12),
    "c": ("train", ("p01", "p05"), 60, 13),
    "d": ("train", ("p03", "p08"), 60, 14),
}


def mosaic_cohort(name: str) -> Path:
    """A folder with slides/, truth/ and labels.csv."""
    folder = WORK / "mosaic" / name
    if not folder.exists():
        source, patients, slides, seed = MOSAICS[name]
        tiles = WORK / "tiles" / name
        for tile in (data_folder() / "tiles" / source).glob("*/*"):
            if tile.name.startswith(patients):
                (tiles / tile.parent.name).mkdir(parents=True, exist_ok=True)
                (tiles / tile.parent.name / tile.name).write_bytes(tile.read_bytes())
        maker = data_folder().parent / "tools" / "make_cohort.py"
        with atomic(folder) as private:
            options = [f"--slides={slides}", f"--seed={seed}"]
            subprocess.run([sys.executable, maker, tiles, private, *options], check=True)
    return folder


def mosaic_features(name: str, encoder: str) -> Path:
    out = WORK / "features" / f"{encoder}-{name}"
    patchlight.extract(mosaic_cohort(name) / "slides", out=out, encoder=encoder)
    return out


@cache
def mosaic_bags(name: str) -> BagSet:
    cohort, features = mosaic_cohort(name), mosaic_features(name, RESNET18) / "features"
    table = pd.read_csv(cohort / "labels.csv")
    bags, truth = [], []
    for slide in table.slide:
        file = FeatureFile.open(features / f"{slide}.h5")
        coords, side_px = file.layout().coords, file.info.footprint_px
        regions = read_annotations(cohort / "truth" / f"{slide}.geojson", file.overview().bounds)
        bags.append(Bag(file[:], coords / side_px))
        truth.append(is_annotated(regions, coords, side_px))
    return BagSet(bags, (table.label == "tumor").to_numpy(np.int64), truth)


@cache
def colon_bags(frozen: bool) -> BagSet:
    """The patch around each nucleus: as ResNet-18 features if `frozen`, otherwise as pixels."""
    folder = data_folder() / "colon"
    nuclei = pd.read_csv(folder / "nuclei.csv").sort_values("image", kind="stable")
    labels = pd.read_csv(folder / "labels.csv", keep_default_na=False).set_index("slide").label
    patches = np.concatenate(
        [_nuclei(folder / "images" / f"{name}.jpg", own) for name, own in nuclei.groupby("image")]
    )
    instances = _nucleus_features(patches) if frozen else patches.transpose(0, 3, 1, 2)
    is_positive = labels[nuclei.image.unique()] == "epithelial"
    truth = nuclei["class"] == "epithelial"
    return BagSet.grouped(
        instances, *(one.to_numpy() for one in (nuclei.image, is_positive, truth))
    )


@cache
def tcga_bags(organ: str) -> BagSet:
    """A bag for each patient."""
    table = pd.read_csv(data_folder() / "tcga" / f"{organ}.csv")
    arrays = np.load(data_folder() / "tcga" / f"{organ}.npz")
    _, labels = np.unique(table.groupby("case_id").label.first(), return_inverse=True)
    return BagSet.grouped(
        arrays["X"], pd.factorize(table.case_id, sort=True)[0][arrays["bag"]], labels
    )


def _nuclei(image: Path, nuclei: pd.DataFrame) -> NDArray[np.uint8]:
    margin = NUCLEUS_PX
    pixels = np.pad(Image.open(image), ((margin, margin), (margin, margin), (0, 0)), "reflect")
    corners = nuclei[["x", "y"]].to_numpy().round().astype(int) + margin - NUCLEUS_PX // 2
    return np.stack([pixels[y : y + NUCLEUS_PX, x : x + NUCLEUS_PX] for x, y in corners])


def _nucleus_features(patches: NDArray[np.uint8]) -> NDArray[np.float32]:
    path = WORK / "features" / "colon.npy"
    if not path.exists():
        size = (ENLARGED_PX, ENLARGED_PX)
        enlarged = np.stack([Image.fromarray(one).resize(size) for one in patches])
        encoder = load_encoder(RESNET18, ENLARGED_PX, "cpu", available_cpus())
        with atomic(path) as private, private.open("wb") as file:
            np.save(file, np.concatenate(list(encoder.encode([enlarged]))))
    return np.load(path)


def development_part(data: BagSet) -> NDArray[np.bool_]:
    """The only patients that were looked at in choosing the defaults: three of the five folds."""
    return data.folds(5) < DEVELOPMENT_FOLDS
