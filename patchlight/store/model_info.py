"""model.json: the description of a saved model, which can be read without loading its weights."""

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
from patchlight.heatmaps.records import FalseAlarms
from patchlight.models.catalog import BURDEN, MODELS
from patchlight.models.tuning import NETWORK_SETTINGS, Candidate
from patchlight.own_code import is_own_code
from patchlight.release import VERSION
from patchlight.store.drift import TrainingCohort
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import MapCheck
from patchlight.store.recipe import Origin, TissueChoice
from patchlight.store.records import Record, digest, load_record
from patchlight.store.replacement import finish_replacement
from patchlight.store.upgrades import (
    FIRST_VERSION,
    RECORD_VERSION,
    upgraded_model,
    upgraded_weights,
)
from patchlight.text import same_id

INFO_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"

# The models whose outputs are calibrated, by the names under which their calibrations are stored.
IMAGE = "image"  # The MIL model.
BASELINE = "baseline"  # A linear model of a bag's mean feature, for comparison.
CLINICAL = "clinical"  # A model of the covariates alone.
COMBINED = "combined"  # A model of the covariates and the image model's outputs.

# A covariate is far out of range beyond this many widths of the training range from its middle.
FAR_FROM_RANGE = 0.75
# In a normal distribution, the 95th percentile lies this much further above the upper quartile
# than the upper quartile lies above the median.
QUARTILE_TO_95TH_PERCENTILE = 1.44


class Calibration(Record):
    """The fitted values that turn a model's raw outputs into a prediction.

    Attributes:
        temperature: One divisor for all outputs, or one for each. The patches' evidence is divided
            by it too, so that the evidence still adds up to the outputs.
        offset: Added to each output after the division, and shared among the patches' evidence.
        threshold: With two classes, the probability from which the second is predicted.
        least_probability: A class this likely is in the prediction set. None gives no set.
        parameters: Further values that a task has fitted, by name.
        why_not: The reason why no calibration could be fitted. Empty if one was fitted.
        is_at_limit: Whether the fit of the temperature or slope ended at its bound.
        threshold_set_on: The number of cases from which the threshold was set: positive cases
            for a sensitivity, and negative cases for a specificity.
        false_alarms: The model's findings in held-out background slides.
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
        """Calibrate raw outputs."""
        return np.asarray(outputs, np.float64) / self.temperature + self._offset_or_zero

    def undo(self, logits: tuple[float, ...]) -> NDArray[np.float64]:
        """Recover the raw outputs from calibrated logits."""
        return (np.array(logits) - self._offset_or_zero) * self.temperature

    @property
    def _offset_or_zero(self) -> tuple[float, ...] | int:
        return self.offset or 0


class OperatingPoint(Record):
    """The sensitivity or specificity that a threshold is to give, or that threshold itself."""

    measure: Literal["sensitivity", "specificity", "threshold"]
    value: float

    def __str__(self) -> str:
        if self.measure == "threshold":
            return f"a threshold of {self.value:g}"
        return f"a {self.measure} of {100 * self.value:g}%"


class Term(Record):
    """One input of the clinical model: a numeric covariate, or the indicator of one category.

    Attributes:
        column: The covariate's column in the label table.
        group: The category that the term indicates. None for a numeric covariate.
        span: The least and the greatest value of a numeric covariate in training.
    """

    column: str
    group: str | None = None
    centre: float
    scale: float = 1.0
    span: tuple[float, float] | None = None

    def is_far(self, value: object) -> bool:
        """Whether a value lies well outside the range of the training patients."""
        if self.span is None or not isinstance(value, float):
            return False
        least, greatest = self.span
        middle = (least + greatest) / 2
        return abs(value - middle) > FAR_FROM_RANGE * (greatest - least)


class Clinical(Record):
    """The weights of the clinical and combined models, as (terms and a bias, outputs).

    `image` is the weight of each of the image model's outputs in the combined model.
    """

    terms: list[Term]
    alone: list[list[float]]
    combined: list[list[float]]
    image: list[float]


class Fitted(Record):
    """All that is fitted on top of a network's outputs, for one fold or for the saved model.

    Attributes:
        calibration: The image model's calibration.
        clinical: The models that use covariates, if the training had covariates.
        other_calibrations: The calibrations of the baseline, clinical and combined models.
    """

    calibration: Calibration
    clinical: Clinical | None = None
    other_calibrations: dict[str, Calibration] = Field(default_factory=dict)

    @property
    def calibrations(self) -> dict[str, Calibration]:
        return {IMAGE: self.calibration, **self.other_calibrations}

    @property
    def main_model(self) -> str:
        """The name of the model whose predictions are reported."""
        return COMBINED if self.clinical else IMAGE

    @property
    def final_calibration(self) -> Calibration:
        """The calibration of the model whose predictions are reported."""
        return self.calibrations[self.main_model]

    @property
    def covariates(self) -> tuple[str, ...]:
        """The covariates' column names."""
        if self.clinical is None:
            return ()
        return tuple(dict.fromkeys(term.column for term in self.clinical.terms))

    def far_covariates(self, values: Mapping[str, object]) -> list[str]:
        """The columns whose values lie well outside the range of the training patients."""
        if self.clinical is None:
            return []
        terms = self.clinical.terms
        return [term.column for term in terms if term.is_far(values.get(term.column))]

    def recalibrated(self, changed: dict[str, Calibration]) -> Self:
        """A copy in which the named calibrations are added or replaced."""
        others = self.calibrations | changed
        of_image = others.pop(IMAGE)
        return self.model_copy(update={"calibration": of_image, "other_calibrations": others})


