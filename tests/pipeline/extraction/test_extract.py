import re
import shutil

import h5py
import numpy as np
import psutil
import pytest

import patchlight
from patchlight import InputError
from patchlight.features.cache import FeatureFile, write_features
from tests import slides
from tests.cohorts import by_slide, snapshot, stored_features, write_csv
from tests.slides import scene, square, write_annotations, write_tiff
from tests.tiling.test_formats import swapped_profile


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, tiny):
    """One slide of each fate, and their output folder."""
    folder = tmp_path_factory.mktemp("mixed") / "in a folder"
    write_tiff(folder / "S 12 #3 é.tiff", scene(), iccprofile=swapped_profile())
    write_tiff(folder / "blank.tiff", np.full((300, 300, 3), 243, np.uint8))
    write_tiff(folder / "unscaled.tiff", scene(seed=1), mpp=None)
    write_tiff(folder / "left out.tiff", scene(seed=2))
    write_tiff(folder / "coarse.tiff", scene(seed=3), mpp=None)
    (folder / "garbage.svs").write_text("<html>")
    slides.cut_tile_short(write_tiff(folder / "scratched.tiff", scene(seed=4), downsamples=(1,)), 8)
    for tile in (7, 8, 9, 10):
        slides.cut_tile_short(
            folder / "ruined.tiff"
            if tile > 7
            else write_tiff(folder / "ruined.tiff", scene(seed=5)),
            tile,
        )
    slides.write_scn(folder / "bounded.scn", slides.texture(640, 384), (3000, 5000))
    rows = [
        {"slide": "left out", "mpp": "", "exclude": "yes"},
        {"slide": "coarse", "mpp": "20", "exclude": ""},
    ]
    labels = write_csv(folder.parent / "labels.csv", rows)
    return folder, patchlight.extract(folder, labels=labels, out=folder.parent / "out", **tiny)


def test_every_file_ends_with_a_status_and_one_bad_slide_stops_no_other(mixed):
    _, result = mixed
    rows = by_slide(result.folder / "slides.csv")
    expected = {
        "S 12 #3 é": ("done", ""),
        "bounded": ("done", ""),
        "scratched": ("done", "4 patches lie on damaged tiles"),
        "blank": ("no_tissue", "tissue/blank.jpg"),
        "left out": ("excluded", "table"),
        "unscaled": ("failed", "--slide-mpp"),
        "coarse": ("failed", "enlarged"),
        "garbage": ("failed", "like no slide"),
        "ruined": ("failed", "limit"),
    }
    assert {name: row["status"] for name, row in rows.items()} == {
        n: s for n, (s, _) in expected.items()
    }
    assert all(text in rows[name]["reason"] for name, (_, text) in expected.items())
    assert set(stored_features(result.folder)) == {"S 12 #3 é", "bounded", "scratched"}
    assert (result.folder / "tissue" / "blank.jpg").is_file()
    assert patchlight.status(result.folder).counts == result.counts


def test_a_feature_file_holds_its_geometry_and_lists_damaged_patches(mixed):
    with h5py.File(mixed[1].folder / "features" / "scratched.h5") as file:
        assert (file["features"].dtype, file["coords"].dtype) == (np.float32, np.int64)
        assert file["coords"].attrs["patch_size_level0"] == 64
        lost = file["damaged_coords"][:].tolist()
        assert lost == [[256, 128], [320, 128], [256, 192], [320, 192]]
        assert not any(corner in lost for corner in file["coords"][:].tolist())


def test_coordinates_are_on_the_whole_canvas_and_reach_the_far_edge_of_the_bounds(mixed):
    coords = FeatureFile.open(mixed[1].folder / "features" / "bounded.h5").layout().coords
    assert (coords.min(axis=0).tolist(), (coords.max(axis=0) + 64).tolist()) == (
        [3000, 5000],
        [3640, 5384],
    )


def test_a_zarr_store_has_as_few_files_for_a_large_slide_as_for_a_small_one(mixed, tmp_path):
    info = FeatureFile.open(mixed[1].folder / "features" / "bounded.h5").info
    for patches in (1, 50_000):
        path = tmp_path / f"{patches}.zarr"
        shapes = {"features": (patches, 4), "coords": (patches, 2), "overview": (100,)}
        write_features(path, {name: np.ones(shape) for name, shape in shapes.items()}, info)
        assert sum(one.is_file() for one in path.rglob("*")) == 7


