"""One prediction job: score the slides that a saved model has not scored yet."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from patchlight.atomic import until_settled
from patchlight.cohort.labels import Labels
from patchlight.concurrency import threaded_map
from patchlight.features.cache import FeatureFile
from patchlight.features.feature_set import FeatureSet
from patchlight.models.devices import resolve_devices, use_cpus
from patchlight.pipeline.prediction.heatmap_files import (
    drawing_threads,
    needs_drawing,
    remove_stale_heatmaps,
)
from patchlight.pipeline.prediction.tables import write_prediction_tables
from patchlight.progress import Progress
from patchlight.store.config import write_config
from patchlight.store.folder import OutputFolder
from patchlight.store.migration import migrate_predictions, stored_predictions
from patchlight.store.model_info import ModelInfo
from patchlight.store.outcomes import write_outcomes, write_slides_table
from patchlight.store.predictions import SlidePrediction, read_predictions
from patchlight.store.recipe import Origin, differences, require_origin
from patchlight.store.records import digest
from patchlight.store.result import ResultRecord, check_result, clear_tables, read_result
from patchlight.store.settings import Settings
from patchlight.tasks.base import Task
from patchlight.tasks.catalog import task_of
from patchlight.text import count, listing

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PredictionJob:
    folder: OutputFolder
    model_folder: Path
    info: ModelInfo
    labels: Labels | None
    settings: Settings
    progress: Progress

    @cached_property
    def task(self) -> Task:
        return task_of(self.info).showing(self.settings.positive)

    def check(self) -> ResultRecord:
        asked = {"model id": self.info.model_id, "positive": self.task.positive}
        check_result(self.folder, "predict", asked, self.settings.overwrite)
        self.info.read_weights(self.model_folder)
        model = self.info.model_copy(update={"training_slides": ()})
        return ResultRecord(kind="predict", asked=asked, model=model)

    def check_origin(self, origin: Origin) -> None:
        remedy = "Give features, or an --encoder, of the model's recipe."
        require_origin(self.info.origin, origin, f"The model in {self.model_folder}", remedy)

    def run(self, features: FeatureSet, cohort: Collection[str]) -> tuple[FeatureSet, bool]:
        """Predict `features`, this job's share of `cohort`.

        Gives them without any that proved damaged, and whether a slide had to be predicted.
        """
        folder, model_id, record = self.folder, self.info.model_id, self.check()
        if features.files:
            self.check_origin(features.origin())
        migrate_predictions(folder)
        write_config(folder.config, self.settings)
        if (held := read_result(folder)) and held.asked != record.asked:
            clear_tables(folder)
            remove_stale_heatmaps(folder, model_id, spare=cohort)
        record.save(folder.result)
        waiting = self._waiting(features, read_predictions(folder, model_id))
        for slide in set(features.outcomes).difference(features.files).union(*waiting.values()):
            folder.prediction(slide).unlink(missing_ok=True)
        write_outcomes(folder, features.outcomes.values())
        try:
            damaged = self._predict(features, waiting) if waiting else {}
            features = features.with_failures(damaged)
            write_outcomes(folder, features.only(damaged).outcomes.values())
        finally:
            write_slides_table(folder)
            for predictions in until_settled(lambda: stored_predictions(folder)):
                write_prediction_tables(folder, self.task, predictions.values())
        self._notes(features, [made for s, made in predictions.items() if s in features.files])
        return features, bool(waiting)

    def _waiting(
        self, features: FeatureSet, stored: Mapping[str, SlidePrediction]
    ) -> dict[str, list[str]]:
        """The patients whose predictions or heatmaps are missing or stale, with their slides."""
        # With no table, what an earlier table said of a slide still stands.
        known = self.labels.rows if self.labels else stored
        patients = defaultdict(list)
        for slide in sorted(features.files):
            patients[known[slide].patient if slide in known else slide].append(slide)

        def is_current(patient: str, slide: str) -> bool:
            wanted, file = self._digest(features, patient, patients[patient]), features.files[slide]
            if slide not in stored or stored[slide].inputs_digest != wanted:
                return False
            return not needs_drawing(
                self.folder, slide, file, self.info.model_id, self.task.positive
            )

        return {p: own for p, own in patients.items() if not all(is_current(p, s) for s in own)}

    def _digest(self, features: FeatureSet, patient: str, slides: list[str]) -> str:
        return digest(self.info.model_id, patient, [features.files[s].content_id for s in slides])

    def _predict(self, features: FeatureSet, patients: dict[str, list[str]]) -> dict[str, str]:
        """Predict, draw and store each patient. Gives the reason for each damaged slide."""
        # Imported only now, so that a refusal or a finished job does not wait for torch.
        from patchlight.features.bag_store import BagStore
        from patchlight.pipeline.prediction.drawing import draw_slide
        from patchlight.pipeline.prediction.predictor import Predictor
        from patchlight.pipeline.prediction.saved_model import SavedModel

        info, trained_on = self.info, set(self.info.training_slides)
        saved = SavedModel.load(self.model_folder, info, resolve_devices(self.settings.device)[0])
        predictor = Predictor(info, self.task, saved.folds, info.calibration, saved.meter)
        damaged: dict[str, str] = {}

        def process(patient: str) -> int:
            bags = BagStore(features, patients[patient], info.needs_positions)
            damaged.update(bags.damaged)
            slides = [slide for slide in patients[patient] if slide not in bags.damaged]
            for made, scores in predictor.predict(bags, patient, slides) if slides else []:
                facts = {
                    "inputs_digest": self._digest(features, patient, slides),
                    "in_training": digest(features.files[made.slide].slide_id) in trained_on,
                }
                made = made.model_copy(update=facts)
                made = draw_slide(self.folder, features, predictor, made, scores)
                made.save(self.folder.prediction(made.slide))
            return len(patients[patient])

        threads = drawing_threads(self.settings.workers)
        done, total = 0, sum(map(len, patients.values()))
        with use_cpus(self.settings.workers):
            for slides in threaded_map(process, patients, threads, ahead=threads):
                self.progress("Scoring slides", done := done + slides, total)
        return damaged

    def _notes(self, features: FeatureSet, predictions: list[SlidePrediction]) -> None:
        if names := [made.slide for made in predictions if made.is_unlike]:
            log.warning(
                "Unlike the training cohort: %s (%s).", count(len(names), "slide"), listing(names)
            )
        if names := [made.slide for made in predictions if made.in_training]:
            log.warning(
                "The model was trained on %s: %s.", count(len(names), "slide"), listing(names)
            )
        for caution in self.task.cautions(self.info):
            log.warning("%s Today's default model, with a --background, does not.", caution)
        ours = (file for file in features.files.values() if isinstance(file, FeatureFile))
        for tissue in {file.info.inputs.tissue for file in ours} if self.info.tissue else ():
            if changed := differences(dict(self.info.tissue or {}), dict(tissue)):
                log.warning(
                    "The model's slides were tiled otherwise: their %s.", "; ".join(changed)
                )
