"""Which patients `predict` has to score, and the slides that it refuses."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from patchlight.cohort.cohort import new_covariates
from patchlight.cohort.columns import columns_text
from patchlight.cohort.labels import Labels
from patchlight.cohort.patients import patient_in_name
from patchlight.errors import InputError
from patchlight.features.feature_set import FeatureSet, reopened_features
from patchlight.features.geometry import with_geometry
from patchlight.pipeline.extraction.plan import PATIENT_CHANGED
from patchlight.pipeline.prediction.heatmap_files import needs_drawing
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

    `companions` are slides from earlier commands. They are in their patient's bag, and in
    `features`, but keep their heatmaps.
    """

    patients: dict[str, list[str]]
    features: FeatureSet
    companions: frozenset[str]
    covariates: dict[str, Covariates]

    def inputs(self, info: ModelInfo, task: Task, patient: str, slides: list[str]) -> str:
        """Identifies all that a patient's predictions depend on."""
        contents = self.features.content_ids(slides, info.needs_positions)
        further = (
            [self.covariates[s] for s in slides if info.clinical],
            task.details.get("horizons"),
        )
        return digest(info.model_id, patient, contents, *filter(None, further))


def plan_patients(
    folder: OutputFolder,
    info: ModelInfo,
    task: Task,
    features: FeatureSet,
    stored: Mapping[str, SlidePrediction],
    labels: Labels | None,
    settings: Settings,
) -> Plan:
    """The patients whose predictions or heatmaps are missing or stale."""
    patient_of = _patients(features, stored, labels, settings)
    touched = {patient_of[slide] for slide in features.files}
    touched |= {stored[s].patient for s in features.outcomes if s in stored}
    touched |= {p.patient for p in stored.values() if p.inputs_digest == PATIENT_CHANGED}
    others = [s for s in stored if s not in features.outcomes and patient_of[s] in touched]
    companions = _companions(folder, others, settings)
    if lost := [slide for slide in companions.outcomes if slide not in companions.files]:
        # These patients cannot be scored again, which does no harm if nothing about them is new.
        settled = {patient_of[slide] for slide in lost} - _changed(features, stored, patient_of)
        _refuse_lost(folder, [slide for slide in lost if patient_of[slide] not in settled])
        features = features.only([s for s in features.files if patient_of[s] not in settled])
        companions = companions.only([s for s in companions.files if patient_of[s] not in settled])
    others = list(companions.files)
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
    covariates |= {slide: stored[slide].covariates for slide in others}
    plan = Plan(patients, joined, frozenset(others), covariates)

    def is_current(patient: str, slides: list[str]) -> bool:
        wanted = plan.inputs(info, task, patient, slides)
        return all(s in stored and stored[s].inputs_digest == wanted for s in slides) and not any(
            needs_drawing(folder, slide, features.files[slide], info, task.positive)
            for slide in slides
            if slide in features.files
        )

    waiting = {
        patient: slides for patient, slides in patients.items() if not is_current(patient, slides)
    }
    return replace(plan, patients=waiting)


def _companions(folder: OutputFolder, slides: list[str], settings: Settings) -> FeatureSet:
    """Slides of earlier commands. One has no features if its file now holds another scan's."""
    outcomes = read_outcomes(folder) if slides else {}
    done = {s: outcomes[s] for s in slides if s in outcomes and outcomes[s].status == "done"}
    files = reopened_features(folder, done.values(), settings.slide_encoder).files
    same = {s: file for s, file in files.items() if done[s].scan_id in ("", file.slide_id)}
    return FeatureSet(done, same)


def _changed(
    features: FeatureSet, stored: Mapping[str, SlidePrediction], patient_of: Mapping[str, str]
) -> set[str]:
    """The patients who have gained or lost a slide."""
    before = {slide: stored[slide].patient for slide in features.outcomes if slide in stored}
    now = {slide: patient_of[slide] for slide in features.files}
    changed = {patient for _, patient in before.items() ^ now.items()}
    return changed | {p.patient for p in stored.values() if p.inputs_digest == PATIENT_CHANGED}


def _refuse_lost(folder: OutputFolder, lost: list[str]) -> None:
    if lost:
        raise InputError(
            f"{folder.root} has other slides of the same patients, whose features are no longer "
            f"where they were: {listing(lost)}. Give all of a patient's slides together, or choose "
            "another folder with --out."
        )


def _patients(
    features: FeatureSet,
    stored: Mapping[str, SlidePrediction],
    labels: Labels | None,
    settings: Settings,
) -> dict[str, str]:
    """Each slide's patient. What an earlier table said stands, unless this one says otherwise."""
    named = {slide: patient_in_name(slide, settings) or slide for slide in features.files}
    for slide, prediction in stored.items():
        if prediction.patient != slide or slide not in named:
            named[slide] = prediction.patient
    spelt = {same_id(p.patient): p.patient for p in stored.values() if p.patient != p.slide}
    if labels and labels.has_patients:
        rows = (row for slide, row in labels.rows.items() if slide in features.files)
        named |= {row.slide: spelt.get(same_id(row.patient), row.patient) for row in rows}
    return named


def require_roi_option(info: ModelInfo, settings: Settings) -> None:
    """Before slides are tiled."""
    if info.used_roi and settings.roi is None:
        raise InputError(f"{_trained_inside(info)} Give these slides' regions with --roi.")


def require_regions(info: ModelInfo, features: FeatureSet) -> None:
    """Of stored features. Another tool's do not say how they were tiled, and so they pass."""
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
