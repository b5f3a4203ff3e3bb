"""The measures of a survival study."""

from dataclasses import replace
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from patchlight.store.metrics import Adjusted, Performance
from patchlight.tasks import horizons, survival_metrics
from patchlight.tasks.estimates import estimate
from patchlight.tasks.horizons import IN_A_YEAR
from patchlight.tasks.intervals import Statistic, json_number
from patchlight.tasks.regressions import Fit, cox
from patchlight.tasks.scoring import LabelledPredictions, Scoring
from patchlight.text import count


class SurvivalScoring(Scoring):
    notable, effect = 0.6, "Hazard ratio"
    measures: ClassVar[dict[str, str]] = {
        "c_index": "Concordance index",
        "hazard_ratio": "Hazard ratio, high to low risk",
        "log_rank_p": "Log-rank test",
        "time_dependent_auroc": "Time-dependent AUROC",
        "calibration_slope": "Calibration slope",
        "proportional_hazards_p": "Test of proportional hazards",
    }
    explanations: ClassVar[dict[str, str]] = {
        "c_index": "The concordance index is the share of pairs in which the patient with the "
        "higher risk had the event first: 0.5 is chance.",
        "hazard_ratio": "High risk is above the median of the training patients.",
        "time_dependent_auroc": "The time-dependent AUROC is the mean over the deciles of the "
        "event times.",
        "calibration_slope": "The calibration slope is 1 if risks differ by as much as they say.",
        "proportional_hazards_p": "A small p-value for proportional hazards means that the effect "
        "of risk changes with time, so that one hazard ratio is only its average.",
    }

    def statistic(self, labelled: LabelledPredictions) -> Statistic:
        index = survival_metrics.concordance(labelled.targets, labelled.outputs[:, 0])
        return lambda rows: {"c_index": index(rows)}

    def strata(self, targets: NDArray) -> NDArray[np.int64]:
        return targets[:, 1].astype(np.int64)

    def pairs(self, targets: NDArray) -> float:
        return survival_metrics.comparable_pairs(targets)

    def performance(self, labelled: LabelledPredictions) -> Performance:
        performance, once = self.estimates(labelled), labelled.once()
        measures, intervals = performance.measures, performance.intervals
        targets, risks = once.targets, once.outputs[:, 0]
        per_year = IN_A_YEAR.get(str(self.task.time_unit))
        measures |= {key: None for key in self.measures if key not in measures}
        of_groups = cox(targets, (risks > 0)[:, None] * 1.0, once.within)
        if of_groups.coefficients:
            ratio = of_groups.coefficients[0].as_ratio()
            measures["hazard_ratio"], intervals["hazard_ratio"] = ratio.value, ratio.interval
        line = cox(targets, risks[:, None], once.within)
        if line.coefficients:
            measures["calibration_slope"] = line.coefficients[0].value
            intervals["calibration_slope"] = line.coefficients[0].interval
            measures["proportional_hazards_p"] = survival_metrics.proportional_hazards(
                targets, line.results
            )
        curves = survival_metrics.survival_curves(targets, risks, per_year)
        areas = curves.time_dependent_auroc[1]
        measures["log_rank_p"] = survival_metrics.log_rank(targets, risks > 0, once.within)
        measures["time_dependent_auroc"] = float(np.mean(areas)) if areas else None
        measures["median_follow_up"] = survival_metrics.median_follow_up(targets)
        return performance.having(
            events=int(targets[:, 1].sum()),
            horizons={
                horizon: horizons.at_horizon(once, horizon, per_year)
                for horizon in self.task.details.get("horizons", ())
                if per_year
            },
            curves=curves,
        )

    @staticmethod
    def headline(performance: Performance) -> str:
        return (
            f"c-index {estimate(performance, 'c_index', '95% interval ')}, hazard ratio of high "
            f"risk {estimate(performance, 'hazard_ratio')}, "
            f"{count(performance.events or 0, 'event')}"
        )

    def prior(self, targets: NDArray, everywhere: NDArray) -> NDArray:
        """The log rate of events, with one more event's worth of everyone's time."""
        time, events = targets.sum(axis=0)
        usual_time = everywhere[:, 0].sum() / max(everywhere[:, 1].sum(), 1)
        return np.log([(events + 1) / (time + usual_time + 1e-9)])

    def regress(self, rows: LabelledPredictions, columns: NDArray) -> Fit:
        once = np.unique(rows.patients, return_index=True)[1]
        return cox(rows.targets[once], columns[once], rows.once().within)

    def adjusted(
        self, rows: LabelledPredictions, columns: NDArray, sites: NDArray | None
    ) -> Adjusted:
        from scipy.stats import chi2

        targets, image = rows.once().targets, columns.shape[1] - 1
        events = int(targets[:, 1].sum())
        found = Adjusted(n=len(targets), events=events, columns=[], measures={}, intervals={})
        ways = {"": rows}
        if sites is not None:
            ways["_within_sites"] = replace(rows, within=sites)
        for way, compared in ways.items():
            full = self.regress(compared, columns)
            if image not in full.coefficients:
                if way and found.measures:
                    why = f"The image's score has no estimate within sites: {full.why_not[image]}."
                    found = found.having(why_not=why)
                continue
            ratio, name = full.coefficients[image].as_ratio(), f"hazard_ratio_per_sd{way}"
            found.measures[name], found.intervals[name] = ratio.value, ratio.interval
            reduced = self.regress(compared, columns[:, :image])
            gain = full.log_likelihood - reduced.log_likelihood
            found.measures[f"likelihood_ratio{way}_p"] = json_number(float(chi2.sf(2 * gain, 1)))
            if not way and reduced.scores is not None and full.scores is not None:
                found.measures["c_index_of_columns"] = _c_index(targets, reduced.scores)
                found.measures["c_index_with_risk"] = _c_index(targets, full.scores)
        return found


def _c_index(targets: NDArray, risks: NDArray) -> float:
    return survival_metrics.concordance(targets, risks)(np.ones(len(risks)))
