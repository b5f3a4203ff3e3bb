"""`encoders`: the presets, and downloading one."""

from dataclasses import dataclass

from patchlight.models.encoders.catalog import PRESETS
from patchlight.models.encoders.hub import WEIGHT_FILES, cached_file
from patchlight.models.encoders.weights import find_weights


@dataclass(frozen=True)
class Preset:
    """One named encoder. `tried` says whether patchlight has been run with its real weights."""

    name: str
    dimensions: int | None
    pathology: bool
    licence: str
    gated: bool
    tried: bool
    downloaded: bool


def encoders(*, download: str | None = None) -> list[Preset]:
    """List the presets, after fetching the weights of any encoder named by `download`."""
    if download is not None:
        find_weights(download)
    return [
        Preset(
            name=preset.name,
            dimensions=preset.dimensions,
            pathology=preset.pathology,
            licence=preset.licence,
            gated=preset.gated,
            tried=preset.tried,
            downloaded=cached_file(preset.repository, WEIGHT_FILES, preset.revision) is not None,
        )
        for preset in PRESETS.values()
    ]
