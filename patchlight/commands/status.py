"""`status`: a folder's slides, counted."""

from patchlight.commands.arguments import as_path
from patchlight.commands.keywords import AnyPath
from patchlight.commands.result import Result, summarise
from patchlight.errors import InputError
from patchlight.features.feature_set import folder_features
from patchlight.store.folder import OutputFolder
from patchlight.store.migration import stored_predictions
from patchlight.store.result import read_metrics, read_result


def status(folder: AnyPath) -> Result:
    """Count an output folder's slides by status, from the files themselves. Writes nothing."""
    output = OutputFolder(as_path(folder))
    if not output.is_ours():
        raise InputError(f"{output.root} is not an output folder. Give what was given to --out.")
    outcomes = dict(folder_features(output).outcomes)
    if (held := read_result(output)) and held.kind == "predict":
        waiting = (outcomes[slide] for slide in outcomes.keys() - stored_predictions(output).keys())
        outcomes |= {o.slide: o.with_status("pending") for o in waiting if o.status == "done"}
    return summarise(output.root, outcomes.values(), read_metrics(output))
