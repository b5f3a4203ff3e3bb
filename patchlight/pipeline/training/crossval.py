"""Training a model in each fold, and making one saved model of them."""

import hashlib
import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import safetensors.torch
from numpy.typing import NDArray

from patchlight.atomic import atomic
from patchlight.errors import InputError
from patchlight.features.cache import FeatureFile
from patchlight.models.base import MILModel
from patchlight.models.catalog import find_record
from patchlight.models.fold import train_fold
from patchlight.models.inference import bag_logits, score_bags
from patchlight.models.schedule import Schedule
from patchlight.pipeline.prediction.saved_model import (
    SavedModel,
    pack_weights,
    restore,
    save_model,
    stored_tensors,
)
from patchlight.pipeline.training.processes import on_each_device
from patchlight.pipeline.training.study import Study
from patchlight.progress import Progress, silent
from patchlight.store.folder import OutputFolder
from patchlight.store.model_info import Calibration, FoldInfo, ModelInfo, find_model, patient_digest
from patchlight.store.records import digest
from patchlight.tasks.base import FOLD_DOUBT

log = logging.getLogger(__name__)


class _Fold(NamedTuple):
    """A trained fold, with its raw outputs for the validation part."""

    model: MILModel
    info: FoldInfo
    validation_logits: NDArray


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
        if saved := stored_model(self.folder, self.study, self.device):
            return saved
        finished = [self._resumed(index) for index in range(len(self.study.splits))]
        for fold in filter(None, finished):
            log.info("Fold %s is already trained.", fold.info.name)
        missing = [index for index, fold in enumerate(finished) if fold is None]
        if min(len(devices), len(missing)) > 1:
            self._train_apart(missing, devices[: len(missing)])
        folds = [fold or self._resumed(i) or self._train(i) for i, fold in enumerate(finished)]
        self.progress("Training folds", len(folds), len(folds))
        return self._save(folds)

    def _train_apart(self, missing: list[int], devices: Sequence[str]) -> None:
        total = len(self.study.splits)
        work = replace(self, progress=silent)._train_on
        for done, _ in enumerate(on_each_device(work, missing, devices), total - len(missing) + 1):
            self.progress("Training folds", done, total)

    def _train_on(self, index: int, device: str) -> None:
        """In another process. The fold comes back through its checkpoint."""
        replace(self, device=device)._train(index)

    @property
    def _schedule(self) -> Schedule:
        settings = self.study.settings
        return Schedule(epochs=settings.epochs, learning_rate=settings.learning_rate)

    def _train(self, index: int) -> _Fold:
        study, split, total = self.study, self.study.splits[index], len(self.study.splits)
        steps = self._schedule.epochs + 1
        trained = train_fold(
            study.spec,
            *study.marked(split.training),
            background=study.background,
            objective=study.objective(split),
            validation=study.labelled(split.validation),
            schedule=self._schedule,
            seed=study.settings.seed * total + index,
            device=self.device,
            on_epoch=lambda epoch: self.progress("Training folds", index + epoch / steps, total),
        )
        is_blended = find_record(trained.kind).is_blended(study.background is not None)
        doubt = FOLD_DOUBT if is_blended else study.task.fold_doubt
        held_out = [(split.validation, trained.validation_logits)]
        info = FoldInfo(
            name=split.name,
            kind=trained.kind,
            epoch=trained.epoch,
            calibration=study.calibrate(
                held_out, split.seen, partial(bag_logits, trained.model), doubt
            ),
            mean_pooling_share=trained.mean_pooling_share,
        )
        logits = json.dumps(trained.validation_logits.tolist())
        about = {"fold": info.model_dump_json(), "validation": logits}
        with atomic(self.folder.checkpoint(study.stage_name, index)) as private:
            private.write_bytes(safetensors.torch.save(stored_tensors(trained.model), about))
        return _Fold(trained.model, info, trained.validation_logits)

    def _resumed(self, index: int) -> _Fold | None:
        study, path = self.study, self.folder.checkpoint(self.study.stage_name, index)
        try:
            with safetensors.safe_open(path, "pt") as file:
                about = file.metadata()
            tensors = safetensors.torch.load_file(path)
        except (OSError, safetensors.SafetensorError):
            return None
        info = FoldInfo.model_validate_json(about["fold"])
        logits = np.reshape(json.loads(about["validation"]), (-1, study.spec.classes))
        return _Fold(restore(study.spec, study.task, info, tensors).to(self.device), info, logits)

    def _final_calibration(
        self, folds: list[_Fold], trained: list[str]
    ) -> tuple[Calibration, Literal["test", "validation"]]:
        """The saved model's calibration: out of fold, but never from a test set kept apart."""
        study, pairs = self.study, list(zip(self.study.splits, folds, strict=True))
        outputs_of = partial(bag_logits, [fold.model for fold in folds])
        if {slide for split in study.splits for slide in split.test} <= set(trained):
            tested = [
                (split.test, bag_logits(fold.model, study.labelled(split.test)[0]))
                for split, fold in pairs
                if split.test
            ]
            return study.calibrate(tested, trained, outputs_of), "test"
        if len(folds) == 1:
            return folds[0].info.calibration, "validation"
        validated = [(split.validation, fold.validation_logits) for split, fold in pairs]
        return study.calibrate(validated, trained, outputs_of), "validation"

    def _save(self, folds: list[_Fold]) -> SavedModel:
        study, models = self.study, [fold.model for fold in folds]
        slides = sorted({s for split in study.splits for s in split.seen})
        task, meter = study.task, study.novelty_meter(slides)
        patients = {study.cohort.rows[slide].patient for slide in slides}
        weights = pack_weights(models, meter)
        weights_sha256 = hashlib.sha256(weights).hexdigest()
        example = study.features.files[slides[0]]
        inputs = example.info.inputs if isinstance(example, FeatureFile) else None
        calibration, calibrated_on = self._final_calibration(folds, slides)
        is_independent = all(model.independent_instances for model in models)
        # Only a background says what a normal patch is, and so gives a patch a probability.
        has_probability = is_independent and study.background is not None
        record = find_record(study.spec.name)
        info = ModelInfo(
            model_id=digest(study.inputs_digest, weights_sha256),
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
            origin=study.features.origin(),
            tissue=inputs.tissue if inputs else None,
            used_roi=bool(inputs and inputs.roi_sha256),
            slides=len(slides),
            views=study.bags.views,
            marked_slides=len(study.marks.by_slide.keys() & slides),
            folds=tuple(fold.info for fold in folds),
            splits_digest=study.splits_digest,
            calibration=calibration,
            calibrated_on=calibrated_on,
            coverage=study.settings.coverage,
            weights_sha256=weights_sha256,
            training_slides=tuple(sorted(digest(study.features.files[s].slide_id) for s in slides)),
            training_patients=tuple(
                sorted(patient_digest(study.inputs_digest, p) for p in patients)
            ),
        )
        save_model(self.folder.model, info, weights)
        return SavedModel(info, models, meter)
