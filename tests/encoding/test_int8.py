import os
import subprocess
import sys
import zlib

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image

import patchlight
from patchlight import InputError
from patchlight.encoding import cpu, int8, onnx_export
from patchlight.encoding.catalog import DEFAULT_ENCODER
from patchlight.encoding.encoder import cosines
from patchlight.encoding.load import encoding_devices, load_encoder
from patchlight.encoding.synthetic_tissue import drawn_tissue
from patchlight.encoding.weights import find_weights
from patchlight.features.cache import FeatureFile
from patchlight.pipeline.extraction.supervisor import Ready

SIZE_PX = 64
DRAWN = drawn_tissue(4, SIZE_PX, seed=7)
# Stored int8 features rest on these. A change that moves them needs a recipe of its own.
DRAWN_CRC32, FEATURES_CRC32 = 448682965, 2041033194


def encoded(name, patches, precision="int8"):
    encoder = load_encoder(name, patches.shape[1], "cpu", 1, precision)
    return np.vstack(list(encoder.encode([patches])))


def with_random_weights(architecture, folder):
    torch.manual_seed(0)
    model = timm.create_model(architecture, num_classes=0)
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    return f"{architecture}={folder}"


def test_the_default_encoder_gives_the_same_bits_as_ever():
    assert zlib.crc32(DRAWN.tobytes()) == DRAWN_CRC32
    assert zlib.crc32(encoded(DEFAULT_ENCODER, DRAWN).tobytes()) == FEATURES_CRC32


def test_the_kernels_for_a_processor_without_vnni_give_the_same_bits(monkeypatch):
    encoded(DEFAULT_ENCODER, DRAWN)
    model = onnx_export.load_result(find_weights(DEFAULT_ENCODER), SIZE_PX, is_int8=True).model
    monkeypatch.setattr(onnx_export, "has_vnni", lambda: False)
    assert zlib.crc32(onnx_export.onnx_forward(model)(DRAWN).tobytes()) == FEATURES_CRC32


def test_the_ranges_do_not_depend_on_torchs_kernels(tmp_path):
    script = (
        "import zlib; from tests.encoding.test_int8 import *;"
        "print(zlib.crc32(encoded(DEFAULT_ENCODER, DRAWN).tobytes()))"
    )
    old = {
        "ATEN_CPU_CAPABILITY": "default",
        "MKL_CBWR": "COMPATIBLE",
        "ONEDNN_MAX_CPU_ISA": "SSE41",
    }
    environment = os.environ | old | {"PATCHLIGHT_CACHE": str(tmp_path)}
    said = subprocess.check_output([sys.executable, "-c", script], env=environment)
    assert int(said) == FEATURES_CRC32


def test_real_tissue_keeps_its_features(data):
    tiles = sorted((data / "tiles" / "external").glob("*/*"))[::30]
    patches = np.stack([np.asarray(Image.open(tile))[:SIZE_PX, :SIZE_PX] for tile in tiles])
    found = cosines(*(encoded(DEFAULT_ENCODER, patches, kind) for kind in ("int8", "float32")))
    assert 0.99 < found.mean() < 1


def test_a_transformers_patch_does_not_depend_on_its_neighbours(tmp_path):
    name = with_random_weights("test_vit", tmp_path)
    features = encoded(name, DRAWN)
    assert np.array_equal(features[1:], encoded(name, DRAWN[1:]))
    assert 0.99 < cosines(features, encoded(name, DRAWN, "float32")).mean() < 1


def test_an_encoder_that_does_not_survive_is_refused(make_encoder, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="neither a ResNet nor a transformer"):
        encoded(with_random_weights("test_efficientnet", tmp_path), DRAWN)
    monkeypatch.setattr(int8, "LEAST_COSINE", 1.0)
    with pytest.raises(InputError, match=r"keep a cosine of only .* Use --precision auto"):
        encoded(make_encoder(31), DRAWN)


@pytest.mark.parametrize(("safe", "is_warned"), [(0.0, False), (1.0, True)])
def test_an_encoder_that_loses_much_is_warned_of_in_every_run(
    safe, is_warned, make_encoder, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("PATCHLIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(int8, "SAFE_COSINE", safe)
    name = make_encoder(31)
    for _ in ("prepared", "reused"):
        encoded(name, DRAWN)
    assert caplog.text.count("loses much in int8") == 2 * is_warned


@pytest.mark.parametrize("is_worthwhile", [True, False])
def test_int8_is_advised_where_it_is_faster_and_warned_of_elsewhere(
    is_worthwhile, monkeypatch, caplog
):
    monkeypatch.setattr(cpu, "WORTHWHILE_SPEEDUP", 0 if is_worthwhile else 1000)
    encoded(DEFAULT_ENCODER, DRAWN)
    assert ("not faster" in caplog.text) != is_worthwhile
    faster = load_encoder(DEFAULT_ENCODER, SIZE_PX, "cpu", 1).faster
    advice = Ready(recipe=None, backend="", workers=1, faster=faster).advice
    assert ("--precision int8" in advice) == is_worthwhile


def test_a_gpu_is_left_alone_openly(simulated_gpu, caplog):
    assert encoding_devices("auto", "auto") == ["cuda:0"]
    assert encoding_devices("auto", "int8") == ["cpu"]
    assert "int8 is encoded on the CPUs" in caplog.text


def test_int8_is_part_of_the_recipe(cohort, new_cohort, trained, tiny, tmp_path):
    out, labels = tmp_path / "out", cohort / "labels.csv"
    patchlight.run(
        cohort / "slides", labels=labels, out=out, folds=2, epochs=1, precision="int8", **tiny
    )
    assert "8-bit integers" in (out / "report.html").read_text()
    patchlight.predict(out, new_cohort / "slides" / "s20.tiff", out=tmp_path / "new")
    info = FeatureFile.open(tmp_path / "new" / "features" / "s20.h5").info
    assert (info.format_version, info.precision, info.recipe.precision) == (3, "int8", "int8")
    with pytest.raises(InputError, match="precision is int8"):
        patchlight.extract(new_cohort / "slides", out=out, precision="float32")
    with pytest.raises(InputError, match="precision is floating-point"):
        patchlight.predict(trained, out, out=tmp_path / "mixed")
