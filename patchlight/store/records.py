"""Versioned JSON records, and the digests by which they name what went into them."""

import hashlib
import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict

from patchlight.atomic import write_text
from patchlight.errors import InputError


class Record(BaseModel):
    """A value that is stored as JSON."""

    model_config = ConfigDict(frozen=True, populate_by_name=True)

    def save(self, path: Path) -> None:
        write_text(path, self.model_dump_json(indent=1, by_alias=True) + "\n")


AnyRecord = TypeVar("AnyRecord", bound=Record)


def check_version(path: Path, version: object, newest: int) -> None:
    """Refuse a file from a later patchlight. Unlike a damaged one, it must not be made again."""
    if not str(version).isdigit() or int(str(version)) > newest:
        raise InputError(
            f"{path} has format version {version}, and this patchlight reads up to {newest}. "
            "Upgrade patchlight."
        )


def parse_record(kind: type[AnyRecord], text: str | bytes, path: Path) -> AnyRecord:
    values = dict(json.loads(text))
    check_version(path, values["format_version"], kind.model_fields["format_version"].default)
    return kind.model_validate(values)


def load_record(kind: type[AnyRecord], path: Path) -> AnyRecord | None:
    """The record in a file, or None if it is missing or damaged and so has to be made."""
    try:
        return parse_record(kind, path.read_bytes(), path)
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None


def digest(*values: Any) -> str:
    """A short id for JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]
