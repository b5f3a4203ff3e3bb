"""UIDs, and users' text within DICOM's limits."""

import hashlib
import json
import uuid

from patchlight.store.records import digest

UTF_8 = "ISO_IR 192"
LONGEST_TEXT = 64


def uid(*parts: object) -> str:
    """Return a UID that depends only on `parts`. Under the root 2.25, it needs no registration."""
    hashed = hashlib.sha256(json.dumps(["patchlight", *parts], sort_keys=True).encode()).digest()
    return f"2.25.{uuid.UUID(bytes=hashed[:16], version=5).int}"


def made_up_patient(slide: str) -> str:
    """The patient of a slide that is no DICOM object.

    The slide's bare name may be a real patient's id, and many archives ignore an id's issuer.
    """
    return f"patchlight-{slide}"


def short(text: str, most_bytes: int = LONGEST_TEXT) -> str:
    """Fit text into one DICOM value. Changed text ends in a digest, so two texts stay distinct."""
    plain = "".join(c if c.isprintable() and c != "\\" else "_" for c in text)
    if plain == text and len(text.encode()) <= most_bytes:
        return text
    return f"{plain.encode()[: most_bytes - 9].decode(errors='ignore')}~{digest(text)[:8]}"
