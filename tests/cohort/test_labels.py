import csv
import datetime
import io
import zipfile

import openpyxl
import pytest
from hypothesis import given, strategies as st

from patchlight import InputError
from patchlight.cohort import tables
from patchlight.cohort.labels import read_labels
from patchlight.cohort.splits import read_split_files
from patchlight.cohort.tables import read_table
from patchlight.settings import Settings
from patchlight.store.records import write_table

CLEAN = "slide,patient,label\n007,José,None\n07,José,None\n7,p2,tumor\n1E5,p3,tumor\n"
SLIDES = ["007", "07", "7", "1E5"]
EXPECTED = [
    ("007", "José", "None"),
    ("07", "José", "None"),
    ("7", "p2", "tumor"),
    ("1E5", "p3", "tumor"),
]
SAVED = {
    "clean": CLEAN.encode(),
    "excel utf-8": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "german excel": CLEAN.replace(",", ";").encode("cp1252"),
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "unmarked utf-16": CLEAN.encode("utf-16-le"),
    "old mac": CLEAN.replace("\n", "\r").encode(),
    "decomposed": CLEAN.replace("é", "e\u0301").encode(),
    "separator line": f"sep=;\n{CLEAN.replace(',', ';')}".encode(),
    "title": f"Slide list, 2026\n,,\n{CLEAN}".encode(),
    "empty rows": (CLEAN.replace("\n", "\n\n") + ",,\n").encode(),
    "spaces": CLEAN.replace(",", " ,\u00a0").encode(),
    "quoted": ('"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1]).encode(),
    "trailing commas": CLEAN.replace("\n", ",,\n").encode(),
    "other names": CLEAN.replace("slide,patient,label", "FILENAME,Case ID,Label").encode(),
    "extensions": CLEAN.replace("007,", "007.SVS,")
    .replace("1E5", "D:\\scans\\1E5.ome.tif")
    .encode(),
    "kept as text": CLEAN.replace("007", '="007"').encode(),
    "padded": CLEAN.replace("tumor", "tumor\0\0").encode(),
    "joined files": (CLEAN + CLEAN).encode(),
    "letter case": CLEAN.replace("p3,tumor", "p3,Tumor ")
    .replace("p2,tumor", "p2,tumor\n7,p2,tumor")
    .encode(),
}


def read(folder, data, slides=SLIDES, **settings):
    (folder / "t").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_labels(folder / "t", slides, Settings(**settings), need_labels=True)


def rows_of(labels):
    return [(row.slide, row.patient, row.label) for row in labels.rows.values()]


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_people_save_it_reads_as_the_clean_one(tmp_path, name):
    assert rows_of(read(tmp_path, SAVED[name])) == EXPECTED


def test_a_workbook_with_a_title_several_sheets_and_number_cells(tmp_path):
    rows = [
        ["Cohort"],
        [],
        ["slide", "patient", "label"],
        *EXPECTED[:2],
        [7, "p2", "tumor "],
        EXPECTED[3],
    ]
    assert rows_of(read(tmp_path, workbook(Notes=[["read me"]], Cases=rows))) == EXPECTED
    with pytest.raises(InputError, match="--sheet"):
        read(tmp_path, workbook(Old=rows, New=rows))
    assert rows_of(read(tmp_path, workbook(Old=rows[:4], New=rows), sheet="new")) == EXPECTED


def test_ids_that_excel_mangled_are_listed_by_sheet_and_row_and_not_guessed(tmp_path):
    rows = [["slide", "label"], ["a", "x"], [12, "x"], [datetime.date(2026, 3, 1), "y"]]
    labels = read(tmp_path, workbook(Cases=rows), ["a", "0012", "3-1"])
    notes = " ".join(labels.notes)
    assert list(labels.rows) == ["a"]
    assert all(
        text in notes for text in ("sheet 'Cases'", "row 3; is it '0012'?", "2026-03-01", "3-1")
    )


def test_spellings_are_merged_and_missing_labels_reported(tmp_path):
    labels = read(tmp_path, "slide,label\na,MSI H\nb,msih\nc,N/A\nd,\ne,1.0\nf,1\n", "abcdef")
    assert [row.label for row in labels.rows.values()] == ["msih", "msih", None, None, "1", "1"]
    assert "2 slides: c, d" in " ".join(labels.notes)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("slide,label\n7,a\n7,b\n07,a\n07,b", "(?s)rows 2 and 3 disagree.*rows 4 and 5"),
        ("slide,label,mpp,exclude\n7,a,40x,\n07,a,,maybe", "(?s)row 2: mpp.*row 3: exclude"),
        ("slide,patient,label\n7,p,a\n07,,a", "no patient"),
        ("slide,label\n7,grade 1, low", "more cells"),
        ('slide,label\n7,"a\n07,b\n', "never closed"),
        ("slide,label,LABEL,label\n7,a,b,c", "two columns"),
        ("id,label\n7,a", "--slide-column"),
        ("patient,label\np,a", "--slide-table"),
        ("slide,grade\n7,a", "--target"),
        ("slide,label\n8,a", "No row"),
        ("", "empty"),
        ("PK\x03\x04 broken", "workbook"),
    ],
)
def test_refusals_name_their_cause(tmp_path, text, said):
    with pytest.raises(InputError, match=said):
        read(tmp_path, text)


