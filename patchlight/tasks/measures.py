"""The table of measures: each metric of each task is declared here, once.

To add a metric, add its record to its task's table, and compute it under the same key in that
task's `Scoring`. Reports, comparisons and the exported tables then show it.
"""

import math
from dataclasses import dataclass

from patchlight.stats.intervals import SIGNED, UNIT
from patchlight.store.metrics import Interval

NOT_NEGATIVE = (0.0, math.inf)
UNBOUNDED = (-math.inf, math.inf)


@dataclass(frozen=True)
class Measure:
    """One metric.

    Attributes:
        key: Its key in metrics.json.
        name: Its name in reports.
        explanation: A note under the table of results, for readers who may not know the metric.
        range: Its lowest and highest possible values. A jackknife interval stays within them.
        by_group: Whether the tables of sites and subgroups show it for a binary classifier.
        by_target: Whether the table of a multilabel model's targets shows it.
        in_benchmark: Whether the table of `benchmark` shows it beside the main measure.
    """

    key: str
    name: str
    explanation: str = ""
    range: Interval = UNIT
    by_group: bool = False
    by_target: bool = False
    in_benchmark: bool = False


# The first measure of a task is its main measure.
CLASS_MEASURES = (
    Measure(
        "auroc",
        "AUROC",
        "AUROC is the area under the ROC curve: 0.5 is chance, and 1 is perfect.",
        by_group=True,
        by_target=True,
    ),
    Measure("average_precision", "Average precision", by_target=True),
    Measure("balanced_accuracy", "Balanced accuracy", in_benchmark=True),
    Measure("accuracy", "Accuracy"),
    Measure("sensitivity", "Sensitivity", by_group=True, by_target=True),
    Measure("specificity", "Specificity", by_group=True, by_target=True),
    Measure(
        "ppv",
        "Positive predictive value",
        "Predictive values hold only at this cohort's prevalence.",
        by_group=True,
    ),
    Measure("npv", "Negative predictive value", by_group=True),
    Measure(
        "tests_saved",
        "Tests saved",
        "Tests saved is the share predicted negative, whom a pre-screening would not send on to a "
        "confirming test.",
        by_group=True,
        by_target=True,
    ),
    Measure(
        "calibration_error",
        "Calibration error",
        "Calibration error is the mean gap between a class's predicted probability and its "
        "observed frequency.",
        by_target=True,
    ),
    Measure(
        "set_coverage",
        "Sets that hold the label",
        "A set is the classes that cannot be ruled out for a case.",
    ),
    Measure("single_class_sets", "Sets of one class"),
)

MULTILABEL_MEASURES = (
    Measure(
        "auroc",
        "Mean AUROC",
        "Means are over the targets, each on those who were tested for it. An AUROC of 0.5 is "
        "chance.",
    ),
    Measure("average_precision", "Mean average precision"),
)

REGRESSION_MEASURES = (
    Measure("pearson", "Pearson's correlation", range=SIGNED),
    Measure("spearman", "Spearman's correlation", range=SIGNED),
    Measure(
        "mae",
        "Mean absolute error",
        "Errors and widths are in the target's own units.",
        range=NOT_NEGATIVE,
        in_benchmark=True,
    ),
    Measure(
        "r2",
        "R²",
        "R² is 0 for always predicting the mean, and 1 for no error.",
        range=(-math.inf, 1),
    ),
    Measure("interval_coverage", "Intervals that hold the value"),
    Measure("interval_width", "Width of an interval", range=NOT_NEGATIVE),
)

ORDINAL_MEASURES = (
    Measure(
        "kappa",
        "Quadratic kappa",
        "Quadratic kappa is 0 for chance and 1 for full agreement; far misses count most.",
        range=SIGNED,
    ),
    Measure(
        "spearman",
        "Spearman's correlation",
        "The correlation is of the model's score, before that is cut into grades.",
        range=SIGNED,
    ),
    Measure("accuracy", "Exactly right", in_benchmark=True),
    Measure("within_one", "Within one grade"),
)

SURVIVAL_MEASURES = (
    Measure(
        "c_index",
        "Concordance index",
        "The concordance index is the share of pairs in which the patient with the higher risk had "
        "the event first: 0.5 is chance.",
    ),
    Measure(
        "hazard_ratio",
        "Hazard ratio, high to low risk",
        "High risk is above the median of the training patients.",
        range=NOT_NEGATIVE,
    ),
    Measure("log_rank_p", "Log-rank test"),
    Measure(
        "time_dependent_auroc",
        "Time-dependent AUROC",
        "The time-dependent AUROC is the mean over the deciles of the event times.",
    ),
    Measure(
        "calibration_slope",
        "Calibration slope",
        "The calibration slope is 1 if hazards differ by as much as the model predicts.",
        range=UNBOUNDED,
    ),
    Measure(
        "proportional_hazards_p",
        "Test of proportional hazards",
        "A small p-value for proportional hazards means that the effect of risk changes with time, "
        "so that one hazard ratio is only its average.",
    ),
)

# Of a survival model's absolute risks at a horizon.
HORIZON_MEASURES = (
    Measure("expected", "Expected"),
    Measure("observed", "Observed"),
    Measure("brier", "Brier score"),
    Measure("brier_of_the_mean", "Brier score of one risk for all"),
    Measure("auroc", "AUROC"),
)

# Of a Cox regression on the image's risk and the covariates.
ADJUSTED_MEASURES = (
    Measure(
        "hazard_ratio_per_sd",
        "Hazard ratio, per standard deviation of the image's risk",
        range=NOT_NEGATIVE,
    ),
    Measure("likelihood_ratio_p", "Likelihood-ratio test"),
    Measure(
        "hazard_ratio_per_sd_within_sites",
        "The same ratio, stratified by site",
        range=NOT_NEGATIVE,
    ),
    Measure("likelihood_ratio_within_sites_p", "Its test"),
)

ALL_MEASURES = (
    *CLASS_MEASURES,
    *MULTILABEL_MEASURES,
    *REGRESSION_MEASURES,
    *ORDINAL_MEASURES,
    *SURVIVAL_MEASURES,
    *HORIZON_MEASURES,
    *ADJUSTED_MEASURES,
)
