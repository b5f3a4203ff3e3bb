"""`tile` and `extract`."""

from typing import Any

from patchlight.pipeline.commands.arguments import (
    AnyPath,
    settings_for,
    slide_batch,
    stopping_on_disk_errors,
    writable_folder,
)
from patchlight.pipeline.commands.result import Result, summarise
from patchlight.pipeline.progress import Progress, silent
from patchlight.pipeline.settings import ExtractSettings, TileSettings


@stopping_on_disk_errors()
def tile(
    slides: AnyPath,
    *,
    out: AnyPath,
    labels: AnyPath | None = None,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Any,
) -> Result:
    """Draw each slide's tissue mask and patch grid, to review before encoding."""
    folder = writable_folder(out)
    resolved = settings_for(TileSettings, settings, config, folder)
    outcomes = slide_batch(slides, labels, folder, resolved, progress).tile()
    return summarise(folder.root, outcomes.values())


@stopping_on_disk_errors()
def extract(
    slides: AnyPath,
    *,
    out: AnyPath,
    labels: AnyPath | None = None,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Any,
) -> Result:
    """Store the features of each slide's tissue patches. Finished slides are skipped."""
    folder = writable_folder(out)
    resolved = settings_for(ExtractSettings, settings, config, folder)
    outcomes = slide_batch(slides, labels, folder, resolved, progress).extract()
    return summarise(folder.root, outcomes.values())
