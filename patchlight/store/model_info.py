"""model.json: all that there is to know of a saved model without loading its weights."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from patchlight.atomic import atomic
from patchlight.errors import InputError
from patchlight.heatmaps.summary import FalseAlarms
from patchlight.models.catalog import BURDEN, MODELS
from patchlight.own_code import is_own_code
from patchlight.release import VERSION
from patchlight.store.drift import TrainingCohort
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import MapCheck
from patchlight.store.recipe import Origin, TissueChoice
from patchlight.store.records import Record, digest, load_record
from patchlight.store.replacement import finish_replacement
from patchlight.store.upgrades import FIRST_VERSION, RECORD_VERSION, upgraded_model
from patchlight.text import same_id

INFO_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"
IMAGE, BASELINE, CLINICAL, COMBINED = "image", "baseline", "clinical", "combined"


class Calibration(Record):
    """What turns a model's raw outputs into a prediction.

    Attributes:
        temperature: It divides all outputs, or each, and their evidence, which so still adds up.
        offset: Added to each output after that, and shared among the patches' evidence.
        threshold: Of two classes, the probability from which the second is predicted.
        least_probability: A class this likely is in the prediction set. None gives no set.
        parameters: What else a task has fitted, by name.
        why_not: Why nothing could be fitted, if so.
        is_at_limit: Whether the temperature or slope would have gone further than it may.
        threshold_set_on: How many cases of the class that an operating point is about had a say.
        false_alarms: What the model finds in background slides that it has not seen.
    """

    temperature: float | tuple[float, ...] = 1.0
    offset: tuple[float, ...] = ()
    threshold: float = 0.5
    least_probability: float | None = None
    parameters: dict[str, tuple[float, ...]] = Field(default_factory=dict)
    why_not: str = ""
    is_at_limit: bool = False
    threshold_set_on: int = 0
    false_alarms: FalseAlarms | None = None

    def apply(self, outputs: NDArray) -> NDArray[np.float64]:
        return np.asarray(outputs, np.float64) / self.temperature + (self.offset or 0)

    def undo(self, logits: tuple[float, ...]) -> NDArray[np.float64]:
        return (np.array(logits) - (self.offset or 0)) * self.temperature


class OperatingPoint(Record):
    """The sensitivity or specificity that a threshold is to give, or that threshold itself."""

    measure: Literal["sensitivity", "specificity", "threshold"]
    value: float

    def __str__(self) -> str:
        value = f"{self.value:g}" if self.measure == "threshold" else f"{100 * self.value:g}%"
        return f"a {self.measure} of {value}"


class Term(Record):
    """A covariate's number, which lay within `span` in training; or whether it is of `group`."""

    column: str
    group: str | None = None
    centre: float
    scale: float = 1.0
    span: tuple[float, float] | None = None

    def is_far(self, value: object) -> bool:
        """Whether a value lies well outside the training patients'."""
        if not (self.span and isinstance(value, float)):
            return False
        return abs(value - sum(self.span) / 2) > 0.75 * (self.span[1] - self.span[0])


class Clinical(Record):
    """The weights of the clinical and combined models, as (terms and a bias, outputs).

    `image` is the weight of each of the image model's outputs in the combined model.
    """

    terms: list[Term]
    alone: list[list[float]]
    combined: list[list[float]]
    image: list[float]


class Fitted(Record):
    """What turns a network's outputs into predictions, in one fold or in the whole model.

    `calibration` is the image model's, and `other_calibrations` are by the other models' names.
    """

    calibration: Calibration
    clinical: Clinical | None = None
    other_calibrations: dict[str, Calibration] = Field(default_factory=dict)

    @property
    def calibrations(self) -> dict[str, Calibration]:
        return {IMAGE: self.calibration, **self.other_calibrations}

    @property
    def deciding(self) -> Calibration:
        """The calibration of the model whose calls are given."""
        return self.calibrations[COMBINED if self.clinical else IMAGE]

    @property
    def covariates(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(t.column for t in self.clinical.terms)) if self.clinical else ()

    def far_covariates(self, values: Mapping[str, object]) -> list[str]:
        terms = self.clinical.terms if self.clinical else ()
        return [term.column for term in terms if term.is_far(values.get(term.column))]

    def recalibrated(self, changed: dict[str, Calibration]) -> Self:
        others = self.calibrations | changed
        update = {"calibration": others.pop(IMAGE), "other_calibrations": others}
        return self.model_copy(update=update)


class FoldInfo(Fitted):
    """One fold's model. Its calibration was fitted inside the fold's training part.

    `kind` names its `members` networks, which are averaged with mean pooling if that has a share.
    """

    name: str
    kind: str
    epoch: int
    mean_pooling_share: float = 0.0
    members: int = 1


