"""Survival: each patient has a time, at which an event happened or their follow-up ended."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort.cohort import Cohort
from patchlight.cohort.labels import Labels
from patchlight.errors import InputError
from patchlight.heatmaps.scores import Scale
from patchlight.store.model_info import Calibration, ModelInfo
from patchlight.store.predictions import BagPrediction
from patchlight.store.settings import Settings
from patchlight.tasks import survival_metrics
from patchlight.tasks.base import (
    HeldOut,
    LabelledPredictions,
    Legend,
    LinearModel,
    Metrics,
    Plot,
    Task,
)
from patchlight.tasks.calibration import TEMPERATURES, too_few
from patchlight.tasks.columns import (
    cells_by_slide,
    numbers_by_slide,
    pooled_strata,
    refuse_cells,
    with_labels,
)
from patchlight.tasks.intervals import (
    RESAMPLES,
    Statistic,
    concordance_interval,
    effective_size,
    resampled_metrics,
    widen,
    with_interval,
)
from patchlight.text import count, listing, same_text

if TYPE_CHECKING:
    from patchlight.models.objective import Objective

GROUPS = ("low", "high")
# For each feature, since their number sets how much a penalty must hold back.
COX_PENALTIES = (0.3, 1, 3, 10, 30)
_EVENT = re.compile(
    r"1|true|yes|y|event|dead|deceased|died|death|dod|expired|(recurred|progressed|relapsed)(/\w+)?|"
    r"recurrence|progression|relapse|1:.+"
)
_CENSORED = re.compile(
    r"0|false|no|n|censored|alive|living|ned|noevent|lost.*|(disease|progression|event)-?free|0:.+"
)


class Survival(Task):
    """The output is a risk: the log hazard against the median training patient's."""

    name = "survival"
    notable = 0.6
    uncalibrated = "Its risks rank the patients, but are not on the scale of a log hazard."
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

    def baseline(self, means: NDArray, targets: NDArray) -> LinearModel:
        """The average of ridge Cox regressions. Events are too few to choose a penalty."""
        centre, spread = means.mean(axis=0), np.where(means.std(axis=0) > 0, means.std(axis=0), 1)
        features, penalties = (means - centre) / spread, np.multiply(COX_PENALTIES, means.shape[1])
        fits = [survival_metrics.ridge_cox(targets, features, penalty) for penalty in penalties]
        weight = np.mean(fits, axis=0)[None] / spread
        return LinearModel(weight, -weight @ centre)

    def prior(self, targets: NDArray, everywhere: NDArray) -> NDArray:
        """The log rate of events, with one more event's worth of everyone's time."""
        time, events = targets.sum(axis=0)
        return np.log(
            [(events + 1) / (time + everywhere[:, 0].sum() / max(everywhere[:, 1].sum(), 1) + 1e-9)]
        )

    def calibrate(self, held_out: HeldOut, trained: NDArray, coverage: float) -> Calibration:
        """A slope from a Cox regression on held-out bags.

        The training patients' median becomes 0.
        """
        from scipy.optimize import minimize_scalar

        def loss(temperature: float) -> float:
            fit = survival_metrics.partial_likelihood(
                held_out.targets, held_out.outputs[:, 0] / temperature
            )
            return fit[0] + (math.log(temperature) / held_out.doubt) ** 2 / 2

        assert held_out.of_trained is not None
        temperature, why_not = 1.0, too_few(held_out, 0.9)
        if (
            not why_not
            and (events := int(held_out.targets[:, 1].sum())) < survival_metrics.FEWEST_EVENTS
        ):
            why_not = f"the held-out patients had {count(events, 'event')}"
        if not why_not:
            temperature = float(minimize_scalar(loss, bounds=TEMPERATURES, method="bounded").x)
        median = float(np.median(held_out.of_trained()))
        return Calibration(
            temperature=temperature, offset=(-median / temperature,), why_not=why_not
        )

    def predict(self, outputs: NDArray, calibration: Calibration) -> BagPrediction:
        risk = calibration.apply(outputs).item()
        return BagPrediction(logits=(risk,), prediction=GROUPS[risk > 0])

    def cells(self, prediction: BagPrediction) -> dict[str, object]:
        return {"risk": prediction.logits[0], "risk_group": prediction.prediction}

    def label_cells(self, label: str | None) -> dict[str, object]:
        time, event = (None, None) if label is None else self.targets([label])[0].tolist()
        return {"time": time, "event": event}

    def listed(self, prediction: BagPrediction) -> tuple[str, float]:
        return "Risk", prediction.logits[0]

    def doubt(self, prediction: BagPrediction) -> float:
        return math.exp(-abs(prediction.logits[0]))

    def legend(
        self, prediction: BagPrediction, info: ModelInfo, calibration: Calibration
    ) -> Legend:
        risk = prediction.logits[0]
        hazard = f"{math.exp(min(risk, 20)):.2g} times that of the median training patient"
        scale = Scale(
            [f"{risk:+.2f} ({prediction.prediction})"], ("lower risk", "higher risk"), [0.0]
        )
        return Legend(
            "risk", {"Prediction": f"{prediction.prediction} risk", "Hazard": hazard}, scale
        )

    def concordance(self, targets: NDArray, outputs: NDArray) -> float:
        return survival_metrics.concordance(targets, outputs[:, 0])(np.ones(len(targets)))

    def strata(self, targets: NDArray) -> NDArray[np.int64]:
        return targets[:, 1].astype(np.int64)

    def statistic(self, labelled: LabelledPredictions) -> Statistic:
        index, size = (
            survival_metrics.concordance(labelled.targets, labelled.outputs[:, 0]),
            len(labelled.names),
        )
        return lambda rows: {"c_index": index(np.bincount(rows, minlength=size))}

    def metrics(self, labelled: LabelledPredictions) -> dict[str, Any]:
        from matplotlib.ticker import MaxNLocator

        targets, risks = labelled.targets, labelled.outputs[:, 0]
        metrics = resampled_metrics(
            labelled.patients, self.strata(targets), self.statistic(labelled)
        )
        if metrics["c_index"] is not None and len(targets) < 10 * survival_metrics.FEWEST_EVENTS:
            half = effective_size(labelled.patients) / 2
            events = min(effective_size(labelled.patients[targets[:, 1] > 0]), half)
            widen(
                metrics,
                "c_index",
                concordance_interval(metrics["c_index"], events, 2 * half - events),
            )
        # These tests take rows to be independent, so each patient enters once.
        once = np.unique(labelled.patients, return_index=True)[1]
        targets, risks = targets[once], risks[once]
        is_high, longest = risks > 0, targets[:, 0].max()
        ratio, interval = survival_metrics.hazard_ratio(
            survival_metrics.cox(targets, is_high[:, None] * 1.0)
        )
        metrics["intervals"] |= {"hazard_ratio": interval} if interval else {}
        areas = survival_metrics.time_dependent_auroc(targets, risks)
        ticks = np.array(
            [tick for tick in MaxNLocator(5).tick_values(0, longest or 1) if tick <= longest]
        )
        groups = {name: targets[is_high == bool(k)] for k, name in enumerate(GROUPS)}
        curves = {
            name: survival_metrics.kaplan_meier(own, ticks)
            for name, own in groups.items()
            if len(own)
        }
        return metrics | {
            "events": int(targets[:, 1].sum()),
            "hazard_ratio": ratio,
            "log_rank_p": survival_metrics.log_rank(targets, is_high),
            "time_dependent_auroc": float(np.mean(areas[1])) if areas[1] else None,
            "curves": {
                "kaplan_meier": curves,
                "at_risk_times": ticks.tolist(),
                "time_dependent_auroc": areas,
            },
        }

    def adjusted(
        self, labelled: LabelledPredictions, columns: list[dict[str, str | None]]
    ) -> dict[str, Any]:
        once = np.unique(labelled.patients, return_index=True)[1]
        return survival_metrics.added_value(
            labelled.targets[once], labelled.outputs[once, 0], [columns[i] for i in once]
        )

    def tables(self, metrics: Metrics) -> dict[str, list[dict[str, str]]]:
        if not (adjusted := metrics.get("adjusted")):
            return {}
        row = {"Patients": str(adjusted["n"]), "Events": str(adjusted["events"])}
        names = {
            "hazard_ratio_per_sd": "Adjusted hazard ratio, per standard deviation of risk",
            "likelihood_ratio_p": "Likelihood-ratio test",
            "c_index_of_columns": "Concordance of the columns, as fitted on these patients",
            "c_index_with_risk": "The same, with risk",
        }
        row |= {
            name: with_interval(adjusted, key) for key, name in names.items() if key in adjusted
        }
        row |= {"Not tested": adjusted["why_not"]} if "why_not" in adjusted else {}
        return {f"Does risk add to {listing(adjusted['columns'], 20)}?": [row]}

    @staticmethod
    def headline(level: Metrics) -> str:
        return (
            f"c-index {with_interval(level, 'c_index', '95% interval ')}, hazard ratio of high "
            f"risk {with_interval(level, 'hazard_ratio')}, {count(level['events'], 'event')}"
        )

    def curves(self, levels: Mapping[str, Metrics]) -> dict[str, Plot]:
        from patchlight.tasks.survival_figures import time_dependent_auroc

        return {"time_dependent_auroc": time_dependent_auroc(levels, str(self.target))}

    def figures(self, level: Metrics) -> dict[str, Plot]:
        from patchlight.tasks.survival_figures import kaplan_meier

        return kaplan_meier(level, str(self.target))

    def methods(self, info: ModelInfo) -> dict[str, str]:
        slope = "" if info.calibration.why_not else "a slope from a Cox regression, and "
        return {
            "objective": f"with the event {self.details['event'][0]}, by Cox's partial likelihood",
            "strata": "event",
            "baseline": "ridge Cox regression",
            "calibration": f"{slope}risk groups cut at the training patients' median",
            "intervals": f"The concordance index is Harrell's, with an interval from {RESAMPLES:,} "
            "resamples of patients. Hazard ratios are from Cox regressions with Efron's ties, and "
            "the time-dependent AUROC is cumulative, with inverse probability of censoring "
            "weights.",
        }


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
