"""A figure is drawn again only if its data has changed, or its file is not as it was written."""

import shutil

import pytest
from matplotlib.figure import Figure

import patchlight
from patchlight.report.page import write_report
from patchlight.store.folder import OutputFolder
from tests.cohorts import train, write_bags, write_csv


@pytest.fixture
def drawn(monkeypatch):
    """The title of each figure that is drawn, once for each time."""
    titles = []
    original = Figure.draw

    def draw(figure, renderer):
        titles.append(figure.axes[0].get_title())
        original(figure, renderer)

    monkeypatch.setattr(Figure, "draw", draw)
    return titles


def pictures(out):
    return {path.name: path.read_text() for path in (out / "figures").glob("*.svg")}


def test_only_missing_edited_and_stale_figures_are_drawn(tmp_path, drawn):
    rows = write_bags(tmp_path, sex=lambda index: "fm"[index // 2 % 2])
    out = train(tmp_path, epochs=1).folder
    first = pictures(out)
    assert len(drawn) == len(first)

    drawn.clear()
    (out / "figures/reliability.svg").unlink()
    (out / "figures/confusion.svg").write_text(first["confusion.svg"].replace("tumor", "other"))
    write_report(OutputFolder(out))
    assert sorted(drawn) == ["Calibration", "Confusion matrix"]
    assert pictures(out) == first

    drawn.clear()
    patchlight.evaluate(out, labels=tmp_path / "labels.csv", by="sex")
    assert len(drawn) == 1  # Only the subgroups are new.
    assert pictures(out)["evaluation_roc.svg"] == first["roc.svg"]

    rows[0]["label"] = "tumor"
    patchlight.evaluate(out, labels=write_csv(tmp_path / "later.csv", rows))
    kept = pictures(out)
    assert "evaluation_subgroups.svg" not in kept
    shutil.rmtree(out / "figures")
    write_report(OutputFolder(out))
    assert pictures(out) == kept
