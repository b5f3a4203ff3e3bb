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
    """The strongest patches under their headings.

    Those that support the call come first, unless it is doubtful: then those against it do.
    """
    top = strongest(scores, of_class, most)
    if "attended" in top:
        return {"Most attended": top["attended"]}
    lower, higher = (f"Strongest {words}" for words in _directions(scores, of_class))
    if scores.logits is not None:
        others = [other for other in scores.classes if other != of_class]
        lower = f"Most like {others[0]}" if len(others) == 1 else f"Least like {of_class}"
        higher = f"Most like {of_class}"
        if not top["for"]:
            odds = scores.log_odds(scores.classes.index(of_class))
            higher = f"Nearest to {of_class}, though all under {HOT_PROBABILITY:.0%}"
            top["for"] = np.argsort(-odds, kind="stable")[: most // 2].tolist()
    sections = [(higher, top["for"]), (lower, top["against"])]
    is_for_first = _leans_to(scores, of_class) != _is_doubtful(scores, of_class)
    return {text: rows for text, rows in sections[:: 1 if is_for_first else -1] if rows}


def _is_doubtful(scores: PatchScores, name: str) -> bool:
    """Whether the call is undecided, or passes over a lesion of this class that the map shows."""
    lesions = scores.findings.lesions if scores.findings else []
    is_passed_over = not _leans_to(scores, name) and any(one.of_class == name for one in lesions)
    return scores.summary.is_undecided or is_passed_over


def _of_lesions(scores: PatchScores, warm: int) -> str:
    name, patches = scores.drawn_class, count(len(scores.coords), "patch")
    seen = f"{f'{warm:,}' if warm else 'None'} of {patches} look{'s' * (warm < 2)} like {name}"
    if _leans_to(scores, name):
        return f"{seen}." if warm else f"{seen} by itself. The call rests on faint signs in many."
    if not warm:
        return f"{seen}."
    they = "that is" if warm == 1 else "they are"
    if scores.evidence is None or scores.signed_evidence(scores.classes.index(name)).sum() >= 0:
        return f"{seen}, but {they} short of what the model needs to call the slide {name}."
    return f"{seen}, but {they} outweighed. {_balance(scores, f'for {name}', 'against it')}"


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
