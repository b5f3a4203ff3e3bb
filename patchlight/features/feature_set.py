"""The features that `train` or `predict` was pointed at."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from patchlight.cohort.discovery import holds_scans, slide_name
from patchlight.concurrency import map_files
from patchlight.errors import InputError, SlideError
from patchlight.features.cache import FeatureFile, finished, is_our_file
from patchlight.features.discovery import feature_paths, find_feature_files
from patchlight.features.foreign import ForeignFile
from patchlight.features.stored import StoredFeatures
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome, printable, read_outcomes
from patchlight.store.recipe import Origin, require_origin


@dataclass(frozen=True)
class FeatureSet:
    """An outcome for every slide, and a file for each that is done."""

    outcomes: Mapping[str, Outcome]
    files: Mapping[str, StoredFeatures]

    @classmethod
    def of(cls, slides: Iterable[tuple[Outcome, StoredFeatures | None]]) -> "FeatureSet":
        pairs = list(slides)
        files = {outcome.slide: file for outcome, file in pairs if file is not None}
        return cls({outcome.slide: outcome for outcome, _ in pairs}, files)

    def with_failures(self, reasons: Mapping[str, str]) -> "FeatureSet":
        failed = {s: self.outcomes[s].with_status("failed", why) for s, why in reasons.items()}
        files = {slide: file for slide, file in self.files.items() if slide not in reasons}
        return FeatureSet({**self.outcomes, **failed}, files)

    def only(self, slides: Collection[str]) -> "FeatureSet":
        return self.of((self.outcomes[slide], self.files.get(slide)) for slide in slides)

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
    """Whether a path holds features and no slides. Other tools' thumbnails are not slides."""
    if OutputFolder(source).is_ours() and OutputFolder(source).features.is_dir():
        return True
    return not holds_scans(source) and bool(feature_paths(source))


def find_features(source: Path) -> FeatureSet:
    """From an output folder, its features/, any folder of feature files, or one such file."""
    if source.name == "features" and OutputFolder(source.parent).is_ours():
        source = source.parent
    folder = OutputFolder(source)
    if folder.is_ours() and (folder.features.is_dir() or not feature_paths(source)):
        features = folder_features(folder)
        if features.files or any(
            outcome.status == "pending" for outcome in features.outcomes.values()
        ):
            return _from_elsewhere(features, folder)
        raise InputError(f"{source} holds no features. Give the output folder of 'extract'.")
    return _loose_features(*find_feature_files(source))


def folder_features(folder: OutputFolder, only: Mapping[str, Outcome] | None = None) -> FeatureSet:
    """The folder's outcomes, corrected by what its feature files show."""
    outcomes = dict(read_outcomes(folder) if only is None else only)
    paths = {slide_name(path.name): path for path in folder.features.glob("[!.]*")}
    if only is None:
        unrecorded = (name for name in paths if name not in outcomes)
        outcomes |= {name: Outcome(slide=name, path="", status="pending") for name in unrecorded}
    checked = map_files(
        lambda outcome: _verified(outcome, paths.get(outcome.slide)), outcomes.values()
    )
    return FeatureSet.of(checked)


def _verified(outcome: Outcome, path: Path | None) -> tuple[Outcome, StoredFeatures | None]:
    if outcome.status not in ("done", "pending") or outcome.features_from:
        return outcome, None
    try:
        file = FeatureFile.open(path) if path else None
    except SlideError:
        return outcome.with_status("pending", "Its feature file is damaged."), None
    if file and (outcome.inputs is None or file.info.inputs.still_hold(outcome.inputs)):
        return finished(outcome, file), file
    if outcome.status == "done":
        return outcome.with_status("pending", "Its feature file is missing or stale."), None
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
            return outcome.with_status("failed", str(error)), None
        if file.shape[0] == 0:
            return outcome.with_status(
                "no_tissue", "Its feature file has no patches.", patches=0
            ), None
        return outcome.with_status("done", patches=file.shape[0]), file

    return FeatureSet.of(map_files(open_one, paths))


def _from_elsewhere(features: FeatureSet, folder: OutputFolder) -> FeatureSet:
    place = {"features_from": printable(folder.features.absolute())}
    outcomes = {
        name: outcome.model_copy(update=place) for name, outcome in features.outcomes.items()
    }
    return FeatureSet(outcomes, features.files)
