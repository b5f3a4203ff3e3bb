"""The paths of everything in an output folder, and whether patchlight may write there."""

import json
import os
import re
import shutil
import tempfile
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from patchlight.errors import InputError
from patchlight.export_table import EXPORTS
from patchlight.file_index import indexed
from patchlight.store.records import digest, visible_names

# What is in these folders and files outlives a result.
_WORK_FOLDERS = (
    "outcomes",
    "tissue",
    "features",
    "vectors",
    "checkpoints",
    "reviews",
    "review-log",
    "tensorboard",
)
# These compare reviews with the result's predictions, so a new result replaces them.
REVIEW_FILES = ("reviews.csv", "reviews.js")
_WORK_FILES = ("manifest.json", "slides.csv", *REVIEW_FILES, "tissue.html")
# What is in these belongs to one result, and is replaced with it.
RESULT_FOLDERS = ("model", "scores", "heatmaps", "figures", "patches")
OWN_SUBFOLDERS = _WORK_FOLDERS + RESULT_FOLDERS
_RESULT_TABLES = ("cohort.csv", "predictions.csv", "patients.csv", "lesions.csv", "history.csv")
_RESULT_RECORDS = ("training-patients.json", "metrics.json", "report.html", "config.yaml")
RESULT_FILES = (*_RESULT_TABLES, *_RESULT_RECORDS, "result.json")
# The suffixes of a slide's files in heatmaps/: written with its scores, and written by `export`.
DRAWN = (".png", ".geojson", ".html")
EXPORTED = tuple(row.suffix for row in EXPORTS.values() if row.suffix and row.suffix not in DRAWN)
# A file's name may have 255 bytes, with the longest of those suffixes.
LONGEST_NAME_BYTES = 255 - max(len(suffix) for suffix in DRAWN + EXPORTED)
# What the last bytes of a complete file contain.
_ENDINGS = {".png": b"IEND", ".geojson": b"\n]}", ".html": b"</html>", ".svg": b"</svg>"}


class OutputFolder:
    """The paths in the folder that was given to --out.

    A new result is built in a `stage`, and moved into the folder once it is complete. `home` is
    where the result's files are: the stage if there is one, and otherwise `root`.
    """

    def __init__(self, root: Path, stage: Path | None = None) -> None:
        self.root = root
        self.manifest = root / "manifest.json"
        self.slides = root / "slides.csv"
        self.contact_sheet = root / "tissue.html"
        self.outcomes = root / "outcomes"
        self.features = root / "features"
        self.vectors = root / "vectors"
        self.checkpoints = root / "checkpoints"
        self.reviews = root / "reviews"
        self.review_log = root / "review-log"
        self.tensorboard = root / "tensorboard"
        self.journal = root / ".journal.json"
        self.home = stage or root
        self.config = self.home / "config.yaml"
        self.result = self.home / "result.json"
        self.model = self.home / "model"
        self.training_patients = self.home / "training-patients.json"
        self.reviews_table = self.home / "reviews.csv"
        self.reviews_script = self.home / "reviews.js"
        self.metrics = self.home / "metrics.json"
        self.report = self.home / "report.html"
        self.figures = self.home / "figures"
        self.scores_folder = self.home / "scores"
        self.heatmaps = self.home / "heatmaps"

    @property
    def is_staged(self) -> bool:
        return self.home != self.root

    def staged(self, name: str) -> "OutputFolder":
        return OutputFolder(self.root, self.checkpoints / name)

    def staged_training(self, name: str) -> "OutputFolder":
        """A stage that also holds its slides' outcomes, as they may be of another cohort."""
        staged = self.staged(name)
        staged.outcomes = staged.home / "outcomes"
        staged.slides = staged.home / "slides.csv"
        return staged

    def checkpoint(self, staging_name: str, fold: int) -> Path:
        return self.checkpoints / f"{staging_name}-{fold}.safetensors"

    def raw_scores(self, slide: str) -> Path:
        return self.scores_folder / f"{slide}.ome.tif"

    def top_patches(self, slide: str) -> Path:
        return self.home / "patches" / slide

    def scored_slides(self) -> list[str]:
        return sorted(name.removesuffix(".h5") for name in visible_names(self.scores_folder, ".h5"))

    def prediction(self, slide: str) -> Path:
        return self.scores_folder / f"{slide}.json"

    def prediction_files(self) -> list[Path]:
        return [self.scores_folder / name for name in visible_names(self.scores_folder, ".json")]

    def table(self, name: str) -> Path:
        return self.home / f"{name}.csv"

    def outcome(self, slide: str) -> Path:
        # A slide whose name is too long for a file still needs an outcome, which says so.
        name = slide if name_problem(slide) is None else f"{slide[:40]}-{digest(slide)}"
        return self.outcomes / f"{name}.json"

    def feature_file(self, slide: str, format: str) -> Path:
        return self.features / f"{slide}.{format}"

    def vector(self, encoder: str, slide: str) -> Path:
        return self.vectors / encoder / f"{slide}.h5"

    def vector_failure(self, encoder: str, slide: str) -> Path:
        return self.vectors / encoder / f"{slide}.json"

    def review(self, slide: str) -> Path:
        return self.reviews / f"{slide}.geojson"

    def share_key(self, copy: str) -> Path:
        return self.root / "share-keys" / f"{copy}.json"

    def tissue(self, slide: str) -> Path:
        return self.root / f"tissue/{slide}.jpg"

    def scores(self, slide: str) -> Path:
        return self.scores_folder / f"{slide}.h5"

    def heatmap(self, slide: str, suffix: str) -> Path:
        return self.heatmaps / f"{slide}{suffix}"

    def made_from_scores(self, slide: str) -> list[Path]:
        heatmaps = [self.heatmap(slide, suffix) for suffix in DRAWN + EXPORTED]
        return [*heatmaps, self.raw_scores(slide), *self.top_patches(slide).glob("*.png")]

    def record(self, slide: str) -> Path:
        return self.home / f"results/{slide}.json"

    def dicom(self, slide: str) -> Path:
        return self.home / "dicom" / slide

    def dicom_contents(self, slide: str) -> Path:
        """The list of a slide's DICOM files. It is outside their folder, which may be sent."""
        return self.home / "dicom" / ".contents" / f"{slide}.json"

    def remove_prediction(self, slide: str) -> None:
        if self.prediction(slide).exists():
            self.remove_records_and_dicom(slide)
            self.prediction(slide).unlink(missing_ok=True)

    def remove_records_and_dicom(self, *slides: str) -> None:
        """Remove the records and DICOM results of predictions that no longer hold."""
        for slide in slides:
            if not is_foreign(self.record(slide)):
                self.record(slide).unlink(missing_ok=True)
            if self.dicom_contents(slide).exists():
                shutil.rmtree(self.dicom(slide) / "results", ignore_errors=True)

    def remove_all_records_and_dicom(self) -> None:
        self.remove_records_and_dicom(*(path.stem for path in self.prediction_files()))

    def figure_files(self) -> list[Path]:
        """The figures and their data, without anything that a person has saved beside them."""
        return [path for path in self.figures.glob("*") if path.suffix in (".svg", ".csv")]

    def summaries(self) -> list[Path]:
        """The tables, metrics and report that a result may have."""
        tables = [self.table(name) for name in ("predictions", "patients", "lesions", "cohort")]
        return [*tables, self.metrics, self.report]

    def remove_summaries(self) -> None:
        """Remove a result's summaries, before another takes its place."""
        for path in (*self.summaries(), *self.figure_files()):
            path.unlink(missing_ok=True)

    def is_ours(self) -> bool:
        """Whether this is an output folder of patchlight."""
        has_records = self.manifest.is_file() or self.result.is_file()
        return self.has_own_config() or (has_records and self.outcomes.is_dir())

    def check_usable(self) -> None:
        """Refuse a place that cannot be written, or where a user's files would be replaced."""
        names = (*RESULT_FILES, *OWN_SUBFOLDERS, *_WORK_FILES)
        taken = [name for name in names if (self.root / name).exists()]
        if taken and not self.is_ours():
            raise InputError(
                f"{self.root} holds '{taken[0]}', which patchlight did not write and would "
                "replace. Choose another folder with --out."
            )
        check_writable(self.root)

    def has_own_config(self) -> bool:
        """Whether patchlight wrote config.yaml, and none of its settings has been cut off.

        The versions of patchlight and its libraries come after the last setting.
        """
        return self.config.is_file() and "patchlight" in _recorded_versions(self.config)


