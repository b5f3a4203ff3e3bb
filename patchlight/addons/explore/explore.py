"""`explore` and `similar`: examining a cohort's features, with no need of labels or a model."""

import difflib
import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from patchlight.addons.explore.collection import SlideCollection, known_patients
from patchlight.addons.explore.drivers import HeldOutResult
from patchlight.addons.explore.pages import hit_rows, write_search, write_survey
from patchlight.addons.explore.probes import Columns
from patchlight.addons.explore.records import ExplorationFolder
from patchlight.addons.explore.search import search
from patchlight.addons.explore.survey import survey
from patchlight.cautions import CAUTIONS_LOGGER
from patchlight.cohort.columns import columns_text
from patchlight.cohort.labels import Labels, asked_columns, read_every_column
from patchlight.cohort.slide_files import slide_named
from patchlight.concurrency import Progress, available_cpus, silent
from patchlight.errors import InputError, SlideError
from patchlight.features.feature_set import FeatureSet
from patchlight.features.geometry import features_behind, relocated
from patchlight.features.slide_files import located
from patchlight.file_index import file_index
from patchlight.pipeline.arguments import (
    AnyPath,
    AnyTable,
    as_path,
    as_table,
    passed_over_slides,
    require_table,
    settings_for,
    stopping_on_disk_errors,
    takes_settings,
)
from patchlight.pipeline.result import Result, summarise
from patchlight.settings import Settings
from patchlight.store.folder import OutputFolder
from patchlight.store.predictions import SlidePrediction
from patchlight.text import listing

log = logging.getLogger(__name__)
# Reading is soon bound by the disk, and each thread holds a slide's overview.
MOST_THREADS = 4
_NEVER_EXTRACTED = "An earlier table excluded it, so it has no features. Extract it with this one."


@stopping_on_disk_errors()
@takes_settings
def explore(
    features: AnyPath,
    *,
    out: AnyPath,
    labels: AnyTable | None = None,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Any,
) -> Result:
    """Map a cohort's slides and tissue types, and what drives its model.

    Args:
        features: Any output folder, or a folder of feature files.
        out: The output folder.
        labels: A table with the columns slide and patient, and any others to explore.
        config: A YAML file of settings. A setting that is given directly overrides the file.

    Returns:
        A result whose `metrics` are the contents of explore.json.
    """
    resolved = _settings("explore", settings, config, labels)
    folder = ExplorationFolder(as_path(out))
    folder.require_free(*folder.explore_files)
    slides, columns, result = _open_cohort(as_path(features), labels, resolved, progress)
    if columns.read:
        log.info("%s", columns_text(columns.read))
    with _one_thread_for_arithmetic():
        surveyed = survey(slides, columns, result, resolved.clusters, resolved.seed)
    write_survey(folder, surveyed)
    _log_cautions(surveyed.found.cautions)
    summary = summarise(folder.root, surveyed.slides.features.outcomes.values())
    metrics = surveyed.found.model_dump(mode="json")
    return replace(summary, metrics=metrics, notes=list(surveyed.found.missing))


@stopping_on_disk_errors()
@takes_settings
def similar(
    features: AnyPath,
    *,
    slide: str,
    out: AnyPath,
    labels: AnyTable | None = None,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Any,
) -> Result:
    """Find similar slides or patches in other patients.

    Args:
        features: Any output folder, or a folder of feature files.
        slide: The slide to look for, by its name.
        out: The output folder.
        labels: A table with the columns slide and patient, and any others to explore.
        config: A YAML file of settings. A setting that is given directly overrides the file.

    Returns:
        A result whose `metrics` have the rows of similar.csv as `hits`.
    """
    resolved = _settings("similar", settings, config, labels)
    folder = ExplorationFolder(as_path(out))
    folder.require_free(*folder.similar_files)
    slides, columns, _ = _open_cohort(as_path(features), labels, resolved, progress, str(slide))
    query = _slide_called(str(slide), slides.features.outcomes)
    if query not in slides.features.files:
        outcome = slides.features.outcomes[query]
        raise InputError(f"{query} has no features: it is {outcome.status}. {outcome.reason}")
    try:
        found = search(slides, query, resolved.place, resolved.top, columns.examined)
    except SlideError as error:
        raise InputError(f"{query} cannot be searched for: {error}") from error
    write_search(folder, found)
    _log_cautions(found.cautions)
    summary = summarise(folder.root, found.slides.features.outcomes.values())
    metrics = {"slide": query, "hits": hit_rows(found), "cautions": found.cautions}
    return replace(summary, metrics=metrics, notes=found.missing)


