"""`evaluate` and `compare`: what is taken for truth, and what reaches the report."""

import json
import shutil

import pytest

import patchlight
from patchlight import InputError
from patchlight.cli.app import execute
from tests.cohorts import read_csv, train, write_bags, write_csv
from tests.slides import square, write_annotations


@pytest.fixture
def out(predicted, tmp_path):
    return shutil.copytree(predicted, tmp_path / "out")


def patch_metrics(out, new_cohort, annotations, **settings):
    labels = new_cohort / "labels.csv"
    return patchlight.evaluate(out, labels=labels, annotations=annotations, **settings).metrics[
        "patch"
    ]


def test_a_lone_class_is_truth_only_if_it_names_a_lesion(out, new_cohort, tmp_path):
    for name in ("normal", "Stroma"):
        write_annotations(tmp_path / "marks" / "s21.geojson", square(128, 128, 256, name))
        with pytest.raises(InputError, match=f"--annotation-class.*; there are: {name}"):
            patch_metrics(out, new_cohort, tmp_path / "marks")
    write_annotations(tmp_path / "marks" / "s21.geojson", square(128, 128, 256, "metastases"))
    assert patch_metrics(out, new_cohort, tmp_path / "marks")["positives"] == 16


@pytest.mark.parametrize("settings", [{}, {"annotation_class": "Predicted tumor"}], ids=str)
def test_the_models_own_regions_are_no_truth(out, new_cohort, settings):
    with pytest.raises(InputError, match="a model's own findings"):
        patch_metrics(out, new_cohort, out / "heatmaps", **settings)


def test_one_file_of_tiles_costs_only_its_slide(out, new_cohort, tmp_path):
    truth = shutil.copytree(new_cohort / "truth", tmp_path / "truth")
    tile = square(0, 0, 64)
    write_annotations(truth / "s23.geojson", tile | {"properties": {"objectType": "tile"}})
    patch = patch_metrics(out, new_cohort, truth)
    assert (patch["slides"], patch["unreadable_annotations"]) == (3, ["s23"])
    report = (out / "report.html").read_text()
    assert ("only detections or tiles" in report, str(tmp_path) in report) == (True, False)


def test_the_report_accounts_for_every_slide_and_describes_the_cohort(out, new_cohort, tmp_path):
    rows = read_csv(new_cohort / "labels.csv")
    table = [rows[0] | {"label": "Unknown"}, *rows[1:3], rows[3] | {"slide": "gone"}]
    metrics = patchlight.evaluate(out, labels=write_csv(tmp_path / "t.csv", table)).metrics
    assert metrics["flow"]["counts"] == {"no_slide": 1, "no_label": 1, "tested": 2, "no_row": 1}
    report = (out / "report.html").read_text()
    for text in (
        "<td>s23</td><td></td><td>no\xa0row",
        "external cohort of 4 slides",
        "(1 normal, 1 tumor)",
    ):
        assert text in report


def test_patients_whom_predict_did_not_know_are_not_said_to_differ_in_label(
    out, new_cohort, tmp_path
):
    rows = [row | {"patient": row["label"]} for row in read_csv(new_cohort / "labels.csv")]
    metrics = patchlight.evaluate(out, labels=write_csv(tmp_path / "t.csv", rows)).metrics
    assert (metrics["patients"], "patient" in metrics) == (2, False)
    assert "not predicted together" in (out / "report.html").read_text()


def test_corrected_labels_and_their_subgroups_reach_a_trainings_report(
    trained_copy, cohort, tmp_path
):
    rows = [row | {"lab": "xy"[i // 6]} for i, row in enumerate(read_csv(cohort / "labels.csv"))]
    rows[0]["label"] = "tumor"
    labels = write_csv(tmp_path / "t.csv", rows)
    evaluation = patchlight.evaluate(trained_copy, labels=labels, by="lab").metrics["evaluation"]
    assert evaluation["patient"]["accuracy"] == pytest.approx(11 / 12)
    assert evaluation["subgroups"]["lab"]["groups"]["y"]["accuracy"] == 1
    report = (trained_copy / "report.html").read_text()
    assert all(
        text in report for text in ("0.917 <span", "than in training: s00", "<h3>By lab</h3>")
    )


def test_compare_pairs_the_patients_that_results_share(tmp_path, capsys):
    rows = write_bags(tmp_path, 40)
    write_csv(tmp_path / "fewer.csv", rows[4:])
    first = train(tmp_path, "a/<b>").folder
    second = train(
        tmp_path, "b/<b>", "fewer.csv", epochs=1, model="embedding-max", positive="normal"
    ).folder
    assert execute(["compare", str(first), str(second), "--out", str(tmp_path / "c")]) == 0
    assert "a/<b> minus b/<b>: AUROC +" in capsys.readouterr().out
    comparison = json.loads((tmp_path / "c" / "compare.json").read_text())
    areas = [performance["auroc"] for performance in comparison["results"].values()]
    assert (comparison["patients"], len(comparison["left_out"]["a/<b>"])) == (36, 4)
    assert areas[1] == pytest.approx(patchlight.status(second).metrics["patient"]["auroc"])
    assert comparison["differences"][0]["measures"]["auroc"]["difference"] == pytest.approx(
        areas[0] - areas[1]
    )
    page = (tmp_path / "c" / "compare.html").read_text()
    assert ("<b>" in page, str(tmp_path) in page, page.count("<img")) == (False, False, 3)

    write_csv(tmp_path / "other.csv", [rows[0] | {"label": "tumor"}, *rows[1:]])
    third = train(tmp_path, "d", "other.csv", epochs=1).folder
    with pytest.raises(InputError, match="disagree about the label of 1 slide: s000"):
        patchlight.compare(first, third, out=tmp_path / "c")
    assert (
        patchlight.compare(first, third, labels=tmp_path / "labels.csv", out=tmp_path / "c").counts[
            "done"
        ]
        == 40
    )


def test_compare_takes_new_slides_once_they_have_labels(out, predicted, new_cohort, tmp_path):
    with pytest.raises(InputError, match="has no labels"):
        patchlight.compare(out, predicted, out=tmp_path / "c")
    patchlight.evaluate(out, labels=new_cohort / "labels.csv")
    other = shutil.copytree(out, tmp_path / "other")
    assert patchlight.compare(out, other, out=tmp_path / "c").metrics["patients"] == 4
