"""A result in words and in tables: the report's headline, and the tables that only some have."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from patchlight.cohort.tables import column_in_words
from patchlight.report.slides import Case
from patchlight.stats.intervals import Estimate, estimate, p_text, paired_estimate
from patchlight.stats.survival import FEWEST_FOLLOWED
from patchlight.store.metrics import Adjusted, Comparison, Difference, Metrics, Performance
from patchlight.store.model_info import ModelInfo
from patchlight.tasks.measures import ADJUSTED_MEASURES, CLASS_MEASURES, HORIZON_MEASURES
from patchlight.tasks.scoring import MEASURE_NAMES, Scoring
from patchlight.text import count, in_terms_of, listing


def verdict(scoring: Scoring, info: ModelInfo, metrics: Metrics, cases: Sequence[Case]) -> str:
    """The report's headline: who was tested, the main measure, and how to judge it."""
    key = scoring.main_measure()
    inputs = f" from the image and {listing(info.covariates)}" if info.clinical else ""
    result = f"{scoring.measures[key]} {estimate(metrics.main, key, '95% interval ')}"
    target = _what(info, metrics)
    sentences = [f"In {_who(metrics, cases)}, the model predicted {target}{inputs}: {result}."]
    sentences += within_groups(scoring, metrics)
    context = _context(scoring, info, metrics)
    if context:
        sentences.append(context)
    if metrics.renamed_labels:
        sentences.append(f"The table's values were renamed: {renamed_labels(metrics)}.")
    return " ".join(sentences)


def _what(info: ModelInfo, metrics: Metrics) -> str:
    """The target. Renamed classes are named, since the column's name may promise more."""
    column = metrics.target or str(info.target)
    target = column_in_words(column) if column.isdecimal() else f"'{column}'"
    if metrics.renamed_labels and metrics.main.confusion:
        return f"{target} as {' or '.join(metrics.main.confusion)}"
    return target


def renamed_labels(metrics: Metrics) -> str:
    """What --classes and --recode did to the labels, such as "0 to benign; 1, 2 to cancer"."""
    return "; ".join(f"{listing(old, 12)} to {new}" for new, old in metrics.renamed_labels.items())


def _who(metrics: Metrics, cases: Sequence[Case]) -> str:
    """The patients or slides that the main measure is of."""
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
    """A sentence with the figure within groups, for each confounder that predicts the label."""
    for noun, overall in metrics.confounders.items():
        key = overall.measure
        name = scoring.measures[key].removeprefix("Mean ")
        by_target = overall.targets if overall.targets else {"": overall}
        for target, groups in by_target.items():
            if not groups.predicts_label or not groups.within:
                continue
            subject = f"the {name} of {target}" if target else f"the {name}"
            if groups.within.measures[key] is None:
                yield (
                    f"Within one {noun}, {subject} cannot be measured, as no {noun} has "
                    "different outcomes."
                )
            else:
                yield f"Within one {noun}, {subject} is {estimate(groups.within, key)}."


def _context(scoring: Scoring, info: ModelInfo, metrics: Metrics) -> str:
    """The one sentence that helps most to judge the main measure, if there is any."""
    main = metrics.main
    key = scoring.main_measure()
    subject = "The overall figure" if any(within_groups(scoring, metrics)) else "That"
    if key in main.intervals and main.intervals[key][0] <= scoring.chance:
        return f"{subject} is not clearly better than chance."
    aim = info.aim_for(metrics.positive)
    if aim and "sensitivity" in main.intervals and "specificity" in main.intervals:
        return (
            f"Set for {aim}, it had a sensitivity of {estimate(main, 'sensitivity')} and a "
            f"specificity of {estimate(main, 'specificity')}, and predicted "
            f"{main.measures['tests_saved']:.0%} negative."
        )
    if metrics.clinical_model and key in metrics.added_value:
        other = f"the {estimate(metrics.clinical_model, key).value} of the clinical model alone"
        return f"{subject} is {_compared(metrics.added_value[key], other)}."
    if metrics.baseline and key in metrics.against_baseline:
        other = f"the {estimate(metrics.baseline, key).value} of a linear baseline"
        return f"{subject} is {_compared(metrics.against_baseline[key], other)}."
    return ""


def _compared(paired: Difference, other: str) -> str:
    """How a figure compares with `other`, and by how much."""
    low, high = paired.interval
    if low > 0:
        relation = "better than"
    elif high < 0:
        relation = "worse than"
    else:
        relation = "not clearly different from"
    difference = f"{paired_estimate(paired)}, {p_text(paired.p_value)}"
    return f"{relation} {other}: the difference is {difference}"


def tuning_table(info: ModelInfo) -> list[dict[str, str]]:
    """A row for each combination that --tune tried, with each fold's measure and loss."""
    rows = []
    for number, first in enumerate(info.folds[0].trials):
        row = {name.replace("_", " ").capitalize(): str(v) for name, v in first.values.items()}
        for fold in info.folds:
            trial = fold.trials[number]
            measure = "not defined" if trial.measure is None else f"{trial.measure:.3f}"
            if trial.loss is not None:
                measure += f" ({trial.loss:.3f})"
            row[f"Fold {fold.name}"] = f"{measure} ✓" if trial.values == fold.tuned else measure
        rows.append(row)
    return rows


