"""One training job: refuse what cannot work, train what is missing, and write the results."""

import logging
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from patchlight.concurrency import map_files
from patchlight.errors import InputError
from patchlight.models.catalog import WEIGHTED_MODELS
from patchlight.models.devices import resolve_devices, use_cpus
from patchlight.pipeline.cohort.accounting import write_accounting
from patchlight.pipeline.cohort.labels import Labels
from patchlight.pipeline.cohort.split_files import read_split_files
from patchlight.pipeline.config import write_config
from patchlight.pipeline.extraction.outcomes import write_slides_table
from patchlight.pipeline.features.source import FeatureSet
from patchlight.pipeline.folder import OutputFolder
from patchlight.pipeline.progress import Progress
from patchlight.pipeline.results.levels import read_metrics, write_metrics
from patchlight.pipeline.results.maps import needs_drawing, remove_other_models_maps
from patchlight.pipeline.results.predictions import PredictionTable, write_predictions
from patchlight.pipeline.results.record import ResultRecord, check_result, clear_tables, read_result
from patchlight.pipeline.settings import Settings
from patchlight.pipeline.text import count, listing
from patchlight.pipeline.training.background import NO_BACKGROUND
from patchlight.pipeline.training.cohort import Cohort, build_cohort
from patchlight.pipeline.training.model_info import INFO_FILE, MODEL_VERSION, digest
from patchlight.pipeline.training.splits import Split, make_splits

log = logging.getLogger(__name__)

_ASKED = (
    *("model", "position", "neighbours", "folds", "seed", "epochs"),
    *("coverage", "site", "folds_by_site", "fold_column"),
)


