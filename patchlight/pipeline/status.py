"""`status`: counting a folder's slides, and saying what is unfinished or damaged."""

from dataclasses import replace

from patchlight.errors import InputError
from patchlight.features.feature_set import FeatureSet, folder_features, with_vectors
from patchlight.pipeline.arguments import AnyPath, as_path
from patchlight.pipeline.result import Result, summarise
from patchlight.pipeline.training.stored_result import damage
from patchlight.store.folder import OutputFolder, is_intact
from patchlight.store.outcomes import Outcome
from patchlight.store.result import StoredResult, open_folder, open_result
from patchlight.text import count


def status(folder: AnyPath) -> Result:
    """Count an output folder's slides by status.

    Args:
        folder: An output folder.
    """
    output = open_folder(as_path(folder))
    if not output.is_ours():
        raise InputError(
            f"{output.root} is not an output folder with slides. Give what was given to --out of "
            "'tile', 'extract', 'train', 'run' or 'predict'."
        )
    features = folder_features(output)
    result = open_result(output)
    summary = summarise(output.root, _outcomes(result, features), result.metrics())
    notes = [f"{problem}. Run its command again." for problem in _problems(result)]
    return replace(summary, notes=notes + _missing_vectors(output, features))


def _outcomes(result: StoredResult, features: FeatureSet) -> list[Outcome]:
    """The slides' outcomes. In a `predict` folder, a slide is pending until it is predicted."""
    if result.kind != "predict":
        return list(features.outcomes.values())
    predictions = result.predictions()
    outcomes = []
    for slide, outcome in features.outcomes.items():
        is_waiting = outcome.status == "done" and slide not in predictions
        outcomes.append(outcome.with_status("pending") if is_waiting else outcome)
    return outcomes


def _problems(result: StoredResult) -> list[str]:
    problems = []
    problem = _problem_of_result(result)
    if problem:
        problems.append(problem)
    if result.model and result.folder.checkpoints.exists():
        problems.append("The result that is to replace this one is unfinished, in checkpoints/")
    return problems


def _problem_of_result(result: StoredResult) -> str:
    if result.is_record_lost():
        return "The result's result.json is damaged or lost"
    if result.kind == "train":
        if result.model is None:
            folds = list(result.folder.checkpoints.glob("*.safetensors"))
            return f"A training is unfinished, with {count(len(folds), 'fold')} done"
        problem = damage(result)
        if problem:
            return problem
    if result.record and not is_intact(result.folder.report):
        return "The report is missing or damaged"
    return ""


def _missing_vectors(folder: OutputFolder, features: FeatureSet) -> list[str]:
    """A note for each slide encoder that lacks the vectors of some slides."""
    notes = []
    for label in sorted(path.name for path in folder.vectors.glob("[!.]*/")):
        outcomes = with_vectors(features, folder, label).outcomes
        lacking = [slide for slide in features.files if outcomes[slide].status != "done"]
        if lacking:
            example = f"{lacking[0]}: {outcomes[lacking[0]].reason}"
            notes.append(f"vectors/{label} lacks {count(len(lacking), 'slide')}, such as {example}")
    return notes
