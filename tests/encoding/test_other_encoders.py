"""Encoders that are no plain timm ViT: transformers', their authors' packages, and a user's own."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

import patchlight
from patchlight import InputError
from patchlight.encoding import catalog
from patchlight.encoding.catalog import PRESETS
from patchlight.encoding.network import build_network
from patchlight.encoding.weights import find_weights
from patchlight.features.cache import FeatureFile
from tests.encoding.test_encoders import PATCHES, SIZES, normalised, with_torch

TINY = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
OF_TRANSFORMERS = [name for name, preset in PRESETS.items() if preset.library == "transformers"]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def test_every_preset_has_a_test():
    of_authors = ("ctranspath", "conch", "conch-v1.5", "musk", "musk-multiscale")
    tested = {*SIZES, *OF_TRANSFORMERS, catalog.DEFAULT_ENCODER, *of_authors}
    assert tested == PRESETS.keys()


@pytest.mark.parametrize("name", OF_TRANSFORMERS)
def test_a_transformers_preset_gives_the_class_token(name, tmp_path):
    kind = getattr(transformers, PRESETS[name].architecture)
    model = kind(kind.config_class(initializer_range=0.3, **TINY)).eval()
    model.save_pretrained(tmp_path)
    expected = model(normalised(PATCHES, PRESETS[name].statistics)).last_hidden_state[:, 0]
    found = with_torch(f"{name}={tmp_path}", PATCHES)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_real_weights_through_transformers_give_what_timm_gives():
    weights = find_weights("hf-hub:facebook/dinov2-small")
    record = replace(weights.record, library="transformers", architecture="")
    network, _ = build_network(replace(weights, record=record), 224)
    torch.testing.assert_close(
        network(torch.from_numpy(PATCHES)), with_torch("dinov2-s", PATCHES), atol=1e-3, rtol=0
    )


def test_any_transformers_folder_is_read_at_any_size_and_strictly(tmp_path):
    config = transformers.ViTConfig(initializer_range=0.3, **TINY)
    model = transformers.ViTModel(config, add_pooling_layer=False).eval()
    model.save_pretrained(tmp_path)
    scaling = dict(zip(("image_mean", "image_std"), catalog.HALF, strict=True))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(scaling))
    patches = np.ascontiguousarray(PATCHES[:, :64, :64])
    tokens = model(normalised(patches, catalog.HALF), interpolate_pos_encoding=True)[0]
    torch.testing.assert_close(with_torch(str(tmp_path), patches), tokens[:, 0], atol=1e-4, rtol=0)
    config.num_hidden_layers = 2
    config.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="it lacks"):
        with_torch(str(tmp_path), patches)


class MakersModel(torch.nn.Module):
    """Stands in for CONCH's and MUSK's models. It gives its input's side and mean."""

    def forward_no_head(self, images, normalize):
        assert not normalize
        return torch.stack([torch.tensor(images.shape[-1]), images.mean()])[None]

    def forward(self, image, with_head, out_norm, ms_aug):
        return self.forward_no_head(image, with_head or out_norm).tile(1 + ms_aug), None


@pytest.mark.parametrize(
    ("name", "side_px", "scales"),
    [("conch", 448, 1), ("musk", 384, 1), ("musk-multiscale", 384, 2)],
)
def test_an_authors_package_is_called_as_they_describe(
    name, side_px, scales, tmp_path, monkeypatch
):
    path = tmp_path / "weights.bin"
    torch.save({"head.bias": torch.ones(1)}, path)
    white = np.full((1, 32, 32, 3), 255, np.uint8)
    with pytest.raises(InputError, match="from GitHub"):
        with_torch(f"{name}={path}", white)
    built = SimpleNamespace(visual=MakersModel()), None
    package = SimpleNamespace(create_model_from_pretrained=lambda *_: built)
    for module in ("conch.open_clip_custom", "musk.modeling"):
        monkeypatch.setitem(sys.modules, module, package)
    monkeypatch.setattr("timm.create_model", lambda _: MakersModel())
    mean = normalised(white, PRESETS[name].statistics).mean().item()
    assert with_torch(f"{name}={path}", white)[0].tolist() == pytest.approx(
        [side_px, mean] * scales, 1e-4
    )


OWN = """
import torch

def colour():
    pooling = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    return pooling, (1, 1, 1), (1, 1, 1)

def unpooled():
    return torch.nn.Identity()
"""


def test_a_users_own_function_encodes_and_is_never_imported_unasked(
    new_cohort, tiny, tmp_path, monkeypatch
):
    (tmp_path / "my_encoders.py").write_text(OWN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    slide = new_cohort / "slides" / "s20.tiff"
    patchlight.extract(slide, out="out", **tiny | {"encoder": "my_encoders:colour"})
    features = FeatureFile.open(tmp_path / "out" / "features" / "s20.h5")[:]
    assert features.shape[1] == 3
    assert -1 < features.min() < features.max() <= 0
    with pytest.raises(InputError, match="add --encoder my_encoders:colour"):
        patchlight.extract(new_cohort / "slides", out="out")
    for function, said in (("unpooled", r"not \(1, features\)"), ("gone", "cannot be imported")):
        with pytest.raises(InputError, match=said):
            with_torch(f"my_encoders:{function}", PATCHES)
