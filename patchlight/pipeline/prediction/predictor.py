"""Loading a saved model, scoring a patient's slides with it, and drawing their heatmaps."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from patchlight.concurrency import available_cpus, threaded_map
from patchlight.devices import stopping_without_memory
from patchlight.errors import InputError, SlideError
from patchlight.features.bag_store import BagStore
from patchlight.features.feature_set import FeatureSet
from patchlight.features.stored import Layout, StoredFeatures
from patchlight.heatmaps.lesions import Findings
from patchlight.heatmaps.scored_tissue import ScoredTissue
from patchlight.heatmaps.scores import PatchScores, shares
from patchlight.models.base import MILModel
from patchlight.models.catalog import BURDEN, ModelSpec
from patchlight.models.ensemble import Blend, Burden, Ensemble
from patchlight.models.inference import BagScores, bag_logits, score_bags
from patchlight.models.mean_pooling import LinearModel
from patchlight.pipeline.prediction.drawing import write_heatmaps
from patchlight.pipeline.prediction.heatmap_files import heatmap_digest, lacks_heatmaps
from patchlight.pipeline.prediction.held_out_maps import false_alarms_by_area
from patchlight.pipeline.prediction.novelty import NoveltyMeter
from patchlight.pipeline.prediction.outputs import bag_prediction, raw_outputs
from patchlight.report.cautions import tiling_differences
from patchlight.report.slides import slide_summary
from patchlight.store.folder import OutputFolder
from patchlight.store.model_info import Calibration, Fitted, FoldInfo, ModelInfo
from patchlight.store.outcomes import Outcome
from patchlight.store.predictions import Covariates, SlidePrediction
from patchlight.tasks.base import Task
from patchlight.tasks.calibration import softmax
from patchlight.tasks.catalog import task_of
from patchlight.threads import at_most_torch_threads
from patchlight.tiling.overview import Overview

log = logging.getLogger(__name__)

Job = TypeVar("Job")
Done = TypeVar("Done")
MOST_DRAWING_THREADS = 4
# Scoring a smaller slide is nearly all Python, so threads would only wait for its lock.
FEWEST_PATCHES_TO_SCORE_IN_PARALLEL = 1000


@dataclass(frozen=True)
class Predictor:
    """Predicts with one fold's model for its test slides, or with all folds' for new slides."""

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
        """The prediction and the patch scores of each of a patient's slides."""
        # A bag for each slide. The last bag is the patient's, which holds all the slides.
        groups = [[slide] for slide in slides]
        if len(slides) > 1:
            groups.append(list(slides))
        loaded = [bags.bag(group) for group in groups]

        scores = score_bags(self.models, loaded[: len(slides)])
        image_logits = [of_slide.bag_logits for of_slide in scores]
        if len(slides) > 1:
            image_logits.append(bag_logits(self.models, loaded[-1:])[0])
        outputs = raw_outputs(
            self.fitted,
            np.array(image_logits),
            self.baseline.of_bags(loaded) if self.baseline else None,
            covariates_of_bags(groups, covariates),
        )
        of_bags = [
            bag_prediction(self.task, self.fitted, outputs, row) for row in range(len(groups))
        ]

        results = []
        for row, slide in enumerate(slides):
            prediction = SlidePrediction(
                slide=slide,
                patient=patient,
                model_id=self.info.model_id,
                of_slide=of_bags[row],
                of_patient=of_bags[-1],
                novelty=self.meter.novelty(bags.means([[slide]])).item() if self.meter else None,
                covariates=covariates.get(slide, {}),
            )
            results.append((prediction, scores[row]))
        return results

    def patch_scores(
        self, prediction: SlidePrediction, scores: BagScores, file: StoredFeatures, outcome: Outcome
    ) -> PatchScores:
        """A slide's patch scores with their positions, and all else that its heatmaps show."""
        info = self.info
        layout = file.layout()
        calibration = self.fitted.calibration
        legend = self.task.display.legend(prediction.of_slide.of_image, info, calibration)
        # Logits that depend on the rest of the bag say nothing of the patch.
        logits = scores.instance_logits if info.independent_patches else None
        if logits is not None and (legend.scale or info.calibrates_patch_probability):
            calibrated = calibration.apply(logits)
            if legend.scale:
                calibrated = (calibrated - legend.scale.neutral) / legend.scale.unit
            logits = calibrated.astype(np.float32)
        weight, attention_logit = _attention(scores, info)
        overview = file.overview()
        tissue = _tissue_of(file, overview, layout)
        return PatchScores(
            slide=prediction.slide,
            model_id=info.model_id,
            inputs_digest=heatmap_digest(file, self.task.positive),
            classes=self.task.outputs,
            drawn_class=legend.drawn,
            scale=legend.scale,
            slide_logits=np.array(prediction.of_slide.of_image.logits, np.float32),
            summary=slide_summary(self.task, info, prediction, outcome),
            coords=layout.coords,
            footprint_px=layout.footprint_px,
            overview=overview,
            tissue_mask=tissue.mask,
            counted_mask=tissue.counted,
            ink_mask=tissue.ink,
            logits=logits if info.gives_patch_probability else None,
            score=None if info.gives_patch_probability else logits,
            background=self.task.background,
            false_alarms=false_alarms_by_area(info, calibration),
            is_tiled_otherwise=bool(tiling_differences(info, prediction, outcome)),
            weight=weight,
            attention_logit=attention_logit,
            evidence=calibrated_evidence(scores, calibration),
        )


