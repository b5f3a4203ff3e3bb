"""Times, numbers, grades and biomarkers as clinics write them."""

import re
import shlex
import string
from contextlib import suppress

import numpy as np
import pandas
import pytest
import yaml
from hypothesis import given, strategies as st

from patchlight import InputError
from patchlight.cohort import vocabulary
from patchlight.cohort.labels import read_labels
from patchlight.settings import Settings
from tests.cohorts import TASK_SETTINGS, posed, read_csv, train, write_csv, write_outcome_bags

OF_TASK = {"survival": {"event": "b"}, "multilabel": {"target": ["a", "b"]}}


def read(task, *columns, names="abcd", repeat=1, **settings):
    """The targets of some columns' cells, what each cell was taken for, and the cautions."""
    table = {name: list(cells) * repeat for name, cells in zip(names, columns, strict=False)}
    named = {"task": task, "target": names[0]} | OF_TASK.get(task, {})
    task, truth = posed(table, **named | settings)
    values = task.targets([row.label for row in truth.rows.values()])
    taken = {(c.column, v.value): v.taken_for for c in truth.columns for v in c.values}
    cautions = " ".join(caution for column in truth.columns for caution in column.cautions)
    return values[: len(columns[0])].tolist(), taken, cautions


@pytest.mark.parametrize(
    "words",
    [
        ("1", "0"),
        ("1.0", "0.0"),
        ("Dead", "Alive"),
        ("1:DECEASED", "0:LIVING"),
        ("TRUE", "false"),
        ("1:Recurred/Progressed", "0:DiseaseFree"),
        ("1:DEAD WITH TUMOR", "0:ALIVE OR DEAD TUMOR FREE"),
        ("Relapse", "Lost to follow-up"),
    ],
)
def test_events(words):
    targets, taken, _ = read("survival", ["12,5", "0"], words)
    assert targets == [[12.5, 1], [0, 0]]
    assert [taken["b", word] for word in words] == ["an event", "censored"]


@pytest.mark.parametrize("name", ["censorship", "CNSR", "os_censored", "isAlive", "disease-free"])
def test_a_column_whose_name_says_censored_is_not_read_as_the_event(name):
    columns, about = (["5", "9", "7"], ["1", "0", "0"]), {"names": ["a", name]}
    with pytest.raises(InputError, match=f"suggests the opposite.*--censored {name}") as refusal:
        read("survival", *columns, **about, event=name)
    assert read("survival", *columns, **about, event=None, censored=name)[0][0] == [5, 0]
    recode = shlex.split(str(refusal.value).split("add ")[1].rstrip("."))[1::2]
    assert read("survival", *columns, **about, event=name, recode=recode)[0][0] == [5, 1]


def test_words_keep_their_meaning_in_a_column_of_censoring():
    assert read("survival", "59", ["Dead", "Alive"], event=None, censored="b")[0] == [
        [5, 1],
        [9, 0],
    ]
    with pytest.raises(InputError, match="give --event died"):
        read("survival", "59", "10", names=["a", "died"], event=None, censored="died")


@pytest.mark.parametrize(
    "settings", [{"classes": ["1=0", "2=1"]}, {"recode": ["B:1=censored", "b:2.0=event"]}]
)
def test_recoding_a_status_leaves_the_times_alone(settings):
    assert read("survival", "1122", "1212", **settings)[0] == [[1, 0], [1, 1], [2, 0], [2, 1]]


def test_a_recoding_belongs_to_one_column():
    her2, tp53 = ["0", "1", "3", "3"], ["0", "1", "1", "0"]
    targets, taken, _ = read("multilabel", her2, tp53, recode=["a:1=0", "a:3=1"])
    assert targets == [[0, 0], [0, 1], [1, 1], [1, 0]]
    assert (taken["a", "1"], taken["b", "1"]) == ("negative", "positive")
    with pytest.raises(InputError, match="no column called 'c'"):
        read("multilabel", her2, tp53, recode="c:1=0")


GDC = {
    "names": ["days_to_death", "vital_status", "days_to_last_follow_up"],
    "event": "vital_status",
}
TWO_TIMES = (
    ["10", "20", "'--", "'--", "'--"],
    ["Dead"] * 3 + ["Alive"] * 2,
    ["5", "'--", "8", "40", "50"],
)


