"""What a reader must know before trusting a result: the `cautions` of metrics.json."""

import logging
from collections.abc import Collection, Iterable, Iterator

from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import Metrics, MetricsKind, Sites
from patchlight.store.model_info import ModelInfo
from patchlight.store.outcomes import Outcome
from patchlight.store.predictions import SlidePrediction
from patchlight.store.quality import quality_notes
from patchlight.store.recipe import differences
from patchlight.store.records import digest
from patchlight.store.reviews import ReadersWork
from patchlight.store.settings import TIME_SETTINGS
from patchlight.tasks.base import Task
from patchlight.tasks.calibration import fewest_for
from patchlight.tasks.catalog import task_of
from patchlight.tasks.class_metrics import NOTABLE_AUROC
from patchlight.tasks.estimates import estimate
from patchlight.tasks.regressions import FEWEST_EVENTS
from patchlight.tasks.scoring import Scoring
from patchlight.text import count, listing

CAUTIONS_LOGGER = "patchlight.cautions"
NOTABLE_FALL = 0.05
RUNS_HOT = "This model can make normal tissue look hot. Check coloured tissue under the overlay."
BAD_MAP = (
    "This model's map does not tell normal slides from the others. Do not rely on its colours or "
    "lesions. A pathology encoder, more patients or marked regions can mend that."
)
EDITED = (
    "This model's threshold or calibration was edited after it was saved, so it has another id, "
    "and no held-out figure is of it. 'patchlight calibrate' changes a threshold on record."
)
_NO_MAPS = "There are no heatmaps, as this model scores no single patch."
_STALE = (
    "The figures{} are from before some slides were predicted. Run 'patchlight evaluate' again{}."
)
_NO_PATIENTS = (
    "The label table has no patient column, so each slide counts as a patient. If some patients "
    "have several slides, the figures are better and surer than they should be."
)


def metrics_of(info: ModelInfo, task: Task, kind: MetricsKind) -> Metrics:
    """What metrics say of their model and task, before any figure."""
    about = Metrics(kind=kind, task=task.name, classes=task.outputs, positive=task.positive)
    about |= Metrics(map_check=info.map_check) if info.map_check else Metrics()
    return about | Metrics(model_id=info.model_id, network_share=info.network_share())


def with_cautions(
    metrics: Metrics,
    info: ModelInfo,
    predictions: Collection[SlidePrediction],
    outcomes: Collection[Outcome],
    folder: OutputFolder,
) -> Metrics:
    """The metrics with their cautions, each of which is also logged."""
    sentences = cautions_of(metrics, info, predictions, outcomes)
    sentences += ReadersWork.read(folder).left_out()
    for sentence in sentences:
        logging.getLogger(CAUTIONS_LOGGER).warning("%s", sentence)
    return metrics | Metrics(cautions=sentences)


def cautions_of(
    metrics: Metrics,
    info: ModelInfo,
    predictions: Collection[SlidePrediction],
    outcomes: Collection[Outcome],
) -> list[str]:
    """Those that hold with no predictions and outcomes go into the record of every slide."""
    task, is_training = task_of(info), metrics.kind == "cross-validation"
    parts = [metrics, *metrics.evaluations]
    return [
        *(
            _STALE.format(f" for {p.endpoint}" * (len(parts) > 1), " for it" * (len(parts) > 1))
            for p in parts
            if p.predictions_id not in ("", predictions_id(predictions))
        ),
        *[EDITED] * info.is_edited,
        *_of_columns(metrics),
        *_outvoted(metrics, info),
        *map_cautions(metrics, info),
        *leakage(predictions),
        *[_NO_PATIENTS] * (not metrics.has_patients),
        *_calibration(task, info, is_training),
        *threshold_cautions(info),
        *_covariates(info, predictions),
        *dict.fromkeys(c for part in parts for c in _of_figures(task.scoring, info, part)),
        *_ink(metrics),
        *_hindsight(metrics),
        *(metrics.marks.notes if metrics.marks else ()),
        *([] if is_training else [*_shift(predictions), *tiling_cautions(info, outcomes)]),
        *(metrics.drift.cautions() if metrics.drift else ()),
        *metrics.patch.notes,
        *[RUNS_HOT] * info.runs_hot,
        *quality_notes(outcomes),
        *[_NO_MAPS] * (not info.has_maps),
    ]


def predictions_id(predictions: Iterable[SlidePrediction]) -> str:
    return digest(sorted((p.slide, p.inputs_digest) for p in predictions))


def _of_columns(metrics: Metrics) -> Iterable[str]:
    columns = [column for part in (metrics, *metrics.evaluations) for column in part.columns]
    return dict.fromkeys(caution for column in columns for caution in column.cautions)


