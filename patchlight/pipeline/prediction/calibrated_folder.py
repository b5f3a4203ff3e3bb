"""The output folder of `calibrate`: which model in it may be replaced, and replacing it."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import Field

from patchlight.atomic import atomic
from patchlight.cohort.labels import Labels
from patchlight.errors import InputError
from patchlight.features.feature_set import FeatureSet
from patchlight.store.card_file import set_aside_edited_card
from patchlight.store.folder import OutputFolder, check_writable
from patchlight.store.model_info import (
    INFO_FILE,
    WEIGHTS_FILE,
    ModelInfo,
    OperatingPoint,
    find_model,
    save_training_patients,
)
from patchlight.store.records import Record, digest, load_record
from patchlight.tasks.base import Task
from patchlight.text import listing

REQUEST_FILE = "calibration.json"
_REMEDY = "Choose another folder with --out, or replace it with --overwrite."


class CalibrationRequest(Record):
    """calibration.json: what the folder's model was fitted from. It stays outside model/.

    Attributes:
        slides: For each slide that was used, a digest of its scan, its patient and its label.
    """

    format_version: int = 1
    parent_id: str
    aim: OperatingPoint | None
    prevalence: float | None
    slides: dict[str, str] = Field(default_factory=dict)

    def with_slides(self, features: FeatureSet, table: Labels, task: Task) -> Self:
        slides = {
            slide: digest(features.files[slide].slide_id, row.patient, row.label)
            for slide, row in task.truth(table, features.files).rows.items()
        }
        return self.model_copy(update={"slides": slides})

    def why_not_after(self, earlier: Self) -> str:
        """Why this is not the earlier request again, perhaps with more slides. Empty if it is."""
        if self.parent_id != earlier.parent_id:
            return "It is of another model."
        if (self.aim, self.prevalence) != (earlier.aim, earlier.prevalence):
            return "It is for another operating point or prevalence."
        if self.slides and not earlier.slides:
            return "It was made without slides."
        lost = [slide for slide, used in earlier.slides.items() if self.slides.get(slide) != used]
        if lost:
            return (
                "It used slides that are now left out, or have another file, patient or label: "
                f"{listing(lost)}."
            )
        return ""


def check_out(folder: OutputFolder, model_folder: Path) -> None:
    """Refuse an output folder in which a result or a trained model would be replaced."""
    is_source = model_folder.resolve() in (folder.model.resolve(), folder.root.resolve())
    existing = _model_in(folder)
    is_trained = existing is not None and not existing.parent_id
    if folder.is_ours() or is_source or is_trained:
        raise InputError(
            f"{folder.root} holds a result or a trained model. Choose another folder with --out."
        )
    request_path = folder.root / REQUEST_FILE
    if request_path.exists() and existing is None and _earlier_request(folder) is None:
        raise InputError(
            f"{folder.root} holds '{REQUEST_FILE}', which patchlight did not write and would "
            "replace. Choose another folder with --out."
        )
    check_writable(folder.root)


def save_calibrated(
    folder: OutputFolder,
    info: ModelInfo,
    weights: bytes,
    request: CalibrationRequest,
    overwrite: bool,
) -> None:
    """Save the model. It replaces one of the same request that had fewer slides, and no other."""
    existing = _model_in(folder)
    is_same = existing == info
    if folder.model.exists() and not is_same and not overwrite:
        _require_same_request(folder, existing, request)
    save_training_patients(folder, info)
    if not (is_same and _has_weights(folder, info)):
        with atomic(folder.model) as private:
            private.mkdir()
            if folder.model.exists():  # People may have saved files there, such as a licence.
                ours = shutil.ignore_patterns(INFO_FILE, WEIGHTS_FILE)
                shutil.copytree(folder.model, private, ignore=ours, dirs_exist_ok=True)
            if existing and not is_same:
                set_aside_edited_card(private)
            (private / WEIGHTS_FILE).write_bytes(weights)
            info.save(private / INFO_FILE)
    request.save(folder.root / REQUEST_FILE)


def _require_same_request(
    folder: OutputFolder, existing: ModelInfo | None, request: CalibrationRequest
) -> None:
    earlier = _earlier_request(folder)
    if existing and existing.is_edited:
        why_not = "Its model.json was edited."
    elif earlier:
        why_not = request.why_not_after(earlier)
    elif existing:
        why_not = "What it was made from is not on record."
    else:
        raise InputError(f"{folder.model} holds no model that can be read. {_REMEDY}")
    if why_not:
        raise InputError(f"{folder.root} holds another calibration. {why_not} {_REMEDY}")


def _earlier_request(folder: OutputFolder) -> CalibrationRequest | None:
    return load_record(CalibrationRequest, folder.root / REQUEST_FILE)


def _model_in(folder: OutputFolder) -> ModelInfo | None:
    """The folder's model, or None if its description is missing or damaged."""
    if load_record(ModelInfo, folder.model / INFO_FILE) is None:
        return None
    _, info = find_model(folder.model)
    return info


def _has_weights(folder: OutputFolder, info: ModelInfo) -> bool:
    with suppress(InputError):
        info.read_weights(folder.model)
        return True
    return False