def test_the_time_of_the_living_is_in_another_column():
    targets, *_ = read("survival", *TWO_TIMES, **GDC, follow_up="days_to_last_follow_up")
    assert targets == [[10, 1], [20, 1], [40, 0], [50, 0]]


@pytest.mark.parametrize("target", ["days_to_death", "days_to_last_follow_up"])
def test_one_of_two_times_is_refused_with_the_way_to_use_both(target):
    with pytest.raises(
        InputError, match="--target days_to_death --follow-up days_to_last_follow_up"
    ):
        read("survival", *TWO_TIMES, **GDC, target=target)


def test_times_that_only_the_censored_lack_are_refused_whatever_the_names():
    with pytest.raises(
        InputError, match=r"Of 3 slides read as censored, 3 have no time.*--follow-up"
    ):
        read("survival", ["1", "2", "", "", ""], "11000")


def times_without(dead, living):
    """The times and states of 100 dead and 200 living, of whom so many have no time."""
    times = [str(100 + 3 * index) for index in range(300)]
    times[:dead], times[100 : 100 + living] = [""] * dead, [""] * living
    return times, "1" * 100 + "0" * 200


@pytest.mark.parametrize(("dead", "living"), [(0, 20), (10, 0), (5, 100)])
def test_times_that_are_missing_mostly_for_one_state_are_refused(dead, living):
    times, states = times_without(dead, living)
    with pytest.raises(InputError, match=r"would bias the result.*'exclude'"):
        read("survival", times, states)
    exclude = ["no" if time else "yes" for time in times]
    targets = read("survival", times, states, exclude, names=["a", "b", "exclude"])[0]
    assert len(targets) == 300 - dead - living


@pytest.mark.parametrize(("dead", "living"), [(0, 4), (2, 0), (12, 15), (30, 60)])
def test_times_that_are_missing_by_chance_are_left_out(dead, living):
    assert len(read("survival", *times_without(dead, living))[0]) == 300 - dead - living


def test_an_empty_state_beside_events_alone_may_be_censored():
    columns = "5678", ["1", "", "1", ""]
    with pytest.raises(InputError, match="--recode b:=censored"):
        read("survival", *columns)
    assert read("survival", *columns, recode="b:=censored")[0] == [[5, 1], [6, 0], [7, 1], [8, 0]]
    assert read("survival", *columns, recode="b:=")[0] == [[5, 1], [7, 1]]


@pytest.mark.parametrize(
    ("starts", "ends"),
    [
        (["2020-01-02", "2020-02-03"], ["2020-01-13 00:00:00", "2020-03-04T10:30"]),
        (["02/01/2020", "3/2/2020"], ["13/01/2020", "04/03/2020"]),
        (["01/02/2020", "2/3/2020"], ["01/13/2020", "03/04/2020"]),
        (["02.01.20", "03.02.20"], ["13.01.20", "04.03.20"]),
        (["02JAN2020", "03FEB2020"], ["13-Jan-20", "4-Mar-20"]),
        (["20200102", "20200203"], ["January 13, 2020", "March 4, 2020"]),
    ],
)
def test_times_from_two_dates(starts, ends):
    assert read("survival", ends, "10", starts, start="c")[0] == [[11, 1], [30, 0]]


@pytest.mark.parametrize(
    ("starts", "ends", "problem"),
    [
        (["02/01/2020", "03/02/2020"], ["12/01/2020", "04/03/2020"], "which number is the day"),
        (["2020-01-02", "2020-02-03"], ["12/01/2020", "04/03/2020"], "which number is the day"),
        (["2020-01-02", "2020-02-03"], ["13/01/2020", "03/14/2020"], "dates in one form"),
        (["2020-01-02", "2020-02-03"], ["13/01/2020", "2020-04-03"], "dates in one form"),
        (
            ["1900-01-01", "2020-02-03"],
            ["2020-01-13", "9999-12-31"],
            "(?s)'9999-12-31'.*'1900-01-01'",
        ),
        (["2020-01-02", "2020-02-03"], ["2020-01-01", "2020-04-03"], "rows 2 end before"),
        (["2015", "2016"], ["2019", "2021"], "dates in one form"),
    ],
)
def test_dates_that_are_not_clear(starts, ends, problem):
    with pytest.raises(InputError, match=problem):
        read("survival", ends, "10", starts, start="c")