def _outvoted(metrics: Metrics, info: ModelInfo) -> Iterator[str]:
    if metrics.network_share < 0.5:
        maps = " The maps are the network's alone, so they may not show why a slide was called."
        yield (
            f"The network's share of the predictions is {metrics.network_share:.0%}. The rest is "
            f"mean pooling, the linear baseline.{maps if info.gives_patch_probability else ''}"
        )


def map_cautions(metrics: Metrics, info: ModelInfo) -> Iterator[str]:
    checks = (info.map_check, metrics.map_check)
    if check := next((check for check in checks if check and not check.tells_apart), None):
        normal, others = check.background, check.others
        where = "In the model's own check" if check is info.map_check else "With these labels"
        yield (
            f"{BAD_MAP} {where}, {normal.hot_share:.1%} of a {info.background} slide "
            f"is hot, against {others.hot_share:.1%} of another, and {normal.with_findings:.0%} "
            f"have a lesion, against {others.with_findings:.0%}."
        )
    folds = info.folds if metrics.kind == "cross-validation" else ()
    references = [
        calibration.false_alarms
        for calibration in (info.calibration, *(f.calibration for f in folds))
    ]
    if reasons := [
        reference.why_no_rates for reference in references if reference and reference.why_no_rates
    ]:
        which = (
            "Lesions" if references[0] and references[0].why_no_rates else "In some folds, lesions"
        )
        yield (
            f"{which} have no false-alarm rate, because {reasons[0]}. Every hot spot is "
            "then listed as a lesion."
        )


def site_cautions(scoring: Scoring, whole: Sites) -> Iterator[str]:
    name = scoring.measures[whole.measure].removeprefix("Mean ")
    advice = "" if whole.folds_keep_sites_whole else " Train again with --folds-by-site."
    for target, sites in (whole.targets or {"": whole}).items():
        mixed, apart = sites.mixed, sites.apart
        if mixed is not None and apart is not None and mixed - apart >= NOTABLE_FALL:
            yield (
                f"The baseline{target and f' of {target}'} falls from {name} {mixed:.2f} to "
                f"{apart:.2f} when each '{sites.column}' is kept apart, so expect less at a new "
                f"site.{advice}"
            )
        if (sites.alone or 0) >= scoring.notable:
            yield (
                f"'{sites.column}' alone predicts {target or 'the label'} with {name} "
                f"{sites.alone:.2f}: a model can score well by recognising the site."
            )


def _of_figures(scoring: Scoring, info: ModelInfo, metrics: Metrics) -> Iterator[str]:
    """Where one set of figures falls short of what the model claims."""
    if metrics.sites:
        yield from site_cautions(scoring, metrics.sites)
    if not metrics.slide:
        return
    if metrics.pooled is not None:
        yield (
            "The folds differ in their outcomes, so patients are ranked only within their fold. "
            f"Pooled, as the curves are, the {scoring.measures[metrics.measure]} of "
            f"{metrics.target} would read {metrics.pooled:.3f}."
        )
    for target, test in (metrics.main.targets or {metrics.target: metrics.main}).items():
        if (aim := info.aim_for(metrics.positive)) and test.intervals.get(aim.measure, (1, 1))[
            1
        ] < aim.value:
            yield (
                f"The threshold was set for {aim}, but for {target} it gives "
                f"{estimate(test, aim.measure)}."
            )
    if slides := metrics.changed_covariates:
        yield (
            f"The table has other covariates for {count(len(slides), 'slide')} than they were "
            f"predicted with: {listing(slides, 3)}. The figures are of the earlier ones, until the "
            "slides are predicted with this table."
        )
    if metrics.main.events is not None:
        yield from _of_survival(info, metrics)


def _of_survival(info: ModelInfo, metrics: Metrics) -> Iterator[str]:
    trained = [str(info.target), *(name for s in TIME_SETTINGS for name in info.details.get(s, ()))]
    if metrics.endpoint and not all(name in metrics.endpoint for name in trained):
        yield (
            f"Some figures are against {metrics.endpoint}, and the model was trained on "
            f"{listing(trained)}, of which its absolute risks are. Check that the time and the "
            "event belong together."
        )
    if (events := metrics.main.events or 0) < FEWEST_EVENTS:
        yield f"{metrics.target} has {count(events, 'event')}, which is too few to judge a model."
    for horizon, at in metrics.main.horizons.items():
        expected, observed = at.measures["expected"] or 0, at.measures["observed"]
        low, high = at.intervals.get("observed", (0, 1))
        if observed is None:
            yield (
                f"Hardly anyone was followed for {horizon} in {metrics.target}, so the risks then "
                f"are not checked. Are its times really in {metrics.time_unit}?"
            )
        elif not low <= expected <= high:
            yield (
                f"The model expects {expected:.0%} to have had the event by {horizon}, where in "
                f"{metrics.target} {observed:.0%} had ({low:.0%} to {high:.0%}). Do not quote its "
                "absolute risks for such patients."
            )
    low, high = metrics.main.intervals.get("calibration_slope", (1, 1))
    if not (low <= 1.25 and high >= 0.8):
        yield (
            f"The calibration slope on {metrics.target} is "
            f"{estimate(metrics.main, 'calibration_slope')}, and not 1: the risks differ "
            f"{'less' if low > 1 else 'more'} than the hazards do."
        )


