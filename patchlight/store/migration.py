"""Predictions in the folders of earlier releases, which have no scores/<slide>.json."""

import json
from collections.abc import Iterator
from contextlib import suppress

from patchlight.errors import InputError
from patchlight.store.folder import OutputFolder
from patchlight.store.model_info import ModelInfo
from patchlight.store.outcomes import read_outcomes
from patchlight.store.predictions import (
    SlidePrediction,
    novelty_limit,
    read_predictions,
    write_predictions,
)
from patchlight.store.result import ResultRecord, read_result
from patchlight.store.tables import read_own_table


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
