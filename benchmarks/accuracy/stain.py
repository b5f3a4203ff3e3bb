"""Another lab's stain: what it costs a model, and what --stain and --views win back."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import patchlight
from benchmarks.accuracy.data import large_bags, mosaic_cohort, mosaic_features
from benchmarks.accuracy.figures import HEADINGS, map_figures
from benchmarks.accuracy.large_bags import GEOMETRY
from benchmarks.common import WORK, column, print_table, remembered
from patchlight.encoding.catalog import DEFAULT_ENCODER

# How the slides are normalised, and how many views the training slides have.
OPTIONS = {"none": ("none", 0), "views": ("none", 1), "macenko": ("macenko", 0)}
COHORTS = ("external", "other-lab")
FIGURES = ("auroc", "patch_ap", "dice", "false_patches")


def features(cohort: str, option: str) -> Path:
    stain, views = OPTIONS[option]
    return mosaic_features(cohort, DEFAULT_ENCODER, stain, views if cohort == "train" else 0)


def tested(model: Path, cohort: Path, source: Path, name: str, **settings: Any) -> dict[str, float]:
    out = model.with_name(f"{model.name} {name}")
    patchlight.predict(model, source, out=out, heatmaps="none", **settings)
    result = patchlight.evaluate(out, labels=cohort / "labels.csv", annotations=cohort / "truth")
    return map_figures(result.metrics)


def on_mosaics(option: str) -> dict[str, dict[str, float]]:
    model, labels = WORK / "runs" / f"stain {option}", mosaic_cohort("train") / "labels.csv"
    patchlight.train(
        features("train", option), labels=labels, out=model, heatmaps="none", workers=1
    )
    return {n: tested(model, mosaic_cohort(n), features(n, option), n, workers=1) for n in COHORTS}


def on_large_bags(option: str) -> dict[str, dict[str, float]]:
    stain = OPTIONS[option][0]
    model, cohort = (
        WORK / "runs" / f"stain large {option}",
        large_bags("train", 100, 64, 256, stain),
    )
    patchlight.train(
        cohort / "features", labels=cohort / "labels.csv", out=model, heatmaps="none", **GEOMETRY
    )
    cohorts = {name: large_bags(name, 60, 64, 256, stain) for name in COHORTS}
    return {
        n: tested(model, folder, folder / "features", n, **GEOMETRY)
        for n, folder in cohorts.items()
    }


def main() -> None:
    rows = []
    for option in sys.argv[1:] or OPTIONS:
        # The generator of large bags makes no views.
        studies = {"mosaics": on_mosaics} | (
            {} if OPTIONS[option][1] else {"large bags": on_large_bags}
        )
        for data, study in studies.items():
            for cohort, figures in remembered(
                f"stain/{data} {option}", partial(study, option)
            ).items():
                rows.append([data, option, cohort, *(column([figures], name) for name in FIGURES)])
    print_table(["Data", "Option", "Slides", *(HEADINGS[name] for name in FIGURES)], sorted(rows))


if __name__ == "__main__":
    main()