def of_folds(scoring: Scoring, info: ModelInfo, metrics: Metrics) -> Iterator[str]:
    """Why a fold's figures and predictions need not agree with the pooled ones."""
    if len(info.folds) > 1 and metrics.by_fold:
        values = ("not defined" if v is None else f"{v:.3f}" for v in metrics.by_fold.values())
        yield f"{scoring.measures[metrics.measure]} in each fold: {listing(values, 100)}."
        known = [value for value in metrics.by_fold.values() if value is not None]
        if known and (metrics.main.measures[metrics.measure] or 0) < np.mean(known) - 0.005:
            yield (
                "The figure for all is lower than their mean, since it also ranks each "
                "fold's cases against the other folds', which another model scored."
            )
    thresholds = [f"{fold.final_calibration.threshold:.3g}" for fold in info.folds]
    final = f"{info.final_calibration.threshold:.3g}"
    if "sensitivity" in metrics.main.measures and any(fold != final for fold in thresholds):
        of_folds = (
            f"Each fold set its threshold without its test slides ({listing(thresholds, 100)}), so "
            f"the same probability can give {info.classes[1]} in one fold and not in another."
        )
        if len(set(thresholds)) == 1:
            of_folds = f"Each fold set its threshold without its test slides, at {thresholds[0]}."
        yield f"{of_folds} All new slides get the threshold {final}."


def left_out_of(comparison: Comparison) -> Iterator[str]:
    """A sentence for each reason why a comparison leaves slides out."""
    seen = comparison.in_training
    if seen:
        yield f"Left out, as some model knows them from its training: {count(len(seen), 'slide')}."
    for name, slides in comparison.left_out.items():
        lacking = set(slides) - set(seen)
        if lacking:
            yield f"Left out of {name}, as the others lack them: {count(len(lacking), 'slide')}."


def of_errors(cases: Sequence[Case]) -> str:
    """How the wrongly predicted slides are spread over patients, if some patient has several."""
    errors = Counter(case.patient for case in cases if case.error is not None)
    if not errors:
        return ""
    worst, most = errors.most_common(1)[0]
    if most < 2:
        return ""
    patients = len({case.patient for case in cases if case.label})
    return f"They are of {len(errors)} of the {patients} patients, and {worst} has {most}."


class Table(NamedTuple):
    """A table of the report, whose rows are keyed by the columns' headings."""

    heading: str
    rows: list[dict[str, Estimate]]
    note: str = ""


def prefixed(metrics: Metrics) -> dict[str, Metrics]:
    """The metrics and each of their evaluations, by the prefix of their files' names."""
    parts = {"": metrics}
    if metrics.evaluation:
        parts["evaluation_"] = metrics.evaluation
    for number, endpoint in enumerate(metrics.other_endpoints.values(), 2):
        parts[f"evaluation{number}_"] = endpoint
    return parts


def further_tables(scoring: Scoring, metrics: Metrics) -> dict[str, Table]:
    """The tables that only some results have, by the names of their files."""
    if metrics.main.targets:
        first_table = _targets(metrics)
    else:
        first_table = _adjusted(metrics.adjusted, metrics.unit)
    tables = {
        "added_value": _added_value(scoring, metrics),
        "table_1": first_table,
        "at_prevalence": _at_prevalence(metrics.at_prevalence),
        "horizons": _horizons(metrics),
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
        }
        for measure in CLASS_MEASURES:
            if measure.by_target:
                row[measure.name] = estimate(target, measure.key)
        if metrics.baseline:
            row["Baseline's AUROC"] = estimate(metrics.baseline.targets[name], "auroc")
        rows.append(row)
    return Table("Each target", rows)


def _adjusted(adjusted: Adjusted | None, unit: str) -> Table:
    if not (adjusted and (adjusted.measures or adjusted.why_not)):
        return Table("", [])
    row = {f"{unit.capitalize()}s": Estimate(str(adjusted.n))}
    if adjusted.events:
        row["Events"] = Estimate(str(adjusted.events))
    for measure in ADJUSTED_MEASURES:
        if measure.key in adjusted.measures:
            row[measure.name] = estimate(adjusted, measure.key)
    if adjusted.why_not:
        row["Not tested"] = Estimate(in_terms_of(unit, adjusted.why_not))
    return Table(
        f"The image's score, adjusted for {listing(adjusted.columns or ['the site'], 20)}",
        [row],
        "This regression is fitted on the patients that it describes. It tests for an association, "
        "which can be clear where predictions gain little.",
    )


def _at_prevalence(tests: Mapping[str, Performance]) -> Table:
    rows = []
    for name, test in tests.items():
        prevalence = f"{100 * test.prevalence['positive']:g}%"
        row = {"Positive": Estimate(name), "Prevalence": Estimate(prevalence)}
        for key in test.measures:
            row[MEASURE_NAMES[key]] = estimate(test, key)
        rows.append(row)
    note = "These follow from the sensitivity and specificity by Bayes' rule."
    return Table("At another prevalence", rows, note)


def _horizons(metrics: Metrics) -> Table:
    rows = []
    for horizon in metrics.main.horizons:
        for name, performance in metrics.models.items():
            if horizon not in performance.horizons:
                continue
            row = {"By": Estimate(horizon), "Model": Estimate(name)}
            for measure in HORIZON_MEASURES:
                row[measure.name] = estimate(performance.horizons[horizon], measure.key)
            rows.append(row)
    note = (
        "Expected is the mean predicted risk, and observed the Kaplan-Meier estimate. A Brier "
        "score is the mean squared error, so lower is better. A horizon to which fewer than "
        f"{FEWEST_FOLLOWED} patients were followed has no figures."
    )
    return Table("Absolute risk", rows, note)
