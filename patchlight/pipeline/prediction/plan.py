"""Which patients `predict` has to score, and the slides that it refuses."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain

from patchlight.cohort.cohort import new_covariates
from patchlight.cohort.columns import columns_text
from patchlight.cohort.labels import Labels
from patchlight.cohort.patients import patient_in_name
from patchlight.concurrency import map_files
from patchlight.errors import InputError
from patchlight.features.feature_set import FeatureSet, reopened_features
from patchlight.features.geometry import with_geometry
from patchlight.features.stored import StoredFeatures
from patchlight.pipeline.extraction.plan import PATIENT_CHANGED
from patchlight.pipeline.prediction.heatmap_files import lacks_heatmaps
from patchlight.settings import Settings
from patchlight.store.folder import OutputFolder
from patchlight.store.model_info import ModelInfo
from patchlight.store.outcomes import read_outcomes
from patchlight.store.predictions import Covariates, SlidePrediction
from patchlight.store.records import digest
from patchlight.tasks.base import Task
from patchlight.text import count, listing, same_id

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """The patients to score, with their slides.

    `companions` are these patients' slides from earlier commands. They are in their patient's bag
    and in `features`, but their heatmaps are not drawn again.
    """

    patients: dict[str, list[str]]
    features: FeatureSet
    companions: frozenset[str]
    covariates: dict[str, Covariates]

    def inputs_digest(self, info: ModelInfo, task: Task, patient: str, slides: list[str]) -> str:
        """Identifies all that a patient's predictions depend on."""
        contents = self.features.content_ids(slides, info.needs_positions)
        parts: list[object] = [info.model_id, patient, contents]
        if info.clinical:
            parts.append([self.covariates[slide] for slide in slides])
        if task.details.get("horizons"):
            parts.append(task.details["horizons"])
        return digest(*parts)

    def lacks_heatmaps(
        self, folder: OutputFolder, slide: str, info: ModelInfo, task: Task, settings: Settings
    ) -> bool:
        """Whether a slide has yet to be drawn. A companion never has."""
        if slide in self.companions:
            return False
        file = self.features.files[slide]
        drawn = settings.draws_heatmaps
        return lacks_heatmaps(folder, slide, file, info, task.positive, drawn=drawn)


def plan_patients(
    folder: OutputFolder,
    info: ModelInfo,
    task: Task,
    features: FeatureSet,
    stored: Mapping[str, SlidePrediction],
    labels: Labels | None,
    settings: Settings,
) -> Plan:
    """Find the patients whose predictions or heatmaps are missing or stale."""
    patient_of = patients_of(features, stored, labels, settings)
    earlier_slides = _earlier_slides_of_patients(features, stored, patient_of)
    companions = _companions(folder, earlier_slides, settings)

    # A patient with a lost slide cannot be scored again. That is harmless if the patient's slides
    # are the same as before, and is refused otherwise.
    lost = [slide for slide in companions.outcomes if slide not in companions.files]
    if lost:
        changed = _changed_patients(features, stored, patient_of)
        _refuse_lost(folder, [slide for slide in lost if patient_of[slide] in changed])
        skipped = {patient_of[slide] for slide in lost}
        features = _without_patients(features, skipped, patient_of)
        companions = _without_patients(companions, skipped, patient_of)

    companion_slides = list(companions.files)
    if info.needs_positions:
        companions = with_geometry(companions, None, settings, info.origin)
    joined = FeatureSet(
        {**features.outcomes, **companions.outcomes}, {**features.files, **companions.files}
    )
    patients = defaultdict(list)
    for slide in sorted(joined.files):
        patients[patient_of[slide]].append(slide)

    covariates, columns = new_covariates(labels, features.files, info)
    if columns:
        log.info("%s", columns_text(columns))
    covariates |= {slide: stored[slide].covariates for slide in companion_slides}
    plan = Plan(patients, joined, frozenset(companion_slides), covariates)

    def is_current(patient: str) -> bool:
        slides = patients[patient]
        wanted = plan.inputs_digest(info, task, patient, slides)
        for slide in slides:
            if slide not in stored or stored[slide].inputs_digest != wanted:
                return False
        return not any(plan.lacks_heatmaps(folder, slide, info, task, settings) for slide in slides)

    verdicts = zip(patients, map_files(is_current, patients), strict=True)
    to_score = {patient: patients[patient] for patient, current in verdicts if not current}
    return replace(plan, patients=to_score)


def index_heatmaps(
    folder: OutputFolder, info: ModelInfo, task: Task, plan: Plan, settings: Settings
) -> None:
    """Check the files that a plan has led to, so that the next run finds them in the file index."""
    slides = chain.from_iterable(plan.patients.values())
    map_files(lambda slide: plan.lacks_heatmaps(folder, slide, info, task, settings), slides)


