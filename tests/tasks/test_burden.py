"""A number that follows a lesion's size gets a map on which only the lesion counts."""

import json

import numpy as np
import pytest

import patchlight
from patchlight.models import Bag, ModelSpec, score_bags
from patchlight.models.burden import fit_burden
from tests.cohorts import train, write_csv


def slide(seed):
    """500 patches with a stain of their own, of which the first few are lesion."""
    rng, lesion = np.random.default_rng(seed), seed % 2 * seed % 23
    features = rng.normal(size=(500, 16)) + 0.3 * rng.normal(size=16)
    features[:lesion, :4] += 5
    return features.astype(np.float32), lesion


@pytest.mark.parametrize("sign", [1, -1])
def test_the_lesion_makes_the_value_and_other_patches_count_nothing(tmp_path, sign):
    (tmp_path / "bags").mkdir()
    for seed in range(60):
        np.save(tmp_path / "bags" / f"s{seed}.npy", slide(seed)[0])
    rows = [{"slide": f"s{seed}", "label": 50 + sign * slide(seed)[1]} for seed in range(60)]
    write_csv(tmp_path / "labels.csv", rows)
    result = train(tmp_path, task="regression", folds=2, epochs=2)
    assert (
        result.metrics["slide"]["r2"]
        > 0.9
        > result.metrics["mean_pooling_baseline"]["patient"]["r2"]
    )
    folds = json.loads((result.folder / "model" / "model.json").read_text())["folds"]
    assert all(fold["is_burden"] for fold in folds)
    model, (features, lesion) = patchlight.load_model(result.folder), slide(101)
    assert model.predict(features)["prediction"] == pytest.approx(50 + sign * lesion, abs=2)
    parts = score_bags(model.folds, [Bag(features)])[0].evidence[:, 0]
    assert np.quantile(np.abs(parts[lesion:]), 0.99) < 0.1 * np.median(sign * parts[:lesion])


def test_values_that_no_tissue_explains_give_none():
    rng, bags = np.random.default_rng(0), [Bag(slide(seed)[0]) for seed in range(60)]
    assert (
        fit_burden(ModelSpec("conjunctive", (16,), 1).build(), bags, rng.normal(size=60), rng)
        is None
    )
