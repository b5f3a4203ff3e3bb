"""Finding each slide's site when --site names no column: in the table, or in TCGA barcodes."""

from collections.abc import Callable, Iterator, Sequence

from patchlight.cohort.column_names import name_words, names_a_site
from patchlight.cohort.rows import LabelRow
from patchlight.cohort.tcga import barcode_site
from patchlight.text import word_set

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
