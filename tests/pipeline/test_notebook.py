"""Results as DataFrames, figures and AnnData, and the example notebook."""

import dataclasses
import inspect
import pickle
import shutil
import sys
from pathlib import Path

import anndata
import h5py
import nbformat
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from nbclient import NotebookClient

import patchlight
from patchlight import InputError
from tests import slides
from tests.cohorts import TASK_SETTINGS, train, write_bags, write_outcome_bags


def test_ids_and_classes_stay_text_and_the_rest_are_numbers(tmp_path):
    write_bags(tmp_path, 12, ("01", "02"), patient=lambda i: f"{i:03d}" if i else "=1+1")
    result = train(tmp_path, epochs=1)
    frame = result.predictions
    assert (
        frame.patient[:3].tolist()
        == result.patients.patient[[11, 0, 1]].tolist()
        == ["=1+1", "001", "002"]
    )
    assert set(frame.label) == {"01", "02"} >= set(frame.prediction)
    assert frame.p_01.tolist() == pd.read_csv(tmp_path / "out" / "predictions.csv").p_01.tolist()
    assert result.patients.slides.sum() == 12


def test_a_regressions_predictions_are_numbers(tmp_path):
    write_outcome_bags(tmp_path, 24)
    frame = train(tmp_path, epochs=1, **TASK_SETTINGS["regression"]).predictions
    assert (frame.prediction - frame.label).abs().max() < 300
    assert frame.unlike_training.dtype.kind in "bf"


def test_flags_are_booleans(predicted):
    frame = patchlight.status(predicted).predictions
    assert len(frame[~frame.in_training]) == 4


def test_a_result_is_short_to_print_and_still_a_plain_record(trained, tmp_path):
    result = patchlight.status(trained)
    assert "12 done" in repr(result)
    assert len(repr(result)) < 150 + len(str(trained))
    assert (
        list(dataclasses.asdict(result))
        == list(vars(result))
        == ["folder", "counts", "failed", "metrics", "notes"]
    )
    assert pickle.loads(pickle.dumps(result)) == result
    empty = dataclasses.replace(result, folder=tmp_path)
    assert "counts" in dict(inspect.getmembers(empty))
    with pytest.raises(InputError, match=r"has no predictions\.csv"):
        _ = empty.predictions


@pytest.mark.parametrize("suffix", [".h5", ".pt"])
def test_a_bare_file_gives_its_coordinates(tmp_path, suffix):
    arrays = {
        "features": np.ones((3, 4), np.float32),
        "coords": np.array([[0, 0], [256, 0], [0, 512]]),
    }
    if suffix == ".pt":
        import torch

        torch.save({name: torch.tensor(array) for name, array in arrays.items()}, tmp_path / "a.pt")
    else:
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file.update(arrays)
    bag = patchlight.read_features(tmp_path / f"a{suffix}")
    assert (bag.coords.tolist(), bag.footprint_px) == (arrays["coords"].tolist(), None)
    sized = patchlight.to_anndata(tmp_path, footprint_px=256)
    assert sized.obsm["spatial"].tolist() == (arrays["coords"] + 128).tolist()


def test_microns_are_never_given_as_pixels(tmp_path, caplog):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({"feats": np.ones((2, 4)), "coords": np.array([[0.0, 0], [256, 0]])})
        file.attrs.update(unit="um", tile_size=256)
    assert patchlight.read_features(tmp_path / "a.h5").coords is None
    assert "slide_mpp=" in caplog.text
    bag = patchlight.read_features(tmp_path / "a.h5", slide_mpp=0.5)
    assert (bag.coords.tolist(), bag.footprint_px) == ([[0, 0], [512, 0]], 512)
    assert "spatial" not in patchlight.to_anndata(tmp_path).obsm


def test_anndata_holds_features_scores_and_positions_as_scanpy_reads_them(trained, tmp_path):
    import scanpy

    patchlight.to_anndata(trained, ["s01", "s02"]).write_h5ad(tmp_path / "a.h5ad")
    data = anndata.read_h5ad(tmp_path / "a.h5ad")
    one, bag = data[data.obs.slide == "s01"].copy(), patchlight.read_features(trained, "s01")
    assert data.obs_names.is_unique
    assert np.array_equal(one.X, bag.features)
    assert np.array_equal(one.obs.p_tumor, patchlight.read_scores(trained, "s01")["p_tumor"])
    assert np.array_equal(one.obsm["spatial"], bag.coords + 32)
    axes = Figure().add_subplot()
    with pytest.warns(FutureWarning, match="squidpy"):
        scanpy.pl.spatial(one, library_id="s01", color="p_tumor", ax=axes, show=False)
    assert (
        axes.images[0].get_array().shape[1]
        == 768 * data.uns["spatial"]["s01"]["scalefactors"]["tissue_hires_scalef"]
    )


def test_the_picture_of_a_slide_with_bounds_lies_under_its_patches(tmp_path, tiny):
    slides.write_scn(tmp_path / "a.scn", slides.scene(tumour=True), (3000, 5000))
    patchlight.extract(tmp_path / "a.scn", out=tmp_path / "out", **tiny)
    data = patchlight.to_anndata(tmp_path / "out", "a")
    spatial = data.uns["spatial"]["a"]
    x, y = (np.array([3256, 5256]) * spatial["scalefactors"]["tissue_hires_scalef"]).astype(int)
    tumour = spatial["images"]["hires"][y - 20 : y + 20, x - 20 : x + 20].mean(axis=(0, 1))
    assert np.abs(tumour - slides.scene(tumour=True)[200:312, 200:312].mean(axis=(0, 1))).max() < 8
    assert (data.obsm["spatial"].min(axis=0) > (3000, 5000)).all()


def test_without_anndata_the_extra_is_named(trained, monkeypatch):
    monkeypatch.setitem(sys.modules, "anndata", None)
    with pytest.raises(InputError, match="extra 'notebook'"):
        patchlight.to_anndata(trained)


def test_the_example_notebook_runs(trained, cohort, tmp_path):
    shutil.copytree(trained, tmp_path / "patchlight-demo")
    shutil.copytree(cohort, tmp_path / "patchlight-demo" / "synthetic")
    notebook = nbformat.read(Path(__file__).parents[2] / "examples" / "cohort.ipynb", 4)
    nbformat.validate(notebook)
    NotebookClient(notebook, timeout=300).execute(cwd=tmp_path)
    shown = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())
    ]
    assert sum("image/png" in data for data in shown) == 3
    assert sum("text/html" in data for data in shown) >= 3
