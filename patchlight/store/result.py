"""Opening the result in an output folder, and guarding it against being replaced by another.

`open_result` is the one way to a stored result. Its callers need not know whether a replacement
was interrupted, or which release wrote the folder.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn

from pydantic import Field, model_validator

from patchlight.errors import InputError
from patchlight.release import VERSION
from patchlight.settings import TableSettings
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import Metrics, read_metrics
from patchlight.store.model_info import ModelInfo
from patchlight.store.outcomes import read_outcomes
from patchlight.store.predictions import (
    SlidePrediction,
    novelty_limit,
    read_predictions,
    write_predictions,
)
from patchlight.store.records import Record, load_record
from patchlight.store.replacement import finish_replacement
from patchlight.store.upgrades import (
    RECORD_VERSION,
    predictions_in_outcomes,
    predictions_in_tables,
    upgraded_result,
)
from patchlight.text import listing

Kind = Literal["train", "predict"]
RECORD_IS_LOST = "holds a result whose result.json is damaged or lost, and this is another"
# The settings that decide which cells of the label table are read.
_TABLE_SETTINGS = {
    "site",
    "folds_by_site",
    "fold_column",
    "task",
    "covariate",
    *TableSettings.model_fields,
}
# The values of these keys of `asked` are digests, which would mean nothing in a message.
_DIGESTS = ("label table", "model id", "splits")


class ResultRecord(Record):
    """result.json: what the user asked for and, once there are results, the model.

    Attributes:
        asked: All that decides the result, besides the features.
        has_prediction_files: False in formats 1 and 2, which kept predictions in other files.
        slides: The slides that a training used.
        folds: The fold that tests each patient of a training.
        features: For each slide of a training, a digest of its features and how they were made.
        training_seconds: How long the folds took to train, added up.
        model_folder: Where the model that predicted was, if its patients were known there.
    """

    format_version: int = RECORD_VERSION
    patchlight_version: str = VERSION
    kind: Kind
    asked: dict[str, Any]
    model: ModelInfo | None = None
    is_complete: bool = False
    has_prediction_files: bool = True
    slides: tuple[str, ...] = ()
    folds: dict[str, str] = Field(default_factory=dict)
    features: dict[str, str] = Field(default_factory=dict)
    training_seconds: float | None = None
    model_folder: str = ""

    _upgraded = model_validator(mode="before")(upgraded_result)

    @property
    def fold_seed(self) -> int | None:
        """The seed of a training's folds. It is recorded only if it differs from --seed."""
        return self.asked.get("fold_seed", self.asked.get("seed"))


@dataclass(frozen=True)
class StoredResult:
    """The result in a folder, which may be missing or unfinished.

    The attributes are from the moment of opening, and the methods read the files at every call.
    Another job may replace the result at any time, so open it again rather than keep it.

    Attributes:
        record: None if result.json is missing or damaged.
        kind: The command that made the result, or None if there is no record.
        model: None if there is no record, or while the folder's first training is unfinished.
    """

    folder: OutputFolder
    record: ResultRecord | None
    kind: Kind | None
    model: ModelInfo | None

    def is_record_lost(self) -> bool:
        """Whether a result is there although result.json is damaged or lost."""
        if self.record is not None:
            return False
        has_result = self.folder.model.exists() or self.folder.table("predictions").exists()
        # Another job may have written both the record and the result since this one was opened.
        return has_result and _read_record(self.folder) is None

    def finished(self) -> "FinishedResult":
        """This result, for a command that needs predictions. Raises InputError if it has none."""
        folder = self.folder
        if self.record is not None and self.model is not None:
            return FinishedResult(folder, self.record, self.record.kind, self.model)
        if self.is_record_lost() and folder.table("predictions").exists():
            raise InputError(
                f"{folder.result} is damaged or lost. Run the command that made it again."
            )
        raise InputError(
            f"{folder.root} holds no predictions. Give the output folder of a finished "
            "'patchlight run', 'train' or 'predict'."
        )

    def metrics(self) -> Metrics:
        """The metrics, with no field set if they are missing or damaged."""
        return read_metrics(self.folder)

    def predictions(self) -> dict[str, SlidePrediction]:
        """The model's valid predictions, by slide."""
        if self.record is None or self.model is None:
            return {}
        stored = _all_predictions(self.folder, self.record, self.model)
        if self.kind == "predict":
            stored = _current_predictions(self.folder, stored, self.model)
        return {prediction.slide: prediction for prediction in stored}

    def check_request(self, kind: Kind, asked: dict[str, Any], overwrite: bool) -> None:
        """Refuse to mix this result with another, or to replace it without --overwrite."""
        folder = self.folder
        if kind == "predict" and (folder.model.exists() or self.kind == "train"):
            raise InputError(
                f"{folder.root} holds a trained model and its cross-validation, which 'predict' "
                "never writes into. Choose another folder with --out."
            )
        if self.record is None or overwrite:
            return
        if self.kind != kind:
            refuse_replacing(folder, "holds the predictions of a model")
        differences = _differences(self.record.asked, asked)
        if differences:
            refuse_replacing(folder, f"holds another result: its {'; its '.join(differences)}")


