"""Which slides deserve a look before they are trusted, from their outcomes."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from statistics import median

from patchlight.cautions import Caution, CautionKind, most_serious_first, named, said_once
from patchlight.store.outcomes import Outcome
from patchlight.text import count

MUCH_BLUR, MUCH_INK = 0.25, 0.1
NOTABLE_ENLARGEMENT = 1.15
FEWEST_COMPARED = 8
# Of notes that differ only after a colon, so many are said.
MOST_ALIKE = 3
# An outlier is so many robust standard deviations from the median, and this far in its logarithm.
OUTLYING_DEVIATIONS, LEAST_GAP = 3.5, math.log(1.4)
_STAIN_WORDS = {
    "stain_density": ("paler", "darker"),
    "stain_hue": ("redder", "bluer"),
}


def tissue_cautions(outcomes: Collection[Outcome]) -> dict[str, list[Caution]]:
    """The cautions of each slide that has any. Stain is judged against the other slides'."""
    used = _used(outcomes)
    found = {outcome.slide: list(_own_cautions(outcome)) for outcome in used}
    for name, words in _STAIN_WORDS.items():
        values = {
            o.slide: math.log(max(v, 0.01)) for o in used if (v := getattr(o, name)) is not None
        }
        if len(values) >= FEWEST_COMPARED:
            usual = median(values.values())
            spread = 1.4826 * median(abs(value - usual) for value in values.values())
            for slide, value in values.items():
                if abs(value - usual) > max(OUTLYING_DEVIATIONS * spread, LEAST_GAP):
                    found[slide].append(CautionKind.UNUSUAL_STAIN(how=words[value > usual]))
    return {slide: cautions for slide, cautions in found.items() if cautions}


def quality_cautions(outcomes: Collection[Outcome]) -> list[Caution]:
    """The slides' cautions, each once with its slides, and those about the slides together."""
    return most_serious_first([*said_once(tissue_cautions(outcomes)), *_of_mixtures(outcomes)])


def file_notes(outcomes: Collection[Outcome]) -> list[str]:
    """What was done with the slides' files, each note once with its slides."""
    alike: dict[str, dict[str, str]] = defaultdict(dict)
    for outcome in _used(outcomes):
        for note in outcome.notes:
            alike[note.partition(": ")[0]][outcome.slide] = note
    notes = []
    for said in alike.values():
        texts = list(dict.fromkeys(said.values()))
        shown = {text: [s for s in said if said[s] == text] for text in texts[:MOST_ALIKE]}
        notes += [f"{named(slides)}: {text}" for text, slides in shown.items()]
        if more := len(said) - sum(map(len, shown.values())):
            notes[-1] += f" The like holds for {more:,} more."
    return notes


def _used(outcomes: Collection[Outcome]) -> list[Outcome]:
    return [outcome for outcome in outcomes if outcome.status in ("done", "pending", "no_tissue")]


def _own_cautions(outcome: Outcome) -> Iterator[Caution]:
    yield from outcome.cautions_from_tiling()
    if outcome.damaged_patches and CautionKind.DAMAGED_TILES.code not in outcome.caution_codes:
        yield CautionKind.DAMAGED_TILES()
    if outcome.roi_path and outcome.detector < 3 and outcome.status != "pending":
        yield CautionKind.OLD_TILING()
    if (outcome.blurred_share or 0) > MUCH_BLUR:
        yield CautionKind.BLURRED(share=MUCH_BLUR)
    ink, tissue = outcome.ink_mm2 or 0, outcome.tissue_mm2 or 0
    if ink > MUCH_INK * (ink + tissue):
        yield CautionKind.MUCH_INK(share=MUCH_INK)
    if outcome.mpp and outcome.inputs and outcome.mpp > NOTABLE_ENLARGEMENT * outcome.inputs.mpp:
        yield CautionKind.ENLARGED(times=outcome.mpp / outcome.inputs.mpp)


def _of_mixtures(outcomes: Collection[Outcome]) -> Iterator[Caution]:
    detectors = [o.detector for o in outcomes if o.status == "done" and o.inputs]
    older = sum(version < 2 for version in detectors)
    if 0 < older < len(detectors):
        yield CautionKind.MIXED_DETECTORS(older=count(older, "slide"), newer=len(detectors) - older)
    has_profile = [outcome.has_icc_profile for outcome in outcomes]
    if True in has_profile and False in has_profile:
        yield CautionKind.MIXED_PROFILES(
            with_profile=count(has_profile.count(True), "slide"), without=has_profile.count(False)
        )
