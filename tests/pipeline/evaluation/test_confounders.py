"""A site or a slide preparation that predicts the label is found unasked, and heads the report."""

import html
import re

import numpy as np
import pytest

import patchlight
from patchlight.cli.app import execute
from tests.cohorts import train, write_bags, write_csv


def write_confounded(folder, name_of, count=60, exceptions=5, **columns):
    """Bags that show only their group. All but one in `exceptions` of a group have its label."""
    (folder / "bags").mkdir()
    rows = []
    for index in range(count):
        group = index % 2
        label = 1 - group if index // 2 % exceptions == exceptions - 1 else group
        features = np.random.default_rng(index).normal(size=(16, 8)).astype(np.float32)
        np.save(folder / "bags" / f"{name_of(index)}.npy", features + 2 * group)
        row = {"slide": name_of(index), "patient": f"p{index}", "label": "AB"[label]}
        rows.append(row | {name: value(index) for name, value in columns.items()})
    write_csv(folder / "labels.csv", rows)


def headline(folder):
    page = (folder / "report.html").read_text()
    return html.unescape(re.search(r'<p class="verdict">(.*?)</p>', page, re.DOTALL)[1])


@pytest.mark.parametrize(
    ("name_of", "columns", "found"),
    [
        ("s{:03d}".format, {"Hospital": lambda i: ("north", "south")[i % 2]}, "Hospital"),
        (lambda i: f"TCGA-{('A1', 'B2')[i % 2]}-{i:04d}-01Z-00-DX1", {}, "TCGA site"),
    ],
)
def test_the_headline_gives_the_figure_within_sites(tmp_path, capsys, name_of, columns, found):
    write_confounded(tmp_path, name_of, **columns)
    metrics = train(tmp_path, epochs=1).metrics
    sites = metrics["sites"]
    assert (sites["column"], sites["predicts_label"]) == (found, True)
    assert metrics["patient"]["auroc"] > 0.7
    assert sites["within"]["intervals"]["auroc"][0] < 0.5
    within = f"Within one site, the AUROC is {sites['within']['auroc']:.3f}"
    assert within in headline(tmp_path / "out")
    assert metrics["caution_codes"][0] == "confounded"
    execute(["status", str(tmp_path / "out")])
    assert within in capsys.readouterr().out

    without = train(tmp_path, epochs=1, site="none").metrics
    assert (without["model_id"], "sites" in without) == (metrics["model_id"], False)


def test_frozen_and_diagnostic_slides_are_treated_as_sites_are(tmp_path):
    write_confounded(
        tmp_path, lambda i: f"TCGA-A1-{i:04d}-01A-01-{('DX1', 'TS1')[i % 2]}", 24, exceptions=99
    )
    metrics = train(tmp_path, epochs=1).metrics
    assert metrics["preparation"]["site_alone_auroc"] == 1
    assert "Within one kind of slide, the AUROC cannot be measured" in headline(tmp_path / "out")
    assert "'slide preparation' alone predicts the label" in metrics["cautions"][0]


@pytest.mark.parametrize("folds_by_site", [False, True])
def test_a_report_has_one_baseline_and_a_harmless_site_stays_out_of_its_headline(
    tmp_path, folds_by_site
):
    rows = write_bags(tmp_path, 36, site=lambda index: "xyz"[index // 12])
    for index, row in enumerate(rows):  # Noise, and patients whose two slides may differ.
        np.save(tmp_path / "bags" / row["slide"], np.random.default_rng(index).random((8, 6)))
        row["patient"] = f"p{index // 2 if index < 12 else index}"
    write_csv(tmp_path / "labels.csv", rows)
    metrics = train(tmp_path, epochs=1, folds_by_site=folds_by_site).metrics
    own = f"linear_auroc_sites_{'apart' if folds_by_site else 'mixed'}"
    assert metrics["sites"][own] == metrics["mean_pooling_baseline"]["slide"]["auroc"]
    assert "Within one site" not in headline(tmp_path / "out")


def test_compare_names_the_better_result_and_folds_that_differ(tmp_path):
    rows = write_bags(tmp_path, 40)
    train(tmp_path, "real", folds=5, epochs=2)
    for index, row in enumerate(rows):
        np.save(tmp_path / "bags" / row["slide"], np.random.default_rng(index).random((8, 6)))
    train(tmp_path, "noise", folds=5, epochs=1)
    train(tmp_path, "three", folds=3, epochs=1)
    same = patchlight.compare(tmp_path / "noise", tmp_path / "real", out=tmp_path / "same").metrics
    assert same["differences"][0]["better"] == "real"
    assert "real is better than noise in AUROC" in (tmp_path / "same/compare.html").read_text()
    assert "other_folds" not in same["caution_codes"]
    other = patchlight.compare(tmp_path / "noise", tmp_path / "three", out=tmp_path / "other")
    assert other.metrics["differences"][0]["better"] is None
    assert other.metrics["caution_codes"][0] == "other_folds"
    assert "noise has 5 folds, three has 3 folds" in other.metrics["cautions"][0]