def test_numbers():
    targets, taken, _ = read(
        "regression", ["0,5", "-1.25", "1e3", " 7 ", "NA", "\u22122", ".", "#NULL!"]
    )
    assert targets == [0.5, -1.25, 1000, 7, -2]
    assert taken == {("a", "\u22122 to 1e3"): "the number to predict"} | dict.fromkeys(
        [("a", "NA"), ("a", "."), ("a", "#NULL!")], "unknown"
    )


def test_percentages_and_a_value_that_the_user_gives_for_a_bound():
    targets, taken, _ = read("regression", ["5%", "12,5 %", "0", "<1%"], recode="a:<1%=0.5%")
    assert (targets, taken["a", "<1%"]) == ([5, 12.5, 0, 0.5], "0.5%, the number to predict")


@pytest.mark.parametrize(
    "grades",
    [
        ["G1", "G2", "G3"],
        ["I", "II", "IV", "V", "IX"],
        ["Stage IA", "Stage IB", "Stage II", "Stage IIIC"],
        ["pT1a", "pT1b", "T2", "ypT3"],
        ["2", "9", "10"],
        ["-2", "-1", "0", "1"],
        ["low", "intermediate", "High"],
        ["Well differentiated", "Moderately differentiated", "Poorly differentiated"],
        ["0", "1+", "2+", "3+"],
        ["0+0", "3+3", "3 + 4", "Gleason 4+3=7", "8 (4+4)", "4+5", "5+4"],
    ],
)
def test_grades(grades):
    targets, taken, _ = read("ordinal", grades[::-1])
    assert targets == list(range(len(grades)))[::-1]
    assert list(taken) == [("a", grade) for grade in grades]


def test_one_grade_in_several_spellings():
    assert read("ordinal", ["G2", "g2", "Grade 2", "II", "G1"])[0] == [1, 1, 1, 1, 0]


@pytest.mark.parametrize(
    ("negative", "positive"),
    [
        ("WT", "Nonsense_Mutation"),
        ("wild type", "nonsynonymous"),
        ("Negative", "Low positive"),
        ("MSI-L", "MSI-H"),
        ("nonMSIH", "MSIH"),
        ("IDH-WT", "IDH-mut"),
        ("ER-", "ER+"),
        ("Negative (1+)", "Positive (3+)"),
        ("not amplified", "amplified"),
        ("low", "high"),
        ("retained", "loss"),
    ],
)
def test_biomarkers(negative, positive):
    assert read("multilabel", [negative, positive], "01", repeat=2)[0] == [[0, 0], [1, 1]]


def test_biomarkers_of_which_some_are_unknown():
    columns = ["Positive", "negative", "Not Evaluated", "+"], ["WT", "mutated", "1", ""]
    np.testing.assert_equal(
        read("multilabel", *columns, repeat=2)[0], [[1, 0], [0, 1], [np.nan, 1], [1, np.nan]]
    )


@pytest.mark.parametrize(
    ("task", "columns", "problem"),
    [
        ("survival", (["5", "-3"], "10"), r"from 0 up.*'-3' \(1 slide, from row 3\)"),
        ("survival", ("53", ["Alive", "0"]), "No slide has an event"),
        ("survival", ("53", "12"), "has '2'.*It reads '1' as an event"),
        ("survival", ("53", ["1:Alive", "0:Dead"]), "'1:Alive'.*'0:Dead'"),
        ("survival", ("55", "10"), "the same time"),
        ("survival", (["2020-01-05", "2021-01-05"], "10"), "--start"),
        ("regression", (["7", "<5", "9"],), "has '<5'"),
        ("regression", (["850", "1,200"],), "thousands, but has '1,200'"),
        ("regression", (["8.5", "1,200"],), "thousands, but has '1,200'"),
        ("regression", (["50%", "0.2", "30%"],), "has '0.2'"),
        ("regression", (["5 mm", "2 cm", "7 mm"],), "has '2 cm'"),
        ("regression", ("44",), "Every slide has 4"),
        ("ordinal", (["G1", "G2", "GX"],), "has 'GX'"),
        ("ordinal", (["T1", "T2", "N1"],), "has 'N1'"),
        ("ordinal", (["3+3", "3+4", "7", "3+4=8"],), "has '7'.*'3.4=8'"),
        ("ordinal", (["ductal", "lobular"],), "has 'ductal'.*'lobular'"),
        ("multilabel", (["0", "1+", "2+", "3+"], "0101"), r"has '1\+'.*'2\+'"),
        ("multilabel", (["negative", "low", "positive"], "010"), "has 'low'"),
        (
            "multilabel",
            (["negative", "not negative", "false positive"], "010"),
            "'not negative'.*'false pos",
        ),
        ("multilabel", ("101", "101"), "'a' is negative in 1 patient"),
    ],
)
def test_what_is_not_clear_is_refused(task, columns, problem):
    with pytest.raises(InputError, match=problem):
        read(task, *columns)


