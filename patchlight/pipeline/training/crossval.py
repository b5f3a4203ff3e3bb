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
from numpy.typing import NDArray

from patchlight.atomic import atomic
from patchlight.errors import InputError
from patchlight.models.bags import Bag
from patchlight.models.base import MILModel
from patchlight.models.catalog import DEFAULT_MODEL, ModelSpec
from patchlight.models.inference import bag_logits
from patchlight.models.schedule import Schedule
from patchlight.models.trainer import fit
from patchlight.pipeline.features.bag_store import BagStore
from patchlight.pipeline.features.cache import FeatureFile
from patchlight.pipeline.features.source import FeatureSet
from patchlight.pipeline.folder import OutputFolder
from patchlight.pipeline.progress import Progress
from patchlight.pipeline.settings import Settings
from patchlight.pipeline.training.blending import Blended, blend
from patchlight.pipeline.training.calibration import FOLD_DOUBT, Calibration, calibrate
from patchlight.pipeline.training.cohort import Cohort
from patchlight.pipeline.training.model_info import FoldInfo, ModelInfo, digest, find_model
from patchlight.pipeline.training.novelty import NoveltyMeter, fit_novelty
from patchlight.pipeline.training.saved_model import SavedModel, pack_weights, restore, save_model
from patchlight.pipeline.training.splits import Split

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CrossValidation:
    """`model_version` is 1 to finish a training as the release that began it would have."""

    folder: OutputFolder
    found: FeatureSet
    store: BagStore
    cohort: Cohort
    splits: list[Split]
    target: str | None
    settings: Settings
    device: str
    basis: str
    progress: Progress
    model_version: int

    def model(self) -> SavedModel:
        """The folder's model if it is this one. Otherwise train the folds that are not finished."""
        with suppress(InputError):
            path, info = find_model(self.folder.model)
            if info.basis == self.basis:
                return SavedModel.load(path, info, self.device)
        fitted = [self._resumed(i) or self._train(i) for i in range(len(self.splits))]
        self.progress("Training folds", len(fitted), len(fitted))
        saved = self._save([model for model, _ in fitted], [info for _, info in fitted])
        shutil.rmtree(self.folder.checkpoints, ignore_errors=True)
        return saved

    def novelty_meter(self, slides: list[str]) -> NoveltyMeter | None:
        means = self.store.means([slide] for slide in slides)
        return fit_novelty(means, [self.cohort.rows[s].patient for s in slides], self.settings.seed)

    @cached_property
    def _spec(self) -> ModelSpec:
        classes, options = self.cohort.classes, self.settings.model_options()
        scores_alone = self.settings.position in ("none", "weights")
        if self._is_default and self.cohort.background and scores_alone:
            options["background"] = classes.index(self.cohort.background)
        shape = (self.found.origin().dimensions,)
        return ModelSpec(self.settings.model, shape, len(classes), options)

    @property
    def _is_default(self) -> bool:
        return self.settings.model == DEFAULT_MODEL and self.model_version > 1

    @cached_property
    def _schedule(self) -> Schedule:
        return Schedule(epochs=self.settings.epochs)

    def _labelled(self, slides: tuple[str, ...]) -> tuple[list[Bag], NDArray[np.int64]]:
        bags = self.cohort.bags(slides)
        labels = np.array(self.cohort.numbers(bags), np.int64)
        return [self.store.bag(bag) for bag in bags], labels

    def _train(self, index: int) -> tuple[MILModel, FoldInfo]:
        split, epochs = self.splits[index], self._schedule.epochs
        # The loss on slides says nothing of the patches, which need every epoch to settle.
        stops_early = split.validation and "background" not in self._spec.options
        trained = fit(
            self._spec,
            *self._labelled(split.training),
            validation=self._labelled(split.validation) if stops_early else None,
            schedule=self._schedule,
            seed=self.settings.seed * len(self.splits) + index,
            device=self.device,
            on_epoch=lambda n: self.progress(
                "Training folds", index + n / (epochs + 1), len(self.splits)
            ),
        )
        blended = Blended(trained.model, trained.model)
        if self._is_default:
            blended = blend(trained.model, self.store, self.cohort, split)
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
        with atomic(self.folder.checkpoint(self.basis, index)) as private:
            private.write_bytes(safetensors.torch.save(tensors, {"fold": info.model_dump_json()}))
        return model, info

    def _resumed(self, index: int) -> tuple[MILModel, FoldInfo] | None:
        path = self.folder.checkpoint(self.basis, index)
        try:
            with safetensors.safe_open(path, "pt") as file:
                info = FoldInfo.model_validate_json(file.metadata()["fold"])
            model = restore(self._spec, safetensors.torch.load_file(path), self.device)
        except (OSError, safetensors.SafetensorError):
            return None
        log.info("Fold %s is already trained.", info.name)
        return model, info

    def _calibrate(
        self, held_out: list[tuple[MILModel, tuple[str, ...]]], doubt: float = math.inf
    ) -> Calibration:
        logits, labels, patients = [], [], 0
        for model, slides in held_out:
            bags, own_labels = self._labelled(slides)
            logits += list(bag_logits(model, bags))
            labels += own_labels.tolist()
            patients += len(self.cohort.patients(slides))
        return calibrate(
            np.array(logits), np.array(labels), patients, self.settings.coverage, doubt
        )

    def _save(self, models: list[MILModel], folds: list[FoldInfo]) -> SavedModel:
        slides = sorted({s for split in self.splits for s in (*split.training, *split.validation)})
        meter = self.novelty_meter(slides)
        weights = pack_weights(models, meter)
        weights_sha256 = hashlib.sha256(weights).hexdigest()
        out_of_fold = [(m, split.test) for m, split in zip(models, self.splits, strict=True)]
        example = self.found.files[slides[0]]
        inputs = example.info.inputs if isinstance(example, FeatureFile) else None
        info = ModelInfo(
            format_version=self.model_version,
            model_id=digest(self.basis, weights_sha256),
            basis=self.basis,
            model=self._spec.name,
            options=self._spec.resolved_options(),
            schedule=asdict(self._schedule),
            independent_patches=models[0].independent_instances,
            target=self.target,
            classes=self.cohort.classes,
            positive=self.cohort.positive,
            background=self.cohort.background,
            origin=self.found.origin(),
            tissue=inputs.tissue if inputs else None,
            used_roi=bool(inputs and inputs.roi_sha256),
            slides=len(slides),
            folds=tuple(folds),
            calibration=self._calibrate(out_of_fold),
            coverage=self.settings.coverage,
            weights_sha256=weights_sha256,
            training_slides=tuple(sorted(digest(self.found.files[s].slide_id) for s in slides)),
        )
        save_model(self.folder.model, info, weights)
        return SavedModel(info, models, meter)
