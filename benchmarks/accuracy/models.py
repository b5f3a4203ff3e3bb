"""The default model against the published baselines, through `patchlight benchmark`."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

import patchlight
from benchmarks.accuracy import glas, ocelot, tcga
from benchmarks.accuracy.data import large_bags
from benchmarks.accuracy.large_bags import GEOMETRY
from benchmarks.common import WORK, data_folder
from patchlight.atomic import atomic

MODELS = ("conjunctive", "abmil", "clam", "dsmil", "transmil", "mivae", "mean-pooling")
# With the papers' 50 to 200 epochs and widths of 512, all studies would take a day on a CPU. So all
# have the default model's 25 epochs at most, and the larger studies are narrower.
EPOCHS = 25
NARROWER = {"width": 128}
WIDE_MODELS = ("abmil", "clam", "transmil")
Study = dict[str, Any]


def of_ocelot() -> Study:
    masks = {
        "annotations": data_folder() / "ocelot" / "masks",
        "annotation_value": ocelot.MASK_VALUES,
    }
    labels = data_folder() / "ocelot" / "labels.csv"
    return {"features": ocelot.extracted(), "labels": labels, **masks, **ocelot.BY_HOSPITAL}


def of_glas() -> Study:
    folder = data_folder() / "glas"
    labels = folder / "labels.csv"
    return {
        "features": glas.extracted(),
        "labels": labels,
        "annotations": folder / "truth",
    }


def of_tcga(organ: str) -> Study:
    labels = data_folder() / "tcga" / f"{organ}.csv"
    return {"features": tcga.bag_files(organ), "labels": labels, "folds": 3, **NARROWER}


def of_large_bags(kind: str, **settings: Any) -> Study:
    """One cohort of large bags to train on, and one of other patients to test on."""
    folder = WORK / "large" / f"{kind}-joined"
    if not folder.exists():
        if kind == "ocelot":
            training, test = ocelot.large_cohorts(seed=0)
        else:
            training, test = large_bags("train", 100, 64, 256), large_bags("external", 60, 64, 256)
        _join({"train": training, "test": test}, folder)
    return {
        "features": folder / "features",
        "labels": folder / "labels.csv",
        "annotations": folder / "truth",
        "fold_column": "part",
        "model": [name for name in MODELS if name not in WIDE_MODELS],
        **GEOMETRY,
        **settings,
    }


def _join(cohorts: dict[str, Path], folder: Path) -> None:
    with atomic(folder) as private:
        for name in ("features", "truth"):
            (private / name).mkdir(parents=True)
            for cohort in cohorts.values():
                for path in (cohort / name).iterdir():
                    (private / name / path.name).hardlink_to(path)
        tables = [pd.read_csv(at / "labels.csv").assign(part=part) for part, at in cohorts.items()]
        pd.concat(tables).to_csv(private / "labels.csv", index=False)


# --width would change the lesion detector too, so on large bags the wide models are run apart.
NARROWED = {"model": WIDE_MODELS, "seeds": 1, **NARROWER}
STUDIES: dict[str, Callable[[], Study]] = {
    "ocelot": of_ocelot,
    "glas": of_glas,
    "breast": partial(of_tcga, "breast"),
    "kidney": partial(of_tcga, "kidney"),
    "large-mosaic": partial(of_large_bags, "mosaic"),
    "large-ocelot": partial(of_large_bags, "ocelot"),
    "large-mosaic-narrowed": partial(of_large_bags, "mosaic", **NARROWED),
    "large-ocelot-narrowed": partial(of_large_bags, "ocelot", **NARROWED),
}


def run(name: str, **settings: Any) -> Path:
    study = {"model": MODELS, "epochs": EPOCHS, "workers": 1} | STUDIES[name]() | settings
    out = WORK / "runs" / f"models-{name}"
    return patchlight.benchmark(study.pop("features"), out=out, **study).folder


def main() -> None:
    for name in sys.argv[1:] or STUDIES:
        print(name, (run(name) / "benchmark.md").read_text(), sep="\n\n", flush=True)


if __name__ == "__main__":
    main()
