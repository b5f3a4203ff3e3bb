"""What speaks for a slide's call and what against it, in words and in patches."""

import numpy as np

from patchlight.heatmaps.lesions import HOT_PROBABILITY
from patchlight.heatmaps.scores import PatchScores
from patchlight.heatmaps.top_patches import strongest
from patchlight.text import count


def support(scores: PatchScores) -> str:
    """How the patches came to the call. It says nothing where the model does not tell."""
    name, index = scores.drawn_class, scores.classes.index(scores.drawn_class)
    if (probabilities := scores.probabilities()) is not None:
        return _of_lesions(scores, int(np.sum(probabilities[:, index] > HOT_PROBABILITY)))
    if scores.evidence is None:
        return ""
    signed = scores.signed_evidence(index)
    lower, higher = _directions(scores, name)
    share = f"{np.mean(signed > 0):.0%} of the patches speak {higher}."
    return f"{share} {_balance(scores, higher, lower)}".strip()


def top_sections(scores: PatchScores, of_class: str, most: int) -> dict[str, list[int]]:
    """The strongest patches under their headings, with those that support the call first."""
    top = strongest(scores, of_class, most)
    if "attended" in top:
        return {"Most attended": top["attended"]}
    lower, higher = _directions(scores, of_class)
    sections = [(f"Strongest {higher}", top["for"]), (f"Strongest {lower}", top["against"])]
    return {
        text: rows for text, rows in sections[:: 1 if _leans_to(scores, of_class) else -1] if rows
    }


def _of_lesions(scores: PatchScores, warm: int) -> str:
    name, patches = scores.drawn_class, count(len(scores.coords), "patch")
    seen = f"{f'{warm:,}' if warm else 'None'} of {patches} look{'s' * (warm < 2)} like {name}"
    if _leans_to(scores, name):
        return f"{seen}." if warm else f"{seen} by itself. The call rests on faint signs in many."
    if not warm or scores.evidence is None:
        return f"{seen}{f', which is too little to call {name}' if warm else ''}."
    balance = _balance(scores, f"for {name}", "against it")
    return f"{seen}, but {'that is' if warm == 1 else 'they are'} outweighed. {balance}".strip()


def _balance(scores: PatchScores, higher: str, lower: str) -> str:
    signed = scores.signed_evidence(scores.classes.index(scores.drawn_class))
    up, down = float(signed[signed > 0].sum()), -float(signed[signed < 0].sum())
    leans_up = _leans_to(scores, scores.drawn_class)
    if not leans_up and up >= down:
        return f"Together they fall short of what the model needs to call {scores.drawn_class}."
    if leans_up and up <= down:
        return f"That is enough for the model to call {scores.drawn_class}."
    (strong, winner), (weak, loser) = sorted([(up, higher), (down, lower)], reverse=True)
    times = "far more than" if strong > 100 * weak else f"{strong / weak:.1f} times as much as"
    return f"The evidence {winner} weighs {times} that {loser}."


def _directions(scores: PatchScores, name: str) -> tuple[str, str]:
    """The words for speaking against an output, and for it."""
    if scores.scale:
        lower, higher = scores.scale.ends
        return f"towards {lower}", f"towards {higher}"
    others = [other for other in scores.classes if other != name]
    return f"for {others[0]}" if len(others) == 1 else f"against {name}", f"for {name}"


def _leans_to(scores: PatchScores, name: str) -> bool:
    index = scores.classes.index(name)
    if scores.scale:
        return bool(scores.slide_logits[index] > scores.scale.neutral[index])
    return name == (scores.summary.call or scores.classes[scores.slide_logits.argmax()])
