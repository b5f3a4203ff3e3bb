"""Survival: each patient has a time, at which an event happened or their follow-up ended."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort.cohort import Cohort, pooled_strata
from patchlight.cohort.columns import LabelRow
from patchlight.cohort.labels import Labels
from patchlight.cohort.tables import key
from patchlight.errors import InputError
from patchlight.heatmaps.records import Scale, Summary
from patchlight.models.mean_pooling import partial_likelihood
from patchlight.settings import TIME_SETTINGS, Settings
from patchlight.stats import survival as survival_metrics
from patchlight.stats.intervals import Statistic, estimate, json_number
from patchlight.stats.regressions import FEWEST_EVENTS, Fit, cox
from patchlight.stats.survival import FEWEST_FOLLOWED, HIGH_RISK, IN_A_YEAR, LOW_RISK, in_years
from patchlight.store.metrics import Adjusted, Performance
from patchlight.store.model_info import Calibration, ModelInfo
from patchlight.store.predictions import BagPrediction
from patchlight.tasks.base import Display, HeldOut, Legend, Loss, Methods, Task, Truth
from patchlight.tasks.calibration import TEMPERATURES, is_at_limit, too_few
from patchlight.tasks.measures import HORIZON_MEASURES, SURVIVAL_MEASURES
from patchlight.tasks.scoring import LabelledPredictions, Scoring
from patchlight.tasks.survival_times import TimeToEvent, read_times, time_unit
from patchlight.text import count, listing, percent

if TYPE_CHECKING:
    from patchlight.models.objective import Objective
# The two strata of a cohort.
WITH_EVENT = "with an event"
CENSORED = "censored"


class SurvivalScoring(Scoring["Survival"]):
    declared = SURVIVAL_MEASURES
    notable = 0.6
    effect = "Hazard ratio"
    has_adjusted_tests = True

    def statistic(self, labelled: LabelledPredictions) -> Statistic:
        index = survival_metrics.concordance(labelled.targets, labelled.outputs[:, 0])
        return lambda rows: {"c_index": index(rows)}

    def strata(self, targets: NDArray) -> NDArray[np.int64]:
        return targets[:, 1].astype(np.int64)

    def pairs(self, targets: NDArray) -> float:
        return survival_metrics.comparable_pairs(targets)

    def performance(self, labelled: LabelledPredictions) -> Performance:
        performance = self.estimates(labelled)
        measures = performance.measures
        intervals = performance.intervals
        for measure in self.declared:
            measures.setdefault(measure.key, None)

        patients = labelled.once()
        targets = patients.targets
        risks = patients.outputs[:, 0]
        is_high = risks > 0
        on_group = cox(targets, is_high[:, None].astype(float), patients.within)
        if on_group.coefficients:
            ratio = on_group.coefficients[0].as_ratio()
            measures["hazard_ratio"] = ratio.value
            intervals["hazard_ratio"] = ratio.interval
        on_risk = cox(targets, risks[:, None], patients.within)
        if on_risk.coefficients:
            measures["calibration_slope"] = on_risk.coefficients[0].value
            intervals["calibration_slope"] = on_risk.coefficients[0].interval
            measures["proportional_hazards_p"] = survival_metrics.proportional_hazards(
                targets, on_risk.results
            )
        curves = survival_metrics.survival_curves(targets, risks, self.task.times_in_a_year)
        _, areas = curves.time_dependent_auroc
        measures["log_rank_p"] = survival_metrics.log_rank(targets, is_high, patients.within)
        measures["time_dependent_auroc"] = float(np.mean(areas)) if areas else None
        measures["median_follow_up"] = survival_metrics.median_follow_up(targets)
        return performance.having(
            events=_count_events(targets), horizons=self._at_horizons(patients), curves=curves
        )

    def _at_horizons(self, patients: LabelledPredictions) -> dict[str, Performance]:
        """How good the absolute risks are at each horizon."""
        per_year = self.task.times_in_a_year
        if not per_year:
            return {}
        found = {}
        for horizon in self.task.horizons:
            risks = np.array([prediction.risks[horizon] for prediction in patients.predictions])
            time = in_years(horizon) * per_year
            at = survival_metrics.at_horizon(patients.targets, risks, patients.patients, time)
            for measure in HORIZON_MEASURES:
                at.measures.setdefault(measure.key, None)
            found[horizon] = at
        return found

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
        patients = rows.once()
        return cox(patients.targets, columns[rows.first_rows()], patients.within)

    def adjusted(
        self, rows: LabelledPredictions, columns: NDArray, sites: NDArray | None
    ) -> Adjusted:
        from scipy.stats import chi2

        targets = rows.once().targets
        image = columns.shape[1] - 1
        events = _count_events(targets)
        found = Adjusted(n=len(targets), events=events, columns=[], measures={}, intervals={})
        rows_by_suffix = {"": rows}
        if sites is not None:
            rows_by_suffix["_within_sites"] = replace(rows, within=sites)
        for suffix, compared in rows_by_suffix.items():
            is_within_sites = bool(suffix)
            full = self.regress(compared, columns)
            if image not in full.coefficients:
                if is_within_sites and found.measures:
                    why = f"The image's score has no estimate within sites: {full.why_not[image]}."
                    found = found.having(why_not=why)
                continue
            ratio = full.coefficients[image].as_ratio()
            found.measures[f"hazard_ratio_per_sd{suffix}"] = ratio.value
            found.intervals[f"hazard_ratio_per_sd{suffix}"] = ratio.interval
            reduced = self.regress(compared, columns[:, :image])
            gain = full.log_likelihood - reduced.log_likelihood
            found.measures[f"likelihood_ratio{suffix}_p"] = json_number(float(chi2.sf(2 * gain, 1)))
            if not is_within_sites and reduced.scores is not None and full.scores is not None:
                found.measures["c_index_of_columns"] = _c_index(targets, reduced.scores)
                found.measures["c_index_with_risk"] = _c_index(targets, full.scores)
        return found


def _c_index(targets: NDArray, risks: NDArray) -> float:
    return survival_metrics.concordance(targets, risks)(np.ones(len(risks), bool))


def _count_events(targets: NDArray) -> int:
    return int(targets[:, 1].sum())


def _stratum(label: TimeToEvent) -> str:
    return WITH_EVENT if label.had_event else CENSORED


class SurvivalDisplay(Display):
    uncalibrated = "Its risks rank the patients, but are not on the scale of a log hazard."
    output_unit = "log hazard: +0.69 doubles the hazard"

    task: "Survival"

    def cells(self, prediction: BagPrediction) -> dict[str, object]:
        risks = {f"risk_{horizon}": risk for horizon, risk in prediction.risks.items()}
        return {"risk": prediction.logits[0], "risk_group": prediction.prediction, **risks}

    def label_cells(self, label: str | None) -> dict[str, object]:
        if label is None:
            return {"time": None, "event": None}
        time, had_event = self.task.parse_label(label)
        return {"time": time, "event": float(had_event)}

    def listed(self, prediction: BagPrediction) -> tuple[str, float]:
        return "Risk", prediction.logits[0]

    def positives(self, prediction: BagPrediction) -> dict[str, bool]:
        return {f"{HIGH_RISK} risk": prediction.prediction == HIGH_RISK}

    def group(self, label: str) -> str | None:
        return _stratum(self.task.parse_label(label))

    def uncertainty(self, prediction: BagPrediction) -> float:
        return math.exp(-abs(prediction.logits[0]))

    def legend(
        self, prediction: BagPrediction, info: ModelInfo, calibration: Calibration
    ) -> Legend:
        risk = prediction.logits[0]
        group = prediction.prediction
        hazard = f"{math.exp(min(risk, 20)):.2g} times that of the median training patient"
        scale = Scale([f"{risk:+.2f} ({group})"], ("lower risk", "higher risk"), [0.0])
        facts = {f"Chance of the event by {h}": percent(p) for h, p in prediction.risks.items()}
        return Legend("risk", Summary(f"{group} risk", {"Hazard": hazard, **facts}), scale)

    def methods(self, info: ModelInfo) -> Methods:
        columns = self.task.columns()
        event = columns["event"] if "event" in columns else f"that {columns['censored']} denies"
        slope = "" if info.final_calibration.why_not else "a slope from a Cox regression, and "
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


class Survival(Task[TimeToEvent]):
    """The output is a risk: the log hazard against the median training patient's.

    `details` has the names of the table's columns. If the unit of time is known, it also has that
    unit, the horizons, and the longest horizon that the training cohort's follow-up allows.
    """

    name = "survival"
    display_type = SurvivalDisplay
    scoring_type = SurvivalScoring

    @property
    def horizons(self) -> tuple[str, ...]:
        """The times at which absolute risks are given, such as 3y."""
        return self.details.get("horizons", ())

    @property
    def times_in_a_year(self) -> float | None:
        """How many of the targets' units make a year, if the unit is known."""
        return IN_A_YEAR.get(self.time_unit) if self.time_unit else None

    @classmethod
    def read(cls, labels: Labels, slides: Collection[str], settings: Settings) -> Self:
        columns = labels.columns
        status_setting = "censored" if columns.is_status_censoring else "event"
        named = {
            status_setting: columns.status,
            "follow_up": columns.follow_up,
            "start": columns.start,
        }
        details: dict[str, tuple[str, ...]] = {
            setting: (name,) for setting, name in named.items() if name
        }
        times, _ = read_times(labels, slides)
        unit = time_unit(labels, slides, settings.time_unit)
        if unit:
            of_patient = {labels.rows[slide].patient: label.time for slide, label in times.items()}
            longest_times = sorted(of_patient.values())[-FEWEST_FOLLOWED:]
            longest_years = min(longest_times, default=0) / IN_A_YEAR[unit]
            details["time_unit"] = (unit,)
            details["longest_years"] = (f"{longest_years:.6g}",)
        elif settings.horizon:
            raise _no_unit(labels)
        if not any(label.had_event for label in times.values()):
            values = labels.column(str(columns.status), slides).values
            held = listing(repr(value) for value in values)
            raise InputError(
                f"No slide has an event: '{columns.status}' holds only {held}, which is read as "
                "censored. Check --event, or --censored."
            )
        task = cls(labels.target, ("risk",), "risk", details=details)
        return task.with_positive(settings.positive).with_horizons(settings.horizon)

    def with_horizons(self, horizons: Sequence[str]) -> Self:
        if not horizons:
            return self
        if "longest_years" not in self.details:
            raise InputError(
                "This model knows no unit of time, so it has no absolute risks. Leave --horizon "
                "out, or train again with --time-unit."
            )
        longest = float(self.details["longest_years"][0])
        late = [horizon for horizon in horizons if in_years(horizon) > longest]
        if late:
            raise InputError(
                f"--horizon {late[0]} is too late: fewer than {FEWEST_FOLLOWED} of the training "
                f"patients were followed for over {longest:.3g} years. Give an earlier one, or "
                "check --time-unit."
            )
        return replace(self, details=self.details | {"horizons": tuple(horizons)})

    def against(self, labels: Labels, settings: Settings) -> Self:
        task = super().against(labels, settings)
        unit = time_unit(labels, labels.rows, settings.time_unit)
        if not unit and key(str(labels.target)) == key(str(self.target)):
            unit = self.time_unit
        if not unit and task.horizons:
            raise _no_unit(labels)
        return replace(task, details=task.details | {"time_unit": (unit,) if unit else ()})

    def columns(self) -> dict[str, object]:
        return super().columns() | {
            name: self.details[name][0] for name in TIME_SETTINGS if name in self.details
        }

    def truth(self, labels: Labels, slides: Collection[str]) -> Truth:
        times, readings = read_times(labels, slides)
        return self._truth_of(labels, times, readings)

    def format_label(self, label: TimeToEvent) -> str:
        status = "event" if label.had_event else "censored"
        return f"{status} at {label.time:.12g}"

    def parse_label(self, text: str) -> TimeToEvent:
        status, _, time = text.partition(" at ")
        return TimeToEvent(float(time), had_event=status == "event")

    def cohort(self, rows: dict[str, LabelRow], folds: int) -> Cohort:
        stratum_of = {slide: _stratum(label) for slide, label in self.labels_of(rows).items()}
        cohort = Cohort(rows, (WITH_EVENT, CENSORED), stratum_of, "group")
        # Too few events stay a stratum of their own, so that assigning the folds refuses them.
        # Too few censored patients do no harm, and are pooled with the others.
        if cohort.patient_counts()[WITH_EVENT] < folds:
            return cohort
        return pooled_strata(rows, stratum_of, cohort.strata, folds)

    def encode(self, labels: Sequence[TimeToEvent]) -> NDArray:
        """Two columns: the time, and 1 for an event or 0 for censoring."""
        pairs = [(label.time, label.had_event) for label in labels]
        return np.array(pairs, np.float64).reshape(-1, 2)

    def objective(self, trained: NDArray | None) -> "Objective":
        from patchlight.models.objective import PartialLikelihood

        return PartialLikelihood()

    def calibrate(self, held_out: HeldOut, trained: NDArray, coverage: float) -> Calibration:
        """A slope from a Cox regression on held-out bags. The training median becomes 0."""
        from scipy.optimize import minimize_scalar

        likelihood = self.loss(held_out.targets, trained, held_out.folds)

        def loss(temperature: float) -> float:
            misfit, _ = likelihood(held_out.outputs / temperature)
            return misfit + (math.log(temperature) / held_out.temperature_sd) ** 2 / 2

        why_not = too_few(held_out, coverage=0.9)
        events = _count_events(held_out.targets)
        if not why_not and events < FEWEST_EVENTS:
            why_not = f"the held-out patients had {count(events, 'event')}"
        temperature = 1.0
        if not why_not:
            temperature = float(minimize_scalar(loss, bounds=TEMPERATURES, method="bounded").x)
        assert held_out.of_trained is not None
        risks = held_out.of_trained()[:, 0] / temperature
        median = float(np.median(risks))
        hazard = {}
        if self.times_in_a_year:
            hazard = survival_metrics.baseline_hazard(trained, risks - median, self.times_in_a_year)
        return Calibration(
            temperature=temperature,
            offset=(-median,),
            parameters=hazard,
            why_not=why_not,
            is_at_limit=is_at_limit(temperature, TEMPERATURES),
        )

    def loss(self, targets: NDArray, trained: NDArray, folds: NDArray | None = None) -> Loss:
        """Each fold's risks have a level of their own, so patients are compared within folds."""
        folds = np.zeros(len(targets)) if folds is None else folds
        strata = [folds == fold for fold in np.unique(folds)]

        def of_risks(risks: NDArray) -> tuple[float, NDArray]:
            total = 0.0
            gradient = np.zeros_like(risks)
            for rows in strata:
                value, gradient[rows, 0] = partial_likelihood(targets[rows], risks[rows, 0])
                total += value
            return total, gradient

        return of_risks

    def predict(self, outputs: NDArray, calibration: Calibration) -> BagPrediction:
        risk = calibration.apply(outputs).item()
        prediction = BagPrediction(logits=(risk,), prediction=HIGH_RISK if risk > 0 else LOW_RISK)
        return self.with_risks(prediction, calibration)

    def with_risks(self, prediction: BagPrediction, calibration: Calibration) -> BagPrediction:
        if not self.horizons or not calibration.parameters:
            return prediction
        risks = survival_metrics.absolute_risks(
            prediction.logits[0], calibration.parameters, self.horizons
        )
        return prediction.model_copy(update={"risks": risks})


def _no_unit(labels: Labels) -> InputError:
    return InputError(
        f"A risk at a horizon needs the unit of '{labels.target}'. Give --time-unit days, months "
        "or years."
    )
