import shutil

import pytest

import patchlight
from patchlight import InputError
from patchlight.cohort.slide_files import find_slides
from tests.cohorts import write_csv
from tests.slides import scene, square, write_annotations, write_svs, write_tiff

TCGA = "TCGA-3C-AALI-01Z-00-DX1.F6E9A5DF-D8FB-45CF-B4BD-C6B76294C291"


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def test_one_known_extension_is_stripped_and_litter_gets_no_row(tmp_path):
    touch(tmp_path, "a.1.svs", "a.2.SVS", "deep/b.ome.tif", f"{TCGA}.svs", "c.tif.tif", "d.vsi")
    touch(
        tmp_path,
        "._a.1.svs",
        "Thumbs.db",
        ".DS_Store",
        "__MACOSX/e.svs",
        "@eaDir/f.jpg",
        "notes.txt",
    )
    assert set(find_slides(tmp_path)) == {"a.1", "a.2", "b", TCGA, "c.tif", "d"}


@pytest.mark.parametrize("names", [("x.svs", "x.tiff"), ("a/1.svs", "b/1.svs"), ("x.svs", "X.svs")])
def test_two_files_of_one_name_are_refused_with_both_paths(tmp_path, names):
    touch(tmp_path, *names)
    with pytest.raises(InputError) as caught:
        find_slides(tmp_path)
    assert all(str(tmp_path / name) in str(caught.value) for name in names)


def test_a_table_of_paths_and_a_folder_that_links_to_itself(tmp_path):
    touch(tmp_path, "scans/a.svs")
    (tmp_path / "scans" / "again").symlink_to(tmp_path / "scans")
    table = write_csv(tmp_path / "list.csv", [{"path": "scans/a.svs"}])
    assert find_slides(table) == find_slides(tmp_path) == {"a": tmp_path / "scans" / "a.svs"}


def test_our_own_output_is_not_taken_for_slides(trained_copy):
    touch(trained_copy, "a.svs")
    assert list(find_slides(trained_copy)) == ["a"]


def test_a_dicom_series_is_one_slide(data, tmp_path):
    homes = [path.parent.name for path in find_slides(data / "slides").values()]
    assert (homes.count("dicom-series"), homes.count("dicom-tiny")) == (1, 1)
    assert find_slides(data / "slides")["dicom-series"].name == "boxes_0.dcm"
    for path in (data / "slides").glob("*/*.dcm"):
        shutil.copy(path, tmp_path)
    assert list(find_slides(tmp_path)) == ["boxes_0", "sm_image"]


def test_check_reports_every_problem_at_once_and_writes_nothing(tmp_path):
    slides = tmp_path / "slides"
    for index, name in enumerate(("good", "twin/x", "x", "cut", "no-roi")):
        write_svs(slides / f"{name}.svs", scene(seed=index), downsamples=(1,))
    shutil.copy(slides / "good.svs", slides / "copy.svs")
    (slides / "cut.svs").write_bytes((slides / "cut.svs").read_bytes()[:-3000])
    write_tiff(slides / "unscaled.tiff", scene(), mpp=None)
    touch(slides, "other.vsi")
    names = ("good", "copy", "x", "cut", "unscaled", "no-roi", "gold")
    for name in (*names[:5], "other"):
        write_annotations(tmp_path / "roi" / f"{name}.geojson", square(0, 0, 99))
    rows = [{"slide": name, "patient": name, "label": "ab"[i % 2]} for i, name in enumerate(names)]
    table, before = write_csv(tmp_path / "labels.csv", rows), set(tmp_path.rglob("*"))

    report = patchlight.check(slides, labels=table, roi=tmp_path / "roi")
    expected = {
        "cut": "opy it again",
        "unscaled": "--slide-mpp",
        "other": "Olympus",
        "no-roi": "--roi",
    }
    assert set(report.failed) == set(expected)
    assert all(text in report.failed[name] for name, text in expected.items())
    for text in ("twin/x.svs", "copies of one file", "too few"):
        assert text in " ".join(report.refusals)
    assert all(
        text in " ".join(report.notes) for text in ("'gold' (row 8", "no row for 1 slide: other")
    )
    assert set(tmp_path.rglob("*")) == before
