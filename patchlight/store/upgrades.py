"""Upgrading the models, results, predictions and outcomes of earlier releases, on opening them.

Earlier releases derived some values when they loaded a model. Their rules are repeated here, so
that an old model behaves as it did.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from patchlight.class_names import named_background
from patchlight.errors import InputError
from patchlight.store.folder import OutputFolder
from patchlight.store.records import AnyRecord, read_own_table

RECORD_VERSION = 4
FIRST_VERSION = "0.1.0"
# Formats 1 and 2 did not record the release that wrote them.
_FIRST_RELEASE = {"format_version": RECORD_VERSION, "patchlight_version": FIRST_VERSION}
_RETIRED_OPTIONS = ("stain_shift", "mean_loss", "background_loss")
_POOLED_BY_MAX = ("mivae", "mivae-instance", "instance-max")
# Up to version 3, a slide's cautions were among its notes, as sentences that began like these.
_CODES_OF_NOTES = {
    "The stain does not look like H&E": "other_stain",
    "A red stroke": "red_stroke",
    "No glass is found": "no_glass",
    "Some of its tiles cannot be decoded": "damaged_tiles",
    "Two dyes could not be told apart": "not_normalised",
    "The header states two scales": "old_tiling",
}


def upgraded_outcome(outcome: dict[str, Any]) -> dict[str, Any]:
    """A slide's outcome, with the cautions among its notes turned into codes."""
    if "caution_codes" in outcome:
        return outcome
    notes = []
    codes = []
    for note in outcome.get("notes", ()):
        found = [code for start, code in _CODES_OF_NOTES.items() if note.startswith(start)]
        if found:
            codes += found
        else:
            notes.append(note)
    return outcome | {"notes": notes, "caution_codes": codes}


def upgraded_result(result: dict[str, Any]) -> dict[str, Any]:
    """The contents of result.json in the current format."""
    version = result.get("format_version")
    if version in (1, 2):
        return {"has_prediction_files": False} | result | _FIRST_RELEASE
    if version == 3:
        return result | {"format_version": RECORD_VERSION}
    return result


def upgraded_model(model: dict[str, Any]) -> dict[str, Any]:
    """The contents of model.json in the current format. The model keeps its id."""
    model = _without_retired_options(model)
    version = model.get("format_version")
    if version in (1, 2):
        return model | _FIRST_RELEASE | _fields_new_in_format_3(model)
    if version == 3:
        return model | {"format_version": RECORD_VERSION}
    return model


def _without_retired_options(model: dict[str, Any]) -> dict[str, Any]:
    """Drop the options that the lesion detector once had. They bore only on its training."""
    options = model.get("options")
    if not isinstance(options, dict) or not _is_detector(options):
        return model
    kept = {name: value for name, value in options.items() if name not in _RETIRED_OPTIONS}
    return model | {"options": kept}


def upgraded_weights(weights: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """A model's weights, without a bias that the lesion detector once had for training alone."""
    if not _is_detector(options):
        return weights
    return {name: value for name, value in weights.items() if not name.endswith("mean_bias")}


def _is_detector(options: dict[str, Any]) -> bool:
    return "lesion_loss" in options


def _fields_new_in_format_3(model: dict[str, Any]) -> dict[str, Any]:
    """What a model of format 1 or 2 does not store, derived as its release derived it."""
    is_format_1 = model["format_version"] == 1
    classes = model["classes"]
    background = model.get("background")
    if is_format_1:
        background = named_background(classes, model["target"])

    is_detector = model["model"] == "conjunctive" and "background" in model["options"]
    kind = "lesion-detector" if is_detector else model["model"]
    folds = []
    for fold in model["folds"]:
        folds.append(fold | {"kind": "burden" if fold.get("is_burden") else kind})

    # With two classes, max pooling assumes that the first is the background.
    possible_backgrounds = classes[:1] if len(classes) == 2 else classes
    max_keeps_background_low = kind in _POOLED_BY_MAX and background in possible_backgrounds
    has_probabilities = model["independent_patches"] and (is_format_1 or background is not None)
    return {
        "background": background,
        "folds": folds,
        "gives_patch_probability": has_probabilities,
        "calibrates_patch_probability": is_format_1,
        "runs_hot": has_probabilities and not (is_detector or max_keeps_background_low),
    }


def predictions_in_outcomes(folder: OutputFolder, kind: type[AnyRecord]) -> list[AnyRecord]:
    """The predictions of a `predict` folder of format 1 or 2, which kept them in its outcomes."""
    predictions = []
    for path in sorted(folder.outcomes.glob("[!.]*.json")):
        with suppress(ValueError, KeyError):
            predictions.append(kind.model_validate(json.loads(path.read_bytes())["prediction"]))
    return predictions


def predictions_in_tables(
    folder: OutputFolder, kind: type[AnyRecord], model_id: str, classes: Sequence[str]
) -> list[AnyRecord]:
    """The predictions of a training of format 1 or 2, which kept them only in its CSV tables."""
    predictions = []
    try:
        patients = {row["patient"]: row for row in read_own_table(folder.table("patients"))}
        for row in read_own_table(folder.table("predictions")):
            fields: dict[str, Any] = {column: cell for column, cell in row.items() if cell}
            fields["model_id"] = model_id
            fields["of_slide"] = _bag_prediction(row, classes)
            fields["of_patient"] = _bag_prediction(patients[row["patient"]], classes)
            predictions.append(kind.model_validate(fields))
    except (FileNotFoundError, KeyError, ValueError) as error:
        raise InputError(
            f"predictions.csv or patients.csv in {folder.root} is missing or was saved again by "
            "another program. Delete both, and run 'patchlight train' again to restore them."
        ) from error
    return predictions


def _bag_prediction(row: dict[str, str], classes: Sequence[str]) -> dict[str, Any]:
    """The fields of a slide's or patient's prediction, from its row in a table."""
    logits = [row[f"logit_{name}"] for name in classes]
    # The set lists classes in their order. It cannot be split, as a name may hold the separator.
    remaining = f"{row['prediction_set']} | "
    prediction_set = []
    for name in classes:
        if remaining.startswith(f"{name} | "):
            prediction_set.append(name)
            remaining = remaining.removeprefix(f"{name} | ")
    return {**row, "logits": logits, "prediction_set": prediction_set or None}


def upgraded_config(values: dict[str, Any], format_version: int) -> dict[str, Any]:
    """A written config.yaml. Before version 4 it spelt out the one schedule that all models had.

    Those values are not the user's choice, and must not replace a baseline's own recipe.
    """
    if format_version >= 4:
        return values
    old_defaults = {"epochs": "25", "learning_rate": "0.001"}
    return values | {name: None for name, old in old_defaults.items() if values.get(name) == old}