AGES = [str(age) for age in range(40, 88, 2)]


def test_all_columns_are_refused_at_once_with_options_that_work_as_pasted():
    columns = ["0", "it's 1+", "3+"] * 8, ["WT", "a: b=c", "mutated"] * 8, [*AGES[1:], ">89"]
    columns[1].reverse()
    with pytest.raises(InputError) as refusal:
        read("multilabel", *columns, by="c")
    *_, options, _, block = str(refusal.value).splitlines()
    assert "'it's 1+' (8 slides, from row 3)" in str(refusal.value)
    assert shlex.split(options)[1::2] == yaml.safe_load(block)["recode"]
    _, taken, _ = read("multilabel", *columns, by="c", **yaml.safe_load(block))
    assert taken["a", "it's 1+"] == taken["b", "a: b=c"] == taken["c", ">89"] == "unknown"


@pytest.mark.parametrize("odd", [">89", "90+", "9O", "old"])
def test_one_word_among_numbers_is_refused_in_every_use(odd):
    ages, times = [*AGES, odd], [str(time) for time in range(25)]
    for task, columns, by in (
        ("survival", (times, "1" * 25, ages), "c"),
        ("survival", (ages, "1" * 25), ()),
        ("regression", (ages,), ()),
    ):
        with pytest.raises(InputError, match=r"' \(1 slide, from row 26\)"):
            read(task, *columns, by=by)
    with pytest.raises(InputError, match="no classes"):
        read("classification", ages)


def test_hospitals_codes_are_groups_though_most_are_numbers():
    sites = [*AGES[3:], "3C", "A2", "BH"]
    assert read("regression", AGES, sites, by="b")[1]["b", "46"] == "a subgroup"


@pytest.mark.parametrize(
    ("task", "values", "code"),
    [
        ("regression", AGES, "-999"),
        ("regression", AGES, "-9"),
        ("regression", AGES, "999.0"),
        ("regression", AGES, "99"),
        ("regression", AGES, "-1"),
        ("ordinal", "123", "9"),
        ("ordinal", "12345", "9"),
        ("classification", "01", "99"),
    ],
)
def test_a_code_for_a_missing_value_is_questioned_until_it_is_settled(task, values, code):
    whole = code.removesuffix(".0")
    with pytest.raises(
        InputError, match=f"(?s)code for a missing value: '{whole}'.*--missing={whole}"
    ):
        read(task, [*values, code])
    assert len(read(task, [*values, code], missing=float(code))[0]) == len(values)
    kept, _, cautions = read(task, [*values, code], recode=f"a:{code}={code}")
    assert (len(kept), cautions) == (len(values) + 1, "")


def test_a_plain_value_is_not_taken_for_a_code():
    for values in (
        ["6", "7", "8", "9"],
        [*AGES, "88"],
        [*AGES[:-3], "88"],
        ["0", "10", "50", "90", "99"],
        ["-9", "-3", "4"],
    ):
        assert read("regression", values)[0] == list(map(float, values))


def test_a_code_of_one_column_is_not_dropped_from_another_where_it_is_a_value():
    columns, about = (["5", "9", "20"], "129"), {"by": "b", "missing": "9"}
    with pytest.raises(InputError, match=r"also drops 9 from 'a'.*--recode a:9=9"):
        read("regression", *columns, **about)
    assert read("regression", *columns, **about, recode="a:9=9")[0] == [5, 9, 20]
    assert read("regression", *columns, **about, recode="a:9=")[0] == [5, 20]
    assert read("regression", columns[0], missing="9")[0] == [5, 20]


KNOWN = [
    "positive",
    "negative",
    "non",
    "not",
    "no",
    "dead",
    "alive",
    "high",
    "low",
    "+",
    "-",
    "1",
    "G2",
    "normal",
    "tumor",
]
# No word of the vocabulary holds a q.
strange = st.builds("{}q{}".format, *[st.text(string.ascii_letters, max_size=3)] * 2)
known = st.lists(st.sampled_from(KNOWN), max_size=2)


