"""Training a model in each fold, and making one saved model of them."""

import hashlib
import logging
import math
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property

import numpy as np
import safetensors.torch

from patchlight.atomic import atomic
from patchlight.errors import InputError
from patchlight.features.cache import FeatureFile
from patchlight.models.base import MILModel
from patchlight.models.catalog import DEFAULT_MODEL, ModelSpec
from patchlight.models.inference import bag_logits
from patchlight.models.schedule import Schedule
from patchlight.models.trainer import fit
from patchlight.pipeline.prediction.saved_model import SavedModel, pack_weights, restore, save_model
from patchlight.pipeline.training.blending import Blended, blend
from patchlight.pipeline.training.study import Study
from patchlight.progress import Progress
from patchlight.store.folder import OutputFolder
from patchlight.store.model_info import Calibration, FoldInfo, ModelInfo, find_model
from patchlight.store.records import digest

log = logging.getLogger(__name__)

# On a weak signal the folds' temperatures differ by chance, which misorders their pooled
# predictions. A prior of this width holds each near 1 unless its validation part is clear.
FOLD_DOUBT = 0.2


@dataclass(frozen=True)
class CrossValidation:
    """The training of a study's folds, each of which is kept in `folder` until all are done."""

    folder: OutputFolder
    study: Study
    device: str
    progress: Progress

    def model(self) -> SavedModel:
        """The folder's model if it is this one. Otherwise train the folds that are not finished."""
        with suppress(InputError):
            path, info = find_model(self.folder.model)
            if info.inputs_digest == self.study.inputs_digest:
                return SavedModel.load(path, info, self.device)
        fitted = [self._resumed(i) or self._train(i) for i in range(len(self.study.splits))]
        self.progress("Training folds", len(fitted), len(fitted))
        saved = self._save([model for model, _ in fitted], [info for _, info in fitted])
        shutil.rmtree(self.folder.checkpoints, ignore_errors=True)
        return saved

    @cached_property
    def _spec(self) -> ModelSpec:
        task, settings = self.study.task, self.study.settings
        options = settings.model_options()
        if self._is_default and task.background and settings.position in ("none", "weights"):
            options["background"] = task.outputs.index(task.background)
        shape = (self.study.features.origin().dimensions,)
        return ModelSpec(settings.model, shape, len(task.outputs), options)

    @property
    def _is_default(self) -> bool:
        return self.study.settings.model == DEFAULT_MODEL and self.study.model_version > 1

    @cached_property
    def _schedule(self) -> Schedule:
        return Schedule(epochs=self.study.settings.epochs)

    def _train(self, index: int) -> tuple[MILModel, FoldInfo]:
        split, epochs = self.study.splits[index], self._schedule.epochs
        # The loss on slides says nothing of the patches, which need every epoch to settle.
        stops_early = split.validation and "background" not in self._spec.options
        trained = fit(
            self._spec,
            *self.study.labelled(split.training),
            objective=self.study.task.objective(),
            validation=self.study.labelled(split.validation) if stops_early else None,
            schedule=self._schedule,
            seed=self.study.settings.seed * len(self.study.splits) + index,
            device=self.device,
            on_epoch=lambda n: self.progress(
                "Training folds", index + n / (epochs + 1), len(self.study.splits)
            ),
        )
        blended = Blended(trained.model, trained.model)
        if self._is_default:
            blended = blend(trained.model, self.study, split)
        model = blended.model
        info = FoldInfo(
            name=split.name,
            epoch=trained.epoch,
            calibration=self._calibrate(
                [(blended.held_out, split.validation)], FOLD_DOUBT if self._is_default else math.inf
            ),
            mean_pooling_share=blended.share,
        )
        tensors = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
        with atomic(self.folder.checkpoint(self.study.inputs_digest, index)) as private:
            private.write_bytes(safetensors.torch.save(tensors, {"fold": info.model_dump_json()}))
        return model, info

    def _resumed(self, index: int) -> tuple[MILModel, FoldInfo] | None:
        path = self.folder.checkpoint(self.study.inputs_digest, index)
        try:
            with safetensors.safe_open(path, "pt") as file:
                info = FoldInfo.model_validate_json(file.metadata()["fold"])
            model = restore(
                self._spec, self.study.task, safetensors.torch.load_file(path), self.device
            )
        except (OSError, safetensors.SafetensorError):
            return None
        log.info("Fold %s is already trained.", info.name)
        return model, info

    def _calibrate(
        self, held_out: list[tuple[MILModel, tuple[str, ...]]], doubt: float = math.inf
    ) -> Calibration:
        logits, labels, patients = [], [], 0
        for model, slides in held_out:
            bags, own_labels = self.study.labelled(slides)
            logits += list(bag_logits(model, bags))
            labels += own_labels.tolist()
            patients += len(self.study.cohort.patients(slides))
        return self.study.task.calibrate(
            np.array(logits), np.array(labels), patients, self.study.settings.coverage, doubt
        )

    def _save(self, models: list[MILModel], folds: list[FoldInfo]) -> SavedModel:
        slides = sorted(
            {s for split in self.study.splits for s in split.training + split.validation}
        )
        task, meter = self.study.task, self.study.novelty_meter(slides)
        weights = pack_weights(models, meter)
        weights_sha256 = hashlib.sha256(weights).hexdigest()
        out_of_fold = [(m, split.test) for m, split in zip(models, self.study.splits, strict=True)]
        example = self.study.features.files[slides[0]]
        inputs = example.info.inputs if isinstance(example, FeatureFile) else None
        info = ModelInfo(
            format_version=self.study.model_version,
            model_id=digest(self.study.inputs_digest, weights_sha256),
            inputs_digest=self.study.inputs_digest,
            model=self._spec.name,
            options=self._spec.resolved_options(),
            schedule=asdict(self._schedule),
            independent_patches=models[0].independent_instances,
            task=task.name,
            target=task.target,
            classes=task.outputs,
            positive=task.positive,
            background=task.background,
            origin=self.study.features.origin(),
            tissue=inputs.tissue if inputs else None,
            used_roi=bool(inputs and inputs.roi_sha256),
            slides=len(slides),
            folds=tuple(folds),
            calibration=self._calibrate(out_of_fold),
            coverage=self.study.settings.coverage,
            weights_sha256=weights_sha256,
            training_slides=tuple(
                sorted(digest(self.study.features.files[s].slide_id) for s in slides)
            ),
        )
        save_model(self.folder.model, info, weights)
        return SavedModel(info, models, meter)
