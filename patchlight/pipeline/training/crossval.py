"""Training a model in each fold, and making one saved model of them."""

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
from typing import Any, NamedTuple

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
from patchlight.pipeline.training.study import Study, Tried
from patchlight.store.folder import OutputFolder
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


def on_each_device(
    work: Callable[[int, str], None], jobs: Iterable[int], devices: Sequence[str]
) -> Iterator[None]:
    """Call `work(job, device)` on whichever device is free, and yield as each job ends."""
    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // len(devices)))}
    # loky, unlike multiprocessing, does not run the user's script again in each process.
    pools = [loky.ProcessPoolExecutor(1, env=threads) for _ in devices]
    waiting, idle = deque(jobs), list(range(len(devices)))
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
    """A model on bags that it has not seen: their slides, its raw outputs, and its maps."""

    bags: list[list[str]]
    logits: list[list[float]]
    glances: list[HeldOutMap]


class _Fold(NamedTuple):
    model: MILModel
    info: FoldInfo
    held_out: _HeldOutOutputs


def stored_model(folder: OutputFolder, study: Study, device: str) -> SavedModel | None:
    """The folder's model, if it is whole and was trained on this study's inputs and folds."""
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

    def model(self, devices: Sequence[str]) -> SavedModel:
        """Train the folds that are not finished, and save them as one model."""
        # An earlier job may have saved it in this stage, and stopped while drawing.
        if saved := stored_model(self.folder, self.study, self.device):
            return saved
        finished = [self._resumed(index) for index in range(len(self.study.splits))]
        for fold in filter(None, finished):
            log.info("Fold %s is already trained.", fold.info.name)
        missing = [index for index, fold in enumerate(finished) if fold is None]
        if min(len(devices), len(missing)) > 1:
            self._train_apart(missing, devices[: len(missing)])
        folds = [fold or self._resumed(i) or self._train_fold(i) for i, fold in enumerate(finished)]
        self.progress("Training folds", len(folds), len(folds))
        return self._save(folds)

    def _train_apart(self, missing: list[int], devices: Sequence[str]) -> None:
        total = len(self.study.splits)
        work = replace(self, progress=silent)._train_on
        for done, _ in enumerate(on_each_device(work, missing, devices), total - len(missing) + 1):
            self.progress("Training folds", done, total)

    def _train_on(self, index: int, device: str) -> None:
        """In another process. The fold comes back through its checkpoint."""
        replace(self, device=device)._train_fold(index)

    @property
    def _schedule(self) -> Schedule:
        settings = self.study.settings
        return Schedule(epochs=settings.epochs, learning_rate=settings.learning_rate)

    def _train_fold(self, index: int) -> _Fold:
        """Train and calibrate a fold, and keep it in its checkpoint."""
        study, split, total = self.study, self.study.splits[index], len(self.study.splits)
        (training, validation, patients), steps = study.parts(split), self._schedule.epochs + 2
        trained = train_fold(
            study.spec,
            *training,
            background=study.background,
            objective=study.objective(split),
            validation=validation,
            groups=patients,
            schedule=self._schedule,
            seed=study.settings.seed * total + index,
            device=self.device,
            on_epoch=lambda epoch: self.progress("Training folds", index + epoch / steps, total),
        )
        rows, held_out = (
            study.rows(split),
            _HeldOutOutputs(bags=[], logits=trained.held_out_logits.tolist(), glances=[]),
        )
        for member, unseen in trained.members:
            held_out.bags.extend(bags := [rows[row] for row in unseen])
            held_out.glances.extend(study.glances(member, self._worth_a_glance([*chain(*bags)])))
        is_blended = find_record(trained.kind).is_blended(study.background is not None)
        doubt = FOLD_TEMPERATURE_SD if is_blended else study.task.fold_temperature_sd
        info = FoldInfo(
            name=split.name,
            kind=trained.kind,
            members=len(trained.members),
            epoch=trained.epoch,
            **dict(self._fitted([trained.model], [held_out], split.seen, doubt)),
            mean_pooling_share=trained.mean_pooling_share,
        )
        about = {"fold": info.model_dump_json(), "held_out": held_out.model_dump_json()}
        with atomic(self.folder.checkpoint(study.stage_name, index)) as private:
            private.write_bytes(safetensors.torch.save(stored_tensors(trained.model), about))
        return _Fold(trained.model, info, held_out)

    @property
    def _tests_only_its_own(self) -> bool:
        """Whether each test slide is another fold's to train on, and so no set is kept apart."""
        splits = self.study.splits
        return {s for split in splits for s in split.test} <= {
            s for one in splits for s in one.seen
        }

    def _worth_a_glance(self, held_out: list[str]) -> list[str]:
        """False alarms need only the background slides, if the test parts serve to check maps."""
        rows, background = self.study.cohort.rows, self.study.task.background
        normal = [slide for slide in held_out if rows[slide].label == background]
        return normal if normal and self._tests_only_its_own else held_out

    @stopping_without_memory()
    def _resumed(self, index: int) -> _Fold | None:
        study, path = self.study, self.folder.checkpoint(self.study.stage_name, index)
        try:
            with safetensors.safe_open(path, "pt") as file:
                about = file.metadata()
            tensors = safetensors.torch.load_file(path)
        except (OSError, safetensors.SafetensorError):
            return None
        info = FoldInfo.model_validate_json(about["fold"])
        model = restore(study.spec, study.task, info, tensors).to(self.device)
        return _Fold(model, info, _HeldOutOutputs.model_validate_json(about["held_out"]))

    def _tested(self, fold: _Fold, split: Split) -> _HeldOutOutputs:
        logits = bag_logits(fold.model, self.study.labelled(split.test)[0]).tolist()
        glances = self.study.glances(fold.model, split.test)
        return _HeldOutOutputs(
            bags=self.study.cohort.bags(split.test), logits=logits, glances=glances
        )

    def _fitted(
        self,
        models: list[MILModel],
        tried: list[_HeldOutOutputs],
        trained: Sequence[str],
        doubt: float,
    ) -> Fitted:
        parts = [
            (part.bags, np.reshape(part.logits, (-1, self.study.spec.classes))) for part in tried
        ]
        fitted = self.study.fit(_pooled(parts, partial(bag_logits, models)), trained, doubt)
        false_alarms = false_alarms_of([glance for part in tried for glance in part.glances])
        calibration = fitted.calibration.model_copy(update={"false_alarms": false_alarms})
        return fitted.recalibrated({IMAGE: calibration})

    def _saved_calibration(
        self, folds: list[_Fold], trained: list[str], baseline: LinearModel
    ) -> dict[str, Any]:
        """What the saved model knows of itself: out of fold, but not from a test set kept apart."""
        study, models = self.study, [fold.model for fold in folds]
        is_tested = self._tests_only_its_own
        tried = (
            list(map(self._tested, folds, study.splits))
            if is_tested
            else [f.held_out for f in folds]
        )
        fitted = Fitted(**{name: getattr(folds[0].info, name) for name in Fitted.model_fields})
        if is_tested or len(folds) > 1:
            fitted = self._fitted(models, tried, trained, math.inf)
        parts = [
            (part.bags, own.model.of_bags(list(map(study.bags.bag, part.bags))))
            if is_tested
            else own.tried[:2]
            for own, part in zip(study.baselines, tried, strict=True)
        ]
        of_baseline = study.calibrate(_pooled(parts, baseline.of_bags), trained, math.inf)
        maps = [
            glance.judged(fold.info.calibration.false_alarms)
            for fold, part in zip(folds, tried, strict=True)
            for glance in part.glances
        ]
        return dict(fitted.recalibrated({BASELINE: of_baseline})) | {
            "calibrated_on": "test" if is_tested else "validation",
            "map_check": check_maps(maps),
        }

    def _save(self, folds: list[_Fold]) -> SavedModel:
        study, models = self.study, [fold.model for fold in folds]
        slides = sorted({s for split in study.splits for s in split.seen})
        task, meter = study.task, study.novelty_meter(slides)
        inputs = study.features.files[slides[0]].inputs
        used_roi = all(_is_of_regions(study.features.files[slide]) for slide in slides)
        baseline = LinearModel.average(each.model for each in study.baselines)
        weights = pack_weights(models, meter, baseline)
        is_independent = all(model.independent_instances for model in models)
        # Only a background says what a normal patch is, and so gives a patch a probability.
        has_patches = (origin := study.features.origin()).vectors == "for each patch"
        has_probability = is_independent and has_patches and study.background is not None
        record = find_record(study.spec.name)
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
            has_maps=score_bags(models[0], [study.bags.bag(slides[:1])])[0].has_instance_scores,
            origin=origin,
            tissue=inputs.tissue if inputs else None,
            used_roi=used_roi,
            roi_classes=study.settings.roi_class if used_roi else (),
            slides=len(slides),
            views=study.bags.views,
            marked_slides=len(study.marks.by_slide.keys() & slides),
            folds=tuple(
                fold.info.recalibrated({BASELINE: own.calibration})
                for fold, own in zip(folds, study.baselines, strict=True)
            ),
            aim=task.aim,
            splits_digest=study.splits_digest,
            **self._saved_calibration(folds, slides, baseline),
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
    """Of the patients whom some fold has seen."""
    patients = {study.cohort.rows[s].patient for split in study.splits for s in split.seen}
    return tuple(sorted(patient_digest(study.inputs_digest, patient) for patient in patients))


def _is_of_regions(file: StoredFeatures) -> bool:
    return file.inputs is not None and file.inputs.roi_sha256 is not None


def _pooled(
    parts: Sequence[tuple[list[list[str]], NDArray]], outputs_of: Callable[[list[Bag]], NDArray]
) -> Tried:
    """Several folds' held-out bags and outputs, as those of the folds' mean."""
    bags, outputs = zip(*parts, strict=True)
    folds = np.repeat(np.arange(len(parts)), list(map(len, bags)))
    return Tried(list(chain(*bags)), np.concatenate(outputs), outputs_of, folds)
