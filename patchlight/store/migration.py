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
    held = read_result(folder)
    if held is None or held.model is None:
        return {}
    if held.has_prediction_files:
        stored = list(read_predictions(folder, held.model.model_id).values())
    else:
        stored = (
            _from_tables(folder, held.model) if held.kind == "train" else [*_from_outcomes(folder)]
        )
    if held.kind == "train":
        return {made.slide: made for made in stored}
    done = {slide for slide, outcome in read_outcomes(folder).items() if outcome.status == "done"}
    stored = [m for m in stored if m.slide in done and m.model_id == held.model.model_id]
    limit = {"novelty_limit": novelty_limit(made.novelty for made in stored)}
    return {made.slide: made.model_copy(update=limit) for made in stored}


def migrate_predictions(folder: OutputFolder) -> None:
    """Move predictions out of a folder's outcomes, before extraction writes those again."""
    if (held := read_result(folder)) and held.kind == "predict" and not held.has_prediction_files:
        write_predictions(folder, stored_predictions(folder).values())
        ResultRecord(kind="predict", asked=held.asked, model=held.model).save(folder.result)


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
