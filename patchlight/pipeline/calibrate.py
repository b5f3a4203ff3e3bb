"""`calibrate`: adapting a saved model to another operating point, prevalence or lab.

The operating point and the prevalence are set here, from the training's held-out predictions.
Another lab's slides are read here, and `prediction.new_lab` fits the model to them.
"""

import logging
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from patchlight.cautions import CautionKind
from patchlight.cohort.cohort import Cohort, new_covariates
from patchlight.cohort.columns import columns_text
from patchlight.cohort.labels import Labels
from patchlight.cohort.slide_files import find_slides
from patchlight.concurrency import Progress, silent
from patchlight.devices import resolve_devices
from patchlight.errors import InputError
from patchlight.features.feature_set import FeatureSet, find_features, holds_features
from patchlight.features.geometry import with_geometry
from patchlight.pipeline.arguments import (
    AnyPath,
    AnyTable,
    as_path,
    read_truth,
    slide_batch,
    stopping_on_disk_errors,
    takes_settings,
    writable_folder,
)
from patchlight.pipeline.evaluation.labelled import check_maps, relabelled
from patchlight.pipeline.named_model import open_model, require_usable_encoder
from patchlight.pipeline.predict import require_origin_of, require_recipe_of, settings_of_model
from patchlight.pipeline.prediction.calibrated_folder import (
    CalibrationRequest,
    check_out,
    save_calibrated,
)
from patchlight.pipeline.prediction.outputs import raw_outputs
from patchlight.pipeline.prediction.plan import require_regions, require_roi_option
from patchlight.pipeline.result import Result, summarise
from patchlight.release import VERSION
from patchlight.report.cautions import result_cautions
from patchlight.report.model_card import write_card
from patchlight.settings import AIMS, Settings
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import Metrics
from patchlight.store.model_info import BASELINE, ModelInfo
from patchlight.store.predictions import BagPrediction, SlidePrediction, by_patient
from patchlight.store.recipe import Origin
from patchlight.store.records import digest
from patchlight.store.result import open_folder, open_result
from patchlight.tasks.base import HeldOut, Task
from patchlight.tasks.calibration import (
    FEWEST_PATIENTS,
    PREVALENCE,
    Sample,
    moved_to,
    prevalence_of,
    softmax,
    with_prevalence,
    with_sets,
)
from patchlight.tasks.catalog import task_of
from patchlight.text import listing
from patchlight.threads import use_cpus

log = logging.getLogger(__name__)


class _HeldOutBag(NamedTuple):
    """A bag of the training, with its held-out prediction. Its slides share a label and a fold."""

    prediction: BagPrediction
    slides: list[SlidePrediction]

    @property
    def label(self) -> str:
        return str(self.slides[0].label)


@stopping_on_disk_errors()
@takes_settings
def calibrate(
    model: AnyPath,
    slides: AnyPath | None = None,
    *,
    labels: AnyTable | None = None,
    out: AnyPath,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Any,
) -> Result:
    """Set a model's threshold, or adapt it to another lab's slides.

    The new model has the same weights. With slides and their labels, its predictions, false-alarm
    rates and novelty are each fitted again if the slides show a shift. The probabilities keep the
    training cohort's prevalence, unless another is given. With no slides, the training's held-out
    predictions set the threshold.

    Args:
        model: The output folder of run, train or calibrate, the model/ folder in it, or
            hf-hub:OWNER/REPO.
        slides: Another lab's slides or features.
        labels: A table with the column slide, and any of patient, label, mpp and exclude.
        out: The output folder.
        config: A YAML file of settings. A setting that is given directly overrides the file.
    """
    model_folder, info = open_model(model, with_card=True)
    folder = open_folder(as_path(out))
    extracted = OutputFolder(folder.root / "calibration")
    resolved = settings_of_model(info, "calibrate", settings, config, extracted)
    task = task_of(info).aiming(resolved)
    weights = info.read_weights(model_folder)
    if (
        task.display.tissue_classes()
        and task.with_positive(resolved.positive).positive != task.positive
    ):
        raise InputError(
            f"This model's positive class is '{task.positive}', and it stays so. Leave --positive "
            "out: the other class's sensitivity is this one's --specificity."
        )
    if resolved.prevalence:
        _require_positives(task)
    check_out(folder, model_folder)

    result = summarise(folder.root, ())
    request = CalibrationRequest(
        parent_id=info.model_id, aim=task.aim, prevalence=resolved.prevalence
    )
    held_out = _out_of_fold(OutputFolder(model_folder.parent), info)
    given = _with_training_prevalence(info, task, held_out)
    fitted = _at_prevalence(given, task, resolved.prevalence, held_out)
    if slides is None:
        fitted = _at_requested_point(fitted, task, held_out, labels, resolved)
    elif labels is None:
        raise InputError("Give the slides' labels with --labels.")
    else:
        info.require_named(resolved.model_class)
        source = as_path(slides)
        if not holds_features(source):
            require_usable_encoder(resolved, settings, config)
        features, table = _read_lab(source, labels, info, extracted, resolved, progress)
        fitted, features = _for_lab(model_folder, fitted, task, features, table, resolved, progress)
        result = summarise(folder.root, features.outcomes.values())
        request = request.with_slides(features, table, task)

    is_unchanged = fitted == given
    fitted = _as_new_model(info if is_unchanged else fitted, task)
    save_calibrated(folder, fitted, weights, request, resolved.overwrite)
    write_card(folder.model, fitted, model_folder, info)
    _log_changes(fitted, is_unchanged, resolved.prevalence)

    metrics = Metrics(model_id=fitted.model_id)
    cautions = result_cautions(metrics, fitted)
    if (
        info.final_calibration.least_probability is not None
        and fitted.final_calibration.least_probability is None
    ):
        cautions.append(CautionKind.NO_PREDICTION_SETS(needed=FEWEST_PATIENTS))
    return replace(result, metrics=metrics.cautioned(cautions).document())


