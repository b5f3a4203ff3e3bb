"""Training on annotated regions beside the slides' labels."""

import h5py
import numpy as np
import pytest
import shapely

from patchlight import InputError
from patchlight.features.stored import Layout
from patchlight.models import Bag, ModelSpec, Schedule, fit, score_bags, train_fold
from patchlight.pipeline.training import crossval
from patchlight.pipeline.training.annotations import patch_classes
from patchlight.tiling.annotations import Region
from tests.cohorts import GEOMETRY, by_slide, train, write_csv, write_outcome_bags
from tests.slides import square, write_annotations


@pytest.fixture
def study(tmp_path):
    rows = write_outcome_bags(tmp_path, 12)
    labelled = [row | {"label": "tumor" if row["ER"] else "normal"} for row in rows]
    write_csv(tmp_path / "labels.csv", labelled)
    return tmp_path


def train_annotated(study, **settings):
    return train(study, **{"annotations": study / "marks", "epochs": 1} | GEOMETRY | settings)


@pytest.mark.parametrize("options", [{"background": 0}, {}])
def test_two_annotated_bags_distinguish_a_lesion_from_its_stroma(options):
    rng = np.random.default_rng(0)
    labels = np.arange(40) % 2
    arrays = rng.normal(size=(40, 30, 8))
    arrays[1::2, :5, :2] += 3  # The lesion.
    arrays[1::2, 5:15, 2:5] += 3  # Its stroma, which is the easier to learn.
    marks = np.repeat([1, 0, -1], [5, 10, 15])
    hot = []
    for count in (0, 4):
        bags = [
            Bag(array, marks=marks if i < count and i % 2 else None)
            for i, array in enumerate(arrays)
        ]
        spec = ModelSpec("conjunctive", (8,), 2, options)
        model = fit(spec, bags, labels, schedule=Schedule(epochs=8, learning_rate=0.005)).model
        is_hot = np.array(
            [scores.instance_logits[:, 1] > 0 for scores in score_bags(model, bags[5::2])]
        )
        hot.append((is_hot[:, :5].mean(), is_hot[:, 5:15].mean()))
    assert hot[0][1] > 0.8
    assert hot[1][0] > 0.8
    assert hot[1][1] < 0.4


def test_a_detail_corrects_a_larger_region_and_a_dispute_stays_unknown():
    layout = Layout(np.column_stack([10 * np.arange(7), np.zeros(7, int)]), 10)
    spans = {(0, 40): 0, (10, 20): 1, (50, 60): 1, (49, 60): 0, (60, 64): 1}
    regions = [Region(shapely.box(left, 0, right, 10), None) for left, right in spans]
    assert patch_classes(regions, list(spans.values()), layout).tolist() == [0, 1, 0, 0, -1, -1, -1]


def test_a_fold_sees_only_its_training_patients_annotations(study, monkeypatch):
    write_annotations(
        study / "marks" / "s002.geojson", square(0, 0, 64, "Tumour"), square(128, 128, 32, "Benign")
    )
    seen = []

    def watched(spec, bags, *others, **named):
        seen.append([bag for bag in bags if bag.marks is not None])
        return train_fold(spec, bags, *others, **named)

    monkeypatch.setattr(crossval, "train_fold", watched)
    result = train_annotated(study)
    assert result.metrics["marks"]["patches"] == {"normal": 1, "tumor": 4}
    assert not seen[int(by_slide(result.folder / "predictions.csv")["s002"]["fold"])]
    (bag,), (_,) = filter(None, seen)
    assert np.flatnonzero(bag.marks == 1).tolist() == [0, 1, 6, 7]
    assert np.sum(bag.marks == -1) == 31
    with h5py.File(study / "bags" / "s002.h5") as file:
        np.testing.assert_array_equal(bag.instances, file["features"])
    write_annotations(study / "marks" / "s002.geojson", square(0, 0, 96))
    with pytest.raises(InputError, match=r"annotations are different.*--overwrite"):
        train_annotated(study)


def test_a_lesion_on_a_normal_slide_is_a_caution_and_other_classes_can_be_mapped(study):
    write_annotations(study / "marks" / "s000.geojson", square(0, 0, 64))
    write_annotations(study / "marks" / "s002.geojson", square(0, 0, 64, "Stroma"))
    metrics = train_annotated(study, classes="Stroma=normal").metrics
    assert metrics["marks"]["patches"] == {"normal": 4, "tumor": 0}
    assert any("annotations of 1 slide (s000)" in caution for caution in metrics["cautions"])


@pytest.mark.parametrize(
    ("file", "name", "settings", "problem"),
    [
        ("s002", "Predicted tumor", {}, "has one of the classes"),
        ("other", "tumor", {}, "named after a labelled slide"),
        ("s002", "tumor", {"model": "attention"}, "scores each patch alone"),
        ("s002", "tumor", {"task": "regression", "target": "score"}, "is for classification"),
        ("s002", "tumor", {"footprint_px": 1000}, "no region covers half of a patch"),
    ],
)
def test_annotations_that_cannot_be_used_are_refused(study, file, name, settings, problem):
    write_annotations(study / "marks" / f"{file}.geojson", square(0, 0, 64, name))
    with pytest.raises(InputError, match=problem):
        train_annotated(study, **settings)


def test_annotating_only_lesions_does_not_make_normal_tissue_hot():
    rng = np.random.default_rng(0)
    labels = np.arange(40) % 2
    arrays = rng.normal(size=(40, 60, 8))
    arrays[1::2, :10, :2] += 1.5
    marks = np.repeat([1, -1], [10, 50])
    bags = [Bag(array, marks=marks if i in (1, 3, 5) else None) for i, array in enumerate(arrays)]
    spec = ModelSpec("conjunctive", (8,), 2, {"background": 0})
    model = fit(spec, bags, labels, schedule=Schedule(epochs=6, learning_rate=0.004)).model
    is_hot = np.array([scores.instance_logits[:, 1] > 0 for scores in score_bags(model, bags)])
    assert is_hot[1::2, :10].mean() > 0.5
    assert is_hot[::2].mean() < 0.2
