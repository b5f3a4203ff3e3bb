"""`view`."""

import logging
from pathlib import Path

from patchlight.pipeline.commands.arguments import AnyPath, as_path
from patchlight.pipeline.folder import OutputFolder
from patchlight.pipeline.report.server import Site, Viewer
from patchlight.pipeline.results.record import require_result
from patchlight.pipeline.results.slide_files import located_outcomes
from patchlight.pipeline.text import count

log = logging.getLogger(__name__)


def view(folder: AnyPath, *, port: int = 0, slide_folder: AnyPath | None = None) -> Viewer:
    """Serve a folder's heatmaps over the slides at full resolution. Port 0 takes a free one."""
    output = OutputFolder(as_path(folder))
    _, info = require_result(output.root)
    outcomes = located_outcomes(output, as_path(slide_folder) if slide_folder else None)
    scored = (outcomes[name] for name in output.scored_slides() if name in outcomes)
    if missing := sum(not Path(one.path).is_file() for one in scored):
        log.warning(
            "The files of %s are not found, so those show only their overview. Say where they are "
            "with --slide-folder.",
            count(missing, "slide"),
        )
    return Viewer(Site(output, info, outcomes), port)
