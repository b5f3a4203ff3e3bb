"""Tables as clinics and portals write them: ids, words for unknown, and choosing among rows."""

import tracemalloc

import pytest

from patchlight import InputError
from patchlight.cohort.labels import read_labels
from patchlight.cohort.splits import read_split_files
from patchlight.cohort.tables import LARGEST_TABLE_BYTES
from patchlight.settings import Settings
from patchlight.store.config import resolve_settings, write_config
from patchlight.store.folder import OutputFolder
from tests.cohorts import task_for


def read(folder, text, slides="abcdef", **settings):
    (folder / "t.csv").write_text(text)
    return read_labels(folder / "t.csv", list(slides), Settings(**settings), need_labels=True)


def test_a_patient_whom_a_spreadsheet_made_a_number_is_one_patient(tmp_path):
    table = read(
        tmp_path,
        "slide,patient,label\na,500,x\nb,500.0,x\nc,00500,x\nd,500,x\ne,5000,y\nf,6,y",
    )
    assert [row.patient for row in table.rows.values()][:5] == ["500"] * 4 + ["5000"]
    assert "one patient, '500'" in " ".join(table.notes)


def test_such_ids_also_join_two_tables_and_name_slides_in_tables_and_split_files(tmp_path):
    (tmp_path / "slides.csv").write_text("patient,slide\n0500,12.0\n7,13.0\n")
    table = read(
        tmp_path, "patient,label\n500.0,x\n7.0,y", ["12", "13"], slide_table=tmp_path / "slides.csv"
    )
    assert {slide: row.label for slide, row in table.rows.items()} == {"12": "x", "13": "y"}
    (tmp_path / "split.csv").write_text("train,val,test\n12,,13.0\n")
    assert read_split_files(tmp_path / "split.csv", table.rows) == {"0": [["12"], [], ["13"]]}


def test_words_for_unknown_are_no_class_unless_they_are_made_one(tmp_path):
    text = "slide,label\na,Yes\nb,No\nc,Not Reported\nd,Unknown\ne,[Discrepancy]\nf,None"
    table = read(tmp_path, text)
    assert [row.label for row in table.rows.values()] == ["Yes", "No", None, None, None, "None"]
    assert read(tmp_path, text, classes="unknown=CUP").rows["d"].label == "CUP"


@pytest.mark.parametrize(
    ("negative", "positive"),
    [
        ("Solid Tissue Normal", "Primary Tumor"),
        ("BRAF Wild Type", "BRAF mutant"),
        ("IDH-WT", "IDH-mut"),
        ("MGMT unmethylated", "MGMT methylated"),
        ("not amplified", "amplified"),
        ("MSI-L/MSS", "MSI-H"),
        ("low grade", "high grade"),
        ("1+", "3+"),
        ("nonMSIH", "MSIH"),
        ("WT", "Nonsense_Mutation"),
        ("Negative", "Low positive"),
    ],
)
def test_the_rarer_class_is_not_positive_if_its_name_says_otherwise(negative, positive):
    assert task_for([negative, positive, positive], background="none").positive == positive


def test_where_keeps_rows_and_classes_merges_and_drops_labels(tmp_path):
    text = (
        "slide,arm,year,label\na,A,1,>=3\nb,B,1.0,2\nc,C,1,2\nd,A,2,2\ne,a,1,1\nf,A,1,GX\na,C,1,x"
    )
    table = read(
        tmp_path,
        text,
        where=["arm=A", "arm=B", "year=1"],
        classes=[">=3=high", "1=low", "2=low", "GX="],
    )
    assert {s: row.label for s, row in table.labelled("abcdef").items()} == {
        "a": "high",
        "b": "low",
        "e": "low",
    }
    assert [table.rows[slide].unselected_by for slide in "cdf"] == [
        "--where",
        "--where",
        "--classes",
    ]
    with pytest.raises(InputError, match="holds A, B, C, a"):
        read(tmp_path, text, where="arm=D")
    with pytest.raises(InputError, match="no column called 'leg'"):
        read(tmp_path, text, where="leg=A")


def test_a_table_of_tcga_patients_joins_its_slides(tmp_path):
    slides = ["TCGA-AA-0001-01Z-00-DX1.F6E9", "TCGA-AA-0001-11A-01-TS1", "TCGA-AA-0002-01Z-00-DX1"]
    text = (
        "case_id,case_submitter_id,label\nu1,TCGA-AA-0001,x\nu2,TCGA-AA-0002,y\nu3,TCGA-AA-0003,y"
    )
    table = read(tmp_path, text, slides)
    assert [(row.patient[-1], row.label) for row in table.rows.values()] == [
        ("1", "x"),
        ("1", "x"),
        ("2", "y"),
    ]
    assert "'TCGA-AA-0003' (row 4" in " ".join(table.notes)
    assert list(table.labelled(slides)) == [slides[0], slides[2]]


def test_a_table_with_no_header_is_named_as_such(tmp_path):
    with pytest.raises(InputError, match=r"no header: its first row holds 'a\.svs'"):
        read(tmp_path, "a.svs,p1,tumor\nb.svs,p2,normal\n")


