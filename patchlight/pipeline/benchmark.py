"""`benchmark`: several models, encoders and seeds on the same folds, in one table.

It plans the runs, and leaves all training and statistics to `train`, `evaluate` and `compare`.
"""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from patchlight.cohort.cohort import Cohort
from patchlight.cohort.slide_files import find_annotations
from patchlight.concurrency import Progress, available_cpus, free_memory, silent
from patchlight.devices import resolve_devices
from patchlight.errors import InputError, PatchlightError, StoppedError
from patchlight.features.feature_set import FeatureSet, split_source
from patchlight.file_index import file_index
from patchlight.models.catalog import DEFAULT_MODEL, MODELS, find_record
from patchlight.models.tuning import TUNABLE
from patchlight.pipeline.arguments import (
    AnyPath,
    AnyTable,
    as_path,
    settings_for,
    stopping_on_disk_errors,
    takes_settings,
)
from patchlight.pipeline.compare import comparison_of, distinct_names
from patchlight.pipeline.evaluate import evaluate, refuse_annotation_options
from patchlight.pipeline.evaluation.receipts import (
    Receipt,
    files_digest,
    is_unchanged,
    state_of,
    study_digest,
)
from patchlight.pipeline.result import Result
from patchlight.pipeline.train import TrainingJob, read_request
from patchlight.pipeline.training.parallel import on_each_device
from patchlight.pipeline.training.request import Request, suits_task
from patchlight.report.benchmark import Benchmark, Run, RunResult, write_benchmark
from patchlight.settings import Settings
from patchlight.store.config import as_inherited, is_given, resolve_settings
from patchlight.store.folder import OutputFolder, check_writable, file_name
from patchlight.store.metrics import Difference, PatchMetrics, read_metrics
from patchlight.store.records import Record, digest, load_record
from patchlight.store.result import FinishedResult, open_result
from patchlight.tasks.base import Task
from patchlight.tasks.catalog import read_task
from patchlight.text import count, listing
from patchlight.tiling.label_masks import read_regions

if TYPE_CHECKING:
    from patchlight.features.bag_store import BagStore

log = logging.getLogger(__name__)

# A process that trains needs about this much memory beside its copy of the features.
PROCESS_BYTES = 2**30
# Runs are trained side by side only while they fit in this share of the free memory.
MEMORY_SHARE = 0.5
# If none of this many slides' annotations can be read, the others are taken to fail too.
TRIED_ANNOTATIONS = 5
# These settings are the benchmark's own, or are for scoring. No run is trained with them.
_NOT_FOR_TRAINING = ("seeds", "annotation_class", "annotation_value")


@stopping_on_disk_errors()
@takes_settings
def benchmark(
    *features: AnyPath,
    labels: AnyTable,
    out: AnyPath,
    model: Sequence[str] = (),
    annotations: AnyPath | None = None,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Any,
) -> Result:
    """Compare models and encoders on the same folds, in a table for a paper.

    Args:
        features: One or more output folders, or folders of feature files: one for each encoder.
        labels: A CSV, TSV or Excel table with the columns slide, patient and label.
        out: The output folder.
        model: A model, as for train. Repeat it for several. The others are compared with the
            first. By default conjunctive, abmil, clam, dsmil and transmil.
        annotations: A folder of outlines or masks, named like the slides, to score heatmaps with.
            No model is trained on them.
        config: A YAML file of settings. A setting that is given directly overrides the file.
    """
    root = as_path(out)
    resolved = settings_for("benchmark", settings, config)
    _check_folder(root)
    given = {name: value for name, value in settings.items() if name not in _NOT_FOR_TRAINING}
    with file_index(root):
        studies = {}
        for name, path in _named_sources(features).items():
            home = OutputFolder(root / "runs" / file_name(name))
            studies[name] = read_request(path, labels, home, given, config)
        studies = _on_shared_slides(studies)
        request, stored = next(iter(studies.values()))
        task = read_task(request.labels, stored.files, request.settings)
        truth = _truth(annotations, labels, resolved, task)
        jobs = _jobs(studies, _models(model, resolved, task), truth, resolved)
        due = [job for job in jobs if not is_unchanged(job.request.folder, job.inputs_digest)]
        _check_runs(due)
        log.info(
            "%s: %s on %s, with %s.",
            count(len(jobs), "run"),
            listing(dict.fromkeys(job.run.model for job in jobs), 20),
            listing(studies, 20),
            count(resolved.seeds, "seed"),
        )
        _note_other_runs(root, jobs)
        results = _with_differences(jobs, _run_all(jobs, due, resolved, progress), resolved)
    table = write_benchmark(root, Benchmark(task, results))
    failed = {str(result.run): result.failure for result in results if result.failure}
    return Result(root, {"done": len(results) - len(failed), "failed": len(failed)}, failed, table)


