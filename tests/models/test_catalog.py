"""A model is one record, and `train`, Python and a saved model all go by it."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import patchlight
from patchlight import InputError
from patchlight.models import Bag, ModelSpec, Schedule, fit, score_bags, train_fold
from patchlight.models.catalog import MODELS, ModelRecord, from_each_lesion
from patchlight.models.poolings import InstanceMax
from patchlight.store.model_info import ModelInfo
from tests.cohorts import bag, train, write_bags


def model_json(folder):
    return json.loads((folder / "model" / "model.json").read_text())


@pytest.mark.parametrize("name", MODELS)
def test_a_record_says_what_its_model_gives(name):
    record, model = MODELS[name], ModelSpec(name, (12,), 2).build()
    (scores,) = score_bags(model, [Bag(bag(1, 0))])
    assert record.scores_patches_alone == model.independent_instances
    assert record.has_evidence == (scores.evidence is not None)
    assert record.takes_position == hasattr(model, "gate")


class StartsFromTheMeans(InstanceMax):
    """Its first hidden unit starts as the difference between the two kinds of bag."""

    def __init__(self, instance_shape, classes, background, **options):
        super().__init__(instance_shape, classes, **options)
        self.normal = background

    @torch.no_grad()
    def prepare(self, bags, labels, rng):
        means = torch.tensor(np.array([bag.instances[:].mean(axis=0) for bag in bags]))
        is_normal = labels == self.normal
        self.backbone[0].weight[0] = 9 * (means[~is_normal].mean(0) - means[is_normal].mean(0))


def test_a_model_with_its_own_initialisation_is_one_class_and_one_record(tmp_path, monkeypatch):
    network = f"{__name__}:StartsFromTheMeans"
    record = ModelRecord(network, initialisation=from_each_lesion)
    monkeypatch.setitem(MODELS, "from-means", record)
    write_bags(tmp_path)
    result = train(tmp_path, model="from-means", epochs=1)
    assert [fold["kind"] for fold in model_json(result.folder)["folds"]] == ["from-means"] * 3
    for fold in patchlight.load_model(result.folder).folds:
        assert fold.backbone[0].weight[0, :3].min() > 3
    assert patchlight.predict(result.folder, tmp_path / "bags", out=tmp_path / "new").counts["done"]


@pytest.mark.parametrize(
    ("model", "background", "kind"),
    [
        ("conjunctive", 0, "lesion-detector"),
        ("conjunctive", None, "conjunctive"),
        ("lesion-detector", 0, "lesion-detector"),
        ("mivae", 0, "mivae"),
        ("mivae", None, "mivae"),
    ],
)
def test_python_gets_the_very_model_that_train_gives(tmp_path, model, background, kind, caplog):
    rows = write_bags(tmp_path, 30, part=lambda i: ("train", "val", "test")[i // 10])
    for index, row in enumerate(rows):  # Slides are bags in the order of their names.
        np.save(tmp_path / "bags" / f"{row['slide']}.npy", bag(0, index) + 0.2 * (index % 2))
    named = "normal" if background == 0 else "none"
    caplog.set_level("INFO")
    out = train(tmp_path, model=model, background=named, fold_column="part", epochs=3).folder
    bags = [Bag(np.load(tmp_path / "bags" / f"{row['slide']}.npy")) for row in rows]
    labels = np.arange(10) % 2
    fold = train_fold(
        ModelSpec(model, (12,), 2),
        bags[:10],
        labels,
        background=background,
        validation=(bags[10:20], labels),
        groups=[row["patient"] for row in rows[:20]],
        validation_apart=True,
        schedule=replace(ModelSpec(kind, (12,), 2).schedule, epochs=3),
    )
    (stated,) = model_json(out)["folds"]
    assert stated["kind"] == fold.kind == kind
    assert stated["mean_pooling_share"] == fold.mean_pooling_share
    assert (fold.mean_pooling_share > 0) == ((model, background) != ("mivae", 0))
    assert f"The model is '{kind}'" in caplog.text
    assert f"model, {kind}, was" in (out / "report.html").read_text()
    saved = score_bags(patchlight.load_model(out).folds, bags[20:])
    for ours, theirs in zip(score_bags(fold.model, bags[20:]), saved, strict=True):
        np.testing.assert_allclose(ours.bag_logits, theirs.bag_logits, atol=1e-5)
        np.testing.assert_allclose(ours.instance_logits, theirs.instance_logits, atol=1e-5)


def test_a_folds_network_is_what_fit_gives():
    bags, labels = [Bag(bag(i % 2, i)) for i in range(8)], np.arange(8) % 2
    spec, schedule = ModelSpec("conjunctive", (12,), 2), Schedule(epochs=2)
    networks = (
        train_fold(spec, bags, labels, schedule=schedule).network,
        fit(spec, bags, labels, schedule=schedule).model,
    )
    torch.testing.assert_close(*(network.state_dict() for network in networks))


def test_the_detector_is_refused_without_a_background(tmp_path):
    write_bags(tmp_path, classes=("ductal", "lobular"))
    with pytest.raises(InputError, match=r"lesion-detector is for a class.*--background"):
        train(tmp_path, model="lesion-detector")
    assert not (tmp_path / "out").exists()


def test_a_model_stored_with_stain_shift_loads_without_it_and_keeps_its_id(trained_copy):
    stored = model_json(trained_copy)
    info = stored | {"options": stored["options"] | {"stain_shift": 0.5}}
    (trained_copy / "model" / "model.json").write_text(json.dumps(info))
    assert patchlight.load_model(trained_copy).folds
    upgraded = ModelInfo.model_validate(info)
    assert upgraded.options == stored["options"]
    assert upgraded.identified().model_id == stored["model_id"]


def test_a_folds_kind_cannot_name_code_to_import(trained_copy):
    info = model_json(trained_copy)
    info["folds"][0]["kind"] = f"{__name__}:StartsFromTheMeans"
    (trained_copy / "model" / "model.json").write_text(json.dumps(info))
    with pytest.raises(InputError, match="damaged"):
        patchlight.load_model(trained_copy)