def _tissue_of(file: StoredFeatures, overview: Overview, layout: Layout) -> ScoredTissue:
    """The tissue as it was stored at extraction. If the file has none, it is found now."""
    packed = file.packed_tissue()
    stored = None if packed is None else ScoredTissue.unpack(packed, overview)
    return stored or ScoredTissue.find(overview, layout.coords, layout.footprint_px)


def covariates_of_bags(
    groups: Sequence[Sequence[str]], covariates: Mapping[str, Covariates]
) -> list[list[Covariates]]:
    """For each bag, the covariates of each of its slides."""
    return [[covariates.get(slide, {}) for slide in group] for group in groups]


def calibrated_evidence(scores: BagScores, calibration: Calibration) -> NDArray[np.float32] | None:
    """The calibrated evidence. Each patch has its share of the offset, so that it adds up."""
    if scores.evidence is None:
        return None
    offsets = np.outer(shares(scores.weights, len(scores.evidence)), calibration.offset or 0)
    return (scores.evidence / np.array(calibration.temperature) + offsets).astype(np.float32)


def _attention(scores: BagScores, info: ModelInfo) -> tuple[NDArray | None, NDArray | None]:
    """The patches' weights and, if those are a softmax over the slide, its logits.

    A model that gives only patch logits which depend on the bag gets the softmax of those.
    """
    if info.independent_patches:
        return scores.weights, None
    if scores.weights is not None or scores.evidence is not None:
        return scores.weights, scores.attention_logits
    assert scores.instance_logits is not None
    logits = scores.instance_logits
    patch_logits = logits[:, -1] if logits.shape[1] == 2 else logits.max(axis=1)
    return softmax(patch_logits).astype(np.float32), patch_logits


