"""Finding the patients, and refusing a table that seems to repeat them without saying so."""

import re
import shlex
import uuid

import numpy as np
import pandas
import pytest

import patchlight
from patchlight import InputError
from patchlight.cohort.columns import columns_text
from patchlight.cohort.labels import read_labels
from patchlight.settings import Settings
from patchlight.store.config import as_inherited
from patchlight.tasks.catalog import read_task
from tests.cohorts import bag, read_csv, train, write_csv

# 24 patients have three slides each, and one label.
PATIENTS = [index // 3 for index in range(72)]
PLAIN = [f"slide_{index:03d}" for index in range(72)]
LABELS = ["ab"[patient % 2] for patient in PATIENTS]


def read(columns=(), slides=PLAIN, labels=LABELS, **settings):
    table = pandas.DataFrame({"slide": slides, "label": labels} | dict(columns))
    return read_labels(table, slides, Settings(**settings), need_labels=True)


def patients_of(labels):
    return pandas.factorize(np.array([row.patient for row in labels.rows.values()]))[0].tolist()


def advised(refusal):
    """The first option that a refusal offers, as a setting."""
    option, value, *_ = shlex.split(re.findall("patients, give (.*)", str(refusal.value))[0])
    return {option[2:].replace("-", "_"): value}


def hashed(number):
    return uuid.uuid5(uuid.NAMESPACE_OID, str(number))


@pytest.mark.parametrize(
    "name",
    [
        "subject_id",
        "Participant",
        "donor",
        "MRN",
        "PatientID",
        "Patient No.",
        "patient.id",
        "pt_id",
        "USUBJID",
        "case_submitter_id",
        "bcr_patient_barcode",
    ],
)
def test_the_usual_names_for_a_patient(name):
    labels = read({name: PATIENTS})
    assert (labels.has_patients, patients_of(labels)) == (True, PATIENTS)


def test_of_cases_and_the_people_who_had_them_the_people_are_the_patients():
    assert patients_of(read({"case_id": range(72), "mrn": PATIENTS})) == PATIENTS
    assert patients_of(read({"case": ["case", "control"] * 36, "subject": PATIENTS})) == PATIENTS


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("accession", "S12-{:04d}".format),
        ("specimen", "{}".format),
        ("id", "{}".format),
        ("hospital_number", "80{:05d}".format),
        ("who", "P{:02d}".format),
        ("group", "{}".format),
        ("source", hashed),
        ("patient_name", lambda patient: f"Name{chr(65 + patient)}"),
    ],
)
@pytest.mark.parametrize("seed", [None, 0])
def test_a_column_like_an_id_is_refused_and_its_remedies_work(name, value, seed):
    order = range(72) if seed is None else np.random.default_rng(seed).permutation(72)
    table = {name: [value(PATIENTS[i]) for i in order], "label": [LABELS[i] for i in order]}
    with pytest.raises(InputError, match=r"(?s)72 slides into 24 groups.*--patient-pattern") as no:
        read(table)
    assert advised(no) == {"patient_column": name}
    assert len(set(patients_of(read(table, **advised(no))))) == 24
    assert not read(table, patient_column="none").has_patients


@pytest.mark.parametrize(
    "name",
    [
        lambda patient, part: f"patient_{patient:03d}_node_{part}",
        lambda patient, part: f"S{12 + patient % 3}-{345 + patient}_A{part + 1}",
        lambda patient, part: f"H19-{1000 + 37 * patient}{'ABC'[part]}",
        lambda patient, part: f"{('HE', 'ER', 'PR')[part]}_P{patient}",
        lambda patient, part: f"{patient}_{part}",
        lambda patient, part: f"C3L-{patient:05d}-2{part}",
        lambda patient, part: f"GTEX-1{chr(65 + patient)}7F-0{part}26",
        lambda patient, part: f"{700100 + patient}_{hashed((patient, part))}",
        lambda patient, part: f"scan{patient}{('', ' (2)', '_rescan')[part]}",
        lambda patient, part: f"TCGA-A{patient % 4}-{patient:04d}_DX{part}",
    ],
)
def test_names_that_repeat_a_patient_are_refused_with_a_pattern_that_works(name):
    slides = [name(patient, index % 3) for index, patient in enumerate(PATIENTS)]
    with pytest.raises(InputError, match="--patient-column none") as refusal:
        read(slides=slides)
    labels = read(slides=slides, **advised(refusal))
    assert (labels.has_patients, patients_of(labels)) == (True, PATIENTS)
    with pytest.raises(InputError, match="names put 72 slides into 24 groups"):
        read({"case_id": slides}, slides)
    assert not read(slides=slides, patient_column="none").has_patients