def _recorded_versions(config: Path) -> dict[str, str]:
    """The `versions` in a config.yaml.

    Only that block is parsed, so that a mistake in an edited setting is later reported as such.
    """
    import yaml

    lines = config.read_text("utf-8", errors="replace").splitlines()
    starts = [index for index, line in enumerate(lines) if line.startswith("versions:")]
    if not starts:
        return {}
    indented = takewhile(lambda line: line.startswith((" ", "#")), lines[starts[0] + 1 :])
    block = [lines[starts[0]], *indented]
    # If the file was cut short, its last line may be incomplete.
    for kept in (block, block[:-1]):
        with suppress(yaml.YAMLError, RecursionError):
            document = yaml.load("\n".join(kept), yaml.BaseLoader)
            versions = document.get("versions") if isinstance(document, dict) else None
            return versions if isinstance(versions, dict) else {}
    return {}


def file_name(name: str) -> str:
    """A user's text as a folder's name. If it must change, a digest keeps it distinct."""
    plain = re.sub(r"[^\w.+-]", "-", name).lstrip(".")[:60]
    return plain if plain == name else f"{plain}-{digest(name)[:6]}"


def name_problem(slide: str) -> str | None:
    """Why a slide's name cannot be used for its files, or None if it can."""
    size = len(slide.encode())
    if size <= LONGEST_NAME_BYTES:
        return None
    return f"Its name has {size} bytes; the limit is {LONGEST_NAME_BYTES}. Give it a shorter one."


def check_writable(root: Path) -> None:
    """Refuse a folder that cannot be written or created. This creates nothing."""
    existing = next(path for path in (root, *root.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise InputError(
            f"{root} cannot be written: {error.strerror}. Choose another folder with --out."
        ) from error


def is_foreign(record: Path) -> bool:
    """Whether another program's JSON lies in the place of a slide's record."""
    try:
        return "intended_use" not in dict(json.loads(record.read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return False


def is_intact(path: Path) -> bool:
    """Whether a page or picture is there, and ends as such a file does."""
    try:
        return _has_ending(path)
    except (FileNotFoundError, NotADirectoryError):
        return False


@indexed()
def _has_ending(path: Path) -> bool:
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - 16))
        return _ENDINGS[path.suffix] in file.read()