def _as_new_model(info: ModelInfo, task: Task) -> ModelInfo:
    """Give a changed description its own id, and record the model that it was made from."""
    update = {"patchlight_version": VERSION, "parent_id": info.model_id, "aim": task.aim}
    return info.model_copy(update=update).identified()


def _log_changes(fitted: ModelInfo, is_unchanged: bool, prevalence: float | None) -> None:
    if is_unchanged:
        log.info("Nothing has to change, so the saved model predicts just as the given one does.")
    if prevalence:
        log.info("The probabilities are for a prevalence of %g%%.", 100 * prevalence)
    if fitted.aim:
        thresholds = fitted.final_calibration.parameters.get(
            "thresholds", [fitted.final_calibration.threshold]
        )
        log.info(
            "For %s, model %s predicts positive from %s.",
            fitted.aim,
            fitted.model_id,
            listing(f"{threshold:.3g}" for threshold in thresholds),
        )


def _out_of_fold(training: OutputFolder, info: ModelInfo) -> list[SlidePrediction]:
    """The predictions beside the model, unless they are of a test part that was kept apart."""
    if info.calibrated_on != "test":
        return []
    stored = open_result(training).predictions().values()
    return [each for each in stored if each.fold and each.model_id == info.model_id]


def _bags(held_out: Iterable[SlidePrediction]) -> list[_HeldOutBag]:
    """The bags as in training: one for a patient, or one for each slide if their labels differ."""
    labelled = [prediction for prediction in held_out if prediction.label]
    bags = []
    for slides in by_patient(labelled).values():
        if len({slide.label for slide in slides}) == 1:
            bags.append(_HeldOutBag(slides[0].of_patient, slides))
        else:
            bags.extend(_HeldOutBag(slide.of_slide, [slide]) for slide in slides)
    return bags


def _samples(info: ModelInfo, task: Task, held_out: Iterable[SlidePrediction]) -> dict[str, Sample]:
    """Each model's raw outputs for the held-out bags, recovered from the stored predictions."""
    bags = _bags(held_out)
    image = np.zeros((len(bags), len(task.outputs)))
    baseline = np.zeros_like(image)
    covariates = []
    for row, bag in enumerate(bags):
        fold = info.fitted_for(bag.slides[0].fold)
        image[row] = fold.calibration.undo(bag.prediction.of_image.logits)
        if BASELINE in fold.other_calibrations:
            of_baseline = bag.prediction.others[BASELINE]
            baseline[row] = fold.other_calibrations[BASELINE].undo(of_baseline.logits)
        covariates.append([slide.covariates for slide in bag.slides])
    outputs = raw_outputs(info, image, baseline, covariates)
    targets = task.targets([bag.label for bag in bags])
    patients = np.array([bag.slides[0].patient for bag in bags])
    return {name: Sample(raw, targets, patients) for name, raw in outputs.items()}


