"""Every GPU test and benchmark, with no network and no data: the weights are random.

With --stand-in it runs a tiny model on the CPU, which tries this script and measures nothing.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import print_table
from benchmarks.speed.feeding import worker_rate
from patchlight.concurrency import available_cpus
from patchlight.devices import resolve_devices
from patchlight.encoding.catalog import IMAGENET, PRESETS, EncoderIdentity, EncoderRecord
from patchlight.encoding.encoder import trial_patches
from patchlight.encoding.gpu import BATCH_SIZE, GpuEncoder
from patchlight.encoding.network import EncoderNetwork, timm_backbone
from patchlight.models import Bag, ModelSpec, Schedule, fit
from tests import slides

TESTS = [
    "tests/encoding/test_gpu_encoder.py",
    *(
        f"tests/models/test_{name}.py"
        for name in ("devices", "gpu_training", "trainer", "detector")
    ),
]
ENCODERS = [PRESETS["resnet50-stage3"], PRESETS["uni"]]
TINY = EncoderRecord("tiny", "test_vit", pooling="cls", dimensions=64)
TIMED_S = 10.0


def rate(batch: Callable[[], object], size: int) -> float:
    """Items a second. `batch` must wait for its result."""
    batch()
    count, start = 0, time.perf_counter()
    while not count or time.perf_counter() - start < TIMED_S / 2:
        batch()
        count += size
    return count / (time.perf_counter() - start)


def plain_rate(network: EncoderNetwork, patches: np.ndarray, device: str) -> float:
    """timm as it is commonly run: under autocast, here on patches that are already there."""
    network.to(device)
    with torch.no_grad(), torch.autocast(torch.device(device).type, torch.float16):
        on_device = torch.from_numpy(patches).to(device)
        found = rate(lambda: network(on_device).cpu(), len(patches))
    network.cpu()
    return found


def encoding(record: EncoderRecord, slide: Path, device: str) -> list[str]:
    network = EncoderNetwork(timm_backbone(record, 224, None), record, IMAGENET)
    patches, batches = trial_patches(BATCH_SIZE, 224), 1 if device == "cpu" else 8
    plain = plain_rate(network, patches, device)
    identity = EncoderIdentity(record.name, "", record.pooling, *IMAGENET, record.dimensions)
    encoder = GpuEncoder(network, identity, device, "auto")
    bare = partial(rate, lambda: list(encoder.encode([patches] * batches)), batches * BATCH_SIZE)
    eager = bare()
    encoder.try_compiling(torch.from_numpy(patches))
    best = bare()
    copies = max(2, round(best * TIMED_S / 1024))
    whole = worker_rate(slide, copies, encoder, available_cpus())
    return [
        record.name,
        *(f"{rate:,.0f}" for rate in (plain, eager, best, whole)),
        f"{whole / best:.0%}",
    ]


def epoch_s(name: str, device: str, count: int) -> float:
    rng, ends = np.random.default_rng(0), []
    bags = [Bag(rng.random((10_000, 1024), np.float32)) for _ in range(count)]
    fit(
        ModelSpec(name, (1024,), 2), bags, np.arange(count) % 2, schedule=Schedule(epochs=3),
        device=device, on_epoch=lambda _: ends.append(time.perf_counter()),
    )  # fmt: skip
    return min(np.diff(ends))


def main(is_stand_in: bool) -> None:
    device = "cpu" if is_stand_in else resolve_devices("cuda")[0]
    tested = subprocess.run([sys.executable, "-m", "pytest", "-q", *TESTS])
    name = "A stand-in" if is_stand_in else torch.cuda.get_device_name(device)
    print(f"\n{name}, {available_cpus()} CPUs, torch {torch.__version__}\n")
    with tempfile.TemporaryDirectory() as folder:
        tissue = np.tile(slides.texture(1792, 1792), (1, 1, 1) if is_stand_in else (4, 4, 1))
        pixels = np.pad(tissue, ((224, 224), (224, 224), (0, 0)), constant_values=243)
        slides.write_svs(slide := Path(folder, "slide.svs"), pixels)
        rows = [
            encoding(encoder, slide, device) for encoder in ([TINY] if is_stand_in else ENCODERS)
        ]
    print_table(
        ["Patches a second", "Plain timm", "Eager", "Compiled", "From slides", "Share"], rows
    )
    count = 4 if is_stand_in else 40
    rows = [
        [model, *(f"{epoch_s(model, where, count):.2f}" for where in ("cpu", device))]
        for model in ("conjunctive", "mivae")
    ]
    print_table([f"An epoch of {count} bags of 10,000 × 1,024", "CPU, s", "GPU, s"], rows)
    sys.exit(tested.returncode)


if __name__ == "__main__":
    main("--stand-in" in sys.argv)
