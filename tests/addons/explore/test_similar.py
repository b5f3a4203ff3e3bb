"""`similar` on planted tissue."""

import h5py
import numpy as np
import pandas as pd
import pytest

import patchlight
from patchlight import InputError
from patchlight.cli.app import execute
from tests.cohorts import planted_bags, read_csv


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    planted_bags(folder)
    # One patch of s00 recurs in the same patient's s01, and a little changed in s33.
    with h5py.File(folder / "bags" / "s00.h5") as file:
        patch = file["features"][10]
    for slide, row, noise in (("s01", 3, 0), ("s33", 17, 0.01)):
        with h5py.File(folder / "bags" / f"{slide}.h5", "r+") as file:
            file["features"][row] = patch + noise
    return folder


def hits(folder, slide="s00", **settings):
    named = {"labels": folder / "labels.csv", "out": folder / "out"} | settings
    return pd.DataFrame(patchlight.similar(folder / "bags", slide=slide, **named).metrics["hits"])


def test_similar_slides_are_of_the_same_site_and_of_other_patients(folder):
    found = hits(folder, "s00.svs", top=4)
    assert found.site.tolist() == ["A"] * 4
    assert "p0" not in set(found.patient)
    assert found.similarity.is_monotonic_decreasing
    assert [row["slide"] for row in read_csv(folder / "out" / "similar.csv")] == list(found.slide)
    assert len(hits(folder, top=500)) == 58


@pytest.mark.parametrize("at", ["32,64", " 63.0, 95 ", (40, 70), np.array([40, 70])])
def test_a_place_finds_its_twin_in_another_patient(folder, at):
    first = hits(folder, at=at).iloc[0]
    assert (first.slide, first.x, first.y) == ("s33", 64, 32)
    assert first.similarity > 0.999


def test_without_patients_only_the_slide_itself_is_left_out_with_a_caution(folder, capsys):
    (folder / "a.yaml").write_text("at: [40, 70]\ntop: 2\n")
    words = ["--slide", "s00", "--config", str(folder / "a.yaml"), "--out", str(folder / "cli")]
    assert execute(["similar", str(folder / "bags"), *words]) == 0
    assert "Caution: The patient is not known" in capsys.readouterr().out
    assert [row["slide"] for row in read_csv(folder / "cli" / "similar.csv")] == ["s01", "s33"]
    assert "The patient is not known" in (folder / "cli" / "similar.html").read_text()


def test_where_chooses_what_is_searched_and_need_not_hold_for_the_query(folder):
    assert set(hits(folder, where="site=B", top=50).site) == {"B"}


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ({"slide": "S33"}, "none of the features' slides. Did you mean s33"),
        ({"at": "900,10"}, "no patch at 900,10.*nearest patch is at 239,15"),
        ({"at": "12"}, "write X,Y"),
        ({"top": 0}, "--top cannot be 0"),
        ({"where": "patient=p0"}, "no slide of another patient"),
    ],
)
def test_slips_are_refused_with_their_remedy(folder, named, message):
    with pytest.raises(InputError, match=message):
        hits(folder, **named)


def test_slide_vectors_are_searched_by_their_barcodes_patients(tmp_path):
    (tmp_path / "bags").mkdir()
    vectors = np.random.default_rng(0).normal(size=(12, 16))
    vectors[1], vectors[7] = vectors[0], vectors[0] + 0.1
    names = [f"TCGA-AB-000{index // 2}-01Z-00-DX{index % 2}" for index in range(12)]
    for name, vector in zip(names, vectors, strict=True):
        np.save(tmp_path / "bags" / f"{name}.npy", vector)
    assert hits(tmp_path, names[0], labels=None).slide[0] == names[7]
    with pytest.raises(InputError, match=r"--at needs the patches' places.*one vector"):
        hits(tmp_path, names[0], labels=None, at="1,1")
    np.save(tmp_path / "bags" / f"{names[0]}.npy", vectors[0] * np.nan)
    with pytest.raises(InputError, match=r"cannot be searched for: .* holds NaN"):
        hits(tmp_path, names[0], labels=None)


def test_a_tumours_place_finds_the_other_tumours(trained, tmp_path):
    result = patchlight.similar(trained, slide="s01", at=(250, 250), top=5, out=tmp_path)
    assert {hit["slide"] for hit in result.metrics["hits"]} == {"s03", "s05", "s07", "s09", "s11"}
    assert (tmp_path / "similar.html").read_text().count('<img class="patch"') == 6
