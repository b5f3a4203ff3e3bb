"""Each slide's patient and site: from a column, from --patient-pattern, or from a TCGA barcode."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from patchlight.class_names import named_background, names_a_lesion
from patchlight.cohort import vocabulary
from patchlight.cohort.columns import LabelRow, usual_spellings
from patchlight.cohort.tables import Table, key
from patchlight.cohort.vocabulary import is_no_column, name_words, names_a_patient, names_a_site
from patchlight.errors import InputError
from patchlight.settings import Settings
from patchlight.text import listing, same_id, word_set

# Of several columns that divide the slides alike, the first of these is taken.
PATIENT_COLUMNS = ("patient", "patient_id", "case_id", "case")
# --where knows this column although no table has it.
SAMPLE_COLUMN = "tcga_sample"
TCGA_SITE = "TCGA site"

_BARCODE = re.compile(r"(?P<patient>TCGA-\w{2}-\w{4})(?:-(?P<sample>\d\d).*)?", re.IGNORECASE)
_BARCODE_SITE = re.compile(r"TCGA[-_.](?P<site>\w{2})[-_.]\w{4}", re.IGNORECASE)
# The sample's number is 01 to 09 for a tumour, and 10 to 19 for normal tissue.
_SAMPLE_OF_FIRST_DIGIT = {"0": "tumor", "1": "normal"}
# What Excel leaves of a long number, such as 1.23E+11.
_SCIENTIFIC = re.compile(r"\d(?:[.,](?P<decimals>\d+))?E\+(?P<exponent>\d\d)", re.IGNORECASE)
_BODY_WORDS = word_set(
    "left right upper lower proximal distal anterior posterior primary metastasis metastatic "
    "adrenal antrum anus appendix arm ascending axilla back bladder bone bowel brain breast caecum "
    "cardia cecum cervix colon colorectal corpus descending duodenum endometrium esophagus "
    "extremity face frontal fundus gallbladder head ileum kidney larynx leg limb liver lobe lung "
    "lymph marrow neck node oesophagus omentum oral oropharynx ovary pancreas peritoneum pleura "
    "prostate rectum scalp sigmoid skin spleen stomach temporal testis thyroid tongue tonsil "
    "transverse trunk uterus"
)

Sites = dict[str, str | None]
"""Each slide's site, if it is known."""


def barcode_patient(slide: str) -> str | None:
    """The patient's barcode with which a TCGA slide's name begins."""
    match = _BARCODE.fullmatch(slide)
    return match["patient"].upper() if match else None


def barcode_site(name: str) -> str | None:
    """The tissue source site in the barcode of a slide or patient."""
    match = _BARCODE_SITE.search(name)
    return match["site"].upper() if match else None


def barcode_sample(slide: str) -> str:
    """The sample type in a barcode: 'tumor', 'normal', or an empty string if it does not say."""
    match = _BARCODE.fullmatch(slide)
    if not match or not match["sample"]:
        return ""
    return _SAMPLE_OF_FIRST_DIGIT.get(match["sample"][0], "")


def normal_with_cancer_label(
    rows: Sequence[LabelRow], target: str | None, is_survival: bool
) -> list[str]:
    """The labelled TCGA slides that show normal tissue but carry the label of a tumour.

    There are none in a study of tumour against normal tissue, where such slides have a label of
    their own, nor in a study of normal tissue alone.
    """
    if not any(barcode_sample(row.barcode) == "tumor" for row in rows):
        return []
    rows_of_label = defaultdict(list)
    for row in rows:
        rows_of_label[str(row.label)].append(row)
    are_classes = 2 * len(rows_of_label) <= len(rows)
    background = named_background(rows_of_label, target)
    slides = []
    for label, with_label in rows_of_label.items():
        normal = [row for row in with_label if barcode_sample(row.barcode) == "normal"]
        # A label that a single patient has, such as a score, describes that patient.
        is_shared = are_classes or len({row.patient for row in normal}) > 1
        is_mostly_normal = 2 * len(normal) > len(with_label)
        is_class_of_normal = is_shared and is_mostly_normal and not names_a_lesion(label)
        means_normal = is_class_of_normal or label == background
        if is_survival or not means_normal:
            slides += [row.slide for row in normal]
    return slides


def patient_columns(table: Table) -> list[str]:
    """The columns that have a usual name for a patient and hold ids."""
    names = [table.named(name) for name in PATIENT_COLUMNS]
    names += [name for name in table.columns if names_a_patient(name)]
    distinct = dict.fromkeys(name for name in names if name)
    return [name for name in distinct if key(name) == "patient" or _holds_ids(table.cells(name))]


def _holds_ids(cells: list[str]) -> bool:
    """Whether these are ids. A column called 'case' may instead hold case and control."""
    values = {cell for cell in cells if vocabulary.present(cell)}
    are_all_distinct = 0 < len(values) == len(cells)
    other_than_flags = values - vocabulary.flags(values).keys()
    has_digits = any(letter.isdigit() for letter in "".join(other_than_flags))
    return len(values) > 3 or are_all_distinct or has_digits


