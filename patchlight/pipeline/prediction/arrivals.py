"""Detecting slides that are still being copied. They wait for the next run, and do not fail."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from patchlight.cohort.slide_files import files_of, fingerprint
from patchlight.concurrency import map_files
from patchlight.file_index import indexed
from patchlight.pipeline.extraction.batch import SlideBatch
from patchlight.pipeline.extraction.plan import RefusedScan
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome, forget_slides, printable, read_outcomes
from patchlight.text import count, listing
from patchlight.tiling.dicom import is_dicom, read_identifiers
from patchlight.tiling.formats import is_unfinished

log = logging.getLogger(__name__)

# A file is read only once it has been unchanged for this long.
QUIET_S = 2.0
# Copies can stall, so a truncated file fails only once it has been unchanged for this long.
STALLED_S = 600.0
WAITING = "Its file is still being copied, so it waits for the next run."


class _Stamp(NamedTuple):
    """The times and size of a file, which change while it is written."""

    modified_ns: int
    changed_ns: int
    size: int

    @property
    def age_s(self) -> float:
        # The clock of a file server may be ahead of this machine's.
        return abs(time.time() - self.modified_ns / 1e9)


Stamps = dict[Path, _Stamp]


def extract_arrived(
    batch: SlideBatch, extract: Callable[[SlideBatch], Mapping[str, Outcome]]
) -> tuple[dict[str, Outcome], dict[str, Outcome]]:
    """Extract the slides whose files are complete.

    Returns the outcomes to predict from, and the outcomes of the slides that wait or were refused.
    A slide that is being copied over a finished slide keeps the finished slide's result meanwhile.
    """
    share = batch.slides if batch.share is None else batch.share
    own = {slide: batch.slides[slide] for slide in share}
    stamps_before, copying = _watch(own)
    earlier = read_outcomes(batch.folder)
    complete = _without(own, copying)
    outcomes = dict(extract(replace(batch, slides=_without(batch.slides, copying), share=complete)))
    _forget_vanished(batch.folder, earlier, batch.slides)

    waiting = {slide: _waiting(slide, own[slide], outcomes) for slide in copying}
    for slide, stamps in _stamps(complete).items():
        was_touched = _differ(stamps_before[slide], stamps)
        if was_touched and _was_read_too_early(outcomes[slide], earlier.get(slide)):
            waiting[slide] = _waiting(slide, own[slide], outcomes)
    if waiting:
        log.warning(
            "Still being copied, and left for the next run: %s (%s). A file that stays unfinished "
            "for %d minutes fails.",
            count(len(waiting), "slide"),
            listing(sorted(waiting)),
            STALLED_S // 60,
        )

    refused = {slide: each for slide, each in outcomes.items() if isinstance(each, RefusedScan)}
    keep_result = {slide for slide in copying if _has_result(batch.folder, earlier.get(slide))}
    keep_result.update(refused)
    to_predict = {
        slide: outcome
        for slide, outcome in (outcomes | waiting).items()
        if slide not in keep_result
    }
    return to_predict, {**refused, **waiting}


def _without(slides: Mapping[str, Path], left_out: Collection[str]) -> dict[str, Path]:
    return {slide: path for slide, path in slides.items() if slide not in left_out}


def _has_result(folder: OutputFolder, earlier: Outcome | None) -> bool:
    if earlier is None:
        return False
    return earlier.status == "done" or folder.prediction(earlier.slide).exists()


def _was_read_too_early(outcome: Outcome, earlier: Outcome | None) -> bool:
    """Whether a file that was touched during this run was read before it was complete."""
    if outcome.status == "failed":
        return True
    if outcome.inputs is None:
        return False
    if earlier is not None and earlier.status == "done" and earlier.inputs == outcome.inputs:
        return False  # This run did not read it.
    try:
        return fingerprint(Path(outcome.path)) != outcome.inputs.fingerprint
    except OSError:
        return False


def _waiting(slide: str, path: Path, outcomes: Mapping[str, Outcome]) -> Outcome:
    """The outcome of a slide that waits for the next run."""
    inputs = outcomes[slide].inputs if slide in outcomes else None
    if inputs is not None:
        # With no fingerprint, features that were made from the partial file are never reused.
        inputs = inputs.model_copy(update={"fingerprint": ""})
    return Outcome(
        slide=slide, path=printable(path), status="pending", reason=WAITING, inputs=inputs
    )


def _watch(slides: Mapping[str, Path]) -> tuple[dict[str, Stamps], set[str]]:
    """Each slide's stamps, and the slides whose files grow or are both new and unfinished."""
    first = _stamps(slides)
    ages_s = {
        slide: min((stamp.age_s for stamp in stamps.values()), default=STALLED_S)
        for slide, stamps in first.items()
    }
    fresh = {slide: path for slide, path in slides.items() if ages_s[slide] < STALLED_S}
    youngest_s = min(ages_s.values(), default=QUIET_S)
    time.sleep(max(0, QUIET_S - youngest_s))
    second = _stamps(fresh)

    def is_copying(slide: str) -> bool:
        if _differ(first[slide], second[slide]):
            return True
        # Each file of a DICOM series is checked. A MIRAX slide's main file covers its other files.
        parts = list(second[slide]) if is_dicom(fresh[slide]) else [fresh[slide]]
        try:
            return any(_is_unfinished(part) for part in parts)
        except OSError:  # Extraction will report the error.
            return False

    verdicts = zip(fresh, map_files(is_copying, fresh), strict=True)
    return first, {slide for slide, waits in verdicts if waits}


def _with_mirax_folder(path: Path) -> list[Path]:
    return [path, path.with_suffix("")] if path.suffix.lower() == ".mrxs" else [path]


@indexed(_with_mirax_folder)
def _is_unfinished(path: Path) -> bool:
    return is_unfinished(path)


def _stamps(slides: Mapping[str, Path]) -> dict[str, Stamps]:
    """The stamps of each slide's files. In a DICOM series, only recently written files count."""

    @cache
    def fresh_series(folder: Path) -> dict[str, list[Path]]:
        by_series = defaultdict(list)
        for path in folder.glob("*"):
            series = read_identifiers(path).series if _is_fresh(path) else ""
            if series:
                by_series[series].append(path)
        return dict(by_series)

    def stamps_of(path: Path) -> Stamps:
        parts = files_of(path)
        if is_dicom(path) and fresh_series(path.parent):
            parts += fresh_series(path.parent).get(read_identifiers(path).series, [])
        stamps = {part: _stamp(part) for part in parts}
        return {part: stamp for part, stamp in stamps.items() if stamp is not None}

    return dict(zip(slides, map_files(stamps_of, slides.values()), strict=True))


def _stamp(path: Path) -> _Stamp | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return _Stamp(stat.st_mtime_ns, stat.st_ctime_ns, stat.st_size)


def _is_fresh(path: Path) -> bool:
    stamp = _stamp(path)
    return stamp is not None and stamp.age_s < STALLED_S


def _differ(before: Stamps, after: Stamps) -> bool:
    return any(before.get(path) != stamp for path, stamp in after.items())


def _forget_vanished(
    folder: OutputFolder, earlier: Mapping[str, Outcome], slides: Collection[str]
) -> None:
    """Forget waiting slides whose copies were abandoned, or were renamed once complete."""
    waited = [slide for slide, outcome in earlier.items() if outcome.reason == WAITING]
    forget_slides(folder, [slide for slide in waited if slide not in slides])
