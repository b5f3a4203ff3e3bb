"""Finding and opening the features that a command was pointed at."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from patchlight.cohort.slide_files import FEATURE_SUFFIXES, holds_scans, slide_name, walk
from patchlight.concurrency import map_files
from patchlight.encoding.catalog import SlideEncoderName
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
from patchlight.features.sidecars import feature_table, is_slide2vec_archive, store_of
from patchlight.features.stored import StoredFeatures
from patchlight.file_index import indexed
from patchlight.hdf5 import open_hdf5
from patchlight.store.folder import OutputFolder, name_problem
from patchlight.store.outcomes import Outcome, printable, read_outcomes
from patchlight.store.recipe import Origin, require_origin
from patchlight.store.records import load_record, visible_names
from patchlight.store.result import open_folder
from patchlight.text import listing

# A slide's outcome, and its features if it has any.
SlideFeatures = tuple[Outcome, StoredFeatures | None]

# In a path, this stands for each of a folder's stores, as in stores/*.zarr/tables/uni_tiles.
_EACH_STORE = "*.zarr"
_TIATOOLBOX_NAME = re.compile(r".+\.(features\.\d+|position)\.npy")
# slide2vec's other folders, each with the folder of the patch features that it goes with.
_BESIDE = {
    "slide_embeddings": "tile_embeddings",
    "patient_embeddings": "tile_embeddings",
    "slide_latents": "slide_embeddings",
    "coordinates": "features",
}
# The files of other tools' coordinates and attention maps.
_AUXILIARY_ENDINGS = ("_patches.h5", "_blockmap.h5")
_DSMIL_HEADER = b"0,1,2,3,"
_AS_ARRAYS = "Save each slide's (N, D) features as SLIDE.npy in a new folder, and give that."


def feature_paths(source: Path) -> list[Path]:
    """The feature files and stores at or under a path."""
    if _EACH_STORE in source.parts:
        place = source.parts.index(_EACH_STORE)
        stores = [path for path in walk(Path(*source.parts[:place])) if path.suffix == ".zarr"]
        paths = [store.joinpath(*source.parts[place + 1 :]) for store in stores]
        return paths if any(path.exists() for path in paths) else []
    if store_of(source):
        return [source]
    is_searched = source.is_dir() and source.suffix != ".zarr"
    return [
        path
        for path in (walk(source) if is_searched else [source])
        if path.name.lower().endswith(FEATURE_SUFFIXES) or is_slide2vec_archive(path)
    ]


def find_feature_files(source: Path) -> tuple[dict[str, Path], dict[str, Path]]:
    """Each slide's feature file, and each slide's CLAM patch file, which gives the patch size."""
    if not source.exists() and not (_EACH_STORE in source.parts and feature_paths(source)):
        raise InputError(f"{source} does not exist. Give the output folder of 'extract'.")
    source = source.absolute()
    paths = feature_paths(source)
    _refuse_unread_layouts(source, paths)
    by_slide = defaultdict(list)
    folders = {path.parent for path in paths}
    auxiliary = {folder for folder in folders if _is_auxiliary(folder, source)}
    for path in paths:
        if path.parent not in auxiliary and not path.name.endswith(_AUXILIARY_ENDINGS):
            by_slide[_slide_of(path).casefold()].append(path)
    if not by_slide:
        raise InputError(
            f"{source} has no patch features ({listing(FEATURE_SUFFIXES)}). For slides, use "
            "'patchlight run', or 'extract' first."
        )
    chosen = {}
    for candidates in by_slide.values():
        path = _choose_file(candidates)
        chosen[_slide_of(path)] = feature_table(path)
    return dict(sorted(chosen.items())), find_patch_files(source, paths)


def _slide_of(path: Path) -> str:
    name = (store_of(path) or path).name
    return slide_name(name.removesuffix(".npz"))


def _refuse_unread_layouts(source: Path, paths: list[Path]) -> None:
    if any(_TIATOOLBOX_NAME.fullmatch(path.name) for path in paths):
        raise InputError(
            f"{source} has TIAToolbox's layout, NAME.features.0.npy with NAME.position.npy, which "
            "is not read: its names may be mere numbers, and its positions have no stated scale. "
            f"{_AS_ARRAYS}"
        )
    if not paths and _has_dsmil_tables(source):
        raise InputError(
            f"{source} has DSMIL's layout, a CSV file of features for each slide, which is not "
            f"read. {_AS_ARRAYS}"
        )


def _has_dsmil_tables(source: Path) -> bool:
    """Whether a folder has CSV files whose columns are numbered, as DSMIL's features are."""
    for path in walk(source) if source.is_dir() else ():
        if path.suffix == ".csv" and path.is_file():
            with path.open("rb") as file:
                if file.read(len(_DSMIL_HEADER)) == _DSMIL_HEADER:
                    return True
    return False


