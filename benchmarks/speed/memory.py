"""Memory on huge slides, over many slides, in loading weights, and with bags that do not fit."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import psutil
import tifffile
import torch

import patchlight
from benchmarks.common import WORK, print_table
from benchmarks.speed.measuring import in_own_process, private_mb
from benchmarks.speed.slides import huge_slide, tissue
from patchlight.concurrency import available_cpus
from patchlight.encoding.catalog import PRESETS
from patchlight.encoding.network import timm_backbone
from patchlight.pipeline.extraction.plan import plan_slides
from patchlight.pipeline.extraction.tiled import tile_slide
from patchlight.settings import Settings
from patchlight.store.folder import OutputFolder

# Width, height, pyramid. The last is ten times the area.
CANVASES = (
    (32_000, 25_000, True),
    (100_000, 80_000, True),
    (100_000, 80_000, False),
    (316_000, 253_000, True),
)
MOST_READ = 30_000
JOB_MB = 2000
# Its peak counts mapped files too, since the weights are one.
LOAD_WEIGHTS = """
import sys, timm, psutil
from patchlight.encoding.network import build_network
from patchlight.encoding.weights import find_weights
idle = psutil.Process().memory_info().rss
build_network(find_weights(sys.argv[1]), 224)
peak_kb = next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1]
print(1024 * int(peak_kb) - idle)
"""


def tile_and_read(path: Path) -> None:
    with tempfile.TemporaryDirectory() as out:
        folder, settings = OutputFolder(Path(out)), Settings()
        (job,) = plan_slides(folder, {"huge": path}, None, settings)
        tiled, read = tile_slide(folder, job, settings, available_cpus()), 0
        assert len(tiled.grid) > 0
        for batch in tiled.slide.patches(tiled.grid):
            if (read := read + len(batch)) >= MOST_READ:
                break


def huge_slides() -> None:
    rows = []
    for width, height, pyramid in CANVASES:
        idle, peak, _ = in_own_process(partial(tile_and_read, huge_slide(width, height, pyramid)))
        rows.append([f"{width:,} × {height:,}", "yes" if pyramid else "no", f"{peak - idle:.0f}"])
    print_table(["Slide", "Pyramid", "MB above idle"], rows)


def many_slides() -> None:
    seen = {}

    def look(stage: str, done: float, total: int) -> None:
        if int(done) in (30, 100, 300) and int(done) not in seen:
            (worker,) = (p for p in psutil.Process().children() if "extraction" in p.cmdline()[-1])
            seen[int(done)] = [int(done), f"{private_mb(worker):.0f}", worker.num_fds()]

    with tempfile.TemporaryDirectory() as folder:
        for index in range(310):
            pixels = tissue()[index * 16 :][:512, :512]
            tifffile.imwrite(f"{folder}/{index}.tiff", pixels, tile=(256, 256), compression="jpeg")
        settings = {"encoder": "resnet18.a1_in1k", "slide_mpp": 0.5, "mpp": 2, "patch_size": 64}
        patchlight.extract(folder, out=f"{folder}/out", progress=look, **settings)
    print_table(["Slides done", "The worker's MB", "Its open files"], seen.values())


def weights() -> None:
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        path = Path(folder, "a.bin")
        torch.save(timm_backbone(PRESETS["uni"], 224, None).state_dict(), path)
        peak = subprocess.check_output([sys.executable, "-c", LOAD_WEIGHTS, f"uni={path}"])
        ratio = int(peak) / path.stat().st_size
    print_table(["Loading a ViT-L, peak over the file's size"], [[f"{ratio:.2f}"]])


def train_on(folder: Path, bags: int) -> None:
    os.environ["SLURM_MEM_PER_NODE"] = str(JOB_MB)
    lines = [f"{index},{index % 2}" for index in range(bags)]
    (folder / "labels.csv").write_text("\n".join(["slide,label", *lines]))
    labels, out = folder / "labels.csv", folder / f"out-{bags}"
    patchlight.train(folder / "bags", labels=labels, out=out, folds=2, epochs=1, device="cpu")


def large_bags() -> None:
    features, rows = np.random.default_rng(0).random((10_000, 768), np.float32), []
    with tempfile.TemporaryDirectory(dir=WORK) as name:
        folder = Path(name)
        (folder / "bags").mkdir()
        for index in range(300):
            with h5py.File(folder / "bags" / f"{index}.h5", "w") as file:
                file["features"] = np.roll(features, index, axis=1)
        for bags in (30, 300):
            _, peak, _ = in_own_process(partial(train_on, folder, bags))
            rows.append([bags, f"{bags * features.nbytes / 1e6:,.0f}", f"{peak:,.0f}"])
    print_table(["Bags of 10,000 × 768", "Their MB", "Peak private MB of `train`"], rows)


def main() -> None:
    huge_slides()
    many_slides()
    weights()
    large_bags()
