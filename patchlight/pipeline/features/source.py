"""The features that `train` or `predict` was pointed at."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from patchlight.concurrency import map_files
from patchlight.errors import InputError, SlideError
from patchlight.pipeline.cohort.discovery import holds_scans, slide_name
from patchlight.pipeline.extraction.outcomes import Outcome, printable, read_outcomes
from patchlight.pipeline.extraction.plan import finished
from patchlight.pipeline.features.cache import FeatureFile, is_our_file
from patchlight.pipeline.features.finding import feature_paths, find_feature_files
from patchlight.pipeline.features.foreign import ForeignFile
from patchlight.pipeline.features.recipe import Origin, require_origin
from patchlight.pipeline.features.stored import StoredFeatures
from patchlight.pipeline.folder import OutputFolder


@dataclass(frozen=True)
class FeatureSet:
    """An outcome for every slide, and a file for each that is done."""

    outcomes: dict[str, Outcome] = field(default_factory=dict)
    files: dict[str, StoredFeatures] = field(default_factory=dict)

    def fail(self, slide: str, reason: str) -> None:
        self.outcomes[slide] = self.outcomes[slide].as_("failed", reason, prediction=None)
        self.files.pop(slide, None)

    def only(self, slides: Collection[str]) -> "FeatureSet":
        files = {slide: self.files[slide] for slide in slides if slide in self.files}
        return FeatureSet({slide: self.outcomes[slide] for slide in slides}, files)

    def recipe_settings(self) -> dict[str, Any]:
        recipe = self.origin().recipe if self.files else None
        return recipe.settings() if recipe else {}

    def origin(self) -> Origin:
        """What made the features. A mix is refused."""
        (usual, _), *others = Counter(file.origin for file in self.files.values()).most_common()
        for other, _ in others:
            example = next(file.path for file in self.files.values() if file.origin == other)
            remedy = "Features of one recipe only can be used together: move the others away."
            require_origin(other, usual, f"Against most of the files, {example}", remedy)
        return usual


def holds_features(source: Path) -> bool:
    """Other tools keep thumbnails beside their features, so pictures do not count as slides."""
    if OutputFolder(source).is_ours() and OutputFolder(source).features.is_dir():
        return True
    return not holds_scans(source) and bool(feature_paths(source))


def find_features(source: Path) -> FeatureSet:
    """From an output folder, its features/, any folder of feature files, or one such file."""
    if source.name == "features" and OutputFolder(source.parent).is_ours():
        source = source.parent
    folder = OutputFolder(source)
    if folder.is_ours() and (folder.features.is_dir() or not feature_paths(source)):
        found = folder_features(folder)
        if found.files or any(one.status == "pending" for one in found.outcomes.values()):
            return _from_elsewhere(found, folder)
        raise InputError(f"{source} holds no features. Give the output folder of 'extract'.")
    return _loose_features(*find_feature_files(source))


def folder_features(folder: OutputFolder, only: Mapping[str, Outcome] | None = None) -> FeatureSet:
    """The folder's outcomes, corrected by what its feature files show."""
    outcomes = dict(read_outcomes(folder) if only is None else only)
    paths = {slide_name(path.name): path for path in folder.features.glob("[!.]*")}
    if only is None:
        unrecorded = (name for name in paths if name not in outcomes)
        outcomes |= {name: Outcome(slide=name, path="", status="pending") for name in unrecorded}
    checked = map_files(lambda one: _verified(one, paths.get(one.slide)), outcomes.values())
    return _gathered(checked)


def _verified(outcome: Outcome, path: Path | None) -> tuple[Outcome, StoredFeatures | None]:
    if outcome.status not in ("done", "pending") or outcome.features_from:
        return outcome, None
    try:
        file = FeatureFile.open(path) if path else None
    except SlideError:
        return outcome.as_("pending", "Its feature file is damaged."), None
    if file and (outcome.inputs is None or file.info.inputs.still_hold(outcome.inputs)):
        return finished(outcome, file), file
    if outcome.status == "done":
        return outcome.as_("pending", "Its feature file is missing or stale."), None
    return outcome, None


def _loose_features(paths: Mapping[str, Path], patch_files: Mapping[str, Path]) -> FeatureSet:
    def open_one(name: str) -> tuple[Outcome, StoredFeatures | None]:
        path = paths[name]
        outcome = Outcome(slide=name, path="", status="done", features_from=printable(path))
        try:
            if is_our_file(path):
                ours = FeatureFile.open(path)
                return finished(outcome, ours), ours
            file = ForeignFile.open(path, patch_files.get(name))
        except SlideError as error:
            return outcome.as_("failed", str(error)), None
        if file.shape[0] == 0:
            return outcome.as_("no_tissue", "Its feature file has no patches.", patches=0), None
        return outcome.as_("done", patches=file.shape[0]), file

    return _gathered(map_files(open_one, paths))


def _from_elsewhere(found: FeatureSet, folder: OutputFolder) -> FeatureSet:
    place = {"features_from": printable(folder.features.absolute()), "prediction": None}
    outcomes = {name: one.model_copy(update=place) for name, one in found.outcomes.items()}
    return FeatureSet(outcomes, found.files)


def _gathered(pairs: list[tuple[Outcome, StoredFeatures | None]]) -> FeatureSet:
    outcomes = {outcome.slide: outcome for outcome, _ in pairs}
    return FeatureSet(outcomes, {one.slide: file for one, file in pairs if file is not None})
