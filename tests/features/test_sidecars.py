"""LazySlide's and slide2vec's folders, written as those packages write them, and unread layouts."""

import json
import shutil

import numpy as np
import pandas
import pytest
import shapely
import torch
import zarr

import patchlight
from patchlight import InputError
from patchlight.features.feature_set import find_features
from patchlight.features.geometry import features_behind, located_features
from patchlight.settings import Settings
from tests.cohorts import bag, write_csv

FEATURES = bag(1, 0, size=6)
COORDS = 128 * np.indices((2, 3)).reshape(2, -1).T


def lazyslide(folder, name="a", features=FEATURES, encoder="uni", zarr_format=3):
    """A store whose table has the tiles in reverse order. It has no shapes yet."""
    store = zarr.open_group(folder / f"{name}.zarr", mode="a", zarr_format=zarr_format)
    store.attrs["slide_properties"] = {"shape": [512, 768], "mpp": 0.25}
    table = store.require_group("tables").create_group(f"{encoder}_tiles")
    table.attrs["region"] = "tiles"
    table.create_array("X", data=features, chunks=(4, 12))
    table.create_group("obs").create_array("tile_id", data=10 + np.arange(len(features))[::-1])
    return folder / f"{name}.zarr"


def slide2vec(folder, suffix, subfolder=""):
    features, tiles = folder / "tile_embeddings" / subfolder, folder / "tiles" / subfolder
    for place in (features, tiles, folder / "slide_embeddings"):
        place.mkdir(parents=True)
    if suffix == ".pt":
        torch.save(torch.tensor(FEATURES), features / "a.1.pt")
    else:
        np.savez_compressed(features / "a.1.npz", features=FEATURES, tile_index=np.arange(6))
    torch.save(torch.zeros(5), folder / "slide_embeddings" / "a.1.pt")
    about = {"encoder_name": "uni", "tile_size_lv0": 128, "coordinates_npz_path": "moved.npz"}
    (features / "a.1.meta.json").write_text(json.dumps(about))
    np.savez(tiles / "a.1.coordinates.npz", x=COORDS[:, 0], y=COORDS[:, 1])
    slide = {"dimensions": [768, 512], "base_spacing_um": 0.25}
    (tiles / "a.1.coordinates.meta.json").write_text(json.dumps({"slide": slide}))


def only_file(source):
    (file,) = located_features(find_features(source), None, Settings()).files.values()
    return file


def assert_placed(file, coords):
    assert np.array_equal(file[:], FEATURES)
    assert (file.layout().coords.tolist(), file.layout().footprint_px) == (coords.tolist(), 128)
    assert (file.origin.encoder, file.side_um, file.why_no_layout) == ("uni", 32, None)
    assert file.overview().bounds == (0, 0, 768, 512)


@pytest.mark.parametrize(("suffix", "subfolder"), [(".pt", ""), (".npz", ""), (".pt", "tumor")])
def test_slide2vecs_features_are_placed_by_its_tiles(tmp_path, suffix, subfolder):
    slide2vec(tmp_path, suffix, subfolder)
    assert list(find_features(tmp_path).files) == ["a.1"]
    assert_placed(only_file(tmp_path), COORDS)
    assert_placed(only_file(tmp_path / "tile_embeddings"), COORDS)
    shutil.rmtree(tmp_path / "tiles")
    assert "tiles/ beside" in only_file(tmp_path).why_no_layout


def test_slide2vecs_first_layout(tmp_path):
    for name in ("features", "coordinates"):
        (tmp_path / name).mkdir()
    torch.save(torch.tensor(FEATURES), tmp_path / "features" / "a.pt")
    tiles = np.rec.fromarrays([*COORDS.T, np.full(6, 128)], names="x,y,tile_size_lv0")
    np.save(tmp_path / "coordinates" / "a.npy", tiles)
    layout = only_file(tmp_path).layout()
    assert (layout.coords.tolist(), layout.footprint_px) == (COORDS.tolist(), 128)


def test_lazyslides_features_are_placed_by_their_tiles_ids(tmp_path):
    pytest.importorskip("pyarrow")
    shapes = lazyslide(tmp_path) / "shapes" / "tiles"
    shapes.mkdir(parents=True)
    boxes = shapely.to_wkb(shapely.box(*COORDS.T, *(COORDS + 128).T))
    tiles = pandas.DataFrame({"tile_id": 10 + np.arange(6), "geometry": boxes})
    tiles.to_parquet(shapes / "shapes.parquet")
    assert_placed(only_file(tmp_path), COORDS[::-1])


def test_one_of_lazyslides_encoders_is_trained_on_and_found_again(tmp_path):
    rows = []
    for index in range(8):
        for encoder, width in (("uni", 12), ("conch", 8)):
            features = bag(index % 2, index, width=width)
            lazyslide(tmp_path / "stores", f"s{index}", features, encoder, 2 + index % 2)
        rows.append({"slide": f"s{index}", "label": "ab"[index % 2]})
    options = {"labels": write_csv(tmp_path / "labels.csv", rows), "out": tmp_path / "out"}
    with pytest.raises(InputError, match=r"conch_tiles, uni_tiles.*\*\.zarr.tables.conch_tiles"):
        patchlight.train(tmp_path / "stores", **options)
    chosen = tmp_path / "stores" / "*.zarr" / "tables" / "conch_tiles"
    patchlight.train(chosen, folds=2, epochs=1, workers=1, device="cpu", **options)
    files = features_behind(tmp_path / "out").files
    assert np.array_equal(files["s3"][np.array([1, 5])], bag(1, 3, width=8)[[1, 5]])
    assert len({file.content_id for file in files.values()}) == 8
    assert patchlight.predict(tmp_path / "out", chosen, out=tmp_path / "new").counts["done"] == 8


def test_a_store_that_was_copied_in_part_fails(tmp_path):
    (lazyslide(tmp_path) / "tables" / "uni_tiles" / "X" / "c" / "1" / "0").unlink()
    assert "lacks some of its features" in find_features(tmp_path).outcomes["a"].reason


def test_tiatoolboxs_and_dsmils_layouts_are_named(tmp_path):
    np.savetxt(tmp_path / "a.csv", FEATURES[:, :5], delimiter=",", header="0,1,2,3,4", comments="")
    with pytest.raises(InputError, match="DSMIL's layout"):
        find_features(tmp_path)
    np.save(tmp_path / "0.features.0.npy", FEATURES)
    np.save(tmp_path / "0.position.npy", np.c_[COORDS, COORDS + 128])
    with pytest.raises(InputError, match="TIAToolbox's layout"):
        find_features(tmp_path)
