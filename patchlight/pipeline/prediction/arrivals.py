"""Slides that are still being copied, which wait for the next run and are no failures."""

import logging
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from patchlight.cohort.slide_files import files_of, fingerprint
from patchlight.concurrency import map_files
from patchlight.pipeline.extraction.batch import SlideBatch
from patchlight.pipeline.extraction.plan import TurnedAway
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome, forget_slides, printable, read_outcomes
from patchlight.text import count, listing
from patchlight.tiling.dicom import is_dicom, series_files
from patchlight.tiling.formats import is_unfinished

log = logging.getLogger(__name__)

# A file must have been left alone for so long. One that is cut short has longer, as copies stall.
QUIET_S, STALLED_S = 2.0, 600.0
WAITING = "Its file is still being copied, so it waits for the next run."

Stamps = dict[Path, tuple[int, int, int]]


def extract_arrived(
    batch: SlideBatch, extract: Callable[[SlideBatch], Mapping[str, Outcome]]
) -> tuple[dict[str, Outcome], dict[str, Outcome]]:
    """The outcomes to predict from, and those of the slides that wait or are turned away.

    A slide that is being copied over a finished one keeps that one's result meanwhile.
    """
    share = {s: batch.slides[s] for s in (batch.slides if batch.share is None else batch.share)}
    stamps, copying = _watch(share)
    arrived = {slide: path for slide, path in share.items() if slide not in copying}
    others = {slide: path for slide, path in batch.slides.items() if slide not in copying}
    earlier = read_outcomes(batch.folder)
    outcomes = dict(extract(replace(batch, slides=others, share=arrived)))
    turned_away = {s: outcome for s, outcome in outcomes.items() if isinstance(outcome, TurnedAway)}
    _forget_vanished(batch.folder, earlier, batch.slides)
    touched = [slide for slide, now in _stamps(arrived).items() if _differ(stamps[slide], now)]
    overtaken = [slide for slide in touched if _is_overtaken(outcomes[slide], earlier.get(slide))]
    waiting = {slide: _waiting(slide, share[slide], outcomes) for slide in (*copying, *overtaken)}
    if waiting:
        log.warning(
            "Still being copied, and left for the next run: %s (%s). A file that stays unfinished "
            "for %d minutes fails.",
            *(count(len(waiting), "slide"), listing(sorted(waiting)), STALLED_S // 60),
        )
    kept = {slide for slide in copying if _has_result(batch.folder, earlier.get(slide))}
    kept |= turned_away.keys()
    to_predict = {s: outcome for s, outcome in (outcomes | waiting).items() if s not in kept}
    return to_predict, {**turned_away, **waiting}


def _has_result(folder: OutputFolder, earlier: Outcome | None) -> bool:
    if earlier is None:
        return False
    return earlier.status == "done" or folder.prediction(earlier.slide).exists()


def _is_overtaken(outcome: Outcome, earlier: Outcome | None) -> bool:
    """Whether a file that was touched during this run was read before it was whole."""
    if outcome.status == "failed" or outcome.inputs is None:
        return outcome.status == "failed"
    was_done = earlier is not None and (earlier.status, earlier.inputs) == ("done", outcome.inputs)
    with suppress(OSError):
        return not was_done and fingerprint(Path(outcome.path)) != outcome.inputs.fingerprint
    return False


def _waiting(slide: str, path: Path, outcomes: Mapping[str, Outcome]) -> Outcome:
    """Its inputs match no feature file, so that none which was made from a part passes for it."""
    inputs = outcomes[slide].inputs if slide in outcomes else None
    unknown = inputs and inputs.model_copy(update={"fingerprint": ""})
    return Outcome(
        slide=slide, path=printable(path), status="pending", reason=WAITING, inputs=unknown
    )


def _watch(slides: Mapping[str, Path]) -> tuple[dict[str, Stamps], set[str]]:
    """Each slide's stamps, and the slides whose files grow or are both new and unfinished."""
    first = _stamps(slides)
    ages = {slide: min(map(_age_s, first[slide].values()), default=STALLED_S) for slide in slides}
    fresh = {slide: path for slide, path in slides.items() if ages[slide] < STALLED_S}
    time.sleep(max(0, QUIET_S - min(ages.values(), default=QUIET_S)))
    second = _stamps(fresh)

    def is_copying(slide: str) -> bool:
        # Of a MIRAX slide's many files, only the first tells of the others.
        parts = second[slide] if is_dicom(fresh[slide]) else [fresh[slide]]
        with suppress(OSError):  # It fails when its turn comes.
            return _differ(first[slide], second[slide]) or any(map(is_unfinished, parts))
        return False

    verdicts = zip(fresh, map_files(is_copying, fresh), strict=True)
    return first, {slide for slide, waits in verdicts if waits}


def _stamps(slides: Mapping[str, Path]) -> dict[str, Stamps]:
    """The size and times of each slide's files. Of a DICOM series' others, only the new count."""

    @cache
    def fresh_objects(folder: Path) -> list[Path]:
        return [p for p in folder.glob("*") if _is_fresh(p) and is_dicom(p)]

    def stamps(path: Path) -> Stamps:
        is_series = is_dicom(path) and fresh_objects(path.parent)
        parts = series_files(path, fresh_objects(path.parent)) if is_series else files_of(path)
        return {part: stamp for part in parts if (stamp := _stamp(part))}

    return dict(zip(slides, map_files(stamps, slides.values()), strict=True))


def _stamp(path: Path) -> tuple[int, int, int] | None:
    with suppress(OSError):
        stat = path.stat()
        return stat.st_mtime_ns, stat.st_ctime_ns, stat.st_size
    return None


def _age_s(stamp: tuple[int, int, int]) -> float:
    """The clock of a file server may be ahead of this one."""
    return abs(time.time() - stamp[0] / 1e9)


def _is_fresh(path: Path) -> bool:
    return (stamp := _stamp(path)) is not None and _age_s(stamp) < STALLED_S


def _differ(before: Stamps, after: Stamps) -> bool:
    return any(before.get(path) != stamp for path, stamp in after.items())


def _forget_vanished(
    folder: OutputFolder, earlier: Mapping[str, Outcome], slides: Collection[str]
) -> None:
    """A copy that was given up, or renamed once it was whole, must not wait for ever."""
    forget_slides(folder, [s for s in earlier if earlier[s].reason == WAITING and s not in slides])
