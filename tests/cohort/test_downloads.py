"""Folders and tables as scanners, the GDC and the Imaging Data Commons leave them."""

import shutil
from uuid import UUID

import pandas
import pydicom
import pytest
from PIL import Image

import patchlight
from patchlight import InputError, SlideError
from patchlight.cohort.labels import read_labels
from patchlight.cohort.slide_files import find_slides, named_slides
from patchlight.settings import Settings
from patchlight.tiling.slide import Slide
from tests.cohort.test_discovery import touch
from tests.cohorts import by_slide, write_csv
from tests.slides import scene, write_dicom


def read(columns, slides, **settings):
    return read_labels(pandas.DataFrame(columns), slides, Settings(**settings), need_labels=True)


def labels_of(labels):
    return {slide: row.label for slide, row in labels.labelled(labels.rows).items()}


# Scanners' folders


@pytest.mark.parametrize(
    ("name", "files", "said"),
    [
        ("a.mrxs", [], "data folder.*a/Slidedat.ini"),
        ("a.mrxs", ["renamed/Slidedat.ini"], "data folder.*a/Slidedat.ini"),
        ("a.mrxs", ["a/Slidedat.ini"], "data folder.*a/Data0000.dat"),
        ("a.MRXS", ["a/Slidedat.ini", "a/Data0000.dat"], "lower case"),
        ("a.svs", [], "plain picture"),
    ],
)
def test_a_preview_is_never_taken_for_its_slide(tmp_path, name, files, said):
    Image.fromarray(scene()).save(tmp_path / name, "JPEG")
    touch(tmp_path, *files)
    for index in tmp_path.glob("*/Slidedat.ini"):
        index.write_text("[DATAFILE]\r\nFILE_0 = Data0000.dat\r\n")
    with pytest.raises(SlideError, match=said):
        Slide(tmp_path / name, mpp=0.25)


def test_the_files_in_a_scanners_data_folder_are_no_slides(tmp_path):
    touch(tmp_path, "a.vsi", "_a_/stack1/frame_t.tif", "b.vsi", "_b_/stack1/frame_t.tif")
    touch(tmp_path, "_lost_/stack1/frame_t.tif", "c.mrxs", "c/Slidedat.ini", "c/label.jpg")
    touch(tmp_path, "d.svs", "d.dsmeta/label.jpg", "e.dzi", "e_files/8/0_0.jpeg")
    touch(tmp_path, "misplaced/Slidedat.ini", "misplaced/misplaced.mrxs")
    touch(tmp_path, "_new_/f.tif", "d/g.tif", "my_files/h.png")
    named, notes = named_slides(tmp_path)
    assert sorted(name for name, _ in named) == [*"abcdfgh", "misplaced"]
    assert "2 folders (_lost_, misplaced)" in " ".join(notes)


def test_a_converted_slide_takes_the_place_of_the_file_beside_it(tmp_path):
    touch(tmp_path, "a.vsi", "_a_/stack1/frame_t.tif", "a.ome.tif")
    assert find_slides(tmp_path) == {"a": tmp_path / "a.ome.tif"}


# Barcodes

DX1, DX10, OTHER = (
    f"{barcode}.{str(UUID(int=index + 0xABC)).upper()}"
    for index, barcode in enumerate(
        ["TCGA-AA-0001-01Z-00-DX1", "TCGA-AA-0001-01Z-00-DX10", "TCGA-BB-0002-01Z-00-DX1"]
    )
)


@pytest.mark.parametrize(
    ("cell", "slide"),
    [
        ("TCGA-AA-0001-01Z-00-DX1", DX1),
        ("tcga-aa-0001-01z-00-dx10.svs", DX10),
        (DX1.lower(), DX1),
        ("TCGA-BB-0002-01", OTHER),
        ("TCGA-BB-0002-01Z", OTHER),
        ("TCGA-BB-0002-11", None),
        (f"TCGA-BB-0002-01Z-00-DX1.{UUID(int=7)}", None),
        (f"TCGA-CC-0003-01Z-00-DX1.{UUID(int=7)}.svs", "TCGA-CC-0003-01Z-00-DX1"),
    ],
)
def test_a_barcode_that_names_one_file_is_a_match(cell, slide):
    slides = [DX1, DX10, OTHER, "TCGA-CC-0003-01Z-00-DX1", "plain"]
    labels = read({"slide": [cell, "plain"], "patient": [1, 2], "label": [*"ab"]}, slides)
    assert labels.rows.keys() - {"plain"} == {slide} - {None}


def test_a_barcode_that_names_two_files_labels_neither_and_names_both():
    labels = read({"slide": ["TCGA-AA-0001-01Z", OTHER], "label": [*"ab"]}, [DX1, DX10, OTHER])
    assert labels_of(labels) == {OTHER: "b"}
    assert f"it fits '{DX1}', '{DX10}'" in labels.notes[0]


# DICOM headers

