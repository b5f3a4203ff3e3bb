"""Writes cautions.md from the table of cautions: `python docs/make_cautions.py`."""

import re
from pathlib import Path

from patchlight.cautions import CautionKind

PAGE = Path(__file__).with_name("cautions.md")
INTRODUCTION = """# Cautions

<!-- docs/make_cautions.py writes this page. -->

A caution names a limit of the data, such as few events, and says what to distrust. Cautions stand
at the top of the report and at the end of a command's output, with the most serious first.

`metrics.json`, `compare.json` and [a slide's record](predicting.md#the-record-of-a-slide) have the
sentences in `cautions`, and the codes in the same order in `caution_codes`. A script should test
the codes, because the wording may change. A slide's record has the cautions about that slide, its
cohort and the model.

Severity **high** means that you should not use the figure or prediction, **medium** that it is less
certain than it looks, and **low** that it is worth a look.
"""


def _row(kind: CautionKind) -> str:
    wording = re.sub(r"\{(\w+)[^}]*\}", r"`\1`", kind.wording).replace("``", "` `")
    return f"| `{kind.code}` | {kind.severity.name.lower()} | {wording} |"


def page() -> str:
    lines = [INTRODUCTION]
    for scope in dict.fromkeys(kind.scope for kind in CautionKind):
        lines += [f"## About the {scope}", "", "| Code | Severity | Wording |", "|---|---|---|"]
        lines += [_row(kind) for kind in CautionKind if kind.scope == scope]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