def _earlier_slides_of_patients(
    features: FeatureSet, stored: Mapping[str, SlidePrediction], patient_of: Mapping[str, str]
) -> list[str]:
    """The predicted slides that this command was not given, of the patients whom it affects."""
    affected = {patient_of[slide] for slide in features.files}
    affected |= {stored[slide].patient for slide in features.outcomes if slide in stored}
    affected |= _flagged_patients(stored)
    not_given = [slide for slide in stored if slide not in features.outcomes]
    return [slide for slide in not_given if patient_of[slide] in affected]


def _flagged_patients(stored: Mapping[str, SlidePrediction]) -> set[str]:
    """The patients whose stored predictions an extraction has flagged as out of date."""
    return {each.patient for each in stored.values() if each.inputs_digest == PATIENT_CHANGED}


def _without_patients(
    features: FeatureSet, patients: set[str], patient_of: Mapping[str, str]
) -> FeatureSet:
    return features.only([slide for slide in features.files if patient_of[slide] not in patients])


def _companions(folder: OutputFolder, slides: list[str], settings: Settings) -> FeatureSet:
    """Open the features of earlier slides, as far as they are still there."""
    outcomes = read_outcomes(folder) if slides else {}
    done = {
        slide: outcomes[slide]
        for slide in slides
        if slide in outcomes and outcomes[slide].status == "done"
    }
    return FeatureSet(done, reopened_features(folder, done.values(), settings.slide_encoder).files)


def _changed_patients(
    features: FeatureSet, stored: Mapping[str, SlidePrediction], patient_of: Mapping[str, str]
) -> set[str]:
    """The patients who have gained or lost a slide."""
    before = {slide: stored[slide].patient for slide in features.outcomes if slide in stored}
    now = {slide: patient_of[slide] for slide in features.files}
    changed = {patient for _, patient in before.items() ^ now.items()}
    return changed | _flagged_patients(stored)


def _refuse_lost(folder: OutputFolder, lost: list[str]) -> None:
    if lost:
        raise InputError(
            f"{folder.root} has other slides of the same patients, whose features are no longer "
            f"where they were: {listing(lost)}. Give all of a patient's slides together, or choose "
            "another folder with --out."
        )


def patients_of(
    features: FeatureSet,
    stored: Mapping[str, SlidePrediction],
    labels: Labels | None,
    settings: Settings,
) -> dict[str, str]:
    """Each slide's patient: from this table, or else an earlier prediction, or else its name."""
    patient_of = {slide: patient_in_name(slide, settings) or slide for slide in features.files}
    for slide, prediction in stored.items():
        if prediction.has_patient or slide not in patient_of:
            patient_of[slide] = prediction.patient
    if labels is None or not labels.has_patients:
        return patient_of
    # A patient keeps the spelling of the id under which earlier predictions are stored.
    stored_spelling = {
        same_id(each.patient): each.patient for each in stored.values() if each.has_patient
    }
    for slide, row in labels.rows.items():
        if slide in features.files:
            patient_of[row.slide] = stored_spelling.get(same_id(row.patient), row.patient)
    return patient_of


def with_training_flags(
    prediction: SlidePrediction, info: ModelInfo, file: StoredFeatures
) -> SlidePrediction:
    """Add whether the model was trained on the slide, and whether on its patient."""
    flags = {
        "in_training": digest(file.slide_id) in info.training_slides,
        "patient_in_training": info.was_trained_on(prediction.patient),
    }
    return prediction.model_copy(update=flags)


def require_roi_option(info: ModelInfo, settings: Settings) -> None:
    """Refuse to tile whole slides for a model that was trained inside regions."""
    if info.used_roi and settings.roi is None:
        raise InputError(f"{_trained_inside(info)} Give these slides' regions with --roi.")


def require_regions(info: ModelInfo, features: FeatureSet) -> None:
    """Refuse features of whole slides for a model that was trained inside regions.

    Another tool's features do not state how they were tiled, so they are accepted.
    """
    files = features.files.items()
    whole = [slide for slide, file in files if file.inputs and not file.inputs.roi_sha256]
    if info.used_roi and whole:
        raise InputError(
            f"{_trained_inside(info)} These features are of the whole of "
            f"{count(len(whole), 'slide')}: {listing(whole)}. Extract them again with --roi."
        )


def _trained_inside(info: ModelInfo) -> str:
    of_classes = f" of {listing(info.roi_classes)}" if info.roi_classes else ""
    return (
        f"The model was trained inside annotated regions{of_classes}, and has never seen the "
        "tissue around them."
    )
