"""reviews/<slide>.geojson and reviews.csv, which are made from the log of entries."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import shapely

from patchlight.atomic import write_text
from patchlight.store.predictions import SlidePrediction
from patchlight.store.records import digest
from patchlight.store.review_log import Entry
from patchlight.store.reviews import Review, marked_areas
from patchlight.store.tables import write_rows
from patchlight.tiling.drawings import valid_area

_COLOURS = ([213, 0, 0], [0, 51, 204])


def area_of(entry: Entry) -> shapely.Geometry:
    parts = [shapely.Polygon(outer, holes) for outer, *holes in entry.polygons]
    return shapely.union_all([valid_area(part) for part in parts])


def write_regions(path: Path, entries: list[Entry], background: str | None) -> None:
    """One slide's marks as QuPath's annotations.

    `as_of` goes through QuPath with each, and tells later which marks the editor had before them.
    """
    as_of, features = str(max(entry.time for entry in entries)), []
    for key, entry in marked_areas(entries).items():
        metadata = {"reader": entry.reader, "as_of": as_of}
        metadata |= {"finding": entry.text} if entry.kind == "finding" else {}
        name = entry.of_class or ("Rejected" if entry.text == "rejected" else "")
        properties: dict[str, Any] = {"objectType": "annotation", "metadata": metadata}
        if name:
            properties["classification"] = {"name": name, "color": _COLOURS[name == background]}
        if (area := area_of(entry)).area:
            geometry = shapely.geometry.mapping(area)
            features.append(
                {"type": "Feature", "id": key, "geometry": geometry, "properties": properties}
            )
    document = {"type": "FeatureCollection", "patchlight": digest(features), "features": features}
    write_text(path, json.dumps(document) + "\n")


def is_as_written(path: Path) -> bool:
    """Whether a slide's file is missing or ours, and so holds nothing that the log lacks."""
    with suppress(ValueError, KeyError, TypeError):
        document = json.loads(path.read_bytes()) if path.exists() else None
        return document is None or document["patchlight"] == digest(document["features"])
    return False


def write_reviews_table(
    path: Path, reviews: Iterable[Review], predictions: Mapping[str, SlidePrediction]
) -> None:
    write_rows(path, [_row(review, predictions.get(review.slide)) for review in reviews])


def _row(review: Review, prediction: SlidePrediction | None) -> dict[str, object]:
    return {
        "slide": review.slide,
        "patient": prediction and prediction.patient,
        "reader": review.reader,
        "verdict": review.verdict,
        "diagnosis": review.diagnosis,
        "blind_diagnosis": review.blind_diagnosis,
        "changed_after_call": review.changed_after_call,
        "label_before": review.label,
        "prediction": prediction and prediction.of_slide.prediction,
        "comment": "\n".join(review.comments),
        "findings_accepted": review.accepted,
        "findings_rejected": review.rejected,
        "regions": review.regions,
        "reviewed_model": review.model_id,
        "time": datetime.fromtimestamp(review.time // 1000, UTC).isoformat(),
    }
