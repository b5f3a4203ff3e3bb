"""Other tools' folders, written here as their documentation describes them."""

import os
import shutil

import h5py
import numpy as np
import pytest
import torch

import patchlight
from patchlight import InputError
from patchlight.features.cache import FeatureFile
from patchlight.features.feature_set import find_features
from patchlight.heatmaps.scores import PatchScores
from tests.cohorts import by_slide, train, write_bags


def write_h5(path, attrs=(), **datasets):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.attrs.update(attrs)
        for name, (array, attributes) in datasets.items():
            file.create_dataset(
                name, data=array, chunks=(1, array.shape[-1])[-array.ndim :]
            ).attrs.update(attributes)


def trident(folder, name, features, coords, encoder="uni_v1"):
    job = folder / "10x_32px_0px_overlap"
    facts = {"patch_size": 32, "patch_size_level0": 64.0}
    facts |= {"target_magnification": 10, "level0_width": 768, "level0_height": 512}
    write_h5(job / "patches" / f"{name}_patches.h5", coords=(coords, facts))
    write_h5(
        job / f"features_{encoder}" / f"{name}.h5",
        features=(features, {"encoder": encoder}),
        coords=(coords, facts),
    )
    write_h5(job / "slide_features_titan" / f"{name}.h5", features=(features[0], {}))
    (folder / f"{name}.jpg").touch()


def clam_h5(folder, name, features, coords):
    write_h5(
        folder / "h5_files" / f"{name}.h5",
        features=(features, {}),
        coords=(coords.astype(np.int32), {}),
    )


def clam_pt(folder, name, features, coords):
    (folder / "pt_files").mkdir(parents=True, exist_ok=True)
    torch.save(torch.tensor(features), folder / "pt_files" / f"{name}.pt")


def clam(folder, name, features, coords):
    clam_h5(folder, name, features, coords)
    clam_pt(folder, name, features, coords)
    facts = {"patch_size": 16, "patch_level": 1, "downsample": [4.0, 4.0]}
    write_h5(folder / "patches" / f"{name}.h5", coords=(coords, facts))


def stamp(folder, name, features, coords):
    facts = {"extractor": "uni", "unit": "um", "tile_size_um": 32.0, "feat_type": "tile"}
    arrays = {
        "feats": (features.astype(np.float16), {}),
        "coords": (coords.astype(np.float32) / 2, {}),
    }
    write_h5(folder / "uni-1a2b3c4d" / "site" / f"{name}.h5", facts, **arrays)


def convert(source, write, folder):
    for path in (source / "features").iterdir():
        file = FeatureFile.open(path)
        write(folder, path.stem, file[:], file.layout().coords)
    return folder


@pytest.mark.parametrize(
    ("write", "needed"),
    [
        (trident, {}),
        (clam, {}),
        (stamp, {"slide_mpp": 0.5}),
        (clam_h5, {"footprint_px": 64}),
        (clam_pt, None),
    ],
)
def test_each_tools_folder_predicts_alike_and_is_drawn_in_place(
    trained, predicted, tmp_path, caplog, write, needed
):
    folder = convert(predicted, write, tmp_path / "theirs")
    out = tmp_path / "out"
    if write in (trident, stamp):
        with pytest.raises(InputError, match="its encoder is"):
            patchlight.predict(trained, folder, out=out)
        for path in folder.rglob("*.h5"):
            with h5py.File(path, "r+") as file:
                file.attrs.pop("extractor", None)
                file.get("features", file).attrs.pop("encoder", None)
    assert patchlight.predict(trained, folder, out=out).counts["done"] == 4
    found, expected = (
        float(by_slide(folder / "predictions.csv")["s21"]["p_tumor"]) for folder in (out, predicted)
    )
    assert found == pytest.approx(expected, abs=2e-3)
    assert (out / "heatmaps").exists() == (needed == {})
    if needed is None:
        assert "no coordinates" in caplog.text
        return
    assert all(f"--{name.replace('_', '-')}" in caplog.text for name in needed)
    patchlight.predict(trained, folder, out=out, **needed)
    theirs, ours = (PatchScores.load(folder / "scores" / "s21.h5") for folder in (out, predicted))
    assert (theirs.footprint_px, theirs.coords.tolist()) == (64, ours.coords.tolist())


def test_training_on_stamps_features_with_the_slides_at_hand(trained, cohort, predicted, tmp_path):
    folder = convert(trained, stamp, tmp_path / "theirs")
    out = tmp_path / "out"
    patchlight.train(
        folder,
        labels=cohort / "labels.csv",
        out=out,
        folds=3,
        epochs=1,
        slide_folder=cohort / "slides",
    )
    theirs, ours = (PatchScores.load(folder / "scores" / "s01.h5") for folder in (out, trained))
    assert np.abs(theirs.overview.pixels.astype(int) - ours.overview.pixels).mean() < 1
    with pytest.raises(InputError, match="another tool"):
        patchlight.predict(out, cohort / "slides", out=tmp_path / "new")


