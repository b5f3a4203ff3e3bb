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
from patchlight.store.metrics import Level, MapCheck, MapsOf, Metrics
from patchlight.store.model_info import BASELINE, CLINICAL, IMAGE, ModelInfo, find_model
from patchlight.store.predictions import SlidePrediction, by_patient
from patchlight.store.result import ResultRecord, read_result
from patchlight.tasks.base import Task, Truth
from patchlight.tasks.scoring import LabelledPredictions, Scoring, differences
from patchlight.text import count, listing

log = logging.getLogger(__name__)

MOST_DOUBTED = 10
Levels = dict[Level, LabelledPredictions]


def labelled_levels(task: Task, predictions: Iterable[SlidePrediction]) -> Levels:
    """The labelled predictions by "slide" and, if most patients have one label, by "patient"."""
    predictions = sorted(predictions, key=lambda p: p.slide)
    slides = [p for p in predictions if p.label is not None]
    labelled = ([p for p in group if p.label] for group in by_patient(predictions).values())
    agreed = [group[0] for group in labelled if len({p.label for p in group}) == 1]
    agreed.sort(key=lambda p: p.listed_patient or p.patient)

    def level(name: Level, rows: list[SlidePrediction]) -> LabelledPredictions:
        patients = [p.listed_patient or p.patient for p in rows]
        return LabelledPredictions(
            names=np.array(patients if name == "patient" else [p.slide for p in rows]),
            patients=np.array(patients),
            targets=task.targets([str(p.label) for p in rows]),
            predictions=np.fromiter((getattr(p, f"of_{name}") for p in rows), object),
            within=np.array([p.fold for p in rows])
            if any(p.is_ranked_in_fold for p in rows)
            else None,
        )

    by_slide = level("slide", slides)
    if _has_same_patients(slides) and 2 * len(agreed) >= len(set(by_slide.patients)):
        return {"patient": level("patient", agreed), "slide": by_slide}
    return {"slide": by_slide}


def _has_same_patients(slides: list[SlidePrediction]) -> bool:
    """Whether `predict` joined the slides into the patients that the labels have."""
    pairs = {(p.patient, p.listed_patient or p.patient) for p in slides}
    return all(len(set(side)) == len(pairs) for side in zip(*pairs, strict=True))


def has_patients(levels: Levels) -> bool:
    """With no patient column, each slide stands in for its patient under its own name."""
    return not np.array_equal(levels["slide"].names, levels["slide"].patients)


def main_level(levels: Levels) -> Level:
    """The level to report: by patient, if they are known and that leaves none of them out."""
    if not has_patients(levels):
        return "slide"
    patients = len(levels["patient"].names) if "patient" in levels else 0
    return "patient" if patients == len(set(levels["slide"].patients)) else "slide"


def main_rows(levels: Levels) -> tuple[LabelledPredictions, list[str]]:
    """The predictions at that level, and a slide of each, by which a table has its row."""
    labelled, slides = levels[main_level(levels)], levels["slide"]
    first = dict(zip(slides.patients[::-1], slides.names[::-1], strict=True))
    return labelled, [str(name if labelled is slides else first[name]) for name in labelled.names]


def metrics_by_level(task: Task, predictions: Collection[SlidePrediction]) -> Metrics:
    levels = labelled_levels(task, predictions)
    metrics = Metrics(task=task.name, classes=task.outputs, positive=task.positive)
    metrics |= Metrics(target=str(task.target))
    metrics |= Metrics(time_unit=task.time_unit) if task.time_unit else Metrics()
    metrics |= Metrics(main_level=main_level(levels), patients=len(set(levels["slide"].patients)))
    metrics |= Metrics(has_patients=has_patients(levels))
    if metrics.main_level == "slide" and metrics.has_patients:
        metrics |= Metrics(why_by_slide=_why_by_slide([p for p in predictions if p.label]))
    if task.display.tissue_classes():
        metrics |= Metrics(doubted_labels=_doubted(task, predictions))
    slide = task.scoring.performance(levels["slide"])
    if patients := levels.get("patient"):
        is_same = len(patients.names) == slide.n == len(predictions)
        metrics |= Metrics(patient=slide if is_same else task.scoring.performance(patients))
    metrics |= Metrics(slide=slide)
    return metrics | _beside(task.scoring, levels[metrics.main_level], metrics)


def _beside(scoring: Scoring, labelled: LabelledPredictions, metrics: Metrics) -> Metrics:
    """The figures of the other models, and the model's differences from them."""
    others = {
        name: (rows, scoring.performance(rows))
        for name in (BASELINE, IMAGE, CLINICAL)
        if (rows := labelled.of_model(name))
    }
    model, found = (labelled, metrics.main), Metrics()
    if BASELINE in others:  # It has no covariates, so it is set against the image's part.
        # With no patients the two levels are the same, and a program may ask for either.
        levels = [metrics.main_level] if metrics.has_patients else metrics.levels
        found |= Metrics(
            mean_pooling_baseline=dict.fromkeys(levels, others[BASELINE][1]),
            against_baseline=differences(scoring, others.get(IMAGE, model), others[BASELINE]),
        )
    if CLINICAL in others:
        found |= Metrics(
            image_model=others[IMAGE][1],
            clinical_model=others[CLINICAL][1],
            added_value=differences(scoring, model, others[CLINICAL]),
        )
    if labelled.within is not None:
        pooled = scoring.main(replace(labelled, within=None))
        found |= Metrics(measure=scoring.main_measure(), pooled=pooled)
    return found


def _doubted(task: Task, predictions: Iterable[SlidePrediction]) -> list[str]:
    """The wrongly called slides whose labels the model finds least likely."""
    errors = {p.slide: task.display.error(p.of_slide, p.label) or 0 for p in predictions if p.label}
    return sorted(filter(errors.get, errors), key=errors.__getitem__, reverse=True)[:MOST_DOUBTED]


def _why_by_slide(slides: list[SlidePrediction]) -> str:
    labels = defaultdict(set)
    for prediction in slides:
        labels[prediction.listed_patient or prediction.patient].add(prediction.label)
    if mixed := sum(len(of_patient) > 1 for of_patient in labels.values()):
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
    if missing := [slide for slide in labels if slide not in predictions]:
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


# If background slides are this hot against the others, much of what is hot on those is false too.
MOST_HOT_RATIO = 0.4
# The share of slides with a lesion must be this much greater among the others.
LEAST_GAP = 0.3


def check_maps(slides: Collection[tuple[bool, float, bool]]) -> MapCheck | None:
    """From whether each slide is background, its hot share, and whether it has a lesion."""
    sides = [[slide[1:] for slide in slides if slide[0] == side] for side in (True, False)]
    if not all(sides):
        return None
    background, others = (
        MapsOf(
            slides=len(side),
            hot_share=fmean(share for share, _ in side),
            with_findings=fmean(has_lesion for _, has_lesion in side),
        )
        for side in sides
    )
    is_colder = background.hot_share <= MOST_HOT_RATIO * others.hot_share
    is_rarer = others.with_findings - background.with_findings >= LEAST_GAP
    return MapCheck(background=background, others=others, tells_apart=is_colder and is_rarer)


def check_predicted(
    predictions: Iterable[SlidePrediction], background: str | None
) -> MapCheck | None:
    return check_maps(
        [
            (p.label == background, p.findings.positive_share, p.findings.lesions > 0)
            for p in predictions
            if p.label and p.findings
        ]
    )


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
