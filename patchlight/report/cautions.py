"""Finding the cautions of a result: of its slides, its model and its figures."""

import logging
from collections.abc import Collection, Iterable, Iterator

from patchlight.cautions import (
    CAUTIONS_LOGGER,
    Caution,
    CautionKind,
    grouped_by_caution,
    most_serious_first,
    named,
)
from patchlight.report.sections import sections
from patchlight.settings import TIME_SETTINGS
from patchlight.stats.classes import NOTABLE_AUROC
from patchlight.stats.intervals import estimate
from patchlight.stats.regressions import FEWEST_EVENTS
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import AnnotationCounts, Metrics, MetricsKind, PatchMetrics, Sites
from patchlight.store.model_info import ModelInfo
from patchlight.store.outcomes import Outcome, quality_cautions
from patchlight.store.predictions import SlidePrediction
from patchlight.store.recipe import differences
from patchlight.store.records import digest
from patchlight.tasks.base import Task
from patchlight.tasks.calibration import fewest_for
from patchlight.tasks.catalog import task_of
from patchlight.tasks.scoring import Scoring
from patchlight.text import count, in_terms_of, listing

# A measure that falls by this much at unseen sites earns a caution.
NOTABLE_FALL = 0.05
# A calibration slope in this range changes no decision.
LEAST_FAIR_SLOPE = 0.8
GREATEST_FAIR_SLOPE = 1.25


def metrics_of(info: ModelInfo, task: Task, kind: MetricsKind) -> Metrics:
    """Metrics that describe their model and task, and have no figures yet."""
    about = Metrics(kind=kind, task=task.name, classes=task.outputs, positive=task.positive)
    if info.map_check:
        about |= Metrics(map_check=info.map_check)
    return about | Metrics(model_id=info.model_id, network_share=info.network_share())


def predictions_id(predictions: Iterable[SlidePrediction]) -> str:
    """An id that changes when a slide is added, removed or predicted from other inputs."""
    return digest(sorted((p.slide, p.inputs_digest) for p in predictions))


def with_cautions(
    metrics: Metrics,
    info: ModelInfo,
    predictions: Collection[SlidePrediction],
    outcomes: Collection[Outcome],
    folder: OutputFolder,
) -> Metrics:
    """The metrics with their cautions, each of which is also logged."""
    cautions = [
        *_of_older_figures(metrics, predictions),
        *result_cautions(metrics, info),
        *_of_predictions(info, predictions, outcomes, metrics.kind == "cross-validation"),
    ]
    if metrics.drift:
        cautions += metrics.drift.cautions()
    cautions += quality_cautions(outcomes)
    for section in sections():
        cautions += section.cautions(folder)
    metrics = metrics.cautioned(cautions)
    for text in metrics.cautions:
        logging.getLogger(CAUTIONS_LOGGER).warning("%s", text)
    return metrics


def slide_cautions(
    info: ModelInfo, prediction: SlidePrediction, outcome: Outcome | None
) -> Iterator[Caution]:
    """The cautions of one prediction: about the model's training data, tiling and covariates."""
    if prediction.in_training:
        yield CautionKind.TRAINED_ON_SLIDE()
    elif prediction.patient_in_training:
        yield CautionKind.TRAINED_ON_PATIENT()
    if prediction.is_unlike:
        yield CautionKind.UNLIKE_TRAINING()
    if prediction.missing_covariates:
        yield CautionKind.MISSING_COVARIATE(columns=listing(prediction.missing_covariates))
    far = info.far_covariates(prediction.covariates)
    if far:
        yield CautionKind.FAR_COVARIATE(columns=listing(far))
    changed = tiling_differences(info, prediction, outcome)
    if changed:
        yield CautionKind.OTHER_TILING(differences="; ".join(changed))


def tiling_differences(
    info: ModelInfo, prediction: SlidePrediction, outcome: Outcome | None
) -> list[str]:
    """A phrase for each setting in which a new slide was tiled unlike the training slides."""
    if prediction.fold is None and info.tissue and outcome and outcome.inputs:
        return differences(dict(info.tissue), dict(outcome.inputs.tissue))
    return []


def outlier_cautions(prediction: SlidePrediction) -> Iterator[Caution]:
    """The caution of a new slide that stands out from a shifted cohort."""
    if prediction.is_in_shifted_cohort and prediction.is_outlier:
        yield CautionKind.OUTLIER_IN_COHORT()


def heatmap_cautions(info: ModelInfo, fold: str | None = None) -> Iterator[Caution]:
    """The model's cautions that every slide's page and picture repeat."""
    if info.map_check and not info.map_check.tells_apart:
        yield CautionKind.BAD_MAP()
    if info.is_edited:
        yield CautionKind.EDITED()
    if info.runs_hot:
        yield CautionKind.RUNS_HOT()
    if info.gives_patch_probability and info.network_share(fold) < 0.5:
        yield CautionKind.MAP_EXPLAINS_LITTLE()


