"""Survival: each patient has a time, at which an event happened or their follow-up ended."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort.cohort import Cohort, pooled_strata
from patchlight.cohort.columns import LabelRow
from patchlight.cohort.labels import Labels
from patchlight.cohort.tables import key
from patchlight.errors import InputError
from patchlight.heatmaps.summary import Scale, Summary
from patchlight.models.mean_pooling import partial_likelihood
from patchlight.settings import TIME_SETTINGS, Settings
from patchlight.stats import survival as horizons, survival as survival_metrics
from patchlight.stats.intervals import Statistic, estimate, json_number
from patchlight.stats.regressions import FEWEST_EVENTS, Fit, cox
from patchlight.stats.survival import FEWEST_FOLLOWED, GROUPS, IN_A_YEAR, in_years
from patchlight.store.metrics import Adjusted, Performance
from patchlight.store.model_info import Calibration, ModelInfo
from patchlight.store.predictions import BagPrediction
from patchlight.tasks.base import Display, HeldOut, Legend, Loss, Methods, Task, Truth
from patchlight.tasks.calibration import TEMPERATURES, is_at_limit, too_few
from patchlight.tasks.scoring import LabelledPredictions, Scoring
from patchlight.tasks.survival_times import read_times, time_unit
from patchlight.text import count, listing, percent

if TYPE_CHECKING:
    from patchlight.models.objective import Objective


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


_KINDS = ("censored", "with an event")


class SurvivalDisplay(Display):
    uncalibrated = "Its risks rank the patients, but are not on the scale of a log hazard."

    def cells(self, prediction: BagPrediction) -> dict[str, object]:
        risks = {f"risk_{horizon}": risk for horizon, risk in prediction.risks.items()}
        return {"risk": prediction.logits[0], "risk_group": prediction.prediction, **risks}

    def label_cells(self, label: str | None) -> dict[str, object]:
        time, event = (None, None) if label is None else self.task.targets([label])[0].tolist()
        return {"time": time, "event": event}

    def listed(self, prediction: BagPrediction) -> tuple[str, float]:
        return "Risk", prediction.logits[0]

    def positives(self, prediction: BagPrediction) -> dict[str, bool]:
        return {f"{GROUPS[1]} risk": prediction.prediction == GROUPS[1]}

    def group(self, label: str) -> str | None:
        return _KINDS[label.startswith("event")]

    def doubt(self, prediction: BagPrediction) -> float:
        return math.exp(-abs(prediction.logits[0]))

    def legend(
        self, prediction: BagPrediction, info: ModelInfo, calibration: Calibration
    ) -> Legend:
        risk, group = prediction.logits[0], prediction.prediction
        hazard = f"{math.exp(min(risk, 20)):.2g} times that of the median training patient"
        scale = Scale([f"{risk:+.2f} ({group})"], ("lower risk", "higher risk"), [0.0])
        facts = {f"Chance of the event by {h}": percent(p) for h, p in prediction.risks.items()}
        return Legend("risk", Summary(f"{group} risk", {"Hazard": hazard, **facts}), scale)

    def methods(self, info: ModelInfo) -> Methods:
        status = self.task.columns()
        event = status.get("event") or f"that {status['censored']} denies"
        slope = "" if info.deciding.why_not else "a slope from a Cox regression, and "
        return Methods(
            objective=f"with the event {event}, by Cox's partial likelihood",
            strata="event",
            mean_pooling="ridge Cox regression",
            calibration=f"{slope}risk groups cut at the training patients' median",
            measures="The concordance index is Harrell's. Hazard ratios are from Cox regressions "
            "with Efron's ties, proportional hazards were tested on Schoenfeld's residuals against "
            "the rank of time, and follow-up is by reverse Kaplan-Meier. Brier scores and "
            "time-dependent AUROCs have inverse probability of censoring weights.",
        )


class Survival(Task):
    """The output is a risk: the log hazard against the median training patient's.

    If the unit of time is known, `details` has it, the horizons, and the longest that could be one.
    """

    name = "survival"
    display_type, scoring_type = SurvivalDisplay, SurvivalScoring

    @classmethod
    def read(cls, labels: Labels, slides: Collection[str], settings: Settings) -> Self:
        columns = labels.columns
        named = {"censored" if columns.is_status_censoring else "event": columns.status}
        named |= {"follow_up": columns.follow_up, "start": columns.start}
        details: dict[str, tuple[str, ...]] = {
            setting: (name,) for setting, name in named.items() if name
        }
        times = read_times(labels, slides)[0]
        if unit := time_unit(labels, slides, settings.time_unit):
            followed = sorted({labels.rows[s].patient: t for s, (t, _) in times.items()}.values())
            longest = min(followed[-FEWEST_FOLLOWED:], default=0) / IN_A_YEAR[unit]
            details |= {"time_unit": (unit,), "longest_years": (f"{longest:.6g}",)}
        elif settings.horizon:
            raise _no_unit(labels)
        if not any(had_event for _, had_event in times.values()):
            held = listing(map(repr, labels.column(str(columns.status), slides).values))
            raise InputError(
                f"No slide has an event: '{columns.status}' holds only {held}, which is read as "
                "censored. Check --event, or --censored."
            )
        task = cls(labels.target, ("risk",), "risk", details=details)
        return task.showing(settings.positive).at(settings.horizon)

    def at(self, horizons: Sequence[str]) -> Self:
        if not horizons:
            return self
        if "longest_years" not in self.details:
            raise InputError(
                "This model knows no unit of time, so it has no absolute risks. Leave --horizon "
                "out, or train again with --time-unit."
            )
        longest = float(self.details["longest_years"][0])
        if late := [horizon for horizon in horizons if in_years(horizon) > longest]:
            raise InputError(
                f"--horizon {late[0]} is too late: fewer than {FEWEST_FOLLOWED} of the training "
                f"patients were followed for over {longest:.3g} years. Give an earlier one, or "
                "check --time-unit."
            )
        return replace(self, details=self.details | {"horizons": tuple(horizons)})

    def against(self, labels: Labels, settings: Settings) -> Self:
        task, target = super().against(labels, settings), str(labels.target)
        unit = time_unit(labels, labels.rows, settings.time_unit)
        unit = unit or (self.time_unit if key(target) == key(str(self.target)) else None)
        if not unit and task.details.get("horizons"):
            raise _no_unit(labels)
        return replace(task, details=task.details | {"time_unit": (unit,) if unit else ()})

    def columns(self) -> dict[str, object]:
        return super().columns() | {
            name: self.details[name][0] for name in TIME_SETTINGS if name in self.details
        }

    def truth(self, labels: Labels, slides: Collection[str]) -> Truth:
        times, readings = read_times(labels, slides)
        texts = {
            s: f"{'event' if had_event else 'censored'} at {time:.12g}"
            for s, (time, had_event) in times.items()
        }
        return Truth.of(labels, texts, readings)

    def cohort(self, rows: dict[str, LabelRow], folds: int) -> Cohort:
        kinds = {s: str(self.display.group(str(row.label))) for s, row in rows.items()}
        cohort = Cohort(rows, _KINDS[::-1], kinds, "group")
        # Too few events are refused as the folds are dealt, but nobody need be censored.
        is_few = cohort.patient_counts()[_KINDS[True]] < folds
        return cohort if is_few else pooled_strata(rows, kinds, cohort.strata, folds)

    def targets(self, labels: Sequence[str]) -> NDArray:
        pairs = [(float(label.split()[-1]), label.startswith("event")) for label in labels]
        return np.array(pairs, np.float64).reshape(-1, 2)

    def objective(self, trained: NDArray | None) -> "Objective":
        from patchlight.models.objective import PartialLikelihood

        return PartialLikelihood()

    def calibrate(self, held_out: HeldOut, trained: NDArray, coverage: float) -> Calibration:
        """A slope from a Cox regression on held-out bags. The training median becomes 0."""
        from scipy.optimize import minimize_scalar

        likelihood = self.loss(held_out.targets, trained, held_out.folds)

        def loss(temperature: float) -> float:
            fit = likelihood(held_out.outputs / temperature)[0]
            return fit + (math.log(temperature) / held_out.doubt) ** 2 / 2

        assert held_out.of_trained is not None
        temperature, why_not = 1.0, too_few(held_out, 0.9)
        if (events := int(held_out.targets[:, 1].sum())) < FEWEST_EVENTS:
            why_not = why_not or f"the held-out patients had {count(events, 'event')}"
        if not why_not:
            temperature = float(minimize_scalar(loss, bounds=TEMPERATURES, method="bounded").x)
        risks = held_out.of_trained()[:, 0] / temperature
        median, per_year = float(np.median(risks)), IN_A_YEAR.get(str(self.time_unit))
        return Calibration(
            temperature=temperature,
            offset=(-median,),
            parameters=horizons.baseline_hazard(trained, risks - median, per_year)
            if per_year
            else {},
            why_not=why_not,
            is_at_limit=is_at_limit(temperature, TEMPERATURES),
        )

    def loss(self, targets: NDArray, trained: NDArray, folds: NDArray | None = None) -> Loss:
        """Each fold's risks have a level of their own, so patients are compared within folds."""
        folds = np.zeros(len(targets)) if folds is None else folds
        strata = [folds == fold for fold in np.unique(folds)]

        def of_risks(risks: NDArray) -> tuple[float, NDArray]:
            total, gradient = 0.0, np.zeros_like(risks)
            for rows in strata:
                value, gradient[rows, 0] = partial_likelihood(targets[rows], risks[rows, 0])
                total += value
            return total, gradient

        return of_risks

    def predict(self, outputs: NDArray, calibration: Calibration) -> BagPrediction:
        risk = calibration.apply(outputs).item()
        prediction = BagPrediction(logits=(risk,), prediction=GROUPS[risk > 0])
        return self.with_risks(prediction, calibration)

    def with_risks(self, prediction: BagPrediction, calibration: Calibration) -> BagPrediction:
        if not (asked := self.details.get("horizons")) or not calibration.parameters:
            return prediction
        risks = horizons.absolute_risks(prediction.logits[0], calibration.parameters, asked)
        return prediction.model_copy(update={"risks": risks})


def _no_unit(labels: Labels) -> InputError:
    return InputError(
        f"A risk at a horizon needs the unit of '{labels.target}'. Give --time-unit days, months "
        "or years."
    )
