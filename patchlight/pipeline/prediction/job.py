"""One prediction job: score the slides that a saved model has not scored yet."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from patchlight.atomic import until_settled
from patchlight.cohort.covariates import new_covariates
from patchlight.cohort.labels import Labels
from patchlight.concurrency import threaded_map
from patchlight.errors import InputError, StoppedError
from patchlight.features.feature_set import FeatureSet
from patchlight.models.devices import resolve_devices, use_cpus
from patchlight.models.own_code import is_own_code
from patchlight.pipeline.cautions import metrics_of, with_cautions
from patchlight.pipeline.prediction.dates import dated
from patchlight.pipeline.prediction.drift import measure_drift, with_training_cohort
from patchlight.pipeline.prediction.heatmap_files import (
    drawing_threads,
    remove_heatmaps,
    remove_stale_heatmaps,
)
from patchlight.pipeline.prediction.plan import Plan, plan_patients
from patchlight.pipeline.prediction.regions import require_regions
from patchlight.pipeline.prediction.tables import write_prediction_tables
from patchlight.progress import Progress
from patchlight.store.config import write_config
from patchlight.store.folder import OutputFolder, is_whole, name_problem
from patchlight.store.metrics import Metrics, read_metrics, write_metrics
from patchlight.store.migration import migrate_predictions, stored_predictions
from patchlight.store.model_info import ModelInfo
from patchlight.store.outcomes import printable, read_outcomes, write_outcomes, write_slides_table
from patchlight.store.predictions import SlidePrediction, read_predictions
from patchlight.store.recipe import Origin, require_origin
from patchlight.store.records import digest
from patchlight.store.replacement import replace_result
from patchlight.store.result import (
    UNRECORDED,
    ResultRecord,
    check_result,
    clear_tables,
    has_unrecorded_result,
    read_result,
    refuse_replacing,
)
from patchlight.store.settings import Settings
from patchlight.tasks.base import Task
from patchlight.tasks.catalog import task_of


@dataclass(frozen=True)
class PredictionJob:
    """The work of `predict` in one output folder."""

    folder: OutputFolder
    model_folder: Path
    info: ModelInfo
    labels: Labels | None
    settings: Settings
    progress: Progress

    @cached_property
    def task(self) -> Task:
        return task_of(self.info).showing(self.settings.positive).at(self.settings.horizon)

    def check(self) -> ResultRecord:
        asked = {"model id": self.info.model_id, "positive": self.task.positive}
        check_result(self.folder, "predict", asked, self.settings.overwrite)
        if has_unrecorded_result(self.folder) and not self.settings.overwrite:
            stored = read_predictions(self.folder, self.info.model_id)
            if not stored or len(stored) < len(self.folder.prediction_files()):
                refuse_replacing(self.folder, UNRECORDED)
        named = self.settings.model if is_own_code(self.settings.model) else None
        self.info.require_named(self.settings.model_class or named)
        self.info.read_weights(self.model_folder)
        new_covariates(self.labels, self.labels.rows if self.labels else (), self.info)
        model = self.info.model_copy(update={"training_slides": ()})
        place = printable(self.model_folder.resolve()) if self.info.training_patients else ""
        return ResultRecord(kind="predict", asked=asked, model=model, model_folder=place)

    def check_origin(self, origin: Origin) -> None:
        remedy = "Give features, or an --encoder, of the model's recipe."
        require_origin(self.info.origin, origin, f"The model in {self.model_folder}", remedy)

    def run(
        self, features: FeatureSet, cohort: Collection[str], report: Callable[[OutputFolder], None]
    ) -> FeatureSet:
        """Predict `features`, this job's share of `cohort`. Gives them without the damaged ones."""
        folder, record = self.folder, self.check()
        if features.files:
            self.check_origin(features.origin())
        require_regions(self.info, features)
        migrate_predictions(folder)
        result = read_result(folder)
        is_unknown = has_unrecorded_result(folder) and self.settings.overwrite
        is_replacing = result.asked != record.asked if result else is_unknown
        # Shards cannot tell which of them is the last, so they replace a result in its place.
        if is_replacing and self.settings.shard is None:
            folder = folder.staged(digest(record.asked))
        elif is_replacing:
            clear_tables(folder)
            folder.remove_exports(*(path.stem for path in folder.prediction_files()))
            remove_stale_heatmaps(folder, self.info.model_id, spare=cohort)
        write_config(folder.config, self.settings)
        record.save(folder.result)
        features = self._update(folder, features, report)
        if folder.home != folder.root:
            replace_result(folder, _require_whole)
        return features

    def _update(
        self, folder: OutputFolder, features: FeatureSet, report: Callable[[OutputFolder], None]
    ) -> FeatureSet:
        stored = read_predictions(folder, self.info.model_id)
        plan = plan_patients(
            folder, self.info, self.task, features, stored, self.labels, self.settings
        )
        for slide in features.outcomes.keys() - features.files.keys():
            if name_problem(slide) is None:
                folder.remove_prediction(slide)
        write_outcomes(folder, features.outcomes.values())
        try:
            damaged = self._predict(folder, plan, stored) if plan.patients else {}
            write_outcomes(
                folder, plan.features.with_failures(damaged).only(damaged).outcomes.values()
            )
        finally:
            write_slides_table(folder)
            for predictions in until_settled(lambda: stored_predictions(folder)):
                write_prediction_tables(folder, self.task, predictions.values())
        metrics = read_metrics(folder)
        if not metrics.model_id:
            metrics = metrics_of(self.info, self.task, "prediction")
        if not metrics.slide:
            has_patients = any(p.patient != p.slide for p in predictions.values())
            metrics |= Metrics(has_patients=has_patients)
        outcomes = read_outcomes(folder).values()
        drift = measure_drift(self._with_cohort(), predictions, outcomes, metrics.drift)
        metrics |= Metrics(drift=drift)
        metrics = with_cautions(metrics, self.info, predictions.values(), outcomes, folder)
        if write_metrics(folder, metrics) or plan.patients or not is_whole(folder.report):
            report(folder)
        return features.with_failures({s: why for s, why in damaged.items() if s in features.files})

    def _with_cohort(self) -> ModelInfo:
        """An earlier release's model has no record of its cohort, but may still lie beside it."""
        trained = OutputFolder(self.model_folder.parent)
        if not self.info.training_cohort:
            with suppress(InputError):
                own = stored_predictions(trained).values()
                if own and all(p.fold and p.model_id == self.info.model_id for p in own):
                    return with_training_cohort(self.info, own, read_outcomes(trained))
        return self.info

    def _predict(
        self, folder: OutputFolder, plan: Plan, stored: Mapping[str, SlidePrediction]
    ) -> dict[str, str]:
        """Predict, draw and store each patient. Gives the reason for each damaged slide."""
        # Imported only now, so that a refusal or a finished job does not wait for torch.
        from patchlight.features.bag_store import BagStore
        from patchlight.pipeline.prediction.drawing import draw_slide
        from patchlight.pipeline.prediction.predictor import Predictor
        from patchlight.pipeline.prediction.saved_model import SavedModel

        info, features, damaged = self.info, plan.features, {}
        saved = SavedModel.load(
            self.model_folder, info, resolve_devices(self.settings.local_device)[0]
        )
        predictor = Predictor(info, self.task, saved.folds, info, saved.meter, saved.baseline)

        def process(patient: str) -> int:
            bags = BagStore(features, plan.patients[patient], info.needs_positions)
            damaged.update(bags.damaged)
            slides = [slide for slide in plan.patients[patient] if slide not in bags.damaged]
            for prediction, scores in (
                predictor.predict(bags, patient, slides, plan.covariates) if slides else []
            ):
                earlier = stored.get(prediction.slide)
                prediction = dated(prediction, earlier).model_copy(
                    update=self._facts(plan, prediction, slides)
                )
                if not (earlier and earlier.predicted_at == prediction.predicted_at):
                    folder.remove_exports(prediction.slide)
                if prediction.slide in plan.companions:
                    prediction = prediction.model_copy(
                        update={"findings": stored[prediction.slide].findings}
                    )
                else:
                    if earlier and _said_on_maps(earlier) != _said_on_maps(prediction):
                        remove_heatmaps(folder, prediction.slide)
                    prediction = draw_slide(folder, features, predictor, prediction, scores)
                prediction.save(folder.prediction(prediction.slide))
            return len(plan.patients[patient])

        threads = drawing_threads(self.settings.workers)
        done, total = 0, sum(map(len, plan.patients.values()))
        with use_cpus(self.settings.workers):
            for slides in threaded_map(process, plan.patients, threads, ahead=threads):
                self.progress("Scoring slides", done := done + slides, total)
        return damaged

    def _facts(
        self, plan: Plan, prediction: SlidePrediction, slides: list[str]
    ) -> dict[str, object]:
        slide_digest = digest(plan.features.files[prediction.slide].slide_id)
        return {
            "inputs_digest": plan.inputs(self.info, self.task, prediction.patient, slides),
            "in_training": slide_digest in self.info.training_slides,
            "patient_in_training": self.info.was_trained_on(prediction.patient),
        }


def _said_on_maps(prediction: SlidePrediction) -> object:
    """What a slide's heatmaps tell that depends on more than its features and the model."""
    return prediction.patient_in_training, prediction.covariates, list(prediction.of_slide.risks)


def _require_whole(staged: OutputFolder) -> None:
    if read_result(staged) is None or not is_whole(staged.report):
        raise StoppedError(
            f"Another job has written {staged.root} meanwhile. Run the command again."
        )
