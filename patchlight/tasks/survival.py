"""Survival: each patient has a time, at which an event happened or their follow-up ended."""

import math
import re
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort.cohort import Cohort
from patchlight.cohort.labels import Labels
from patchlight.errors import InputError
from patchlight.heatmaps.scores import Scale, Summary
from patchlight.models.mean_pooling import partial_likelihood
from patchlight.store.metrics import Adjusted, Performance
from patchlight.store.model_info import Calibration, ModelInfo
from patchlight.store.predictions import BagPrediction
from patchlight.store.settings import Settings
from patchlight.tasks import survival_metrics
from patchlight.tasks.base import HeldOut, Task
from patchlight.tasks.calibration import TEMPERATURES, too_few
from patchlight.tasks.columns import (
    cells_by_slide,
    numbers_by_slide,
    pooled_strata,
    refuse_cells,
    with_labels,
)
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
from patchlight.tasks.survival_metrics import GROUPS, hazard_ratio
from patchlight.text import count, listing, same_text

if TYPE_CHECKING:
    from patchlight.models.objective import Objective

_EVENT = re.compile(
    r"1|true|yes|y|event|dead|deceased|died|death|dod|expired|(recurred|progressed|relapsed)(/\w+)?|"
    r"recurrence|progression|relapse|1:.+"
)
_CENSORED = re.compile(
    r"0|false|no|n|censored|alive|living|ned|noevent|lost.*|(disease|progression|event)-?free|0:.+"
)


class SurvivalDisplay(Display):
    uncalibrated = "Its risks rank the patients, but are not on the scale of a log hazard."

    def cells(self, prediction: BagPrediction) -> dict[str, object]:
        return {"risk": prediction.logits[0], "risk_group": prediction.prediction}

    def label_cells(self, label: str | None) -> dict[str, object]:
        time, event = (None, None) if label is None else self.task.targets([label])[0].tolist()
        return {"time": time, "event": event}

    def listed(self, prediction: BagPrediction) -> tuple[str, float]:
        return "Risk", prediction.logits[0]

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
        event = self.task.details["event"][0]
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
        self, labelled: LabelledPredictions, columns: list[dict[str, str | None]]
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
        if not settings.event:
            raise InputError("--task survival needs --event COLUMN, beside the time in --target.")
        times, events = _times(labels, slides), _events(labels, slides)
        words = [
            listing(sorted({repr(labels.rows[s].cells[1]) for s in events if events[s] == kind}))
            or "nothing"
            for kind in (True, False)
        ]
        if not any(events.values()):
            raise InputError(
                f"No slide has an event: '{labels.columns[1]}' holds only {words[1]}, which is "
                "read as censored. Check --event."
            )
        note = (
            f"Times in '{labels.target}' run from {min(times.values()):g} to "
            f"{max(times.values()):g}. In '{labels.columns[1]}', {words[0]} is an event and "
            f"{words[1]} is censored."
        )
        task = cls(
            labels.target, ("risk",), "risk", details={"event": labels.columns[1:]}, notes=(note,)
        )
        return task.showing(settings.positive)

    def truth(self, labels: Labels) -> dict[str, str]:
        times, events = _times(labels, labels.rows), _events(labels, labels.rows)
        return {
            s: f"{'event' if events[s] else 'censored'} at {time:.12g}" for s, time in times.items()
        }

    def cohort(self, labels: Labels, slides: Collection[str], folds: int) -> Cohort:
        rows = with_labels(labels, self.truth(labels), slides)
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


def _times(labels: Labels, slides: Collection[str]) -> dict[str, float]:
    times = numbers_by_slide(labels, slides)
    negative = (slide for slide, time in times.items() if time < 0)
    refuse_cells(labels, 0, negative, "A time cannot be negative. Correct or empty those cells.")
    return times


def _events(labels: Labels, slides: Collection[str]) -> dict[str, bool]:
    cells = {slide: same_text(cell) for slide, cell in cells_by_slide(labels, slides, 1).items()}
    unclear = (s for s, c in cells.items() if not (_EVENT.fullmatch(c) or _CENSORED.fullmatch(c)))
    problem = "That is neither an event nor censored. Write 1 for an event and 0 for none."
    refuse_cells(labels, 1, unclear, problem)
    return {slide: bool(_EVENT.fullmatch(cell)) for slide, cell in cells.items()}
