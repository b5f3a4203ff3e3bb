"""`explore` on cohorts whose kinds of tissue, sites, odd slides and copies are known."""

import json
import shutil
import tracemalloc
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

import patchlight
from patchlight import InputError
from patchlight.addons.explore import collection
from patchlight.addons.explore.records import Exploration
from patchlight.cli.app import execute
from patchlight.features.feature_set import find_features
from patchlight.features.foreign import ForeignFile
from patchlight.store.records import load_record
from tests import slides
from tests.cohorts import planted_bags, snapshot


def explore(folder, out="out", labels="labels.csv", **settings):
    table = folder / labels if isinstance(labels, str) else labels
    return patchlight.explore(folder / "bags", labels=table, out=folder / out, **settings)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    truth = planted_bags(folder)
    by = ["site", "label", "shuffled", "age", "patient"]
    return folder, truth, explore(folder, by=by, clusters=5).metrics


def type_of(kind, truth, folder):
    """The number of the type whose shares are those of a planted kind."""
    shares = pd.read_csv(folder / "out" / "clusters.csv", index_col="slide")
    (name,) = (
        name for name in shares if np.allclose(shares[name], truth[kind][shares.index], atol=0.02)
    )
    return int(name.removeprefix("type_"))


def test_a_slide_that_an_earlier_table_excluded_is_not_pending(cohort, tiny, tmp_path):
    table = pd.read_csv(cohort / "labels.csv").head(4)
    excluding = table.assign(exclude=["yes", "", "", ""])
    features = tmp_path / "features"
    patchlight.extract(cohort / "slides", labels=excluding, only_listed=True, out=features, **tiny)
    result = patchlight.explore(features, labels=table, out=tmp_path / "out", clusters=2)
    assert (result.metrics["left_out"], result.counts["pending"]) == ({"s00": "excluded"}, 0)
    assert "An earlier table excluded it" in (tmp_path / "out" / "explore.html").read_text()


@pytest.mark.parametrize("step", ["drawing the page", "moving the files"])
def test_a_stopped_run_leaves_the_earlier_runs_files(planted, tmp_path, monkeypatch, step):
    folder = planted[0]
    out = shutil.copytree(planted[0] / "out", tmp_path / "out")
    patchlight.similar(folder / "bags", slide=planted[1].index[0], out=out)
    before = snapshot(out)
    replace = Path.replace

    def stop(*_, **__):
        raise KeyboardInterrupt

    def stop_at_the_page(path, target):
        if target.parent == out and target.suffix == ".html" and "new" in path.parts:
            stop()
        return replace(path, target)

    if step == "drawing the page":
        monkeypatch.setattr("patchlight.addons.explore.pages._render", stop)
    else:
        monkeypatch.setattr(Path, "replace", stop_at_the_page)
    with pytest.raises(KeyboardInterrupt):
        explore(folder, out, clusters=3)
    with pytest.raises(KeyboardInterrupt):
        patchlight.similar(folder / "bags", slide=planted[1].index[1], out=out)
    assert snapshot(out) == before


@pytest.mark.parametrize("options", [{"by": "hospital"}, {"site": "hospital"}, {}])
def test_a_hospitals_numeric_codes_are_groups_and_ages_are_quartiles(planted, tmp_path, options):
    folder = planted[0]
    table = pd.read_csv(folder / "labels.csv")
    table["hospital"] = 101 + pd.factorize(table["patient"])[0] % 12
    table = table.drop(columns="site")
    found = explore(folder, tmp_path, table, clusters=2, **options).metrics
    patients = table.groupby("hospital")["patient"].nunique()
    assert found["predictable"]["hospital"]["values"] == list(
        map(str, patients.index[patients > 2])
    )
    assert len(planted[2]["predictable"]["age"]["values"]) == 4
    query = {"slide": table["slide"][0], "labels": table, "out": tmp_path}
    codes = dict(zip(table["slide"], table["hospital"], strict=True))
    for hit in patchlight.similar(folder / "bags", **query, **options).metrics["hits"]:
        assert hit["hospital"] == str(codes[hit["slide"]])


def test_the_types_are_the_planted_kinds_with_each_slides_shares(planted):
    folder, truth, found = planted
    assert sorted(type_of(kind, truth, folder) for kind in truth) == [1, 2, 3, 4, 5]
    assert len(found["slides"]) == len(truth)