HEADERS = [
    ("TCGA-AA-0001-01Z-00-DX1", "TCGA-AA-0001"),
    ("TCGA-AA-0001-11A-01-TS1", "TCGA-AA-0001"),
    ("C3L-00002-21", "C3L-00002"),
    ("C3L-00002-22", "C3L-00002"),
]
SERIES = [f"SM_2.25.{number}" for number in range(1, 5)]


@pytest.fixture(scope="module")
def idc(tmp_path_factory):
    root = tmp_path_factory.mktemp("idc")
    for index, (container, patient) in enumerate(HEADERS):
        pixels = scene(tumour=index % 2, seed=index)
        folder = root / "collection" / patient / "2.25.0" / SERIES[index]
        tags = {"ContainerIdentifier": container, "PatientID": patient}
        write_dicom(folder, pixels, SERIES[index][3:], steps=(1, 4), **tags)
    scan = {"Modality": "CT", "SOPClassUID": pydicom.uid.CTImageStorage}
    write_dicom(folder.with_name("CT_2.25.9"), scene()[:8, :8], "2.25.9", **scan)
    return root


@pytest.mark.parametrize(
    "ids",
    [
        {"slide": [container for container, _ in HEADERS]},
        {"ContainerIdentifier": [container for container, _ in HEADERS]},
        {"SeriesInstanceUID": [name[3:] for name in SERIES]},
        {"slide": SERIES},
    ],
)
def test_a_series_is_found_by_its_header_and_patients_stay_together(idc, ids):
    labels = read(ids | {"label": ["tumor", "normal"] * 2}, find_slides(idc))
    assert labels_of(labels) == dict(zip(SERIES, ["tumor", "normal"] * 2, strict=True))
    # An id that only a header has may be a record number, so it is not shown.
    patients = [row.patient for row in labels.rows.values()]
    assert patients == ["TCGA-AA-0001", "TCGA-AA-0001", SERIES[2], SERIES[2]]


@pytest.mark.parametrize("column", ["patient", "PatientID", "slide", "who"])
def test_a_table_of_patients_labels_their_series_but_not_normal_tissue(idc, column):
    table = {column: ["TCGA-AA-0001", "C3L-00002", "C3L-00003"], "label": ["LUAD", "LUSC", "LUSC"]}
    labels = read(table, find_slides(idc))
    assert labels_of(labels) == {SERIES[0]: "LUAD", SERIES[2]: "LUSC", SERIES[3]: "LUSC"}
    assert [row.slide for row in labels.unmatched] == ["C3L-00003"]


def test_evaluate_joins_by_the_headers_too(idc, trained, tmp_path):
    out = tmp_path / "out"
    patchlight.predict(trained, idc, out=out, workers=1, device="cpu", heatmaps="none")
    rows = [
        {"slide": container, "label": ("normal", "tumor")[index % 2]}
        for index, (container, _) in enumerate(HEADERS[2:])
    ]
    patchlight.evaluate(out, labels=write_csv(tmp_path / "labels.csv", rows))
    found = by_slide(out / "cohort.csv")
    assert [found[slide]["label"] for slide in SERIES] == ["", "", "normal", "tumor"]
    assert "C3L-00002" not in (out / "cohort.csv").read_text()


def test_slides_that_have_moved_are_joined_through_slide_folder(idc, tmp_path):
    moved = shutil.copytree(idc, tmp_path / "moved")
    table = {"slide": ["C3L-00002-21"], "label": ["a"]}
    with pytest.raises(InputError, match=r"(?s)No row.*--slide-folder"):
        read(table, SERIES)
    assert labels_of(read(table, SERIES, slide_folder=moved)) == {SERIES[2]: "a"}


# Tables


@pytest.mark.parametrize(
    "columns", [{"patient": ["p1", "p2"], "label": [*"aa"]}, {"Core": [1, 2], "label": [*"ab"]}]
)
def test_a_row_for_each_core_asks_for_separate_images(columns):
    with pytest.raises(InputError, match=r"must be separate images.*QuPath") as caught:
        read({"slide": ["array", "array"], **columns}, ["array"])
    assert "Keep one" not in str(caught.value)


def test_a_table_with_no_header_is_read_by_the_number_of_its_column(tmp_path):
    path = tmp_path / "reference.csv"
    path.write_text("test_001,Normal,,None\ntest_002,Tumor,IDC,Macro\n")
    slides = ["Test_001", "Test_002"]
    with pytest.raises(InputError, match=r"no header.*--target 2"):
        read_labels(path, slides, Settings(), need_labels=True)
    labels = read_labels(path, slides, Settings(target="2"), need_labels=True)
    assert labels_of(labels) == {"Test_001": "Normal", "Test_002": "Tumor"}


def test_a_star_in_where_is_any_text_unless_a_cell_has_it():
    table = {"slide": ["a1", "a2", "ba"], "label": ["x*", "xy", "x*"]}
    assert list(labels_of(read(table, table["slide"], where="slide=A*"))) == ["a1", "a2"]
    assert list(labels_of(read(table, table["slide"], where="label=x*"))) == ["a1", "ba"]
    with pytest.raises(InputError, match="No row"):
        read(table, table["slide"], where="slide=c*")
