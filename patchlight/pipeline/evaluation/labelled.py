"""The labelled predictions that a figure may count, by patient and by slide, and their metrics."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from patchlight.cohort.labels import Labels
from patchlight.errors import InputError
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import Level, MapCheck, MapsOf, Metrics, Performance
from patchlight.store.model_info import BASELINE, CLINICAL, IMAGE, ModelInfo, find_model
from patchlight.store.predictions import SlidePrediction, by_patient
from patchlight.store.result import ResultRecord
from patchlight.tasks.base import Task, Truth
from patchlight.tasks.scoring import LabelledPredictions, Scoring, differences
from patchlight.text import count, listing

log = logging.getLogger(__name__)

MOST_SUSPECTED_LABELS = 10
Levels = dict[Level, LabelledPredictions]
# If background slides are this hot against the others, much of what is hot on those is false too.
MOST_HOT_RATIO = 0.4
# The share of slides with a lesion must be this much greater among the others.
LEAST_GAP = 0.3


class Scored(NamedTuple):
    """A model's labelled predictions, and their performance."""

    rows: LabelledPredictions
    performance: Performance


def labelled_levels(task: Task, predictions: Iterable[SlidePrediction]) -> Levels:
    """The labelled predictions by "slide" and, if most patients have one label, by "patient"."""
    predictions = sorted(predictions, key=lambda p: p.slide)
    slides = [p for p in predictions if p.label is not None]
    # One slide stands for each patient whose labelled slides agree.
    representatives = []
    for of_patient in by_patient(predictions).values():
        labelled = [p for p in of_patient if p.label]
        if len({p.label for p in labelled}) == 1:
            representatives.append(labelled[0])
    representatives.sort(key=_patient_of)
    by_slide = _labelled_rows(task, slides, "slide")
    if _has_same_patients(slides) and 2 * len(representatives) >= len(set(by_slide.patients)):
        return {"patient": _labelled_rows(task, representatives, "patient"), "slide": by_slide}
    return {"slide": by_slide}


def _patient_of(prediction: SlidePrediction) -> str:
    """The patient by the latest label table or, if that names none, as it was predicted."""
    return prediction.listed_patient or prediction.patient


def _labelled_rows(task: Task, rows: list[SlidePrediction], level: Level) -> LabelledPredictions:
    patients = [_patient_of(p) for p in rows]
    if level == "patient":
        names = patients
        predictions = [p.of_patient for p in rows]
    else:
        names = [p.slide for p in rows]
        predictions = [p.of_slide for p in rows]
    is_ranked_in_folds = any(p.is_ranked_in_fold for p in rows)
    return LabelledPredictions(
        names=np.array(names),
        patients=np.array(patients),
        targets=task.targets([str(p.label) for p in rows]),
        predictions=np.fromiter(predictions, object),
        within=np.array([p.fold for p in rows]) if is_ranked_in_folds else None,
    )


def _has_same_patients(slides: list[SlidePrediction]) -> bool:
    """Whether `predict` grouped the slides into the same patients as the label table does."""
    as_predicted = {p.patient for p in slides}
    as_listed = {_patient_of(p) for p in slides}
    pairs = {(p.patient, _patient_of(p)) for p in slides}
    return len(as_predicted) == len(as_listed) == len(pairs)


def has_patients(levels: Levels) -> bool:
    """Whether patients are known. If not, each slide is its own patient, under its own name."""
    return not np.array_equal(levels["slide"].names, levels["slide"].patients)


def main_level(levels: Levels) -> Level:
    """The level to report: by patient, if they are known and that leaves none of them out."""
    if not has_patients(levels):
        return "slide"
    patients = len(levels["patient"].names) if "patient" in levels else 0
    return "patient" if patients == len(set(levels["slide"].patients)) else "slide"


