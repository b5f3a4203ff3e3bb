"""The table of what `export --to` can write.

To add an export, write a function that takes a `pipeline.export.SlideExport`, and give it a row.
Writers are named here and imported when they are used, so that `--help` stays quick and the core
imports no add-on.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Literal


class Needs(Enum):
    """What an export is made from, which decides the slides that it is written for."""

    RECORD = auto()
    """A slide's record. Every slide has one, even if it has no prediction."""
    PREDICTION = auto()
    """The record of a slide that has a prediction."""
    SCORES = auto()
    """A slide's patch scores."""
    RESULT = auto()
    """The whole result. The writer takes an `ExportRequest`, and returns the command's `Result`."""


@dataclass(frozen=True)
class Export:
    """One choice of `--to`.

    Attributes:
        written_to: The file or subfolder that the command points to when it ends.
        writer: "MODULE:FUNCTION" within `patchlight`. It is called for each slide.
        suffix: That of its file in heatmaps/, which is removed with the scores that it came from.
        prepare: A function, named like the writer, which is called once with the output folder.
    """

    name: str
    written_to: str
    needs: Needs
    writer: str
    suffix: str | None = None
    prepare: str | None = None


_ROWS = (
    Export("png", "heatmaps", Needs.SCORES, "pipeline.export:write_png", ".png"),
    Export("ome-tiff", "heatmaps", Needs.SCORES, "pipeline.export:write_ome_tiff", ".ome.tif"),
    Export("scores-tiff", "scores", Needs.SCORES, "pipeline.export:write_scores_tiff"),
    Export("geojson", "heatmaps", Needs.SCORES, "pipeline.export:write_all_geojson", ".geojson"),
    Export("table", "heatmaps", Needs.SCORES, "pipeline.export:write_patch_table", ".csv"),
    Export("patches", "patches", Needs.SCORES, "pipeline.export:write_top_patches"),
    Export("json", "results", Needs.RECORD, "pipeline.export:write_json"),
    Export(
        "dicom",
        "dicom",
        Needs.PREDICTION,
        "addons.dicom.export:write_dicom",
        prepare="addons.dicom.export:prepare_folder",
    ),
    Export("share", "index.html", Needs.RESULT, "addons.review.shared_copy:export_copy"),
)
EXPORTS = {export.name: export for export in _ROWS}

if TYPE_CHECKING:
    ExportForm = str
else:
    ExportForm = Literal[tuple(EXPORTS)]
