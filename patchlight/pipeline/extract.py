"""`tile` and `extract`."""

from typing import Unpack

from patchlight.concurrency import Progress, silent
from patchlight.pipeline.arguments import (
    require_named_encoder,
    require_table,
    settings_for,
    slide_batch,
    stopping_on_disk_errors,
    writable_folder,
)
from patchlight.pipeline.keywords import AnyPath, AnyTable, ExtractKeywords, TileKeywords
from patchlight.pipeline.result import Result, summarise
from patchlight.report.masks import write_contact_sheet


@stopping_on_disk_errors()
def tile(
    slides: AnyPath,
    *,
    out: AnyPath,
    labels: AnyTable | None = None,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Unpack[TileKeywords],
) -> Result:
    """Draw each slide's tissue mask and patch grid, to review before encoding."""
    folder = writable_folder(out)
    require_table(labels, settings)
    resolved = settings_for(TileKeywords, settings, config, folder)
    outcomes = slide_batch(slides, labels, folder, resolved, progress).tile()
    write_contact_sheet(folder)
    return summarise(folder.root, outcomes.values())


@stopping_on_disk_errors()
def extract(
    slides: AnyPath,
    *,
    out: AnyPath,
    labels: AnyTable | None = None,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Unpack[ExtractKeywords],
) -> Result:
    """Store the features of each slide's tissue patches. Finished slides are skipped."""
    folder = writable_folder(out)
    require_table(labels, settings)
    resolved = settings_for(ExtractKeywords, settings, config, folder)
    require_named_encoder(resolved, settings, config)
    outcomes = slide_batch(slides, labels, folder, resolved, progress).extract()
    return summarise(folder.root, outcomes.values())