def test_only_a_type_of_one_site_or_a_few_slides_gets_a_note(planted):
    folder, truth, found = planted
    notes = {kind: found["types"][type_of(kind, truth, folder) - 1]["marks"] for kind in truth}
    assert notes["stroma"] == notes["fat"] == []
    assert "100% of it is from slides whose 'site' is C." in notes["fold"]
    assert notes["ink"][0].startswith("100% of it is in 2 slides: s0")


def test_a_gallery_has_patches_of_its_type_from_different_patients(planted):
    folder, truth, found = planted
    patients = {slide["slide"]: slide["patient"] for slide in found["slides"]}
    gallery = found["types"][type_of("tumour", truth, folder) - 1]["gallery"]
    assert len({patients[patch["slide"]] for patch in gallery}) == len(gallery) == 12
    for patch in gallery:
        with h5py.File(folder / "bags" / f"{patch['slide']}.h5") as file:
            row = (file["coords"][:] == (patch["x"], patch["y"])).all(axis=1).argmax()
            assert file.attrs["kinds"][row] == list(truth).index("tumour")


def test_a_site_is_predicted_and_a_shuffled_column_is_not(planted):
    predicted = planted[2]["predictable"]
    assert list(predicted) == ["site", "label", "shuffled", "age", "patient"]
    assert predicted["site"]["balanced_accuracy"] > 0.9
    assert predicted["site"]["chance"] == pytest.approx(1 / 3)
    assert "The features predict 'site' well" in predicted["site"]["sentence"]
    assert "do not predict 'shuffled'" in predicted["shuffled"]["sentence"]
    assert "among 4 quartiles" in predicted["age"]["sentence"]
    assert predicted["patient"]["balanced_accuracy"] is None


def test_a_patients_other_slides_do_not_give_a_column_away(tmp_path):
    rng = np.random.default_rng(0)
    rows = []
    (tmp_path / "bags").mkdir()
    for patient in range(40):
        own = rng.normal(size=64)
        for slide in (f"{patient}{letter}" for letter in "abc"):
            np.save(tmp_path / "bags" / f"{slide}.npy", own + rng.normal(0, 0.5, (4, 64)))
            rows.append({"slide": slide, "patient": patient, "coin": patient % 2})
    table = pd.DataFrame(rows)
    by_table = explore(tmp_path, labels=table, by="coin").metrics
    assert by_table["predictable"]["coin"]["balanced_accuracy"] < 0.7
    unnamed = {"labels": table.drop(columns="patient"), "by": "coin"}
    by_name = explore(tmp_path, **unnamed, patient_pattern=r"(\d+)").metrics
    assert by_name["predictable"] == by_table["predictable"]
    split = explore(tmp_path, **unnamed, patient_column="none").metrics
    assert split["predictable"]["coin"]["balanced_accuracy"] > 0.9
    assert not any("not known" in text for text in by_name["cautions"] + split["cautions"])
    bare = explore(tmp_path, labels=None).metrics
    assert any("The patient is not known for any slide" in text for text in bare["cautions"])


def test_a_label_that_goes_with_the_site_gets_a_caution(planted):
    folder, _, found = planted
    assert found["together"] == []
    table = pd.read_csv(folder / "labels.csv")
    table["label"] = np.where(table.site == "A", "tumor", "normal")
    found = explore(folder, "confounded", table, by="site").metrics
    (pair,) = found["together"]
    assert (pair["columns"], pair["counts"]["A"]) == (["site", "label"], {"tumor": 10})
    assert "A is all tumor" in pair["sentence"]
    assert pair["sentence"] in found["cautions"]
    assert "go together" in (folder / "confounded" / "explore.html").read_text()


def test_an_odd_slide_and_a_copy_under_another_patient_are_found(planted, tmp_path):
    assert (sorted(planted[2]["odd_slides"]), planted[2]["duplicates"]) == (["s06", "s07"], [])
    folder = shutil.copytree(planted[0], tmp_path / "with copies")
    shutil.copy(folder / "bags" / "s11.h5", folder / "bags" / "copy.h5")
    with h5py.File(
        shutil.copy(folder / "bags" / "s20.h5", folder / "bags" / "again.h5"), "r+"
    ) as file:
        file["features"][:] += np.random.default_rng(0).normal(0, 0.1, file["features"].shape)
    found = explore(folder).metrics
    assert [pair["slides"] for pair in found["duplicates"]] == [["copy", "s11"], ["again", "s20"]]
    assert any("different patients in 2 pairs" in text for text in found["cautions"])


