"""Survival: each patient has a time, at which an event happened or their follow-up ended."""

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort.cohort import Cohort
from patchlight.cohort.labels import Labels
from patchlight.cohort.rows import LabelRow
from patchlight.errors import InputError
from patchlight.heatmaps.scores import Scale, Summary
from patchlight.models.mean_pooling import partial_likelihood
from patchlight.store.metrics import Adjusted, Performance
from patchlight.store.model_info import Calibration, ModelInfo
from patchlight.store.predictions import BagPrediction
from patchlight.store.settings import TIME_SETTINGS, Settings
from patchlight.tasks import survival_metrics
from patchlight.tasks.base import HeldOut, Task, Truth
from patchlight.tasks.calibration import TEMPERATURES, too_few
from patchlight.tasks.display import Display, Legend, Methods
from patchlight.tasks.estimates import estimate
from patchlight.tasks.intervals import (
    RESAMPLES,
    Statistic,
    concordance_interval,
    effective_size,
    widen,
)
from patchlight.tasks.scoring import LabelledPredictions, Scoring
from patchlight.tasks.strata import pooled_strata
from patchlight.tasks.survival_metrics import GROUPS, hazard_ratio
from patchlight.tasks.survival_times import read_times
from patchlight.text import count, listing

if TYPE_CHECKING:
    from patchlight.models.objective import Objective


class SurvivalDisplay(Display):
    uncalibrated = "Its risks rank the patients, but are not on the scale of a log hazard."

    def cells(self, prediction: BagPrediction) -> dict[str, object]:
        return {"risk": prediction.logits[0], "risk_group": prediction.prediction}

    def label_cells(self, label: str | None) -> dict[str, object]:
        time, event = (None, None) if label is None else self.task.targets([label])[0].tolist()
        return {"time": time, "event": event}

    def listed(self, prediction: BagPrediction) -> tuple[str, float]:
        return "Risk", prediction.logits[0]

    def positives(self, prediction: BagPrediction) -> dict[str, bool]:
        return {f"{GROUPS[1]} risk": prediction.prediction == GROUPS[1]}

    def doubt(self, prediction: BagPrediction) -> float:
        return math.exp(-abs(prediction.logits[0]))

    def legend(
        self, prediction: BagPrediction, info: ModelInfo, calibration: Calibration
    ) -> Legend:
        risk, group = prediction.logits[0], prediction.prediction
        hazard = f"{math.exp(min(risk, 20)):.2g} times that of the median training patient"
        scale = Scale([f"{risk:+.2f} ({group})"], ("lower risk", "higher risk"), [0.0])
        return Legend("risk", Summary(f"{group} risk", {"Hazard": hazard}), scale)

    def methods(self, info: ModelInfo) -> Methods:
        status = self.task.columns()
        event = status.get("event") or f"that {status['censored']} denies"
        slope = "" if info.calibration.why_not else "a slope from a Cox regression, and "
        return Methods(
            objective=f"with the event {event}, by Cox's partial likelihood",
            strata="event",
            mean_pooling="ridge Cox regression",
            calibration=f"{slope}risk groups cut at the training patients' median",
            intervals=f"The concordance index is Harrell's, with an interval from {RESAMPLES:,} "
            "resamples of patients. Hazard ratios are from Cox regressions with Efron's ties, and "
            "the time-dependent AUROC is cumulative, with inverse probability of censoring "
            "weights.",
        )


