"""Cross-validation: training and calibrating each fold, and saving the folds as one model.

`CrossValidation.train_and_save` is the entry point. Each finished fold is stored as a checkpoint,
from which an interrupted training resumes.
"""

import hashlib
import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from itertools import chain, product, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray

from patchlight.atomic import atomic
from patchlight.cohort.splits import Split
from patchlight.cohort.vocabulary import named_column
from patchlight.concurrency import Progress, silent
from patchlight.devices import stopping_without_memory
from patchlight.errors import InputError
from patchlight.features.stored import StoredFeatures
from patchlight.models.bags import Bag
from patchlight.models.base import MILModel
from patchlight.models.catalog import find_record
from patchlight.models.fold import OnMemberLosses, TrainedFold, train_fold
from patchlight.models.inference import bag_logits, score_bags
from patchlight.models.mean_pooling import LinearModel
from patchlight.models.trainer import Fit
from patchlight.models.tuning import Candidate, describe
from patchlight.pipeline.evaluation.labelled import check_maps
from patchlight.pipeline.prediction.held_out_maps import HeldOutMap, false_alarms_of
from patchlight.pipeline.prediction.predictor import (
    SavedModel,
    pack_weights,
    restore,
    stored_tensors,
)
from patchlight.pipeline.training.history import event_writer, events_of, fold_name
from patchlight.pipeline.training.parallel import on_each_device
from patchlight.pipeline.training.study import FoldParts, HeldOutBags, Study
from patchlight.stats.intervals import json_number
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import MapCheck
from patchlight.store.model_info import (
    BASELINE,
    IMAGE,
    Calibration,
    Fitted,
    FoldInfo,
    ModelInfo,
    Trial,
    find_model,
    patient_digest,
    save_model,
)
from patchlight.store.records import Record, digest
from patchlight.store.replacement import stop_for_other_job
from patchlight.tasks.base import FOLD_TEMPERATURE_SD

log = logging.getLogger(__name__)

# On the progress bar, blending and calibrating a fold count as this many epochs.
STEPS_AFTER_TRAINING = 2
# The saved model is calibrated on all folds' held-out bags, so its temperature needs no prior.
SAVED_MODEL_TEMPERATURE_SD = math.inf


class _HeldOutOutputs(Record):
    """A model's results on held-out bags. A fold's checkpoint stores them.

    Attributes:
        bags: The slides of each bag.
        logits: The raw outputs for each bag.
        map_summaries: The summaries of the slides' heatmaps.
    """

    bags: list[list[str]]
    logits: list[list[float]]
    map_summaries: list[HeldOutMap]


class _Job(NamedTuple):
    """One training of a fold. With --tune, a fold has a job for each combination of `values`."""

    number: int
    fold: int
    split: Split
    values: Candidate


class _Finished(Record):
    """What a job's checkpoint holds beside the weights."""

    info: FoldInfo
    held_out: _HeldOutOutputs
    trial: Trial
    seconds: float


class _Fold(NamedTuple):
    model: MILModel
    info: FoldInfo
    held_out: _HeldOutOutputs


def stored_model(folder: OutputFolder, study: Study, device: str) -> SavedModel | None:
    """The folder's model, if it is complete and was trained on this study's inputs and folds."""
    with suppress(InputError):
        path, info = find_model(folder.model)
        is_same = info.inputs_digest == study.inputs_digest
        if is_same and info.splits_digest in ("", study.splits_digest):
            return SavedModel.load(path, info, device)
    return None


