"""Finding and opening the features that a command was pointed at."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import h5py

from patchlight.cohort.slide_files import FEATURE_SUFFIXES, holds_scans, slide_name, walk
from patchlight.concurrency import map_files
from patchlight.encoders.catalog import SlideEncoderName
from patchlight.errors import InputError, SlideError
from patchlight.features.cache import (
    INFO_ATTRIBUTE,
    VECTOR_ATTRIBUTE,
    FeatureFile,
    VectorFile,
    current_vector,
    finished,
)
from patchlight.features.foreign import ForeignFile
from patchlight.features.stored import StoredFeatures
from patchlight.store.folder import OutputFolder, name_problem
from patchlight.store.outcomes import Outcome, printable, read_outcomes
from patchlight.store.recipe import Origin, require_origin
from patchlight.store.records import load_record
from patchlight.store.replacement import finish_replacement
from patchlight.text import listing


def feature_paths(source: Path) -> list[Path]:
    if not source.is_dir() or source.suffix == ".zarr":
        return [source] if source.name.lower().endswith(FEATURE_SUFFIXES) else []
    return [path for path in walk(source) if path.name.lower().endswith(FEATURE_SUFFIXES)]


def find_feature_files(source: Path) -> tuple[dict[str, Path], dict[str, Path]]:
    """By slide: the files with features, and CLAM's files that give their patches' size."""
    if not source.exists():
        raise InputError(f"{source} does not exist. Give the output folder of 'extract'.")
    source = source.absolute()
    paths = feature_paths(source)
    by_slide = defaultdict(list)
    for path in paths:
        if not _holds_something_else(path, source):
            by_slide[slide_name(path.name).casefold()].append(path)
    if not by_slide:
        raise InputError(
            f"{source} has no patch features ({listing(FEATURE_SUFFIXES)}). For slides, use "
            "'patchlight run', or 'extract' first."
        )
    chosen = {slide_name(path.name): path for path in map(_one_of, by_slide.values())}
    return dict(sorted(chosen.items())), find_patch_files(source, paths)


def find_patch_files(source: Path, inside: Iterable[Path] = ()) -> dict[str, Path]:
    beside = (parent / "patches" for parent in list(source.parents)[:2])
    paths = [*inside, *(path for folder in beside for path in folder.glob("*.h5"))]
    return {slide_name(p.name): p for p in reversed(paths) if p.parent.name == "patches"}


def _holds_something_else(path: Path, source: Path) -> bool:
    """Whether a file has another tool's coordinates, slide vectors or attention maps."""
    folders = path.relative_to(source).parts[:-1]
    is_in_side_folder = any(f == "patches" or f.startswith("slide_features_") for f in folders)
    return is_in_side_folder or path.name.endswith(("_patches.h5", "_blockmap.h5"))


def _one_of(paths: list[Path]) -> Path:
    """A slide's one feature file. Of CLAM's two, only the .h5 has coordinates."""
    twins = {path.parent.parent / "pt_files" for path in paths if path.parent.name == "h5_files"}
    paths = [path for path in paths if path.parent not in twins]
    if len(paths) > 1:
        raise InputError(
            f"These files would all be the slide '{slide_name(paths[0].name)}': {listing(paths)}. "
            "Give the folder of one encoder's features, or rename all but one."
        )
    return paths[0]


