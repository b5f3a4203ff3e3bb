"""The tables that only some results have, as text."""

from patchlight.store.metrics import Metrics
from patchlight.tasks.class_metrics import CLASS_MEASURES
from patchlight.tasks.estimates import Estimate, estimate
from patchlight.text import listing

Table = list[dict[str, Estimate]]
_OF_A_TARGET = ("auroc", "average_precision", "sensitivity", "specificity", "calibration_error")
_ADJUSTED = {
    "hazard_ratio_per_sd": "Adjusted hazard ratio, per standard deviation of risk",
    "likelihood_ratio_p": "Likelihood-ratio test",
    "c_index_of_columns": "Concordance of the columns, as fitted on these patients",
    "c_index_with_risk": "The same, with risk",
}


def further_tables(metrics: Metrics) -> dict[str, Table]:
    """By their headings."""
    tables: dict[str, Table] = {}
    for name, target in metrics.main.targets.items():
        row = {
            "Target": Estimate(name),
            f"{metrics.main_level.capitalize()}s": Estimate(str(target.n)),
            "Positive": Estimate(f"{target.prevalence['positive']:.0%}"),
            **{CLASS_MEASURES[key]: estimate(target, key) for key in _OF_A_TARGET},
        }
        if metrics.baseline:
            row["Baseline's AUROC"] = estimate(metrics.baseline.targets[name], "auroc")
        tables.setdefault("Each target", []).append(row)
    if adjusted := metrics.adjusted:
        row = {"Patients": Estimate(str(adjusted.n)), "Events": Estimate(str(adjusted.events))}
        row |= {_ADJUSTED[key]: estimate(adjusted, key) for key in adjusted.measures}
        row |= {"Not tested": Estimate(adjusted.why_not)} if adjusted.why_not else {}
        tables[f"Does risk add to {listing(adjusted.columns, 20)}?"] = [row]
    return tables
