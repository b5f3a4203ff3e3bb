"""The tables that only some results have, as text."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from patchlight.store.metrics import Adjusted, Metrics, Performance
from patchlight.tasks import horizons
from patchlight.tasks.class_scoring import ClassScoring
from patchlight.tasks.estimates import Estimate, estimate, p_text, paired_estimate
from patchlight.tasks.scoring import Scoring
from patchlight.text import in_terms_of, listing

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
            **{ClassScoring.measures[key]: estimate(target, key) for key in _OF_A_TARGET},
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
        | {ClassScoring.measures[key]: estimate(test, key) for key in test.measures}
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
