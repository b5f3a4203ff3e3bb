"""The physical size of imported patches, which follows from their pixels and the slides' scale."""

import h5py
import numpy as np
import pytest

import patchlight
from patchlight import InputError
from tests.cohorts import bag, write_csv

QUICK = {"folds": 2, "epochs": 1, "workers": 1}


def write_clam(folder, kinds, count=12, first=0):
    """Slides take turns through `kinds`, which are pairs of a scale and a patch's pixels."""
    rows = []
    for part in ("h5_files", "patches"):
        (folder / part).mkdir(parents=True)
    for index in range(first, first + count):
        mpp, side_px = kinds[index % len(kinds)]
        coords = side_px * np.indices((4, 6)).reshape(2, -1).T
        with h5py.File(folder / "h5_files" / f"s{index}.h5", "w") as file:
            file.update(features=bag(index % 2, index), coords=coords)
        with h5py.File(folder / "patches" / f"s{index}.h5", "w") as file:
            file["coords"] = coords
            file["coords"].attrs.update(patch_size=side_px, patch_level=0)
        label = ("normal", "tumor")[index % 2]
        rows.append({"slide": f"s{index}", "patient": f"p{index}", "label": label, "mpp": mpp})
    return write_csv(folder / "labels.csv", rows)


def test_mixed_sizes_are_refused_before_anything_is_written(tmp_path):
    labels = write_clam(tmp_path / "clam", [(0.5, 256), (0.25, 256)])
    with pytest.raises(InputError, match=r"64 µm in 6 slides.*128 µm in 6 slides"):
        patchlight.train(tmp_path / "clam", labels=labels, out=tmp_path / "out", **QUICK)
    assert not (tmp_path / "out").exists()


def test_scanners_may_differ_but_a_model_keeps_its_size(tmp_path):
    labels = write_clam(tmp_path / "clam", [(0.2456, 512), (0.2528, 512), (0.5, 256)])
    patchlight.train(tmp_path / "clam", labels=labels, out=tmp_path / "model", **QUICK)

    def predict(name, kind):
        table = write_clam(tmp_path / name, [kind], count=2, first=50)
        out = tmp_path / f"{name} out"
        return patchlight.predict(tmp_path / "model", tmp_path / name, labels=table, out=out)

    assert predict("alike", (0.2269, 512)).counts["done"] == 2
    with pytest.raises(InputError, match=r"patches of 128 µm.*64 µm in 2 slides"):
        predict("smaller", (0.25, 256))
