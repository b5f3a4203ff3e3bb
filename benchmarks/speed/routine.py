"""The daily job: commands that are run again over 3,000 slides, now and in the last release.

Predicting 3,000 slides twice over would take an hour. So each release predicts a few small slides
of OCELOT, and their files are copied under other names. The release then takes that folder over in
a run that is not timed. Give another number of slides as the argument, to try it quickly.
"""

import json
import os
import shutil
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import tifffile
from PIL import Image

from benchmarks.common import WORK, data_folder, print_table
from benchmarks.speed.measuring import PROJECT, Cost, released_source, timed
from patchlight.atomic import atomic
from patchlight.features.feature_set import find_features
from patchlight.file_index import INDEX_FILE, SETTLED_IN_WHOLE_SECONDS_S
from patchlight.store.records import digest

SLIDES = 3000
# The slides that are really encoded, trained on and predicted.
ORIGINALS = 24
SIDE_PX = 384
MPP = 0.5
FOLDER = WORK / "large" / "routine"
ON_CPU = ("--device", "cpu")
TILING = ("--mpp", 2, "--patch-size", 32, "--encoder", FOLDER / "encoder", *ON_CPU)
MODEL = FOLDER / "trained"
# What `predict` is given, and the folder of the originals.
INPUTS = {
    "slides": FOLDER / "slides",
    "HDF5 cache": MODEL,
    "zarr cache": FOLDER / "zarr",
    "another tool's .h5": FOLDER / "foreign",
}
# A folder has files for each slide in these of its subfolders.
PARTS = ("features", "tissue", "outcomes", "scores", "heatmaps", "results")


def write_slides() -> None:
    ocelot = data_folder() / "ocelot"
    table = pd.read_csv(ocelot / "labels.csv").groupby("label").head(ORIGINALS // 2)
    table[["slide", "label"]].to_csv(FOLDER / "labels.csv", index=False)
    with atomic(INPUTS["slides"]) as folder:
        folder.mkdir()
        for name in table["slide"]:
            pixels = np.full((SIDE_PX + 256, SIDE_PX + 256, 3), 245, np.uint8)
            with Image.open(ocelot / "images" / f"{name}.jpg") as picture:
                pixels[128:-128, 128:-128] = picture.crop((0, 0, SIDE_PX, SIDE_PX))
            path = folder / f"{name}.tiff"
            scale = {"resolution": (1e4 / MPP, 1e4 / MPP), "resolutionunit": "CENTIMETER"}
            tifffile.imwrite(path, pixels, tile=(128, 128), compression="jpeg", **scale)
            os.utime(path, (0, 0))  # `predict` waits for a file that may still be arriving.


def write_encoder() -> None:
    """A tiny network of random weights, since encoding is not what is measured."""
    import safetensors.torch
    import timm
    import torch

    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=0, zero_init_last=False)
    scaling = {"mean": [0.5] * 3, "std": [0.25] * 3}
    with atomic(FOLDER / "encoder") as folder:
        folder.mkdir()
        safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
        config = {"architecture": "test_resnet", "pretrained_cfg": scaling}
        (folder / "config.json").write_text(json.dumps(config))


def write_foreign_features() -> None:
    with atomic(INPUTS["another tool's .h5"]) as folder:
        folder.mkdir()
        for slide, ours in find_features(MODEL).files.items():
            with h5py.File(folder / f"{slide}.h5", "w") as file:
                file["features"] = ours[:]
                file["coords"] = ours.layout().coords
                file["coords"].attrs["patch_size_level0"] = ours.layout().footprint_px


def make_originals() -> None:
    """The slides, a model, and features in each form. The last release writes what it can."""
    if INPUTS["another tool's .h5"].exists():
        return
    FOLDER.mkdir(parents=True, exist_ok=True)
    write_slides()
    write_encoder()
    slides = INPUTS["slides"]
    training = ("--labels", FOLDER / "labels.csv", "--folds", 3)
    timed(["run", slides, "--out", MODEL, *training, *TILING], released_source())
    as_zarr = ("--out", INPUTS["zarr cache"], "--format", "zarr")
    timed(["extract", slides, *as_zarr, *TILING], released_source())
    write_foreign_features()


