"""Write the table of docs/cautions.md from the declarations: `python docs/make_cautions.py`."""

import re
from pathlib import Path

from patchlight.cautions import CautionKind

PAGE = Path(__file__).with_name("cautions.md")
HEADER = "| Code | Scope | Severity | Wording |\n|---|---|---|---|\n"


def page() -> str:
    introduction = PAGE.read_text("utf-8").partition(HEADER)[0]
    rows = []
    for kind in CautionKind:
        wording = re.sub(r"\{(\w+)[^}]*\}", r"`\1`", kind.wording).replace("``", "` `")
        rows.append(
            f"| `{kind.code}` | {kind.scope} | {kind.severity.name.lower()} | {wording} |\n"
        )
    return introduction + HEADER + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