def test_a_result_is_the_same_twice_whatever_the_workers(planted):
    folder = planted[0]
    explore(folder, "first", workers=1)
    explore(folder, "second", workers=3)
    before = snapshot(folder / "first")
    assert [v[1] for _, v in sorted(before.items())] == [
        v[1] for _, v in sorted(snapshot(folder / "second").items())
    ]
    explore(folder, "first")
    assert snapshot(folder / "first") == before


def test_columns_are_read_as_everywhere_else_and_names_reach_no_page(planted):
    folder = planted[0]
    table = pd.read_csv(folder / "labels.csv").drop(columns="label")
    table["name"] = slides.MARKER + table.patient
    table.loc[:3, "age"], table.loc[:1, "site"] = -999, "a-lab"
    with pytest.raises(InputError, match=r"code for a missing value: '-999'"):
        explore(folder, "messy", table, by="age")
    with pytest.raises(InputError, match=r"no column called 'sight'.*--by"):
        explore(folder, "messy", table, by="sight")
    assert "'age', 'name'" in " ".join(explore(folder, "messy", table).notes)
    options = {
        "missing": "-999",
        "recode": "site:a-lab=A",
        "where": ["site=a-lab", "site=A", "site=B"],
    }
    found = explore(folder, "messy", table, by=["age", "site"], **options).metrics
    assert found["predictable"]["site"]["values"] == ["A", "B"]
    assert (len(found["slides"]), found["predictable"]["age"]["patients"]) == (40, 18)
    assert slides.MARKER not in (folder / "messy" / "explore.html").read_text()


def test_rows_may_differ_in_a_column_that_was_not_asked_for(planted):
    table = pd.read_csv(planted[0] / "labels.csv")
    table = pd.concat([table, table[:1].assign(age=20)])
    assert list(explore(planted[0], "twice", table).metrics["predictable"]) == ["label", "site"]
    with pytest.raises(InputError, match="disagree about the slide 's00'"):
        explore(planted[0], "twice", table, by="age")


@pytest.mark.parametrize(
    ("count", "shape", "missing"),
    [
        (30, (20, 8), "the files have no coordinates"),
        (30, (8,), "Each slide is one vector"),
        (30, (1, 8), "Each slide is one vector"),
        (2, (20, 1), "Odd slides are looked for only among 8"),
        (1, (1, 8), "Odd slides are looked for only among 8"),
    ],
)
def test_bare_and_tiny_cohorts_give_what_they_can(tmp_path, count, shape, missing):
    (tmp_path / "bags").mkdir()
    for index in range(count):
        np.save(tmp_path / "bags" / f"{index}.npy", np.random.default_rng(index).normal(size=shape))
    result = explore(tmp_path, labels=None)
    assert missing in " ".join(result.notes)
    assert missing in (tmp_path / "out" / "explore.html").read_text()
    shares = pd.read_csv(tmp_path / "out" / "clusters.csv", index_col="slide")
    assert shares.sum(axis=1).tolist() == pytest.approx([1] * count)


def test_slides_that_are_all_alike_are_one_type_and_duplicates(tmp_path):
    (tmp_path / "bags").mkdir()
    for index in range(9):
        np.save(tmp_path / "bags" / f"{index}.npy", np.ones((5, 4)))
    found = explore(tmp_path, labels=None, clusters=3).metrics
    assert (len(found["types"]), found["odd_slides"]) == (1, [])
    assert len({slide for pair in found["duplicates"] for slide in pair["slides"]}) == 9


def test_a_damaged_slide_fails_alone(planted, tmp_path, capsys):
    folder = shutil.copytree(planted[0], tmp_path / "damaged")
    with h5py.File(folder / "bags" / "s03.h5", "r+") as file:
        file["features"][5, 2] = np.nan
    (folder / "bags" / "s04.h5").write_text("no features")
    assert execute(["explore", str(folder / "bags"), "--out", str(folder / "out")]) == 1
    assert "s03.h5 holds NaN" in capsys.readouterr().out
    found = json.loads((folder / "out" / "explore.json").read_text())
    assert (found["left_out"], len(found["slides"])) == ({"s03": "failed", "s04": "failed"}, 58)


def test_a_users_file_and_a_later_releases_are_never_replaced(planted):
    out = planted[0] / "mine"
    out.mkdir()
    (out / "clusters.csv").write_text("slide,my cluster\n")
    with pytest.raises(InputError, match=r"clusters\.csv is not as patchlight wrote it"):
        explore(planted[0], "mine")
    (out / "clusters.csv").unlink()
    (out / "explore.json").write_text('{"format_version": 2, "patchlight_version": "9"}')
    with pytest.raises(InputError, match="Upgrade patchlight"):
        explore(planted[0], "mine")


