"""`view`: a result over its slides, in a browser."""

import logging
from pathlib import Path

from patchlight.commands.arguments import as_path
from patchlight.commands.keywords import AnyPath
from patchlight.pipeline.prediction.slide_files import located_outcomes
from patchlight.report.page import write_report
from patchlight.store.folder import OutputFolder
from patchlight.store.result import require_result
from patchlight.store.reviews import ReadersWork
from patchlight.text import count
from patchlight.viewer.server import Viewer
from patchlight.viewer.site import Site

log = logging.getLogger(__name__)


def view(folder: AnyPath, *, port: int = 0, slide_folder: AnyPath | None = None) -> Viewer:
    """Serve a folder's heatmaps over the slides at full resolution, for review.

    Port 0 takes a free one.
    """
    output = OutputFolder(as_path(folder))
    require_result(output.root)
    outcomes = located_outcomes(output, as_path(slide_folder) if slide_folder else None)
    scored = (outcomes[name] for name in output.scored_slides() if name in outcomes)
    if missing := sum(not Path(outcome.path).is_file() for outcome in scored):
        log.warning(
            "The files of %s are not found, so those show only their overview. Say where they are "
            "with --slide-folder.",
            count(missing, "slide"),
        )
    for caution in ReadersWork.read(output).left_out():
        log.warning("%s", caution)
    return Viewer(Site(output, outcomes, write_report), port)
