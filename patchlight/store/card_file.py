"""model/README.md as a file: patchlight renews its own card, and keeps one that was edited.

A card ends with a digest of its text, which shows whether a person has changed it since.
"""

import logging
from itertools import count
from pathlib import Path

from patchlight.atomic import write_text
from patchlight.store.records import digest

log = logging.getLogger(__name__)

CARD_FILE = "README.md"
_LAST_LINE_START = "<!-- Written by patchlight, which keeps this file as it is once you edit it. "


def read_card(model_folder: Path) -> str:
    """The card's text, which is empty if there is no card."""
    try:
        return (model_folder / CARD_FILE).read_text("utf-8", errors="replace")
    except FileNotFoundError:
        return ""


def save_card(model_folder: Path, text: str) -> None:
    """Write the card, unless the folder has one that a person has written or edited."""
    if not _is_edited(read_card(model_folder)):
        write_text(model_folder / CARD_FILE, _with_digest(text))


def set_aside_edited_card(model_folder: Path) -> None:
    """Rename an edited card, so that the card of the model's successor can take its place."""
    if not _is_edited(read_card(model_folder)):
        return
    paths = (model_folder / f"README.earlier-{number}.md" for number in count(1))
    unused = next(path for path in paths if not path.exists())
    (model_folder / CARD_FILE).rename(unused)
    log.warning(
        "Your edited model card describes the earlier model, and is now model/%s. Copy your "
        "changes to the new model/%s.",
        unused.name,
        CARD_FILE,
    )


def _with_digest(text: str) -> str:
    return f"{text}{_LAST_LINE_START}{digest(text)} -->\n"


def _is_edited(card: str) -> bool:
    text, _, _ = card.rpartition(_LAST_LINE_START)
    return bool(card) and card != _with_digest(text)
