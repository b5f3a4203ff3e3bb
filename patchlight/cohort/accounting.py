"""cohort.csv: where every slide and every row of the label table went."""

from collections.abc import Collection, Iterator, Mapping

from patchlight.cohort.labels import Labels
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome
from patchlight.store.tables import write_table

COLUMNS = ("slide", "row", "patient", "label", "status", "reason")
REASONS = {
    "tested": "",
    "not_tested": "No fold tests it.",
    "no_label": "Its label is empty or NA.",
    "no_row": "The label table has no row for it.",
    "no_slide": "No slide has this name.",
    "no_name": "The row names no slide.",
}


def write_accounting(
    folder: OutputFolder, outcomes: Mapping[str, Outcome], labels: Labels, tested: Collection[str]
) -> None:
    write_table(folder.table("cohort"), COLUMNS, _rows(outcomes, labels, tested))


def _rows(
    outcomes: Mapping[str, Outcome], labels: Labels, tested: Collection[str]
) -> Iterator[dict[str, object]]:
    rows = labels.rows | {row.slide: row for row in labels.unmatched}
    for slide in sorted({*outcomes, *rows}):
        outcome, row = outcomes.get(slide), rows.get(slide)
        if outcome is None:
            status = "excluded" if rows[slide].exclude else "no_slide"
        elif outcome.status != "done":
            status = outcome.status
        elif row is None or row.label is None:
            status = "no_row" if row is None else "no_label"
        else:
            status = "tested" if slide in tested else "not_tested"
        reason = REASONS.get(status) or (outcome.reason if outcome else "")
        cells = {"row": row.number, "patient": row.patient, "label": row.label} if row else {}
        yield {"slide": slide, **cells, "status": status, "reason": reason}
    for number in labels.nameless:
        yield {"row": number, "status": "no_name", "reason": REASONS["no_name"]}
