"""A result in words: the sentences that head the report, and the notes above its table."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from patchlight.pipeline.prediction.cases import Case
from patchlight.store.metrics import Comparison, Difference, Metrics
from patchlight.store.model_info import ModelInfo
from patchlight.tasks.estimates import estimate, p_text, paired_estimate
from patchlight.tasks.scoring import Scoring
from patchlight.text import count, listing


def verdict(scoring: Scoring, info: ModelInfo, metrics: Metrics, cases: Sequence[Case]) -> str:
    main, key = metrics.main, scoring.main_measure()
    inputs = f" from the image and {listing(info.covariates)}" if info.clinical else ""
    result = f"{scoring.measures[key]} {estimate(main, key, '95% interval ')}"
    target = metrics.target or info.target
    first = f"In {_who(metrics, cases)}, the model predicted '{target}'{inputs}: {result}."
    return " ".join(
        [first, *within_groups(scoring, metrics), *list(_second(scoring, info, metrics))[:1]]
    )


def _who(metrics: Metrics, cases: Sequence[Case]) -> str:
    who = count(metrics.main.n, metrics.main_level)
    if metrics.has_patients and metrics.main_level == "slide":
        who += f" of {count(metrics.patients, 'patient')}"
    if any(case.was_seen and case.label for case in cases):  # An earlier release counted them.
        who += ", some of whom it was trained on"
    elif not metrics.has_patients:
        who += " that it had not seen"
    elif metrics.are_patients_checked:
        who += " whom it had not seen"
    if metrics.main.events is not None:
        who += f", with {count(metrics.main.events, 'event')}"
    return who


def within_groups(scoring: Scoring | type[Scoring], metrics: Metrics) -> Iterator[str]:
    """Where the site or the slides' preparation predicts the label, the figure without its help."""
    for noun, whole in metrics.confounders.items():
        measure = scoring.measures[whole.measure].removeprefix("Mean ")
        for target, groups in (whole.targets or {"": whole}).items():
            if not (groups.predicts_label and groups.within):
                continue
            subject = f"the {measure} of {target}" if target else f"the {measure}"
            if groups.within.measures[whole.measure] is None:
                yield (
                    f"Within one {noun}, {subject} cannot be measured, as no {noun} has "
                    "different outcomes."
                )
            else:
                yield f"Within one {noun}, {subject} is {estimate(groups.within, whole.measure)}."


def _second(scoring: Scoring, info: ModelInfo, metrics: Metrics) -> Iterator[str]:
    """What else could be said, with the study's own question first."""
    main, key = metrics.main, scoring.main_measure()
    that = "The overall figure" if any(within_groups(scoring, metrics)) else "That"
    if key in main.intervals and main.intervals[key][0] <= scoring.chance:
        yield f"{that} is not clearly better than chance."
    if (aim := info.aim_for(metrics.positive)) and {
        "sensitivity",
        "specificity",
    } <= main.intervals.keys():
        yield (
            f"Set for {aim}, it had a sensitivity of {estimate(main, 'sensitivity')} and a "
            f"specificity of {estimate(main, 'specificity')}, and called "
            f"{main.measures['tests_saved']:.0%} negative."
        )
    if metrics.clinical_model and (added := metrics.added_value.get(key)):
        alone = estimate(metrics.clinical_model, key).value
        yield f"{that} is {_against(added)} the {alone} of the clinical model alone, {_by(added)}."
    if metrics.baseline and (gap := metrics.against_baseline.get(key)):
        linear = estimate(metrics.baseline, key).value
        yield f"{that} is {_against(gap)} the {linear} of a linear baseline, {_by(gap)}."


def _against(paired: Difference) -> str:
    low, high = paired.interval
    return "better than" if low > 0 else "worse than" if high < 0 else "not clearly different from"


def _by(paired: Difference) -> str:
    return f"by {paired_estimate(paired)}, {p_text(paired.p_value)}"


def of_folds(scoring: Scoring, info: ModelInfo, metrics: Metrics) -> Iterator[str]:
    """Why a fold's figures and calls need not agree with the pooled ones."""
    if len(info.folds) > 1 and metrics.by_fold:
        values = ("not defined" if v is None else f"{v:.3f}" for v in metrics.by_fold.values())
        yield f"{scoring.measures[metrics.measure]} in each fold: {listing(values, 100)}."
        known = [value for value in metrics.by_fold.values() if value is not None]
        if known and (metrics.main.measures[metrics.measure] or 0) < np.mean(known) - 0.005:
            yield (
                "The figure for all is lower than their mean, since it also ranks each "
                "fold's cases against the other folds', which another model scored."
            )
    thresholds = [f"{fold.deciding.threshold:.3g}" for fold in info.folds]
    if (
        "sensitivity" in metrics.main.measures
        and len({*thresholds, f"{info.deciding.threshold:.3g}"}) > 1
    ):
        yield (
            f"Each fold set its threshold without its test slides ({listing(thresholds, 100)}), so "
            f"one probability can be called {info.classes[1]} in one fold and not in another. New "
            f"slides are all called from {info.deciding.threshold:.3g}."
        )


def left_out_of(comparison: Comparison) -> Iterator[str]:
    if seen := comparison.in_training:
        yield f"Left out, as some model knows them from its training: {count(len(seen), 'slide')}."
    for name, slides in comparison.left_out.items():
        if lacking := set(slides) - set(seen):
            yield f"Left out of {name}, as the others lack them: {count(len(lacking), 'slide')}."


def of_errors(cases: Sequence[Case]) -> str:
    """Whose slides the errors are, if patients have several."""
    errors = Counter(case.patient for case in cases if case.error is not None)
    if not errors or (worst := errors.most_common(1)[0])[1] < 2:
        return ""
    patients = len({case.patient for case in cases if case.label})
    return f"They are of {len(errors)} of the {patients} patients, and {worst[0]} has {worst[1]}."
