"""One prediction job: score the slides that a saved model has not scored yet."""

import logging
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from patchlight.concurrency import map_files, threaded_map
from patchlight.models.devices import resolve_devices, use_cpus
from patchlight.pipeline.cohort.labels import Labels
from patchlight.pipeline.config import write_config
from patchlight.pipeline.extraction.outcomes import Outcome, write_slides_table
from patchlight.pipeline.features.cache import FeatureFile
from patchlight.pipeline.features.recipe import Origin, differences, require_origin
from patchlight.pipeline.features.source import FeatureSet
from patchlight.pipeline.folder import OutputFolder, load_record
from patchlight.pipeline.progress import Progress
from patchlight.pipeline.results.maps import (
    drawing_threads,
    needs_drawing,
    remove_other_models_maps,
)
from patchlight.pipeline.results.predictions import is_unlike, write_predictions
from patchlight.pipeline.results.record import ResultRecord, check_result, clear_tables, read_result
from patchlight.pipeline.settings import Settings
from patchlight.pipeline.text import count, listing
from patchlight.pipeline.training.cohort import find_class
from patchlight.pipeline.training.model_info import RUNS_HOT, ModelInfo, digest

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
    def positive(self) -> str | None:
        chosen = self.settings.positive
        return self.info.positive if chosen is None else find_class(chosen, self.info.classes)

    def check(self) -> ResultRecord:
        asked = {"model id": self.info.model_id, "positive": self.positive}
        check_result(self.folder, "predict", asked, self.settings.overwrite)
        self.info.read_weights(self.model_folder)
        model = self.info.model_copy(update={"training_slides": ()})
        return ResultRecord.of("predict", asked, model)

    def check_origin(self, origin: Origin) -> None:
        remedy = "Give features, or an --encoder, of the model's recipe."
        require_origin(self.info.origin, origin, f"The model in {self.model_folder}", remedy)

    def run(self, found: FeatureSet, cohort: Collection[str]) -> None:
        """`found` is this job's share of `cohort`. Its outcomes get their predictions."""
        from patchlight.pipeline.report.page import write_report

        record = self.check()
        if found.files:
            self.check_origin(found.origin())
        write_config(self.folder, self.settings)
        if (held := read_result(self.folder)) and held.asked != record.asked:
            clear_tables(self.folder)
            remove_other_models_maps(self.folder, self.info.model_id, spare=cohort)
        record.save(self.folder.result)
        waiting = {
            p: own for p, own in self._patients(found).items() if not self._keep(found, p, own)
        }
        map_files(lambda one: one.save(self.folder.outcome(one.slide)), found.outcomes.values())
        try:
            if waiting:
                self._score(found, waiting)
        finally:
            write_slides_table(self.folder, also=self._write_tables)
        if waiting or not self.folder.report.exists():
            write_report(self.folder)
        if waiting and self.folder.metrics.exists():
            log.warning(
                "metrics.json is from before these slides. Run 'patchlight evaluate' again."
            )
        self._notes(found)

    def _patients(self, found: FeatureSet) -> dict[str, list[str]]:
        patients = defaultdict(list)
        for slide in sorted(found.files):
            row = self.labels.rows.get(slide) if self.labels else None
            # With no table, what an earlier table said of this slide still stands.
            earlier = None if self.labels else self._stored(slide).prediction
            patients[row.patient if row else earlier.patient if earlier else slide].append(slide)
        return patients

    def _stored(self, slide: str) -> Outcome:
        stored = load_record(Outcome, self.folder.outcome(slide))
        return stored or Outcome(slide=slide, path="", status="pending")

    def _basis(self, found: FeatureSet, patient: str, slides: list[str]) -> str:
        return digest(self.info.model_id, patient, [found.files[s].content_id for s in slides])

    def _keep(self, found: FeatureSet, patient: str, slides: list[str]) -> bool:
        """Take over the patient's stored predictions if they still hold, and say whether so."""
        basis = self._basis(found, patient, slides)
        stored = {slide: self._stored(slide).prediction for slide in slides}
        holds = all(one and one.basis == basis for one in stored.values()) and not any(
            needs_drawing(self.folder, s, found.files[s], self.info.model_id, self.positive)
            for s in slides
        )
        for slide in slides:
            kept = {"prediction": stored[slide] if holds else None}
            found.outcomes[slide] = found.outcomes[slide].model_copy(update=kept)
        return holds

    def _score(self, found: FeatureSet, patients: dict[str, list[str]]) -> None:
        # Imported only now, so that a refusal or a finished job does not wait for torch.
        from patchlight.pipeline.features.bag_store import BagStore
        from patchlight.pipeline.results.scoring import Scorer
        from patchlight.pipeline.training.saved_model import SavedModel

        info, trained_on = self.info, set(self.info.training_slides)
        saved = SavedModel.load(self.model_folder, info, resolve_devices(self.settings.device)[0])
        scorer = Scorer(
            self.folder, found, info, saved.folds, info.calibration, saved.meter, self.positive
        )

        def score(patient: str) -> int:
            store = BagStore(found, patients[patient], info.needs_positions)
            slides = [slide for slide in patients[patient] if slide in store]
            basis = self._basis(found, patient, slides)
            facts = {
                slide: {
                    "basis": basis,
                    "in_training": digest(found.files[slide].slide_id) in trained_on,
                }
                for slide in slides
            }
            for one in scorer.score_patient(store, patient, facts) if slides else []:
                found.outcomes[one.slide] = found.outcomes[one.slide].model_copy(
                    update={"prediction": one}
                )
            for slide in patients[patient]:
                found.outcomes[slide].save(self.folder.outcome(slide))
            return len(patients[patient])

        threads = drawing_threads(self.settings.workers)
        done, total = 0, sum(map(len, patients.values()))
        with use_cpus(self.settings.workers):
            for slides in threaded_map(score, patients, threads, ahead=threads):
                self.progress("Scoring slides", done := done + slides, total)

    def _write_tables(self, outcomes: dict[str, Outcome]) -> None:
        made = (one.prediction for one in outcomes.values() if one.status == "done")
        current = [one for one in made if one and one.model_id == self.info.model_id]
        write_predictions(self.folder, self.info.classes, current)

    def _notes(self, found: FeatureSet) -> None:
        made = [one.prediction for one in found.outcomes.values() if one.prediction]
        if names := [one.slide for one in made if is_unlike(one.novelty)]:
            log.warning(
                "Unlike the training cohort: %s (%s).", count(len(names), "slide"), listing(names)
            )
        if names := [one.slide for one in made if one.in_training]:
            log.warning(
                "The model was trained on %s: %s.", count(len(names), "slide"), listing(names)
            )
        if self.info.runs_hot:
            log.warning("%s Today's default model, with a --background, does not.", RUNS_HOT)
        ours = (file for file in found.files.values() if isinstance(file, FeatureFile))
        for tissue in {file.info.inputs.tissue for file in ours} if self.info.tissue else ():
            if changed := differences(dict(self.info.tissue or {}), dict(tissue)):
                log.warning(
                    "The model's slides were tiled otherwise: their %s.", "; ".join(changed)
                )
