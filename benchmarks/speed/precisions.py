"""Each precision's speed on one core, and how far it moves the features of real tiles."""

import time

import numpy as np
from PIL import Image

from benchmarks.common import data_folder, print_table
from patchlight.devices import has_bfloat16
from patchlight.encoding.catalog import DEFAULT_ENCODER
from patchlight.encoding.encoder import Features, Patches, Precision, cosines
from patchlight.encoding.load import load_encoder
from patchlight.errors import InputError

ENCODERS = (DEFAULT_ENCODER, "resnet18.a1_in1k", "dinov2-s")
TILE_STEP = 20


def encoded(name: str, precision: Precision, patches: Patches) -> tuple[Features, float]:
    """The features, and the patches a CPU second."""
    encoder, start = load_encoder(name, 224, "cpu", 1, precision), time.process_time()
    features = np.concatenate(list(encoder.encode([patches])))
    return features, len(patches) / (time.process_time() - start)


def main() -> None:
    tiles = sorted((data_folder() / "tiles" / "train").glob("*/*"))[::TILE_STEP]
    patches = np.stack([Image.open(tile).convert("RGB").resize((224, 224)) for tile in tiles])
    rows = []
    for name in ENCODERS:
        exact, exact_rate = encoded(name, "float32", patches)
        for precision in (*["bfloat16"] * has_bfloat16(), "int8"):
            try:
                features, rate = encoded(name, precision, patches)
            except InputError as refusal:
                print(refusal)
                continue
            alike = cosines(features, exact)
            figures = (f"{rate / exact_rate:.1f}", f"{alike.mean():.4f}", f"{alike.min():.4f}")
            rows.append([name, precision, *figures])
    print_table([f"{len(tiles)} tiles", "", "Times float32", "Mean cosine", "Lowest"], rows)
