"""`status`: counting a folder's slides, and saying what is unfinished or damaged."""

import json
import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name

from patchlight.errors import InputError
from patchlight.features.feature_set import FeatureSet, folder_features, with_vectors
from patchlight.file_index import file_index
from patchlight.pipeline.arguments import AnyPath, as_path
from patchlight.pipeline.result import Result, summarise
from patchlight.pipeline.training.stored_result import damage
from patchlight.store.folder import OutputFolder, is_intact
from patchlight.store.model_info import find_model
from patchlight.store.outcomes import Outcome
from patchlight.store.result import StoredResult, open_folder, open_result
from patchlight.text import count

log = logging.getLogger(__name__)

# The core imports no add-on, so it knows this function only by its name.
_EXPLORATION_STATUS = "patchlight.addons.explore.status:exploration_status"
# A slide that several runs of a benchmark share is counted once, with its worst status.
_BEST_FIRST = ("done", "excluded", "no_tissue", "pending", "failed")


def status(folder: AnyPath) -> Result:
    """Show what is done, unfinished or damaged in an output folder.

    Args:
        folder: An output folder.
    """
    output = open_folder(as_path(folder))
    if not output.root.exists():
        raise InputError(f"{output.root} does not exist. Give what was given to a command's --out.")
    # Several commands may have written into one folder. Each finder knows one command's files.
    findings = [
        _benchmark_status(output),
        _slides_status(output),
        _calibration_status(output),
        resolve_name(_EXPLORATION_STATUS)(output.root),
        _comparison_status(output),
    ]
    found = [finding for finding in findings if finding is not None]
    if not found:
        raise InputError(
            f"{output.root} is not an output folder. Give what was given to a command's --out."
        )
    notes = [note for finding in found for note in finding.notes]
    if not notes and not any(found[0].counts.values()):
        log.info("%s has no slides to count. Nothing in it is unfinished or damaged.", output.root)
    return replace(found[0], notes=notes)


def damaged_files(command: str, paths: Iterable[Path]) -> list[str]:
    """A note for each of a command's pages, records and tables that is missing or cut short."""
    return [
        f"{path.name} is missing or damaged. Run '{command}' again."
        for path in paths
        if not _is_complete(path)
    ]


def _is_complete(path: Path) -> bool:
    if path.suffix == ".html":
        return is_intact(path)
    try:
        text = path.read_text("utf-8")
        if path.suffix == ".json":
            json.loads(text)
            return True
    except (FileNotFoundError, ValueError):
        return False
    return text.endswith("\n")


def _slides_status(folder: OutputFolder) -> Result | None:
    """The status of a folder of `tile`, `extract`, `train`, `run` or `predict`."""
    if not folder.is_ours():
        return None
    outcomes, notes = _outcomes_and_notes(folder)
    return replace(summarise(folder.root, outcomes, open_result(folder).metrics()), notes=notes)


def _outcomes_and_notes(folder: OutputFolder) -> tuple[list[Outcome], list[str]]:
    with file_index(folder.root, save=False):
        features = folder_features(folder)
        result = open_result(folder)
        notes = [f"{problem}. Run its command again." for problem in _problems(result)]
        notes += _waiting_for_encoder(features) + _missing_vectors(folder, features)
        return _outcomes(result, features), notes


def _waiting_for_encoder(features: FeatureSet) -> list[str]:
    """A note that counts the slides which `tile` has left pending."""
    pending = [outcome for outcome in features.outcomes.values() if outcome.status == "pending"]
    tiled = [outcome for outcome in pending if outcome.patches and not outcome.reason]
    if not tiled:
        return []
    slides = count(len(tiled), "pending slide")
    return [f"Tiled and waiting to be encoded: {slides}. 'extract' or 'run' encodes such slides."]


def _calibration_status(folder: OutputFolder) -> Result | None:
    """The status of a folder of `calibrate`. It has slides only if it extracted their features."""
    extracted = OutputFolder(folder.root / "calibration")
    if folder.is_ours() or not (extracted.is_ours() or folder.model.is_dir()):
        return None
    outcomes, notes = _outcomes_and_notes(extracted) if extracted.is_ours() else ([], [])
    if not folder.model.exists():
        notes.append("The calibration is unfinished, and has no model. Run 'calibrate' again.")
    elif not _is_model_intact(folder.model):
        notes.append("The model is damaged. Move model/ away, and run its command again.")
    return replace(summarise(folder.root, outcomes), notes=notes)


def _is_model_intact(model: Path) -> bool:
    try:
        _, info = find_model(model)
        info.read_weights(model)
    except InputError:
        return False
    return True


def _comparison_status(folder: OutputFolder) -> Result | None:
    files = [folder.root / "compare.html", folder.root / "compare.json"]
    if not any(path.exists() for path in files):
        return None
    return replace(summarise(folder.root, ()), notes=damaged_files("compare", files))


def _benchmark_status(folder: OutputFolder) -> Result | None:
    """The status of a folder of `benchmark`, whose trainings are output folders under runs/."""
    table = folder.root / "benchmark.csv"
    runs = _output_folders_in(folder.root / "runs")
    if folder.outcomes.is_dir() or not (runs or table.exists()):
        return None
    outcomes = []
    notes = []
    for run in runs:
        run_outcomes, run_notes = _outcomes_and_notes(run)
        outcomes += run_outcomes
        notes += [f"{run.root.relative_to(folder.root).as_posix()}: {note}" for note in run_notes]
    if table.exists():
        notes += damaged_files("benchmark", [table, table.with_suffix(".html")])
    else:
        notes.append(f"The benchmark is unfinished, with {count(len(runs), 'run')} begun.")
    outcomes.sort(key=lambda outcome: _BEST_FIRST.index(outcome.status))
    worst = {outcome.slide: outcome for outcome in outcomes}
    return replace(summarise(folder.root, worst.values()), notes=notes)


def _output_folders_in(parent: Path) -> list[OutputFolder]:
    """The output folders under a folder, at any depth."""
    found = []
    for path in sorted(parent.glob("[!.]*/")):
        folder = open_folder(path)
        found += [folder] if folder.is_ours() else _output_folders_in(path)
    return found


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