def result_cautions(metrics: Metrics, info: ModelInfo) -> list[Caution]:
    """The cautions of the model, and of each set of figures in the metrics."""
    task = task_of(info)
    # The calibration's cases are the training's, whatever the figures are of.
    unit = metrics.unit if metrics.kind == "cross-validation" else info.unit
    cautions = [*heatmap_cautions(info), *_of_calibration(task, info, unit)]
    if metrics.map_check and not metrics.map_check.tells_apart:
        cautions.append(CautionKind.BAD_MAP())
    if metrics.kind == "cross-validation":
        cautions += _of_folds(info, metrics.unit)
    for part in (metrics, *metrics.evaluations):
        for group, confounder in part.confounders.items():
            cautions += confounder_cautions(task.scoring, group, confounder)
        if part.slide:
            cautions += _of_figures(task.scoring, info, part)
    cautions += _of_annotations(metrics.patch, metrics.marks)
    return most_serious_first(cautions)


def confounder_cautions(scoring: Scoring, group: str, confounder: Sites) -> Iterator[Caution]:
    """The cautions of a confounder. `group` is the noun for one of its groups, such as "site"."""
    # If no site is split between folds, a model gains nothing from recognising one.
    if confounder.folds_keep_sites_whole:
        return
    about = {
        "column": confounder.column,
        "measure": scoring.measures[confounder.measure].removeprefix("Mean "),
    }
    by_target = confounder.targets or {"": confounder}
    for target, sites in by_target.items():
        if sites.predicts_label or (sites.alone or 0) >= scoring.notable:
            remedy = _remedy_for_confounding(group, sites)
            yield CautionKind.CONFOUNDED(
                **about, target=target or "the label", alone=sites.alone, group=group, remedy=remedy
            )
        if sites.mixed is None or sites.apart is None:
            continue
        if sites.mixed - sites.apart >= NOTABLE_FALL:
            of_target = f" of {target}" if target else ""
            yield CautionKind.WORSE_AT_NEW_SITES(
                **about, of_target=of_target, mixed=sites.mixed, apart=sites.apart
            )


def _remedy_for_confounding(group: str, sites: Sites) -> str:
    by_site = " --folds-by-site tests the model on sites that it has not seen."
    further = by_site if group == "site" else ""
    if sites.within and sites.within.measures[sites.measure] is None:
        return f"Only a cohort with different outcomes in one {group} can rule that out.{further}"
    return f"Rely on the figure within one {group}.{further}"


def _of_predictions(
    info: ModelInfo,
    predictions: Collection[SlidePrediction],
    outcomes: Collection[Outcome],
    is_training: bool,
) -> list[Caution]:
    outcome_of = {outcome.slide: outcome for outcome in outcomes}
    has_shifted = any(prediction.is_in_shifted_cohort for prediction in predictions)
    display = task_of(info).display
    by_slide = {}
    for prediction in predictions:
        own = list(slide_cautions(info, prediction, outcome_of.get(prediction.slide)))
        if is_training or has_shifted:  # One sentence of the report then covers all such slides.
            own = [caution for caution in own if caution.kind != CautionKind.UNLIKE_TRAINING]
        if not is_training:
            own += outlier_cautions(prediction)
            # The rivals go unnamed, so that one sentence covers all undecided slides.
            if display.rivals(prediction.of_slide):
                own.append(CautionKind.UNDECIDED(rivals="another class"))
        by_slide[prediction.slide] = own
    cautions = grouped_by_caution(by_slide)
    if has_shifted:
        cautions.insert(0, CautionKind.COHORT_SHIFT())
    return cautions


def _of_older_figures(
    metrics: Metrics, predictions: Collection[SlidePrediction]
) -> Iterator[Caution]:
    current_id = predictions_id(predictions)
    for part in (metrics, *metrics.evaluations):
        if part.predictions_id not in ("", current_id):
            of_endpoint = f" for {part.endpoint}" if metrics.evaluations else ""
            yield CautionKind.FIGURES_ARE_OLDER(of_endpoint=of_endpoint)


def _of_calibration(task: Task, info: ModelInfo, unit: str) -> Iterator[Caution]:
    why_not = in_terms_of(unit, info.final_calibration.why_not)
    if info.final_calibration.is_at_limit:
        yield CautionKind.PARTLY_CALIBRATED()
    if why_not:
        consequence = in_terms_of(unit, task.display.uncalibrated)
        yield CautionKind.NOT_CALIBRATED(why=why_not, consequence=consequence)
    if not info.calibration.offset:
        yield CautionKind.EQUAL_PREVALENCE()
    aim = info.aim
    cases = info.final_calibration.threshold_set_on
    if aim and aim.measure != "threshold" and cases < fewest_for(aim.value):
        yield CautionKind.FEW_FOR_THRESHOLD(
            aim=aim,
            cases=count(cases, "held-out case"),
            needed=fewest_for(aim.value),
            measure=aim.measure,
        )
    rates = info.calibration.false_alarms
    if rates and rates.why_no_rates:
        yield CautionKind.NO_FALSE_ALARM_RATES(where="", why=rates.why_no_rates)


