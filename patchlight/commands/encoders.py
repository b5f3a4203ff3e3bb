"""`encoders`: the presets, and downloading one."""

from dataclasses import dataclass

from patchlight.models.encoders.catalog import PRESETS
from patchlight.models.encoders.hub import cached_file
from patchlight.models.encoders.slide_catalog import SLIDE_PRESETS, SlideEncoderName
from patchlight.models.encoders.slide_source import find_makers_files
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
    """List the presets, after fetching the weights of any encoder named by `download`.

    A slide encoder is fetched with its patch encoder, and none of its code is run.
    """
    if download is not None and download.lower().partition("@")[0] in SLIDE_PRESETS:
        download = find_makers_files(SlideEncoderName.parse(download)).record.needs["encoder"]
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
            downloaded=cached_file(preset.repository, preset.files, preset.revision) is not None,
        )
        for preset in PRESETS.values()
    ]
