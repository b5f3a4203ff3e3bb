"""What users stored with a release opens, whole, today."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import patchlight
from patchlight import InputError
from patchlight.features.cache import FeatureFile
from patchlight.features.feature_set import find_features
from patchlight.heatmaps.scores import PatchScores
from patchlight.store.config import read_config
from tests.cohorts import by_slide

SAMPLES = sorted(path for path in (Path(__file__).parents[1] / "stored").iterdir() if path.is_dir())


@pytest.fixture(params=SAMPLES, ids=lambda path: path.name)
def sample(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "sample")


def test_an_output_folder_opens(sample):
    out = sample / "predicted"
    assert read_config(out / "config.yaml")["patch_size"] == 32
    result = patchlight.status(out)
    assert (result.counts["done"], result.metrics["slide"]["n"]) == (2, 2)
    assert patchlight.export(out, to=["table", "geojson"]).counts["done"] == 2
    assert (
        patchlight.evaluate(out, labels=sample / "labels.csv").metrics["slide"]["confusion"]
        == result.metrics["slide"]["confusion"]
    )


def test_hdf5_and_zarr_features_hold_the_same(sample):
    one, other = (FeatureFile.open(sample / path) for path in ("predicted/features/b.h5", "b.zarr"))
    assert one.info == other.info
    assert np.array_equal(one[:], other[:])
    assert np.array_equal(one.overview().pixels, other.overview().pixels)


def test_the_models_give_what_they_gave(sample, tmp_path):
    for model, expected in json.loads((sample / "logits.json").read_text()).items():
        patchlight.predict(sample / model, sample / "predicted", out=tmp_path / model)
        rows = by_slide(tmp_path / model / "predictions.csv")
        assert {name: float(row["logit_tumor"]) for name, row in rows.items()} == pytest.approx(
            expected, abs=1e-4
        )
    then, now = (
        PatchScores.load(out / "scores" / "b.h5")
        for out in (sample / "predicted", tmp_path / "conjunctive")
    )
    np.testing.assert_allclose(now.evidence, then.evidence, atol=1e-4)


def test_a_later_version_is_refused_and_not_replaced(sample):
    path = sample / "predicted" / "outcomes" / "a.json"
    path.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade"):
        patchlight.status(sample / "predicted")


def test_int8_features_and_a_slide_vector_open(tmp_path):
    shutil.unpack_archive(SAMPLES[0].with_name("v3-features.tar.xz"), tmp_path, filter="data")
    patches, vector = (find_features(tmp_path / "out" / part) for part in ("features", "vectors"))
    assert patches.origin().recipe.precision == "int8"
    assert vector.origin().recipe.slide_encoder.name == "pooled:mean"
    np.testing.assert_allclose(
        vector.files["s00"][:][0], patches.files["s00"][:].mean(0), atol=1e-5
    )
