"""Train on the mosaic training cohort, then predict and evaluate the external one."""

from functools import partial
from pathlib import Path
from typing import Any

import patchlight
from benchmarks.accuracy.data import RESNET18, mosaic_cohort, mosaic_features
from benchmarks.accuracy.figures import HEADINGS, map_figures
from benchmarks.common import WORK, column, print_table, remembered
from patchlight.encoding.catalog import DEFAULT_ENCODER

# Encoder, settings, seeds.
Runs = list[tuple[str, dict[str, Any], int]]
MAPS: Runs = [
    (DEFAULT_ENCODER, {"model": "conjunctive"}, 3),
    (RESNET18, {"model": "conjunctive"}, 1),
]
FIGURES = ("auroc", "patch_ap", "dice", "froc", "false_patches")


def trained(encoder: str, settings: dict[str, Any], seed: int) -> Path:
    out = WORK / "runs" / _name(encoder, settings, seed)
    labels = mosaic_cohort("train") / "labels.csv"
    features = mosaic_features("train", encoder)
    patchlight.train(
        features, labels=labels, out=out, seed=seed, heatmaps="none", workers=1, **settings
    )
    return out


def external_figures(encoder: str, settings: dict[str, Any], seed: int) -> dict[str, float]:
    model, cohort = trained(encoder, settings, seed), mosaic_cohort("external")
    out = model.with_name(f"{model.name}-external")
    patchlight.predict(
        model, mosaic_features("external", encoder), out=out, heatmaps="none", workers=1
    )
    result = patchlight.evaluate(out, labels=cohort / "labels.csv", annotations=cohort / "truth")
    return map_figures(result.metrics)


def _name(encoder: str, settings: dict[str, Any], seed: int) -> str:
    return "-".join([encoder, *(k if v is True else v for k, v in settings.items()), str(seed)])


def print_runs(chosen: Runs, figures: tuple[str, ...]) -> None:
    rows = []
    for encoder, settings, seeds in chosen:
        runs = [
            remembered(
                f"mosaic/{_name(encoder, settings, seed)}",
                partial(external_figures, encoder, settings, seed),
            )
            for seed in range(seeds)
        ]
        model = " ".join(f"--{k}" if v is True else v for k, v in settings.items())
        rows.append([encoder, model, seeds, *(column(runs, figure) for figure in figures)])
    print_table(["Encoder", "Model", "Seeds", *(HEADINGS[name] for name in figures)], rows)


def main() -> None:
    print_runs(MAPS, FIGURES)


if __name__ == "__main__":
    main()