def test_two_encoders_of_one_width_are_not_mixed(tmp_path):
    arrays = np.ones((3, 4), np.float32), np.zeros((3, 2), np.int64)
    trident(tmp_path, "a", *arrays)
    trident(tmp_path, "b", *arrays, encoder="gigapath")
    with pytest.raises(InputError, match="encoder is"):
        find_features(tmp_path).origin()
    trident(tmp_path, "a", *arrays, encoder="gigapath")
    with pytest.raises(InputError, match="one encoder's features"):
        find_features(tmp_path)


FEATURES = np.arange(60, dtype=np.float32).reshape(15, 4)
COORDS = 64 * np.indices((3, 5)).reshape(2, -1).T
SAVED = {
    "batch axis.h5": lambda path: write_h5_plainly(
        path, features=FEATURES[None], coords=COORDS[None]
    ),
    "batch axis.npy": lambda path: np.save(path, FEATURES[None]),
    "batch axis.pt": lambda path: torch.save(torch.tensor(FEATURES[None]), path),
    "numpy, as TRIDENT's.pt": lambda path: torch.save(FEATURES, path),
    "dict.pt": lambda path: torch.save(
        {"features": torch.tensor(FEATURES), "coords": COORDS}, path
    ),
    "one-row chunks.h5": lambda path: write_h5(path, features=(FEATURES, {})),
    "big-endian.h5": lambda path: write_h5(path, features=(FEATURES.astype(">f8"), {})),
    "compressed.h5": lambda path: write_h5_plainly(path, "gzip", features=FEATURES),
}


def write_h5_plainly(path, compression=None, **arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, compression=compression)


@pytest.mark.parametrize("name", SAVED)
def test_features_read_the_same_however_they_were_saved(name, tmp_path):
    SAVED[name](tmp_path / name)
    (file,) = find_features(tmp_path).files.values()
    for rows in (slice(None), slice(4, 9), np.array([0, 3, 4, 14])):
        assert np.array_equal(file[rows], FEATURES[rows])


def test_rows_that_were_appended_in_turns_are_found(tmp_path):
    """TRIDENT grows its arrays batch by batch, so their chunks lie among each other."""
    features = np.random.default_rng(0).normal(size=(900, 16)).astype(np.float32)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, width in (("features", 16), ("coords", 2)):
            file.create_dataset(name, (0, width), "f4", maxshape=(None, width), chunks=(1, width))
        for end in range(30, 901, 30):
            for array in file.values():
                array.resize(end, axis=0)
                array[-30:] = features[end - 30 : end, : array.shape[1]]
            file.flush()
    rows = np.arange(0, 900, 7)
    assert np.array_equal(find_features(tmp_path).files["a"][rows], features[rows])


def test_an_empty_file_is_a_slide_without_tissue_and_an_odd_one_says_its_shape(tmp_path):
    write_h5_plainly(tmp_path / "empty.h5", features=np.empty(0), coords=np.empty((0, 2)))
    write_h5_plainly(tmp_path / "odd.h5", features=np.ones((2, 3, 4)))
    outcomes = find_features(tmp_path).outcomes
    assert outcomes["empty"].status == "no_tissue"
    assert "(2, 3, 4)" in outcomes["odd"].reason


def test_one_vector_for_a_slide_trains_and_is_not_mixed_with_patches(tmp_path, caplog):
    write_bags(tmp_path)
    patches = shutil.copytree(tmp_path / "bags", tmp_path / "patches")
    for path in (tmp_path / "bags").iterdir():
        write_h5_plainly(path.with_suffix(".h5"), features=np.load(path)[0])
        path.unlink()
    assert train(tmp_path).metrics["slide"]["auroc"] > 0.9
    assert "one vector for a whole slide" in caplog.text
    with pytest.raises(InputError, match="for each slide"):
        patchlight.predict(tmp_path / "out", patches, out=tmp_path / "new")


def test_tridents_patch_size_is_compared(trained, predicted, tmp_path):
    folder = convert(predicted, trident, tmp_path / "theirs")
    for path in folder.rglob("features_*/*.h5"):
        with h5py.File(path, "r+") as file:
            del file["features"].attrs["encoder"]
            file["coords"].attrs.update(patch_size=64, patch_size_level0=128)
    with pytest.raises(InputError, match=r"patch.size is 32"):
        patchlight.predict(trained, folder, out=tmp_path / "out")


def test_nothing_is_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(Trap(), tmp_path / "a.pt")
    np.save(tmp_path / "b.npy", np.array([[Trap()]]))
    assert [outcome.status for outcome in find_features(tmp_path).outcomes.values()] == [
        "failed"
    ] * 2
    assert not (tmp_path / "ran").exists()


def test_real_files(data, tmp_path):
    found = find_features(data / "features")
    assert "no single array of features" in found.outcomes["clam-patches"].reason
    (file,) = found.files.values()
    assert file[:].shape == (777, 512)
    assert "--footprint-px" in file.why_no_layout

    (tmp_path / "patches").mkdir()
    with h5py.File(
        shutil.copy(data / "features" / "clam-patches.h5", tmp_path / "patches" / "a.h5")
    ) as patches:
        clam_h5(tmp_path, "a", np.ones((len(patches["coords"]), 2)), patches["coords"][:])
    assert find_features(tmp_path / "h5_files").files["a"].layout().footprint_px == 512
