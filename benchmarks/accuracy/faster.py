"""What each faster setting of the default encoder costs in accuracy."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.metrics import average_precision_score, roc_auc_score

import patchlight
from benchmarks.accuracy import ocelot
from benchmarks.accuracy.data import mosaic_cohort
from benchmarks.common import WORK, column, data_folder, print_table, remembered
from patchlight.encoding.encoder import cosines
from patchlight.features.cache import FeatureFile
from patchlight.folds import assign_folds
from patchlight.models import Bag, ModelSpec, score_bags, train_fold
from patchlight.tiling.annotations import is_annotated, read_annotations

COARSE: dict[str, Any] = {"mpp": 1.0, "patch_size": 112}
SETTINGS: dict[str, dict[str, Any]] = {
    "float32": {},
    "int8": {"precision": "int8"},
    "coarse": COARSE,
}
SEEDS, FOLDS = 3, 3
MOSAIC_SLIDES = {"train": 30, "external": 20}


def slides_of(cohort: str) -> tuple[list[Path], pd.DataFrame]:
    """Its folders, and its table with the `group` that no fold may split."""
    if cohort == "mosaics":
        folders = [mosaic_cohort(name) for name in MOSAIC_SLIDES]
        tables = (
            pd.read_csv(folder / "labels.csv").assign(group=folder.name) for folder in folders
        )
        return folders, pd.concat(map(pd.DataFrame.head, tables, MOSAIC_SLIDES.values()))
    table = pd.read_csv(data_folder() / cohort / "labels.csv", dtype={"site": str})
    return [data_folder() / cohort], table.assign(group=table.get("site", table.patient))


def extracted(cohort: str, setting: str) -> list[FeatureFile]:
    (folders, table), out = slides_of(cohort), WORK / "faster" / f"{cohort} {setting}"
    if (cohort, setting) == ("ocelot", "float32"):
        out = ocelot.extracted()
    paths = [out / "features" / f"{slide}.h5" for slide in table.slide]
    for folder in [] if all(map(Path.exists, paths)) else folders:
        slides = folder / ("slides" if cohort == "mosaics" else "images")
        rows = table[table.slide.isin([path.stem for path in slides.iterdir()])]
        patchlight.extract(
            slides, labels=rows, only_listed=True, out=out, workers=1, **SETTINGS[setting]
        )
    return list(map(FeatureFile.open, paths))


def patch_truth(cohort: str, file: FeatureFile) -> NDArray:
    """1 for a patch of cancer, 0 for another, and NaN where that is not known."""
    slide, layout = file.path.stem, file.layout()
    if cohort == "ocelot":
        shares = ocelot.shares_in(slide, layout.coords, layout.footprint_px)
        return np.where(np.isnan(shares), np.nan, shares >= 0.5)
    paths = (folder / "truth" / f"{slide}.geojson" for folder in slides_of(cohort)[0])
    path = next(filter(Path.exists, paths), None)
    regions = read_annotations(path, file.overview().canvas).regions if path else []
    return is_annotated(regions, layout.coords, layout.footprint_px).astype(float)


def measure(cohort: str, setting: str, seed: int) -> dict[str, float]:
    """Out of fold, or for the mosaics on the external patients. It is `train`'s default model."""
    table, files = slides_of(cohort)[1], extracted(cohort, setting)
    bags = np.fromiter((Bag(file[:]) for file in files), object)
    labels = table.label.isin(["cancer", "malignant", "tumor"]).to_numpy(int)
    folds = assign_folds(table.group.tolist(), labels.tolist(), FOLDS, seed)
    tests = [folds == fold for fold in range(FOLDS)]
    slides, patches, truth = [], [], []
    for is_test in [(table.group == "external").to_numpy()] if cohort == "mosaics" else tests:
        model = train_fold(
            ModelSpec("conjunctive", files[0].shape[1:], 2), list(bags[~is_test]), labels[~is_test],
            background=0, groups=table.patient[~is_test].tolist(), seed=seed,
        ).model  # fmt: skip
        scores = score_bags(model, list(bags[is_test]))
        slides.append(roc_auc_score(labels[is_test], [bag.bag_logits[1] for bag in scores]))
        patches += [bag.instance_logits[:, 1] for bag in scores]
        truth += [patch_truth(cohort, files[row]) for row in np.flatnonzero(is_test)]
    known = pd.DataFrame({"truth": np.concatenate(truth), "p": np.concatenate(patches)}).dropna()
    return {"AUROC": np.mean(slides), "AP": average_precision_score(known.truth, known.p)}


def likeness(cohort: str, setting: str) -> str:
    """Of the patches' features to those in float32: the mean cosine, and the lowest."""
    if "precision" not in SETTINGS[setting]:
        return ""
    pairs = zip(extracted(cohort, setting), extracted(cohort, "float32"), strict=True)
    found = np.concatenate([cosines(ours[:], theirs[:]) for ours, theirs in pairs])
    return f"{found.mean():.4f} ({found.min():.3f})"


def main() -> None:
    for cohort in sys.argv[1:] or ("ocelot", "glas", "mosaics"):
        rows = []
        for setting in SETTINGS:
            seeded: Callable[[int], dict] = partial(measure, cohort, setting)
            runs = [
                remembered(f"faster/{cohort} {setting} {seed}", partial(seeded, seed))
                for seed in range(SEEDS)
            ]
            figures = (column(runs, name) for name in ("AUROC", "AP"))
            rows.append([setting, *figures, likeness(cohort, setting)])
        print_table([cohort, "Slide AUROC", "Patch AP", "Cosine (lowest)"], rows)


if __name__ == "__main__":
    main()
