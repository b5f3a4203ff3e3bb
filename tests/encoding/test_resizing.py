"""Encoders that resize something, which torch's ONNX exporter cannot do by itself."""

from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
import transformers

from patchlight import InputError
from patchlight.encoding import onnx_export
from patchlight.encoding.catalog import PRESETS
from patchlight.encoding.encoder import cosines
from patchlight.encoding.load import load_encoder
from patchlight.encoding.network import build_network
from patchlight.encoding.other_backbones import WIDTH, _Pooler
from patchlight.encoding.synthetic_tissue import drawn_tissue
from patchlight.encoding.weights import find_weights
from tests.encoding.test_encoders import with_torch

PATCHES = drawn_tissue(3, 112, seed=3)


def small_conch(folder, monkeypatch, resampling):
    """CONCH v1.5 with one narrow layer, which takes 64 px."""
    sizes = {"embed_dim": 32, "depth": 1, "num_heads": 2}
    record = replace(PRESETS["conch-v1.5"], arguments=sizes, input_px=64, resampling=resampling)
    monkeypatch.setitem(PRESETS, record.name, record)
    pooler = _Pooler(32)
    torch.nn.init.normal_(pooler.query)
    trunk = timm.create_model(record.architecture, num_classes=0, **sizes)
    parts = {"trunk": trunk, "attn_pool_contrast": pooler, "ln_contrast": torch.nn.LayerNorm(WIDTH)}
    torch.save(torch.nn.ModuleDict(parts).state_dict(), folder / record.files[0])
    return f"conch-v1.5={folder}"


def small_hibou(folder):
    """Hibou's architecture, whose 16 x 16 positions are resized to the 8 x 8 of these patches."""
    sizes = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 14}
    config = transformers.Dinov2WithRegistersConfig(initializer_range=0.1, **sizes)
    model = transformers.Dinov2WithRegistersModel(config)
    torch.nn.init.normal_(model.embeddings.position_embeddings, std=3)
    model.save_pretrained(folder)
    return f"hibou-b={folder}"


@pytest.mark.parametrize("resized", ["bilinear", "bicubic", "positions"])
def test_an_encoder_that_resizes_is_exported_and_quantised(resized, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_export, "TORCH_MUST_WIN_BY", 100)
    torch.manual_seed(0)
    if resized == "positions":
        name = small_hibou(tmp_path)
    else:
        name = small_conch(tmp_path, monkeypatch, resized)
    expected = with_torch(name, PATCHES).numpy()
    for _ in ("exported", "cached"):
        encoder = load_encoder(name, 112, "cpu", 1, "float32")
        assert "ONNX Runtime" in encoder.backend
        np.testing.assert_allclose(np.vstack([*encoder.encode([PATCHES])]), expected, atol=1e-4)
    quantised = load_encoder(name, 112, "cpu", 1, "int8")
    assert cosines(np.vstack([*quantised.encode([PATCHES])]), expected).min() > 0.99


class WithTextHalf(torch.nn.Module):
    """Like MUSK, it has large layers that no image passes through."""

    def __init__(self):
        super().__init__()
        self.image = torch.nn.Linear(32, 32)
        self.text = torch.nn.Linear(1000, 1000)

    def forward(self, images):
        return self.image(images).mean(dim=(1, 2))


@pytest.mark.parametrize(("limit", "library"), [(10_000, "ONNX Runtime"), (1000, "torch")])
def test_only_the_layers_that_run_count_towards_an_exports_size(limit, library, monkeypatch):
    monkeypatch.setattr(onnx_export, "TORCH_MUST_WIN_BY", 100)
    monkeypatch.setattr(onnx_export, "LARGEST_EXPORT_BYTES", limit)
    name = f"{__name__}:WithTextHalf"
    assert library in load_encoder(name, 32, "cpu", 1, "float32").backend
    network, _ = build_network(find_weights(name), 32)
    assert len(onnx_export.export(network, 32)) < 10_000


class Spectrum(torch.nn.Module):
    def forward(self, images):
        return torch.fft.fft2(images).abs().mean(dim=(2, 3))


def test_a_failed_export_prints_no_graph(capfd):
    name = f"{__name__}:Spectrum"
    assert "torch" in load_encoder(name, 32, "cpu", 1, "float32").backend
    with pytest.raises(InputError, match="cannot be exported to ONNX"):
        load_encoder(name, 32, "cpu", 1, "int8")
    assert "graph" not in "".join(capfd.readouterr())