def find_patch_files(source: Path, inside: Iterable[Path] = ()) -> dict[str, Path]:
    """CLAM's files in patches/, by slide: among `inside`, or else up to two folders above."""
    paths = list(inside)
    for parent in source.parents[:2]:
        paths += (parent / "patches").glob("*.h5")
    by_slide: dict[str, Path] = {}
    for path in paths:
        if path.parent.name == "patches":
            by_slide.setdefault(slide_name(path.name), path)
    return by_slide


def _is_auxiliary(parent: Path, source: Path) -> bool:
    """Whether a folder has another tool's coordinates or slide vectors."""
    for folder in (parent, *parent.parents):
        if source not in folder.parents:
            break
        if folder.name == "patches" or folder.name.startswith("slide_features_"):
            return True
        if folder.name in _BESIDE and folder.with_name(_BESIDE[folder.name]).is_dir():
            return True
    return False


def _choose_file(paths: list[Path]) -> Path:
    """A slide's one feature file. CLAM writes an .h5 and a .pt; only the .h5 has coordinates."""
    h5_folders = [path.parent for path in paths if path.parent.name == "h5_files"]
    pt_folders = {folder.with_name("pt_files") for folder in h5_folders}
    paths = [path for path in paths if path.parent not in pt_folders]
    if len(paths) > 1:
        raise InputError(
            f"These files would all be the slide '{_slide_of(paths[0])}': {listing(paths)}. "
            "Give the folder of one encoder's features, or rename all but one."
        )
    return paths[0]


@dataclass(frozen=True)
class FeatureSet:
    """The features of a cohort, by slide.

    Attributes:
        outcomes: The outcome of every slide.
        files: The features of each slide that is done.
        set_aside: The features of slides that an earlier label table excluded. Another table may
            include those slides again.
    """

    outcomes: Mapping[str, Outcome]
    files: Mapping[str, StoredFeatures]
    set_aside: Mapping[str, StoredFeatures] = field(default_factory=dict)

    @classmethod
    def of(cls, slides: Iterable[SlideFeatures]) -> "FeatureSet":
        outcomes = {}
        files = {}
        set_aside = {}
        for outcome, file in slides:
            outcomes[outcome.slide] = outcome
            if file is None:
                continue
            if outcome.status == "done":
                files[outcome.slide] = file
            else:
                set_aside[outcome.slide] = file
        return cls(outcomes, files, set_aside)

    def with_failures(self, reasons: Mapping[str, str]) -> "FeatureSet":
        """A copy in which these slides have failed, each for its reason."""
        outcomes = dict(self.outcomes)
        for slide, reason in reasons.items():
            outcomes[slide] = outcomes[slide].with_status("failed", reason)
        files = {slide: file for slide, file in self.files.items() if slide not in reasons}
        return FeatureSet(outcomes, files)

    def only(self, slides: Collection[str]) -> "FeatureSet":
        files = {**self.set_aside, **self.files}
        return self.of((self.outcomes[slide], files.get(slide)) for slide in slides)

    def content_ids(self, slides: Iterable[str], with_geometry: bool) -> list[str]:
        """For each slide, an id of what a model reads: its features, and perhaps their layout."""
        ids = []
        for slide in slides:
            file = self.files[slide]
            if with_geometry and file.given_geometry:
                ids.append(f"{file.content_id}{file.given_geometry}")
            else:
                ids.append(file.content_id)
        return ids

    def why_unusable(self) -> str:
        """The three commonest reasons for which slides have no features, one on each line."""
        slides_by_reason = defaultdict(list)
        for outcome in self.outcomes.values():
            if outcome.status in ("failed", "no_tissue"):
                slides_by_reason[outcome.reason].append(outcome.slide)
        reasons = sorted(slides_by_reason, key=lambda reason: -len(slides_by_reason[reason]))
        lines = [f"{listing(slides_by_reason[reason], 3)}: {reason}" for reason in reasons[:3]]
        return "\n".join(lines)

    def recipe_settings(self) -> dict[str, Any]:
        """The settings with which patchlight extracted the features. Empty for another tool's."""
        recipe = self.origin().recipe if self.files else None
        return recipe.settings() if recipe else {}

    def origin(self) -> Origin:
        """What made the features. Features of different origins are refused."""
        counts = Counter(file.origin for file in self.files.values())
        usual, *others = (origin for origin, _ in counts.most_common())
        remedy = (
            "Features of one recipe only can be used together: extract all again, or move "
            "the others away."
        )
        for other in others:
            example = next(file.path for file in self.files.values() if file.origin == other)
            require_origin(other, usual, f"Against most of the files, {example}", remedy)
        return usual


