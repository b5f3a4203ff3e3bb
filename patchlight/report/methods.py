"""A methods paragraph, written from what really ran."""

import re
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from patchlight.store.model_info import ModelInfo
from patchlight.store.result import ResultRecord
from patchlight.tasks.base import Metrics, Task
from patchlight.tasks.intervals import RESAMPLES
from patchlight.text import count, listing


def methods_paragraph(held: ResultRecord, task: Task, metrics: Metrics) -> str:
    info = held.model
    assert info is not None
    objective, calibration = task.methods(info)
    sentences = [_features(info), _training(info, objective), *_default_model(info)]
    if held.kind == "train":
        sentences += [_folds(held.asked, info), _fold_calibration(info)]
    else:
        sentences.append(f"Predictions average the logits of {count(len(info.folds), 'fold')}.")
    if why_not := info.calibration.why_not:
        calibration = f"The saved model is not calibrated and gives no sets, because {why_not}."
    sentences.append(calibration)
    if "slide" in metrics:
        sentences.append(
            f"Intervals are 95% percentile intervals from {RESAMPLES:,} resamples of patients."
        )
    return " ".join([*sentences, f"The software was patchlight {version('patchlight')}."])


def _features(info: ModelInfo) -> str:
    recipe, tissue = info.origin.recipe, info.tissue
    # An encoder may be named by a path, which is not for a page that is shared.
    encoder = re.sub(r"[^=]*[/\\]", "", str(info.origin.encoder))
    if recipe is None or tissue is None:
        source = f" ({encoder})" if info.origin.encoder else ""
        return f"Another tool{source} gave {info.origin.dimensions:,} features for each patch."
    overlap = f"{tissue.overlap:.0%}" if tissue.overlap else "no"
    return (
        f"Slides were cut into {recipe.patch_size} px patches at {recipe.mpp:g} µm per pixel with "
        f"{overlap} overlap{' inside annotated regions' if info.used_roi else ''}, keeping those "
        f"of at least {tissue.min_tissue:.0%} tissue{'' if tissue.keep_ink else ', ink excluded'}. "
        f"Colours were {'converted to sRGB' if recipe.colour == 'icc' else 'left as scanned'}. The "
        f"frozen encoder {encoder} (weights SHA-256 {recipe.weights_sha256[:12]}) gave "
        f"{recipe.dimensions:,} features for each patch."
    )


def _training(info: ModelInfo, objective: str) -> str:
    schedule, options = info.schedule, info.options
    context = ", with neighbours in the weights" if options.get("neighbours") else ""
    if options.get("position", "none") != "none":
        context += f", with position ({options['position']})"
    return (
        f"A multiple-instance model ({info.model}{context}) was trained on "
        f"{count(info.slides, 'slide')} to predict {info.target} "
        f"{objective}, by AdamW at a learning "
        f"rate of {schedule['learning_rate']:g} for at most {schedule['epochs']} epochs; the "
        f"epochs kept were {listing((fold.epoch for fold in info.folds), 10)}."
    )


def _default_model(info: ModelInfo) -> list[str]:
    sentences = []
    if "background" in info.options:
        sentences.append(
            f"Slides of {info.background} were taken to hold no positive patch: their patches were "
            "trained as negative, and the clearest patches of the other slides as their slide's "
            "class. Patches were weighted by rank, and a lesion is a set of touching patches with "
            "a probability over 0.5."
        )
    if any(shares := [fold.mean_pooling_share for fold in info.folds]):
        sentences.append(
            "The network's logits were averaged with a logistic regression on the mean feature, "
            f"whose share in each fold ({listing((f'{share:.2f}' for share in shares), 10)}) was "
            "set on that fold's validation part."
        )
    return sentences


def _folds(asked: Mapping[str, Any], info: ModelInfo) -> str:
    how = f"stratified by class, with patients kept whole (seed {asked['seed']})"
    if asked["splits"] or asked["fold_column"]:
        how = "given by the user and checked to keep patients whole"
    elif asked["folds_by_site"]:
        how = f"with each {asked['site']} kept whole (seed {asked['seed']})"
    return (
        f"Results are out of fold, from {count(len(info.folds), 'fold')} {how}. Scaling, the "
        "stopping epoch and all calibration were fitted inside each fold's training part."
    )


def _fold_calibration(info: ModelInfo) -> str:
    skipped = [fold.calibration.why_not for fold in info.folds if fold.calibration.why_not]
    if not skipped:
        return "Each fold's probabilities were scaled by a temperature."
    return (
        f"In {len(skipped)} of {count(len(info.folds), 'fold')} the temperature stayed at 1 and no "
        f"prediction set was given, because {skipped[0]}."
    )
