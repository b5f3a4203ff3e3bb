"""model.json: all that there is to know of a saved model without loading its weights."""

import hashlib
import json
from pathlib import Path
from typing import Any

from patchlight.errors import InputError
from patchlight.models.catalog import MAX_POOLING_MODELS
from patchlight.pipeline.features.recipe import Origin, TissueChoice
from patchlight.pipeline.folder import OutputFolder, Record, load_record
from patchlight.pipeline.training.background import likely_background
from patchlight.pipeline.training.calibration import Calibration

MODEL_VERSION = 2
INFO_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"
RUNS_HOT = "This model can make normal tissue look hot."


class FoldInfo(Record):
    """`calibration` was fitted inside the fold's training part, for its out-of-fold figures."""

    name: str
    epoch: int
    calibration: Calibration
    mean_pooling_share: float = 0.0


class ModelInfo(Record):
    """`basis` identifies what was trained on and how; `model_id` the weights that came of it."""

    format_version: int = MODEL_VERSION
    model_id: str
    basis: str
    model: str
    options: dict[str, Any]
    schedule: dict[str, Any]
    independent_patches: bool
    target: str | None
    classes: tuple[str, ...]
    positive: str | None
    background: str | None = None
    origin: Origin
    tissue: TissueChoice | None
    used_roi: bool
    slides: int
    folds: tuple[FoldInfo, ...]
    calibration: Calibration
    coverage: float
    weights_sha256: str
    # Hashes of the slides' contents. A model is shared, so it holds no names.
    training_slides: tuple[str, ...]

    @property
    def needs_positions(self) -> bool:
        return bool(
            self.options.get("neighbours") or self.options.get("position", "none") != "none"
        )

    @property
    def background_class(self) -> str | None:
        """Version 1 recorded no background, so there it is told from the classes' names."""
        if self.format_version == 1:
            return likely_background(self.classes, self.target)
        return self.background

    @property
    def gives_patch_probability(self) -> bool:
        """With no background, no label says anything of any one patch. Version 1 gave it anyway."""
        return self.independent_patches and (self.format_version == 1 or bool(self.background))

    @property
    def runs_hot(self) -> bool:
        """Whether it gives patch probabilities that nothing in training held down."""
        # Of two classes, max pooling takes the first for the background.
        suits_max = self.classes[:1] if len(self.classes) == 2 else self.classes
        is_held = "background" in self.options or (
            self.model in MAX_POOLING_MODELS and self.background_class in suits_max
        )
        return self.gives_patch_probability and not is_held

    def read_weights(self, folder: Path) -> bytes:
        """Refuses a file that is not this model's."""
        path = folder / WEIGHTS_FILE
        weights = path.read_bytes() if path.is_file() else None
        if weights is None or hashlib.sha256(weights).hexdigest() != self.weights_sha256:
            raise InputError(f"{path} is missing, or is not this model's. Copy the model again.")
        return weights


def find_model(path: Path) -> tuple[Path, ModelInfo]:
    """From the output folder of `train` or `run`, or its model/."""
    for folder in (OutputFolder(path).model, path):
        if (folder / INFO_FILE).is_file():
            if info := load_record(ModelInfo, folder / INFO_FILE):
                return folder, info
            raise InputError(f"{folder / INFO_FILE} is damaged. Copy the model again.")
    raise InputError(
        f"{path} holds no model. Give the output folder of 'patchlight train' or 'run', or the "
        "model/ in it."
    )


def digest(*values: Any) -> str:
    """A short id for JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]