@dataclass(frozen=True)
class CrossValidation:
    """The training of a study's folds, each of which is kept in `folder` until all are done."""

    folder: OutputFolder
    study: Study
    device: str
    progress: Progress

    def train_and_save(self, devices: Sequence[str]) -> SavedModel:
        """Train the folds that are not finished, and save all folds as one model."""
        # An earlier job may have saved the model in this stage, and stopped while drawing.
        saved = stored_model(self.folder, self.study, self.device)
        if saved is not None:
            return saved

        jobs = self._jobs
        missing = []
        for job in jobs:
            if self._finished(job) is None:
                missing.append(job)
            else:
                values = f" with {describe(job.values)}" if job.values else ""
                log.info("Fold %s%s is already trained.", job.split.name, values)
        if len(devices) > 1 and len(missing) > 1:
            self._train_in_parallel(missing, devices[: len(missing)])
        for job in missing:
            if self._finished(job) is None:  # Another process may have trained it by now.
                self._train(job)
        self.progress("Training folds", len(jobs), len(jobs))
        return self._save([self._best_of(split) for split in self.study.splits])

    def seconds(self) -> float | None:
        """How long all jobs took to train, also in earlier commands, if that is still known."""
        finished = [self._finished(job) for job in self._jobs]
        times = [each.seconds for each in finished if each is not None]
        return round(sum(times), 2) if len(times) == len(finished) else None

    @cached_property
    def _jobs(self) -> list[_Job]:
        pairs = product(enumerate(self.study.splits), self.study.settings.candidates())
        return [
            _Job(number, fold, split, values)
            for number, ((fold, split), values) in enumerate(pairs)
        ]

    def _train_in_parallel(self, missing: list[_Job], devices: Sequence[str]) -> None:
        total = len(self._jobs)
        done = total - len(missing)
        work = replace(self, progress=silent)._train_on
        threads = max(1, torch.get_num_threads() // len(devices))
        for _ in on_each_device(work, missing, devices, threads):
            done += 1
            self.progress("Training folds", done, total)

    def _train_on(self, job: _Job, device: str) -> None:
        """Train a fold in a worker process. The parent reads it from its checkpoint."""
        replace(self, device=device)._train(job)

    def _train(self, job: _Job) -> None:
        """Train and calibrate a fold, and keep it in its checkpoint."""
        study = self.study
        split = job.split
        start = time.perf_counter()
        parts = study.parts(split, find_record(study.spec.name).trains_on_slides)
        trained = self._train_networks(job, parts)
        seconds = time.perf_counter() - start

        # The fold is calibrated on each member's own held-out bags, which are in its training part.
        held_out = _HeldOutOutputs(
            bags=[], logits=trained.held_out_logits.tolist(), map_summaries=[]
        )
        for member, held_out_rows in trained.members:
            bags = [parts.slides[row] for row in held_out_rows]
            slides = self._slides_to_summarise(list(chain.from_iterable(bags)))
            held_out.bags.extend(bags)
            held_out.map_summaries.extend(study.summarise_maps(member, slides))
        is_blended = find_record(trained.kind).is_blended(study.background is not None)
        temperature_sd = FOLD_TEMPERATURE_SD if is_blended else study.task.fold_temperature_sd
        fitted = self._fitted([trained.model], [held_out], split.seen, temperature_sd)

        trial = self._trial(job, held_out, fitted.calibration)
        info = FoldInfo(
            name=split.name,
            kind=trained.kind,
            members=len(trained.members),
            epoch=trained.epoch,
            **dict(fitted),
            mean_pooling_share=trained.mean_pooling_share,
            history=[_losses_by_epoch(each) for each in trained.fits],
            validation=self._validation_measure(split, held_out, fitted.calibration),
            tuned=job.values,
        )
        finished = _Finished(info=info, held_out=held_out, trial=trial, seconds=seconds)
        metadata = {"finished": finished.model_dump_json()}
        with atomic(self._checkpoint(job)) as private:
            private.write_bytes(safetensors.torch.save(stored_tensors(trained.model), metadata))

    def _train_networks(self, job: _Job, parts: FoldParts) -> TrainedFold:
        study = self.study
        settings = study.settings.model_copy(update=job.values)
        schedule = settings.schedule(study.spec.name)
        training_bags, training_targets = parts.training

        def on_epoch(epoch: int) -> None:
            done = job.number + epoch / (schedule.epochs + STEPS_AFTER_TRAINING)
            self.progress("Training folds", done, len(self._jobs))

        events: AbstractContextManager[OnMemberLosses] = nullcontext(lambda *losses: None)
        if settings.tensorboard:
            training = events_of(self.folder, settings.model, study.inputs_digest)
            path = training / fold_name(job.split.name, job.values)
            events = event_writer(path)
        with events as on_losses:
            return train_fold(
                study.spec_with(settings),
                training_bags,
                training_targets,
                background=study.background,
                objective=study.objective(job.split),
                validation=parts.validation,
                groups=parts.patients,
                validation_apart=job.split.has_given_validation,
                schedule=schedule,
                seed=settings.seed * len(study.splits) + job.fold,
                device=self.device,
                on_epoch=on_epoch,
                on_losses=on_losses,
            )

    def _trial(self, job: _Job, held_out: _HeldOutOutputs, calibration: Calibration) -> Trial:
        """The results by which --tune chooses. They are of bags in the fold's training part."""
        study = self.study
        if not job.values or not held_out.bags:
            return Trial(values=job.values, measure=None, loss=None)
        logits = np.array(held_out.logits)
        objective = study.objective(job.split)
        labels = study.task.targets(study.cohort.labels(held_out.bags))
        targets = objective.encode(labels, study.spec.classes)
        losses = objective.losses(torch.tensor(logits).float(), targets)
        return Trial(
            values=job.values,
            measure=study.main_measure(held_out.bags, logits, calibration),
            loss=json_number(float((losses * objective.weights(targets)).mean())),
        )

    def _validation_measure(
        self, split: Split, held_out: _HeldOutOutputs, calibration: Calibration
    ) -> float | None:
        """The main measure of the last member, which has held out just the validation part."""
        if not split.has_given_validation:
            return None
        rows = slice(-len(self.study.grouped(split.validation)), None)
        logits = np.array(held_out.logits[rows])
        return self.study.main_measure(held_out.bags[rows], logits, calibration)

    def _slides_to_summarise(self, held_out: list[str]) -> list[str]:
        """The held-out slides whose heatmaps are summarised inside a fold.

        False-alarm rates need only background slides. The check of the heatmaps needs all slides,
        but in cross-validation it uses the test parts.
        """
        rows = self.study.cohort.rows
        normal = [slide for slide in held_out if rows[slide].label == self.study.task.background]
        if normal and self.study.is_cross_validated:
            return normal
        return held_out

    def _checkpoint(self, job: _Job) -> Path:
        return self.folder.checkpoint(self.study.staging_name, job.number)

    def _finished(self, job: _Job) -> _Finished | None:
        """What a job's checkpoint says, or None if the checkpoint is missing or damaged."""
        try:
            with safetensors.safe_open(self._checkpoint(job), "pt") as file:
                return _Finished.model_validate_json(file.metadata()["finished"])
        except (OSError, KeyError, safetensors.SafetensorError):
            return None

    @stopping_without_memory()
    def _best_of(self, split: Split) -> _Fold:
        """A fold's model from its checkpoint. Of several tuned ones, it is the best."""
        study = self.study
        trained = []
        for job in self._jobs:
            if job.split is split:
                finished = self._finished(job) or stop_for_other_job(self.folder)
                trained.append((job, finished))
        job, best = max(trained, key=lambda pair: _rank(pair[1].trial))
        trials = tuple(finished.trial for _, finished in trained) if job.values else ()
        info = best.info.model_copy(update={"trials": trials})
        tensors = safetensors.torch.load_file(self._checkpoint(job))
        model = restore(study.spec, study.task, info, tensors).to(self.device)
        return _Fold(model, info, best.held_out)

    def _tested(self, fold: _Fold, split: Split) -> _HeldOutOutputs:
        """A fold's results on its test part."""
        test_bags, _ = self.study.labelled(split.test)
        return _HeldOutOutputs(
            bags=self.study.grouped(split.test),
            logits=bag_logits(fold.model, test_bags).tolist(),
            map_summaries=self.study.summarise_maps(fold.model, split.test),
        )

    def _fitted(
        self,
        models: list[MILModel],
        held_out: list[_HeldOutOutputs],
        trained: Sequence[str],
        temperature_sd: float,
    ) -> Fitted:
        """Calibrate the average of `models`, trained on `trained`, on their held-out results."""
        outputs = self.study.spec.classes
        parts = [(part.bags, np.reshape(part.logits, (-1, outputs))) for part in held_out]
        pooled = _pooled(parts, partial(bag_logits, models))
        fitted = self.study.calibrate_with_covariates(pooled, trained, temperature_sd)
        false_alarms = false_alarms_of([each for part in held_out for each in part.map_summaries])
        calibration = fitted.calibration.model_copy(update={"false_alarms": false_alarms})
        return fitted.recalibrated({IMAGE: calibration})

    def _saved_calibration(
        self, folds: list[_Fold], trained: list[str], baseline: LinearModel
    ) -> tuple[Fitted, MapCheck | None]:
        """Calibrate the saved model, and check its heatmaps.

        Cross-validation uses the folds' test parts. A test set that is kept apart must not be used,
        so the bags that were held out inside each fold are used instead.
        """
        study = self.study
        if self.study.is_cross_validated:
            held_out = [
                self._tested(fold, split) for fold, split in zip(folds, study.splits, strict=True)
            ]
        else:
            held_out = [fold.held_out for fold in folds]

        if self.study.is_cross_validated or len(folds) > 1:
            fitted = self._fitted(
                [fold.model for fold in folds], held_out, trained, SAVED_MODEL_TEMPERATURE_SD
            )
        else:  # The only fold is the saved model, and it is already calibrated.
            fitted = Fitted(**{name: getattr(folds[0].info, name) for name in Fitted.model_fields})

        pooled = _pooled(self._baseline_outputs(held_out), baseline.of_bags)
        fitted = fitted.recalibrated(
            {BASELINE: study.calibrate(pooled, trained, SAVED_MODEL_TEMPERATURE_SD)}
        )

        maps = []
        for fold, part in zip(folds, held_out, strict=True):
            maps += [each.judged(fold.info.calibration.false_alarms) for each in part.map_summaries]
        return fitted, check_maps(maps)

    def _baseline_outputs(
        self, held_out: list[_HeldOutOutputs]
    ) -> list[tuple[list[list[str]], NDArray]]:
        """For each fold, the bags on which the baseline is calibrated, and its outputs for them."""
        baselines = self.study.baselines
        if not self.study.is_cross_validated:
            return [(each.held_out.bags, each.held_out.outputs) for each in baselines]
        parts = []
        for baseline, part in zip(baselines, held_out, strict=True):
            bags = [self.study.bags.bag(slides) for slides in part.bags]
            parts.append((part.bags, baseline.model.of_bags(bags)))
        return parts

    def _save(self, folds: list[_Fold]) -> SavedModel:
        """Write model/, with every fold's weights and the description of the whole model."""
        study = self.study
        task = study.task
        models = [fold.model for fold in folds]
        slides = sorted({slide for split in study.splits for slide in split.seen})
        meter = study.novelty_meter(slides)
        inputs = study.features.files[slides[0]].inputs
        used_roi = all(_is_of_regions(study.features.files[slide]) for slide in slides)
        baseline = LinearModel.average(each.model for each in study.baselines)
        weights = pack_weights(models, meter, baseline)
        is_independent = all(model.independent_instances for model in models)
        # Only a background says what a normal patch is, and so gives a patch a probability.
        origin = study.features.origin()
        has_patches = origin.vectors == "for each patch"
        has_probability = is_independent and has_patches and study.background is not None
        record = find_record(study.spec.name)
        first_scores = score_bags(models[0], [study.bags.bag(slides[:1])])[0]
        fitted, map_check = self._saved_calibration(folds, slides, baseline)
        info = ModelInfo(
            model_id="",
            inputs_digest=study.inputs_digest,
            model=study.settings.model,
            options=study.spec.resolved_options(),
            schedule=asdict(study.settings.schedule(study.spec.name)),
            independent_patches=is_independent,
            gives_patch_probability=has_probability,
            runs_hot=has_probability and record.runs_hot(len(task.outputs), study.background),
            task=task.name,
            target=task.target,
            classes=task.outputs,
            positive=task.positive,
            background=task.background,
            details=task.details,
            has_maps=first_scores.has_instance_scores,
            origin=origin,
            tissue=inputs.tissue if inputs else None,
            used_roi=used_roi,
            roi_classes=study.settings.roi_class if used_roi else (),
            slides=len(slides),
            views=study.bags.views,
            marked_slides=len(study.annotations.by_slide.keys() & slides),
            folds=tuple(
                fold.info.recalibrated({BASELINE: own.calibration})
                for fold, own in zip(folds, study.baselines, strict=True)
            ),
            aim=task.aim,
            splits_digest=study.splits_digest,
            **dict(fitted),
            calibrated_on="test" if self.study.is_cross_validated else "validation",
            map_check=map_check,
            coverage=study.settings.coverage,
            weights_sha256=hashlib.sha256(weights).hexdigest(),
            training_slides=tuple(sorted(digest(study.features.files[s].slide_id) for s in slides)),
            has_patients=any(row.patient != row.slide for row in study.cohort.rows.values()),
            patient_column=named_column(study.settings.patient_column),
            patient_pattern=study.settings.patient_pattern,
            training_patients=patient_digests(study),
        ).identified()
        save_model(self.folder.model, info, weights)
        return SavedModel(info, models, meter, baseline)


def _rank(trial: Trial) -> tuple[float, float]:
    """The higher main measure is better. On a few bags it often ties, and then the loss decides."""
    measure = -math.inf if trial.measure is None else trial.measure
    loss = math.inf if trial.loss is None else trial.loss
    return measure, -loss


def _losses_by_epoch(fit: Fit) -> list[tuple[float, float | None]]:
    def rounded(loss: float) -> float:
        return float(f"{loss:.5g}")

    losses = zip_longest(fit.train_losses, fit.validation_losses, fillvalue=math.nan)
    return [(rounded(train), json_number(rounded(validation))) for train, validation in losses]


def patient_digests(study: Study) -> tuple[str, ...]:
    """The hashes of the patients whom some fold was trained or validated on."""
    patients = {study.cohort.rows[s].patient for split in study.splits for s in split.seen}
    return tuple(sorted(patient_digest(study.inputs_digest, patient) for patient in patients))


def _is_of_regions(file: StoredFeatures) -> bool:
    return file.inputs is not None and file.inputs.roi_sha256 is not None


def _pooled(
    parts: Sequence[tuple[list[list[str]], NDArray]], outputs_of: Callable[[list[Bag]], NDArray]
) -> HeldOutBags:
    """Join the folds' held-out bags and outputs, to calibrate the average of the folds' models."""
    bags, outputs = zip(*parts, strict=True)
    folds = np.repeat(np.arange(len(parts)), [len(of_fold) for of_fold in bags])
    return HeldOutBags(list(chain.from_iterable(bags)), np.concatenate(outputs), outputs_of, folds)