class Lab(Record):
    """What `calibrate` has fitted to another lab's slides.

    Attributes:
        fitted: Which of "calls", "false-alarm rates" and "novelty".
        centre: The lab's mean feature, from which novelty is measured.
        limit: The distance from there that counts as a novelty of 1.
    """

    slides: int
    fitted: tuple[str, ...]
    centre: tuple[float, ...] = ()
    limit: float = 1.0


class ModelInfo(Fitted):
    """A saved model's description.

    Attributes:
        model_id: Identifies the weights, and all that turns their outputs into calls.
        is_edited: Whether someone has changed that since the model was saved.
        parent_id: The model from which `calibrate` made this one.
        inputs_digest: Identifies what was trained on, and how.
        model: What --model was. Each fold says which kind of model that meant.
        independent_patches: Whether a patch's logits are the same in any slide.
        gives_patch_probability: Whether those logits are a probability, and not only a score.
        calibrates_patch_probability: Whether the slides' calibration applies to that too.
        runs_hot: Whether nothing in training held normal patches' probability down.
        splits_digest: Identifies who was in which fold, unless `inputs_digest` does.
        calibrated_on: The parts of the folds whose outputs `calibration` was fitted on.
        details: What else the task has read from the table, such as its grades.
        has_maps: Whether the model says anything of single patches.
        classes: The names of the model's outputs.
        used_roi: Whether only annotated regions of its slides were tiled.
        roi_classes: The classes of those regions, if only some were chosen.
        has_patients: Whether the training knew its slides' patients.
        patient_column: The --patient-column of the training, which a later table may have too.
        patient_pattern: Its --patient-pattern, by which later slides' names are checked.
        training_slides: Hashes of the slides' contents, which identify no person.
        training_patients: Hashes of the patients' ids. An id is easily guessed from its hash, so
            these are stored beside model/, and a model that was sent away has none.
    """

    format_version: int = RECORD_VERSION
    patchlight_version: str = VERSION
    model_id: str
    inputs_digest: str = Field(validation_alias="basis", serialization_alias="basis")
    task: str = "classification"
    model: str
    options: dict[str, Any]
    schedule: dict[str, Any]
    independent_patches: bool
    gives_patch_probability: bool
    calibrates_patch_probability: bool = False
    runs_hot: bool
    target: str | None
    classes: tuple[str, ...]
    positive: str | None
    background: str | None = None
    details: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    has_maps: bool = True
    origin: Origin
    tissue: TissueChoice | None
    used_roi: bool
    roi_classes: tuple[str, ...] = ()
    slides: int
    marked_slides: int = 0
    views: int = 0
    folds: tuple[FoldInfo, ...]
    aim: OperatingPoint | None = None
    is_edited: bool = False
    parent_id: str = ""
    coverage: float
    weights_sha256: str
    splits_digest: str = ""
    calibrated_on: Literal["test", "validation"] = "test"
    map_check: MapCheck | None = None
    lab: Lab | None = None
    training_cohort: TrainingCohort | None = None
    has_patients: bool = False
    patient_column: str | None = None
    patient_pattern: str | None = None
    training_slides: tuple[str, ...]
    training_patients: tuple[str, ...] = Field(default=(), exclude=True)

    _upgraded = model_validator(mode="before")(upgraded_model)

    @model_validator(mode="after")
    def _names_no_other_code(self) -> Self:
        if not set(self.kinds) <= {self.model, *MODELS, BURDEN}:
            raise ValueError("a fold is of no known kind")
        return self

    @property
    def kinds(self) -> list[str]:
        return list(dict.fromkeys(fold.kind for fold in self.folds))

    def identified(self) -> Self:
        """The description with the id that follows from it."""
        # As it will be read back, or a fit that ends at 0 would be another model's at 0.0.
        stored = self.model_validate_json(self.model_dump_json(by_alias=True))
        fitted = stored.model_dump(include={*Fitted.model_fields, "lab"}, exclude_defaults=True)
        model_id = digest(self.inputs_digest, self.weights_sha256, fitted)
        return self.model_copy(update={"model_id": model_id})

    def aim_for(self, positive: str | None) -> OperatingPoint | None:
        """The operating point in the terms of the class that is taken as positive."""
        if not self.aim or self.task != "classification" or positive == self.positive:
            return self.aim
        if self.aim.measure == "threshold":
            return OperatingPoint(measure="threshold", value=1 - self.aim.value)
        other = "specificity" if self.aim.measure == "sensitivity" else "sensitivity"
        return self.aim.model_copy(update={"measure": other})

    def fitted_for(self, fold: str | None) -> Fitted:
        """What made a fold's predictions, or a new slide's."""
        return next((each for each in self.folds if each.name == fold), self)

    def network_share(self, fold: str | None = None) -> float:
        """The network's part in a fold's outputs, or in all folds' together."""
        shares = [each.mean_pooling_share for each in self.folds if fold in (None, each.name)]
        return round(1 - sum(shares) / len(shares), 3)

    @property
    def needs_positions(self) -> bool:
        return self.options.get("neighbours") or self.options.get("position", "none") != "none"

    @property
    def ordinary_novelty(self) -> float:
        """The novelty that 95% of ordinary slides stay under, from the training's quartiles."""
        cohort = self.training_cohort
        if cohort is None or not cohort.values.get("novelty") or (self.lab and self.lab.centre):
            return 1.0
        median, upper = cohort.values["novelty"], cohort.quartiles["novelty"][1]
        return upper * (upper / median) ** 1.44  # As in a log-normal distribution.

    def require_named(self, model_class: str | None) -> None:
        """Refuse to import a user's own class unless the user has just named it."""
        if is_own_code(self.model) and model_class != self.model:
            raise InputError(
                "This model is of its author's own class, and a model's folder never imports "
                f"code. If you trust that code, give --model {self.model} (model_class= in Python)."
            )
        if model_class not in (None, self.model):
            raise InputError(
                f"--model is {model_class}, but this model is {self.model}. Leave it out."
            )

    def was_trained_on(self, patient: str) -> bool:
        """Whether this is a training patient's id, or a slide's name that holds such an id."""
        if not self.training_patients:
            return False
        ids = [patient]
        in_name = self.patient_pattern and re.search(self.patient_pattern, patient)
        if in_name and in_name[1]:
            ids.append(in_name[1])
        return any(patient_digest(self.inputs_digest, id) in self.training_patients for id in ids)

    def read_weights(self, folder: Path) -> bytes:
        """The weights file's bytes. A file that is not this model's is refused."""
        path = folder / WEIGHTS_FILE
        weights = path.read_bytes() if path.is_file() else None
        if weights is None or hashlib.sha256(weights).hexdigest() != self.weights_sha256:
            raise InputError(f"{path} is missing, or is not this model's. Copy the model again.")
        return weights


