"""The measures of a survival study."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from patchlight.store.metrics import Adjusted, Performance
from patchlight.tasks import horizons, survival_metrics
from patchlight.tasks.estimates import estimate
from patchlight.tasks.horizons import IN_A_YEAR
from patchlight.tasks.intervals import Statistic
from patchlight.tasks.regressions import cox
from patchlight.tasks.scoring import LabelledPredictions, Scoring
from patchlight.tasks.survival_metrics import hazard_ratio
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
        if ratio := hazard_ratio(cox(targets, (risks > 0)[:, None] * 1.0, once.within)):
            measures["hazard_ratio"], intervals["hazard_ratio"] = ratio
        if hazard_ratio(line := cox(targets, risks[:, None], once.within)):
            measures["calibration_slope"] = float(line.params[0])
            intervals["calibration_slope"] = tuple(line.conf_int()[0])
            measures["proportional_hazards_p"] = survival_metrics.proportional_hazards(
                targets, line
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

    def regress(self, rows: LabelledPredictions, columns: NDArray) -> Any:
        once = np.unique(rows.patients, return_index=True)[1]
        return cox(rows.targets[once], columns[once], rows.once().within)

    def adjusted(
        self, rows: LabelledPredictions, columns: NDArray, sites: NDArray | None
    ) -> Adjusted:
        from scipy.stats import chi2

        once, first = rows.once(), np.unique(rows.patients, return_index=True)[1]
        events = int(once.targets[:, 1].sum())
        found = Adjusted(n=len(first), events=events, columns=[], measures={}, intervals={})
        ways = {"": rows} | (
            {} if sites is None else {"_within_sites": replace(rows, within=sites)}
        )
        for way, compared in ways.items():
            if ratio := hazard_ratio(fitted := self.regress(compared, columns)):
                name = f"hazard_ratio_per_sd{way}"
                found.measures[name], found.intervals[name] = ratio
                without = self.regress(compared, columns[:, :-1]) if columns.shape[1] > 1 else None
                gain = fitted.llf - (
                    without.llf if without else fitted.model.loglike(0 * fitted.params)
                )
                found.measures[f"likelihood_ratio{way}_p"] = float(chi2.sf(2 * gain, 1))
                for name, fit in (
                    (("of_columns", without), ("with_risk", fitted)) if without and not way else ()
                ):
                    risks = columns[first, : len(fit.params)] @ fit.params
                    index = survival_metrics.concordance(once.targets, risks)
                    found.measures[f"c_index_{name}"] = index(np.ones(len(first)))
        return found
