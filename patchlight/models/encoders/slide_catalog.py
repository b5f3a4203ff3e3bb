"""The slide encoders that have a name of their own. Each turns patch features into one vector."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from patchlight.models.own_code import is_own_code


@dataclass(frozen=True)
class SlideEncoderRecord:
    """Where a slide encoder's code and weights are, and the patches that it was trained on.

    Attributes:
        revision: The commit of `repository` that is run, unless the user names another.
        sources: The modules there that its vision part is built from.
        needs: The settings that it takes no other value of.
    """

    name: str
    repository: str
    revision: str
    sources: tuple[str, ...]
    needs: dict[str, Any]


_RECORDS = (
    SlideEncoderRecord(
        "titan",
        "MahmoodLab/TITAN",
        "dac6773d9961cfc75503440676ff157a2c6e8d2e",
        ("configuration_titan", "vision_transformer"),
        # It puts patches on a grid, and would add up those that overlap.
        {"encoder": "conch-v1.5", "mpp": 0.5, "patch_size": 512, "overlap": 0.0},
    ),
    SlideEncoderRecord(
        "prism",
        "paige-ai/Prism",
        "b5ef311e78a0811c71ecf618f6f7140e9ebb5fc6",
        ("configuring_prism", "perceiver"),
        {"encoder": "virchow", "mpp": 0.5, "patch_size": 224},
    ),
)
SLIDE_PRESETS = {record.name: record for record in _RECORDS}


@dataclass(frozen=True)
class SlideEncoderName:
    """What --slide-encoder says: PRESET, PRESET@REVISION, PRESET=FOLDER or MODULE:FUNCTION.

    `label` is what the folder of its vectors is called.
    """

    label: str
    record: SlideEncoderRecord | None = None
    revision: str | None = None
    folder: Path | None = None

    @classmethod
    def parse(cls, name: str) -> "SlideEncoderName":
        if is_own_code(name):
            return cls(name.replace(":", "."))
        parts = re.fullmatch(r"(\w+)(?:@([\w./-]+)|=(.+))?", name)
        if not parts or not (record := SLIDE_PRESETS.get(parts[1].lower())):
            raise ValueError(
                f"choose from {', '.join(SLIDE_PRESETS)}, perhaps with @REVISION or =FOLDER, or "
                "give MODULE:FUNCTION"
            )
        return cls(record.name, record, parts[2], Path(parts[3]) if parts[3] else None)


def anchored_slide_encoder(name: str, base: Path) -> str:
    """The same slide encoder, named so that it is found from any working folder."""
    preset, _, folder = name.partition("=")
    return f"{preset}={(base / Path(folder).expanduser()).absolute()}" if folder else name
