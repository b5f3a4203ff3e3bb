"""The table of what `export --to` can write.

To add an export, write a function that takes a `pipeline.export.SlideExport`, and give it a row.
An export that needs no model takes a `pipeline.export.PatchExport`, and then the path of each file.
Writers are named here and imported when they are used, so that `--help` stays quick and the core
imports no add-on.
"""

from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Literal

# The resolution that journals ask of photographs.
FIGURE_DPI = 300


class Needs(Enum):
    """What an export is made from, which decides the slides that it is written for."""

    PATCHES = auto()
    """A slide that has been tiled."""
    FEATURES = auto()
    """A slide's features."""
    RECORD = auto()
    """A slide's record. Every slide has one, even if it has no prediction."""
    PREDICTION = auto()
    """The record of a slide that has a prediction."""
    SCORES = auto()
    """A slide's patch scores."""
    RESULT = auto()
    """The whole result. The writer takes an `ExportRequest`, and returns the command's `Result`."""

    @property
    def lacking(self) -> str:
        """How the command's summary describes the slides that do not have this."""
        wording = {Needs.PATCHES: "not tiled yet", Needs.FEATURES: "with no features"}
        return wording.get(self, "with no prediction")


@dataclass(frozen=True)
class Export:
    """One choice of `--to`.

    Attributes:
        written_to: The file or subfolder that the command points to when it ends.
        writer: "MODULE:FUNCTION" within `patchlight`. It is called for each slide.
        suffix: That of its file in heatmaps/, which is removed with the scores that it came from.
        prepare: A function, named like the writer, which is called once with the output folder.
        finish: Likewise, a function that is called after the last slide.
        files: Its files or folders in `written_to`, if it has no `suffix`. {} is the slide.
    """

    name: str
    written_to: str
    needs: Needs
    writer: str
    suffix: str | None = None
    prepare: str | None = None
    finish: str | None = None
    files: tuple[str, ...] = ()

    def paths(self, root: Path, slide: str) -> list[Path]:
        """A slide's files in an output folder. Empty if only the writer knows them."""
        names = [slide + self.suffix] if self.suffix else [one.format(slide) for one in self.files]
        return [root / self.written_to / name for name in names]


_RESULTS = "pipeline.exporting.results"
_ROWS = (
    Export("png", "heatmaps", Needs.SCORES, f"{_RESULTS}:write_png", ".png"),
    Export("ome-tiff", "heatmaps", Needs.SCORES, f"{_RESULTS}:write_ome_tiff", ".ome.tif"),
    Export(
        "scores-tiff",
        "scores",
        Needs.SCORES,
        f"{_RESULTS}:write_scores_tiff",
        files=("{}.ome.tif",),
    ),
    Export("geojson", "heatmaps", Needs.SCORES, f"{_RESULTS}:write_all_geojson", ".geojson"),
    Export("table", "heatmaps", Needs.SCORES, f"{_RESULTS}:write_patch_table", ".csv"),
    Export("patches", "patches", Needs.SCORES, f"{_RESULTS}:write_top_patches", files=("{}",)),
    Export(
        "page",
        "heatmaps",
        Needs.SCORES,
        f"{_RESULTS}:write_page",
        ".html",
        finish=f"{_RESULTS}:link_pages",
    ),
    Export("pdf", "heatmaps", Needs.SCORES, f"{_RESULTS}:write_pdf", ".pdf"),
    Export("svg", "heatmaps", Needs.SCORES, f"{_RESULTS}:write_svg", ".svg"),
    Export("json", "results", Needs.RECORD, f"{_RESULTS}:write_json"),
    Export(
        "dicom",
        "dicom",
        Needs.PREDICTION,
        "addons.dicom.export:write_dicom",
        prepare="addons.dicom.export:prepare_folder",
    ),
    Export("share", "index.html", Needs.RESULT, "addons.review.shared_copy:export_copy"),
    Export(
        "tiles", "tiles", Needs.PATCHES, "pipeline.exporting.tiles:write_tiles", files=("{}.tar",)
    ),
    Export(
        "pt", "pt_files", Needs.FEATURES, "pipeline.exporting.features:write_pt", files=("{}.pt",)
    ),
    Export(
        "trident",
        "trident",
        Needs.FEATURES,
        "pipeline.exporting.features:write_trident",
        files=("features_patchlight/{}.h5", "patches/{}_patches.h5"),
    ),
)
EXPORTS = {export.name: export for export in _ROWS}

if TYPE_CHECKING:
    ExportForm = str
else:
    ExportForm = Literal[tuple(EXPORTS)]
