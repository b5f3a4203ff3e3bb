"""Write docs/result.schema.json from the record's own description."""

import json
from pathlib import Path

from patchlight.report.records import record_schema

PATH = Path(__file__).parent / "result.schema.json"


def text() -> str:
    return json.dumps(record_schema(), indent=1) + "\n"


if __name__ == "__main__":
    PATH.write_text(text(), "utf-8")