def _is_aimed(settings: Settings) -> bool:
    """Whether --sensitivity, --specificity or --threshold is given."""
    return any(getattr(settings, name) for name in AIMS)


def _at_requested_point(
    info: ModelInfo,
    task: Task,
    held_out: list[SlidePrediction],
    labels: AnyTable | None,
    settings: Settings,
) -> ModelInfo:
    """The model at the operating point that is asked for, set on its own held-out predictions."""
    if not _is_aimed(settings):
        if settings.prevalence:
            return info
        raise InputError(
            "Give --sensitivity, --specificity, --threshold or --prevalence; or another lab's "
            "slides, with --labels."
        )
    if settings.threshold:
        return _at_operating_point(info, task, [])
    if info.calibrated_on != "test":
        raise InputError(
            "This model was tested on a part that was kept apart, and a threshold must not be "
            "chosen on that. Give the option to 'patchlight train', or give other labelled "
            "slides here."
        )
    if not held_out:
        raise InputError(
            "This model has no held-out predictions beside it. Give the whole output folder of "
            "'patchlight train', or some labelled slides."
        )
    if labels is not None:
        stored = {prediction.slide: prediction for prediction in held_out}
        table = read_truth(labels, stored, settings, info, predictions=stored)
        held_out = relabelled(stored, task.truth(table, table.rows), table)
    return _at_operating_point(info, task, held_out)


def _at_operating_point(
    info: ModelInfo, task: Task, held_out: Iterable[SlidePrediction]
) -> ModelInfo:
    """The model with the thresholds that `train` would have given it for the task's aim."""
    aimed = {}
    for name, sample in _samples(info, task, held_out).items():
        cases = HeldOut(sample.outputs, sample.labels, len(sample.labels))
        aimed[name] = task.aimed(info.calibrations[name], cases)
    return info.recalibrated(aimed)


def _require_positives(task: Task) -> None:
    """Refuse --prevalence where one number does not say how common each class is."""
    if not (task.display.tissue_classes() and (task.has_threshold or task.background)):
        raise InputError(
            "In 'calibrate', --prevalence is for a classification with two classes, or with a "
            "background, where it is the share of all other classes. Leave it out."
        )


def _with_training_prevalence(
    info: ModelInfo, task: Task, held_out: Collection[SlidePrediction]
) -> ModelInfo:
    """Add the training's prevalence to an early classifier that lacks it, if it can be found."""
    own = info.calibration
    if PREVALENCE in own.parameters or not task.display.tissue_classes():
        return info
    if not own.offset:  # Its probabilities take all classes to be equally common.
        shares = np.ones(len(task.outputs))
    elif held_out:
        labels = task.targets([bag.label for bag in _bags(held_out)])
        shares = np.bincount(labels, minlength=len(task.outputs)).clip(min=0.5)
    elif task.has_threshold and not info.aim:  # This threshold estimates the prevalence.
        shares = np.array([1 - own.threshold, own.threshold])
    elif not task.background:  # Its network has almost no bias, so the offset is the prior.
        shares = softmax(own.offset)
    else:
        return info
    shares = shares / shares.sum()
    stated = {name: with_prevalence(each, shares) for name, each in info.calibrations.items()}
    return info.recalibrated(stated)


def _at_prevalence(
    info: ModelInfo, task: Task, share: float | None, held_out: Collection[SlidePrediction]
) -> ModelInfo:
    """The model for a population of which this share is positive, if one is given.

    Its prediction sets are fitted again, if there are held-out predictions.
    """
    if share is None:
        return info
    shares = _class_shares(task, prevalence_of(info.calibration), share)
    if np.allclose(shares, prevalence_of(info.calibration)):
        return info
    samples = _samples(info, task, held_out)
    moved = {}
    for name, earlier in info.calibrations.items():
        moved[name] = moved_to(earlier, shares)
        if task.aim and task.aim.measure == "threshold":  # The user chose that very probability.
            moved[name] = moved[name].model_copy(update={"threshold": earlier.threshold})
        if held_out and earlier.least_probability is not None:
            moved[name] = with_sets(moved[name], samples[name], info.coverage)
    return info.recalibrated(moved)


def _class_shares(task: Task, earlier: NDArray, share: float) -> NDArray:
    """Each class's share of a population of which `share` is positive.

    With more than two classes, all but the background are positive, and keep their proportions.
    """
    classes = np.array(task.outputs)
    if task.has_threshold:
        is_positive = classes == (task.positive or classes[1])
    else:
        is_positive = classes != task.background
    return np.where(is_positive, share * earlier / earlier[is_positive].sum(), 1 - share)


