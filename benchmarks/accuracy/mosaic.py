"""Train on the mosaic training cohort, then predict and evaluate the external one."""

from functools import partial
from pathlib import Path
from typing import Any

import patchlight
from benchmarks.accuracy.data import RESNET18, mosaic_cohort, mosaic_features
from benchmarks.common import WORK, column, print_table, remembered
from patchlight.models.catalog import MODELS
from patchlight.models.encoders.catalog import DEFAULT_ENCODER

# Encoder, settings, seeds.
RUNS: list[tuple[str, dict[str, Any], int]] = [
    *((e, {"model": m}, 3) for e in (RESNET18, DEFAULT_ENCODER) for m in ("conjunctive", "mivae")),
    (RESNET18, {"model": "conjunctive", "neighbours": True}, 1),
    *((RESNET18, {"model": m}, 1) for m in MODELS if not m.startswith(("mivae", "conjunctive"))),
    (RESNET18, {"model": "conjunctive-sigmoid"}, 1),
]


def trained(encoder: str, settings: dict[str, Any], seed: int) -> Path:
    out = WORK / "runs" / _name(encoder, settings, seed)
    labels = mosaic_cohort("train") / "labels.csv"
    features = mosaic_features("train", encoder)
    patchlight.train(features, labels=labels, out=out, seed=seed, workers=1, **settings)
    return out


def external_figures(encoder: str, settings: dict[str, Any], seed: int) -> dict[str, float]:
    model, cohort = trained(encoder, settings, seed), mosaic_cohort("external")
    out = model.with_name(f"{model.name}-external")
    patchlight.predict(model, mosaic_features("external", encoder), out=out, workers=1)
    result = patchlight.evaluate(out, labels=cohort / "labels.csv", annotations=cohort / "truth")
    return {
        "auroc": result.metrics["slide"]["auroc"],
        "balanced_accuracy": result.metrics["slide"]["balanced_accuracy"],
        "patch_ap": result.metrics["patch"]["average_precision"],
        "aopcr": patchlight.status(model).metrics["patch"]["aopcr"],
    }


def _name(encoder: str, settings: dict[str, Any], seed: int) -> str:
    return "-".join([encoder, *(k if v is True else v for k, v in settings.items()), str(seed)])


def main() -> None:
    rows = []
    for encoder, settings, seeds in RUNS:
        runs = [
            remembered(
                f"mosaic/{_name(encoder, settings, seed)}",
                partial(external_figures, encoder, settings, seed),
            )
            for seed in range(seeds)
        ]
        model = " ".join(f"--{k}" if v is True else v for k, v in settings.items())
        rows.append([encoder, model, seeds, *(column(runs, figure) for figure in runs[0])])
    print_table(
        ["Encoder", "Model", "Seeds", "Slide AUROC", "Balanced accuracy", "Patch AP", "AOPCR"], rows
    )


if __name__ == "__main__":
    main()