def test_a_second_run_does_only_what_failed_even_after_both_folders_move(mixed, tmp_path, caplog):
    source = shutil.copytree(mixed[0], tmp_path / "slides")
    out = shutil.copytree(mixed[1].folder, tmp_path / "out")
    before = snapshot(out / "features")
    result = patchlight.extract(source, out=out, slide_mpp=0.5, workers=1)
    assert set(result.failed) == {"coarse", "garbage", "ruined"}
    assert result.counts["excluded"] == 1
    assert snapshot(out / "features").items() > before.items()
    assert "1 slide with a colour profile and 3 without" in caplog.text


@pytest.fixture
def pair(tmp_path, tiny):
    for name in "ab":
        write_tiff(tmp_path / "slides" / f"{name}.tiff", scene(seed=ord(name)))
        write_annotations(tmp_path / "roi" / f"{name}.tiff.geojson", square(128, 128, 128))

    def extract(**settings):
        """Gives the slides whose features were written."""
        features = tmp_path / "out" / "features"
        before = snapshot(features)
        patchlight.extract(tmp_path / "slides", out=tmp_path / "out", **tiny | settings)
        return sorted(
            {name[0] for name, state in snapshot(features).items() if before.get(name) != state}
        )

    return extract


def test_a_changed_file_scale_or_annotation_redoes_that_slide_only(pair, tmp_path):
    assert pair(roi=tmp_path / "roi") == ["a", "b"]
    assert by_slide(tmp_path / "out" / "slides.csv")["a"]["patches"] == "4"
    write_annotations(tmp_path / "roi" / "a.tiff.geojson", square(128, 128, 192))
    assert pair() == ["a"]
    assert pair(labels=write_csv(tmp_path / "t.csv", [{"slide": "b", "mpp": "0,25"}])) == ["b"]
    write_tiff(tmp_path / "slides" / "a.tiff", scene(seed=9))
    assert pair() == ["a"]
    assert pair() == []
    assert pair(overlap=0.5) == ["a", "b"]


def test_a_replaced_file_does_not_inherit_the_scale_that_a_table_gave(pair, tmp_path):
    pair(labels=write_csv(tmp_path / "t.csv", [{"slide": "a", "mpp": "0.3"}]))
    write_tiff(tmp_path / "slides" / "a.tiff", scene(seed=9))
    pair()
    assert float(by_slide(tmp_path / "out" / "slides.csv")["a"]["mpp"]) == pytest.approx(0.5)


@pytest.mark.parametrize("format", ["h5", "zarr"])
def test_a_truncated_or_missing_cache_file_is_pending_and_made_again(pair, tmp_path, format):
    pair(format=format)
    features = tmp_path / "out" / "features"
    expected = stored_features(tmp_path / "out")
    assert sum(path.is_file() for path in features.rglob("*")) <= 2 * 7
    cut = features / ("a.h5" if format == "h5" else "a.zarr/features/c/0/0")
    cut.write_bytes(cut.read_bytes()[:-500])
    (features / ("b.h5" if format == "h5" else "b.zarr/features/c/0/0")).unlink()
    assert patchlight.status(tmp_path / "out").counts["pending"] == 2
    assert pair() == ["a", "b"]
    assert stored_features(tmp_path / "out") == expected


def test_another_recipe_is_refused_by_its_field_and_changes_nothing(pair, tmp_path, make_encoder):
    pair()
    before = snapshot(tmp_path / "out")
    for settings, said in (
        ({"mpp": 0.5}, "mpp is 1.0, not 0.5"),
        ({"colour": "icc"}, "colour"),
        ({"format": "zarr"}, "as h5"),
        ({"encoder": make_encoder(1)}, "encoder is"),
        ({"encoder": make_encoder(0, mean=0.4)}, "mean is"),
    ):
        with pytest.raises(InputError, match=said):
            pair(**settings)
    with pytest.raises(InputError, match="already holds the slide 'a'"):
        patchlight.extract(write_tiff(tmp_path / "other" / "a.tiff", scene()), out=tmp_path / "out")
    assert snapshot(tmp_path / "out") == before


