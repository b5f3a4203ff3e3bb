"""Which of a slide's heatmaps are missing or stale. This imports no code that draws."""

from collections.abc import Collection
from dataclasses import asdict

from patchlight.features.foreign import ForeignFile
from patchlight.features.stored import StoredFeatures
from patchlight.store.folder import DRAWN, OutputFolder, is_intact
from patchlight.store.model_info import ModelInfo
from patchlight.store.records import digest
from patchlight.store.scores import stored_ids


def heatmap_digest(file: StoredFeatures, positive: str | None) -> str:
    """Identifies all that a slide's heatmaps depend on, besides the model."""
    geometry = asdict(file.given) if isinstance(file, ForeignFile) else {}
    if "slide" in geometry:
        # It matters whether the slide's file was given, but not where the file is.
        geometry["slide"] = bool(geometry["slide"])
    return digest(file.content_id, positive, list(geometry.values()))


def lacks_heatmaps(
    folder: OutputFolder,
    slide: str,
    file: StoredFeatures,
    info: ModelInfo,
    positive: str | None,
    *,
    drawn: bool,
) -> bool:
    """Whether this model's patch scores of the slide are missing or, with `drawn`, a picture."""
    if file.why_no_layout or not info.has_maps:
        return False
    if stored_ids(folder.scores(slide)) != (info.model_id, heatmap_digest(file, positive)):
        return True
    return drawn and not all(is_intact(folder.heatmap(slide, suffix)) for suffix in DRAWN)


def remove_heatmaps(folder: OutputFolder, slide: str) -> None:
    for path in (folder.scores(slide), *folder.made_from_scores(slide)):
        path.unlink(missing_ok=True)


def remove_stale_heatmaps(folder: OutputFolder, model_id: str, spare: Collection[str]) -> None:
    """Remove other models' heatmaps, except in `spare`, which another shard may be drawing now."""
    for slide in folder.scored_slides():
        if slide in spare:
            continue
        ids = stored_ids(folder.scores(slide))
        if ids is None:
            continue
        stored_model_id, _ = ids
        if stored_model_id != model_id:
            remove_heatmaps(folder, slide)