def _of_folds(info: ModelInfo, unit: str) -> Iterator[Caution]:
    """The cautions of folds that lack a calibration or false-alarm rates which the model has."""
    reasons = [
        fold.final_calibration.why_not for fold in info.folds if fold.final_calibration.why_not
    ]
    if reasons and not info.final_calibration.why_not:
        folds = f"{len(reasons)} of {count(len(info.folds), 'fold')}"
        yield CautionKind.FOLDS_NOT_CALIBRATED(folds=folds, why=in_terms_of(unit, reasons[0]))
    of_model = info.calibration.false_alarms
    of_folds = (fold.calibration.false_alarms for fold in info.folds)
    reasons = [rates.why_no_rates for rates in of_folds if rates and rates.why_no_rates]
    if reasons and not (of_model and of_model.why_no_rates):
        yield CautionKind.NO_FALSE_ALARM_RATES(where=" in some folds", why=reasons[0])


def _of_figures(scoring: Scoring, info: ModelInfo, metrics: Metrics) -> Iterator[Caution]:
    if metrics.labels_changed_after_call:
        yield CautionKind.LABELS_SAW_PREDICTION(slides=named(metrics.labels_changed_after_call))
    if not metrics.are_patients_checked:
        yield CautionKind.PATIENTS_NOT_CHECKED()
    if (metrics.ink_alone_auroc or 0) >= NOTABLE_AUROC:
        yield CautionKind.INK_PREDICTS_LABEL(auroc=metrics.ink_alone_auroc)
    if metrics.pooled is not None:
        yield CautionKind.RANKED_WITHIN_FOLDS(
            measure=scoring.measures[metrics.measure], pooled=metrics.pooled, target=metrics.target
        )
    yield from _of_missed_aim(info, metrics)
    if metrics.main.events is not None:
        yield from _of_survival(info, metrics)
        yield from _of_risks(metrics)


def _of_missed_aim(info: ModelInfo, metrics: Metrics) -> Iterator[Caution]:
    """A caution for each target whose whole confidence interval lies below the model's aim."""
    aim = info.aim_for(metrics.positive)
    if not aim:
        return
    by_target = metrics.main.targets or {metrics.target: metrics.main}
    for target, performance in by_target.items():
        _, at_best = performance.intervals.get(aim.measure, (1, 1))
        if at_best < aim.value:
            reached = estimate(performance, aim.measure)
            yield CautionKind.MISSES_AIM(aim=aim, target=target, reached=reached)


def _of_survival(info: ModelInfo, metrics: Metrics) -> Iterator[Caution]:
    """The cautions of a survival table: its endpoint and its number of events."""
    trained = [str(info.target)]
    for setting in TIME_SETTINGS:
        trained += info.details.get(setting, ())
    if metrics.endpoint and not all(column in metrics.endpoint for column in trained):
        yield CautionKind.OTHER_ENDPOINT(endpoint=metrics.endpoint, trained=listing(trained))
    events = metrics.main.events or 0
    if events < FEWEST_EVENTS:
        yield CautionKind.FEW_EVENTS(target=metrics.target, events=count(events, "event"))
    if events == metrics.main.n:
        yield CautionKind.NOBODY_CENSORED(target=metrics.target)


def _of_risks(metrics: Metrics) -> Iterator[Caution]:
    """The cautions of a survival model's calibration: at each horizon, and of its slope."""
    for horizon, performance in metrics.main.horizons.items():
        expected = performance.measures["expected"] or 0
        observed = performance.measures["observed"]
        low, high = performance.intervals.get("observed", (0, 1))
        about = {"horizon": horizon, "target": metrics.target}
        if observed is None:
            yield CautionKind.SHORT_FOLLOW_UP(**about, time_unit=metrics.time_unit)
        elif not low <= expected <= high:
            yield CautionKind.RISKS_ARE_OFF(
                **about, expected=expected, observed=observed, low=low, high=high
            )
    low, high = metrics.main.intervals.get("calibration_slope", (1, 1))
    if high < LEAST_FAIR_SLOPE or low > GREATEST_FAIR_SLOPE:
        yield CautionKind.RISK_SPREAD(
            how="alike" if low > 1 else "extreme",
            target=metrics.target,
            slope=estimate(metrics.main, "calibration_slope"),
        )


def _of_annotations(patch: PatchMetrics, counts: AnnotationCounts | None) -> Iterator[Caution]:
    if patch.unannotated_positive_slides:
        yield CautionKind.PATCH_FIGURES_LACK_SLIDES(
            slides=named(patch.unannotated_positive_slides),
            why=f"which are labelled '{patch.of_class}' and have no annotation of that class",
        )
    if patch.unreadable_annotations:
        yield CautionKind.PATCH_FIGURES_LACK_SLIDES(
            slides=named(patch.unreadable_annotations), why="whose annotations cannot be read"
        )
    if patch.annotated_background_slides:
        yield CautionKind.LESION_IN_BACKGROUND(
            positive=patch.of_class, slides=named(patch.annotated_background_slides)
        )
    if counts:
        for why, slides in counts.left_out.items():
            yield CautionKind.ANNOTATIONS_LEFT_OUT(slides=named(slides), why=why)
