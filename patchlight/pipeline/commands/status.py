"""`status`."""

from patchlight.errors import InputError
from patchlight.pipeline.commands.arguments import AnyPath, as_path
from patchlight.pipeline.commands.result import Result, summarise
from patchlight.pipeline.features.source import folder_features
from patchlight.pipeline.folder import OutputFolder
from patchlight.pipeline.results.levels import read_metrics
from patchlight.pipeline.results.record import read_result


def status(folder: AnyPath) -> Result:
    """Count an output folder's slides by status, from the files themselves. Writes nothing."""
    output = OutputFolder(as_path(folder))
    if not output.is_ours():
        raise InputError(f"{output.root} is not an output folder. Give what was given to --out.")
    outcomes = list(folder_features(output).outcomes.values())
    if (held := read_result(output)) and held.kind == "predict" and held.model:
        for index, one in enumerate(outcomes):
            is_scored = one.prediction and one.prediction.model_id == held.model.model_id
            if one.status == "done" and not is_scored:
                outcomes[index] = one.as_("pending")
    return summarise(output.root, outcomes, read_metrics(output))