def _settings(
    command: str, given: Mapping[str, Any], config: AnyPath | None, labels: AnyTable | None
) -> Settings:
    require_table(labels, given)
    settings = settings_for(command, given, config)
    if labels is None:
        for option in asked_columns(settings).values():
            if given.get(option.removeprefix("--")):
                raise InputError(f"{option} names a table's column. Give the table with --labels.")
    return settings


def _open_cohort(
    source: Path, table: AnyTable | None, settings: Settings, progress: Progress, query: str = ""
) -> tuple[SlideCollection, Columns, HeldOutResult | None]:
    """Open the slides that the table does not exclude, and always the `query` slide.

    No features are loaded yet.
    """
    with file_index(source, save=False):  # Exploring writes nothing into its input.
        features = features_behind(source)
        result = HeldOutResult.find(OutputFolder(source))
    if query:
        query = _slide_called(query, features.outcomes)
    predictions = result.predictions if result else {}
    labels = None
    if table is not None:
        labels = _read_table(table, features.outcomes, settings, predictions, query)
    passed_over = passed_over_slides(features.outcomes, labels, settings) - {query}
    features = features.only([slide for slide in features.outcomes if slide not in passed_over])
    features = _located(features, labels, settings)
    patients = known_patients(features.files, labels, predictions, settings)
    threads = min(settings.workers or available_cpus(), MOST_THREADS)
    slides = SlideCollection(features, patients, threads, progress)
    features.origin()  # This refuses features of several recipes.
    columns = Columns.of(labels, slides.names, asked_columns(settings)) if labels else Columns()
    if result:
        columns = columns.with_predictions(result)
    return slides, columns, result


def _located(stored: FeatureSet, labels: Labels | None, settings: Settings) -> FeatureSet:
    """Apply the table and --slide-folder to the features, as far as that needs no extraction."""
    features = relocated(stored, labels, settings)
    outcomes = dict(features.outcomes)
    for slide, outcome in features.outcomes.items():
        before = stored.outcomes[slide]
        if (before.status, outcome.status) == ("excluded", "pending"):
            # This table includes the slide, but nothing is going to extract it.
            outcomes[slide] = outcome.with_status("excluded", _NEVER_EXTRACTED)
        elif outcome.path != before.path:
            outcomes[slide] = located(
                outcome.model_copy(update={"path": before.path}), Path(outcome.path)
            )
    return replace(features, outcomes=outcomes)


def _read_table(
    table: AnyTable,
    slides: Collection[str],
    settings: Settings,
    predictions: Mapping[str, SlidePrediction],
    query: str,
) -> Labels:
    """Read every column of the table. The `query` slide is kept even if the table excludes it."""
    # The table need not name the patients that a training or a prediction has already settled.
    settled = [slide for slide, p in predictions.items() if p.fold is not None or p.has_patient]
    labels = read_every_column(as_table(table), slides, settings, settled)
    labels.report()
    if query in labels.rows:
        included = replace(labels.rows[query], exclude=False)
        labels = replace(labels, rows=labels.rows | {query: included})
    return labels


def _slide_called(name: str, slides: Collection[str]) -> str:
    """The slide that --slide names. If there is none, the error suggests similar names."""
    slide = slide_named(name, slides)
    if slide in slides:
        return slide
    near = [slide for slide in slides if slide.startswith(name)]
    if not near:
        near = difflib.get_close_matches(name, list(slides))
    hint = f"Did you mean {listing(near, 3)}?" if name and near else f"They are {listing(slides)}."
    raise InputError(f"--slide is '{name}', which is none of the features' slides. {hint}")


def _one_thread_for_arithmetic() -> threadpool_limits:
    """Sums that are split among threads differ in their last digits, which t-SNE would magnify."""
    import sklearn.cluster  # noqa: F401  Only libraries that are loaded can be limited.

    return threadpool_limits(1)


def _log_cautions(cautions: Collection[str]) -> None:
    for caution in cautions:
        logging.getLogger(CAUTIONS_LOGGER).warning("%s", caution)
