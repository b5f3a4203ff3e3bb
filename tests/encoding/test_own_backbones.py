"""Encoders that are put together here, from timm's parts."""

from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from patchlight.encoding import catalog
from patchlight.encoding.catalog import PRESETS
from patchlight.encoding.network import build_network, timm_backbone
from patchlight.encoding.weights import Weights
from tests.encoding.test_encoders import PATCHES, normalised, with_torch
from tests.slides import texture


@torch.no_grad()
def test_ctranspath_has_its_published_size_and_takes_any_patch(tmp_path):
    record = PRESETS["ctranspath"]
    model = timm_backbone(record, 224, None).eval()
    assert sum(parameter.numel() for parameter in model.parameters()) / 1e6 == pytest.approx(
        27.5, abs=0.1
    )
    torch.save(model.state_dict(), tmp_path / "weights.bin")
    weights = Weights(record, tmp_path / "weights.bin", "0")
    found = build_network(weights, 224)[0](torch.from_numpy(PATCHES[:1]))
    expected = model(normalised(PATCHES[:1], catalog.IMAGENET))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert build_network(weights, 256)[1].dimensions == record.dimensions


@torch.no_grad()
def test_conch_v15_is_a_vit_whose_tokens_one_query_attends_to(tmp_path, monkeypatch):
    sizes = {"embed_dim": 32, "depth": 1, "num_heads": 2, "init_values": 1.0}
    record = replace(PRESETS["conch-v1.5"], arguments=sizes)
    monkeypatch.setitem(PRESETS, record.name, record)
    torch.manual_seed(0)
    trunk = timm.create_model(record.architecture, num_classes=0, **sizes).eval()
    trunk.pos_embed.copy_(torch.randn(32))  # The same at any place, and so at any size.
    attention = torch.nn.MultiheadAttention(768, 8, bias=False, kdim=32, vdim=32, batch_first=True)
    norms = {"attn_pool_contrast.ln_q": 768, "attn_pool_contrast.ln_k": 32, "ln_contrast": 768}
    pooler = {
        "query": (query := torch.randn(1, 768)),
        "to_q.weight": attention.q_proj_weight,
        "to_kv.weight": torch.cat([attention.k_proj_weight, attention.v_proj_weight]),
        "to_out.weight": attention.out_proj.weight,
    }
    tensors = trunk.state_dict(prefix="trunk.")
    tensors |= {f"attn_pool_contrast.{name}": tensor for name, tensor in pooler.items()}
    for name, width in norms.items():
        tensors |= torch.nn.LayerNorm(width).state_dict(prefix=f"{name}.")
    torch.save(tensors, tmp_path / "pytorch_model_vision.bin")

    def normed(values):
        return torch.nn.functional.layer_norm(values, values.shape[-1:])

    patch = texture(512, 512)
    resized = np.array(Image.fromarray(patch).resize((448, 448), Image.Resampling.BILINEAR))
    trunk.set_input_size(448)
    tokens = normed(trunk.forward_features(normalised(resized[None], catalog.IMAGENET)))
    expected = normed(attention(normed(query)[None], tokens, tokens)[0][0])
    found = with_torch(f"conch-v1.5={tmp_path}", patch[None])
    torch.testing.assert_close(found, expected, atol=0.01, rtol=0)
