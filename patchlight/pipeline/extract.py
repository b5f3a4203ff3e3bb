"""`tile` and `extract`: from slides to tissue masks and patch grids, and on to features."""

from typing import Any

from patchlight.concurrency import Progress, silent
from patchlight.file_index import file_index
from patchlight.pipeline.arguments import (
    AnyPath,
    AnyTable,
    require_named_encoder,
    require_table,
    settings_for,
    slide_batch,
    stopping_on_disk_errors,
    takes_settings,
    writable_folder,
)
from patchlight.pipeline.result import Result, summarise
from patchlight.report.masks import write_contact_sheet


@stopping_on_disk_errors()
@takes_settings
def tile(
    slides: AnyPath,
    *,
    out: AnyPath,
    labels: AnyTable | None = None,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Any,
) -> Result:
    """Draw tissue masks and patch grids, to review before encoding.

    Args:
        slides: A slide, a folder of slides, or a table of their paths.
        out: The output folder.
        labels: A table with the column slide, and any of patient, label, mpp and exclude.
        config: A YAML file of settings. A setting that is given directly overrides the file.
    """
    folder = writable_folder(out)
    require_table(labels, settings)
    resolved = settings_for("tile", settings, config, folder)
    with file_index(folder.root):
        outcomes = slide_batch(slides, labels, folder, resolved, progress).tile()
        write_contact_sheet(folder)
    return summarise(folder.root, outcomes.values())


@stopping_on_disk_errors()
@takes_settings
def extract(
    slides: AnyPath,
    *,
    out: AnyPath,
    labels: AnyTable | None = None,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Any,
) -> Result:
    """Cut slides into patches, and store the patches' features.

    Finished slides are skipped.

    Args:
        slides: A slide, a folder of slides, or a table of their paths.
        out: The output folder.
        labels: A table with the column slide, and any of patient, label, mpp and exclude.
        config: A YAML file of settings. A setting that is given directly overrides the file.
    """
    folder = writable_folder(out)
    require_table(labels, settings)
    resolved = settings_for("extract", settings, config, folder)
    require_named_encoder(resolved, settings, config)
    with file_index(folder.root):
        outcomes = slide_batch(slides, labels, folder, resolved, progress).extract()
    return summarise(folder.root, outcomes.values())