def test_stamps_two_tables(tmp_path):
    (tmp_path / "slides.csv").write_text("PATIENT,FILENAME\np1,sub/7.h5\np1,07.h5\np9,007.h5\n")
    settings = {"slide_table": tmp_path / "slides.csv", "target": "isMSIH"}
    labels = read(tmp_path, "PATIENT,isMSIH\np1,MSIH\np2,MSS\n", **settings)
    assert rows_of(labels) == [("7", "p1", "MSIH"), ("07", "p1", "MSIH"), ("007", "p9", None)]
    assert all(
        text in " ".join(labels.notes)
        for text in ("no slide of 1 patient: p2", "lacks 1 patient: p9")
    )
    with pytest.raises(InputError, match="disagree"):
        read(tmp_path, "PATIENT,isMSIH\np1,MSIH\np1,MSS\n", **settings)


def test_tables_past_the_limits_are_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "LARGEST_TABLE_BYTES", 50_000)
    monkeypatch.setattr(tables, "LARGEST_UNPACKED_BYTES", 1_000_000)
    with pytest.raises(InputError, match="limit"):
        read(tmp_path, CLEAN * 1000)
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet1.xml", b" " * 2_000_000)
    with pytest.raises(InputError, match="limit"):
        read(tmp_path, packed.getvalue())


def test_a_stray_cell_in_a_workbooks_far_corner_is_refused_before_it_fills_memory(tmp_path):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["slide", "label"])
    book.active["XFD1048576"] = "x"
    book.save(file)
    with pytest.raises(InputError, match="XFD1048576"):
        read(tmp_path, file.getvalue())


cell = st.text("07E.aé ,;\t\"'=+-@\n", min_size=1, max_size=6).filter(lambda c: c == c.strip())


@given(st.lists(st.tuples(cell, cell), min_size=1, max_size=5))
def test_what_is_written_reads_back_and_no_cell_is_a_formula(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("t") / "t.csv"
    write_table(path, ["slide", "label"], [{"slide": a, "label": b} for a, b in rows])
    assert [tuple(cells) for _, cells in read_table(path, ["slide"]).rows] == rows
    written = [text for row in csv.reader(path.open(newline="")) for text in row]
    assert not any(
        text[0] in "=@" or (text[0] in "+-" and text[1:].strip("07.")) for text in written
    )


@given(st.binary(max_size=40), st.integers(0, 60))
def test_any_bytes_in_a_table_are_read_or_refused(tmp_path_factory, noise, place):
    try:
        labels = read(
            tmp_path_factory.mktemp("t"), SAVED["clean"][:place] + noise + SAVED["clean"][place:]
        )
    except InputError:
        return
    assert set(labels.rows) <= set(SLIDES)


def test_real_tables(data, tmp_path):
    labels = read_labels(
        data / "tables" / "camelyon16-clam.csv", ["normal_001"], Settings(), need_labels=True
    )
    assert rows_of(labels) == [("normal_001", "normal_001", "normal_tissue")]
    (parts,) = read_split_files(data / "tables" / "clam-splits_0.csv").values()
    assert [part[0] for part in parts] == ["slide_110", "slide_403", "slide_13"]
    assert len(parts[0]) > len(parts[2])

    clinical = data / "tables" / "tcga-gi-clinical.xlsx"
    header, *rows = openpyxl.load_workbook(clinical, read_only=True).active.iter_rows(
        max_row=4, values_only=True
    )
    patients = [row[0] for row in rows]
    (tmp_path / "slides.csv").write_text(
        "PATIENT,FILENAME\n" + "".join(f"{p},{p}-DX1.h5\n" for p in patients)
    )
    settings = Settings(
        slide_table=tmp_path / "slides.csv", target="Organ", patient_column=header[0]
    )
    labels = read_labels(clinical, [f"{p}-DX1" for p in patients], settings, need_labels=True)
    assert [row.label for row in labels.rows.values()] == [
        row[header.index("Organ")] for row in rows
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_unicode_table_keeps_any_script(tmp_path, encoding):
    text = "slide,label\n007,肿瘤\n07,Gdańsk\n"
    labels = read(tmp_path, text.encode(encoding))
    assert [row.label for row in labels.rows.values()] == ["肿瘤", "Gdańsk"]


@pytest.mark.parametrize(("encoding", "label"), [("cp1250", "Gdańsk"), ("gbk", "肿瘤")])
def test_a_table_that_is_not_unicode_is_read_as_windows_1252(tmp_path, encoding, label):
    labels = read(tmp_path, f"slide,label\n7,{label}\n".encode(encoding))
    assert labels.rows["7"].label == label.encode(encoding).decode("cp1252")
