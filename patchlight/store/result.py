"""result.json, which says which result a folder holds, and that result's predictions."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NoReturn

from pydantic import Field, model_validator

from patchlight.errors import InputError
from patchlight.release import VERSION
from patchlight.settings import TableSettings
from patchlight.store.folder import OutputFolder
from patchlight.store.model_info import ModelInfo
from patchlight.store.outcomes import read_outcomes
from patchlight.store.predictions import (
    SlidePrediction,
    novelty_limit,
    read_predictions,
    write_predictions,
)
from patchlight.store.records import Record, load_record, read_own_table
from patchlight.store.replacement import finish_replacement
from patchlight.store.upgrades import RECORD_VERSION, upgraded_result
from patchlight.text import listing

Kind = Literal["train", "predict"]
UNRECORDED = "holds a result whose result.json is damaged or lost, and this is another"
_CHOOSE_CELLS = {
    "site",
    "folds_by_site",
    "fold_column",
    "task",
    "covariate",
    *TableSettings.model_fields,
}
_IDS = ("label table", "model id", "splits")


class ResultRecord(Record):
    """What the user asked for and, once it has given results, the model.

    Attributes:
        slides: Those that a training used.
        folds: The fold that tests each of its patients.
        features: For each of its slides, a digest of the features and of how they were made.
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
    model_folder: str = ""

    _upgraded = model_validator(mode="before")(upgraded_result)


def read_result(folder: OutputFolder) -> ResultRecord | None:
    return load_record(ResultRecord, folder.result)


def check_result(folder: OutputFolder, kind: Kind, asked: dict[str, Any], overwrite: bool) -> None:
    """Refuse to mix two results, or to replace one that the user did not say to."""
    result = read_result(folder)
    if kind == "predict" and (folder.model.exists() or (result and result.kind == "train")):
        raise InputError(
            f"{folder.root} holds a trained model and its cross-validation, which 'predict' never "
            "writes into. Choose another folder with --out."
        )
    if result is None or overwrite:
        return
    if result.kind != kind:
        refuse_replacing(folder, "holds the predictions of a model")
    names = [
        name for name in {**asked, **result.asked} if result.asked.get(name) != asked.get(name)
    ]
    # The table's digest covers the columns that were read, so it follows these.
    if set(names) & _CHOOSE_CELLS:
        names = [name for name in names if name != "label table"]
    if names:
        phrases = (_change(name, result.asked.get(name), asked.get(name)) for name in names)
        refuse_replacing(folder, f"holds another result: its {'; its '.join(phrases)}")


def _change(name: str, old: object, new: object) -> str:
    if name == "annotations":
        return "marked regions are others"
    if name in _IDS:
        return f"{name} is another"
    old, new = (listing(value) if isinstance(value, list) else value for value in (old, new))
    if old is None or new is None:
        return f"{name} is {'not set' if old is None else old}, and now {new or 'it is not'}"
    return f"{name} is {old}, not {new}"


def refuse_replacing(folder: OutputFolder, problem: str) -> NoReturn:
    raise InputError(
        f"{folder.root} {problem}. Choose another folder with --out, or replace the result with "
        "--overwrite, which keeps the features."
    )


def has_unrecorded_result(folder: OutputFolder) -> bool:
    """Whether a result is there although result.json is damaged or lost."""
    is_there = folder.model.exists() or folder.table("predictions").exists()
    return is_there and read_result(folder) is None


def clear_tables(folder: OutputFolder) -> None:
    """Remove what sums up an earlier result, so that none of it passes for the new one's."""
    tables = [folder.table(name) for name in ("predictions", "patients", "lesions", "cohort")]
    figures = [path for path in folder.figures.glob("*") if path.suffix in (".svg", ".csv")]
    for path in (*tables, *figures, folder.metrics, folder.report):
        path.unlink(missing_ok=True)


def require_result(root: Path) -> tuple[Kind, ModelInfo]:
    finish_replacement(folder := OutputFolder(root))
    if has_unrecorded_result(folder) and folder.table("predictions").exists():
        raise InputError(f"{folder.result} is damaged or lost. Run the command that made it again.")
    result = read_result(folder)
    if result is None or result.model is None:
        raise InputError(
            f"{root} holds no predictions. Give the output folder of a finished 'patchlight run', "
            "'train' or 'predict'."
        )
    return result.kind, result.model


def stored_predictions(folder: OutputFolder) -> dict[str, SlidePrediction]:
    """The predictions of the folder's result, by slide, whichever release wrote it."""
    result = read_result(folder)
    if result is None or result.model is None:
        return {}
    model_id, is_training = result.model.model_id, result.kind == "train"
    if result.has_prediction_files:
        stored = list(read_predictions(folder, model_id).values())
    else:
        stored = _from_tables(folder, result.model) if is_training else [*_from_outcomes(folder)]
    if is_training:
        return {prediction.slide: prediction for prediction in stored}
    done = {slide for slide, outcome in read_outcomes(folder).items() if outcome.status == "done"}
    stored = [p for p in stored if p.slide in done and p.model_id == model_id]
    novelties = [prediction.novelty for prediction in stored]
    limit = {"novelty_limit": novelty_limit(novelties, result.model.ordinary_novelty)}
    return {prediction.slide: prediction.model_copy(update=limit) for prediction in stored}


def migrate_predictions(folder: OutputFolder) -> None:
    """Move predictions out of a folder's outcomes, before extraction writes those again."""
    result = read_result(folder)
    if result and result.kind == "predict" and not result.has_prediction_files:
        write_predictions(folder, stored_predictions(folder).values())
        ResultRecord(kind="predict", asked=result.asked, model=result.model).save(folder.result)


def _from_outcomes(folder: OutputFolder) -> Iterator[SlidePrediction]:
    for path in sorted(folder.outcomes.glob("[!.]*.json")):
        with suppress(ValueError, KeyError):
            yield SlidePrediction.model_validate(json.loads(path.read_bytes())["prediction"])


def _from_tables(folder: OutputFolder, info: ModelInfo) -> list[SlidePrediction]:
    def of_bag(row: dict[str, str]) -> dict[str, object]:
        logits, rest = [row[f"logit_{name}"] for name in info.classes], row["prediction_set"]
        in_set: list[str] = []
        for name in info.classes:  # A class's own name may hold the separator.
            if f"{rest} | ".startswith(f"{name} | "):
                rest, in_set = rest[len(name) + 3 :], [*in_set, name]
        return row | {"logits": logits, "prediction_set": in_set or None}

    try:
        patients = {row["patient"]: row for row in read_own_table(folder.table("patients"))}
        return [
            SlidePrediction.model_validate(
                {column: cell for column, cell in row.items() if cell}
                | {"model_id": info.model_id, "of_slide": of_bag(row)}
                | {"of_patient": of_bag(patients[row["patient"]])}
            )
            for row in read_own_table(folder.table("predictions"))
        ]
    except (FileNotFoundError, KeyError, ValueError) as error:
        raise InputError(
            f"predictions.csv or patients.csv in {folder.root} is missing or was saved again by "
            "another program. Delete both, and run 'patchlight train' again to restore them."
        ) from error