def patient_digest(salt: str, patient: str) -> str:
    return digest(salt, same_id(patient))


class _TrainingPatients(Record):
    """training-patients.json. `salt` is the `inputs_digest` of their model."""

    format_version: int = RECORD_VERSION
    salt: str
    digests: tuple[str, ...]


def save_training_patients(folder: OutputFolder, info: ModelInfo) -> None:
    patients = _TrainingPatients(salt=info.inputs_digest, digests=info.training_patients)
    patients.save(folder.training_patients)


def with_training_patients(info: ModelInfo, model_folder: Path) -> ModelInfo:
    """The description with its patients, if they are stored beside the model's folder."""
    stored = load_record(_TrainingPatients, OutputFolder(model_folder.parent).training_patients)
    if stored is None or stored.salt != info.inputs_digest:
        return info
    return info.model_copy(update={"training_patients": stored.digests})


def save_model(folder: Path, info: ModelInfo, weights: bytes) -> None:
    save_training_patients(OutputFolder(folder.parent), info)
    with atomic(folder) as private:
        private.mkdir()
        (private / WEIGHTS_FILE).write_bytes(weights)
        info.save(private / INFO_FILE)


def find_model(path: Path) -> tuple[Path, ModelInfo]:
    """A model's folder and description, from a training's output folder or its model/."""
    finish_replacement(OutputFolder(path.parent if path.name == "model" else path))
    for folder in (OutputFolder(path).model, path):
        if (folder / INFO_FILE).is_file():
            if info := load_record(ModelInfo, folder / INFO_FILE):
                return folder, with_training_patients(_as_it_stands(info, folder), folder.resolve())
            raise InputError(f"{folder / INFO_FILE} is damaged. Copy the model again.")
    raise InputError(
        f"{path} holds no model. Give the output folder of 'patchlight train' or 'run', or the "
        "model/ in it."
    )


class _Copy(Record):
    """The part of result.json that repeats model.json."""

    format_version: int = RECORD_VERSION
    model: ModelInfo


def _as_it_stands(info: ModelInfo, folder: Path) -> ModelInfo:
    """A model whose threshold or calibration was changed by hand is another model."""
    is_edited = info.identified() != info
    if info.patchlight_version == FIRST_VERSION:  # Its id is of the weights alone.
        copy = load_record(_Copy, OutputFolder(folder.parent).result)
        is_same = copy and copy.model.model_id == info.model_id
        is_edited = bool(copy and is_same and copy.model.calibration != info.calibration)
    return info.identified().model_copy(update={"is_edited": True}) if is_edited else info