def main_rows(levels: Levels) -> tuple[LabelledPredictions, list[str]]:
    """The predictions at the main level, and for each a slide to look up in the label table."""
    slides = levels["slide"]
    if main_level(levels) == "slide":
        return slides, slides.names.tolist()
    first_slide: dict[str, str] = {}
    for patient, slide in zip(slides.patients, slides.names, strict=True):
        first_slide.setdefault(patient, str(slide))
    patients = levels["patient"]
    return patients, [first_slide[patient] for patient in patients.names]


def metrics_by_level(task: Task, predictions: Collection[SlidePrediction]) -> Metrics:
    """The model's performance by slide and by patient, and that of the models beside it."""
    levels = labelled_levels(task, predictions)
    by_slide = task.scoring.performance(levels["slide"])
    metrics = Metrics(
        task=task.name,
        classes=task.outputs,
        positive=task.positive,
        target=str(task.target),
        main_level=main_level(levels),
        patients=len(set(levels["slide"].patients)),
        has_patients=has_patients(levels),
        slide=by_slide,
    )
    if task.time_unit:
        metrics |= Metrics(time_unit=task.time_unit)
    if metrics.main_level == "slide" and metrics.has_patients:
        metrics |= Metrics(why_by_slide=_why_by_slide([p for p in predictions if p.label]))
    if "patient" in levels:
        patients = levels["patient"]
        is_one_slide_each = len(patients.names) == by_slide.n == len(predictions)
        metrics |= Metrics(
            patient=by_slide if is_one_slide_each else task.scoring.performance(patients)
        )
    if task.display.tissue_classes():
        metrics |= Metrics(doubted_labels=_suspected_label_errors(task, predictions, metrics.main))
    return metrics | _other_models(task.scoring, levels[metrics.main_level], metrics)


def _other_models(scoring: Scoring, labelled: LabelledPredictions, metrics: Metrics) -> Metrics:
    """The figures of the baseline, image and clinical models, and the differences from them."""
    model = Scored(labelled, metrics.main)
    others = {}
    for name in (BASELINE, IMAGE, CLINICAL):
        if rows := labelled.of_model(name):
            others[name] = Scored(rows, scoring.performance(rows))
    found = Metrics()
    if BASELINE in others:
        # The baseline has no covariates, so it is compared with the image model, if there is one.
        image = others.get(IMAGE, model)
        # With no patients the two levels are the same, and a program may ask for either.
        levels = [metrics.main_level] if metrics.has_patients else metrics.levels
        found |= Metrics(
            mean_pooling_baseline=dict.fromkeys(levels, others[BASELINE].performance),
            against_baseline=differences(scoring, image, others[BASELINE]),
        )
    if CLINICAL in others:
        found |= Metrics(
            image_model=others[IMAGE].performance,
            clinical_model=others[CLINICAL].performance,
            added_value=differences(scoring, model, others[CLINICAL]),
        )
    if labelled.within is not None:
        pooled = scoring.main(replace(labelled, within=None))
        found |= Metrics(measure=scoring.main_measure(), pooled=pooled)
    return found


def _suspected_label_errors(
    task: Task, predictions: Iterable[SlidePrediction], performance: Performance
) -> list[str]:
    """The wrongly predicted slides whose labels the model finds least likely.

    The errors of a model that is not clearly better than chance say nothing about the labels.
    """
    interval = performance.intervals.get(task.scoring.main_measure())
    if interval is None or interval[0] <= task.scoring.chance:
        return []
    errors = {}
    for prediction in predictions:
        if not prediction.label:
            continue
        error = task.display.error(prediction.of_slide, prediction.label)
        if error:
            errors[prediction.slide] = error
    worst_first = sorted(errors, key=lambda slide: -errors[slide])
    return worst_first[:MOST_SUSPECTED_LABELS]


def _why_by_slide(slides: list[SlidePrediction]) -> str:
    labels = defaultdict(set)
    for prediction in slides:
        labels[_patient_of(prediction)].add(prediction.label)
    mixed = sum(len(of_patient) > 1 for of_patient in labels.values())
    if mixed:
        return f"The slides of {count(mixed, 'patient')} differ in their labels."
    return (
        "A patient's slides were not predicted together. For figures by patient, run 'patchlight "
        "predict' again with --labels."
    )