@given(known, strange, known, st.sampled_from(["", " ", "_", "-", ":", "/", " (", "."]))
def test_no_value_with_an_unknown_word_is_given_a_meaning(before, word, after, mark):
    value = mark.join([*before, word, *after])
    for task, columns in (
        ("multilabel", (["positive", "negative", value], "010")),
        ("survival", ("123", ["dead", "alive", value])),
        ("survival", (["1", "2", value], "101")),
        ("ordinal", (["G1", "G2", value],)),
        ("ordinal", (["low", "high", value],)),
        ("regression", (["1", "2", value],)),
    ):
        with pytest.raises(InputError, match="without a guess"):
            read(task, *columns, repeat=2)
    task, truth = posed({"label": [value, "tumor"]})
    assert (task.background, len(truth.rows)) == (None, 2)


@given(st.text("0123456789+-.,%()=<> eIVGT", min_size=1, max_size=6))
def test_any_cell_is_refused_or_shown_with_what_it_was_taken_for(cell):
    for task in ("regression", "ordinal", "classification"):
        with suppress(InputError):
            targets, taken, _ = read(task, ["2", "3", cell])
            is_unknown = "unknown" in taken.values()
            assert len(targets) == 3 - is_unknown
            assert is_unknown == (vocabulary.present(cell) is None)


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


STATES = ["1", "0", "1", "0"]


@pytest.mark.parametrize(
    ("columns", "names", "settings", "said"),
    [
        (
            [["100 days", "", "90 days", ""], STATES, ["", "4 months", "", "5 months"]],
            "abc",
            {"follow_up": "c"},
            "one unit",
        ),
        (
            [["9", "", "8", ""], STATES, ["", "4", "", "5"]],
            ["a_days", "b", "c (months)"],
            {"follow_up": "c (months)"},
            "one unit",
        ),
        ([["100", "3 months", "90", "80"], STATES], "ab", {}, "has '3 months'"),
        ([["20100411", "20180809", "20120101", "20130101"], STATES], "ab", {}, "--start COLUMN"),
        ([["43831", "44100", "44200", "44300"], STATES], "ab", {}, "Excel"),
        ([STATES[::-1], STATES], ["a", "no_event"], {"event": "no_event"}, "opposite"),
        (
            [STATES[::-1], STATES],
            ["a", "Status (0=dead, 1=alive)"],
            {"event": "Status (0=dead, 1=alive)"},
            "opposite",
        ),
    ],
)
def test_times_and_states_that_would_be_misread_are_refused(columns, names, settings, said):
    with pytest.raises(InputError, match=said):
        read("survival", *columns, names=names, **settings)


def test_not_censored_is_an_event():
    values = read("survival", "5678", STATES, names=["a", "not_censored"], event="not_censored")[0]
    assert [event for _, event in values] == [1, 0, 1, 0]


@pytest.mark.parametrize(
    ("scores", "recode"), [(["-", "+", "++", "+++"], ["a:++="]), ("0123", ["a:2=", "a:3=positive"])]
)
def test_the_weakest_score_of_a_stain_is_no_yes(scores, recode):
    with pytest.raises(InputError, match=re.escape(f"has '{scores[1]}'")):
        read("multilabel", scores, STATES, repeat=3, recode=recode)
    values = read(
        "multilabel", scores, STATES, repeat=3, recode=[*recode, f"a:{scores[1]}=negative"]
    )[0]
    assert [values[1][0], values[3][0]] == [0, 1]


def test_of_fractions_and_percentages_the_fewer_are_questioned():
    with pytest.raises(InputError, match=r"has '40%' \(1 slide, from row \d\)\."):
        read("regression", ["0.05", "0.2", "0.3", "40%"])


def as_advised(task, *columns, **settings):
    """What is read with the options that the refusal prints."""
    with pytest.raises(InputError) as refusal:
        read(task, *columns, **settings)
    (block,) = re.findall("recode: .*", str(refusal.value))
    return read(task, *columns, **settings, **yaml.safe_load(block))


@pytest.mark.parametrize(
    ("cells", "meant"),
    [
        (["0.05", "87", "30", "45"], [5, 87, 30, 45]),
        (["0.05", "0.005", "87", "30", "45"], [5, 0.5, 87, 30, 45]),
        (["0.05", "0.2", "0.3", "87"], [0.05, 0.2, 0.3, 0.87]),
        (["0.07", "12.5", "20", "30", "45", "60"], [7, 12.5, 20, 30, 45, 60]),
    ],
)
def test_excels_fractions_among_percentages_are_refused_with_their_values(cells, meant):
    assert as_advised("regression", cells)[0] == meant


