"""Joining stored features to their slide files and scales, which must give one patch size."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from statistics import median_low

from patchlight.cautions import CautionKind
from patchlight.cohort.columns import LabelRow
from patchlight.cohort.labels import Labels
from patchlight.cohort.slide_files import find_again, slides_by_name
from patchlight.errors import InputError, SlideError
from patchlight.features.cache import FeatureFile, finished
from patchlight.features.feature_set import (
    FeatureSet,
    find_features,
    reopened_features,
    vectors_label,
    with_vectors,
)
from patchlight.features.foreign import ForeignFile, Given
from patchlight.features.stored import StoredFeatures
from patchlight.settings import Settings
from patchlight.store.config import resolve_settings
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome, printable, read_outcomes
from patchlight.store.recipe import Origin
from patchlight.store.result import read_result
from patchlight.text import count, listing

log = logging.getLogger(__name__)

# Scanners' 40x runs from about 0.22 to 0.28 µm per pixel. Another objective is a factor of two.
SAME_SIZE_RATIO = 1.3
_CHECK_SCALE = "If that is not so, correct the 'mpp' column, --slide-mpp or --footprint-px."


def with_one_size(features: FeatureSet, used: Collection[str], model: Origin | None) -> FeatureSet:
    """The features, counted as of one size: the model's, or else the usual one of those `used`.

    Sizes that differ by more than scanners do are refused.
    """
    foreign = {s: file for s, file in features.files.items() if isinstance(file, ForeignFile)}
    in_use = {slide: file for slide, file in foreign.items() if slide in used}
    sizes = {slide: size for slide, file in in_use.items() if (size := file.side_um)}
    _note_unknown_sizes([file for slide, file in in_use.items() if slide not in sizes])
    if not sizes:
        return features
    side_um = _side_um(model) if model else None
    if side_um:
        _require_models_size(sizes, side_um)
    else:
        _require_one_size(sizes)
        side_um = round(median_low(sizes.values()), 1)
    sized = {slide: replace(file, cohort_side_um=side_um) for slide, file in foreign.items()}
    return replace(features, files={**features.files, **sized})


def _side_um(origin: Origin) -> float | None:
    if origin.magnification and origin.patch_size:
        return origin.patch_size * 10 / origin.magnification
    return origin.stated().get("side_um")


def _differ(first: float, second: float) -> bool:
    return max(first, second) > SAME_SIZE_RATIO * min(first, second)


def _require_one_size(sizes: Mapping[str, float]) -> None:
    smallest = min(sizes.values())
    large = {slide: size for slide, size in sizes.items() if _differ(size, smallest)}
    small = {slide: size for slide, size in sizes.items() if slide not in large}
    if large:
        raise InputError(
            f"These features are of patches of mixed physical size: {_described(small)}, and "
            f"{_described(large)}. A model would learn the scale in place of the tissue. Extract "
            "them again at one size in microns, as 'patchlight extract' does, or exclude the "
            f"slides of one size in the table. {_CHECK_SCALE}"
        )


def _require_models_size(sizes: Mapping[str, float], side_um: float) -> None:
    if other := {slide: size for slide, size in sizes.items() if _differ(size, side_um)}:
        raise InputError(
            f"The model was trained on patches of {side_um:.0f} µm, and these features are of "
            f"another physical size: {_described(other)}. Extract them again at the model's size, "
            f"or exclude those slides in the table. {_CHECK_SCALE}"
        )


def _described(sizes: Mapping[str, float]) -> str:
    low, high = round(min(sizes.values())), round(max(sizes.values()))
    span = f"{low}" if low == high else f"{low} to {high}"
    return f"{span} µm in {count(len(sizes), 'slide')} ({listing(sizes, 3)})"


def _note_unknown_sizes(files: Collection[ForeignFile]) -> None:
    scales = [file.given.mpp for file in files if file.given.mpp]
    if scales and _differ(min(scales), max(scales)):
        log.warning("%s", CautionKind.UNKNOWN_PATCH_SIZES(finest=min(scales), coarsest=max(scales)))


def with_geometry(
    features: FeatureSet, labels: Labels | None, settings: Settings, model: Origin | None = None
) -> FeatureSet:
    """As `located_features`, to train on or for a `model`. Patches of another size are refused."""
    located = located_features(features, labels, settings)
    used = labels.labelled(located.files) if labels and model is None else located.files
    located = with_one_size(located, used, model)
    _note_limits(located)
    return located


def located_features(features: FeatureSet, labels: Labels | None, settings: Settings) -> FeatureSet:
    """The features with their slides' files and scales, and without those that a table excludes."""
    slides = moved_slides(features.outcomes, settings.slide_folder) if settings.slide_folder else {}
    rows = labels.rows if labels else {}

    def locate(name: str) -> tuple[Outcome, StoredFeatures | None]:
        outcome, row, file = features.outcomes[name], rows.get(name), features.files.get(name)
        if name in slides:
            outcome = outcome.model_copy(update={"path": printable(slides[name])})
        if row and row.exclude:
            return outcome.with_status("excluded", "The label table excludes it."), None
        if row and isinstance(aside := features.set_aside.get(name), FeatureFile):
            outcome, file = finished(outcome, aside), aside
        if row and _is_outdated_by(row, outcome, file):
            return outcome.with_status("pending", "Its 'mpp' or 'exclude' cell has changed."), None
        if isinstance(file, ForeignFile):
            given = _given(slides.get(name), row.mpp if row else None, settings)
            return outcome.model_copy(update={"mpp": given.mpp}), replace(file, given=given)
        return outcome, file

    located = FeatureSet.of(map(locate, features.outcomes))
    if settings.slide_folder and (absent := [name for name in located.files if name not in slides]):
        log.warning("--slide-folder lacks %s: %s.", count(len(absent), "slide"), listing(absent))
    return located


def moved_slides(outcomes: Mapping[str, Outcome], slide_folder: Path) -> dict[str, Path]:
    """The files of those of these slides that lie in a folder. Its other files do not matter."""
    candidates = slides_by_name(slide_folder)
    return {
        name: find_again(
            name, candidates[name], outcome.inputs.fingerprint if outcome.inputs else None
        )
        for name, outcome in outcomes.items()
        if name in candidates
    }


def _is_outdated_by(row: LabelRow, outcome: Outcome, file: StoredFeatures | None) -> bool:
    has_other_scale = isinstance(file, FeatureFile) and row.mpp not in (None, file.info.slide_mpp)
    return has_other_scale or outcome.status == "excluded"


def _given(path: Path | None, mpp: float | None, settings: Settings) -> Given:
    if path is not None:
        from patchlight.tiling.slide import Slide

        try:
            with Slide(path, mpp=mpp, fallback_mpp=settings.slide_mpp) as slide:
                return Given(path, slide.mpp, settings.footprint_px)
        except SlideError as error:
            log.warning("%s is not used: %s", path, error)
    return Given(None, mpp or settings.slide_mpp, settings.footprint_px)


def _note_limits(features: FeatureSet) -> None:
    foreign = [file for file in features.files.values() if isinstance(file, ForeignFile)]
    if foreign:
        log.info("These features have no patchlight recipe, so their encoder cannot be verified.")
    for cause, slides in Counter(file.why_no_layout for file in foreign).items():
        if cause:
            log.warning("There are no heatmaps for %s: %s.", count(slides, "slide"), cause)
    if bare := sum(not (file.why_no_layout or file.given.slide) for file in foreign):
        log.info(
            "The heatmaps of %s show no tissue and are not shifted by a slide's bounds. Give the "
            "slides with --slide-folder.",
            count(bare, "slide"),
        )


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
