"""A model that was trained inside annotated regions predicts only inside such regions."""

from patchlight.errors import InputError
from patchlight.features.feature_set import FeatureSet
from patchlight.store.model_info import ModelInfo
from patchlight.store.settings import Settings
from patchlight.text import count, listing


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
