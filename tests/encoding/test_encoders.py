import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

from patchlight import InputError, SlideError
from patchlight.encoding import catalog, onnx_export
from patchlight.encoding.catalog import PRESETS, anchored
from patchlight.encoding.checkpoints import read_checkpoint
from patchlight.encoding.encoder import are_alike
from patchlight.encoding.load import load_encoder
from patchlight.encoding.network import build_network, timm_backbone
from patchlight.encoding.weights import Weights, find_weights
from tests.slides import texture

PATCHES = np.stack([texture(224, 224, seed=seed) for seed in range(2)])
SMALL = np.ascontiguousarray(PATCHES[:, :32, :32])
# Millions of parameters, as each model's authors give them, and the tokens before the patches.
SIZES = {
    "uni": (303, 1), "uni2-h": (681, 9), "virchow": (632, 1), "virchow2": (632, 5),
    "h-optimus-0": (1135, 5), "h-optimus-1": (1135, 5), "h0-mini": (86, 5),
    "prov-gigapath": (1135, 1), "midnight": (1135, 1), "dinov2-s": (21.6, 1),
    "kaiko-s16": (21.7, 1), "kaiko-s8": (21.7, 1), "kaiko-b16": (86, 1), "kaiko-b8": (86, 1),
    "kaiko-l14": (303, 5), "lunit-s16": (21.7, 1), "lunit-s8": (21.7, 1),
}  # fmt: skip


def encode(name, patches):
    encoder = load_encoder(name, patches.shape[1], "cpu", 1, "float32")
    return encoder, np.concatenate(list(encoder.encode([patches])))


def with_torch(name, patches):
    network, _ = build_network(find_weights(name), patches.shape[1])
    return network(torch.from_numpy(patches))


def normalised(patches, statistics):
    mean, std = map(torch.tensor, statistics)
    return ((torch.from_numpy(patches) / 255 - mean) / std).permute(0, 3, 1, 2)


def test_a_timm_model_sees_the_whole_patch_with_its_own_statistics():
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    encoder, found = encode("resnet18", PATCHES)
    assert encoder.identity.encoder == "resnet18.a1_in1k"
    np.testing.assert_allclose(
        found, model(normalised(PATCHES, catalog.IMAGENET)).detach(), atol=1e-3
    )
    torch.testing.assert_close(
        with_torch("hf-hub:timm/resnet18.a1_in1k", PATCHES), torch.tensor(found), atol=1e-3, rtol=0
    )


def test_the_default_is_the_mean_of_resnet50s_third_stage():
    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    stages = model.forward_intermediates(
        normalised(SMALL, catalog.IMAGENET), intermediates_only=True
    )
    torch.testing.assert_close(
        with_torch("resnet50-stage3", SMALL), stages[3].mean(dim=(2, 3)), atol=1e-4, rtol=0
    )


@torch.no_grad()
def test_dinov2_converted_to_timm_gives_what_transformers_gives():
    import transformers

    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    expected = model(normalised(PATCHES, catalog.IMAGENET)).pooler_output
    for name in ("dinov2-s", "hf-hub:facebook/dinov2-small"):
        torch.testing.assert_close(with_torch(name, PATCHES), expected, atol=1e-3, rtol=0)