def holds_features(source: Path) -> bool:
    """Whether a path holds features and no slides. Other tools' thumbnails are not slides."""
    folder = open_folder(source)
    if folder.is_ours() and folder.features.is_dir():
        return True
    return not holds_scans(source) and (bool(feature_paths(source)) or _has_dsmil_tables(source))


def split_source(source: Path) -> tuple[Path, str | None]:
    """Split OUT/features or OUT/vectors/LABEL into OUT and the slide encoder's label, if any.

    Any other path is returned unchanged, with no label.
    """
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
    """The name of the folder under vectors/ that holds a slide encoder's vectors."""
    if not slide_encoder:
        return None
    return SlideEncoderName.parse(slide_encoder).label


def with_vectors(features: FeatureSet, folder: OutputFolder, label: str | None) -> FeatureSet:
    """A folder's slides, with a slide encoder's vectors in place of their patch features."""
    if label is None:
        return features
    sources = {**features.set_aside, **features.files}

    def vector_of(outcome: Outcome) -> SlideFeatures:
        slide = outcome.slide
        if slide not in sources:
            return outcome, None
        file = current_vector(folder.vector(label, slide), sources[slide])
        if file or outcome.status == "excluded":
            return outcome, file
        if failure := load_record(Outcome, folder.vector_failure(label, slide)):
            return outcome.with_status("failed", failure.reason), None
        return outcome.with_status("pending", "Its slide vector is missing or stale."), None

    return FeatureSet.of(map_files(vector_of, features.outcomes.values()))


def find_features(source: Path) -> FeatureSet:
    """Open an output folder, its features/ or vectors/, any folder of feature files, or a file."""
    source, label = split_source(source)
    folder = open_folder(source)
    is_output_folder = folder.is_ours() and (folder.features.is_dir() or not feature_paths(source))
    if not is_output_folder:
        paths, patch_files = find_feature_files(source)
        return _loose_features(paths, patch_files)
    features = folder_features(folder)
    has_pending = any(outcome.status == "pending" for outcome in features.outcomes.values())
    if not features.files and not has_pending:
        raise InputError(f"{source} holds no features. Give the output folder of 'extract'.")
    return _with_source_folder(with_vectors(features, folder, label), folder)


def folder_features(folder: OutputFolder, only: Mapping[str, Outcome] | None = None) -> FeatureSet:
    """The folder's outcomes, corrected by what its feature files show."""
    outcomes = dict(read_outcomes(folder) if only is None else only)
    paths = {slide_name(name): folder.features / name for name in visible_names(folder.features)}
    if only is None:
        for name in paths:
            if name not in outcomes:
                outcomes[name] = Outcome(slide=name, path="", status="pending")
    checked = map_files(
        lambda outcome: _verify(outcome, paths.get(outcome.slide)), outcomes.values()
    )
    return FeatureSet.of(checked)