def find_patient_column(table: Table, taken: set[str]) -> str | None:
    """The patient's column: the fullest, and then the one with the fewest distinct ids.

    So an MRN that joins some cases is preferred to case_id.
    """

    def rank(name: str) -> tuple[int, int]:
        ids = [cell for cell in table.cells(name) if vocabulary.present(cell)]
        return -len(ids), len(set(ids))

    names = [name for name in patient_columns(table) if name not in taken]
    return min(names, key=rank, default=None)


def patient_in_name(slide: str, settings: Settings) -> str | None:
    """The patient in a slide's name, by --patient-pattern or as a TCGA barcode."""
    if settings.patient_pattern:
        match = re.search(settings.patient_pattern, slide)
        return match[1] if match and match[1] else None
    if is_no_column(settings.patient_column):
        return None
    return barcode_patient(slide)


def with_patients(
    rows: list[LabelRow], column: str | None, source: str, patient_of: Callable[[str], str | None]
) -> tuple[list[LabelRow], list[str]]:
    """The rows with each patient in one spelling, and notes on the spellings that were merged.

    `patient_of` gives the patient of a slide whose row has none. If it does not know either, the
    slide counts as a patient of its own.
    """
    if column:
        _refuse_unusable_ids(rows, column, source)
    written = [row.patient or patient_of(row.slide) for row in rows]
    usual = usual_spellings([patient for patient in written if patient], same_id)
    assigned = []
    for row, patient in zip(rows, written, strict=True):
        if patient:
            assigned.append(replace(row, patient=usual[patient], has_patient=True))
        else:
            assigned.append(replace(row, patient=row.slide, has_patient=False))

    spellings_of = defaultdict(list)
    for spelling, patient in usual.items():
        spellings_of[patient].append(spelling)
    notes = [
        f"{listing(map(repr, spellings))} are read as one patient, '{patient}'."
        for patient, spellings in spellings_of.items()
        if len(spellings) > 1
    ]
    return assigned, notes


def _refuse_unusable_ids(rows: list[LabelRow], column: str, source: str) -> None:
    empty = [row.number for row in rows if row.is_usable and not row.patient]
    if empty:
        raise InputError(
            f"{source}: rows {listing(empty)} have a label but no patient in '{column}', so one "
            "patient could be both trained and tested on. Fill them in; merged cells count as "
            "empty. If every slide is of another patient, give --patient-column none."
        )
    rounded = sorted({row.patient for row in rows if not row.exclude and _is_rounded(row.patient)})
    if rounded:
        raise InputError(
            f"{source}: '{column}' has {listing(rounded)}, which are long numbers that a "
            "spreadsheet has rounded, so different patients would count as one. Export the table "
            "again with that column as text, or find the patients another way, with "
            "--patient-column or --patient-pattern."
        )


def _is_rounded(patient: str) -> bool:
    """Whether the id is in scientific notation, and has lost digits by it."""
    match = _SCIENTIFIC.fullmatch(patient)
    return match is not None and len(match["decimals"] or "") < int(match["exponent"])


def refuse_unmatched_pattern(rows: list[LabelRow], pattern: str) -> None:
    """Refuse a --patient-pattern that matches no slide at all, or misses a labelled slide."""
    lacking = [row for row in rows if not row.has_patient]
    if len(lacking) < len(rows):
        lacking = [row for row in lacking if row.is_usable]
    if lacking:
        raise InputError(
            f"--patient-pattern '{pattern}' finds no patient in the names "
            f"{listing(row.slide for row in lacking)}. Correct the pattern, name a column with "
            "--patient-column, or give --patient-column none."
        )


def find_sites(
    rows: Sequence[LabelRow], columns: Sequence[str], values_of: Callable[[str], Sites]
) -> tuple[str | None, Sites]:
    """The first column that divides the cohort into sites, or else the TCGA barcodes if they do.

    Args:
        rows: The rows of the slides that were found.
        columns: The columns that may hold the site.
        values_of: Gives each slide's value in a column.

    Returns:
        The name of the source and each slide's site, or None and no sites.
    """
    labelled = [row for row in rows if row.is_usable]
    for name in columns:
        if not names_a_site(name):
            continue
        sites = values_of(name)
        # A column that is just called 'site' holds organs as often as hospitals.
        is_anatomical = "site" in name_words(name) and _are_anatomical(sites)
        if not is_anatomical and _divides_cohort(labelled, sites):
            return name, sites
    sites = {row.slide: barcode_site(row.barcode) or barcode_site(row.patient) for row in rows}
    if _divides_cohort(labelled, sites):
        return TCGA_SITE, sites
    return None, {}


def _are_anatomical(sites: Sites) -> bool:
    values = {site for site in sites.values() if site}
    anatomical = [value for value in values if not _BODY_WORDS.isdisjoint(name_words(value))]
    return 2 * len(anatomical) >= len(values)


def _divides_cohort(rows: Sequence[LabelRow], sites: Sites) -> bool:
    """Whether most slides have one of several sites. A patient's hospital number is no site."""
    known = [row for row in rows if sites[row.slide]]
    distinct = {sites[row.slide] for row in known}
    patients = {row.patient for row in known}
    return 2 * len(known) >= len(rows) and 1 < len(distinct) < len(patients)
