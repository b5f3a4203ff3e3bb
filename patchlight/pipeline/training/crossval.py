"""Cross-validation: training and calibrating each fold, and saving the folds as one model.

`CrossValidation.model` is the entry point. Each finished fold is stored as a checkpoint, from
which an interrupted training resumes.
"""

import hashlib
import logging
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from joblib.externals import loky
from numpy.typing import NDArray

from patchlight.atomic import atomic
from patchlight.cohort.splits import Split
from patchlight.cohort.vocabulary import named_column
from patchlight.concurrency import Progress, silent
from patchlight.devices import stopping_without_memory
from patchlight.errors import InputError, StoppedError
from patchlight.features.stored import StoredFeatures
from patchlight.models.bags import Bag
from patchlight.models.base import MILModel
from patchlight.models.catalog import Schedule, find_record
from patchlight.models.fold import train_fold
from patchlight.models.inference import bag_logits, score_bags
from patchlight.models.mean_pooling import LinearModel
from patchlight.pipeline.evaluation.labelled import check_maps
from patchlight.pipeline.prediction.held_out_maps import HeldOutMap, false_alarms_of
from patchlight.pipeline.prediction.predictor import (
    SavedModel,
    pack_weights,
    restore,
    stored_tensors,
)
from patchlight.pipeline.training.study import HeldOutBags, Study
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import MapCheck
from patchlight.store.model_info import (
    BASELINE,
    IMAGE,
    Fitted,
    FoldInfo,
    ModelInfo,
    find_model,
    patient_digest,
    save_model,
)
from patchlight.store.records import Record, digest
from patchlight.tasks.base import FOLD_TEMPERATURE_SD

log = logging.getLogger(__name__)

# On the progress bar, blending and calibrating a fold count as this many epochs.
STEPS_AFTER_TRAINING = 2
# The saved model is calibrated on all folds' held-out bags, so its temperature needs no prior.
SAVED_MODEL_TEMPERATURE_SD = math.inf


