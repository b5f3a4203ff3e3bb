"""Finding the slides and patients that a model was trained on, which no figure may count."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from patchlight.cohort.labels import Labels
from patchlight.errors import InputError
from patchlight.store.folder import OutputFolder
from patchlight.store.model_info import ModelInfo, find_model
from patchlight.store.predictions import SlidePrediction
from patchlight.store.result import ResultRecord, read_result
from patchlight.text import count, listing


class Checked(NamedTuple):
    """A model that came without its training folder knows its slides, but not its patients."""

    predictions: list[SlidePrediction]
    are_patients_known: bool


def check_overlap(
    folder: OutputFolder, predictions: list[SlidePrediction], table: Labels | None
) -> Checked:
    """The folder's predictions, with `patient_in_training` as the table's patients show it."""
    result = read_result(folder)
    assert result is not None
    assert result.model is not None
    if result.kind == "train":
        seen = _split_between_folds(result, predictions, table)
        are_patients_known = True
    else:
        model = _with_patients(result, predictions)
        seen = _of_training_patients(model, predictions)
        are_patients_known = bool(model.training_patients or result.model_folder)
    flagged = [p.model_copy(update={"patient_in_training": p.slide in seen}) for p in predictions]
    return Checked(flagged, are_patients_known)


def without_seen_labels(
    predictions: Collection[SlidePrediction], folder: OutputFolder
) -> list[SlidePrediction]:
    """Take the label from each slide that the model knows, so that no figure can count it."""
    labelled = [prediction for prediction in predictions if prediction.label is not None]
    if all(prediction.was_seen for prediction in labelled):
        raise InputError(_why_none_remain(labelled, folder))
    return [p.model_copy(update={"label": None}) if p.was_seen else p for p in predictions]


def _why_none_remain(labelled: list[SlidePrediction], folder: OutputFolder) -> str:
    slides = count(len(labelled), "labelled slide")
    if any(prediction.fold for prediction in labelled):
        return (
            f"By this table's patients, each of the {slides} in {folder.root} was predicted by a "
            "fold that was trained on the same patient. Train again with this table."
        )
    problem = (
        f"The model was trained on all {slides} in {folder.root}, or on their patients, so no "
        "figure would be a fair test. Predict slides of other patients. For these slides, the "
        "fair figures are the out-of-fold ones in the training's report."
    )
    ids = [p.listed_patient or p.patient for p in labelled if not p.in_training]
    if not ids:
        return problem
    return (
        f"{problem} If {listing(dict.fromkeys(ids), 3)} are other people who have the same ids, "
        "give them new ids in the table's patient column, and run 'predict' again with --labels."
    )


def _with_patients(result: ResultRecord, predictions: list[SlidePrediction]) -> ModelInfo:
    """The model with its training patients, of which a folder of predictions keeps no copy."""
    assert result.model is not None
    if not result.model_folder:
        return result.model
    with suppress(InputError):
        found = find_model(Path(result.model_folder))[1]
        if found.inputs_digest == result.model.inputs_digest and found.training_patients:
            return found
    if any(p.listed_patient not in (None, p.patient) for p in predictions):
        raise InputError(
            "These slides were predicted without the table's patients, and the model is no longer "
            f"in {result.model_folder}, so its training patients cannot be left out. Run "
            "'patchlight predict' into the same folder again, with --labels. It keeps the features."
        )
    return result.model


def _of_training_patients(model: ModelInfo, predictions: list[SlidePrediction]) -> set[str]:
    """The slides with a training patient's id, or of the same patient as a training slide."""
    known = set()
    for prediction in predictions:
        if prediction.in_training:
            known |= _patient_ids(prediction)
        elif model.training_patients:
            known |= set(filter(model.was_trained_on, _patient_ids(prediction)))
        elif prediction.patient_in_training:
            known |= _patient_ids(prediction)
    return {p.slide for p in predictions if _patient_ids(p) & known}


def _patient_ids(prediction: SlidePrediction) -> set[str]:
    """A slide's name stands in for its patient's only while no table has named one."""
    ids = {prediction.patient, prediction.listed_patient or prediction.patient}
    return ids - {prediction.slide} or ids


def _split_between_folds(
    result: ResultRecord, predictions: list[SlidePrediction], table: Labels | None
) -> set[str]:
    """A later table may join slides into patients that the training did not keep whole."""
    if table is None or not table.has_patients:
        return set()
    fold_of = {prediction.slide: prediction.fold for prediction in predictions}
    trained_on = set(result.slides)
    folds = defaultdict(set)
    for slide, row in table.rows.items():
        # Beside a single test part, most slides were only trained on and have no fold.
        is_only_trained_on = slide in trained_on and row.patient not in result.folds
        if slide in fold_of or is_only_trained_on:
            folds[row.patient].add(fold_of.get(slide))
    return {slide for slide, row in table.rows.items() if len(folds[row.patient]) > 1}
