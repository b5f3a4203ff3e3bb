"""Training a model in each fold, and making one saved model of them."""

import hashlib
import json
import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
from numpy.typing import NDArray

from patchlight.atomic import atomic
from patchlight.errors import InputError
from patchlight.features.cache import FeatureFile
from patchlight.models.base import MILModel
from patchlight.models.burden import Burden
from patchlight.models.catalog import DEFAULT_MODEL, ModelSpec
from patchlight.models.inference import bag_logits, score_bags
from patchlight.models.schedule import Schedule
from patchlight.models.trainer import fit
from patchlight.pipeline.prediction.saved_model import (
    SavedModel,
    pack_weights,
    restore,
    save_model,
    stored_tensors,
)
from patchlight.pipeline.training.blending import Blended, blend, burden_if_better
from patchlight.pipeline.training.processes import on_each_device
from patchlight.pipeline.training.study import Study
from patchlight.progress import Progress, silent
from patchlight.store.folder import OutputFolder
from patchlight.store.model_info import Calibration, FoldInfo, ModelInfo, find_model, patient_digest
from patchlight.store.records import digest
from patchlight.tasks.base import FOLD_DOUBT, HeldOut

log = logging.getLogger(__name__)


class _Fold(NamedTuple):
    """A trained fold, with its raw outputs for the validation part."""

    model: MILModel
    info: FoldInfo
    validation_outputs: NDArray