def test_columns_need_a_table(planted):
    with pytest.raises(InputError, match="--by names a table's column"):
        explore(planted[0], labels=None, by="site")


def test_memory_does_not_follow_the_patches(tmp_path, monkeypatch):
    monkeypatch.setattr("patchlight.addons.explore.survey.MOST_SAMPLED_PATCHES", 2000)
    monkeypatch.setattr("patchlight.addons.explore.collection.VALUES_PER_READ", 20_000)
    peaks = []
    rng = np.random.default_rng(0)
    for patches in (100, 500, 5000):  # The first run pays for imports.
        folder = tmp_path / str(patches) / "bags"
        folder.mkdir(parents=True)
        for index in range(20):
            np.save(folder / f"{index}.npy", rng.random((patches, 128), np.float32))
        if patches > 100:
            tracemalloc.start()
        explore(folder.parent, labels=None, workers=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1] < 20 * 5000 * 128 * 4 / 4


def test_a_large_cohorts_page_keeps_the_odd_slides_picture(planted, monkeypatch):
    monkeypatch.setattr("patchlight.addons.explore.survey.MOST_THUMBNAILS", 3)
    assert "at most 3 slides" in " ".join(explore(planted[0], "large").notes)
    page = (planted[0] / "large" / "explore.html").read_text()
    assert page.count('"picture":') == 3
    assert 'aria-label="Open s07"' in page.partition('id="odd"')[2]


def test_without_the_slides_files_the_overview_stands_in_if_it_is_fine_enough(
    trained_copy, tmp_path, cohort, monkeypatch
):
    for path in (trained_copy / "outcomes").glob("*.json"):
        path.write_text(path.read_text().replace(str(cohort), str(tmp_path / "gone")))
    result = patchlight.explore(trained_copy, out=tmp_path / "out")
    assert "The files of 12 slides are not found" in result.notes[0]
    assert 'data-box="left' not in (tmp_path / "out" / "explore.html").read_text()
    monkeypatch.setattr("patchlight.addons.explore.pictures.FEWEST_OVERVIEW_PX", 16)
    patchlight.explore(trained_copy, out=tmp_path / "out")
    assert 'data-box="left' in (tmp_path / "out" / "explore.html").read_text()
    moved = {"slide_folder": cohort / "slides", "out": tmp_path / "out"}
    assert patchlight.explore(trained_copy, **moved).notes == []


def test_pages_hold_no_paths_and_no_header(awkward, tmp_path):
    patchlight.explore(awkward / "out", labels=awkward / "labels.csv", out=tmp_path)
    patchlight.similar(awkward / "out", slide="=1+1", at="200,200", out=tmp_path)
    for name in ("explore.html", "similar.html"):
        page = (tmp_path / name).read_text()
        assert not any(text in page for text in (str(tmp_path.parent), slides.MARKER, "<img src=x"))
    assert "\n'=1+1," in (tmp_path / "clusters.csv").read_text()


def test_the_stored_sample_opens():
    path = Path(__file__).parents[2] / "stored" / "v3-explore.json"
    opened = load_record(Exploration, path).model_dump(mode="json", exclude_unset=True)
    assert opened == json.loads(path.read_text())


def test_each_slides_features_are_read_twice_and_no_more(tmp_path, monkeypatch):
    planted_bags(tmp_path)
    reads = Counter()
    read = ForeignFile.__getitem__

    def counting(file, rows):
        reads[file.path] += 1
        return read(file, rows)

    monkeypatch.setattr(ForeignFile, "__getitem__", counting)
    explore(tmp_path, clusters=2)
    assert set(reads.values()) == {2}


def test_rows_are_sampled_across_the_chunks_of_a_large_slide(tmp_path, monkeypatch):
    features = np.random.default_rng(0).normal(size=(10, 4)).astype(np.float32)
    np.save(tmp_path / "a.npy", features)
    monkeypatch.setattr(collection, "VALUES_PER_READ", 12)
    rows = np.array([0, 2, 3, 9])
    mean, sampled = collection.mean_and_rows(find_features(tmp_path).files["a"], rows)
    assert np.allclose(mean, features.mean(axis=0))
    assert np.array_equal(sampled, features[rows])
