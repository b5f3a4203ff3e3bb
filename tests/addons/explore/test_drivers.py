"""What drives a model: the types' parts add up, and the planted lesion has the most."""

import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import patchlight
from patchlight.heatmaps.scores import PatchScores
from tests.cohorts import GEOMETRY, TASK_SETTINGS, train, write_bags, write_outcome_bags

SETTINGS = TASK_SETTINGS | {"classification": {"target": "ER", "positive": "1"}}
SETTINGS["survival"] = SETTINGS["survival"] | {"covariate": "age"}
SLIDE_ENCODER = """
import torch

class Largest(torch.nn.Module):
    def forward(self, features, coords, footprint_px):
        return features.amax(0)

def largest():
    return Largest()
"""


def evidence_table(folder):
    table = pd.read_csv(folder / "cluster-evidence.csv", dtype={"output": str})
    added = table.filter(like="type_").sum(axis=1) + table.baseline
    assert added.tolist() == pytest.approx(table.total.tolist(), abs=1e-3)
    return table


@pytest.mark.parametrize("task", SETTINGS)
def test_the_parts_add_up_in_every_task_and_the_lesion_has_the_most(task, tmp_path):
    rows = write_outcome_bags(tmp_path, 24)
    train(tmp_path, **SETTINGS[task], **GEOMETRY)
    drivers = patchlight.explore(tmp_path / "out", out=tmp_path / "a", clusters=3).metrics[
        "drivers"
    ]
    table = evidence_table(tmp_path / "a")
    for slide, of_slide in table.groupby("slide"):
        stored = PatchScores.load(tmp_path / "out" / "scores" / f"{slide}.h5").slide_logits
        assert of_slide.total.tolist() == pytest.approx(stored.tolist())
    shares = pd.read_csv(tmp_path / "a" / "clusters.csv", index_col="slide")
    lesion = shares.corrwith(
        pd.Series([i * 5 % 19 for i in range(len(rows))], shares.index)
    ).idxmax()
    driver = drivers["outputs"][0]
    first = driver["types"][0]
    assert f"type_{first['type']}" == lesion
    parts = table[table.output == driver["output"]][lesion]
    assert first["interval"] == pytest.approx(stats.ttest_1samp(parts, 0).confidence_interval())
    assert sum(one["share_of_variance"] for one in driver["types"]) == pytest.approx(1)
    for patch in driver["strongest_for"][:3]:
        with h5py.File(tmp_path / "bags" / f"{patch['slide']}.h5") as file:
            row = (file["coords"][:] == (patch["x"], patch["y"])).all(axis=1).argmax()
        assert row < int(patch["slide"][1:]) * 5 % 19

    # With no stored scores, each fold's model gives the same parts.
    for path in (tmp_path / "out" / "scores").glob("*.h5"):
        path.unlink()
    patchlight.explore(tmp_path / "out", out=tmp_path / "b", clusters=3)
    pd.testing.assert_frame_equal(evidence_table(tmp_path / "b"), table, atol=1e-3)


def test_bags_with_no_places_are_taken_apart_too_and_a_patient_counts_once(tmp_path):
    write_bags(tmp_path, 24, patient=lambda index: f"p{min(index, 18 + index % 2)}")
    predictions = train(tmp_path).predictions.set_index("slide")
    drivers = patchlight.explore(tmp_path / "out", out=tmp_path / "a").metrics["drivers"]
    table = evidence_table(tmp_path / "a").query("output == 'tumor'").set_index("slide")
    assert table.total.tolist() == pytest.approx(predictions.logit_tumor.tolist(), abs=1e-4)
    assert (drivers["slides"], drivers["patients"]) == (24, 20)
    (driver,) = drivers["outputs"]
    assert driver["mean_output"] == pytest.approx(
        table.total.groupby(predictions.patient).mean().mean()
    )
    assert driver["strongest_for"] == []

    np.save(tmp_path / "bags" / "s000.npy", np.ones((24, 12)))
    (note,) = patchlight.explore(tmp_path / "out", out=tmp_path / "a").notes[1:]
    assert "not shown for 1 slide: the features are no longer those" in note
    shutil.rmtree(tmp_path / "bags")
    with pytest.raises(patchlight.InputError, match="features are no longer at"):
        patchlight.explore(tmp_path / "out", out=tmp_path / "a")


def test_a_model_whose_output_is_no_sum_says_so_and_leaves_no_stale_table(trained, tmp_path):
    patchlight.explore(trained, out=tmp_path / "a")
    write_bags(tmp_path, 12)
    train(tmp_path, model="attention", epochs=1)
    result = patchlight.explore(tmp_path / "out", out=tmp_path / "a")
    assert result.metrics["drivers"] is None
    assert "no sum of its patches' evidence" in " ".join(result.notes)
    assert not (tmp_path / "a" / "cluster-evidence.csv").exists()


def test_new_slides_count_as_held_out_and_training_slides_do_not(trained, predicted, tmp_path):
    assert patchlight.explore(predicted, out=tmp_path / "a").metrics["drivers"]["slides"] == 4
    patchlight.predict(trained, trained / "features" / "s01.h5", out=tmp_path / "seen")
    result = patchlight.explore(tmp_path / "seen", out=tmp_path / "a")
    assert result.metrics["drivers"] is None
    assert "has not seen the patient" in " ".join(result.notes)


def test_a_damaged_scores_file_costs_only_its_slides_evidence(trained_copy):
    (trained_copy / "scores" / "s01.h5").write_bytes(b"cut short")
    result = patchlight.explore(trained_copy, out=trained_copy)
    assert (result.metrics["drivers"]["slides"], result.counts["done"]) == (11, 12)
    assert "scores or weights are damaged" in result.notes[0]


@pytest.mark.parametrize("out", ["extracted", "elsewhere"])
def test_a_model_of_slide_vectors_is_explored_by_those(
    out, trained, cohort, tiny, tmp_path, monkeypatch
):
    (tmp_path / "whole_slides.py").write_text(SLIDE_ENCODER)
    monkeypatch.syspath_prepend(tmp_path)
    shutil.copytree(trained / "features", tmp_path / "extracted" / "features")
    shutil.copy(trained / "config.yaml", tmp_path / "extracted")
    patchlight.extract(
        cohort / "slides", out=tmp_path / "extracted", slide_encoder="whole_slides:largest", **tiny
    )
    vectors = tmp_path / "extracted" / "vectors"
    labels = cohort / "labels.csv"
    predictions = patchlight.train(
        vectors, labels=labels, out=tmp_path / out, epochs=2, workers=1
    ).predictions
    found = patchlight.explore(tmp_path / out, out=tmp_path / "a").metrics
    assert {slide["patches"] for slide in found["slides"]} == {1}
    totals = evidence_table(tmp_path / "a").query("output == 'tumor'").total
    assert totals.tolist() == pytest.approx(predictions.logit_tumor.tolist(), abs=1e-3)
    assert (tmp_path / "a" / "explore.html").read_text().count('"picture":') == 12
    hits = patchlight.similar(vectors, slide="s01", top=3, out=tmp_path / "a").metrics["hits"]
    assert all(int(hit["slide"][1:]) % 2 for hit in hits)