def on_each_device(
    work: Callable[[int, str], None], jobs: Iterable[int], devices: Sequence[str]
) -> Iterator[None]:
    """Call `work(job, device)` on whichever device is free, and yield as each job ends."""
    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // len(devices)))}
    # loky, unlike multiprocessing, does not run the user's script again in each process.
    pools = [loky.ProcessPoolExecutor(1, env=threads) for _ in devices]
    waiting = deque(jobs)
    idle = list(range(len(devices)))
    running: dict[Future[None], int] = {}
    try:
        while waiting or running:
            while waiting and idle:
                free = idle.pop()
                running[pools[free].submit(work, waiting.popleft(), devices[free])] = free
            for ended in wait(running, return_when=FIRST_COMPLETED).done:
                idle.append(running.pop(ended))
                yield ended.result()
    except loky.BrokenProcessPool as error:
        raise StoppedError(
            "A process that trained a fold has died, perhaps for lack of memory. Run the command "
            "again, with more memory or with --device cuda:0."
        ) from error
    finally:
        for pool in pools:
            pool.shutdown(kill_workers=True)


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

        total = len(self.study.splits)
        folds: dict[int, _Fold] = {}
        for index in range(total):
            fold = self._resumed(index)
            if fold is not None:
                log.info("Fold %s is already trained.", fold.info.name)
                folds[index] = fold
        missing = [index for index in range(total) if index not in folds]
        if len(devices) > 1 and len(missing) > 1:
            self._train_in_parallel(missing, devices[: len(missing)])
        for index in missing:
            fold = self._resumed(index)  # Another process may have trained it by now.
            folds[index] = self._train_fold(index) if fold is None else fold
        self.progress("Training folds", total, total)
        return self._save([folds[index] for index in range(total)])

    def _train_in_parallel(self, missing: list[int], devices: Sequence[str]) -> None:
        total = len(self.study.splits)
        done = total - len(missing)
        work = replace(self, progress=silent)._train_on
        for _ in on_each_device(work, missing, devices):
            done += 1
            self.progress("Training folds", done, total)

    def _train_on(self, index: int, device: str) -> None:
        """Train a fold in a worker process. The parent reads it from its checkpoint."""
        replace(self, device=device)._train_fold(index)

    @property
    def _schedule(self) -> Schedule:
        settings = self.study.settings
        return Schedule(epochs=settings.epochs, learning_rate=settings.learning_rate)

    def _train_fold(self, index: int) -> _Fold:
        """Train and calibrate a fold, and keep it in its checkpoint."""
        study = self.study
        split = study.splits[index]
        total = len(study.splits)
        parts = study.parts(split)
        training_bags, training_targets = parts.training
        steps = self._schedule.epochs + STEPS_AFTER_TRAINING
        trained = train_fold(
            study.spec,
            training_bags,
            training_targets,
            background=study.background,
            objective=study.objective(split),
            validation=parts.validation,
            groups=parts.patients,
            schedule=self._schedule,
            seed=study.settings.seed * total + index,
            device=self.device,
            on_epoch=lambda epoch: self.progress("Training folds", index + epoch / steps, total),
        )

        # The fold is calibrated on each member's own held-out bags, which are in its training part.
        slides_of_bag = study.slides_of_bags(split)
        held_out = _HeldOutOutputs(
            bags=[], logits=trained.held_out_logits.tolist(), map_summaries=[]
        )
        for member, held_out_rows in trained.members:
            bags = [slides_of_bag[row] for row in held_out_rows]
            slides = self._slides_to_summarise(list(chain.from_iterable(bags)))
            held_out.bags.extend(bags)
            held_out.map_summaries.extend(study.summarise_maps(member, slides))
        is_blended = find_record(trained.kind).is_blended(study.background is not None)
        temperature_sd = FOLD_TEMPERATURE_SD if is_blended else study.task.fold_temperature_sd
        fitted = self._fitted([trained.model], [held_out], split.seen, temperature_sd)

        info = FoldInfo(
            name=split.name,
            kind=trained.kind,
            members=len(trained.members),
            epoch=trained.epoch,
            **dict(fitted),
            mean_pooling_share=trained.mean_pooling_share,
        )
        metadata = {"fold": info.model_dump_json(), "held_out": held_out.model_dump_json()}
        with atomic(self.folder.checkpoint(study.staging_name, index)) as private:
            private.write_bytes(safetensors.torch.save(stored_tensors(trained.model), metadata))
        return _Fold(trained.model, info, held_out)

    @property
    def _is_cross_validated(self) -> bool:
        """Whether some fold trains on each test slide, so that no test set is kept apart."""
        tested = {slide for split in self.study.splits for slide in split.test}
        seen = {slide for split in self.study.splits for slide in split.seen}
        return tested <= seen

    def _slides_to_summarise(self, held_out: list[str]) -> list[str]:
        """The held-out slides whose heatmaps are summarised inside a fold.

        False-alarm rates need only background slides. The check of the heatmaps needs all slides,
        but in cross-validation it uses the test parts.
        """
        rows = self.study.cohort.rows
        normal = [slide for slide in held_out if rows[slide].label == self.study.task.background]
        if normal and self._is_cross_validated:
            return normal
        return held_out

    @stopping_without_memory()
    def _resumed(self, index: int) -> _Fold | None:
        """The fold from its checkpoint, or None if the checkpoint is missing or damaged."""
        study = self.study
        path = self.folder.checkpoint(study.staging_name, index)
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata()
            tensors = safetensors.torch.load_file(path)
        except (OSError, safetensors.SafetensorError):
            return None
        info = FoldInfo.model_validate_json(metadata["fold"])
        model = restore(study.spec, study.task, info, tensors).to(self.device)
        return _Fold(model, info, _HeldOutOutputs.model_validate_json(metadata["held_out"]))

    def _tested(self, fold: _Fold, split: Split) -> _HeldOutOutputs:
        """A fold's results on its test part."""
        test_bags, _ = self.study.labelled(split.test)
        return _HeldOutOutputs(
            bags=self.study.cohort.bags(split.test),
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
        if self._is_cross_validated:
            held_out = [
                self._tested(fold, split) for fold, split in zip(folds, study.splits, strict=True)
            ]
        else:
            held_out = [fold.held_out for fold in folds]

        if self._is_cross_validated or len(folds) > 1:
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
        if not self._is_cross_validated:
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
            schedule=asdict(self._schedule),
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
            calibrated_on="test" if self._is_cross_validated else "validation",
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
