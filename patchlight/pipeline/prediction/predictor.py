"""Loading a saved model, scoring a patient's slides with it, and drawing their heatmaps."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from patchlight.devices import stopping_without_memory
from patchlight.errors import InputError, SlideError
from patchlight.features.bag_store import BagStore
from patchlight.features.feature_set import FeatureSet
from patchlight.features.stored import StoredFeatures
from patchlight.heatmaps.lesions import Findings
from patchlight.heatmaps.scores import PatchScores, shares
from patchlight.models.base import MILModel
from patchlight.models.catalog import BURDEN, ModelSpec
from patchlight.models.ensemble import Blend, Burden, Ensemble
from patchlight.models.inference import BagScores, bag_logits, score_bags
from patchlight.models.mean_pooling import LinearModel
from patchlight.pipeline.prediction.heatmap_files import (
    heatmap_digest,
    needs_drawing,
    write_heatmaps,
)
from patchlight.pipeline.prediction.novelty import NoveltyMeter
from patchlight.pipeline.prediction.outputs import call, raw_outputs
from patchlight.report.slides import slide_summary
from patchlight.store.folder import OutputFolder
from patchlight.store.model_info import Calibration, Fitted, FoldInfo, ModelInfo
from patchlight.store.predictions import Covariates, LesionRow, SlideFindings, SlidePrediction
from patchlight.tasks.base import Task
from patchlight.tasks.calibration import softmax
from patchlight.tasks.catalog import task_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Predictor:
    """One fold's model for its own test slides, or all folds' together for new ones."""

    info: ModelInfo
    task: Task
    models: Sequence[MILModel]
    fitted: Fitted
    meter: NoveltyMeter | None
    baseline: LinearModel | None

    def predict(
        self,
        bags: BagStore,
        patient: str,
        slides: Sequence[str],
        covariates: Mapping[str, Covariates],
    ) -> list[tuple[SlidePrediction, BagScores]]:
        """Each of a patient's slides' prediction, with its patches' scores."""
        groups = [[slide] for slide in slides] + [list(slides)] * (len(slides) > 1)
        each = list(map(bags.bag, groups))
        scores = score_bags(self.models, each[: len(slides)])
        image = [of_slide.bag_logits for of_slide in scores]
        if len(slides) > 1:
            image.append(bag_logits(self.models, each[-1:])[0])
        outputs = raw_outputs(
            self.fitted,
            np.array(image),
            self.baseline.of_bags(each) if self.baseline else None,
            [[covariates.get(slide, {}) for slide in group] for group in groups],
        )
        calls = [call(self.task, self.fitted, outputs, row) for row in range(len(groups))]
        predictions = [
            SlidePrediction(
                slide=slide,
                patient=patient,
                model_id=self.info.model_id,
                of_slide=of_slide,
                of_patient=calls[-1],
                novelty=self.meter.novelty(bags.means([[slide]])).item() if self.meter else None,
                covariates=covariates.get(slide, {}),
            )
            for slide, of_slide in zip(slides, calls, strict=False)
        ]
        return list(zip(predictions, scores, strict=True))

    def patch_scores(
        self, prediction: SlidePrediction, scores: BagScores, file: StoredFeatures
    ) -> PatchScores:
        """A slide's scores in their places, with all else that its heatmaps show."""
        info, layout, calibration = self.info, file.layout(), self.fitted.calibration
        legend = self.task.display.legend(prediction.of_slide.of_image, info, calibration)
        # Logits that depend on the rest of the bag say nothing of the patch.
        logits = scores.instance_logits if info.independent_patches else None
        if logits is not None and (legend.scale or info.calibrates_patch_probability):
            neutral, unit = (legend.scale.neutral, legend.scale.unit) if legend.scale else (0, 1)
            logits = ((calibration.apply(logits) - neutral) / unit).astype(np.float32)
        return PatchScores(
            slide=prediction.slide,
            model_id=info.model_id,
            inputs_digest=heatmap_digest(file, self.task.positive),
            classes=self.task.outputs,
            drawn_class=legend.drawn,
            scale=legend.scale,
            slide_logits=np.array(prediction.of_slide.of_image.logits, np.float32),
            summary=slide_summary(self.task, info, prediction),
            coords=layout.coords,
            footprint_px=layout.footprint_px,
            overview=file.overview(),
            logits=logits if info.gives_patch_probability else None,
            score=None if info.gives_patch_probability else logits,
            background=self.task.background,
            false_alarms=calibration.false_alarms,
            weight=_weights(scores, info),
            evidence=calibrated_evidence(scores, calibration),
        )


def calibrated_evidence(scores: BagScores, calibration: Calibration) -> NDArray[np.float32] | None:
    """The calibrated evidence. Each patch has its share of the offset, so that it adds up."""
    if scores.evidence is None:
        return None
    offsets = np.outer(shares(scores.weights, len(scores.evidence)), calibration.offset or 0)
    return (scores.evidence / np.array(calibration.temperature) + offsets).astype(np.float32)