def stored_model(folder: OutputFolder, study: Study, device: str) -> SavedModel | None:
    """The folder's model, if it is whole and was trained on this study's inputs and folds."""
    with suppress(InputError):
        path, info = find_model(folder.model)
        # A model of an earlier release does not say which folds it had, but its predictions do.
        if info.inputs_digest == study.inputs_digest and info.splits_digest in (
            "",
            study.splits_digest,
        ):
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

    @cached_property
    def _spec(self) -> ModelSpec:
        task, settings = self.study.task, self.study.settings
        options = settings.model_options()
        if self._is_default and task.background and settings.position in ("none", "weights"):
            options["background"] = task.outputs.index(task.background)
        if self._is_mivae and task.outputs[:-1] == (task.background,):
            options["witness_start"] = True
        shape = (self.study.features.origin().dimensions,)
        return ModelSpec(settings.model, shape, len(task.outputs), options)

    @property
    def _is_default(self) -> bool:
        return self.study.settings.model == DEFAULT_MODEL and self.study.model_version > 1

    @property
    def _is_mivae(self) -> bool:
        return self.study.settings.model == "mivae" and self.study.model_version > 1

    @property
    def _is_blended(self) -> bool:
        """MIVAE's max suits a lesion, and misses faint signs that are all over a slide."""
        return self._is_default or (self._is_mivae and not self.study.task.background)

    @cached_property
    def _schedule(self) -> Schedule:
        return Schedule(
            epochs=self.study.settings.epochs, learning_rate=self.study.settings.learning_rate
        )

    def _train(self, index: int) -> _Fold:
        split, epochs = self.study.splits[index], self._schedule.epochs
        # The loss on slides says nothing of the patches, which need every epoch to settle.
        stops_early = split.validation and "background" not in self._spec.options
        trained = fit(
            self._spec,
            *self.study.marked(split.training),
            objective=self.study.task.objective(
                self.study.targets(split.training + split.validation)
            ),
            validation=self.study.labelled(split.validation) if stops_early else None,
            schedule=self._schedule,
            seed=self.study.settings.seed * len(self.study.splits) + index,
            device=self.device,
            on_epoch=lambda n: self.progress(
                "Training folds", index + n / (epochs + 1), len(self.study.splits)
            ),
        )
        blended = Blended(trained.model, trained.model)
        if self._is_blended:
            blended = blend(trained.model, self.study, split)
        if self._is_default:
            blended = burden_if_better(blended, trained.model, self.study, split)
        outputs = self._outputs(blended.held_out, split.validation)
        doubt = FOLD_DOUBT if self._is_blended else self.study.task.fold_doubt
        calibration = self._calibrate(
            [blended.model], [(outputs, split.validation)], split.training + split.validation, doubt
        )
        info = FoldInfo(
            name=split.name,
            epoch=trained.epoch,
            calibration=calibration,
            mean_pooling_share=blended.share,
            is_burden=isinstance(blended.model, Burden),
        )
        tensors = stored_tensors(blended.model)
        about = {"fold": info.model_dump_json(), "validation": json.dumps(outputs.tolist())}
        with atomic(self.folder.checkpoint(self.study.stage_name, index)) as private:
            private.write_bytes(safetensors.torch.save(tensors, about))
        return _Fold(blended.model, info, outputs)

    def _resumed(self, index: int) -> _Fold | None:
        path = self.folder.checkpoint(self.study.stage_name, index)
        try:
            with safetensors.safe_open(path, "pt") as file:
                about = file.metadata()
            tensors = safetensors.torch.load_file(path)
        except (OSError, safetensors.SafetensorError):
            return None
        info, model = (
            FoldInfo.model_validate_json(about["fold"]),
            restore(self._spec, self.study.task, tensors, self.device),
        )
        if "validation" not in about:  # Version 1 had no blend, so the model gives them again.
            return _Fold(model, info, self._outputs(model, self.study.splits[index].validation))
        return _Fold(
            model, info, np.reshape(json.loads(about["validation"]), (-1, self._spec.classes))
        )

    def _outputs(self, model: MILModel, slides: Sequence[str]) -> NDArray:
        return bag_logits(model, self.study.labelled(slides)[0]).reshape(-1, self._spec.classes)

    def _calibrate(
        self,
        models: list[MILModel],
        parts: list[tuple[NDArray, tuple[str, ...]]],
        trained: Sequence[str],
        doubt: float = math.inf,
    ) -> Calibration:
        """A calibration from held-out slides' outputs, for a model of the slides `trained`."""
        study = self.study
        held_out = HeldOut(
            outputs=np.concatenate([outputs for outputs, _ in parts], dtype=np.float64),
            targets=np.concatenate([study.targets(slides) for _, slides in parts]),
            patients=len(study.cohort.patients({s for _, slides in parts for s in slides})),
            doubt=doubt,
            of_trained=lambda: bag_logits(models, study.labelled(trained)[0]),
        )
        if study.model_version == 1:
            # That format has no offsets, so its model is calibrated as if the classes were even.
            even = np.arange(self._spec.classes)
            calibration = study.task.calibrate(held_out, even, study.settings.coverage)
            return calibration.model_copy(update={"offset": ()})
        return study.task.calibrate(held_out, study.targets(trained), study.settings.coverage)

    def _final_calibration(self, folds: list[_Fold], trained: list[str]) -> dict[str, Any]:
        """The saved model's calibration: out of fold, but never from a test set kept apart."""
        models = [fold.model for fold in folds]
        pairs = list(zip(folds, self.study.splits, strict=True))
        if {slide for split in self.study.splits for slide in split.test} <= set(trained):
            tested = [(self._outputs(fold.model, split.test), split.test) for fold, split in pairs]
            return {
                "calibration": self._calibrate(models, tested, trained),
                "calibrated_on": "test",
            }
        calibration = folds[0].info.calibration
        if len(folds) > 1:
            calibration = self._calibrate(
                models, [(f.validation_outputs, s.validation) for f, s in pairs], trained
            )
        return {"calibration": calibration, "calibrated_on": "validation"}

    def _save(self, folds: list[_Fold]) -> SavedModel:
        study, models = self.study, [fold.model for fold in folds]
        slides = sorted({s for split in study.splits for s in split.training + split.validation})
        task, meter = study.task, study.novelty_meter(slides)
        patients = {study.cohort.rows[slide].patient for slide in slides}
        weights = pack_weights(models, meter)
        weights_sha256 = hashlib.sha256(weights).hexdigest()
        example = study.features.files[slides[0]]
        inputs = example.info.inputs if isinstance(example, FeatureFile) else None
        info = ModelInfo(
            format_version=study.model_version,
            model_id=digest(study.inputs_digest, weights_sha256),
            inputs_digest=study.inputs_digest,
            model=self._spec.name,
            options=self._spec.resolved_options(),
            schedule=asdict(self._schedule),
            independent_patches=all(model.independent_instances for model in models),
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
            **self._final_calibration(folds, slides),
            coverage=study.settings.coverage,
            weights_sha256=weights_sha256,
            training_slides=tuple(sorted(digest(study.features.files[s].slide_id) for s in slides)),
            training_patients=tuple(
                sorted(patient_digest(study.inputs_digest, p) for p in patients)
            ),
        )
        save_model(self.folder.model, info, weights)
        return SavedModel(info, models, meter)