@dataclass(frozen=True)
class FeatureSet:
    """An outcome for every slide, and a file for each that is done.

    `set_aside` has the files of slides that an earlier table excluded, which another may want.
    """

    outcomes: Mapping[str, Outcome]
    files: Mapping[str, StoredFeatures]
    set_aside: Mapping[str, StoredFeatures] = field(default_factory=dict)

    @classmethod
    def of(cls, slides: Iterable[tuple[Outcome, StoredFeatures | None]]) -> "FeatureSet":
        pairs = list(slides)
        files = {o.slide: file for o, file in pairs if file is not None and o.status == "done"}
        aside = {o.slide: file for o, file in pairs if file is not None and o.status != "done"}
        return cls({outcome.slide: outcome for outcome, _ in pairs}, files, aside)

    def with_failures(self, reasons: Mapping[str, str]) -> "FeatureSet":
        failed = {s: self.outcomes[s].with_status("failed", why) for s, why in reasons.items()}
        files = {slide: file for slide, file in self.files.items() if slide not in reasons}
        return FeatureSet({**self.outcomes, **failed}, files)

    def only(self, slides: Collection[str]) -> "FeatureSet":
        files = {**self.set_aside, **self.files}
        return self.of((self.outcomes[slide], files.get(slide)) for slide in slides)

    def content_ids(self, slides: Iterable[str], with_geometry: bool) -> list[str]:
        """What a model reads of each slide, which may include where its patches lie."""
        files = [self.files[slide] for slide in slides]
        return [f"{f.content_id}{(with_geometry and f.given_geometry) or ''}" for f in files]

    def why_unusable(self) -> str:
        """The commonest reasons for which slides have no features."""
        slides_by_reason = defaultdict(list)
        for outcome in self.outcomes.values():
            if outcome.status in ("failed", "no_tissue"):
                slides_by_reason[outcome.reason].append(outcome.slide)
        commonest = sorted(slides_by_reason.items(), key=lambda item: -len(item[1]))[:3]
        return "\n".join(f"{listing(slides, 3)}: {reason}" for reason, slides in commonest)

    def recipe_settings(self) -> dict[str, Any]:
        recipe = self.origin().recipe if self.files else None
        return recipe.settings() if recipe else {}

    def origin(self) -> Origin:
        """What made the features. A mix is refused."""
        (usual, _), *others = Counter(file.origin for file in self.files.values()).most_common()
        for other, _ in others:
            example = next(file.path for file in self.files.values() if file.origin == other)
            remedy = (
                "Features of one recipe only can be used together: extract all again, or move "
                "the others away."
            )
            require_origin(other, usual, f"Against most of the files, {example}", remedy)
        return usual


def holds_features(source: Path) -> bool:
    """Whether a path holds features and no slides. Other tools' thumbnails are not slides."""
    finish_replacement(OutputFolder(source))
    if OutputFolder(source).is_ours() and OutputFolder(source).features.is_dir():
        return True
    return not holds_scans(source) and bool(feature_paths(source))


def split_source(source: Path) -> tuple[Path, str | None]:
    """Of a part of an output folder: that folder, and the slide encoder whose vectors it holds."""
    path = source.absolute()
    if path.name == "features" and OutputFolder(path.parent).is_ours():
        return path.parent, None
    if path.name == "vectors" and OutputFolder(path.parent).is_ours() and path.is_dir():
        inside = [part for part in sorted(path.glob("[!.]*")) if part.is_dir()]
        if len(inside) != 1:
            raise InputError(f"Give the folder of one slide encoder: {listing(inside) or 'none'}.")
        path = inside[0]
    if path.parent.name == "vectors" and OutputFolder(path.parents[1]).is_ours() and path.is_dir():
        return path.parents[1], path.name
    return source, None


def vectors_label(slide_encoder: str | None) -> str | None:
    return slide_encoder and SlideEncoderName.parse(slide_encoder).label


def with_vectors(features: FeatureSet, folder: OutputFolder, label: str | None) -> FeatureSet:
    """A folder's slides, with a slide encoder's vectors in place of their patch features."""
    if label is None:
        return features
    sources = {**features.set_aside, **features.files}

    def vector_of(outcome: Outcome) -> tuple[Outcome, StoredFeatures | None]:
        if (slide := outcome.slide) not in sources:
            return outcome, None
        file = current_vector(folder.vector(label, slide), sources[slide])
        if file or outcome.status == "excluded":
            return outcome, file
        if failure := load_record(Outcome, folder.vector_failure(label, slide)):
            return outcome.with_status("failed", failure.reason), None
        return outcome.with_status("pending", "Its slide vector is missing or stale."), None

    return FeatureSet.of(map_files(vector_of, features.outcomes.values()))