@dataclass(frozen=True)
class FinishedResult(StoredResult):
    """A result that is known to have a record and a model."""

    record: ResultRecord
    kind: Kind
    model: ModelInfo


def open_result(folder: OutputFolder, *, for_writing: bool = False) -> StoredResult:
    """Open a folder's result, after finishing any interrupted replacement of it.

    Old formats are upgraded in memory, and nothing else is written. A command that is about to
    change predictions or outcomes opens the result `for_writing`, which also moves the predictions
    of an old `predict` folder into today's files. A training's files are never migrated.
    """
    if not folder.is_staged:
        finish_replacement(folder)
    record = _read_record(folder)
    if record is None:
        return StoredResult(folder, None, None, None)
    result = StoredResult(folder, record, record.kind, record.model)
    if for_writing and record.kind == "predict" and not record.has_prediction_files:
        write_predictions(folder, result.predictions().values())
        record = ResultRecord(kind="predict", asked=record.asked, model=record.model)
        record.save(folder.result)
        result = StoredResult(folder, record, record.kind, record.model)
    return result


def open_folder(root: Path) -> OutputFolder:
    """The paths in a folder, after finishing any interrupted replacement of its result.

    This is for a place that may not be patchlight's, so it does not read result.json.
    """
    folder = OutputFolder(root)
    finish_replacement(folder)
    return folder


def refuse_replacing(folder: OutputFolder, problem: str) -> NoReturn:
    raise InputError(
        f"{folder.root} {problem}. Choose another folder with --out, or replace the result with "
        "--overwrite, which keeps the features."
    )


def _read_record(folder: OutputFolder) -> ResultRecord | None:
    return load_record(ResultRecord, folder.result)


def _all_predictions(
    folder: OutputFolder, record: ResultRecord, model: ModelInfo
) -> list[SlidePrediction]:
    if record.has_prediction_files:
        return list(read_predictions(folder, model.model_id).values())
    if record.kind == "train":
        return predictions_in_tables(folder, SlidePrediction, model.model_id, model.classes)
    return predictions_in_outcomes(folder, SlidePrediction)


def _current_predictions(
    folder: OutputFolder, stored: list[SlidePrediction], model: ModelInfo
) -> list[SlidePrediction]:
    """The predictions of slides that are still done, with the novelty limit of that cohort."""
    done = {slide for slide, outcome in read_outcomes(folder).items() if outcome.status == "done"}
    current = [p for p in stored if p.slide in done and p.model_id == model.model_id]
    limit = novelty_limit([p.novelty for p in current], model.ordinary_novelty)
    return [
        p if p.novelty_limit == limit else p.model_copy(update={"novelty_limit": limit})
        for p in current
    ]


def _differences(stored: dict[str, Any], asked: dict[str, Any]) -> list[str]:
    """A phrase for each way in which a request differs from the stored one."""
    names = [name for name in asked | stored if stored.get(name) != asked.get(name)]
    # These settings change the table's digest too, although the table itself may be the same.
    if _TABLE_SETTINGS.intersection(names):
        names = [name for name in names if name != "label table"]
    return [_difference(name, stored.get(name), asked.get(name)) for name in names]


def _difference(name: str, old: object, new: object) -> str:
    if name == "annotations":
        return "annotations are different"
    if name in _DIGESTS:
        return f"{name} is another"
    if isinstance(old, list):
        old = listing(old)
    if isinstance(new, list):
        new = listing(new)
    if old is None:
        return f"{name} is not set, and now {new or 'it is not'}"
    if new is None:
        return f"{name} is {old}, and is now left at its default"
    return f"{name} is {old}, not {new}"
