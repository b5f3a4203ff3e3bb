"""The features behind any folder, also one whose result was made from features kept elsewhere."""

from dataclasses import replace
from pathlib import Path

from patchlight.cohort.labels import Labels
from patchlight.errors import InputError
from patchlight.features.feature_set import (
    FeatureSet,
    find_features,
    reopened_features,
    vectors_label,
    with_vectors,
)
from patchlight.features.foreign import ForeignFile, Given
from patchlight.features.geometry import located_features
from patchlight.features.stored import StoredFeatures
from patchlight.store.config import resolve_settings
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome, read_outcomes
from patchlight.store.result import read_result
from patchlight.store.settings import Settings

_GONE = "Its features are no longer at {}. Put them back, or run the folder's command again."


def features_behind(source: Path) -> FeatureSet:
    """As `find_features`. A result's folder gives the features and geometry that it was made of."""
    folder = OutputFolder(source)
    borrows = folder.is_ours() and not folder.features.is_dir()
    outcomes, slide_encoder = read_outcomes(folder) if borrows else {}, _slide_encoder(folder)
    if not (lent := [o for o in outcomes.values() if o.features_from and o.status == "done"]):
        return with_vectors(find_features(source), folder, vectors_label(slide_encoder))
    if not (files := reopened_features(folder, lent, slide_encoder).files):
        raise InputError(f"{source} keeps no features. {_GONE.format(lent[0].features_from)}")
    footprint_px = resolve_settings({}, folder=folder).footprint_px

    def as_it_was(outcome: Outcome) -> tuple[Outcome, StoredFeatures | None]:
        if isinstance(file := files.get(outcome.slide), ForeignFile):
            slide = Path(outcome.path) if Path(outcome.path).is_file() else None
            return outcome, replace(file, given=Given(slide, outcome.mpp, footprint_px))
        if file is None and outcome.status == "done":
            return outcome.with_status("failed", _GONE.format(outcome.features_from)), None
        return outcome, file

    return FeatureSet.of(map(as_it_was, outcomes.values()))


def _slide_encoder(folder: OutputFolder) -> str | None:
    """The one whose vectors the folder's model reads, in place of the patch features."""
    result = read_result(folder) if folder.is_ours() else None
    recipe = result.model.origin.recipe if result and result.model else None
    return recipe.slide_encoder.name if recipe and recipe.slide_encoder else None


def relocated(features: FeatureSet, labels: Labels | None, settings: Settings) -> FeatureSet:
    """As `located_features`, but a file's known geometry holds unless it is given anew."""
    located = located_features(features, labels, settings)

    def merged(slide: str) -> tuple[Outcome, StoredFeatures | None]:
        outcome, new, old = (
            located.outcomes[slide],
            located.files.get(slide),
            features.files.get(slide),
        )
        if not (isinstance(new, ForeignFile) and isinstance(old, ForeignFile)):
            return outcome, new
        given = replace(old.given, **{k: value for k, value in vars(new.given).items() if value})
        return outcome.model_copy(update={"mpp": given.mpp}), replace(new, given=given)

    return FeatureSet.of(map(merged, located.outcomes))
