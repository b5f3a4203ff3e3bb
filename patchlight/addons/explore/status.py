"""What `status` says of a folder into which `explore` or `similar` has written."""

from dataclasses import replace
from pathlib import Path

from patchlight.addons.explore.records import Exploration, ExplorationFolder
from patchlight.pipeline.result import Result, summarise
from patchlight.pipeline.status import damaged_files
from patchlight.store.outcomes import Outcome
from patchlight.store.records import load_record

_FAILED = "Its features could not be used. Run 'patchlight status' on the features' folder."


def exploration_status(root: Path) -> Result | None:
    """The slides of an exploration and its damaged files, or None if the folder holds neither."""
    folder = ExplorationFolder(root)
    has_exploration = folder.exploration.exists() or folder.explore_page.exists()
    has_search = any(path.exists() for path in folder.similar_files)
    if not (has_exploration or has_search):
        return None

    notes = damaged_files("similar", folder.similar_files) if has_search else []
    found = load_record(Exploration, folder.exploration)
    if has_exploration:
        notes += damaged_files("explore", [folder.explore_page, folder.exploration])
    if found is None:
        return replace(summarise(root, ()), notes=notes)

    statuses = {each.slide: "done" for each in found.slides} | found.left_out
    outcomes = [
        Outcome.model_validate({"slide": slide, "path": "", "status": status, "reason": _FAILED})
        for slide, status in statuses.items()
    ]
    return replace(summarise(root, outcomes), metrics={"cautions": found.cautions}, notes=notes)
