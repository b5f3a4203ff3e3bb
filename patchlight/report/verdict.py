"""A result in words and in tables: the report's headline, and the tables that only some have."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from patchlight.report.slides import Case
from patchlight.stats import survival as horizons
from patchlight.stats.intervals import Estimate, estimate, p_text, paired_estimate
from patchlight.store.metrics import Adjusted, Comparison, Difference, Metrics, Performance
from patchlight.store.model_info import ModelInfo
from patchlight.tasks.scoring import MEASURE_NAMES, Scoring
from patchlight.text import count, in_terms_of, listing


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


_OF_A_TARGET = (
    "auroc",
    "average_precision",
    "sensitivity",
    "specificity",
    "tests_saved",
    "calibration_error",
)
_ADJUSTED = {
    "hazard_ratio_per_sd": "Hazard ratio, per standard deviation of the image's risk",
    "likelihood_ratio_p": "Likelihood-ratio test",
    "hazard_ratio_per_sd_within_sites": "The same ratio, stratified by site",
    "likelihood_ratio_within_sites_p": "Its test",
}


class Table(NamedTuple):
    heading: str
    rows: list[dict[str, Estimate]]
    note: str = ""


def prefixed(metrics: Metrics) -> dict[str, Metrics]:
    """The figures and the evaluations beneath them, by the start of their files' names."""
    others = enumerate(metrics.other_endpoints.values(), 2)
    latest = {"evaluation_": metrics.evaluation} if metrics.evaluation else {}
    return {"": metrics, **latest, **{f"evaluation{number}_": part for number, part in others}}


def further_tables(scoring: Scoring, metrics: Metrics) -> dict[str, Table]:
    """By the names of their files."""
    tables = {
        "added_value": _added_value(scoring, metrics),
        "table_1": _targets(metrics)
        if metrics.main.targets
        else _adjusted(metrics.adjusted, metrics.unit),
        "at_prevalence": _at_prevalence(metrics.at_prevalence),
        "horizons": Table(
            "Absolute risk",
            list(_horizons(metrics)),
            "Expected is the mean predicted risk, and observed the Kaplan-Meier estimate. A Brier "
            "score is the mean squared error, so lower is better. A horizon to which fewer than "
            f"{horizons.FEWEST_FOLLOWED} patients were followed has no figures.",
        ),
    }
    return {name: table for name, table in tables.items() if table.rows}


def _added_value(scoring: Scoring, metrics: Metrics) -> Table:
    heading = "What the image adds to the covariates"
    if not (metrics.clinical_model and metrics.image_model):
        return Table(heading, [])
    rows = [
        {
            "Measure": Estimate(scoring.measures[key]),
            "Clinical model": estimate(metrics.clinical_model, key),
            "Image model": estimate(metrics.image_model, key),
            "Combined model": estimate(metrics.main, key),
            "Combined minus clinical": paired_estimate(paired),
            "Test": Estimate(p_text(paired.p_value)),
        }
        for key, paired in metrics.added_value.items()
    ]
    return Table(
        heading,
        rows,
        "The three models are scored as they were saved, and none is fitted again for this table.",
    )


def _targets(metrics: Metrics) -> Table:
    rows = []
    for name, target in metrics.main.targets.items():
        row = {
            "Target": Estimate(name),
            f"{metrics.main_level.capitalize()}s": Estimate(str(target.n)),
            "Positive": Estimate(f"{target.prevalence['positive']:.0%}"),
            **{MEASURE_NAMES[key]: estimate(target, key) for key in _OF_A_TARGET},
        }
        if metrics.baseline:
            row["Baseline's AUROC"] = estimate(metrics.baseline.targets[name], "auroc")
        rows.append(row)
    return Table("Each target", rows)


def _adjusted(adjusted: Adjusted | None, unit: str) -> Table:
    if not (adjusted and (adjusted.measures or adjusted.why_not)):
        return Table("", [])
    row = {f"{unit.capitalize()}s": Estimate(str(adjusted.n))}
    row |= {"Events": Estimate(str(adjusted.events))} if adjusted.events else {}
    row |= {
        name: estimate(adjusted, key) for key, name in _ADJUSTED.items() if key in adjusted.measures
    }
    row |= {"Not tested": Estimate(in_terms_of(unit, adjusted.why_not))} if adjusted.why_not else {}
    return Table(
        f"The image's score, adjusted for {listing(adjusted.columns or ['the site'], 20)}",
        [row],
        "This regression is fitted on the patients that it describes. It tests for an association, "
        "which can be clear where predictions gain little.",
    )


def _at_prevalence(tests: Mapping[str, Performance]) -> Table:
    rows = [
        {
            "Positive": Estimate(name),
            "Prevalence": Estimate(f"{100 * test.prevalence['positive']:g}%"),
        }
        | {MEASURE_NAMES[key]: estimate(test, key) for key in test.measures}
        for name, test in tests.items()
    ]
    return Table(
        "At another prevalence",
        rows,
        "These follow from the sensitivity and specificity by Bayes' rule.",
    )


def _horizons(metrics: Metrics) -> Iterator[dict[str, Estimate]]:
    for horizon in metrics.main.horizons:
        for name, performance in metrics.models.items():
            if at := performance.horizons.get(horizon):
                row = {"By": Estimate(horizon), "Model": Estimate(name)}
                yield row | {words: estimate(at, key) for key, words in horizons.MEASURES.items()}
