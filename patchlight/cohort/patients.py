"""Each slide's patient and site: from a column, from --patient-pattern, or from a TCGA barcode."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from patchlight.class_names import named_background, names_a_lesion
from patchlight.cohort import vocabulary
from patchlight.cohort.columns import LabelRow, usual_spellings
from patchlight.cohort.tables import Table, key
from patchlight.cohort.vocabulary import is_no_column, name_words, names_a_patient, names_a_site
from patchlight.errors import InputError
from patchlight.settings import Settings
from patchlight.text import listing, same_id, word_set

# --where knows this column although no table has it.
SAMPLE_COLUMN = "tcga_sample"
_BARCODE = re.compile(r"(TCGA-\w{2}-\w{4})(?:-(\d\d).*)?", re.IGNORECASE)
_SITE = re.compile(r"TCGA[-_.](\w{2})[-_.]\w{4}", re.IGNORECASE)
# The sample's number is 01 to 09 for a tumour, and 10 to 19 for normal tissue.
_SAMPLES = {"0": "tumor", "1": "normal"}


def barcode_patient(slide: str) -> str | None:
    """The patient whom a TCGA slide's name begins with."""
    return match[1].upper() if (match := _BARCODE.fullmatch(slide)) else None


def barcode_site(name: str) -> str | None:
    """The tissue source site in the barcode of a slide or patient."""
    return match[1].upper() if (match := _SITE.search(name)) else None


def barcode_sample(slide: str) -> str:
    """'tumor' or 'normal', or nothing if the name does not say."""
    match = _BARCODE.fullmatch(slide)
    return _SAMPLES.get(match[2][0], "") if match and match[2] else ""


def normal_with_cancer_label(
    rows: Sequence[LabelRow], target: str | None, is_survival: bool
) -> list[str]:
    """Those of the labelled slides that show normal tissue, and have a label of the tumour's.

    A study of tumour against normal tissue gives them a label of their own, and one of normal
    tissue alone has no tumour slides.
    """
    of_label = defaultdict(list)
    for row in rows:
        of_label[str(row.label)].append(row)
    if not any(barcode_sample(row.slide) == "tumor" for row in rows):
        return []
    are_classes = 2 * len(of_label) <= len(rows)
    background = named_background(of_label, target)
    slides = []
    for label, alike in of_label.items():
        normal = [row for row in alike if barcode_sample(row.slide) == "normal"]
        # A label that a single patient has, such as a score, is that patient's own.
        is_shared = are_classes or len({row.patient for row in normal}) > 1
        is_of_normal = is_shared and 2 * len(normal) > len(alike) and not names_a_lesion(label)
        if is_survival or not (is_of_normal or label == background):
            slides += [row.slide for row in normal]
    return slides


# Of several columns that divide the slides alike, the first of these is taken.
PATIENT_COLUMNS = ("patient", "patient_id", "case_id", "case")
# What Excel leaves of a long number, as 1.23E+11.
_SCIENTIFIC = re.compile(r"\d(?:[.,](?P<decimals>\d+))?E\+(?P<exponent>\d\d)", re.IGNORECASE)


def patient_columns(table: Table) -> list[str]:
    """The columns that have a usual name for a patient, and hold ids."""
    usual = list(filter(None, map(table.named, PATIENT_COLUMNS)))
    named = dict.fromkeys([*usual, *filter(names_a_patient, table.columns)])
    return [name for name in named if key(name) == "patient" or _holds_ids(table.cells(name))]


def find_patient_column(table: Table, taken: set[str]) -> str | None:
    """The patient's column. Beside case_id, an MRN that joins some cases is the patient."""
    names = [name for name in patient_columns(table) if name not in taken]
    ids = {name: list(filter(vocabulary.present, table.cells(name))) for name in names}
    return min(names, key=lambda name: (-len(ids[name]), len(set(ids[name]))), default=None)


def patient_in_name(slide: str, settings: Settings) -> str | None:
    """The patient that a slide's name gives, by --patient-pattern or as a TCGA barcode."""
    if settings.patient_pattern:
        match = re.search(settings.patient_pattern, slide)
        return match[1] or None if match else None
    return None if is_no_column(settings.patient_column) else barcode_patient(slide)


