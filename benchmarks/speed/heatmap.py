"""A slide's heatmaps (PNG, GeoJSON and page), by the number of patches and the canvas."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.common import print_table
from benchmarks.speed.measuring import in_own_process
from patchlight.heatmaps.records import Summary
from patchlight.heatmaps.scores import PatchScores
from patchlight.pipeline.prediction.heatmap_files import write_heatmaps
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome
from patchlight.tiling.overview import blank_overview

SIDE_PX = 224
CASES = ((15_000, 200_000), (150_000, 200_000), (150_000, 632_000), (1_500_000, 632_000))


def draw(patches: int, width_px: int) -> None:
    """Tissue in a band across the canvas, with a few hot areas and noise."""
    rng = np.random.default_rng(0)
    row, column = np.divmod(np.arange(patches), width_px // SIDE_PX)
    hot = 2 * np.sin(column / 60) * np.sin(row / 30) - 1 + rng.normal(0, 0.5, patches)
    logits = np.column_stack([-hot, hot]).astype(np.float32)
    weight = rng.dirichlet(np.ones(patches)).astype(np.float32)
    evidence = weight[:, None] * logits
    scores = PatchScores(
        slide="slide",
        model_id="model",
        inputs_digest="inputs",
        classes=("normal", "tumor"),
        drawn_class="tumor",
        slide_logits=evidence.sum(axis=0),
        summary=Summary(),
        coords=np.column_stack([column, row]) * SIDE_PX,
        footprint_px=SIDE_PX,
        overview=blank_overview(width_px, width_px // 2, 0.25),
        logits=logits,
        weight=weight,
        evidence=evidence,
    )
    with tempfile.TemporaryDirectory() as out:
        write_heatmaps(
            OutputFolder(Path(out)),
            scores,
            Outcome(slide="slide", path="", status="done"),
            drawn=True,
        )


def main() -> None:
    rows = []
    for patches, width_px in CASES:
        idle, peak, seconds = in_own_process(partial(draw, patches, width_px))
        rows.append(
            [
                f"{patches:,}",
                f"{width_px:,} × {width_px // 2:,}",
                f"{seconds:.1f}",
                f"{peak - idle:.0f}",
            ]
        )
    print_table(["Patches", "Canvas", "CPU seconds", "MB above idle"], rows)