class Trial(Record):
    """Values that --tune has tried in a fold, with their results on its held-out training bags."""

    values: Candidate
    measure: float | None
    loss: float | None


class FoldInfo(Fitted):
    """One fold's model. Its calibration was fitted inside the fold's training part.

    Attributes:
        kind: The name of the networks' architecture.
        mean_pooling_share: The weight of mean pooling in the average with the networks.
        members: The number of networks in the fold's ensemble.
        history: For each member, every epoch's training loss and validation loss.
        validation: The task's main measure on the validation part, if that is reported.
        tuned: The values that --tune chose for this fold, out of `trials`.
    """

    name: str
    kind: str
    epoch: int
    mean_pooling_share: float = 0.0
    members: int = 1
    history: list[list[tuple[float, float | None]]] = Field(default_factory=list)
    validation: float | None = None
    tuned: Candidate = Field(default_factory=dict)
    trials: tuple[Trial, ...] = ()

    @property
    def options(self) -> Candidate:
        """The options of its networks that differ from the model's."""
        return {name: value for name, value in self.tuned.items() if name in NETWORK_SETTINGS}

    def history_rows(self) -> list[dict[str, object]]:
        """The fold's rows of history.csv."""
        rows: list[dict[str, object]] = []
        for member, epochs in enumerate(self.history):
            for epoch, (training, validation) in enumerate(epochs, 1):
                place = {"fold": self.name, "member": member, "epoch": epoch}
                rows.append(place | {"train_loss": training, "validation_loss": validation})
        return rows


class Lab(Record):
    """What `calibrate` has fitted to another lab's slides.

    Attributes:
        fitted: The parts that were fitted: "calls" (the predictions), "false-alarm rates" and
            "novelty".
        centre: The lab's mean feature, from which novelty is measured.
        limit: The distance from `centre` that counts as a novelty of 1.
    """

    slides: int
    fitted: tuple[str, ...]
    centre: tuple[float, ...] = ()
    limit: float = 1.0


