"""The key to a blind copy's pseudonyms, which stays in the sender's folder."""

import random
import secrets
from collections.abc import Collection

from patchlight.store.folder import OutputFolder
from patchlight.store.records import Record, load_record


class ShareKey(Record):
    """`slides` has each pseudonym's slide, in an order that says nothing of them."""

    format_version: int = 1
    copy_id: str
    model_id: str
    slides: dict[str, str]


def key_for(folder: OutputFolder, model_id: str, slides: Collection[str]) -> ShareKey:
    """The earlier key for these slides if there is one, so that a reader's work still fits."""
    for path in sorted(folder.share_key("*").parent.glob("*.json")):
        key = load_record(ShareKey, path)
        if key and key.model_id == model_id and set(key.slides.values()) == set(slides):
            return key
    shuffled = random.SystemRandom().sample(sorted(slides), len(slides))
    digits = len(str(len(slides)))
    names = {f"Case {number:0{digits}}": slide for number, slide in enumerate(shuffled, 1)}
    return ShareKey(copy_id=secrets.token_hex(8), model_id=model_id, slides=names)
