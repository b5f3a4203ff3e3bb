"""Labels as typed values and as stored text, and the table of measures."""

import pytest

from patchlight.errors import InputError
from patchlight.tasks.catalog import TASKS
from patchlight.tasks.multilabel import Multilabel
from patchlight.tasks.regression import Regression
from patchlight.tasks.scoring import MEASURE_NAMES
from patchlight.tasks.survival import Survival
from patchlight.tasks.survival_times import TimeToEvent

SURVIVAL = Survival("days", ("risk",))
MARKERS = Multilabel(None, ("ER", "PR", "HER2"))
ODD_MARKERS = Multilabel(None, ("CD4+, CD8-", "p53 (mut?)"))


@pytest.mark.parametrize(
    ("task", "label", "text"),
    [
        (SURVIVAL, TimeToEvent(12.0, had_event=True), "event at 12"),
        (SURVIVAL, TimeToEvent(0.00001, had_event=False), "censored at 1e-05"),
        (Regression("score", ("score",)), -2.5, "-2.5"),
        (MARKERS, {"ER": True, "PR": False, "HER2": None}, "ER+, PR-, HER2?"),
        (ODD_MARKERS, {"CD4+, CD8-": True, "p53 (mut?)": False}, "CD4+, CD8-+, p53 (mut?)-"),
    ],
)
def test_a_label_is_stored_as_text_and_read_back(task, label, text):
    assert task.format_label(label) == text
    assert task.parse_label(text) == label


def test_a_stored_label_of_other_targets_is_refused():
    with pytest.raises(InputError, match="ER, PR"):
        MARKERS.parse_label("PR+, ER-, HER2?")


def test_every_measure_has_a_name_and_shared_keys_have_the_classifiers():
    for task in TASKS.values():
        assert task.scoring_type.measures.keys() <= MEASURE_NAMES.keys()
    assert MEASURE_NAMES["auroc"] == "AUROC"
    assert MEASURE_NAMES["accuracy"] == "Accuracy"
