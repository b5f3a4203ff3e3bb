"""Linking stored features to their slide files and scales, and requiring one patch size."""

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
    SlideFeatures,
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
from patchlight.store.result import open_result
from patchlight.text import count, listing

log = logging.getLogger(__name__)

# Scanners' 40x runs from about 0.22 to 0.28 µm per pixel. Another objective is a factor of two.
SAME_SIZE_RATIO = 1.3
_CHECK_SCALE = "If that is not so, correct the 'mpp' column, --slide-mpp or --footprint-px."

_GONE = "Its features are no longer at {}. Put them back, or run the folder's command again."


def with_geometry(
    features: FeatureSet, labels: Labels | None, settings: Settings, model: Origin | None = None
) -> FeatureSet:
    """`located_features` for training, or for a `model`. Patches of another size are refused."""
    located = located_features(features, labels, settings)
    used = labels.labelled(located.files) if labels and model is None else located.files
    located = with_one_size(located, used, model)
    _log_limits(located)
    return located


def located_features(features: FeatureSet, labels: Labels | None, settings: Settings) -> FeatureSet:
    """Add each slide's file and scale to its features, and apply the label table's exclusions."""
    slides = moved_slides(features.outcomes, settings.slide_folder) if settings.slide_folder else {}
    rows = labels.rows if labels else {}

    def locate(name: str) -> SlideFeatures:
        outcome = features.outcomes[name]
        file = features.files.get(name)
        row = rows.get(name)
        if name in slides:
            outcome = outcome.model_copy(update={"path": printable(slides[name])})
        if row:
            if row.exclude:
                return outcome.with_status("excluded", "The label table excludes it."), None
            set_aside = features.set_aside.get(name)
            if isinstance(set_aside, FeatureFile):  # An earlier table excluded the slide.
                file = set_aside
                outcome = finished(outcome, file)
            if _is_outdated_by(row, outcome, file):
                reason = "Its 'mpp' or 'exclude' cell has changed."
                return outcome.with_status("pending", reason), None
        if isinstance(file, ForeignFile):
            given = _given_geometry(file, slides.get(name), row.mpp if row else None, settings)
            return outcome.model_copy(update={"mpp": given.mpp}), replace(file, given=given)
        return outcome, file

    located = FeatureSet.of(locate(name) for name in features.outcomes)
    absent = [name for name in located.files if name not in slides]
    if settings.slide_folder and absent:
        log.warning("--slide-folder lacks %s: %s.", count(len(absent), "slide"), listing(absent))
    return located


def relocated(features: FeatureSet, labels: Labels | None, settings: Settings) -> FeatureSet:
    """`located_features`, but a file keeps each part of its geometry that is not given again."""
    located = located_features(features, labels, settings)

    def merge(slide: str) -> SlideFeatures:
        outcome = located.outcomes[slide]
        new = located.files.get(slide)
        old = features.files.get(slide)
        if not (isinstance(new, ForeignFile) and isinstance(old, ForeignFile)):
            return outcome, new
        given = Given(
            slide=new.given.slide or old.given.slide,
            mpp=new.given.mpp or old.given.mpp,
            footprint_px=new.given.footprint_px or old.given.footprint_px,
        )
        return outcome.model_copy(update={"mpp": given.mpp}), replace(new, given=given)

    return FeatureSet.of(merge(slide) for slide in located.outcomes)


def moved_slides(outcomes: Mapping[str, Outcome], slide_folder: Path) -> dict[str, Path]:
    """The file of each of these slides that is found in a folder. Other files are ignored."""
    candidates = slides_by_name(slide_folder)
    found = {}
    for name, outcome in outcomes.items():
        if name in candidates:
            fingerprint = outcome.inputs.fingerprint if outcome.inputs else None
            found[name] = find_again(name, candidates[name], fingerprint)
    return found


def _is_outdated_by(row: LabelRow, outcome: Outcome, file: StoredFeatures | None) -> bool:
    """Whether a slide that this row includes must be extracted again."""
    has_other_scale = isinstance(file, FeatureFile) and row.mpp not in (None, file.info.slide_mpp)
    return has_other_scale or outcome.status == "excluded"


def _given_geometry(
    file: ForeignFile, path: Path | None, mpp: float | None, settings: Settings
) -> Given:
    """The slide's file if it can be opened, its scale, and the patch size from the settings."""
    fallback_mpp = file.stated.slide_mpp or settings.slide_mpp
    if path is not None:
        from patchlight.tiling.slide import Slide

        try:
            with Slide(path, mpp=mpp, fallback_mpp=fallback_mpp) as slide:
                return Given(path, slide.mpp, settings.footprint_px)
        except SlideError as error:
            log.warning("%s is not used: %s", path, error)
    return Given(None, mpp or fallback_mpp, settings.footprint_px)


