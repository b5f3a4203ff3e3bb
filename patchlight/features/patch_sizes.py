"""The physical size of other tools' patches, which must be one size in a cohort and its model."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from statistics import median_low

from patchlight.cautions import CautionKind
from patchlight.errors import InputError
from patchlight.features.feature_set import FeatureSet
from patchlight.features.foreign import ForeignFile
from patchlight.store.recipe import Origin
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