def test_tile_draws_masks_and_encodes_nothing(cohort, tmp_path):
    result = patchlight.tile(cohort / "slides", out=tmp_path, workers=2)
    assert result.counts["pending"] == len(list((tmp_path / "tissue").iterdir())) == 12
    assert not (tmp_path / "features").exists()


def test_a_users_own_files_are_not_replaced(cohort, tmp_path):
    (tmp_path / "slides.csv").write_text("mine")
    with pytest.raises(InputError, match="did not write"):
        patchlight.tile(cohort / "slides", out=tmp_path)


def test_the_worker_keeps_no_slide_open_and_uses_no_shared_memory(tmp_path, tiny):
    for index in range(30):
        write_tiff(
            tmp_path / f"{index}.tiff", slides.texture(256, 256, seed=index), downsamples=(1,)
        )
    opened = []

    def look(*_):
        (worker,) = (p for p in psutil.Process().children() if "extraction" in p.cmdline()[-1])
        opened.append([file.path for file in worker.open_files()])

    assert (
        patchlight.extract(tmp_path, out=tmp_path / "out", progress=look, **tiny).counts["done"]
        == 30
    )
    assert max(len({path for path in paths if path.endswith(".tiff")}) for paths in opened) <= 4
    assert not any("/dev/shm" in path for paths in opened for path in paths)


def test_torchmils_own_loaders_open_our_files(trained, tmp_path):
    from torchmil.datasets import ProcessedMILDataset, TridentWSIDataset

    features = f"{trained}/features/"
    options = {"bag_keys": ["X", "coords"], "file_ext": ".h5", "load_at_init": False}
    item = ProcessedMILDataset(
        features_path=features, coords_path=features, bag_names=["s01"], **options
    )[0]
    ours = FeatureFile.open(trained / "features" / "s01.h5")
    assert np.array_equal(item["X"], ours[:])
    assert np.array_equal(item["coords"], ours.layout().coords)

    (tmp_path / "features_ours").symlink_to(features)
    (tmp_path / "patches").mkdir()
    (tmp_path / "patches" / "s01_patches.h5").symlink_to(f"{features}s01.h5")
    options = {"wsi_names": ["s01"], "bag_keys": ["X", "coords"], "patch_size": 64}
    item = TridentWSIDataset(f"{tmp_path}/", str(tmp_path), "ours", **options)[0]
    assert np.array_equal(item["X"], ours[:])
    assert np.array_equal(item["coords"], ours.layout().coords // 64)


@pytest.mark.parametrize("format", ["h5", "zarr"])
def test_float16_halves_the_features_and_predicts_alike(
    trained, predicted, new_cohort, tmp_path, format
):
    slide = new_cohort / "slides" / "s21.tiff"
    patchlight.predict(trained, slide, out=tmp_path, store="float16", format=format, workers=1)
    half, full = (stored_features(out)["s21"][0] for out in (tmp_path, predicted))
    assert half == np.frombuffer(full, np.float32).astype(np.float16).tobytes()
    assert FeatureFile.open(tmp_path / "features" / f"s21.{format}").info.format_version == 3
    assert by_slide(tmp_path / "slides.csv")["s21"]["precision"] == "float32"
    found, expected = (by_slide(out / "predictions.csv")["s21"] for out in (tmp_path, predicted))
    assert float(found["p_tumor"]) == pytest.approx(float(expected["p_tumor"]), abs=2e-3)


def test_check_estimates_patches_and_disk(trained, cohort, tiny):
    notes = patchlight.check(cohort / "slides", estimate=True, **tiny).notes
    (note,) = (text for text in notes if "hours" in text)
    patches, gigabytes = re.search(r"about ([\d,]+) patches.* ([\d.]+) GB", note).groups()
    stored = sum(len(features) for features, _ in stored_features(trained).values())
    assert float(gigabytes) * 1e9 == pytest.approx(stored, rel=0.1)
    assert int(patches.replace(",", "")) == pytest.approx(stored / 4 / 96, rel=0.1)
