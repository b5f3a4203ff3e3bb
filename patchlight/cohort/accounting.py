"""Where every slide and every row of a label table went."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from patchlight.cohort.labels import Labels
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import Flow, LeftOut
from patchlight.store.outcomes import Outcome
from patchlight.store.tables import read_own_table, write_table

COLUMNS = ("slide", "row", "patient", "label", "status", "reason")
REASONS = {
    "not_tested": "No fold tests it.",
    "not_predicted": "It has no prediction.",
    "in_training": "The model was trained on it, or on a case with its id.",
    "no_label": "Its label is empty or unknown.",
    "no_row": "The label table has no row for it.",
    "no_slide": "No slide has this name.",
    "no_name": "The row names no slide.",
}
STATUS_WORDS = {
    "tested": "in the results",
    "done": "predicted",
    "no_name": "naming no slide",
    "no_slide": "with no slide file",
    "excluded": "excluded by the table",
    "failed": "unreadable",
    "no_tissue": "with no tissue",
    "pending": "not yet processed",
    "no_row": "not in the table",
    "no_label": "with no label",
    "not_tested": "used only for training",
    "not_predicted": "with no prediction",
    "in_training": "known from training",
}
Account = dict[str, Any]
_PATH = re.compile(r"(?:(?<![\w.])/|[A-Z]:\\)(?:[^/\\]*[/\\])+")


def account(
    outcomes: Mapping[str, Outcome],
    labels: Labels,
    labelled: Collection[str],
    tested: Collection[str],
    untested: str = "not_tested",
    seen: Collection[str] = (),
) -> list[Account]:
    """A row of cohort.csv for each slide, and each row of the table that has no slide."""
    rows, accounts = labels.rows | {row.slide: row for row in labels.unmatched}, []
    for slide in sorted({*outcomes, *rows}):
        outcome, row = outcomes.get(slide), rows.get(slide)
        reason = outcome.reason if outcome else ""
        if row and row.exclude:
            status, reason = "excluded", f"{row.unselected_by or 'The label table'} excludes it."
        elif outcome is None or outcome.status != "done":
            status = outcome.status if outcome else "no_slide"
        elif row is None or slide not in labelled:
            status = "no_row" if row is None else "no_label"
        elif slide in seen:
            status = "in_training"
        else:
            status = "tested" if slide in tested else untested
        cells = {"row": row.number, "patient": row.patient, "label": row.label} if row else {}
        accounts.append(
            {"slide": slide, **cells, "status": status, "reason": REASONS.get(status, reason)}
        )
    nameless = {"slide": "", "status": "no_name", "reason": REASONS["no_name"]}
    return accounts + [{"row": number, **nameless} for number in labels.nameless]


def write_accounts(folder: OutputFolder, accounts: Iterable[Account]) -> None:
    write_table(folder.table("cohort"), COLUMNS, accounts)


def read_accounts(folder: OutputFolder, outcomes: Mapping[str, Outcome]) -> list[Account]:
    """cohort.csv or, in a folder that has had no label table, the slides' outcomes."""
    with suppress(OSError, KeyError):
        rows = read_own_table(folder.table("cohort"))
        return [{column: row[column] for column in COLUMNS} for row in rows]
    return [dict(outcome) for outcome in outcomes.values()]


def flow(accounts: Sequence[Account]) -> Flow:
    """A count for each status, and each row that has a reason."""
    reasons = [
        LeftOut(slide=a["slide"], row=a.get("row") or None, status=a["status"], reason=reason)
        for a in accounts
        if (reason := without_paths(a["reason"]))
    ]
    return Flow(counts=Counter(row["status"] for row in accounts), reasons=reasons)


def without_paths(reason: str) -> str:
    """A reason as a page may show it."""
    return _PATH.sub("", reason)
