"""Files that a notebook holds open in h5py while it calls patchlight."""

from pathlib import Path

import h5py
import pytest

import patchlight
from tests.cohorts import snapshot


@pytest.mark.parametrize(
    ("mode", "locking"), [("r", None), ("r", True), ("r", False), ("r+", None)]
)
def test_open_features_and_scores_are_read_and_stay_open(mode, locking, trained_copy):
    with (
        h5py.File(trained_copy / "features" / "s01.h5", mode, locking=locking) as features,
        h5py.File(trained_copy / "scores" / "s01.h5", mode, locking=locking) as scores,
    ):
        status = patchlight.status(trained_copy)
        assert (status.counts["done"], status.notes) == (12, [])
        for source in (trained_copy, trained_copy / "features" / "s01.h5"):
            read = patchlight.read_features(source, "s01")
            assert (read.features == features["features"][:]).all()
        assert len(patchlight.read_scores(trained_copy, "s01")["x"]) == len(scores["coords"])


def test_an_open_file_is_not_extracted_again(trained_copy, cohort):
    before = snapshot(trained_copy / "features")
    with h5py.File(trained_copy / "features" / "s01.h5"):
        patchlight.extract(cohort / "slides", out=trained_copy)
    assert snapshot(trained_copy / "features") == before


def test_only_one_module_opens_hdf5_files():
    sources = Path(patchlight.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if "h5py.File(" in path.read_text("utf-8")] == ["hdf5.py"]
