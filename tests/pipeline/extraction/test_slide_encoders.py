"""Slide encoders, from slides to predictions. TITAN's and PRISM's weights are gated, so small
models of our own stand in their repositories, with the same modules, calls and stored names.
"""

import json
import shutil
from dataclasses import replace
from importlib import import_module, reload

import h5py
import numpy as np
import pytest
import safetensors.torch
import torch

import patchlight
from patchlight import InputError, SlideError
from patchlight.encoding import slide_encoder as makers_slide_encoders
from patchlight.encoding.catalog import SLIDE_PRESETS
from patchlight.encoding.slide_encoder import SlideEncoder
from patchlight.features.cache import FeatureFile, VectorFile
from patchlight.features.feature_set import find_features
from patchlight.store.config import resolve_settings
from tests.cohorts import by_slide, snapshot, write_csv

OWN = """
import torch

class Spread(torch.nn.Module):
    def forward(self, features, coords, footprint_px):
        assert coords.shape == (len(features), 2) and not self.training
        return torch.cat([features.mean(0), features.amax(0)])

def spread():
    return Spread()

def picky():
    return lambda features, coords, side: features[0] / (len(features) < 5)

def unpooled():
    return lambda features, coords, side: features

def direct(features):
    return features.mean(0)
"""
NAME = "my_slides:spread"
CONFIGURATION = """
import pathlib
from transformers import PretrainedConfig

pathlib.Path(__file__).with_name("has run").touch()

class Part(PretrainedConfig):
    pass

class {0}(PretrainedConfig):
    def __init__(self, {1}=None, **others):
        self.{1} = Part(**{1} or {{}})
        super().__init__(**others)
"""
SOURCES = {
    "configuration_titan": CONFIGURATION.format("TitanConfig", "vision_config"),
    "configuring_prism": CONFIGURATION.format("PrismConfig", "perceiver_config"),
    "vision_transformer": """
import numpy as np
import torch
from .configuration_titan import Part

class Tower(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.first = self.second = torch.nn.Linear(config.width, 6)

    def forward(self, patch_features, patch_coords, patch_size_lv0, no_proj=False):
        cells = (patch_coords[0] - patch_coords[0].amin(0)) // patch_size_lv0
        assert no_proj and len(cells.unique(dim=0)) == len(cells)
        # As in TITAN, zeros mean glass, and a tensor picks the tissue out of a NumPy array.
        has_values = patch_features[0].any(dim=1)
        is_tissue = torch.zeros(*(cells.amax(0) + 1), dtype=torch.bool)
        is_tissue[cells[:, 0], cells[:, 1]] = has_values
        assert np.ones(is_tissue.shape)[is_tissue.cpu()].size == has_values.sum()
        pooled = self.second(patch_features[:, has_values]).mean(1)
        return torch.cat([pooled, cells[has_values].amax(0)[None]], dim=1)

def build_vision_tower(config: Part):
    return Tower(config)
""",
    "perceiver": """
import torch

class PerceiverResampler(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.first = self.second = torch.nn.Linear(config.width, 6)

    def forward(self, tile_embeddings, tile_mask=None):
        latents = self.second(tile_embeddings)
        return {"image_embedding": latents.mean(1), "image_latents": latents}
""",
}
PARTS = {
    "titan": ("vision_encoder", "vision_config"),
    "prism": ("image_resampler", "perceiver_config"),
}
WIDTH = 96


def write_repository(folder, name):
    (part, config), _ = PARTS[name], folder.mkdir(parents=True)
    for module in SLIDE_PRESETS[name].sources:
        (folder / f"{module}.py").write_text(SOURCES[module])
    (folder / "config.json").write_text(json.dumps({config: {"width": WIDTH}}))
    torch.manual_seed(0)
    layer = torch.nn.Linear(WIDTH, 6)
    tensors = layer.state_dict(prefix=f"{part}.first.") | {"text_decoder.weight": torch.ones(1)}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return layer


