"""Models, results and outcomes of earlier releases, as today's. This runs as they are opened.

What those releases decided on loading is written out here, so that it stays as it was.
"""

from typing import Any

from patchlight.class_names import named_background

RECORD_VERSION = 4
FIRST_VERSION = "0.1.0"
_RELEASED = {"format_version": RECORD_VERSION, "patchlight_version": FIRST_VERSION}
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
    if "caution_codes" in outcome:
        return outcome
    notes, codes = [], []
    for note in outcome.get("notes", ()):
        found = [code for start, code in _CODES_OF_NOTES.items() if note.startswith(start)]
        codes += found
        if not found:
            notes.append(note)
    return outcome | {"notes": notes, "caution_codes": codes}


def upgraded_result(result: dict[str, Any]) -> dict[str, Any]:
    if result.get("format_version") == 3:
        return result | {"format_version": RECORD_VERSION}
    if result.get("format_version") not in (1, 2):
        return result
    return {"has_prediction_files": False} | result | _RELEASED


def upgraded_model(model: dict[str, Any]) -> dict[str, Any]:
    version = model.get("format_version")
    if version == 3:
        return model | {"format_version": RECORD_VERSION}
    if version not in (1, 2):
        return model
    classes, background = model["classes"], model.get("background")
    if version == 1:
        background = named_background(classes, model["target"])
    is_detector = model["model"] == "conjunctive" and "background" in model["options"]
    kind = "lesion-detector" if is_detector else model["model"]
    suits_max = kind in _POOLED_BY_MAX and background in classes[: 1 if len(classes) == 2 else None]
    has_probabilities = model["independent_patches"] and (version == 1 or background is not None)
    return (
        model
        | _RELEASED
        | {
            "background": background,
            "folds": [
                f | {"kind": "burden" if f.get("is_burden") else kind} for f in model["folds"]
            ],
            "gives_patch_probability": has_probabilities,
            "calibrates_patch_probability": version == 1,
            "runs_hot": has_probabilities and not (is_detector or suits_max),
        }
    )
