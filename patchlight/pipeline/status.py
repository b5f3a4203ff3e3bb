"""`status`: a folder's slides, counted."""

from collections.abc import Iterator
from dataclasses import replace

from patchlight.errors import InputError
from patchlight.features.feature_set import FeatureSet, folder_features, with_vectors
from patchlight.pipeline.arguments import AnyPath, as_path
from patchlight.pipeline.result import Result, summarise
from patchlight.pipeline.training.stored_result import damage
from patchlight.store.folder import OutputFolder, is_intact
from patchlight.store.metrics import read_metrics
from patchlight.store.replacement import finish_replacement
from patchlight.store.result import has_unrecorded_result, read_result, stored_predictions
from patchlight.text import count


def status(folder: AnyPath) -> Result:
    """Count an output folder's slides by status.

    Args:
        folder: An output folder.
    """
    finish_replacement(output := OutputFolder(as_path(folder)))
    if not output.is_ours():
        raise InputError(
            f"{output.root} is not an output folder with slides. Give what was given to --out of "
            "'tile', 'extract', 'train', 'run' or 'predict'."
        )
    outcomes = dict((features := folder_features(output)).outcomes)
    if (record := read_result(output)) and record.kind == "predict":
        waiting = (outcomes[slide] for slide in outcomes.keys() - stored_predictions(output).keys())
        outcomes |= {o.slide: o.with_status("pending") for o in waiting if o.status == "done"}
    result = summarise(output.root, outcomes.values(), read_metrics(output))
    notes = [f"{state}. Run its command again." for state in _states(output)]
    return replace(result, notes=[*notes, *_lacking_vectors(output, features)])


def _lacking_vectors(folder: OutputFolder, features: FeatureSet) -> Iterator[str]:
    for label in sorted(path.name for path in folder.vectors.glob("[!.]*/")):
        outcomes = with_vectors(features, folder, label).outcomes
        if lacking := [slide for slide in features.files if outcomes[slide].status != "done"]:
            first = f"{lacking[0]}: {outcomes[lacking[0]].reason}"
            yield f"vectors/{label} lacks {count(len(lacking), 'slide')}, such as {first}"


def _states(folder: OutputFolder) -> Iterator[str]:
    record, folds = read_result(folder), len(list(folder.checkpoints.glob("*.safetensors")))
    if has_unrecorded_result(folder):
        yield "The result's result.json is damaged or lost"
    elif record and record.kind == "train" and record.model is None:
        yield f"A training is unfinished, with {count(folds, 'fold')} done"
    elif record and record.kind == "train" and (problem := damage(folder)):
        yield problem
    elif record and not is_intact(folder.report):
        yield "The report is missing or damaged"
    if record and record.model and folder.checkpoints.exists():
        yield "The result that is to replace this one is unfinished, in checkpoints/"
