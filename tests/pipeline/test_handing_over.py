"""Patches and features for other programs, read with those programs' own loaders."""

import shutil

import h5py
import numpy as np
import pytest
import torch
import webdataset
from PIL import ImageCms

import patchlight
from patchlight import InputError
from patchlight.cli.app import execute
from patchlight.encoding.load import encoding_devices, load_encoder
from patchlight.features.cache import FeatureFile
from patchlight.tiling import Slide
from tests import slides
from tests.cohorts import snapshot, train, write_bags, write_csv


def read_tar(path):
    """The tar's keys, pixels and JSON records."""
    samples = list(webdataset.WebDataset(str(path), shardshuffle=False).decode("rgb8"))
    pixels = np.stack([sample["png"] for sample in samples])
    return [sample["__key__"] for sample in samples], pixels, [one["json"] for one in samples]


def corners(records):
    return [[record["x"], record["y"]] for record in records]


def swapped_profile():
    """An sRGB profile in which red and blue have changed places."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")


@pytest.mark.parametrize(
    "settings", [{}, {"colour": "icc", "stain": "macenko", "overlap": 0.5, "format": "zarr"}]
)
def test_tiles_are_what_the_encoder_was_given(tmp_path, tiny, settings):
    name = "TCGA-01.DX1.é"
    pixels = slides.scene(1024, 768, tumour=True)
    path = slides.write_tiff(tmp_path / f"{name}.tiff", pixels, iccprofile=swapped_profile())
    slides.cut_tile_short(path, 10)
    out = tmp_path / "out"
    patchlight.extract(path, out=out, **tiny, **settings)
    assert patchlight.export(out, to="tiles").counts["done"] == 1
    keys, tiles, records = read_tar(out / "tiles" / f"{name}.tar")

    file = FeatureFile.open(next((out / "features").iterdir()))
    assert file.info.damaged_patches
    assert corners(records) == file.layout().coords.tolist()
    assert len(set(keys)) == len(keys)
    assert records[0]["slide"] == name
    assert (records[0]["footprint_px"], records[0]["mpp"]) == (64, 1.0)
    assert records[0]["stain"] == settings.get("stain", "none")
    # A change of one grey level in one pixel would change these features.
    (device,) = encoding_devices("cpu", "auto")
    encoder = load_encoder(tiny["encoder"], 32, device, 1, "auto", None)
    assert np.abs(np.vstack(list(encoder.encode([tiles]))) - file[:]).max() < 1e-6

    # Without the features, the slide is tiled again, with the same result.
    shutil.rmtree(out / "features")
    shutil.rmtree(out / "tiles")
    patchlight.export(out, to="tiles")
    _, again, records_again = read_tar(out / "tiles" / f"{name}.tar")
    assert np.array_equal(again, tiles)
    assert records_again == records


def test_a_tile_folder_gives_each_slide_its_own_grid_and_accounts_for_the_others(tmp_path, capsys):
    for name in ("a", "b"):
        slides.write_tiff(tmp_path / "slides" / f"{name}.tiff", slides.scene())
    slides.write_tiff(tmp_path / "slides" / "blank.tiff", np.full((256, 256, 3), 243, np.uint8))
    out = tmp_path / "out"
    patchlight.tile(tmp_path / "slides", out=out, patch_size=100, workers=1)
    patchlight.tile(tmp_path / "slides" / "b.tiff", out=out, min_tissue=0.9, workers=1)
    assert execute(["export", str(out), "--to", "tiles"]) == 0
    assert "3 slides: 2 done, 1 with no tissue" in capsys.readouterr().out
    for name, least in (("a", 0.25), ("b", 0.9)):
        _, tiles, records = read_tar(out / "tiles" / f"{name}.tar")
        with Slide(tmp_path / "slides" / f"{name}.tiff") as slide:
            grid = slide.tissue_grid(size_px=100, min_tissue=least)
            assert np.array_equal(tiles, np.concatenate(list(slide.patches(grid))))
        assert corners(records) == grid.coords.tolist()
    with pytest.raises(InputError, match="'patchlight extract' first"):
        patchlight.export(out, to="pt")
    with pytest.raises(InputError, match="holds no predictions"):
        patchlight.export(out, to=["tiles", "png"])
    with pytest.raises(InputError, match="is no output folder"):
        patchlight.export(tmp_path / "slides", to="tiles")

    # A second export writes only what is damaged, and drops a slide that was excluded since.
    before = snapshot(out / "tiles")
    patchlight.export(out, to="tiles")
    assert snapshot(out / "tiles") == before
    whole = (out / "tiles" / "a.tar").read_bytes()
    middle = len(whole) // 2
    (out / "tiles" / "a.tar").write_bytes(whole[:middle] + bytes(2048) + whole[middle + 2048 :])
    patchlight.export(out, to="tiles")
    assert (out / "tiles" / "a.tar").read_bytes() == whole
    (out / "tiles" / "a.tar").write_bytes(whole[:middle])
    table = write_csv(tmp_path / "labels.csv", [{"slide": "b", "exclude": "yes"}])
    patchlight.tile(tmp_path / "slides" / "b.tiff", labels=table, out=out, workers=1)
    assert patchlight.export(out, to="tiles").counts["excluded"] == 1
    assert [path.read_bytes() for path in (out / "tiles").iterdir()] == [whole]


def test_tiles_keep_to_the_roi_and_a_changed_roi_or_a_moved_slide_is_named(tmp_path):
    path = slides.write_tiff(tmp_path / "slides" / "a.tiff", slides.scene())
    slides.write_annotations(tmp_path / "roi" / "a.geojson", slides.square(128, 128, 256))
    out = tmp_path / "out"
    patchlight.tile(path, out=out, roi=tmp_path / "roi", patch_size=128, workers=1)
    moved = (tmp_path / "slides").rename(tmp_path / "moved")
    assert "--slide-folder" in patchlight.export(out, to="tiles").failed["a"]
    assert not patchlight.export(out, to="tiles", slide_folder=moved).failed
    _, _, records = read_tar(out / "tiles" / "a.tar")
    assert corners(records) == [[128, 128], [256, 128], [128, 256], [256, 256]]
    slides.write_annotations(tmp_path / "roi" / "a.geojson", slides.square(128, 128, 128))
    reason = patchlight.export(out, to="tiles", slide_folder=moved).failed["a"]
    assert "Run 'patchlight tile' again" in reason


def test_clam_and_torchmil_read_the_features_of_a_result(trained, tmp_path):
    from torchmil.datasets import TridentWSIDataset

    # This folder has no features of its own.
    out = tmp_path / "out"
    patchlight.predict(trained, trained / "features", out=out, heatmaps="none", device="cpu")
    result = patchlight.export(out, to=["pt", "trident", "tiles"], slides=["s01", "s02"])
    assert (result.counts["done"], result.failed) == (2, {})
    bag = patchlight.read_features(trained, "s01")
    tensor = torch.load(out / "pt_files" / "s01.pt", weights_only=True)
    assert tensor.dtype == torch.float32
    assert np.array_equal(tensor, bag.features)
    assert corners(read_tar(out / "tiles" / "s01.tar")[2]) == bag.coords.tolist()

    labels = write_csv(tmp_path / "y.csv", [{"slide": "s01", "y": 1}, {"slide": "s02", "y": 0}])
    dataset = TridentWSIDataset(
        f"{out}/trident/",
        str(labels),
        "patchlight",
        bag_keys=["X", "Y", "coords", "adj"],
        patch_size=bag.footprint_px,
        wsi_name_col="slide",
        wsi_label_col="y",
    )
    assert dataset.get_bag_names() == ["s01", "s02"]
    item = dataset[0]
    assert np.array_equal(item["X"], bag.features)
    assert np.array_equal(item["coords"], bag.coords // 64)
    assert item["Y"].tolist() == [1]
    assert (item["adj"].to_dense() > 0).sum(axis=1).max() == 8
    assert not any(path.is_symlink() for path in out.rglob("*"))
    with h5py.File(out / "trident" / "patches" / "s01_patches.h5") as file:
        assert file["coords"].attrs["patch_size_level0"] == 64
    assert np.array_equal(patchlight.read_features(out, "s01").features, bag.features)


def test_damaged_features_are_not_handed_over(trained_copy):
    with h5py.File(trained_copy / "features" / "s01.h5", "r+") as file:
        file["features"][0, 0] += 1
    (trained_copy / "features" / "s02.h5").unlink()
    result = patchlight.export(trained_copy, to=["pt", "table"], slides=["s01", "s02", "s03"])
    assert "has changed since it was written" in result.failed["s01"]
    assert "are missing" in result.failed["s02"]
    assert [path.name for path in (trained_copy / "pt_files").iterdir()] == ["s03.pt"]


def test_another_tools_features_give_tensors_but_no_tiles(tmp_path):
    write_bags(tmp_path, 6)
    out = train(tmp_path, epochs=1).folder
    assert patchlight.export(out, to="pt").counts["done"] == 6
    tensor = torch.load(out / "pt_files" / "s001.pt", weights_only=True)
    assert np.array_equal(tensor, np.load(tmp_path / "bags" / "s001.npy"))
    assert "'patchlight tile'" in patchlight.export(out, to="tiles").failed["s001"]
    assert "--to pt" in patchlight.export(out, to="trident").failed["s001"]