def with_patients(
    rows: list[LabelRow], column: str | None, source: str, settings: Settings, notes: list[str]
) -> list[LabelRow]:
    """The rows, each with its patient in one spelling. A slide with none stands for itself."""
    if column:
        _refuse_unusable_ids(rows, column, source)
    named = [row.patient or patient_in_name(row.slide, settings) for row in rows]
    usual = usual_spellings(filter(None, named), same_id)
    spellings = defaultdict(list)
    for spelling, patient in usual.items():
        spellings[patient].append(spelling)
    notes += [
        f"{listing(map(repr, group))} are read as one patient, '{patient}'."
        for patient, group in spellings.items()
        if len(group) > 1
    ]
    return [
        replace(row, patient=usual[patient] if patient else row.slide, has_patient=bool(patient))
        for row, patient in zip(rows, named, strict=True)
    ]


def refuse_unmatched_pattern(rows: list[LabelRow], pattern: str) -> None:
    """Each labelled slide must have a patient, as it must with a column."""
    lacking = [row for row in rows if not row.has_patient]
    if len(lacking) < len(rows):
        lacking = [row for row in lacking if row.label and not row.exclude]
    if lacking:
        raise InputError(
            f"--patient-pattern '{pattern}' finds no patient in the names "
            f"{listing(row.slide for row in lacking)}. Correct the pattern, name a column with "
            "--patient-column, or give --patient-column none."
        )


def _holds_ids(cells: list[str]) -> bool:
    """A column called 'case' or 'donor' may hold case and control, or living and deceased."""
    values = set(filter(vocabulary.present, cells))
    coded = values - vocabulary.flags(values).keys()
    is_each_another = 0 < len(values) == len(cells)
    return len(values) > 3 or is_each_another or any(map(str.isdigit, "".join(coded)))


def _refuse_unusable_ids(rows: list[LabelRow], column: str, source: str) -> None:
    rows = [row for row in rows if not row.exclude]
    if empty := [row.number for row in rows if row.label and not row.patient]:
        raise InputError(
            f"{source}: rows {listing(empty)} have a label but no patient in '{column}', so one "
            "patient could be both trained and tested on. Fill them in; merged cells count as "
            "empty. If every slide is of another patient, give --patient-column none."
        )
    if rounded := sorted({row.patient for row in rows if _is_rounded(row.patient)}):
        raise InputError(
            f"{source}: '{column}' has {listing(rounded)}, which are long numbers that a "
            "spreadsheet has rounded, so different patients would count as one. Export the table "
            "again with that column as text, or find the patients another way, with "
            "--patient-column or --patient-pattern."
        )


def _is_rounded(patient: str) -> bool:
    match = _SCIENTIFIC.fullmatch(patient)
    return match is not None and len(match["decimals"] or "") < int(match["exponent"])


TCGA_SITE = "TCGA site"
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


def find_sites(
    rows: Sequence[LabelRow], columns: Sequence[str], values_of: Callable[[str], Sites]
) -> tuple[str | None, Sites]:
    """The name to show and each slide's site, from the first source that divides the cohort.

    Args:
        rows: Those of the slides that were found.
        columns: The columns that may be the site's.
        values_of: Gives each slide's value in a column.
    """
    labelled = [row for row in rows if row.label and not row.exclude]
    for name, sites in _sources(rows, columns, values_of):
        if _divides(labelled, sites):
            return name, sites
    return None, {}


def _sources(
    rows: Sequence[LabelRow], columns: Sequence[str], values_of: Callable[[str], Sites]
) -> Iterator[tuple[str, Sites]]:
    for name in filter(names_a_site, columns):
        sites = values_of(name)
        if not ("site" in name_words(name) and _are_in_the_body(sites)):
            yield name, sites
    yield (
        TCGA_SITE,
        {row.slide: barcode_site(row.slide) or barcode_site(row.patient) for row in rows},
    )


def _are_in_the_body(sites: Sites) -> bool:
    """A column called just 'site' holds organs as often as hospitals."""
    values = set(filter(None, sites.values()))
    in_body = [value for value in values if not _BODY_WORDS.isdisjoint(name_words(value))]
    return 2 * len(in_body) >= len(values)


def _divides(rows: Sequence[LabelRow], sites: Sites) -> bool:
    """Whether most slides have one of several sites. A patient's hospital number is no site."""
    known = [row for row in rows if sites[row.slide]]
    distinct = {sites[row.slide] for row in known}
    patients = {row.patient for row in known}
    return 2 * len(known) >= len(rows) and 1 < len(distinct) < len(patients)
