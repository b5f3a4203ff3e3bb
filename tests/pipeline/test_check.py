"""`check` refuses whatever `run` would, and in the same words."""

import pytest

import patchlight
from patchlight import InputError

SLIPS = [
    {"model": "mivae", "neighbours": True},
    {"model": "embedding-max", "position": "predictor"},
    {"model": "lesion-detector", "background": "none"},
    {"model": "lesion-detector", "position": "both"},
    {"model": "nowhere:Model"},
    {"model": "json:JSONDecoder"},
    {"folds": 7},
    {"folds_by_site": True},
    {"positive": "tumour"},
    {"by": "age"},
    {"annotations": "nowhere"},
    {"roi": "nowhere"},
    {"splits": "nowhere"},
    {"encoder": "./nowhere"},
    {"encoder": "nowhere:encoder"},
    {"device": "cuda:99"},
]


@pytest.mark.parametrize("slip", SLIPS, ids=str)
def test_a_slip_in_the_options(slip, cohort, tiny, tmp_path):
    named = {"labels": cohort / "labels.csv", "folds": 3, "workers": 1} | slip
    with pytest.raises(InputError) as refused:
        patchlight.run(cohort / "slides", out=tmp_path / "out", **tiny | named)
    assert patchlight.check(cohort / "slides", **named).refusals == str(refused.value).splitlines()


def test_a_model_is_checked_without_a_table_too(cohort):
    (refusal,) = patchlight.check(cohort / "slides", model="nowhere:Model", workers=1).refusals
    assert "cannot be imported" in refusal
