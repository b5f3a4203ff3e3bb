"""The key to shared copies' pseudonyms, which stays in the sender's folder.

A key only grows, so that a slide keeps its pseudonym, and a reader's work its slide, in every copy.
"""

import random
import secrets
from collections.abc import Collection
from typing import Self

from patchlight.atomic import atomic
from patchlight.errors import InputError
from patchlight.store.folder import OutputFolder, check_writable
from patchlight.store.records import Record, load_record
from patchlight.viewer.result import ShownResult

OWNER_ONLY = 0o600


class ShareKey(Record):
    """`slides` has each pseudonym's slide, in an order that says nothing of them.

    Blind copies have a key of their own, so that no other copy shows what their cases are. A key of
    format version 1 is always a blind copy's, and names no `study`.
    """

    format_version: int = 4
    copy_id: str
    model_id: str
    study: str = ""
    is_blind: bool = True
    slides: dict[str, str]

    def including(self, slides: Collection[str]) -> Self:
        """The key with a pseudonym for each of these slides. New ones get the next numbers."""
        new = sorted(set(slides) - set(self.slides.values()))
        random.SystemRandom().shuffle(new)
        first_name = next(iter(self.slides), f"Case {len(new)}")
        digits = len(first_name.removeprefix("Case "))
        numbered = enumerate(new, len(self.slides) + 1)
        added = {f"Case {number:0{digits}}": slide for number, slide in numbered}
        return self.model_copy(update={"slides": self.slides | added})

    def write(self, folder: OutputFolder) -> None:
        with atomic(folder.share_key(self.copy_id)) as private:
            private.touch(OWNER_ONLY)
            private.write_text(self.model_dump_json(indent=1) + "\n", "utf-8")

    def is_stored(self, folder: OutputFolder) -> bool:
        """Whether the folder's key gives each of these pseudonyms the same slide."""
        stored = load_record(ShareKey, folder.share_key(self.copy_id))
        return stored is not None and self.slides.items() <= stored.slides.items()


def check_key_place(folder: OutputFolder) -> None:
    keys = folder.share_key("*").parent
    try:
        check_writable(keys)
    except InputError as error:
        raise InputError(
            f"{keys} cannot be written, and the key to the pseudonyms must be kept there. Export "
            "from a copy of the folder that you can write to, or give --with-names."
        ) from error


def key_for(result: ShownResult, slides: Collection[str], is_blind: bool) -> ShareKey:
    """The study's key, with these slides in it."""
    model_id, wanted = result.info.model_id, set(slides)
    paths = sorted(result.folder.share_key("*").parent.glob("*.json"))
    stored = filter(None, (load_record(ShareKey, path) for path in paths))
    earlier = [
        key
        for key in stored
        if key.is_blind == is_blind and (key.study == result.study or key.model_id == model_id)
    ]

    def fit(key: ShareKey) -> tuple[int, int]:
        """Format version 1 had a key for each set of slides, so there may be several."""
        return len(wanted.intersection(key.slides.values())), -len(key.slides)

    empty = ShareKey(copy_id=secrets.token_hex(8), model_id=model_id, is_blind=is_blind, slides={})
    key = max(earlier, key=fit, default=empty)
    return key.including(wanted).model_copy(update={"study": result.study})
