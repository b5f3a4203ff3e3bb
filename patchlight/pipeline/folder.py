"""The names of everything in an output folder, and reading its JSON records."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict

from patchlight.atomic import write_text
from patchlight.errors import InputError

OWN_SUBFOLDERS = (
    *("outcomes", "tissue", "features", "checkpoints", "model"),
    *("scores", "heatmaps", "figures", "patches"),
)
OWN_FILES = (
    *("config.yaml", "manifest.json", "result.json", "metrics.json", "report.html"),
    *("slides.csv", "cohort.csv", "predictions.csv", "patients.csv", "lesions.csv"),
)


class Record(BaseModel):
    """Something stored as JSON."""

    model_config = ConfigDict(frozen=True)

    def save(self, path: Path) -> None:
        write_text(path, self.model_dump_json(indent=1) + "\n")


AnyRecord = TypeVar("AnyRecord", bound=Record)


class NewerFormatError(InputError):
    """A file from a later patchlight. Unlike a damaged one, it must not be made again."""


def check_version(path: Path, found: object, known: int) -> None:
    if not str(found).isdigit() or int(str(found)) > known:
        raise NewerFormatError(
            f"{path} has format version {found}, and this patchlight reads up to {known}. "
            "Upgrade patchlight."
        )


def parse_record(kind: type[AnyRecord], text: str | bytes, path: Path) -> AnyRecord:
    values = dict(json.loads(text))
    check_version(path, values["format_version"], kind.model_fields["format_version"].default)
    return kind.model_validate(values)


def load_record(kind: type[AnyRecord], path: Path) -> AnyRecord | None:
    """None if the file is missing or damaged, either of which means that it has to be made."""
    try:
        return parse_record(kind, path.read_bytes(), path)
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None


@dataclass(frozen=True)
class OutputFolder:
    root: Path

    @property
    def config(self) -> Path:
        return self.root / "config.yaml"

    @property
    def result(self) -> Path:
        return self.root / "result.json"

    @property
    def manifest(self) -> Path:
        return self.root / "manifest.json"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def metrics(self) -> Path:
        return self.root / "metrics.json"

    @property
    def model(self) -> Path:
        return self.root / "model"

    @property
    def features(self) -> Path:
        return self.root / "features"

    @property
    def outcomes(self) -> Path:
        return self.root / "outcomes"

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    @property
    def figures(self) -> Path:
        return self.root / "figures"

    def checkpoint(self, basis: str, fold: int) -> Path:
        return self.checkpoints / f"{basis}-{fold}.safetensors"

    def raw_scores(self, slide: str) -> Path:
        return self.root / "scores" / f"{slide}.ome.tif"

    def top_patches(self, slide: str) -> Path:
        return self.root / "patches" / slide

    def scored_slides(self) -> list[str]:
        return sorted(path.stem for path in (self.root / "scores").glob("[!.]*.h5"))

    def table(self, name: str) -> Path:
        return self.root / f"{name}.csv"

    def outcome(self, slide: str) -> Path:
        return self.outcomes / f"{slide}.json"

    def feature_file(self, slide: str, format: str) -> Path:
        return self.features / f"{slide}.{format}"

    def tissue(self, slide: str) -> Path:
        return self.root / "tissue" / f"{slide}.jpg"

    def scores(self, slide: str) -> Path:
        return self.root / "scores" / f"{slide}.h5"

    def heatmap(self, slide: str, suffix: str) -> Path:
        return self.root / "heatmaps" / f"{slide}{suffix}"

    def is_ours(self) -> bool:
        return self._config_is_ours() or (self.manifest.is_file() and self.outcomes.is_dir())

    def check_usable(self) -> None:
        """Refuse a place that cannot be written, or where a user's files would be replaced."""
        taken = [name for name in (*OWN_FILES, *OWN_SUBFOLDERS) if (self.root / name).exists()]
        if taken and not self.is_ours():
            raise InputError(
                f"{self.root} holds '{taken[0]}', which patchlight did not write and would "
                "replace. Choose another folder with --out."
            )
        check_writable(self.root)

    def _config_is_ours(self) -> bool:
        return self.config.is_file() and b"\n  patchlight: " in self.config.read_bytes()


def check_writable(root: Path) -> None:
    existing = next(path for path in (root, *root.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise InputError(
            f"{root} cannot be written: {error.strerror}. Choose another folder with --out."
        ) from error