class ModelInfo(Fitted):
    """A saved model's description.

    Attributes:
        model_id: Identifies the weights, and all that turns their outputs into predictions.
        is_edited: Whether someone has changed the calibration since the model was saved.
        parent_id: The model from which `calibrate` made this one.
        inputs_digest: Identifies what was trained on, and how.
        model: What --model was. Each fold says which kind of model that meant.
        independent_patches: Whether a patch's logits are the same in any slide.
        gives_patch_probability: Whether those logits are a probability, and not only a score.
        calibrates_patch_probability: Whether the slides' calibration applies to patches too.
        runs_hot: Whether normal patches may get high probabilities, because the training loss
            did not penalise that.
        splits_digest: Identifies the assignment to folds. Empty if `inputs_digest` includes it.
        calibrated_on: The parts of the folds whose outputs `calibration` was fitted on.
        details: What else the task has read from the table, such as its grades.
        has_maps: Whether the model gives scores to single patches.
        marked_slides: The number of training slides that had annotations.
        aim: The operating point that was asked for, if any.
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
    def _require_known_kinds(self) -> Self:
        """A fold must not name code to import that --model does not name."""
        if not set(self.kinds) <= {self.model, *MODELS, BURDEN}:
            raise ValueError("a fold is of no known kind")
        return self

    @property
    def kinds(self) -> list[str]:
        return list(dict.fromkeys(fold.kind for fold in self.folds))

    def identified(self) -> Self:
        """The description with the id that follows from it."""
        # Hash the values as they will be read back: 0 and 0.0 would give different ids.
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
        """The calibrations of the named fold, or the saved model's for a slide of no fold."""
        for each in self.folds:
            if each.name == fold:
                return each
        return self

    def network_share(self, fold: str | None = None) -> float:
        """The network's weight against mean pooling, in one fold or averaged over all folds."""
        shares = [each.mean_pooling_share for each in self.folds if fold in (None, each.name)]
        return round(1 - sum(shares) / len(shares), 3)

    @property
    def unit(self) -> str:
        """What its training counted. Earlier releases did not say, and spoke of patients."""
        is_stated = self.patchlight_version == VERSION
        return "slide" if is_stated and not self.has_patients else "patient"

    @property
    def needs_positions(self) -> bool:
        """Whether the model takes the patches' positions as well as their features."""
        if self.options.get("neighbours"):
            return True
        return self.options.get("position", "none") != "none"

    @property
    def ordinary_novelty(self) -> float:
        """The novelty that 95% of ordinary slides stay under, taking novelty to be log-normal."""
        cohort = self.training_cohort
        if cohort is None or not cohort.values.get("novelty"):
            return 1.0
        if self.lab and self.lab.centre:  # Novelty is no longer measured as it was in training.
            return 1.0
        median = cohort.values["novelty"]
        _, upper_quartile = cohort.quartiles["novelty"]
        return upper_quartile * (upper_quartile / median) ** QUARTILE_TO_95TH_PERCENTILE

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
        if self.patient_pattern:
            match = re.search(self.patient_pattern, patient)
            if match and match[1]:
                ids.append(match[1])
        return any(patient_digest(self.inputs_digest, id) in self.training_patients for id in ids)

    def current_tensors(self, stored: dict[str, Any]) -> dict[str, Any]:
        """The tensors of its weights file, as today's networks take them."""
        return upgraded_weights(stored, self.options)

    def read_weights(self, folder: Path) -> bytes:
        """The weights file's bytes. A file that is not this model's is refused."""
        path = folder / WEIGHTS_FILE
        weights = path.read_bytes() if path.is_file() else None
        if weights is None or hashlib.sha256(weights).hexdigest() != self.weights_sha256:
            raise InputError(f"{path} is missing, or is not this model's. Copy the model again.")
        return weights


def patient_digest(salt: str, patient: str) -> str:
    """The hash under which a training patient's id is stored."""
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
    """Write a model's folder atomically, with its training patients in a file beside it."""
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
            info = load_record(ModelInfo, folder / INFO_FILE)
            if info is not None:
                info = _with_edits_detected(info, folder)
                return folder, with_training_patients(info, folder.resolve())
            raise InputError(f"{folder / INFO_FILE} is damaged. Copy the model again.")
    raise InputError(
        f"{path} holds no model. Give the output folder of 'patchlight train' or 'run', or the "
        "model/ in it."
    )


class _ModelInResult(Record):
    """The part of result.json that repeats model.json."""

    format_version: int = RECORD_VERSION
    model: ModelInfo


def _with_edits_detected(info: ModelInfo, folder: Path) -> ModelInfo:
    """Give a new id to a model whose threshold or calibration was changed by hand."""
    if not _was_edited(info, folder):
        return info
    return info.identified().model_copy(update={"is_edited": True})


def _was_edited(info: ModelInfo, folder: Path) -> bool:
    if info.patchlight_version != FIRST_VERSION:
        return info.identified() != info
    # The first release's ids cover only the weights, so compare with the copy in result.json.
    copy = load_record(_ModelInResult, OutputFolder(folder.parent).result)
    if copy is None or copy.model.model_id != info.model_id:
        return False
    return copy.model.calibration != info.calibration
