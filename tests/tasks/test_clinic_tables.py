"""Times, numbers, grades and biomarkers as clinics write them."""

import numpy as np
import pytest

from patchlight import InputError
from patchlight.cohort.labels import read_labels
from patchlight.store.settings import Settings
from patchlight.tasks.catalog import read_task
from tests.cohorts import TASK_SETTINGS, read_csv, train, write_csv, write_outcome_bags


@pytest.fixture
def read(tmp_path):
    """Gives the targets of some columns' cells, and how they were understood."""

    def targets(task, *columns, repeat=1, **settings):
        cells = list(zip(*columns, strict=True)) * repeat
        rows = [
            {"slide": f"s{i:03d}", **dict(zip("ab", c, strict=False))} for i, c in enumerate(cells)
        ]
        named = {"survival": {"event": "b"}, "multilabel": {"target": ["a", "b"]}}.get(task, {})
        settings = Settings(**{"task": task, "target": "a", "folds": 2} | named | settings)
        slides = [row["slide"] for row in rows]
        labels = read_labels(
            write_csv(tmp_path / "t.csv", rows), slides, settings, need_labels=True
        )
        posed = read_task(labels, slides, settings)
        cohort = posed.cohort(labels, slides, 2)
        values = posed.targets([row.label for row in cohort.rows.values()])
        return values[: len(columns[0])].tolist(), " ".join(posed.notes)

    return targets


@pytest.mark.parametrize(
    "words",
    [
        ("1", "0"),
        ("1.0", "0.0"),
        ("Dead", "Alive"),
        ("1:DECEASED", "0:LIVING"),
        ("TRUE", "false"),
        ("1:Recurred/Progressed", "0:DiseaseFree"),
    ],
)
def test_events(read, words):
    targets, note = read("survival", ["12,5", "0"], words)
    assert targets == [[12.5, 1], [0, 0]]
    assert f"'{words[0].removesuffix('.0')}' is an event" in note


def test_numbers(read):
    targets, note = read("regression", ["0,5", "-1.25", "1e3", " 7 ", "NA", "\u22122"])
    assert targets == [0.5, -1.25, 1000, 7, -2]
    assert "from -2 to 1000" in note


@pytest.mark.parametrize(
    "grades",
    [
        ["G1", "G2", "G3"],
        ["I", "II", "IV", "V", "IX"],
        ["Stage IA", "Stage IB", "Stage II", "Stage IIIC"],
        ["2", "9", "10"],
        ["low", "intermediate", "High"],
        ["Well differentiated", "Moderately differentiated", "Poorly differentiated"],
        ["0", "1+", "2+", "3+"],
    ],
)
def test_grades(read, grades):
    targets, note = read("ordinal", grades[::-1])
    assert targets == list(range(len(grades)))[::-1]
    assert " < ".join(grades) in note


def test_one_grade_in_several_spellings(read):
    assert read("ordinal", ["G2", "g2", "Grade 2", "II", "G1"])[0] == [1, 1, 1, 1, 0]


def test_biomarkers_of_which_some_are_unknown(read):
    columns = ["Positive", "negative", "Not Evaluated", "+"], ["WT", "mutated", "1", ""]
    targets, note = read("multilabel", *columns, repeat=2)
    np.testing.assert_equal(targets, [[1, 0], [0, 1], [np.nan, 1], [1, np.nan]])
    assert "'mutated', '1' (4) is positive" in note


@pytest.mark.parametrize(
    ("task", "columns", "problem"),
    [
        ("survival", (["5", "-3"], ["1", "0"]), "row 3 has '-3'.*cannot be negative"),
        ("survival", (["5", "3"], ["Alive", "0"]), "No slide has an event"),
        ("survival", (["5", "3"], ["1", "2"]), "row 3 has '2'.*neither an event nor censored"),
        ("survival", (["2020-01-05", "3"], ["1", "0"]), "row 2 has '2020-01-05'"),
        ("regression", (["7", "<5", "9"],), "row 3 has '<5'.*no numbers"),
        ("regression", (["850", "1,200"],), "row 3 has '1,200'.*thousands"),
        ("regression", (["4", "4"],), "Every slide has 4"),
        ("ordinal", (["G1", "G2", "GX"],), "row 4 has 'GX'.*order is not clear"),
        ("ordinal", (["ductal", "lobular"],), "row 2 has 'ductal'.*order is not clear"),
        ("multilabel", (["1", "0", "Equivocal"], ["1", "0", "1"]), "row 4 has 'Equivocal'"),
        ("multilabel", (["1", "0", "1"], ["1", "0", "1"]), "'a' is negative in 1 patient"),
    ],
)
def test_what_is_not_clear_is_refused_with_its_rows(read, task, columns, problem):
    with pytest.raises(InputError, match=problem):
        read(task, *columns)


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"target": "score"}, "--task regression"),
        ({"target": "days"}, "--task survival"),
        ({"target": "days", "event": "status"}, "--task survival"),
        ({"target": ["ER", "TP53"]}, "--task multilabel"),
        ({"task": "survival", "target": "days"}, "--event"),
    ],
)
def test_a_forgotten_option_is_named(outcomes, tmp_path, settings, remedy):
    with pytest.raises(InputError, match=remedy):
        train(outcomes, tmp_path, **settings)


def test_a_patient_who_lacks_one_target_trains_the_others(tmp_path):
    rows = write_outcome_bags(tmp_path, 60)
    halves = [row | {("ER", "TP53")[i % 2]: ""} for i, row in enumerate(rows)]
    write_csv(tmp_path / "labels.csv", halves)
    result = train(tmp_path, **TASK_SETTINGS["multilabel"])
    by_target = result.metrics["patient"]["targets"]
    assert (by_target["ER"]["n"], by_target["TP53"]["n"]) == (30, 24)
    assert by_target["ER"]["auroc"] > 0.85
    assert all(row["p_ER"] for row in read_csv(result.folder / "patients.csv"))
