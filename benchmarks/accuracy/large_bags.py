"""Bags of real size with small lesions: does the heatmap show the lesion, and nothing else?"""

import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import patchlight
from benchmarks.accuracy.data import large_bags
from benchmarks.accuracy.figures import HEADINGS, map_figures
from benchmarks.common import WORK, column, print_table, remembered
from benchmarks.make_large_bags import FOOTPRINT_PX


@dataclass(frozen=True)
class Study:
    """A `width` of None keeps the encoder's 1,024 features."""

    width: int | None = 256
    side: int = 64
    slides: int = 100
    seeds: int = 1


STUDIES = {
    "256 features": Study(seeds=3),
    "1,024 features": Study(width=None),
    "16,384 patches": Study(side=128),
    "20 positive slides": Study(slides=40),
}
GEOMETRY = {"footprint_px": FOOTPRINT_PX, "slide_mpp": 0.5, "workers": 1}


def measure(name: str, seed: int) -> dict[str, Any]:
    study, out = STUDIES[name], WORK / "runs" / f"large {name} {seed}"
    cohort = large_bags("train", study.slides, study.side, study.width)
    external = large_bags("external", 60, study.side, study.width)
    labels = cohort / "labels.csv"
    patchlight.train(
        cohort / "features", labels=labels, out=out, seed=seed, heatmaps="none", **GEOMETRY
    )
    predicted = out.with_name(f"{out.name} external")
    patchlight.predict(out, external / "features", out=predicted, heatmaps="none", **GEOMETRY)
    return {
        "external": _evaluated(predicted, external),
        "out of fold": _evaluated(out, cohort),
    }


def _evaluated(folder: Path, cohort: Path) -> dict[str, float]:
    result = patchlight.evaluate(folder, labels=cohort / "labels.csv", annotations=cohort / "truth")
    return map_figures(result.metrics)


def main() -> None:
    rows = []
    for name in sys.argv[1:] or STUDIES:
        runs = [
            remembered(f"large/{name} {seed}", partial(measure, name, seed))
            for seed in range(STUDIES[name].seeds)
        ]
        for part in ("external", "out of fold"):
            of_part = [run[part] for run in runs]
            rows.append([name, part, *(column(of_part, figure) for figure in HEADINGS)])
    print_table(["Bags", "Slides", *HEADINGS.values()], rows)


if __name__ == "__main__":
    main()
