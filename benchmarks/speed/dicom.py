"""Memory and time of `export --to dicom` for huge slides."""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.common import print_table
from benchmarks.speed.measuring import in_own_process
from benchmarks.speed.slides import huge_slide
from patchlight.addons.dicom.export import DicomExport
from patchlight.heatmaps.records import Summary
from patchlight.heatmaps.scores import PatchScores
from patchlight.report.records import SlideRecord
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome
from patchlight.tiling.slide import Slide

FOOTPRINT_PX = 224


def store_scores(folder: OutputFolder, path: Path, classes: int, signed: bool) -> int:
    """Patches all over the slide's tissue, with hot areas and noise. Gives their number."""
    with Slide(path) as slide:
        overview, coords = slide.overview(), slide.grid(slide.mpp, FOOTPRINT_PX).coords
        coords = coords[np.hypot(*(coords / slide.size_px - 0.5).T) < 0.45]
    column, row = (coords / FOOTPRINT_PX).T
    waves = [3 * np.sin(column / 20 + 2 * k) * np.sin(row / 15) - 1 for k in range(1, classes)]
    logits = np.column_stack([0 * row, *waves]) + np.random.default_rng(0).normal(
        0, 0.5, (len(row), classes)
    )
    names = tuple(f"class {index}" for index in range(classes))
    folder.scores("huge").parent.mkdir(exist_ok=True)
    PatchScores(
        *("huge", "model", f"{classes} {signed}", names, names[-1], np.zeros(classes, "f4")),
        *(Summary(), coords, FOOTPRINT_PX, overview),
        background=None if signed else names[0],
        **{"score" if signed else "logits": logits.astype("f4")},
    ).save(folder.scores("huge"))
    return len(coords)


def export(folder: OutputFolder, path: Path) -> None:
    about = {"model_id": "model", "task": "classification", "target": "label"}
    about |= {"fingerprint": None, "scanner": None, "patchlight_version": "0", "prediction": "0"}
    record = SlideRecord(slide="huge", status="done", **about)
    outcome = Outcome(slide="huge", path=str(path), status="done")
    DicomExport(folder, record, outcome, has_map=True).write()


def main() -> None:
    rows, huge = [], huge_slide(100_000, 80_000, True)
    with tempfile.TemporaryDirectory() as out:
        folder, as_dicom = OutputFolder(Path(out)), Path(out) / "slide" / "level-0.dcm"

        def measure(what: str, scored: Path, path: Path, classes: int, signed: bool) -> None:
            patches = store_scores(folder, scored, classes, signed)
            _, peak, seconds = in_own_process(partial(export, folder, path))
            size = sum(file.stat().st_size for file in folder.dicom("huge").glob("results/*"))
            rows.append(
                [what, f"{patches:,}", f"{peak:.0f}", f"{seconds:.0f}", f"{size / 1e6:.0f}"]
            )

        measure("TIFF: its conversion, and two classes", huge, huge, 2, False)
        shutil.move(folder.dicom("huge") / "slide", as_dicom.parent)
        measure("DICOM: two classes", huge, as_dicom, 2, False)
        measure("DICOM: six classes", huge, as_dicom, 6, False)
        measure("DICOM: signed scores", huge, as_dicom, 2, True)
        shutil.rmtree(as_dicom.parent)
        flat = huge_slide(100_000, 80_000, False)
        measure("TIFF with no pyramid: its conversion, and two classes", huge, flat, 2, False)
    print_table(["Slide", "Patches", "Peak MB", "CPU seconds", "MB of results"], rows)