@torch.no_grad()
def test_a_dinov2_with_swiglu_like_midnight_converts_too(tmp_path):
    import transformers

    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 14}
    config = transformers.Dinov2Config(
        use_swiglu_ffn=True, image_size=518, initializer_range=0.3, **sizes
    )
    model = transformers.Dinov2Model(config).eval()
    model.save_pretrained(tmp_path)
    scaling = dict(zip(("image_mean", "image_std"), catalog.HALF, strict=True))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(scaling))
    expected = model(normalised(PATCHES, catalog.HALF)).pooler_output
    torch.testing.assert_close(with_torch(str(tmp_path), PATCHES), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", SIZES)
def test_each_vit_preset_has_its_published_size_and_pools_as_recorded(name, tmp_path):
    (millions, prefix), record = SIZES[name], PRESETS[name]
    with torch.device("meta"):
        full = timm_backbone(record, 224, None)
    assert sum(weight.numel() for weight in full.parameters()) / 1e6 == pytest.approx(
        millions, rel=0.006
    )
    assert full.embed_dim * (2 if record.pooling == "cls+mean" else 1) == record.dimensions

    narrow = replace(
        record, arguments=record.arguments | {"depth": 1, "embed_dim": 96, "num_heads": 2}
    )
    made_up = timm_backbone(narrow, 112, None).eval()
    torch.save(made_up.state_dict(), tmp_path / "weights.bin")
    network, _ = build_network(Weights(narrow, tmp_path / "weights.bin", ""), 112)
    patches = np.ascontiguousarray(PATCHES[:, :112, :112])
    tokens = made_up.forward_features(normalised(patches, record.statistics))
    expected = torch.cat([tokens[:, 0], tokens[:, prefix:].mean(dim=1)], dim=1)
    width = 192 if record.pooling == "cls+mean" else 96
    torch.testing.assert_close(
        network(torch.from_numpy(patches)), expected[:, :width], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    "name", ["test_convnext", "test_efficientnet", "test_nfnet", "swinv2_cr_tiny_224", "levit_128s"]
)
def test_any_family_of_timm_is_loaded_whole(name):
    original = timm.create_model(name, num_classes=0).eval()
    loaded = timm_backbone(catalog.EncoderRecord(name, name), 224, original.state_dict()).eval()
    images = normalised(PATCHES[:1], catalog.IMAGENET)
    torch.testing.assert_close(loaded(images), original(images))


def test_weights_are_adopted_and_not_copied(make_encoder):
    weights = find_weights(make_encoder(1))
    tensors = read_checkpoint(weights.path)
    for name, parameter in timm_backbone(weights.record, 32, tensors).named_parameters():
        assert parameter.data_ptr() == tensors[name].data_ptr()


@pytest.mark.parametrize(
    "place",
    [
        "vit_small_patch16_224.lunit_dino",
        "hub/models--1aurent--vit_small_patch16_224.lunit_dino/snapshots/abc",
        "@revision",
    ],
)
def test_a_presets_folder_or_revision_gets_its_true_statistics(place, tmp_path, monkeypatch):
    folder = tmp_path / place
    folder.mkdir(parents=True)
    (folder / "model.safetensors").touch()
    wrong = dict(zip(("mean", "std"), catalog.IMAGENET, strict=True))
    config = {"architecture": "vit_small_patch16_224", "pretrained_cfg": wrong}
    (folder / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(
        "patchlight.encoding.weights.hub_file",
        lambda repository, files, revision, *_: tmp_path / f"@{revision}" / files[0],
    )
    name = f"hf-hub:{PRESETS['lunit-s16'].repository}{place}" if "@" in place else str(folder)
    weights = find_weights(name)
    assert weights.record.statistics == catalog.LUNIT
    # Features that version 1 made under this name stay comparable with new ones.
    earlier = catalog.EncoderIdentity(name, weights.sha256, "timm", *catalog.IMAGENET, 384)
    assert weights.as_in(earlier).record.statistics == catalog.IMAGENET


def test_a_presets_hub_address_gets_its_true_statistics():
    assert anchored("hf-hub:1aurent/vit_small_patch16_224.lunit_dino", Path()) == "lunit-s16"


@pytest.mark.parametrize("change", ["missing", "extra", "empty", "garbage", "code"])
def test_weights_that_do_not_fit_are_refused_and_never_run(make_encoder, tmp_path, change):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = Path(make_encoder(1)) / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    path.unlink()
    path = path.with_name("pytorch_model.bin")
    torch.save(tensors, path)
    with_torch(str(path), SMALL)
    missing = {name: tensor for name, tensor in tensors.items() if name != "bn1.weight"}
    changed = {"missing": missing, "extra": tensors | {"x": torch.ones(1)}, "code": {"x": Trap()}}
    path.unlink()
    torch.save(changed.get(change, {}), path)
    if change == "garbage":
        path.write_bytes(b"<html>")
    cause = {"missing": "lacks bn1.weight", "extra": "extra tensors x"}.get(change, "")
    with pytest.raises(InputError, match=f"cannot be loaded.*{cause}"):
        with_torch(str(path), SMALL)
    assert not (tmp_path / "ran").exists()


def test_a_bare_file_is_loaded_once_its_architecture_is_named(make_encoder):
    folder = Path(make_encoder(1))
    (folder / "config.json").unlink()
    with pytest.raises(InputError, match="NAME=PATH"):
        find_weights(str(folder / "model.safetensors"))
    assert with_torch(f"test_resnet={folder / 'model.safetensors'}", SMALL).shape == (2, 96)


def test_a_config_cannot_make_timm_load_other_files(make_encoder):
    path = Path(make_encoder(1)) / "config.json"
    config = json.loads(path.read_text())
    arguments = {"checkpoint_path": "/other.pth", "pretrained_cfg_overlay": {}, "drop_rate": 0.0}
    path.write_text(json.dumps(config | {"model_args": arguments}))
    assert find_weights(str(path.parent)).record.arguments == {"drop_rate": 0.0}
    path.write_text(json.dumps(config | {"architecture": "local-dir:/other"}))
    with pytest.raises(InputError, match="no architecture of timm's"):
        find_weights(str(path.parent))


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean virchow2"):
        find_weights("virchov2")


def test_a_gated_model_on_an_offline_node_says_how_to_get_it(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    words = [sys.executable, "-m", "patchlight", "encoders", "--download", "uni"]
    done = subprocess.run(words, env=offline, capture_output=True, text=True)
    assert done.returncode == 2
    assert all(text in done.stderr for text in ("gated", "HF_TOKEN", "--download"))


@pytest.mark.parametrize(
    ("asked", "is_native", "has_openvino", "backend"),
    [
        ("auto", True, True, "in float32"),
        ("bfloat16", False, True, "in float32"),
        ("bfloat16", True, False, "torch in bfloat16"),
        ("bfloat16", True, True, "OpenVINO in bfloat16"),
    ],
)
def test_a_cpu_takes_bfloat16_only_when_asked_and_able(
    asked, is_native, has_openvino, backend, make_encoder, monkeypatch, tmp_path
):
    monkeypatch.setenv("PATCHLIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(onnx_export, "TORCH_MUST_WIN_BY", 100)
    monkeypatch.setattr("patchlight.encoding.cpu.has_bfloat16", lambda: is_native)
    monkeypatch.setattr("patchlight.encoding.cpu.find_spec", lambda _: has_openvino)
    encoder = load_encoder(make_encoder(1), 32, "cpu", 2, asked)
    assert backend in encoder.backend
    assert are_alike(np.concatenate([*encoder.encode([SMALL])]), encode(make_encoder(1), SMALL)[1])
    assert "openvino_telemetry" not in sys.modules


def test_the_export_is_cached_repaired_and_optional(make_encoder, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setattr(onnx_export, "TORCH_MUST_WIN_BY", 100)
    monkeypatch.setenv("PATCHLIGHT_CACHE", str(tmp_path))
    name = make_encoder(2)
    encoder, expected = encode(name, SMALL)
    assert "ONNX" in encoder.backend
    (export,) = tmp_path.glob("*.onnx")
    export.write_bytes(export.read_bytes()[:-9])
    assert np.array_equal(encode(name, SMALL)[1], expected)
    with monkeypatch.context() as patch:
        patch.setattr(onnx_export, "try_export", None)
        assert np.array_equal(encode(name, SMALL)[1], expected)
    monkeypatch.setenv("PATCHLIGHT_CACHE", str(export / "cannot be a folder"))
    assert np.array_equal(encode(name, SMALL)[1], expected)
    assert "not writable" in caplog.text


def test_an_export_that_differs_from_torch_is_not_used(make_encoder, monkeypatch, caplog):
    caplog.set_level("INFO")
    right = onnx_export.onnx_forward
    monkeypatch.setattr(onnx_export, "onnx_forward", lambda model: lambda x: 1.01 * right(model)(x))
    assert "torch" in encode(make_encoder(3), SMALL)[0].backend
    assert "differ from torch's" in caplog.text


def test_features_that_are_not_finite_fail_the_slide(make_encoder):
    with pytest.raises(SlideError, match="non-finite"):
        encode(make_encoder(4, mean=float("inf")), SMALL)
