"""From what a user calls a slide encoder to its files. Nothing here runs any of them."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from patchlight.errors import InputError
from patchlight.models.encoders.hub import hub_folder
from patchlight.models.encoders.slide_catalog import SlideEncoderName, SlideEncoderRecord

CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"


@dataclass(frozen=True)
class MakersFiles:
    """A copy of a preset's repository. `revision` is its commit, unless it is a user's folder."""

    record: SlideEncoderRecord
    folder: Path
    revision: str = ""

    @property
    def code(self) -> list[Path]:
        return [self.folder / CONFIG_FILE, *sorted(self.folder.glob("[!.]*.py"))]


def find_makers_files(name: SlideEncoderName) -> MakersFiles:
    record = name.record
    assert record is not None
    needed = [CONFIG_FILE, WEIGHTS_FILE, *(f"{module}.py" for module in record.sources)]
    folder = name.folder or hub_folder(record.repository, needed, name.revision or record.revision)
    if missing := [file for file in needed if not (folder / file).is_file()]:
        raise InputError(
            f"{folder} has no {', '.join(missing)}. Give a copy of {record.repository}, as "
            f"--slide-encoder {record.name}=FOLDER."
        )
    return MakersFiles(record, folder, "" if name.folder else folder.name)


def require_trust(name: str, is_trusted: bool) -> None:
    parsed = SlideEncoderName.parse(name)
    if (record := parsed.record) and not is_trusted:
        place = parsed.folder or f"{record.repository} at {parsed.revision or record.revision}"
        raise InputError(
            f"The slide encoder {record.name} runs its makers' code, from {place}. If you trust "
            "that, add --trust-remote-code; no folder remembers it."
        )


def sha256_of(paths: Iterable[Path]) -> str:
    """Of one file, its own hash, so that it can be compared with the hub's."""
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return (
        digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()
    )