def _log_limits(features: FeatureSet) -> None:
    foreign = [file for file in features.files.values() if isinstance(file, ForeignFile)]
    if foreign:
        log.info("These features have no patchlight recipe, so their encoder cannot be verified.")
    for cause, slides in Counter(file.why_no_layout for file in foreign).items():
        if cause:
            log.warning("There are no heatmaps for %s: %s.", count(slides, "slide"), cause)
    without_slide = [file for file in foreign if not file.why_no_layout and not file.given.slide]
    if without_slide:
        log.info(
            "The heatmaps of %s show no tissue and are not shifted by a slide's bounds. Give the "
            "slides with --slide-folder.",
            count(len(without_slide), "slide"),
        )


def features_behind(source: Path) -> FeatureSet:
    """`find_features`, but a result folder gives the features and geometry that it used."""
    folder = OutputFolder(source)
    has_no_own_features = folder.is_ours() and not folder.features.is_dir()
    outcomes = read_outcomes(folder) if has_no_own_features else {}
    slide_encoder = _slide_encoder(folder)
    external = [
        outcome
        for outcome in outcomes.values()
        if outcome.features_from and outcome.status == "done"
    ]
    if not external:
        return with_vectors(find_features(source), folder, vectors_label(slide_encoder))
    files = reopened_features(folder, external, slide_encoder).files
    if not files:
        raise InputError(f"{source} keeps no features. {_GONE.format(external[0].features_from)}")
    footprint_px = resolve_settings({}, folder=folder).footprint_px

    def restore(outcome: Outcome) -> SlideFeatures:
        file = files.get(outcome.slide)
        if isinstance(file, ForeignFile):
            slide = Path(outcome.path) if Path(outcome.path).is_file() else None
            return outcome, replace(file, given=Given(slide, outcome.mpp, footprint_px))
        if file is None and outcome.status == "done":
            return outcome.with_status("failed", _GONE.format(outcome.features_from)), None
        return outcome, file

    return FeatureSet.of(restore(outcome) for outcome in outcomes.values())


def _slide_encoder(folder: OutputFolder) -> str | None:
    """The slide encoder whose vectors the folder's model reads in place of patch features."""
    model = open_result(folder).model if folder.is_ours() else None
    if model is None:
        return None
    recipe = model.origin.recipe
    if recipe is None or recipe.slide_encoder is None:
        return None
    return recipe.slide_encoder.name


def with_one_size(features: FeatureSet, used: Collection[str], model: Origin | None) -> FeatureSet:
    """Give other tools' features one patch size: the model's, or the median of the `used` slides.

    Sizes that differ by more than scanners do are refused.
    """
    foreign = {
        slide: file for slide, file in features.files.items() if isinstance(file, ForeignFile)
    }
    sizes = {}
    of_unknown_size = []
    for slide, file in foreign.items():
        if slide not in used:
            continue
        if file.side_um:
            sizes[slide] = file.side_um
        else:
            of_unknown_size.append(file)
    _warn_of_unknown_sizes(of_unknown_size)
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
            f"These features are of patches of mixed physical size: {_describe_sizes(small)}, and "
            f"{_describe_sizes(large)}. A model would learn the scale in place of the tissue. "
            "Extract them again at one size in microns, as 'patchlight extract' does, or exclude "
            f"the slides of one size in the table. {_CHECK_SCALE}"
        )


def _require_models_size(sizes: Mapping[str, float], side_um: float) -> None:
    other = {slide: size for slide, size in sizes.items() if _differ(size, side_um)}
    if other:
        raise InputError(
            f"The model was trained on patches of {side_um:.0f} µm, and these features are of "
            f"another physical size: {_describe_sizes(other)}. Extract them again at the model's "
            f"size, or exclude those slides in the table. {_CHECK_SCALE}"
        )


def _describe_sizes(sizes: Mapping[str, float]) -> str:
    low, high = round(min(sizes.values())), round(max(sizes.values()))
    span = f"{low}" if low == high else f"{low} to {high}"
    return f"{span} µm in {count(len(sizes), 'slide')} ({listing(sizes, 3)})"


def _warn_of_unknown_sizes(files: Collection[ForeignFile]) -> None:
    scales = [file.given.mpp for file in files if file.given.mpp]
    if scales and _differ(min(scales), max(scales)):
        log.warning("%s", CautionKind.UNKNOWN_PATCH_SIZES(finest=min(scales), coarsest=max(scales)))