def threshold_cautions(info: ModelInfo) -> Iterator[str]:
    aim, patients = info.aim, info.deciding.threshold_set_on
    if aim and aim.measure != "threshold" and patients < fewest_for(aim.value):
        yield (
            f"The threshold for {aim} rests on {count(patients, 'held-out case')} of its class, "
            f"and {fewest_for(aim.value)} are needed. Expect a lower {aim.measure}."
        )


def _covariates(info: ModelInfo, predictions: Collection[SlidePrediction]) -> Iterator[str]:
    for column in info.covariates:
        if slides := [p.slide for p in predictions if column in p.missing_covariates]:
            yield (
                f"'{column}' is not known for {len(slides):,} of the "
                f"{count(len(predictions), 'slide')}, which get the training patients' average: "
                f"{listing(slides, 3)}."
            )
        if slides := [p.slide for p in predictions if column in info.far_covariates(p.covariates)]:
            yield (
                f"'{column}' lies far outside the training patients' values for {listing(slides)}."
            )


def leakage(predictions: Collection[SlidePrediction]) -> Iterator[str]:
    share = f"of the {count(len(predictions), 'slide')}"
    if seen := [p.slide for p in predictions if p.in_training]:
        yield (
            f"The model's training included {len(seen):,} {share}, so their predictions flatter "
            f"it: {listing(seen)}."
        )
    if seen := [m.slide for m in predictions if m.patient_in_training and not m.in_training]:
        yield (
            f"The model's training included patients with the same ids as {len(seen):,} {share}. "
            f"If they are the same people, these predictions flatter it: {listing(seen)}."
        )


def _calibration(task: Task, info: ModelInfo, is_training: bool) -> Iterator[str]:
    skipped = [fold.deciding.why_not for fold in info.folds if fold.deciding.why_not]
    why_not = info.deciding.why_not
    if info.deciding.is_at_limit:
        yield (
            "The model's calibration stopped at the limit of its slope, so its outputs are only "
            "partly calibrated. That happens when they tell little, or nearly everything."
        )
    if why_not and info.lab and "calls" in info.lab.fitted:
        yield f"Only the calls' offsets were fitted to this lab, because {why_not}."
    elif why_not:
        yield f"The model is not calibrated, because {why_not}. {task.display.uncalibrated}"
    elif is_training and skipped:
        yield (
            f"In {len(skipped)} of {count(len(info.folds), 'fold')} the predictions below are not "
            f"calibrated; in the first, {skipped[0]}. The saved model is calibrated."
        )
    if not info.calibration.offset:
        yield (
            "This model is from an earlier patchlight, and its probabilities take all classes to "
            "be equally common. They overstate a rare class; 'train OLD --out NEW' mends that."
        )


def _hindsight(metrics: Metrics) -> Iterator[str]:
    parts = (metrics, *metrics.evaluations)
    if slides := sorted({s for part in parts for s in part.labels_changed_after_call}):
        yield (
            f"The labels of {count(len(slides), 'slide')} were changed by a reader who had seen "
            f"the model's call, so figures against them flatter it: {listing(slides)}."
        )


def _ink(metrics: Metrics) -> Iterator[str]:
    if (ink := metrics.ink_alone_auroc or 0) >= NOTABLE_AUROC:
        yield (
            f"The area of pen ink alone predicts the label with AUROC {ink:.2f}. Check in the "
            "masks that no ink is left in the patches."
        )


def _shift(predictions: Collection[SlidePrediction]) -> Iterator[str]:
    has_shifted = any(p.novelty_limit > 1 for p in predictions)
    if has_shifted:
        unlike = sum((p.novelty or 0) > 1 for p in predictions)
        yield (
            f"This cohort has shifted: {unlike:,} of its {len(predictions):,} slides are unlike "
            "those that the model was trained on, as with another scanner, stain or population. "
            "Check it against labels from this cohort before relying on its probabilities and "
            "threshold."
        )
    if names := [p.slide for p in predictions if p.is_outlier]:
        rest = " and the rest of this one" if has_shifted else ""
        others = f"{'both ' * has_shifted}the training cohort{rest}"
        yield f"Unlike {others}: {count(len(names), 'slide')} ({listing(names)})."


def tiling_cautions(info: ModelInfo, outcomes: Iterable[Outcome]) -> Iterator[str]:
    choices = dict.fromkeys(o.inputs.tissue for o in outcomes if o.inputs and o.status == "done")
    for tissue in choices if info.tissue else ():
        if changed := differences(dict(info.tissue or {}), dict(tissue)):
            yield f"The model's slides were tiled otherwise: their {'; '.join(changed)}."
