"""Which slides deserve a look before they are trusted, from their outcomes."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from statistics import median

from patchlight.store.outcomes import Outcome
from patchlight.text import count, listing

MUCH_BLUR, MUCH_INK = 0.25, 0.1
FEWEST_COMPARED = 8
# Of notes that differ only after a colon, so many are said.
MOST_ALIKE = 3
# An outlier is so many robust standard deviations from the median, and this far in its logarithm.
OUTLYING_DEVIATIONS, LEAST_GAP = 3.5, math.log(1.4)
_STAIN_WORDS = {
    "stain_density": ("paler", "darker"),
    "stain_hue": ("redder", "bluer"),
}


def doubts(outcomes: Collection[Outcome]) -> dict[str, list[str]]:
    """The sentences about each slide that has any. Stain is judged against the other slides'."""
    used = [outcome for outcome in outcomes if outcome.status in ("done", "pending", "no_tissue")]
    said = {outcome.slide: [*outcome.notes, *_own_faults(outcome)] for outcome in used}
    for name, words in _STAIN_WORDS.items():
        values = {
            o.slide: math.log(max(v, 0.01)) for o in used if (v := getattr(o, name)) is not None
        }
        if len(values) >= FEWEST_COMPARED:
            usual = median(values.values())
            spread = 1.4826 * median(abs(value - usual) for value in values.values())
            for slide, value in values.items():
                if abs(value - usual) > max(OUTLYING_DEVIATIONS * spread, LEAST_GAP):
                    said[slide].append(
                        f"The stain is much {words[value > usual]} than the others'."
                    )
    return {slide: texts for slide, texts in said.items() if texts}


def quality_notes(outcomes: Collection[Outcome]) -> list[str]:
    """The doubts, each said once with its slides."""
    alike: dict[str, dict[str, str]] = defaultdict(dict)
    for slide, sentences in doubts(outcomes).items():
        for sentence in sentences:
            alike[sentence.partition(": ")[0]][slide] = sentence
    notes = []
    for said in alike.values():
        texts = list(dict.fromkeys(said.values()))
        shown = {text: [s for s in said if said[s] == text] for text in texts[:MOST_ALIKE]}
        notes += [
            f"{count(len(slides), 'slide')} ({listing(slides)}): {text}"
            for text, slides in shown.items()
        ]
        if more := len(said) - sum(map(len, shown.values())):
            notes[-1] += f" The like holds for {more:,} more."
    versions = [
        outcome.detector for outcome in outcomes if outcome.status == "done" and outcome.inputs
    ]
    if 0 < (older := sum(version < 2 for version in versions)) < len(versions):
        notes.append(
            "The features are mixed: an earlier release found the tissue of "
            f"{count(older, 'slide')}, and this one that of {len(versions) - older:,}. 'patchlight "
            "extract --retile' does the former again."
        )
    return notes


def _own_faults(outcome: Outcome) -> Iterator[str]:
    ink, tissue = outcome.ink_mm2 or 0, outcome.tissue_mm2 or 0
    if outcome.roi_path and outcome.detector < 3 and outcome.status != "pending":
        yield (
            "An earlier release read its --roi, without closed lines, derived classes or HALO's "
            "regions. --retile does it again."
        )
    if (outcome.blurred_share or 0) > MUCH_BLUR:
        yield f"Over {MUCH_BLUR:.0%} of the tissue is out of focus."
    if ink > MUCH_INK * (ink + tissue):
        yield f"Over {MUCH_INK:.0%} of what is on the glass is left out as ink."