@dataclass(frozen=True)
class _Truth:
    """The annotations that heatmaps are scored against. `files_digest` changes with any of them."""

    labels: AnyTable
    annotations: Path
    files: Mapping[str, Path]
    options: dict[str, Any]
    files_digest: str


@dataclass(frozen=True)
class _Job:
    """A run's work. All runs on the same features share their `study_digest`."""

    run: Run
    request: Request
    features: FeatureSet
    study_digest: str
    truth: _Truth | None

    @property
    def inputs_digest(self) -> str:
        settings = self.request.settings.model_dump(mode="json", exclude={"workers", "device"})
        return digest(self.study_digest, settings, self.truth and self.truth.files_digest)


# The bags that this process read last, by their study and whether they have positions.
_last_bags: dict[tuple[str, bool], "BagStore"] = {}


@dataclass(frozen=True)
class _SharedBagsTraining(TrainingJob):
    """A training that takes over the bags of the run before it, if they are the same."""

    study_digest: str

    def read_bags(self, features: FeatureSet, cohort: Cohort, devices: list[str]) -> "BagStore":
        key = (self.study_digest, self.request.settings.needs_positions)
        if key not in _last_bags:
            _last_bags.clear()  # First, so that the next bags have the memory.
            _last_bags[key] = super().read_bags(features, cohort, devices)
        return _last_bags[key]


class _Localisation(Record):
    """A run's localisation.json, which saves scoring the same heatmaps again."""

    format_version: int = 4
    inputs_digest: str
    patch: PatchMetrics


def _check_folder(root: Path) -> None:
    check_writable(root)
    if OutputFolder(root).is_ours():
        raise InputError(f"{root} is another command's output folder. Choose another with --out.")
    taken = sorted(root.glob("benchmark.*"))
    if taken and not (root / "runs").is_dir():
        raise InputError(
            f"{root} holds {taken[0].name}, which is of no benchmark here and would be replaced. "
            "Choose another folder with --out."
        )


def _named_sources(features: Sequence[AnyPath]) -> dict[str, Path]:
    """Each folder of features, by its name in the table."""
    paths = [as_path(path) for path in features]
    places = []
    for path in paths:
        home, slide_encoder = split_source(path)
        places.append(path.resolve() if slide_encoder else home.resolve())
    if not paths or len(set(places)) < len(places):
        raise InputError("Give one or more different folders of features.")
    return dict(zip(distinct_names(places), paths, strict=True))


def _on_shared_slides(
    studies: Mapping[str, tuple[Request, FeatureSet]],
) -> dict[str, tuple[Request, FeatureSet]]:
    """The studies without any labelled slide that one of them lacks, so that their folds agree."""
    usable = {
        name: set(request.labels.labelled(stored.files))
        for name, (request, stored) in studies.items()
    }
    anywhere = set().union(*usable.values())
    reasons: dict[str, str] = {}
    for name, slides in usable.items():
        lacking = sorted(anywhere - slides)
        if lacking:
            log.warning(
                "%s has no features of %s, which every run therefore leaves out: %s.",
                name,
                count(len(lacking), "slide"),
                listing(lacking),
            )
        reasons |= dict.fromkeys(lacking, f"The benchmark has no features of it in {name}.")
    if anywhere and len(reasons) == len(anywhere):
        raise InputError(
            f"No labelled slide has features in all of {listing(studies)}. Give features of the "
            "same slides, under the same names."
        )
    shared = {}
    for name, (request, stored) in studies.items():
        own = {slide: reason for slide, reason in reasons.items() if slide in stored.files}
        shared[name] = (request, stored.with_failures(own))
    return shared


def _truth(
    annotations: AnyPath | None,
    labels: AnyTable,
    settings: Settings,
    task: Task,
) -> _Truth | None:
    """The annotations, if there are any."""
    folder = as_path(annotations) if annotations else settings.annotations
    if folder is None:
        refuse_annotation_options(settings)
        return None
    if task.positive is None:
        raise InputError(f"Say with --positive which of {listing(task.outputs)} is annotated.")
    files = find_annotations(folder, bool(settings.annotation_value))
    options = settings.model_dump(include={"annotation_class", "annotation_value"})
    return _Truth(labels, folder, files, options, digest(files_digest(files.values()), options))


