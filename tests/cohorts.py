"""Small cohorts of slides or of bags, and ways to look at an output folder."""

import csv
import hashlib

import h5py
import numpy as np
import pandas

import patchlight
from patchlight.cohort.labels import read_labels
from patchlight.settings import Settings
from patchlight.tasks.base import HeldOut
from patchlight.tasks.catalog import read_task
from tests.slides import scene, square, write_annotations, write_svs, write_tiff


def write_csv(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def by_slide(path):
    return {row["slide"]: row for row in read_csv(path)}


def write_slides(folder, count, first=0):
    """slides/, truth/ and labels.csv. Odd slides have a tumour; every other pair is an SVS."""
    rows = []
    for index in range(first, first + count):
        name, has_tumour = f"s{index:02d}", index % 2 == 1
        pixels = scene(tumour=has_tumour, seed=index)
        if index // 2 % 2:
            write_svs(folder / "slides" / f"{name}.svs", pixels)
        else:
            write_tiff(folder / "slides" / f"{name}.tiff", pixels)
        write_annotations(
            folder / "truth" / f"{name}.geojson", *[square(128, 128, 256)] * has_tumour
        )
        rows.append(
            {"slide": name, "patient": f"p{index}", "label": ("normal", "tumor")[has_tumour]}
        )
    write_csv(folder / "labels.csv", rows)
    return folder


def bag(label, seed, size=24, width=12):
    """Noise, of which the first four instances show the class unless that is 0."""
    features = np.random.default_rng(seed).normal(size=(size, width)).astype(np.float32)
    if label:
        features[:4, 3 * label - 3 : 3 * label] += 4
    return features


def write_bags(folder, count=24, classes=("normal", "tumor"), **columns):
    """bags/ of .npy files, and the rows of their table. `columns` are functions of the index."""
    (folder / "bags").mkdir(parents=True, exist_ok=True)
    rows = []
    for index in range(count):
        np.save(folder / "bags" / f"s{index:03d}.npy", bag(index % len(classes), index))
        row = {
            "slide": f"s{index:03d}",
            "patient": f"p{index}",
            "label": classes[index % len(classes)],
        }
        rows.append(row | {name: value(index) for name, value in columns.items()})
    write_csv(folder / "labels.csv", rows)
    return rows


def stored_features(folder):
    """Each slide's features and coordinates as bytes, read with h5py or zarr alone."""
    import zarr

    found = {}
    for path in sorted((folder / "features").glob("[!.]*")):
        group = zarr.open_group(path, mode="r") if path.is_dir() else h5py.File(path, locking=False)
        found[path.stem] = (group["features"][:].tobytes(), group["coords"][:].tobytes())
        if not path.is_dir():
            group.close()
    return found


def snapshot(folder):
    """Changes if any file is added, removed or written again."""
    return {
        str(path.relative_to(folder)): (
            path.stat().st_mtime_ns,
            hashlib.sha1(path.read_bytes()).digest(),
        )
        for path in folder.rglob("*")
        if path.is_file()
    }


def posed(columns, **settings):
    """The task and the truth of a table with these columns, and a slide for each row."""
    table, settings = (
        pandas.DataFrame({k: list(v) for k, v in columns.items()}),
        Settings(**{"folds": 2} | settings),
    )
    table["slide"] = slides = [f"s{index:03d}" for index in range(len(table))]
    labels = read_labels(table, slides, settings, need_labels=True)
    task = read_task(labels, slides, settings)
    return task, task.truth(labels, slides)


def task_for(classes, target="label", **settings):
    """The task of a table with a slide of each of these labels."""
    return posed({target: classes}, target=target, **settings)[0]


def calibrated(logits, labels, doubt=np.inf):
    """The calibration of a model whose training had as many of each class as these bags."""
    task = task_for("abcd"[: logits.shape[1]])
    return task.calibrate(HeldOut(logits, labels, len(labels), doubt), labels, 0.9)


def train(folder, out="out", labels="labels.csv", **settings):
    """A quick training on what `write_bags` wrote."""
    settings = {"folds": 3, "epochs": 8, "workers": 1, "device": "cpu"} | settings
    return patchlight.train(folder / "bags", labels=folder / labels, out=folder / out, **settings)


TASK_SETTINGS = {
    "survival": {"task": "survival", "target": "days", "event": "status"},
    "regression": {"task": "regression", "target": "score"},
    "ordinal": {"task": "ordinal", "target": "grade"},
    "multilabel": {"task": "multilabel", "target": ["ER", "TP53"]},
}
GEOMETRY = {"footprint_px": 32, "slide_mpp": 3.5}


def write_outcome_bags(folder, count=90, first=0):
    """bags/ of 6 x 6 patches, and a table with a target for every task.

    The more of a bag's first patches are lesion, the higher is each target but TP53, which shows in
    the last four. Every fifth patient was not tested for it.
    """
    (folder / "bags").mkdir(parents=True, exist_ok=True)
    rows = []
    for index in range(first, first + count):
        rng, lesion, is_mutant = np.random.default_rng(index), index * 5 % 19, index % 3 == 0
        features = rng.normal(size=(36, 12)).astype(np.float32)
        features[:lesion, :3] += 3
        features[-4:, 6:9] += 4 * is_mutant
        with h5py.File(folder / "bags" / f"s{index:03d}.h5", "w") as file:
            file["features"] = features
            file["coords"] = 32 * np.indices((6, 6)).reshape(2, -1).T
        death, lost = rng.exponential([3000 * np.exp(-lesion / 4), 2000])
        rows.append(
            {
                "slide": f"s{index:03d}",
                "patient": f"p{index}",
                "days": round(min(death, lost)),
                "status": int(death < lost),
                "score": round(100 + 10 * lesion + rng.normal(0, 10), 2),
                "grade": f"G{1 + lesion // 7}",
                "ER": int(lesion > 8),
                "TP53": int(is_mutant) if index % 5 else "",
                "age": rng.integers(40, 80),
                "site": "ab"[index % 2],
            }
        )
    write_csv(folder / "labels.csv", rows)
    return rows


def planted_bags(folder):
    """bags/ of 8 x 8 patches from 30 patients at three sites. Gives each slide's true shares.

    Each site shifts the features. Only C has folds, and only s06 and s07, of one patient, have ink.
    """
    (folder / "bags").mkdir(parents=True)
    kinds, rng = ["stroma", "fat", "tumour", "fold", "ink"], np.random.default_rng(0)
    rows, shares, shuffled = [], {}, rng.permutation(30) % 2
    for index in range(60):
        slide, patient = f"s{index:02d}", index // 2
        odds = np.array([3, 2, 2 * (patient % 2), 2 * (patient % 3 == 2), 0]) * rng.uniform(
            0.8, 1.2, 5
        )
        of_patch = rng.choice(5, 64, p=odds / odds.sum())
        of_patch[: 56 * (patient == 3)] = 4
        features = rng.normal(0, 0.4, (64, 32))
        features[:, :20] += 5 * np.eye(5).repeat(4, axis=1)[of_patch]
        features[:, 20:26] += 0.25 * np.eye(3).repeat(2, axis=1)[patient % 3]
        with h5py.File(folder / "bags" / f"{slide}.h5", "w") as file:
            file["features"], file.attrs["kinds"] = features.astype(np.float32), of_patch
            file["coords"] = 32 * np.indices((8, 8)).reshape(2, -1).T
            file["coords"].attrs["patch_size_level0"] = 32
        shares[slide] = np.bincount(of_patch, minlength=5) / 64
        rows.append(
            {
                "slide": slide,
                "patient": f"p{patient}",
                "label": ("normal", "tumor")[patient % 2],
                "site": "ABC"[patient % 3],
                "shuffled": "xy"[shuffled[patient]],
                "age": 40 + patient,
            }
        )
    write_csv(folder / "labels.csv", rows)
    return pandas.DataFrame.from_dict(shares, orient="index", columns=kinds)
