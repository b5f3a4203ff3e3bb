"""Sites that are found without --site."""

import pandas
import pytest

from patchlight.cohort.labels import read_labels
from patchlight.cohort.splits import make_splits
from patchlight.settings import Settings
from patchlight.tasks.catalog import read_task

SLIDES = [f"s{index:02d}" for index in range(24)]
HOSPITALS = ["Leeds", "Graz", "Turin"] * 8


def read(columns, slides=SLIDES, **settings):
    table = pandas.DataFrame({"slide": slides, "label": ["a", "b"] * 12} | columns)
    return read_labels(table, slides, Settings(**settings), need_labels=True)


def sites_of(labels):
    return [row.site for row in labels.rows.values()]


@pytest.mark.parametrize(
    "name",
    ["site", "Centre", "center_id", "SITEID", "Hospital name", "Institution", "data_provider"],
)
def test_a_column_named_for_a_site_is_used_unless_that_is_turned_off(name):
    labels = read({name: HOSPITALS})
    assert (labels.site, sites_of(labels)) == (name, HOSPITALS)
    labels = read({name: HOSPITALS}, site="none")
    assert (labels.site, set(sites_of(labels))) == (None, {None})


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("tumor_site", HOSPITALS),
        ("primary_site", HOSPITALS),
        ("Biopsy site", HOSPITALS),
        ("site_of_origin", HOSPITALS),
        ("hospital_stay", [1, 2, 3] * 8),
        ("site", ["left colon", "rectum", "other"] * 8),
        ("site", ["Leeds"] * 24),
        ("hospital_number", range(24)),
    ],
)
def test_other_columns_are_no_site(name, values):
    assert read({name: values}).site is None


def test_the_column_that_is_predicted_is_no_site():
    assert read({"hospital": HOSPITALS}, target="hospital").site is None


def test_tcga_barcodes_give_the_site_if_no_column_does():
    codes = ["3C", "A2", "05"] * 8
    patients = [f"TCGA-{code}-{index:04d}" for index, code in enumerate(codes)]
    slides = [f"{patient}-01Z-00-DX1" for patient in patients]
    for labels in (read({"site": "TCGA"}, slides), read({"patient": patients})):
        assert (labels.site, sites_of(labels)) == ("TCGA site", codes)
    assert read({"centre": HOSPITALS}, slides).site == "centre"
    assert read({}, slides, site="none").site is None


def test_a_site_that_nobody_asked_for_causes_no_refusal():
    slides = [*SLIDES[:22], *SLIDES[:2]]
    labels = read({"site": ["NA", *HOSPITALS[1:]], "Site": 1}, slides, recode="site:Graz=Vienna")
    assert sites_of(labels)[:3] == [None, "Vienna", "Turin"]


def test_folds_by_site_needs_no_site_option():
    labels, settings = read({"hospital": HOSPITALS}), Settings(folds_by_site=True)
    task = read_task(labels, SLIDES, settings)
    cohort = task.cohort(task.truth(labels, SLIDES).rows, 3)
    tested = [
        {labels.rows[s].site for s in fold.test} for fold in make_splits(cohort, settings, {})
    ]
    assert sorted(map(sorted, tested)) == [["Graz"], ["Leeds"], ["Turin"]]


def test_a_redcap_records_site_is_its_slides():
    rows = []
    for record, (slide, site) in enumerate(zip(SLIDES, HOSPITALS, strict=True)):
        rows += [(record, "", site, "", "ab"[record % 2]), (record, "1", "", slide, "")]
    names = ["record_id", "redcap_repeat_instance", "site", "slide", "label"]
    labels = read_labels(
        pandas.DataFrame(rows, columns=names), SLIDES, Settings(), need_labels=True
    )
    assert sites_of(labels) == HOSPITALS