class SurvivalScoring(Scoring):
    notable = 0.6
    measures: ClassVar[dict[str, str]] = {
        "c_index": "Concordance index",
        "hazard_ratio": "Hazard ratio, high to low risk",
        "log_rank_p": "Log-rank test",
        "time_dependent_auroc": "Time-dependent AUROC",
    }
    explanations: ClassVar[dict[str, str]] = {
        "c_index": "The concordance index is the share of pairs in which the patient with the "
        "higher risk had the event first: 0.5 is chance.",
        "hazard_ratio": "High risk is above the median of the training patients.",
        "time_dependent_auroc": "The time-dependent AUROC is the mean over the deciles of the "
        "event times.",
    }

    def statistic(self, labelled: LabelledPredictions) -> Statistic:
        index = survival_metrics.concordance(labelled.targets, labelled.outputs[:, 0])
        return lambda rows: {"c_index": index(np.bincount(rows, minlength=len(labelled.names)))}

    def strata(self, targets: NDArray) -> NDArray[np.int64]:
        return targets[:, 1].astype(np.int64)

    def performance(self, labelled: LabelledPredictions) -> Performance:
        (measures, intervals), patients = self.estimates(labelled), labelled.patients
        index = measures["c_index"]
        if index is not None and len(patients) < 10 * survival_metrics.FEWEST_EVENTS:
            size = effective_size(patients)
            events = min(effective_size(patients[labelled.targets[:, 1] > 0]), size / 2)
            widen(intervals, "c_index", concordance_interval(index, events, size - events))
        # These tests take rows to be independent, so each patient enters once.
        once = np.unique(patients, return_index=True)[1]
        targets, risks = labelled.targets[once], labelled.outputs[once, 0]
        measures["hazard_ratio"] = None
        if fitted := survival_metrics.cox(targets, (risks > 0)[:, None] * 1.0):
            measures["hazard_ratio"], intervals["hazard_ratio"] = hazard_ratio(fitted)
        curves = survival_metrics.survival_curves(targets, risks)
        areas = curves.time_dependent_auroc[1]
        measures["log_rank_p"] = survival_metrics.log_rank(targets, risks > 0)
        measures["time_dependent_auroc"] = float(np.mean(areas)) if areas else None
        return Performance(
            n=len(patients),
            measures=measures,
            intervals=intervals,
            events=int(targets[:, 1].sum()),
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

    def adjusted(
        self, labelled: LabelledPredictions, columns: list[dict[str, str | float | None]]
    ) -> Adjusted:
        once = np.unique(labelled.patients, return_index=True)[1]
        return survival_metrics.added_value(
            labelled.targets[once], labelled.outputs[once, 0], [columns[i] for i in once]
        )


class Survival(Task):
    """The output is a risk: the log hazard against the median training patient's."""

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
        task = cls(labels.target, ("risk",), "risk", details=details)
        if not any(had_event for _, had_event in read_times(labels, slides)[0].values()):
            held = listing(map(repr, labels.column(str(columns.status), slides).values))
            raise InputError(
                f"No slide has an event: '{columns.status}' holds only {held}, which is read as "
                "censored. Check --event, or --censored."
            )
        return task.showing(settings.positive)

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
        kinds = {
            s: "with an event" if str(row.label).startswith("event") else "censored"
            for s, row in rows.items()
        }
        cohort = Cohort(rows, ("with an event", "censored"), kinds, "group")
        # Too few events are refused as the folds are dealt, but nobody need be censored.
        is_few = cohort.patient_counts()["with an event"] < folds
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

        def loss(temperature: float) -> float:
            fit = partial_likelihood(held_out.targets, held_out.outputs[:, 0] / temperature)[0]
            return fit + (math.log(temperature) / held_out.doubt) ** 2 / 2

        assert held_out.of_trained is not None
        temperature, why_not = 1.0, too_few(held_out, 0.9)
        if (events := int(held_out.targets[:, 1].sum())) < survival_metrics.FEWEST_EVENTS:
            why_not = why_not or f"the held-out patients had {count(events, 'event')}"
        if not why_not:
            temperature = float(minimize_scalar(loss, bounds=TEMPERATURES, method="bounded").x)
        median = float(np.median(held_out.of_trained()))
        return Calibration(
            temperature=temperature, offset=(-median / temperature,), why_not=why_not
        )

    def predict(self, outputs: NDArray, calibration: Calibration) -> BagPrediction:
        risk = calibration.apply(outputs).item()
        return BagPrediction(logits=(risk,), prediction=GROUPS[risk > 0])
