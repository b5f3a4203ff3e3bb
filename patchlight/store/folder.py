"""The names of everything in an output folder."""

import tempfile
from pathlib import Path

from patchlight.errors import InputError

_WORK_FOLDERS = ("outcomes", "tissue", "features", "checkpoints")
_RESULT_FOLDERS = ("model", "scores", "heatmaps", "figures", "patches")
OWN_SUBFOLDERS = _WORK_FOLDERS + _RESULT_FOLDERS
_RECORDS = ("config.yaml", "manifest.json", "result.json", "metrics.json", "report.html")
_TABLES = ("slides.csv", "cohort.csv", "predictions.csv", "patients.csv", "lesions.csv")


class OutputFolder:
    """The paths in the folder that was given to --out."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.config = root / "config.yaml"
        self.manifest = root / "manifest.json"
        self.outcomes = root / "outcomes"
        self.features = root / "features"
        self.checkpoints = root / "checkpoints"
        self.result = root / "result.json"
        self.model = root / "model"
        self.metrics = root / "metrics.json"
        self.report = root / "report.html"
        self.figures = root / "figures"

    def checkpoint(self, inputs_digest: str, fold: int) -> Path:
        return self.checkpoints / f"{inputs_digest}-{fold}.safetensors"

    def raw_scores(self, slide: str) -> Path:
        return self.root / "scores" / f"{slide}.ome.tif"

    def top_patches(self, slide: str) -> Path:
        return self.root / "patches" / slide

    def scored_slides(self) -> list[str]:
        return sorted(path.stem for path in (self.root / "scores").glob("[!.]*.h5"))

    def prediction(self, slide: str) -> Path:
        return self.root / "scores" / f"{slide}.json"

    def prediction_files(self) -> list[Path]:
        return sorted((self.root / "scores").glob("[!.]*.json"))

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
        taken = [
            name for name in _RECORDS + _TABLES + OWN_SUBFOLDERS if (self.root / name).exists()
        ]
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