def _check_truth(truth: _Truth, name: str, stored: FeatureSet) -> None:
    """Refuse annotations that cannot be laid over these features' patches, before any training."""
    slides = [slide for slide in stored.files if slide in truth.files]
    if not slides:
        raise InputError(
            f"No file in {truth.annotations} is named after a slide. Call each SLIDE.geojson, "
            "SLIDE.xml or SLIDE.png."
        )
    if stored.origin().vectors != "for each patch":
        return  # A slide encoder's row has no heatmaps, and may still stand beside the others.
    problems = []
    for slide in slides[:TRIED_ANNOTATIONS]:
        file = stored.files[slide]
        try:
            if file.why_no_layout:
                raise InputError(f"It has no heatmaps, as {file.why_no_layout}.")
            read_regions(
                truth.files[slide], truth.options["annotation_value"], file.overview().canvas
            )
        except PatchlightError as error:
            problems.append(error)
        else:
            return
    raise InputError(f"{name} cannot be scored against --annotations. {problems[0]}")


def _models(given: Sequence[str], settings: Settings, task: Task) -> list[str]:
    if given:
        return resolve_settings({"model": given}).model.split(",")
    if is_given(settings, "model"):
        return settings.model.split(",")
    baselines = [name for name, record in MODELS.items() if record.paper and suits_task(name, task)]
    return [DEFAULT_MODEL, *baselines]


def _jobs(
    studies: Mapping[str, tuple[Request, FeatureSet]],
    models: list[str],
    truth: _Truth | None,
    settings: Settings,
) -> list[_Job]:
    """A job for each seed, study and model. Those that share their features are neighbours."""
    if truth:
        for name, (_, stored) in studies.items():
            _check_truth(truth, name, stored)
    digests = {name: study_digest(*study) for name, study in studies.items()}
    return [
        _job(Run(name, model, seed), *studies[name], digests[name], truth)
        for seed in range(settings.seed, settings.seed + settings.seeds)
        for name in studies
        for model in models
    ]


def _job(
    run: Run, study: Request, features: FeatureSet, of_study: str, truth: _Truth | None
) -> _Job:
    """A run's training. It inherits nothing from its folder, so all runs are asked the same."""
    settings = study.settings.model_copy(
        update={
            "model": run.model,
            "seed": run.seed,
            "fold_seed": study.settings.seed_of_folds,
            "heatmaps": "none",
            "annotations": None,
        }
    )
    if not find_record(run.model).has_epochs:  # These are meant for the networks beside it.
        settings = as_inherited(settings, *TUNABLE, "tune")
    folder = OutputFolder(study.folder.root / file_name(run.model) / f"seed-{run.seed}")
    request = replace(study, folder=folder, settings=settings, keeps_earlier_folds=False)
    return _Job(run, request, features, of_study, truth)


def _check_runs(jobs: list[_Job]) -> None:
    """Refuse any run that cannot be trained, before the first is."""
    checked_rows = set()
    with _quiet():
        for job in jobs:
            if job.run.row in checked_rows:  # It differs only in its seed and its folder.
                job.request.check_folder()
            else:
                TrainingJob(job.request, silent).check(job.features)
                checked_rows.add(job.run.row)


def _note_other_runs(root: Path, jobs: list[_Job]) -> None:
    asked = {job.request.folder.root.parent for job in jobs}
    others = sorted(path for path in root.glob("runs/*/*/") if path not in asked)
    if others:
        log.warning(
            "The table will have only what this command names. To keep the rows of %s, whose runs "
            "stay in the folder, name those too.",
            listing(path.relative_to(root / "runs") for path in others),
        )


def _run_all(
    jobs: list[_Job], due: list[_Job], settings: Settings, progress: Progress
) -> dict[Run, RunResult]:
    """Every run's result. Those that are `due` are trained or repaired first."""
    due_runs = {job.run for job in due}
    results = {job.run: _result_of(job) for job in jobs if job.run not in due_runs}
    progress("Runs", len(results), len(jobs))
    try:
        for result in _run_side_by_side(due, settings):
            results[result.run] = result
            progress("Runs", len(results), len(jobs))
    finally:
        _last_bags.clear()
    return results