def relabelled(
    predictions: Mapping[str, SlidePrediction], truth: Truth, table: Labels
) -> list[SlidePrediction]:
    """The predictions with this table's labels and patients."""
    labels = {slide: row.label for slide, row in truth.rows.items()}
    missing = [slide for slide in labels if slide not in predictions]
    if missing:
        log.warning(
            "Not predicted, so left out: %s (%s).", count(len(missing), "slide"), listing(missing)
        )
    if labels.keys().isdisjoint(predictions):
        raise InputError(f"No slide has both a prediction and a label in {table.source}.")
    listed = []
    for slide, prediction in predictions.items():
        patient = table.rows[slide].patient if table.has_patients and slide in labels else None
        facts = {"label": labels.get(slide), "listed_patient": patient}
        listed.append(prediction.model_copy(update=facts))
    return listed


def check_maps(slides: Collection[tuple[bool, float, bool]]) -> MapCheck | None:
    """Whether heatmaps distinguish background slides from the others, if there are both.

    Each slide is given by whether it is background, its share of hot patches, and whether it has
    a finding that is rare in normal slides.
    """
    background = _maps_of(slides, of_background=True)
    others = _maps_of(slides, of_background=False)
    if background is None or others is None:
        return None
    is_colder = background.hot_share <= MOST_HOT_RATIO * others.hot_share
    is_rarer = others.with_findings - background.with_findings >= LEAST_GAP
    return MapCheck(background=background, others=others, tells_apart=is_colder and is_rarer)


def _maps_of(slides: Collection[tuple[bool, float, bool]], of_background: bool) -> MapsOf | None:
    hot_shares = []
    have_lesions = []
    for is_background, hot_share, has_lesion in slides:
        if is_background == of_background:
            hot_shares.append(hot_share)
            have_lesions.append(has_lesion)
    if not hot_shares:
        return None
    return MapsOf(
        slides=len(hot_shares), hot_share=fmean(hot_shares), with_findings=fmean(have_lesions)
    )


def check_predicted(
    predictions: Iterable[SlidePrediction], background: str | None
) -> MapCheck | None:
    """`check_maps` for labelled predictions."""
    return check_maps(
        [
            (p.label == background, p.findings.positive_share, p.findings.raises_alarm)
            for p in predictions
            if p.label and p.findings
        ]
    )


class Checked(NamedTuple):
    """Predictions that were checked for overlap with the training data.

    A model that came without its training folder knows its slides, but not its patients.
    """

    predictions: list[SlidePrediction]
    are_patients_known: bool

    def could_find_patients(self, info: ModelInfo, has_patients: bool) -> bool:
        """Whether a slide of a training patient would have been recognised, if there were any.

        `has_patients` says whether the predictions name their patients.
        """
        if has_patients or info.patient_pattern:
            return self.are_patients_known
        return not info.has_patients


def check_overlap(
    result: ResultRecord, predictions: list[SlidePrediction], table: Labels | None
) -> Checked:
    """A result's predictions, with `patient_in_training` as the table's patients show it."""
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
    ids = [_patient_of(p) for p in labelled if not p.in_training]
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
        _, found = find_model(Path(result.model_folder))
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
            known |= {name for name in _patient_ids(prediction) if model.was_trained_on(name)}
        elif prediction.patient_in_training:
            known |= _patient_ids(prediction)
    return {p.slide for p in predictions if _patient_ids(p) & known}


def _patient_ids(prediction: SlidePrediction) -> set[str]:
    """The ids of a slide's patient. The slide's own name counts only if it has no other."""
    ids = {prediction.patient, _patient_of(prediction)}
    if len(ids) > 1:
        ids.discard(prediction.slide)
    return ids


def _split_between_folds(
    result: ResultRecord, predictions: list[SlidePrediction], table: Labels | None
) -> set[str]:
    """The slides whose patient, by a later label table, was split between folds."""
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
