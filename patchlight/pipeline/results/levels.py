"""A folder's predictions joined to labels, by patient and by slide, and metrics.json."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from patchlight.atomic import write_text
from patchlight.pipeline.folder import OutputFolder, check_version
from patchlight.pipeline.results.metrics import Scored
from patchlight.pipeline.results.predictions import SET_SEPARATOR, PredictionTable, softmax

METRICS_VERSION = 1


def read_levels(
    folder: OutputFolder, labels: Mapping[str, str] | None, positive: str | None
) -> dict[str, Scored]:
    """`labels` are by slide; None takes the table's own. A level with no labelled row is left out.

    A patient whose slides' labels differ has no label.
    """
    slides = PredictionTable.read(folder.table("predictions"))
    if labels is None:
        labels = {row["slide"]: row["label"] for row in slides.rows if row.get("label")}
    by_patient = defaultdict(set)
    for row in slides.rows:
        if row["slide"] in labels:
            by_patient[row["patient"]].add(labels[row["slide"]])
    agreed = {patient: own.pop() for patient, own in by_patient.items() if len(own) == 1}
    patients = PredictionTable.read(folder.table("patients"))
    levels = {
        "patient": _scored(patients, "patient", agreed, positive),
        "slide": _scored(slides, "slide", labels, positive),
    }
    return {name: scored for name, scored in levels.items() if len(scored.labels)}


def main_level(levels: Mapping[str, Scored]) -> str:
    """By patient, unless that would leave out patients whose slides' labels differ."""
    patients = len(levels["patient"].names) if "patient" in levels else 0
    return "patient" if patients == len(set(levels["slide"].patients)) else "slide"


def read_metrics(folder: OutputFolder) -> dict[str, Any]:
    try:
        metrics = dict(json.loads(folder.metrics.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}
    check_version(folder.metrics, metrics.get("format_version", 1), METRICS_VERSION)
    return metrics


def write_metrics(folder: OutputFolder, metrics: Mapping[str, Any]) -> dict[str, Any]:
    document = {"format_version": METRICS_VERSION, **metrics}
    write_text(folder.metrics, json.dumps(document, indent=1, allow_nan=False) + "\n")
    return document


def _scored(
    table: PredictionTable, key: str, labels: Mapping[str, str], positive: str | None
) -> Scored:
    classes = table.classes
    labelled = PredictionTable(classes, [row for row in table.rows if row[key] in labels])
    rows = labelled.rows
    in_set = None
    if rows and all(row["prediction_set"] for row in rows):
        sets = [row["prediction_set"].split(SET_SEPARATOR) for row in rows]
        in_set = np.array([[name in own for name in classes] for own in sets])
    return Scored(
        classes=classes,
        positive=classes.index(positive) if positive else len(classes) - 1,
        names=np.array([row[key] for row in rows]),
        patients=np.array([row["patient"] for row in rows]),
        labels=np.array([classes.index(labels[row[key]]) for row in rows], np.int64),
        predictions=np.array([classes.index(row["prediction"]) for row in rows], np.int64),
        probabilities=softmax(labelled.logits()),
        in_set=in_set,
    )