def _verify(outcome: Outcome, path: Path | None) -> SlideFeatures:
    """Open a slide's feature file, and correct its outcome by the state of that file."""
    if outcome.status not in ("done", "pending", "excluded") or outcome.features_from:
        return outcome, None
    is_excluded = outcome.status == "excluded"
    try:
        file = FeatureFile.open(path) if path else None
    except SlideError:
        if is_excluded:
            return outcome, None
        return outcome.with_status("pending", "Its feature file is damaged."), None
    if file and (outcome.inputs is None or file.info.inputs.still_hold(outcome.inputs)):
        if is_excluded:
            return outcome, file
        return finished(outcome, file), file
    if outcome.status == "done":
        return outcome.with_status("pending", "Its feature file is missing or stale."), None
    return outcome, None


def _root_attributes(path: Path) -> list[str]:
    """The names of a file's or store's attributes, which distinguish ours from other tools'."""
    if path.suffix.lower() in (".npy", ".npz", ".pt"):
        return []
    try:
        return _read_root_attributes(path)
    except (OSError, ValueError):
        return []


@indexed()
def _read_root_attributes(path: Path) -> list[str]:
    if path.is_dir():
        import zarr

        return list(zarr.open_group(path, mode="r").attrs)
    with open_hdf5(path) as file:
        return list(file.attrs)


def _loose_features(paths: Mapping[str, Path], patch_files: Mapping[str, Path]) -> FeatureSet:
    """Open feature files that have no recorded outcomes, whichever tool wrote them."""

    def open_one(name: str) -> SlideFeatures:
        path = paths[name]
        outcome = Outcome(slide=name, path="", status="done", features_from=printable(path))
        if problem := name_problem(name):
            return outcome.with_status("failed", problem), None
        if store_of(path) and not path.exists():
            return outcome.with_status("failed", f"Its store has no table {path.name}."), None
        try:
            attributes = _root_attributes(path)
            if INFO_ATTRIBUTE in attributes:
                ours = FeatureFile.open(path)
                return finished(outcome, ours), ours
            if VECTOR_ATTRIBUTE in attributes:
                return outcome, VectorFile.open(path)
            file = ForeignFile.open(path, patch_files.get(name))
        except SlideError as error:
            return outcome.with_status("failed", str(error)), None
        if file.shape[0] == 0:
            reason = "Its feature file has no patches."
            return outcome.with_status("no_tissue", reason, patches=0), None
        return outcome.with_status("done", patches=file.shape[0]), file

    return FeatureSet.of(map_files(open_one, paths))


def reopened_features(
    folder: OutputFolder, outcomes: Iterable[Outcome], slide_encoder: str | None = None
) -> FeatureSet:
    """Open the features of an earlier command's slides, from where that command found them.

    A file that now holds another scan counts as lost.
    """
    by_slide = {outcome.slide: outcome for outcome in outcomes}
    in_output_folders: dict[Path, dict[str, Outcome]] = defaultdict(dict)
    loose_files: dict[Path, dict[str, Path]] = defaultdict(dict)
    for slide, outcome in by_slide.items():
        place = Path(outcome.features_from or folder.features)
        if place.name == "features" and place.is_dir():
            local = outcome.model_copy(update={"features_from": ""})
            in_output_folders[place.parent][slide] = local
        else:
            loose_files[place.parent][slide] = place

    files: dict[str, StoredFeatures] = {}
    for root, its_outcomes in in_output_folders.items():
        source = OutputFolder(root)
        patches = folder_features(source, its_outcomes)
        files |= with_vectors(patches, source, vectors_label(slide_encoder)).files
    for parent, paths in loose_files.items():
        files |= _loose_features(paths, find_patch_files(parent)).files
    of_same_scan = {
        slide: file
        for slide, file in files.items()
        if by_slide[slide].scan_id in ("", file.slide_id)
    }
    return FeatureSet.of((outcome, of_same_scan.get(slide)) for slide, outcome in by_slide.items())


def _with_source_folder(features: FeatureSet, folder: OutputFolder) -> FeatureSet:
    """Record in each outcome where its features are, so that a result can find them again."""
    place = {"features_from": printable(folder.features.absolute())}
    outcomes = {
        name: outcome.model_copy(update=place) for name, outcome in features.outcomes.items()
    }
    return replace(features, outcomes=outcomes)