@pytest.mark.parametrize(
    "name",
    [
        "slide_{:03d}".format,
        "f{:03d}".format,
        "{}".format,
        lambda index: str(hashed(index)),
        lambda index: hashed(index).hex,
        lambda index: hashed(index).hex[:6],
        lambda index: f"{('tumor', 'normal')[index % 2]}_{index // 2:03d}",
        lambda index: f"batch{index // 6}_{index % 6}",
        lambda index: f"S{10 + index % 12}-{100 + 7 * index}",
        lambda index: f"{2010 + index // 6}_{index % 6}",
        lambda index: f"2021-03-{index // 4 + 1:02d} 12.{index % 4}0.11",
        lambda index: f"S19-{4000 + index}_A{index % 3}_p53",
        lambda index: f"1.2.840.{5000 + index // 3}.{index}",
    ],
)
def test_a_plain_table_trains_and_says_nothing_of_patients(name):
    slides, settings = [name(index) for index in range(72)], Settings()
    labels = read(slides=slides, labels=np.random.default_rng(0).choice(["a", "b"], 72))
    task = read_task(labels, slides, settings)
    truth = task.truth(labels, slides)
    said = [task.cohort(truth.rows, 3).describe(), columns_text(truth.columns), *labels.notes]
    assert not labels.has_patients
    assert "patient" not in " ".join(said).lower()


@pytest.mark.parametrize("seed", range(3))
def test_clinical_columns_are_no_ids(seed):
    rng = np.random.default_rng(seed)
    marker = rng.integers(1, 60, 72)
    columns = {
        "age": [40 + patient for patient in PATIENTS],
        "batch_id": [f"B{patient}" for patient in PATIENTS],
        "scanned": [f"2020-01-{patient + 1:02d}" for patient in PATIENTS],
        "Ki67": marker,
        "psa": rng.integers(1, 30, 72) / 10,
        "pT": rng.choice([f"pT{t}{part}" for t in "1234" for part in "abc"], 72),
        "block": rng.choice([f"{letter}{n}" for letter in "ABCD" for n in "123"], 72),
        "biopsy_number": rng.integers(1, 13, 72),
        "icd": [f"C{50 + patient}.9" for patient in PATIENTS],
        "donor": rng.choice(["living", "deceased"], 72),
        "sample_id": [f"X{index}" for index in range(72)],
    }
    assert not read(columns, labels=np.where(marker > 20, "high", "low")).has_patients


def test_patients_that_excel_has_rounded_are_refused():
    with pytest.raises(InputError, match=r"1\.23E\+11.*rounded"):
        read({"patient": ["1.23E+11", "1.24E+11"] * 36})
    exact = [f"1.234567890{patient:02d}E+11" for patient in PATIENTS]
    assert patients_of(read({"patient": exact})) == PATIENTS


def test_a_pattern_must_find_every_labelled_slides_patient():
    with pytest.raises(InputError, match="finds no patient in the names slide_010"):
        read(patient_pattern=r"_(00\d)")


def test_a_pattern_joins_a_table_of_patients():
    table = pandas.DataFrame({"subject_id": ["P1", "P2"], "label": ["a", "b"]})
    settings = Settings(patient_pattern="(P[0-9]+)")
    labels = read_labels(table, ["P1_a", "P1_b", "P2_a"], settings, need_labels=True)
    assert [(r.patient, r.label) for r in labels.rows.values()] == [("P1", "a")] * 2 + [("P2", "b")]


def test_a_folders_patient_column_need_not_be_in_another_table():
    table = pandas.DataFrame({"slide": PLAIN, "label": LABELS, "donor": PATIENTS})
    given = Settings(patient_column="who")
    with pytest.raises(InputError, match="no column called 'who'"):
        read_labels(table, PLAIN, given, need_labels=True)
    labels = read_labels(table, PLAIN, as_inherited(given, "patient_column"), need_labels=True)
    assert patients_of(labels) == PATIENTS


def test_a_column_called_patient_that_holds_slides_is_refused_and_then_trains_by_pattern(tmp_path):
    (tmp_path / "bags").mkdir()
    rows = []
    for index, patient in enumerate(PATIENTS[:36]):
        name = f"patient_{patient:03d}_node_{index % 3}"
        np.save(tmp_path / "bags" / f"{name}.npy", bag(0, index))
        rows.append({"patient": f"{name}.tif", "label": LABELS[index]})
    table = write_csv(tmp_path / "labels.csv", rows)
    with pytest.raises(InputError) as refusal:
        train(tmp_path, slide_column="patient")
    assert advised(refusal) == {"patient_pattern": "(patient_[0-9]+)"}
    result = train(tmp_path, slide_column="patient", epochs=1, **advised(refusal))
    predictions = read_csv(result.folder / "predictions.csv")
    assert len({(row["slide"][:11], row["patient"], row["fold"]) for row in predictions}) == 12
    assert patchlight.evaluate(result.folder, labels=table).metrics["patients"] == 12
