"""How much better a map gets from a few annotated slides, on GlaS and on mosaics."""

import json
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import patchlight
from benchmarks.accuracy import glas
from benchmarks.accuracy.data import RESNET18, mosaic_cohort, mosaic_features
from benchmarks.accuracy.figures import map_figures
from benchmarks.common import WORK, column, data_folder, print_table, remembered
from patchlight.atomic import write_text
from patchlight.tiling.annotations import is_annotated, read_annotations

SEEDS = 2
# How many positive slides are annotated, and whether their other tissue is annotated as normal.
RUNS = ((0, True), (5, True), (20, True), (5, False))


@dataclass(frozen=True)
class Cohort:
    """`folder` has labels.csv and truth/, and `features` is an output folder."""

    folder: Path
    features: Path

    def outlines(self, slide: str) -> list:
        path = self.folder / "truth" / f"{slide}.geojson"
        return read_annotations(path, None).regions if path.exists() else []

    def patches(self, slides: list[str]) -> tuple[np.ndarray, np.ndarray]:
        read = {
            slide: patchlight.read_features(self.features / "features" / f"{slide}.h5")
            for slide in slides
        }
        truth = [
            is_annotated(self.outlines(s), bag.coords, bag.footprint_px) for s, bag in read.items()
        ]
        return np.concatenate([bag.features for bag in read.values()]), np.concatenate(truth)

    @property
    def slides(self) -> list[str]:
        return pd.read_csv(self.folder / "labels.csv").slide.tolist()


def cohorts(data: str) -> tuple[Cohort, Cohort | None]:
    """The one to train on, and the one to test on unless that is done out of fold."""
    if data == "mosaic":
        parts = (
            Cohort(mosaic_cohort(n), mosaic_features(n, RESNET18)) for n in ("train", "external")
        )
        return next(parts), next(parts)
    return Cohort(data_folder() / "glas", glas.extracted()), None


def write_marks(cohort: Cohort, slides: int, with_normal: bool, seed: int, folder: Path) -> Path:
    """The true outlines of some positive slides, chosen at random, as a reader's annotations."""
    positive = [slide for slide in cohort.slides if cohort.outlines(slide)]
    for slide in np.random.default_rng(seed).permutation(positive)[:slides]:
        lesion = shapely.union_all([region.shape for region in cohort.outlines(slide)])
        areas = {"lesion": lesion} | (
            {"normal": shapely.box(0, 0, 1e6, 1e6) - lesion} if with_normal else {}
        )
        features = [
            {
                "type": "Feature",
                "geometry": area.__geo_interface__,
                "properties": {"classification": name},
            }
            for name, area in areas.items()
        ]
        write_text(folder / f"{slide}.geojson", json.dumps(features))
    return folder


def measure(data: str, slides: int, with_normal: bool, seed: int) -> dict[str, float]:
    (cohort, external), out = (
        cohorts(data),
        WORK / "runs" / f"marks {data} {slides} {with_normal} {seed}",
    )
    marks = write_marks(cohort, slides, with_normal, seed, Path(f"{out} marks")) if slides else None
    labels = cohort.folder / "labels.csv"
    patchlight.train(
        cohort.features,
        labels=labels,
        out=out,
        annotations=marks,
        seed=seed,
        heatmaps="none",
        workers=1,
    )
    if external:
        model, out, cohort = out, Path(f"{out} external"), external
        patchlight.predict(model, external.features, out=out, heatmaps="none", workers=1)
    truth = {"labels": cohort.folder / "labels.csv", "annotations": cohort.folder / "truth"}
    return map_figures(patchlight.evaluate(out, **truth).metrics)


def with_patch_labels(data: str, seed: int) -> dict[str, float]:
    """A logistic regression on every training patch's true label, tested as the model is."""
    cohort, external = cohorts(data)
    parts = [(cohort.slides, external, external.slides)] if external else []
    if external is None:
        table = pd.read_csv(WORK / "runs" / f"marks {data} 0 True {seed}" / "predictions.csv")
        parts = [
            (list(table.slide[table.fold != k]), cohort, list(rows.slide))
            for k, rows in table.groupby("fold")
        ]
    scores, truth = [], []
    for trained, tested_cohort, tested in parts:
        model = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=1000))
        features, is_lesion = tested_cohort.patches(tested)
        scores.append(model.fit(*cohort.patches(trained)).decision_function(features))
        truth.append(is_lesion)
    is_hot, is_true = np.concatenate(scores) > 0, np.concatenate(truth)
    return {
        "patch_ap": average_precision_score(is_true, np.concatenate(scores)),
        "dice": 2 * np.sum(is_hot & is_true) / (is_hot.sum() + is_true.sum()),
    }


def main() -> None:
    rows = []
    for data in sys.argv[1:] or ("mosaic", "glas"):
        jobs = {
            f"{slides}{'' if with_normal else ', lesions only'}": partial(
                measure, data, slides, with_normal
            )
            for slides, with_normal in RUNS
        } | {"every patch, linear": partial(with_patch_labels, data)}
        for name, job in jobs.items():
            runs = [remembered(f"marks/{data} {name} {s}", partial(job, s)) for s in range(SEEDS)]
            rows.append([data, name, column(runs, "patch_ap"), column(runs, "dice")])
    print_table(["Data", "Annotated slides", "Patch AP", "Dice"], rows)


if __name__ == "__main__":
    main()