@dataclass(frozen=True)
class SavedModel:
    """A model's description, each fold's network, its novelty meter and its baseline."""

    info: ModelInfo
    folds: list[MILModel]
    meter: NoveltyMeter | None
    baseline: LinearModel | None

    @classmethod
    @stopping_without_memory()
    def load(cls, folder: Path, info: ModelInfo, device: str) -> "SavedModel":
        """The model with its weights. For a user's own class, `require_named` must come first."""
        tensors = info.current_tensors(safetensors.torch.load(info.read_weights(folder)))
        spec = ModelSpec(info.model, (info.origin.dimensions,), len(info.classes), info.options)
        folds = [
            restore(spec, task_of(info), fold, _under(f"fold{index}.", tensors)).to(device)
            for index, fold in enumerate(info.folds)
        ]
        meter = _arrays_under("novelty.", tensors)
        if meter and info.lab and info.lab.centre:
            meter |= {"mean": np.array(info.lab.centre), "limit": np.array([info.lab.limit])}
        baseline = _arrays_under("baseline.", tensors)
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
    """The contents of weights.safetensors, which `SavedModel.load` reads."""
    tensors = {}
    for index, model in enumerate(folds):
        for name, tensor in stored_tensors(model).items():
            tensors[f"fold{index}.{name}"] = tensor
    if meter:
        tensors |= _as_tensors("novelty.", asdict(meter))
    tensors |= _as_tensors("baseline.", baseline._asdict())
    return safetensors.torch.save(tensors)


def _as_tensors(prefix: str, arrays: Mapping[str, NDArray]) -> dict[str, Tensor]:
    return {
        prefix + name: torch.from_numpy(np.ascontiguousarray(array))
        for name, array in arrays.items()
    }


def restore(spec: ModelSpec, task: Task, fold: FoldInfo, tensors: dict[str, Tensor]) -> MILModel:
    """Build a fold's model, of the kind that `fold` states, and load its weights."""
    features = spec.instance_shape[0]
    network = replace(spec, name=fold.kind, options=spec.options | fold.options)
    model: MILModel = Burden(features)
    if fold.kind != BURDEN:
        model = Ensemble.of([network.build(task.objective(None)) for _ in range(fold.members)])
    if fold.mean_pooling_share:
        model = Blend(model, features, spec.classes)
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        raise InputError(
            "model.json does not describe the network in weights.safetensors. It may have been "
            "edited, or be of another model. Copy the model again."
        ) from error
    return model.eval()


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors whose names start with the prefix, by the rest of their names."""
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }


def _arrays_under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, NDArray]:
    return {name: tensor.numpy() for name, tensor in _under(prefix, tensors).items()}


def score_patients(
    process: Callable[[Job], Done], jobs: Collection[Job], features: FeatureSet, *, drawn: bool
) -> Iterator[Done]:
    """`map` for scoring and drawing. Several patients are done at once, and share the CPUs."""
    cpus = available_cpus()
    largest = max((file.shape[0] for file in features.files.values()), default=0)
    threads = 1
    if jobs and (drawn or largest >= FEWEST_PATCHES_TO_SCORE_IN_PARALLEL):
        threads = min(cpus, MOST_DRAWING_THREADS, len(jobs))
    with at_most_torch_threads(cpus // threads):
        yield from threaded_map(process, jobs, threads, ahead=threads)


def draw_slide(
    folder: OutputFolder,
    features: FeatureSet,
    predictor: Predictor,
    prediction: SlidePrediction,
    scores: BagScores,
    *,
    drawn: bool,
) -> SlidePrediction:
    """Write the slide's heatmaps unless they exist, and return the prediction with its findings.

    Without `drawn`, only the patch scores are stored.
    """
    slide = prediction.slide
    file = features.files[slide]
    if file.why_no_layout or not predictor.info.has_maps:
        return prediction
    if not lacks_heatmaps(
        folder, slide, file, predictor.info, predictor.task.positive, drawn=drawn
    ):
        with suppress(InputError):  # A damaged scores file is written again below.
            return _with_findings(prediction, PatchScores.load(folder.scores(slide)).findings)
    outcome = features.outcomes[slide]
    try:
        patch_scores = predictor.patch_scores(prediction, scores, file, outcome)
        write_heatmaps(folder, patch_scores, outcome, drawn=drawn)
    except SlideError as error:
        log.warning("%s has no heatmap: %s", slide, error)
        return prediction
    return _with_findings(prediction, patch_scores.findings)


def _with_findings(prediction: SlidePrediction, findings: Findings | None) -> SlidePrediction:
    if findings is None:
        return prediction
    return prediction.model_copy(update={"findings": findings.record})
