"""result.json, which says which result a folder holds."""

from pathlib import Path
from typing import Any, Literal, NoReturn

from pydantic import Field, model_validator

from patchlight.errors import InputError
from patchlight.release import VERSION
from patchlight.store.folder import OutputFolder
from patchlight.store.model_info import ModelInfo
from patchlight.store.records import Record, load_record
from patchlight.store.replacement import finish_replacement
from patchlight.store.settings import TableSettings
from patchlight.store.upgrades import RECORD_VERSION, upgraded_result
from patchlight.text import listing

Kind = Literal["train", "predict"]
UNRECORDED = "holds a result whose result.json is damaged or lost, and this is another"
_CHOOSE_CELLS = {"site", "fold_column", "task", "covariate", *TableSettings.model_fields}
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