def test_thousands_of_trailing_commas_take_no_memory(tmp_path):
    text = "slide,label" + "," * 16_000 + "\n" + "".join(f"s{i},x\n" for i in range(2000))
    tracemalloc.start()
    table = read(tmp_path, text, ["s1"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (table.rows["s1"].label, peak < LARGEST_TABLE_BYTES + 20_000_000) == ("x", True)


REDCAP = """record_id,redcap_event_name,redcap_repeat_instrument,instance,label,weight,slide
1,first,,,benign,,
1,first,slides,1,,,a
1,first,slides,2,,,b
1,first,visits,1,,70,
1,first,visits,2,,72,
1,second,slides,1,,,c
2,first,slides,1,,,d
2,outcome,,,tumor,,
3,first,,,tumor,,
"""


def test_redcaps_slides_get_their_records_values_but_not_another_biopsys(tmp_path):
    table = read(tmp_path, REDCAP)
    found = {slide: (row.patient, row.label) for slide, row in table.rows.items()}
    assert found == {
        "a": ("1", "benign"),
        "b": ("1", "benign"),
        "c": ("1", None),
        "d": ("2", "tumor"),
    }
    assert table.nameless == [10]
    with pytest.raises(
        InputError, match="rows 5, 6 are of one record, and give 'weight' as '70', '72'"
    ):
        read(tmp_path, REDCAP, by="weight")


def test_redcaps_records_join_a_table_of_slides(tmp_path):
    (tmp_path / "slides.csv").write_text("record_id,slide\n2,e\n")
    patients = REDCAP.replace(",slide\n", ",note\n")
    table = read(
        tmp_path, patients, slide_table=tmp_path / "slides.csv", patient_column="record_id"
    )
    assert table.rows["e"].label == "tumor"


VISITS = """record_id,redcap_event_name,slide,label,days
1,start,a,alive,
1,first,,alive,100
1,last,,dead,409
"""


def test_redcap_takes_no_time_from_a_visit_whose_state_is_another(tmp_path):
    where = ["redcap_event_name=start", "redcap_event_name=last"]
    with pytest.raises(InputError, match="rows 2, 4 are of one record, and give 'label'"):
        read(tmp_path, VISITS, by="days", where=where)
    table = read(tmp_path, VISITS.replace("a,alive", "a,"), by="days", where=where)
    assert table.rows["a"].cells == {"label": "dead", "days": "409"}
    assert "another value than its slide's own row" in " ".join(read(tmp_path, VISITS).notes)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"classes": ["tumor=x", "tumuor=x"]}, "tumuor=x matches no label.*are normal, tumor"),
        ({"recode": "label:tumuor=x"}, "label:tumuor=x matches no cell.*holds normal, tumor"),
        ({"recode": "ER:1=x"}, "no column called 'ER'"),
    ],
)
def test_a_change_that_matches_nothing_is_refused_unless_it_is_the_folders(
    tmp_path, settings, said
):
    with pytest.raises(InputError, match=said):
        read(tmp_path, "slide,label\na,tumor\nb,normal", **settings)
    folder = OutputFolder(tmp_path / "out")
    write_config(folder.config, Settings(**settings))
    for config in (None, folder.config):
        inherited = resolve_settings({}, config, folder)
        table = read_labels(tmp_path / "t.csv", "ab", inherited, need_labels=True)
        assert table.rows["b"].label == "normal"
    for given in (resolve_settings(settings, None, folder), resolve_settings({}, folder.config)):
        with pytest.raises(InputError, match=said):
            read_labels(tmp_path / "t.csv", "ab", given, need_labels=True)


TUMOURS = [f"TCGA-AA-000{index}-01Z-00-DX1" for index in range(6)]
NORMALS = [f"TCGA-AA-000{index}-11A-01-TS1" for index in (0, 1, 7)]


def used(folder, labels, **settings):
    slides = TUMOURS + NORMALS
    rows = (f"{slide},{label},1" for slide, label in zip(slides, labels.split(), strict=True))
    table = read(folder, "\n".join(["slide,label,dead", *rows]), slides, **settings)
    return set(table.labelled(slides))


@pytest.mark.parametrize(
    ("labels", "settings"),
    [
        ("IDC ILC IDC ILC IDC ILC IDC ILC IDC", {}),
        ("10 20 30 40 50 60 10 20 70", {}),
        ("10 20 30 40 50 60 10 20 70", {"event": "dead"}),
    ],
)
def test_tcgas_normal_tissue_does_not_get_its_patients_cancer_label(tmp_path, labels, settings):
    assert used(tmp_path, labels, **settings) == set(TUMOURS)
    both = ["tcga_sample=tumor", "tcga_sample=normal"]
    assert used(tmp_path, labels, where=both, **settings) == {*TUMOURS, *NORMALS}


@pytest.mark.parametrize(
    "labels",
    [
        "1 1 1 1 1 1 0 0 0",
        "LUAD LUSC LUAD LUSC LUAD LUSC NT NT NT",
        "tumor tumor normal normal normal normal normal normal normal",
    ],
)
def test_a_study_of_tumour_against_normal_tissue_keeps_both(tmp_path, labels):
    assert used(tmp_path, labels) == {*TUMOURS, *NORMALS}