def test_small_measurements_are_no_fractions():
    assert read("regression", ["0.5", "1.3", "7.2", "45"])[0][0] == 0.5
    assert read("regression", ["0.5", "3", "45"], names=["age"])[0][0] == 0.5
    assert read("regression", ["0.5", "3", "45"], recode="a:0.5=0.5")[0][0] == 0.5
    assert read("survival", ["0.5", "3", "45"], "101")[0][0] == [0.5, 1]


@pytest.mark.parametrize(
    "word", ["pending", "Pending IHC", "awaiting review", "TBD", "not yet reported", "in progress"]
)
def test_a_diagnosis_that_is_still_to_come_is_unknown(word):
    targets, taken, _ = read("classification", ["benign", "tumor", word])
    assert (targets, taken["a", word]) == ([0, 1], "unknown")


@pytest.mark.parametrize("word", ["Equivocal", "n.d.", "tumor?", "non-diagnostic", "see comment"])
def test_an_undecided_diagnosis_is_a_class_only_if_the_user_says_so(word):
    cells = ["benign", "tumor", word]
    assert as_advised("classification", cells)[0] == [0, 1]
    assert len(set(read("classification", cells, recode=f"a:{word}={word}")[0])) == 3


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ("tumor", "tumour"),
        ("tumor", "Tumors"),
        ("tumor", "tumr"),
        ("normal", "nromal"),
        ("benign", "bening"),
        ("benign", "benigne"),
        ("leukemia", "leukaemia"),
        ("non-tumor", "non_tumor"),
        ("ductal carcinoma", "ductal carcnioma"),
        ("positive", "pos"),
        ("G2", "Grade 2"),
    ],
)
def test_one_class_in_two_spellings_is_refused_and_merged_as_advised(usual, other):
    cells = [usual, usual, other, "something else"]
    first, _, second, _ = as_advised("classification", cells)[0]
    assert first == second
    assert len(set(read("classification", cells, recode=f"a:{other}={other}")[0])) == 3


@pytest.mark.parametrize(
    "classes",
    [
        "LUAD,LUSC,IDC,ILC,DCIS,LCIS,NSCLC,SCLC,HGSOC,LGSOC",
        "ccRCC,chRCC,pRCC,KIRC,KIRP,KICH,COAD,READ",
        "grade 1,grade 2,grade 3",
        "MSI,MSS,MSI-H,MSI-L,pMMR,dMMR",
        "LumA,LumB,Luminal A,Luminal B,luminalc,luminald",
        "stageI,stageII,stageIII,stageIV",
        "negative,itc,micro,macro,micrometastasis,macrometastasis",
        "typical,atypical,hyperplasia,hypoplasia,adenoma,adenosis",
        "ER+/PR-,ER-/PR+,ER+/PR+,ER-/PR-",
        "3+4,4+3,1-2,12",
        "-,+,++",
        "lobular,tubular,osteoblastoma,osteoclastoma,male,female",
    ],
)
def test_classes_whose_names_are_alike_stay_apart(classes):
    assert len(set(read("classification", classes.split(","))[0])) == classes.count(",") + 1


def test_a_models_class_in_another_spelling_is_not_advised_away():
    task, _ = posed({"label": ["normal", "tumor"]})
    table = pandas.DataFrame({"slide": ["a", "b"], "label": ["normal", "tumour"]})
    with pytest.raises(InputError, match="--recode label:tumour=tumor"):
        task.truth(read_labels(table, "ab", Settings(), need_labels=True), "ab")


@pytest.mark.parametrize("name", ["hospital", "Centre_ID", "batch_no", "icd_code", "tumor_site"])
def test_numbers_that_are_codes_are_groups(name):
    codes = [*map(str, range(1, 12)), "99"] * 2
    for option, meaning in (("by", "a subgroup"), ("covariate", "a covariate's group")):
        taken = read("regression", AGES, codes, names=["a", name], **{option: name})[1]
        assert taken[name, "11"] == taken[name, "99"] == meaning


@pytest.mark.parametrize("name", ["days_in_hospital", "node_number", "hospital_stay"])
def test_counts_stay_numbers(name):
    assert (name, "40 to 86") in read("regression", AGES, AGES, names=["a", name], by=name)[1]
