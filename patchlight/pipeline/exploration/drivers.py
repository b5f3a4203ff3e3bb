"""What drives a model: its outputs, taken apart by tissue type."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from patchlight.pipeline.exploration.collection import SlideCollection
from patchlight.pipeline.exploration.evidence import HeldOutResult, PatchEvidence
from patchlight.pipeline.exploration.pictures import patch_at
from patchlight.store.exploration import Driver, Drivers, Patch, TypeEvidence
from patchlight.store.metrics import Interval, read_metrics

STRONGEST = 12


@dataclass(frozen=True)
class SlideEvidence:
    """What is kept of a slide's evidence: (types, outputs) `parts`, and its extreme patches.

    `rows` and `strengths` are (2, outputs), for the patch most against and the one most for.
    """

    outputs: NDArray
    baseline: NDArray
    parts: NDArray
    rows: NDArray
    strengths: NDArray
    ends: tuple[str, ...]

    @classmethod
    def of(cls, patches: PatchEvidence, types: NDArray, type_count: int) -> "SlideEvidence":
        parts = np.transpose([np.bincount(types, part, type_count) for part in patches.parts.T])
        rows = np.array([patches.strengths.argmin(axis=0), patches.strengths.argmax(axis=0)])
        strengths = np.take_along_axis(patches.strengths, rows, axis=0)
        return cls(patches.outputs, patches.baseline, parts, rows, strengths, patches.ends)


def find_drivers(
    slides: SlideCollection, result: HeldOutResult, evidence: Mapping[str, SlideEvidence]
) -> Drivers:
    info, patients = result.info, np.array([slides.patient(slide) for slide in evidence])
    each, patient_of = list(evidence.values()), np.unique(patients, return_inverse=True)[1]

    def by_patient(values: list[NDArray]) -> NDArray:
        """Each patient's mean over their slides."""
        means = np.zeros((patient_of.max() + 1, *values[0].shape))
        np.add.at(means, patient_of, values)
        return (means.T / np.bincount(patient_of)).T

    parts, outputs = by_patient([e.parts for e in each]), by_patient([e.outputs for e in each])
    baselines, ends = by_patient([e.baseline for e in each]), each[0].ends
    # Of two classes, each one's evidence is the other's with its sign turned.
    is_mirrored = not ends and len(info.classes) == 2
    shown = [info.positive or info.classes[1]] if is_mirrored else info.classes

    def driver(name: str, index: int) -> Driver:
        low, high = ends or (f"against {name}", f"for {name}")
        return Driver(
            output=name,
            ends=(low, high),
            baseline=baselines[:, index].mean(),
            mean_output=outputs[:, index].mean(),
            types=_types(parts[:, :, index]),
            strongest_against=_strongest(slides, evidence, index, is_for=False),
            strongest_for=_strongest(slides, evidence, index, is_for=True),
        )

    return Drivers(
        model_id=info.model_id,
        slides=len(each),
        patients=len(parts),
        outputs=tuple(driver(name, info.classes.index(name)) for name in shown),
        cautions=tuple(read_metrics(result.folder).cautions),
    )


def _types(parts: NDArray) -> tuple[TypeEvidence, ...]:
    """From (patients, types) parts. The covariances with their sum add up to its variance."""
    total = parts.sum(axis=1) - parts.sum(axis=1).mean()
    variance = total @ total
    types = (
        TypeEvidence(
            type=index + 1,
            evidence=part.mean(),
            interval=_interval(part),
            share_of_variance=part @ total / variance if variance > 1e-12 else None,
        )
        for index, part in enumerate(parts.T)
    )
    return tuple(sorted(types, key=lambda one: -one.evidence))


def _interval(values: NDArray) -> Interval | None:
    from statsmodels.stats.weightstats import DescrStatsW

    return DescrStatsW(values).tconfint_mean() if len(values) > 1 else None


def _strongest(
    slides: SlideCollection, evidence: Mapping[str, SlideEvidence], output: int, is_for: bool
) -> tuple[Patch, ...]:
    """At most one of each patient, so that one large tumour cannot fill the gallery."""
    side, sign = int(is_for), 1 if is_for else -1
    strengths = {slide: sign * e.strengths[side, output] for slide, e in evidence.items()}
    chosen: dict[str, Patch] = {}
    for slide in sorted(strengths, key=lambda slide: -strengths[slide]):
        if strengths[slide] <= 0 or len(chosen) == STRONGEST:
            break
        if patch := patch_at(slides.features, slide, evidence[slide].rows[side, output]):
            chosen.setdefault(slides.patient(slide), patch)
    return tuple(chosen.values())
