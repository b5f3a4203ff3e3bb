"""result.json, which says which result a folder holds, and metrics.json."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from patchlight.atomic import write_text
from patchlight.errors import InputError
from patchlight.store.folder import OutputFolder
from patchlight.store.model_info import ModelInfo
from patchlight.store.recipe import differences
from patchlight.store.records import Record, check_version, load_record

Kind = Literal["train", "predict"]
METRICS_VERSION = 1
_IDS = ("label table", "model id", "splits")


class ResultRecord(Record):
    """What the user asked for and, once it has given results, the model."""

    format_version: int = 2
    kind: Kind
    asked: dict[str, Any]
    model: ModelInfo | None = None
    is_complete: bool = False
    has_prediction_files: bool = True


def read_result(folder: OutputFolder) -> ResultRecord | None:
    held = load_record(ResultRecord, folder.result)
    if held and "has_prediction_files" not in held.model_fields_set:
        return held.model_copy(update={"has_prediction_files": False})
    return held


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


def read_metrics(folder: OutputFolder) -> dict[str, Any]:
    try:
        metrics = dict(json.loads(folder.metrics.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}
    check_version(folder.metrics, metrics.get("format_version", 1), METRICS_VERSION)
    return metrics


def write_metrics(folder: OutputFolder, metrics: Mapping[str, Any]) -> dict[str, Any]:
    document = {"format_version": METRICS_VERSION, **metrics}
    write_text(folder.metrics, json.dumps(document, indent=1, allow_nan=False) + "\n")
    return document
