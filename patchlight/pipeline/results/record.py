"""result.json: which one result a folder holds."""

from pathlib import Path
from typing import Any, Literal

from patchlight.errors import InputError
from patchlight.pipeline.features.recipe import differences
from patchlight.pipeline.folder import OutputFolder, Record, load_record
from patchlight.pipeline.training.model_info import MODEL_VERSION, ModelInfo

Kind = Literal["train", "predict"]
_IDS = ("label table", "model id", "splits")


class ResultRecord(Record):
    """`asked` is what the user chose. `model` is there once a model has given results."""

    format_version: int = MODEL_VERSION
    kind: Kind
    asked: dict[str, Any]
    model: ModelInfo | None = None
    is_complete: bool = False

    @classmethod
    def of(cls, kind: Kind, asked: dict[str, Any], model: ModelInfo) -> "ResultRecord":
        """Its version is its model's, so an earlier release still opens what it could have made."""
        return cls(format_version=model.format_version, kind=kind, asked=asked, model=model)


def read_result(folder: OutputFolder) -> ResultRecord | None:
    return load_record(ResultRecord, folder.result)


def check_result(folder: OutputFolder, kind: Kind, asked: dict[str, Any], overwrite: bool) -> None:
    """Refuse to mix two results, or to replace one that the user did not say to."""
    held = read_result(folder)
    if kind == "predict" and (folder.model.exists() or (held and held.kind == "train")):
        raise InputError(
            f"{folder.root} holds a trained model and its cross-validation, which 'predict' never "
            "writes into. Choose another folder with --out."
        )
    if held is None or overwrite or (held.kind, held.asked) == (kind, asked):
        return
    if held.kind != kind:
        problem = "holds the predictions of a model"
    else:
        changed = [
            f"{name} is another" if name in _IDS else phrase
            for name, value in asked.items()
            for phrase in differences(held.asked, {name: value})
        ]
        if not changed:
            return
        problem = f"holds another result: its {'; its '.join(changed)}"
    raise InputError(
        f"{folder.root} {problem}. Choose another folder with --out, or replace the result with "
        "--overwrite, which keeps the features."
    )


def clear_tables(folder: OutputFolder) -> None:
    """Remove what sums up an earlier result, so that none of it passes for the new one's."""
    tables = (folder.table(name) for name in ("predictions", "patients", "lesions"))
    for path in (*tables, folder.metrics, folder.report, *folder.figures.glob("*.svg")):
        path.unlink(missing_ok=True)


def require_result(root: Path) -> tuple[Kind, ModelInfo]:
    held = read_result(OutputFolder(root))
    if held is None or held.model is None:
        raise InputError(
            f"{root} holds no predictions. Give the output folder of a finished 'patchlight run', "
            "'train' or 'predict'."
        )
    return held.kind, held.model