@pytest.fixture
def in_hub_cache(tmp_path, monkeypatch, tiny):
    """Puts a preset where a download would, and has it take the tiny encoder's patches."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))

    def put(name):
        record = SLIDE_PRESETS[name]
        needs = {key: tiny[key] for key in ("encoder", "mpp", "patch_size")}
        monkeypatch.setitem(SLIDE_PRESETS, name, replace(record, needs=needs))
        home = tmp_path / "hub" / f"models--{record.repository.replace('/', '--')}"
        folder = home / "snapshots" / record.revision
        return folder, write_repository(folder, name)

    return put


@pytest.fixture(scope="module")
def own(tmp_path_factory, cohort, trained):
    """A folder with the module, and `out`, which has its vectors of the cohort."""
    folder = tmp_path_factory.mktemp("own")
    (folder / "my_slides.py").write_text(OWN)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        out = shutil.copytree(trained, folder / "out")
        before = snapshot(out / "features")
        patchlight.extract(cohort / "slides", out=out, slide_encoder=NAME)
        assert snapshot(out / "features") == before
        yield folder


@pytest.fixture
def out(own, tmp_path):
    return shutil.copytree(own / "out", tmp_path / "out")


def test_vectors_are_of_the_cached_features_and_read_as_bags_of_one(out, tmp_path):
    patches = FeatureFile.open(out / "features" / "s03.h5")[:]
    expected = np.concatenate([patches.mean(0), patches.max(0)])
    with h5py.File(out / "vectors" / "my_slides.spread" / "s03.h5") as file:
        np.testing.assert_allclose(file["features"][:], expected, atol=1e-5)
    copied = shutil.copytree(out / "vectors" / "my_slides.spread", tmp_path / "copied")
    for source in (out / "vectors", out / "vectors" / "my_slides.spread", copied):
        read = patchlight.read_features(source, "s03")
        assert (read.features.shape, read.coords) == ((1, len(expected)), None)
    assert len(patchlight.read_features(out, "s03").features) == len(patches)


def test_train_predict_and_compare_take_the_vectors(out, cohort, new_cohort, tmp_path):
    labels = cohort / "labels.csv"
    model = tmp_path / "model"
    new = tmp_path / "new"
    settings = {"labels": labels, "folds": 3, "epochs": 4, "workers": 1}
    assert patchlight.train(out / "vectors", out=model, **settings).metrics["slide"]["auroc"] > 0.9
    assert "frozen slide encoder my_slides:spread" in (model / "report.html").read_text()
    compared = patchlight.compare(out, model, labels=labels, out=tmp_path / "compared")
    assert len(compared.metrics["results"]) == 2
    with pytest.raises(InputError, match="--overwrite"):
        patchlight.train(out / "vectors", out=out, labels=labels)

    with pytest.raises(InputError, match=f"add --slide-encoder {NAME}"):
        patchlight.predict(model, new_cohort / "slides", out=new)
    with pytest.raises(InputError, match=f"slide encoder is {NAME} .*, not none"):
        patchlight.predict(model, out, out=new)
    # The patient's second slide comes later, and is joined with the first one's vector.
    table = write_csv(tmp_path / "new.csv", [{"slide": s, "patient": "a"} for s in ("s20", "s21")])
    for slide in ("s20", "s21"):
        path = new_cohort / "slides" / f"{slide}.tiff"
        patchlight.predict(model, path, out=new, labels=table, slide_encoder=NAME)
    rows = by_slide(new / "predictions.csv")
    assert [row["prediction"] for row in rows.values()] == ["normal", "tumor"]


def test_only_what_is_missing_stale_or_damaged_is_made_again(out, cohort, own, tmp_path):
    vectors = out / "vectors" / "my_slides.spread"
    (vectors / "s00.h5").write_bytes(b"")
    shutil.copy(vectors / "s02.h5", vectors / "s01.h5")
    outcomes = find_features(vectors).outcomes
    assert [slide for slide in outcomes if outcomes[slide].status == "pending"] == ["s00", "s01"]
    before = snapshot(vectors)
    patchlight.extract(cohort / "slides", out=out, slide_encoder=NAME)
    assert {name for name, _ in snapshot(vectors).items() - before.items()} == {"s00.h5", "s01.h5"}
    before = snapshot(vectors)
    (own / "my_slides.py").write_text(OWN + "# Edited.")
    try:
        patchlight.extract(cohort / "slides", out=out, slide_encoder=NAME)
        assert snapshot(vectors) == before  # Python still runs the code as it was.
        reload(import_module("my_slides"))
        patchlight.extract(cohort / "slides", out=out, slide_encoder=NAME)
    finally:
        (own / "my_slides.py").write_text(OWN)
        reload(import_module("my_slides"))
    assert not snapshot(vectors).items() & before.items()


def test_a_slide_that_fails_keeps_its_patch_features_and_has_a_reason(out, cohort):
    result = patchlight.extract(cohort / "slides", out=out, slide_encoder="my_slides:picky")
    assert "NaN or infinite" in result.failed["s00"]
    assert "NaN" in find_features(out / "vectors" / "my_slides.picky").outcomes["s00"].reason
    assert len(find_features(out).files) == 12
    assert any("picky lacks" in note and "NaN" in note for note in patchlight.status(out).notes)
    with pytest.raises(InputError, match="one slide encoder"):
        find_features(out / "vectors")


@pytest.mark.parametrize(
    ("function", "said"),
    [("unpooled", "not one vector"), ("direct", "takes no argument"), ("gone", "be imported")],
)
def test_a_faulty_function_is_refused_before_any_slide_is_read(function, said, out, cohort):
    with pytest.raises(InputError, match=said):
        patchlight.extract(cohort / "slides", out=out, slide_encoder=f"my_slides:{function}")


@pytest.mark.parametrize("name", SLIDE_PRESETS)
def test_makers_code_runs_only_when_trusted_and_its_revision_is_recorded(
    name, in_hub_cache, new_cohort, tmp_path
):
    (repository, layer), out = in_hub_cache(name), tmp_path / "out"
    slide = new_cohort / "slides" / "s20.tiff"
    with pytest.raises(InputError, match="add --trust-remote-code"):
        patchlight.extract(slide, out=out, slide_encoder=name)
    assert not (repository / "has run").exists()
    patchlight.extract(slide, out=out, slide_encoder=name, trust_remote_code=True)
    file = VectorFile.open(out / "vectors" / name / "s20.h5")
    assert file.info.recipe.slide_encoder.revision == SLIDE_PRESETS[name].revision
    patches = torch.from_numpy(FeatureFile.open(out / "features" / "s20.h5")[:])
    np.testing.assert_allclose(file.vector[:6], layer(patches).mean(0).detach(), atol=1e-5)

    stored = (out / "config.yaml").read_text()
    assert "trust" not in stored.replace(str(tmp_path), "")
    (out / "config.yaml").write_text(f"{stored}trust_remote_code: true\n")
    for config in (None, out / "config.yaml"):
        with pytest.raises(InputError, match="add --trust-remote-code"):
            patchlight.extract(slide, out=out, config=config)
    (out / "config.yaml").write_text(stored.replace(f"encoder: {name}", f"encoder: {name}@other"))
    with pytest.raises(InputError, match=f"add --slide-encoder {name}@other"):
        patchlight.extract(slide, out=out, trust_remote_code=True)


def test_slurm_jobs_are_trusted_as_submit_was_and_train_on_the_vectors(
    in_hub_cache, cohort, tmp_path
):
    in_hub_cache("titan")
    patchlight.submit(
        cohort / "slides", labels=cohort / "labels.csv", out=(out := tmp_path / "out"), folds=3,
        slide_encoder="titan", trust_remote_code=True, dry_run=True,
    )  # fmt: skip
    assert "--trust-remote-code" in (out / "slurm" / "extract.sbatch").read_text()
    assert str(out / "vectors" / "titan") in (out / "slurm" / "train.sbatch").read_text()


def test_a_preset_chooses_its_patches_and_refuses_others():
    titan = resolve_settings({"slide_encoder": "titan"}, defaults={"mpp": 1.0})
    assert (titan.encoder, titan.mpp, titan.patch_size) == ("conch-v1.5", 0.5, 512)
    local = resolve_settings({"slide_encoder": "prism", "encoder": "virchow=/weights"})
    assert (local.encoder, local.patch_size) == ("virchow=/weights", 224)
    with pytest.raises(InputError, match="needs --encoder virchow, not virchow2"):
        resolve_settings({"slide_encoder": "prism", "encoder": "virchow2"})
    with pytest.raises(InputError, match="choose from titan, prism"):
        resolve_settings({"slide_encoder": "titian"})


def test_titan_gets_one_patch_in_each_cell_and_no_more_than_fit(tmp_path, monkeypatch):
    write_repository(tmp_path / "titan", "titan")
    encoder = SlideEncoder(f"titan={tmp_path / 'titan'}", is_trusted=True)
    cells = np.array([(0, 0), (1, 0), (2, 0), (7, 3), (300, 3)])
    slide = np.ones((5, WIDTH), np.float32), np.rint(50 + cells * 1023.7).astype(int), 1024
    assert encoder.encode(*slide)[6:].tolist() == [300, 3]
    monkeypatch.setattr(makers_slide_encoders, "free_memory", lambda: 1000)
    with pytest.raises(SlideError, match="more memory"):
        encoder.encode(*slide)


@pytest.mark.parametrize("name", SLIDE_PRESETS)
def test_a_slide_of_one_patch_gets_the_vector_of_that_patch(name, tmp_path):
    layer = write_repository(tmp_path / name, name)
    encoder = SlideEncoder(f"{name}={tmp_path / name}", is_trusted=True)
    features = np.random.default_rng(0).random((1, WIDTH), np.float32)
    vector = encoder.encode(features, np.array([[2048, 1024]]), 1024)
    np.testing.assert_allclose(vector[:6], layer(torch.from_numpy(features))[0].detach(), atol=1e-6)


def test_weights_that_leave_a_layer_at_random_are_refused(tmp_path):
    folder = tmp_path / "prism"
    write_repository(folder, "prism")
    safetensors.torch.save_file({"other": torch.ones(1)}, folder / "model.safetensors")
    with pytest.raises(InputError, match="it lacks"):
        SlideEncoder(f"prism={folder}", is_trusted=True)
