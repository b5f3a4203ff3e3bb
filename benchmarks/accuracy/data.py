"""The pathology data sets as bags."""

import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image

import patchlight
from benchmarks.accuracy.bag_sets import BagSet
from benchmarks.common import WORK, data_folder
from patchlight.atomic import atomic
from patchlight.concurrency import available_cpus
from patchlight.encoding.catalog import DEFAULT_ENCODER
from patchlight.encoding.load import load_encoder
from patchlight.features.cache import FeatureFile
from patchlight.models import Bag
from patchlight.tiling.annotations import ANNOTATED_SHARE, is_annotated, read_annotations

RESNET18 = "resnet18.a1_in1k"
DEVELOPMENT_FOLDS = 3
NUCLEUS_PX, ENLARGED_PX = 27, 64
# Folder of tiles, slides, seed.
MOSAICS = {
    "train": ("train", 60, 0),
    "external": ("external", 40, 1),
    "other-lab": ("external", 40, 1),
}


def mosaic_cohort(name: str) -> Path:
    """A folder with slides/, truth/ and labels.csv."""
    folder = WORK / "mosaic" / name
    if not folder.exists():
        source, slides, seed = MOSAICS[name]
        tiles = data_folder() / "tiles" / source
        _generate(
            "make_cohort", [tiles], folder, slides=slides, seed=seed, other_lab=name == "other-lab"
        )
    return folder


def mosaic_features(name: str, encoder: str, stain: str = "none", views: int = 0) -> Path:
    options = ("" if stain == "none" else f"-{stain}") + (f"-{views}" if views else "")
    out = WORK / "features" / f"{encoder}-{name}{options}"
    settings = {"encoder": encoder, "stain": stain, "views": views}
    patchlight.extract(mosaic_cohort(name) / "slides", out=out, **settings)
    return out


def large_bags(name: str, slides: int, side: int, width: int | None, stain: str = "none") -> Path:
    """A folder with features/, truth/ and labels.csv, made from a mosaic's default features."""
    folder = (
        WORK
        / "large"
        / f"{slides}-{side}-{width}"
        / (name if stain == "none" else f"{name}-{stain}")
    )
    if not folder.exists():
        sources = [mosaic_features(name, DEFAULT_ENCODER, stain), mosaic_cohort(name) / "truth"]
        options = {"slides": slides, "side": side, "seed": MOSAICS[name][2]}
        _generate("make_large_bags", sources, folder, **options, width=width or 0)
    return folder


def _generate(script: str, sources: list[Path], folder: Path, **options: int) -> None:
    """A generator may name slides after its folder, so that has its name from the start."""
    flags = [f"--{name}={value}" for name, value in options.items() if name != "other_lab"]
    flags += ["--other-lab"] if options.get("other_lab") else []
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        unfinished = Path(scratch, folder.name)
        command = [sys.executable, "-m", f"benchmarks.{script}", *sources, unfinished, *flags]
        subprocess.run(command, check=True)
        unfinished.rename(folder)


@cache
def mosaic_bags(name: str, views: int = 0) -> BagSet:
    cohort = mosaic_cohort(name)
    features = mosaic_features(name, DEFAULT_ENCODER, views=views) / "features"
    table = pd.read_csv(cohort / "labels.csv")
    bags, truth = [], []
    for slide in table.slide:
        file = FeatureFile.open(features / f"{slide}.h5")
        regions = read_annotations(
            cohort / "truth" / f"{slide}.geojson", file.overview().canvas
        ).regions
        bags.append(Bag(file[:], views=np.split(file.views[:], views) if views else ()))
        truth.append(is_annotated(regions, file.layout().coords, file.info.footprint_px))
    return BagSet(bags, (table.label == "tumor").to_numpy(np.int64), truth)


def read_large_bags(folder: Path) -> BagSet:
    table = pd.read_csv(folder / "labels.csv")
    bags, truth = [], []
    for slide in table.slide:
        with h5py.File(folder / "features" / f"{slide}.h5") as file:
            bags.append(Bag(file["features"][:]))
            truth.append(file["share"][:] >= ANNOTATED_SHARE)
    return BagSet(bags, (table.label == "tumor").to_numpy(np.int64), truth)


@cache
def colon_bags(frozen: bool) -> BagSet:
    """The patch around each nucleus: as ResNet-18 features if `frozen`, otherwise as pixels."""
    folder = data_folder() / "colon"
    nuclei = pd.read_csv(folder / "nuclei.csv").sort_values("image", kind="stable")
    labels = pd.read_csv(folder / "labels.csv", keep_default_na=False).set_index("slide").label
    patches = np.concatenate(
        [_nuclei(folder / "images" / f"{name}.jpg", rows) for name, rows in nuclei.groupby("image")]
    )
    instances = _nucleus_features(patches) if frozen else patches.transpose(0, 3, 1, 2)
    is_positive = labels[nuclei.image.unique()] == "epithelial"
    truth = nuclei["class"] == "epithelial"
    return BagSet.grouped(
        instances, *(cells.to_numpy() for cells in (nuclei.image, is_positive, truth))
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
        enlarged = np.stack([Image.fromarray(patch).resize(size) for patch in patches])
        encoder = load_encoder(RESNET18, ENLARGED_PX, "cpu", available_cpus())
        with atomic(path) as private, private.open("wb") as file:
            np.save(file, np.concatenate(list(encoder.encode([enlarged]))))
    return np.load(path)
