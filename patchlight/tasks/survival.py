"""Survival: each patient has a time, at which an event happened or their follow-up ended."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort.cohort import Cohort
from patchlight.cohort.labels import Labels
from patchlight.cohort.rows import LabelRow
from patchlight.cohort.tables import key
from patchlight.errors import InputError
from patchlight.heatmaps.summary import Scale, Summary
from patchlight.models.mean_pooling import partial_likelihood
from patchlight.store.model_info import Calibration, ModelInfo
from patchlight.store.predictions import BagPrediction
from patchlight.store.settings import TIME_SETTINGS, Settings
from patchlight.tasks import horizons
from patchlight.tasks.base import HeldOut, Loss, Task, Truth
from patchlight.tasks.calibration import TEMPERATURES, is_at_limit, too_few
from patchlight.tasks.display import Display, Legend, Methods
from patchlight.tasks.horizons import FEWEST_FOLLOWED, IN_A_YEAR, in_years
from patchlight.tasks.regressions import FEWEST_EVENTS
from patchlight.tasks.strata import pooled_strata
from patchlight.tasks.survival_metrics import GROUPS
from patchlight.tasks.survival_scoring import SurvivalScoring
from patchlight.tasks.survival_times import read_times, time_unit
from patchlight.text import count, listing, percent

if TYPE_CHECKING:
    from patchlight.models.objective import Objective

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