def copy_slide(source: Path, target: Path, slide: str, name: str, content_id: str = "") -> None:
    """Give `target` the files that a slide has in `source`, under another name."""
    for part in (".", *PARTS):
        for suffix in (".tiff", ".h5", ".zarr", ".jpg", ".png", ".html", ".geojson", ".json"):
            path = source / part / f"{slide}{suffix}"
            copy = target / part / f"{name}{suffix}"
            if not path.exists():
                continue
            copy.parent.mkdir(parents=True, exist_ok=True)
            if suffix == ".json":
                text = path.read_text().replace(f'"{slide}"', f'"{name}"')
                text = text.replace(f"{slide}.tiff", f"{name}.tiff")
                if part == "scores":
                    stored = json.loads(text)
                    inputs = digest(stored["model_id"], name, [content_id])
                    text = text.replace(stored["inputs_digest"], inputs)
                copy.write_text(text)
            elif path.is_dir():
                shutil.copytree(path, copy)
            elif part in ("heatmaps", "scores", "tissue"):  # Copies would take gigabytes.
                copy.hardlink_to(path)
            else:
                shutil.copy2(path, copy)


@dataclass(frozen=True)
class Job:
    """One release's daily job on one kind of input, which lies in `home` with its result."""

    home: Path
    originals: Path
    source: Path

    @property
    def inputs(self) -> Path:
        return self.home / "inputs"

    @property
    def out(self) -> Path:
        return self.home / "out"

    def predict(self, inputs: Path, out: Path) -> Cost:
        return timed(["predict", MODEL, inputs, "--out", out, *ON_CPU], self.source)

    def again(self) -> Cost:
        return self.predict(self.inputs, self.out)

    def predict_and_export(self, inputs: Path, out: Path) -> Cost:
        first = self.predict(inputs, out)
        second = timed(["export", out, "--to", "json"], self.source)
        peak_mb = max(first.peak_mb, second.peak_mb)
        return Cost(first.cpu_s + second.cpu_s, first.clock_s + second.clock_s, peak_mb)

    def prepare(self, slides: int) -> None:
        ready = self.home / "ready"
        if ready.exists():
            return
        shutil.rmtree(self.home, ignore_errors=True)
        results = shutil.ignore_patterns("scores", "heatmaps", "model", "result.json")
        shutil.copytree(self.originals, self.inputs, ignore=results)
        self.predict_and_export(self.inputs, self.out)
        files = find_features(self.out if self.originals == INPUTS["slides"] else self.inputs).files
        names = list(files)
        for number in range(len(names), slides):
            slide = names[number % len(names)]
            name = f"copy{number:05d}"
            copy_slide(self.inputs, self.inputs, slide, name)
            copy_slide(self.out, self.out, slide, name, files[slide].content_id)
        time.sleep(SETTLED_IN_WHOLE_SECONDS_S)
        self.again()
        ready.touch()

    def one_new_slide(self) -> tuple[Cost, Cost]:
        """The cost of adding a slide and exporting the records, and that of the slide alone."""
        slide = min(self.originals.iterdir()).stem
        name = f"new{time.time_ns()}"
        alone = self.home / "alone"
        shutil.rmtree(alone, ignore_errors=True)
        for inputs in (self.inputs, alone / "inputs"):
            copy_slide(self.originals, inputs, slide, name)
        among_many = self.predict_and_export(self.inputs, self.out)
        return among_many, self.predict_and_export(alone / "inputs", alone / "out")


def row(work: str, before: Cost, now: Cost) -> Sequence[str]:
    return (
        work,
        f"{before.clock_s:.1f} / {before.cpu_s:.1f}",
        f"{now.clock_s:.1f} / {now.cpu_s:.1f}",
        f"{now.clock_s / before.clock_s:.2f} / {now.cpu_s / before.cpu_s:.2f}",
    )


def main(slides: int = SLIDES) -> None:
    make_originals()
    unchanged = []
    one_new = []
    alone = []
    for kind, originals in INPUTS.items():
        home = FOLDER / str(slides) / originals.name
        released = Job(home / "released", originals, released_source())
        current = Job(home / "current", originals, PROJECT)
        released.prepare(slides)
        current.prepare(slides)

        current.again()  # A kept folder may be from before the code last changed.
        before = released.again()
        unchanged.append(row(f"predict, {kind}", before, current.again()))
        (current.out / INDEX_FILE).unlink(missing_ok=True)
        unchanged.append(row(f"predict, {kind}, index deleted", before, current.again()))
        if kind == "slides":
            costs = [timed(["status", job.out], job.source) for job in (released, current)]
            unchanged.append(row("status", *costs))
            costs = [
                timed(["extract", job.inputs, "--out", job.out], job.source)
                for job in (released, current)
            ]
            unchanged.append(row("extract", *costs))
        if "cache" not in kind:
            before, _ = released.one_new_slide()
            now, by_itself = current.one_new_slide()
            one_new.append(row(kind, before, now))
            alone.append(row(kind, by_itself, now))

    against_release = ("release, clock / CPU s", "now", "ratio")
    print_table((f"Nothing new among {slides:,}", *against_release), unchanged)
    print_table(("One new slide, predicted and exported", *against_release), one_new)
    print_table(("The same", "alone, clock / CPU s", f"among {slides:,}", "ratio"), alone)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