def _read_lab(
    source: Path,
    labels: AnyTable,
    info: ModelInfo,
    extracted: OutputFolder,
    settings: Settings,
    progress: Progress,
) -> tuple[FeatureSet, Labels]:
    """The features of the lab's labelled slides, and its table."""
    if holds_features(source):
        features = find_features(source)
    else:
        features = _extracted(source, labels, info, extracted, settings, progress)
    table = read_truth(labels, features.outcomes, settings, info, with_covariates=True)
    return with_geometry(_usable(features, table, info), table, settings, info.origin), table


def _extracted(
    source: Path,
    labels: AnyTable,
    info: ModelInfo,
    folder: OutputFolder,
    settings: Settings,
    progress: Progress,
) -> FeatureSet:
    """The features of the slides that the table lists, made as the model's own were."""
    recipe = require_recipe_of(info)
    listed = settings.model_copy(update={"only_listed": True})
    require_roi_option(info, settings)
    table = read_truth(labels, find_slides(source), settings, info)
    task_of(info).truth(table, table.rows)  # Refuses unusable labels before any slide is encoded.
    batch = slide_batch(
        source,
        labels,
        writable_folder(folder.root),
        listed,
        progress,
        trained_classes=info.roi_classes,
    )
    outcomes = batch.extract(
        lambda loaded: require_origin_of(info, Origin.of(loaded), "The model"), recipe
    )
    return batch.features(outcomes)


def _usable(features: FeatureSet, table: Labels, info: ModelInfo) -> FeatureSet:
    """The labelled slides. Refuses features that were not made as the model's were."""
    labelled = features.only(list(table.labelled(features.outcomes)))
    if not labelled.files:
        raise InputError(f"No labelled slide can be used.\n{labelled.why_unusable()}")
    require_origin_of(info, labelled.origin(), "The model")
    require_regions(info, labelled)
    return labelled


def _for_lab(
    model_folder: Path,
    info: ModelInfo,
    task: Task,
    features: FeatureSet,
    table: Labels,
    settings: Settings,
    progress: Progress,
) -> tuple[ModelInfo, FeatureSet]:
    """The model for the lab, and the features that could be read."""
    # Imported only now, so that a refusal does not wait for torch.
    from patchlight.features.bag_store import BagStore
    from patchlight.pipeline.prediction.new_lab import for_lab
    from patchlight.pipeline.prediction.predictor import SavedModel

    features = _unseen(features, table, info)
    bags = BagStore(features, features.files, info.needs_positions, progress)
    features = features.with_failures(bags.damaged)
    rows, columns = task.truth(table, features.files)
    log.info("%s", columns_text(columns))
    cohort = Cohort(rows, task.outputs, {slide: str(row.label) for slide, row in rows.items()})
    covariates, _ = new_covariates(table, rows, info)
    with use_cpus(settings.workers):
        saved = SavedModel.load(model_folder, info, resolve_devices(settings.local_device)[0])
        fitted, maps = for_lab(saved, task, cohort, features, bags, covariates, _is_aimed(settings))
    rates = fitted.calibration.false_alarms
    check = check_maps([each.judged(rates) for each in maps])
    # A few slides are enough to raise the caution about the heatmaps, but not to clear it.
    if check and not check.tells_apart and rates != info.calibration.false_alarms:
        fitted = fitted.model_copy(update={"map_check": check})
    return fitted, features


def _unseen(features: FeatureSet, table: Labels, info: ModelInfo) -> FeatureSet:
    """The slides of new patients.

    On its training patients the model is overconfident and too accurate, which would hide a shift.
    """
    patient_of = {slide: table.rows[slide].patient for slide in features.files}
    known = {
        patient
        for slide, patient in patient_of.items()
        if info.was_trained_on(patient)
        or digest(features.files[slide].slide_id) in info.training_slides
    }
    seen = [slide for slide, patient in patient_of.items() if patient in known]
    if not seen:
        return features
    why = (
        f"The model was fitted on {len(seen):,} of these slides, or on patients with the "
        f"same ids: {listing(seen)}."
    )
    remedy = "If these are other people, give them other ids in the table."
    if len(seen) == len(patient_of):
        raise InputError(f"{why} Give slides that it has not seen. {remedy}")
    log.warning("%s They were left out. %s", why, remedy)
    return features.only([slide for slide in features.outcomes if slide not in seen])