def find_features(source: Path) -> FeatureSet:
    """From an output folder, its features/ or vectors/, any folder of feature files, or a file."""
    source, label = split_source(source)
    finish_replacement(folder := OutputFolder(source))
    if folder.is_ours() and (folder.features.is_dir() or not feature_paths(source)):
        features = folder_features(folder)
        if features.files or any(
            outcome.status == "pending" for outcome in features.outcomes.values()
        ):
            return _from_elsewhere(with_vectors(features, folder, label), folder)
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
    if outcome.status not in ("done", "pending", "excluded") or outcome.features_from:
        return outcome, None
    try:
        file = FeatureFile.open(path) if path else None
    except SlideError:
        damaged = outcome.with_status("pending", "Its feature file is damaged.")
        return outcome if outcome.status == "excluded" else damaged, None
    if file and (outcome.inputs is None or file.info.inputs.still_hold(outcome.inputs)):
        return outcome if outcome.status == "excluded" else finished(outcome, file), file
    if outcome.status == "done":
        return outcome.with_status("pending", "Its feature file is missing or stale."), None
    return outcome, None


def _root_attributes(path: Path) -> list[str]:
    """The names of an HDF5 file's attributes, which tell our own files from other tools'."""
    try:
        with h5py.File(path, "r", locking=False) as file:
            return list(file.attrs)
    except OSError:
        return []


def _loose_features(paths: Mapping[str, Path], patch_files: Mapping[str, Path]) -> FeatureSet:
    def open_one(name: str) -> tuple[Outcome, StoredFeatures | None]:
        path = paths[name]
        outcome = Outcome(slide=name, path="", status="done", features_from=printable(path))
        if problem := name_problem(name):
            return outcome.with_status("failed", problem), None
        try:
            attributes = _root_attributes(path)
            if path.suffix == ".zarr" or INFO_ATTRIBUTE in attributes:
                ours = FeatureFile.open(path)
                return finished(outcome, ours), ours
            if VECTOR_ATTRIBUTE in attributes:
                return outcome, VectorFile.open(path)
            file = ForeignFile.open(path, patch_files.get(name))
        except SlideError as error:
            return outcome.with_status("failed", str(error)), None
        if file.shape[0] == 0:
            return outcome.with_status(
                "no_tissue", "Its feature file has no patches.", patches=0
            ), None
        return outcome.with_status("done", patches=file.shape[0]), file

    return FeatureSet.of(map_files(open_one, paths))


def reopened_features(
    folder: OutputFolder, outcomes: Iterable[Outcome], slide_encoder: str | None = None
) -> FeatureSet:
    """The features of slides that an earlier command was given, from where it found them."""
    by_slide, files = {outcome.slide: outcome for outcome in outcomes}, dict[str, StoredFeatures]()
    in_output: dict[Path, dict[str, Outcome]] = defaultdict(dict)
    loose: dict[Path, dict[str, Path]] = defaultdict(dict)
    for slide, outcome in by_slide.items():
        place = Path(outcome.features_from or folder.features)
        if place.name == "features" and place.is_dir():
            in_output[place.parent][slide] = outcome.model_copy(update={"features_from": ""})
        else:
            loose[place.parent][slide] = place
    for home, of_home in in_output.items():
        patches = folder_features(OutputFolder(home), of_home)
        files |= with_vectors(patches, OutputFolder(home), vectors_label(slide_encoder)).files
    for home, paths in loose.items():
        files |= _loose_features(paths, find_patch_files(home)).files
    return FeatureSet.of((outcome, files.get(slide)) for slide, outcome in by_slide.items())


def _from_elsewhere(features: FeatureSet, folder: OutputFolder) -> FeatureSet:
    place = {"features_from": printable(folder.features.absolute())}
    outcomes = {
        name: outcome.model_copy(update=place) for name, outcome in features.outcomes.items()
    }
    return replace(features, outcomes=outcomes)
