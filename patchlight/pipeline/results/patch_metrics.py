"""Scoring patches against annotations."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp

from patchlight.errors import InputError
from patchlight.heatmaps.layers import main_layer
from patchlight.heatmaps.scores import PatchScores
from patchlight.pipeline.cohort.discovery import find_annotations
from patchlight.pipeline.folder import OutputFolder
from patchlight.pipeline.progress import Progress
from patchlight.pipeline.results.metrics import average_precision, binary_auroc, json_number
from patchlight.pipeline.text import count, listing, same_text
from patchlight.tiling.annotations import Region, is_annotated, read_annotations

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Slide:
    values: NDArray[np.float64]
    is_probability: bool
    marked: dict[str, NDArray[np.bool_]]


def patch_metrics(
    folder: OutputFolder,
    annotations: Path,
    labels: Mapping[str, str],
    positive: str,
    annotation_class: str | None,
    progress: Progress,
) -> dict[str, Any]:
    """Ranks the patches of all labelled slides together, the negative slides' too."""
    files = find_annotations(annotations)
    names = sorted(labels.keys() & folder.scored_slides())
    if files.keys().isdisjoint(names):
        raise InputError(
            f"No file in {annotations} is named after a slide that has a label and a heatmap. "
            "Call each SLIDE.geojson or SLIDE.xml."
        )
    slides = {}
    for done, name in enumerate(names, 1):
        slides[name] = _read(PatchScores.load(folder.scores(name)), files.get(name), positive)
        progress("Scoring patches", done, len(names))
    marking = _marking_class(slides, annotation_class, positive)
    # In a positive slide with nothing marked, no patch is known to be negative.
    unmarked = [n for n, s in slides.items() if labels[n] == positive and marking not in s.marked]
    if unmarked:
        log.warning(
            "Left out of the patch figures, as nothing in them is annotated: %s (%s).",
            *(count(len(unmarked), f"'{positive}' slide"), listing(unmarked)),
        )
    used = [slide for name, slide in slides.items() if name not in unmarked]
    values = np.concatenate([slide.values for slide in used])
    truth = np.concatenate([s.marked.get(marking, np.zeros(len(s.values), bool)) for s in used])
    return {
        "n": len(truth),
        "positives": int(truth.sum()),
        "slides": len(used),
        "unannotated_positive_slides": unmarked,
        "class": positive,
        "ranked_by": "probability" if used[0].is_probability else "attention",
        "average_precision": json_number(average_precision(truth, values)),
        "auroc": json_number(binary_auroc(truth, values)),
    }


def _read(scores: PatchScores, path: Path | None, positive: str) -> _Slide:
    by_class: dict[str, list[Region]] = {}
    for region in read_annotations(path, scores.overview.bounds) if path else []:
        by_class.setdefault(same_text(region.name or ""), []).append(region)
    marked = {
        name: is_annotated(regions, scores.coords, scores.footprint_px)
        for name, regions in by_class.items()
    }
    if scores.logits is None:
        return _Slide(main_layer(scores, positive).raw, False, marked)
    # Log-odds rank as the probability does, and never round to a tie at 1.
    logits, index = scores.logits.astype(np.float64), scores.classes.index(positive)
    return _Slide(logits[:, index] - logsumexp(np.delete(logits, index, 1), axis=1), True, marked)


def _marking_class(slides: Mapping[str, _Slide], chosen: str | None, positive: str) -> str:
    found = sorted({name for slide in slides.values() for name in slide.marked})
    wanted = same_text(positive if chosen is None else chosen)
    if wanted in found:
        if others := [name or "unclassified" for name in found if name != wanted]:
            log.info("Annotations of %s do not count as positive.", listing(others))
        return wanted
    if chosen is None and len(found) == 1:
        log.info("Annotations of %s are taken to mark '%s'.", found[0] or "no class", positive)
        return found[0]
    raise InputError(
        f"No annotation has the class '{chosen or positive}'. Name the one that marks positive "
        f"tissue with --annotation-class; there are: {listing(filter(None, found)) or 'none'}."
    )
