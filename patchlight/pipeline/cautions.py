"""What a reader must know before trusting a result: the `cautions` of metrics.json."""

import logging
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from patchlight.store.model_info import ModelInfo
from patchlight.store.outcomes import Outcome
from patchlight.store.predictions import SlidePrediction
from patchlight.store.quality import quality_notes
from patchlight.store.recipe import differences
from patchlight.store.records import digest
from patchlight.tasks.base import Metrics, Task
from patchlight.tasks.catalog import task_of
from patchlight.text import count, listing

CAUTIONS_LOGGER = "patchlight.cautions"
NOTABLE_FALL = 0.05
NOTABLE_AUROC = 0.7


def with_cautions(
    metrics: Metrics,
    info: ModelInfo,
    predictions: Collection[SlidePrediction],
    outcomes: Collection[Outcome],
) -> dict[str, Any]:
    """The metrics with their cautions, each of which is also logged."""
    task, is_training = task_of(info), metrics["kind"] == "cross-validation"
    sentences = [
        *leakage(metrics, predictions),
        *_calibration(task, info, is_training),
        *site_cautions(task, metrics.get("sites") or {}),
        *_ink(metrics),
        *_hindsight(metrics),
        *metrics.get("marks", {}).get("notes", []),
        *([] if is_training else [*_shift(predictions), *_tiling(info, outcomes)]),
        *metrics.get("patch", {}).get("notes", []),
        *task.cautions(info),
        *quality_notes(outcomes),
        *(
            []
            if info.has_maps
            else ["There are no heatmaps, as this model scores no single patch."]
        ),
    ]
    if metrics.get("predictions_id", current := predictions_id(predictions)) != current:
        sentences.insert(
            0,
            "The figures are from before some slides were predicted. Run 'patchlight evaluate' "
            "again.",
        )
    for sentence in sentences:
        logging.getLogger(CAUTIONS_LOGGER).warning("%s", sentence)
    return {**metrics, "cautions": sentences}


def predictions_id(predictions: Iterable[SlidePrediction]) -> str:
    return digest(sorted((made.slide, made.inputs_digest) for made in predictions))


def site_cautions(task: Task, sites: Metrics) -> Iterator[str]:
    key = task.main_measure()
    mixed, apart = (sites.get(f"linear_{key}_sites_{how}") for how in ("mixed", "apart"))
    if mixed is not None and apart is not None and mixed - apart >= NOTABLE_FALL:
        advice = "" if sites["folds_keep_sites_whole"] else " Train again with --folds-by-site."
        yield (
            f"The baseline falls from {task.measures[key]} {mixed:.2f} to {apart:.2f} when each "
            f"'{sites['column']}' is kept apart, so expect less at a new site.{advice}"
        )
    if (alone := sites.get(f"site_alone_{key}") or 0) >= task.notable:
        yield (
            f"'{sites['column']}' alone predicts the label with {task.measures[key]} {alone:.2f}: "
            "a model can score well by recognising the site."
        )


def leakage(metrics: Metrics, predictions: Collection[SlidePrediction]) -> Iterator[str]:
    share = f"of the {count(len(predictions), 'slide')}"
    if seen := [made.slide for made in predictions if made.in_training]:
        yield (
            f"The model's training included {len(seen):,} {share}, so their predictions flatter "
            f"it: {listing(seen)}."
        )
    if seen := [m.slide for m in predictions if m.patient_in_training and not m.in_training]:
        yield (
            f"The model's training included patients with the same ids as {len(seen):,} {share}. "
            f"If they are the same people, these predictions flatter it: {listing(seen)}."
        )
    if metrics.get("has_patients") is False:
        yield (
            "The label table has no patient column, so each slide counts as a patient. If some "
            "patients have several slides, the figures are better and surer than they should be."
        )


def _calibration(task: Task, info: ModelInfo, is_training: bool) -> Iterator[str]:
    skipped = [fold.calibration.why_not for fold in info.folds if fold.calibration.why_not]
    if why_not := info.calibration.why_not:
        yield f"The model is not calibrated, because {why_not}. {task.uncalibrated}"
    elif is_training and skipped:
        yield (
            f"In {len(skipped)} of {count(len(info.folds), 'fold')} the predictions below are not "
            f"calibrated, because {skipped[0]}. The saved model is."
        )
    if not info.calibration.offset:
        yield (
            "This model is from an earlier patchlight, and its probabilities take all classes to "
            "be equally common. They overstate a rare class; train it again to mend that."
        )


def _hindsight(metrics: Metrics) -> Iterator[str]:
    parts = (metrics, metrics.get("evaluation", {}))
    if slides := sorted({s for part in parts for s in part.get("labels_changed_after_call", [])}):
        yield (
            f"The labels of {count(len(slides), 'slide')} were changed by a reader who had seen "
            f"the model's call, so figures against them flatter it: {listing(slides)}."
        )


def _ink(metrics: Metrics) -> Iterator[str]:
    if (ink := metrics.get("ink_alone_auroc") or 0) >= NOTABLE_AUROC:
        yield (
            f"The area of pen ink alone predicts the label with AUROC {ink:.2f}. Check in the "
            "masks that no ink is left in the patches."
        )


def _shift(predictions: Collection[SlidePrediction]) -> Iterator[str]:
    has_shifted = any(made.novelty_limit > 1 for made in predictions)
    if has_shifted:
        unlike = sum((made.novelty or 0) > 1 for made in predictions)
        yield (
            f"This cohort has shifted: {unlike:,} of its {len(predictions):,} slides are unlike "
            "those that the model was trained on, as with another scanner, stain or population. "
            "Check it against labels from this cohort before relying on its probabilities and "
            "threshold."
        )
    if names := [made.slide for made in predictions if made.is_unlike]:
        others = (
            "both the training cohort and the rest of this one"
            if has_shifted
            else "the training cohort"
        )
        yield f"Unlike {others}: {count(len(names), 'slide')} ({listing(names)})."


def _tiling(info: ModelInfo, outcomes: Iterable[Outcome]) -> Iterator[str]:
    choices = dict.fromkeys(o.inputs.tissue for o in outcomes if o.inputs and o.status == "done")
    for tissue in choices if info.tissue else ():
        if changed := differences(dict(info.tissue or {}), dict(tissue)):
            yield f"The model's slides were tiled otherwise: their {'; '.join(changed)}."
