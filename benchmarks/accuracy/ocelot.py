"""OCELOT: real fields from 26 hospital codes through `patchlight run`, from pixels to report."""

import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import patchlight
from benchmarks.common import WORK, column, data_folder, print_table, remembered
from benchmarks.make_large_bags import write_bags
from patchlight.heatmaps.raster import between_centres
from patchlight.tiling.overview import Window

BY_HOSPITAL: dict[str, Any] = {"site": "site", "folds_by_site": True}
NO_CANCER, CANCER = 1, 2
MASK_VALUES = ["1=normal", "2=cancer", "255=ignore"]
# Every fourth pixel in each direction is scored.
PIXELS = Window((0, 0), 4, (256, 256))
Figures = dict[str, float]


def fields() -> pd.DataFrame:
    return pd.read_csv(data_folder() / "ocelot" / "labels.csv", dtype={"site": str})


def extracted() -> Path:
    ocelot, out = data_folder() / "ocelot", WORK / "features" / "ocelot"
    if not (out / "slides.csv").exists():
        patchlight.extract(ocelot / "images", labels=ocelot / "labels.csv", out=out)
    return out


def features(slide: str) -> Any:
    return patchlight.read_features(extracted() / "features" / f"{slide}.h5")


def mask_path(slide: str) -> Path:
    return data_folder() / "ocelot" / "masks" / f"{slide}.png"


def cancer_shares(slide: str) -> NDArray[np.float64]:
    bag = features(slide)
    return shares_in(slide, bag.coords, bag.footprint_px)


def shares_in(slide: str, coords: NDArray, side: int) -> NDArray[np.float64]:
    """The share of each patch's known pixels that is cancer, or NaN if none is known."""
    mask = np.asarray(Image.open(mask_path(slide)))
    squares = [mask[max(y, 0) : y + side, max(x, 0) : x + side] for x, y in coords]
    cancer, other = np.transpose([[np.sum(s == CANCER), np.sum(s == NO_CANCER)] for s in squares])
    return cancer / np.where(cancer + other, cancer + other, np.nan)


def against_masks(maps: dict[str, NDArray]) -> Figures:
    """From each field's patch probabilities. A pixel that no patch covers is cold."""
    patches, pixels, errors, labels = [], [], [], fields().set_index("slide").label
    for slide, probabilities in maps.items():
        bag, mask = features(slide), np.asarray(Image.open(mask_path(slide)))[2::4, 2::4]
        patches.append(pd.DataFrame({"p": probabilities, "share": cancer_shares(slide)}))
        painted = between_centres(probabilities, bag.coords, bag.footprint_px, PIXELS)
        is_known = np.isin(mask, (NO_CANCER, CANCER))
        pixels.append((mask[is_known] == CANCER, np.nan_to_num(painted[is_known])))
        errors.append(abs(np.mean(pixels[-1][1] > 0.5) - pixels[-1][0].mean()))
    known = pd.concat(patches, keys=labels[list(maps)]).dropna().sort_index()
    is_cancer, at_pixels = map(np.concatenate, zip(*pixels, strict=True))
    return {
        "Patch AP": average_precision_score(known.share >= 0.5, known.p),
        "Dice": f1_score(known.share >= 0.5, known.p > 0.5),
        "Pixel AP": average_precision_score(is_cancer, at_pixels),
        "Pixel Dice": f1_score(is_cancer, at_pixels > 0.5),
        "Error of the share": float(np.mean(errors)),
        "Hot in cancer-free fields": (known.p["normal"] > 0.5).mean(),
    }


def trained(name: str, seed: int, **settings: Any) -> Figures:
    out = WORK / "runs" / f"ocelot {name} {seed}"
    metrics = patchlight.train(
        extracted(), labels=fields(), out=out, seed=seed, workers=1, heatmaps="none", **settings
    ).metrics
    maps = {s: np.array(patchlight.read_scores(out, s)["p_cancer"]) for s in fields().slide}
    return {
        **against_masks(maps),
        "Slide AUROC": metrics["slide"]["auroc"],
        "Mean pooling": metrics["mean_pooling_baseline"]["slide"]["auroc"],
        "Alarm in cancer-free fields": metrics["map_check"]["background"]["with_findings"],
        "Alarm in the others": metrics["map_check"]["others"]["with_findings"],
    }


def marked(seed: int) -> Figures:
    """With the masks of twenty cancer fields, chosen at random."""
    marks = WORK / "runs" / f"ocelot masks {seed}"
    marks.mkdir(parents=True, exist_ok=True)
    for slide in fields().query("label == 'cancer'").slide.sample(20, random_state=seed):
        shutil.copy(mask_path(slide), marks)
    return trained("marked", seed, annotations=marks, annotation_value=MASK_VALUES, **BY_HOSPITAL)


def with_patch_labels(seed: int) -> Figures:
    """A logistic regression on every training patch's true label, in the folds by hospital."""
    table, maps = pd.read_csv(WORK / "runs" / f"ocelot by hospital {seed}" / "predictions.csv"), {}
    bags = {slide: (features(slide).features, cancer_shares(slide)) for slide in table.slide}
    for fold, tested in table.groupby("fold"):
        training = (bags[slide] for slide in table.slide[table.fold != fold])
        patches, shares = map(np.concatenate, zip(*training, strict=True))
        model = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=1000))
        model.fit(patches[~np.isnan(shares)], shares[~np.isnan(shares)] >= 0.5)
        maps |= {slide: model.predict_proba(bags[slide][0])[:, 1] for slide in tested.slide}
    return against_masks(maps)


def hospitals_apart(seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The fields of two thirds of the hospital codes, and those of the others."""
    table = fields()
    apart = table.site.isin(table.site.drop_duplicates().sample(frac=1 / 3, random_state=seed))
    return table[~apart], table[apart]


def large_cohorts(seed: int) -> tuple[Path, Path]:
    """Bags of 4,096 of these patches with small lesions: 100 bags, and 60 from other hospitals."""
    folder = WORK / "large" / f"ocelot-{seed}"
    for name, table, slides in zip(("a", "b"), hospitals_apart(seed), (100, 60), strict=True):
        if (folder / name / "labels.csv").exists():
            continue
        bags = [(features(s).features.astype("f4"), cancer_shares(s)) for s in table.slide]
        normal = [patches[shares == 0] for patches, shares in bags if np.any(shares == 0)]
        tumour = [patches[shares >= 0.6] for patches, shares in bags if np.sum(shares >= 0.6) >= 3]
        write_bags(normal, tumour, folder / name, slides, 64, 256, seed)
    return folder / "a", folder / "b"


STUDIES: dict[str, tuple[Callable[[int], Figures], int]] = {
    "by hospital": (partial(trained, "by hospital", **BY_HOSPITAL), 3),
    "patch labels": (with_patch_labels, 3),
    "20 masks": (marked, 2),
    "by patient": (partial(trained, "by patient"), 1),
}


def main() -> None:
    for name in sys.argv[1:] or STUDIES:
        measure, seeds = STUDIES[name]
        runs = [remembered(f"ocelot/{name} {s}", partial(measure, s)) for s in range(seeds)]
        print_table(["", *runs[0]], [[name, *(column(runs, figure) for figure in runs[0])]])


if __name__ == "__main__":
    main()