@dataclass(frozen=True)
class TrainingJob:
    folder: OutputFolder
    labels: Labels
    settings: Settings
    progress: Progress

    def check(self) -> dict[str, Any]:
        """Refuse what can be refused before any features exist. Gives what was asked."""
        if self.settings.model_options() and self.settings.model not in WEIGHTED_MODELS:
            raise InputError(
                f"--position and --neighbours need a --model of {listing(WEIGHTED_MODELS)}."
            )
        cohort = self._cohort(self.labels.rows, self.settings.positive)
        make_splits(cohort, self.settings, quiet=True)
        rows = [*self.labels.rows.values(), *self.labels.unmatched]
        table = sorted([r.slide, r.patient, r.label, r.exclude, r.site, r.fold] for r in rows)
        splits = self.settings.splits
        asked = {
            "target": self.labels.target,
            "label table": digest(table),
            "positive": cohort.positive,
            "splits": digest(read_split_files(Path(splits))) if splits else None,
            **self.settings.model_dump(include=set(_ASKED)),
        }
        if self._model_version > 1:
            asked["background"] = cohort.background or NO_BACKGROUND
        check_result(self.folder, "train", asked, self.settings.overwrite)
        return asked

    def run(self, found: FeatureSet) -> dict[str, Any]:
        """Gives the metrics. A slide whose features turn out to be damaged fails in `found`."""
        asked = self.check()
        self._refuse_pending(found)
        cohort = self._cohort(found.files, asked["positive"])
        found.origin()
        _refuse_copies(cohort, found)
        if self._is_finished(found, cohort, asked):
            log.info("The model and its results are already there.")
            self._record_slides(found, self._tested())
            return read_metrics(self.folder)
        return self._train(found, cohort, asked)

    @cached_property
    def _model_version(self) -> int:
        """A training that format version 1 began stays that, until the user asks for another."""
        held = read_result(self.folder)
        is_old = held is not None and held.kind == "train" and "background" not in held.asked
        if not is_old or self.settings.overwrite or self.settings.background is not None:
            return MODEL_VERSION
        log.warning(
            "This training was begun by an earlier patchlight, whose default model can make normal "
            "tissue look hot. --overwrite trains today's model on the same features."
        )
        return 1

    def _cohort(self, usable: Collection[str], positive: str | None) -> Cohort:
        if self._model_version > 1:
            return build_cohort(self.labels, usable, positive, self.settings.background)
        return build_cohort(self.labels, usable, positive, background=False)

    def _train(self, found: FeatureSet, cohort: Cohort, asked: dict[str, Any]) -> dict[str, Any]:
        # Imported only now, so that a refusal or a finished job does not wait for torch.
        from patchlight.pipeline.features.bag_store import BagStore
        from patchlight.pipeline.report.page import write_report
        from patchlight.pipeline.training.crossval import CrossValidation
        from patchlight.pipeline.training.out_of_fold import (
            cross_validation_metrics,
            predict_out_of_fold,
        )

        folder, settings = self.folder, self.settings
        device = resolve_devices(settings.device)[0]
        store = BagStore(found, cohort.rows, bool(settings.model_options()), self.progress)
        cohort = self._cohort(found.files, asked["positive"])
        splits = make_splits(cohort, settings)
        basis = _basis(found, cohort, asked)
        self._begin(found, cohort, splits, asked, basis)
        run = CrossValidation(
            *(folder, found, store, cohort, splits, self.labels.target),
            *(settings, device, basis, self.progress, self._model_version),
        )
        with use_cpus(settings.workers):
            saved = run.model()
            remove_other_models_maps(folder, saved.info.model_id, spare=())
            predictions = predict_out_of_fold(run, saved)
            write_predictions(folder, cohort.classes, predictions)
            metrics = cross_validation_metrics(run, saved, predictions)
        metrics = write_metrics(folder, _with_evaluation(metrics, read_metrics(folder)))
        record = ResultRecord.of("train", asked, saved.info)
        record.save(folder.result)
        write_report(folder)
        record.model_copy(update={"is_complete": True}).save(folder.result)
        return metrics

    def _begin(
        self, found: FeatureSet, cohort: Cohort, splits: list[Split], asked: dict, basis: str
    ) -> None:
        log.info("%s", cohort.describe())
        if self._model_version > 1:
            log.info("%s", cohort.describe_background())
        held = read_result(self.folder)
        write_config(self.folder, self.settings)
        if not (held and held.model and held.model.basis == basis):
            clear_tables(self.folder)
            ResultRecord(kind="train", asked=asked).save(self.folder.result)
        self._record_slides(found, {slide for split in splits for slide in split.test})

    def _record_slides(self, found: FeatureSet, tested: set[str]) -> None:
        map_files(lambda one: one.save(self.folder.outcome(one.slide)), found.outcomes.values())
        write_slides_table(self.folder)
        write_accounting(self.folder, found.outcomes, self.labels, tested)

    def _refuse_pending(self, found: FeatureSet) -> None:
        labelled = (name for name, row in self.labels.rows.items() if row.label is not None)
        if pending := [name for name in labelled if found.outcomes[name].status == "pending"]:
            raise InputError(
                f"{count(len(pending), 'labelled slide')} still pending: {listing(pending)}. Run "
                "'patchlight extract' with --labels, or mark them in the table's 'exclude' column."
            )

    def _is_finished(self, found: FeatureSet, cohort: Cohort, asked: dict[str, Any]) -> bool:
        folder, held = self.folder, read_result(self.folder)
        if not (held and held.is_complete and held.model):
            return False
        files = (folder.table("predictions"), folder.table("patients"), folder.model / INFO_FILE)
        if not all(path.is_file() for path in (*files, folder.metrics, folder.report)):
            return False
        rows = PredictionTable.read(folder.table("predictions")).rows
        if any("lesions" in row for row in rows) and not folder.table("lesions").is_file():
            return False
        model_id = held.model.model_id
        return held.model.basis == _basis(found, cohort, asked) and not any(
            needs_drawing(folder, slide, found.files[slide], model_id, cohort.positive)
            for slide in (row["slide"] for row in rows)
        )

    def _tested(self) -> set[str]:
        return {row["slide"] for row in PredictionTable.read(self.folder.table("predictions")).rows}


def _basis(found: FeatureSet, cohort: Cohort, asked: dict[str, Any]) -> str:
    return digest(asked, [(slide, found.files[slide].content_id) for slide in cohort.rows])


def _refuse_copies(cohort: Cohort, found: FeatureSet) -> None:
    by_content = defaultdict(list)
    for slide, row in cohort.rows.items():
        by_content[found.files[slide].slide_id].append(row)
    for rows in by_content.values():
        if len({row.patient for row in rows}) > 1:
            raise InputError(
                f"The slides {listing(row.slide for row in rows)} are copies of one file under "
                "different patients, so it could be both trained and tested on. Keep only one."
            )


def _with_evaluation(metrics: dict[str, Any], earlier: dict[str, Any]) -> dict[str, Any]:
    """Keep what `evaluate` added for this same model."""
    if earlier.get("model_id") != metrics["model_id"]:
        return metrics
    return earlier | metrics | {"patch": earlier.get("patch", {}) | metrics["patch"]}
