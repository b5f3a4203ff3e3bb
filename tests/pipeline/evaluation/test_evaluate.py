"""`evaluate` and `compare`: what is taken for truth, and what reaches the report."""

import json
import shutil

import numpy as np
import pytest

import patchlight
from patchlight import InputError
from patchlight.cli.app import execute
from patchlight.report.task_figures import curves
from patchlight.store.metrics import Curves, Performance
from tests.cohorts import read_csv, train, write_bags, write_csv
from tests.slides import square, write_annotations, write_red_mask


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


def test_numbered_classes_need_not_all_occur_unless_one_is_left_over(out, new_cohort, tmp_path):
    write_annotations(tmp_path / "marks" / "s21.geojson", square(128, 128, 256, "_1"))
    patch = patch_metrics(out, new_cohort, tmp_path / "marks", annotation_class=["_0", "_1"])
    assert patch["positives"] == 16
    write_annotations(tmp_path / "marks" / "s23.geojson", square(128, 128, 256, "_0"))
    with pytest.raises(InputError, match="names '_11'"):
        patch_metrics(out, new_cohort, tmp_path / "marks", annotation_class=["_0", "_11"])


def test_masks_with_other_values_and_chosen_rows_are_named(out, new_cohort, tmp_path, capsys):
    for slide, value in (("s21", 3), ("s23", 2)):
        mask = np.zeros((512, 768), np.uint8)
        mask[128:384, 128:384] = value
        write_red_mask(tmp_path / "masks" / f"{slide}_mask.tiff", mask)
    masks = [f"--annotations={tmp_path / 'masks'}", "--annotation-value=3=tumor"]
    command = ["evaluate", str(out), f"--labels={new_cohort / 'labels.csv'}", *masks]
    assert execute([*command, "--where=slide=s20", "--where=slide=s21"]) == 0
    printed = capsys.readouterr()
    assert "By patient, in the 2 slides with slide=s20, slide=s21: AUROC" in printed.out
    assert "By patch, in 2 slides with slide=s20, slide=s21:" in printed.out
    assert "hold no value" not in printed.err
    assert execute(command) == 0
    printed = capsys.readouterr()
    assert "masks of 1 slide labelled 'tumor' hold no value" in printed.err
    assert "slide=s20" not in printed.out


def test_a_column_of_a_table_with_no_header_is_called_a_column(out, new_cohort, tmp_path, capsys):
    patchlight.evaluate(out, labels=new_cohort / "labels.csv")
    rows = read_csv(new_cohort / "labels.csv")
    (tmp_path / "bare.csv").write_text("".join(f"{r['slide']},{r['label']}\n" for r in rows))
    assert execute(["evaluate", str(out), f"--labels={tmp_path / 'bare.csv'}", "--target=2"]) == 0
    assert ", for column 2: AUROC" in capsys.readouterr().out
    assert "predicted column 2: AUROC" in (out / "report.html").read_text()


def test_a_model_at_chance_suspects_no_label(tmp_path):
    write_bags(tmp_path, 24, coin=lambda index: ("normal", "tumor")[index // 2 % 2])
    metrics = train(tmp_path, target="coin", epochs=1, heatmaps="none").metrics
    assert metrics["slide"]["intervals"]["auroc"][0] < 0.5
    assert metrics["slide"]["accuracy"] < 1
    assert metrics["doubted_labels"] == []


@pytest.mark.parametrize(("sensitivity", "is_off"), [(0.5, False), (0.2, True)])
def test_a_dot_that_is_off_the_roc_curve_is_explained(sensitivity, is_off):
    roc = Curves(roc={"tumor": [[0, 0, 0.5, 0.5, 1], [0, 0.5, 0.5, 1, 1]]})
    measures = {"auroc": 0.75, "sensitivity": sensitivity, "specificity": 0.75}
    axes = curves({"Model": Performance(n=8, measures=measures, curves=roc)})["roc"].axes
    assert ("at the threshold" in axes.get_title()) != is_off
    assert any("its own threshold" in text.get_text() for text in axes.texts) == is_off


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