def _run_side_by_side(jobs: list[_Job], settings: Settings) -> Iterator[RunResult]:
    """Do what is missing of each run, with a run on each GPU or on each CPU."""
    if not jobs:
        return
    cpus = settings.workers or available_cpus()
    devices = resolve_devices(settings.device)
    if devices == ["cpu"]:
        devices = ["cpu" for _ in range(min(cpus, _runs_in_memory(jobs)))]
    devices = devices[: len(jobs)]
    threads = max(1, cpus // len(devices))
    jobs = [_with_setting(job, workers=threads) for job in jobs]
    if len(devices) > 1:
        yield from on_each_device(_run, jobs, devices, threads)
    else:
        yield from (_run(job, devices[0]) for job in jobs)


def _runs_in_memory(jobs: list[_Job]) -> int:
    """How many runs can each hold their features in memory at once. It is at least 1."""
    values = max(sum(math.prod(file.shape) for file in job.features.files.values()) for job in jobs)
    return max(1, int(MEMORY_SHARE * free_memory() // (4 * values + PROCESS_BYTES)))


def _with_setting(job: _Job, **values: object) -> _Job:
    settings = job.request.settings.model_copy(update=values)
    return replace(job, request=replace(job.request, settings=settings))


def _run(job: _Job, device: str) -> RunResult:
    """Train and score one run. A training that stops, as for lack of memory, fails only its run."""
    job = _with_setting(job, device=device)
    folder = job.request.folder
    folder.check_usable()
    with _quiet(), file_index(folder.root, save=False):
        try:
            _SharedBagsTraining(job.request, silent, job.study_digest).run(job.features)
        except StoppedError as error:
            return RunResult(job.run, folder.root, failure=str(error))
    result = _result_of(job)
    Receipt(state=state_of(folder, job.inputs_digest)).keep_in(folder)
    return result


def _result_of(job: _Job) -> RunResult:
    """A trained run's figures. Its heatmaps are scored if they have not been yet."""
    folder = job.request.folder
    result = open_result(folder).finished()
    with _quiet():
        patch = _localisation(result, job.truth) if job.truth else PatchMetrics()
    return RunResult(job.run, folder.root, result.record, read_metrics(folder).having(patch=patch))


def _localisation(result: FinishedResult, truth: _Truth) -> PatchMetrics:
    """A run's patch scores against the annotations. A run with no patch scores has no figures."""
    folder = result.folder
    if not folder.scored_slides():
        return PatchMetrics()
    path = folder.root / "localisation.json"
    inputs_digest = digest(result.model.model_id, truth.files_digest)
    stored = load_record(_Localisation, path)
    if stored is not None and stored.inputs_digest == inputs_digest:
        return stored.patch
    evaluate(folder.root, labels=truth.labels, annotations=truth.annotations, **truth.options)
    patch = read_metrics(folder).patch
    _Localisation(inputs_digest=inputs_digest, patch=patch).save(path)
    return patch


def _with_differences(
    jobs: list[_Job], results: Mapping[Run, RunResult], settings: Settings
) -> list[RunResult]:
    """The results in the order of the table, each compared with the first run of its seed."""
    first = jobs[0].run
    rows = list(dict.fromkeys(job.run.row for job in jobs))
    compared = []
    for run in sorted(results, key=lambda run: (rows.index(run.row), run.seed)):
        result = results[run]
        reference = results[replace(first, seed=run.seed)]
        if result is not reference and not (result.failure or reference.failure):
            result = replace(result, difference=_kept_difference(result, reference, settings))
        compared.append(result)
    return compared


def _kept_difference(
    result: RunResult, reference: RunResult, settings: Settings
) -> Difference | None:
    """`_difference`, which the run's receipt keeps for as long as neither run changes."""
    folder = OutputFolder(result.folder)
    receipt = Receipt.of(folder)
    of_reference = Receipt.of(OutputFolder(reference.folder))
    if receipt and of_reference and receipt.compared_with == of_reference.state:
        return receipt.difference
    difference = _difference(result, reference, settings)
    if receipt and of_reference:
        paired = {"compared_with": of_reference.state, "difference": difference}
        receipt.model_copy(update=paired).keep_in(folder)
    return difference


def _difference(result: RunResult, reference: RunResult, settings: Settings) -> Difference | None:
    """One run minus another in the task's main measure, as `compare` gives it."""
    both = {str(each.run): OutputFolder(each.folder) for each in (result, reference)}
    sources = {name: open_result(folder).finished() for name, folder in both.items()}
    if len({source.model.splits_digest for source in sources.values()}) > 1:
        raise StoppedError(
            f"{listing(both)} have different folds, as some features could not be read in one of "
            "them. Their slides.csv says which. Extract those again, or exclude them in the table."
        )
    task, comparison = comparison_of(sources, None, settings, silent)
    return comparison.differences[0].measures.get(task.scoring.main_measure())


@contextmanager
def _quiet() -> Iterator[None]:
    """Hold back the notes that every run would repeat. The table gives each caution once."""
    logger = logging.getLogger("patchlight")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
