"""A table that describes the slides: all of its columns are read, and none need be a label."""

from collections.abc import Collection
from dataclasses import replace

from patchlight.cohort.column_names import named_column, names_a_site
from patchlight.cohort.labels import Labels, labels_of, require_patients
from patchlight.cohort.table_layout import find_columns, read_by_slide
from patchlight.cohort.tables import TableSource, key
from patchlight.errors import InputError
from patchlight.store.config import flag
from patchlight.store.settings import Settings

MOST_OTHER_COLUMNS = 200


def asked_columns(settings: Settings) -> dict[str, str]:
    """The columns that the user named, each with its option."""
    named = {"by": settings.by, "site": [named_column(settings.site)], "target": settings.target}
    return {name: flag(option) for option, names in named.items() for name in names if name}


def read_every_column(
    path: TableSource,
    slides: Collection[str],
    settings: Settings,
    with_known_patient: Collection[str] = (),
) -> Labels:
    """Labels whose `subgroups` are the columns that were asked for, and then the table's others."""
    notes: list[str] = []
    table = read_by_slide(path, slides, settings, notes)
    found = find_columns(table, settings, need_labels=False)
    asked = {
        name: table.columns[table.require([name], option)]
        for name, option in asked_columns(settings).items()
    }
    taken = {found.slide, found.patient, found.exclude, *asked.values()}
    keys = list(map(key, table.columns))
    others = [n for n in table.columns if n and n not in taken and keys.count(key(n)) == 1]
    if settings.site:
        site = asked.get(settings.site)
    else:
        site = next(filter(names_a_site, [*asked.values(), *others]), None)

    def read(names: list[str], notes: list[str]) -> Labels:
        by = asked | {name: name for name in names}
        columns = replace(found, by=by, site=site if site in by.values() else None)
        return labels_of(table, columns, slides, settings, notes)

    usual = [name for name in others if name in (*found.targets, site)]
    try:
        labels = read([*usual, *others[:MOST_OTHER_COLUMNS]], notes.copy())
    except InputError:
        # A slide's rows may differ in a column that nobody asked for. Any other fault recurs.
        note = "Some slides have several rows that differ, so other columns are shown only by --by."
        labels = read(usual, [*notes, note])
    rows = [r for r in labels.rows.values() if not r.exclude and r.slide not in with_known_patient]
    require_patients(table, replace(found, by=asked), rows, settings)
    # A column counts only the rows that have a label, and here no row needs one.
    return replace(labels, rows={s: replace(row, label=s) for s, row in labels.rows.items()})