def _weights(scores: BagScores, info: ModelInfo) -> NDArray[np.float32] | None:
    """The patches' weights. Logits that are no prediction stand in if there is nothing else."""
    if info.independent_patches or scores.weights is not None or scores.evidence is not None:
        return scores.weights
    assert scores.instance_logits is not None
    logits = scores.instance_logits
    return softmax(logits[:, -1] if logits.shape[1] == 2 else logits.max(axis=1)).astype(np.float32)


@dataclass(frozen=True)
class SavedModel:
    info: ModelInfo
    folds: list[MILModel]
    meter: NoveltyMeter | None
    baseline: LinearModel | None

    @classmethod
    @stopping_without_memory()
    def load(cls, folder: Path, info: ModelInfo, device: str) -> "SavedModel":
        """The model with its weights. For a user's own class, `require_named` must come first."""
        tensors = safetensors.torch.load(info.read_weights(folder))
        spec = ModelSpec(info.model, (info.origin.dimensions,), len(info.classes), info.options)
        folds = [
            restore(spec, task_of(info), fold, _under(f"fold{index}.", tensors)).to(device)
            for index, fold in enumerate(info.folds)
        ]
        meter = {name: array.numpy() for name, array in _under("novelty.", tensors).items()}
        if meter and info.lab and info.lab.centre:
            meter |= {"mean": np.array(info.lab.centre), "limit": np.array([info.lab.limit])}
        baseline = {name: array.numpy() for name, array in _under("baseline.", tensors).items()}
        return cls(
            info,
            folds,
            NoveltyMeter(**meter) if meter else None,
            LinearModel(**baseline) if baseline else None,
        )


def stored_tensors(model: MILModel) -> dict[str, Tensor]:
    """Copies of a model's weights, since safetensors takes no views or shared tensors."""
    return {name: tensor.cpu().clone().contiguous() for name, tensor in model.state_dict().items()}


def pack_weights(
    folds: Sequence[MILModel], meter: NoveltyMeter | None, baseline: LinearModel
) -> bytes:
    tensors = {
        f"fold{index}.{name}": tensor
        for index, model in enumerate(folds)
        for name, tensor in stored_tensors(model).items()
    }
    for part, arrays in (
        ("novelty", asdict(meter) if meter else {}),
        ("baseline", baseline._asdict()),
    ):
        for name, array in arrays.items():
            tensors[f"{part}.{name}"] = torch.from_numpy(np.ascontiguousarray(array))
    return safetensors.torch.save(tensors)


def restore(spec: ModelSpec, task: Task, fold: FoldInfo, tensors: dict[str, Tensor]) -> MILModel:
    """A fold's model, of the kind that `fold` states."""
    features, network = spec.instance_shape[0], replace(spec, name=fold.kind)
    model: MILModel = Burden(features)
    if fold.kind != BURDEN:
        model = Ensemble.of([network.build(task.objective(None)) for _ in range(fold.members)])
    if fold.mean_pooling_share:
        model = Blend(model, features, spec.classes)
    model.load_state_dict(tensors)
    return model.eval()


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def draw_slide(
    folder: OutputFolder,
    features: FeatureSet,
    predictor: Predictor,
    prediction: SlidePrediction,
    scores: BagScores,
) -> SlidePrediction:
    """Write the slide's heatmaps unless they are there. Gives the prediction with its findings."""
    slide, file = prediction.slide, features.files[prediction.slide]
    if file.why_no_layout or not predictor.info.has_maps:
        return prediction
    if not needs_drawing(folder, slide, file, predictor.info, predictor.task.positive):
        with suppress(InputError):
            return _with_findings(prediction, PatchScores.load(folder.scores(slide)).findings)
    try:
        patch_scores = predictor.patch_scores(prediction, scores, file)
        write_heatmaps(folder, patch_scores, features.outcomes[slide])
    except SlideError as error:
        log.warning("%s has no heatmap: %s", slide, error)
        return prediction
    return _with_findings(prediction, patch_scores.findings)


def _with_findings(prediction: SlidePrediction, findings: Findings | None) -> SlidePrediction:
    if findings is None:
        return prediction
    rows = [
        {"of_class": lesion.of_class, "x": lesion.peak_px[0], "y": lesion.peak_px[1]}
        | lesion.measurements()
        for lesion in findings.lesions + findings.candidates
    ]
    recorded = SlideFindings(
        lesions=findings.count,
        positive_share=findings.positive_share,
        candidates=findings.candidate_count,
        positive_mm2=findings.positive_mm2,
        unsure_patches=findings.unsure_patches,
        largest=tuple(map(LesionRow.model_validate, rows)),
    )
    return prediction.model_copy(update={"findings": recorded})
