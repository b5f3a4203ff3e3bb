"""Commands that are run again open only what has changed, and still repair all of that."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import h5py
import pytest

import patchlight
from patchlight import file_index
from patchlight.features.feature_set import find_features
from tests.cohorts import by_slide, snapshot, write_csv
from tests.slides import scene, write_tiff

TICK_S = 0.02
# The files of which each slide has one, apart from its small records.
LARGE = (".tiff", ".svs", ".h5", ".png", ".geojson")


@pytest.fixture(autouse=True)
def _small_folders_have_an_index(monkeypatch):
    monkeypatch.setattr(file_index, "SETTLED_S", TICK_S)
    monkeypatch.setattr(file_index, "FEWEST_TO_SAVE", 1)
    monkeypatch.setattr("patchlight.pipeline.predict.FEWEST_TO_JOURNAL", 1)


@pytest.fixture
def opened(monkeypatch):
    """The names of the large files that this process opens."""
    names = []

    def counting(original, place):
        def counted(*arguments, **keywords):
            if str(arguments[place]).endswith(LARGE):
                names.append(Path(arguments[place]).name)
            return original(*arguments, **keywords)

        return counted

    monkeypatch.setattr(Path, "open", counting(Path.open, 0))
    monkeypatch.setattr(h5py.File, "__init__", counting(h5py.File.__init__, 1))
    return names


def predict(model, source, out, **options):
    time.sleep(2 * TICK_S)
    return patchlight.predict(model, source, out=out, workers=1, device="cpu", **options)


def export(out, to, **options):
    time.sleep(2 * TICK_S)
    return patchlight.export(out, to=to, **options)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:200])


def changed(out, before):
    now = snapshot(out)
    return {name for name in now if now[name] != before.get(name) and not name.startswith(".")}


@pytest.fixture
def slides(new_cohort, tmp_path):
    return shutil.copytree(new_cohort / "slides", tmp_path / "slides")


@pytest.fixture
def out(trained, predicted, slides, tmp_path):
    """A folder of predictions whose files are all in its index."""
    folder = shutil.copytree(predicted, tmp_path / "out")
    predict(trained, slides, folder)
    return folder


@pytest.fixture
def foreign(predicted, tmp_path):
    folder = tmp_path / "foreign"
    folder.mkdir()
    for slide, ours in find_features(predicted).files.items():
        with h5py.File(folder / f"{slide}.h5", "w") as file:
            file.update(features=ours[:], coords=ours.layout().coords)
            file["coords"].attrs["patch_size_level0"] = 64
    return folder


def test_with_nothing_new_no_large_file_is_opened(trained, slides, out, opened):
    before = snapshot(out)
    opened.clear()
    predict(trained, slides, out)
    patchlight.status(out)
    patchlight.extract(slides, out=out, workers=1, device="cpu")
    assert opened == []
    assert snapshot(out) == before


def test_unchanged_summaries_are_not_made_again_but_still_warn(
    trained, slides, out, monkeypatch, caplog
):
    monkeypatch.delattr("patchlight.pipeline.predict.write_prediction_tables")
    caplog.clear()
    cautions = predict(trained, slides, out).metrics["cautions"]
    assert cautions
    assert set(cautions) <= set(caplog.messages)


@pytest.mark.parametrize("name", ["patients.csv", "lesions.csv", "metrics.json", "report.html"])
def test_a_summary_that_is_lost_by_itself_is_made_again(trained, slides, out, name):
    (out / name).unlink()
    predict(trained, slides, out)
    assert (out / name).exists()


def test_an_edited_table_is_restored_and_an_edited_prediction_reaches_it(trained, slides, out):
    table = out / "predictions.csv"
    table.write_text(table.read_text().replace("s20", "s99"))
    predict(trained, slides, out)
    assert "s20" in by_slide(table)

    stored = out / "scores" / "s20.json"
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"in_training": True}))
    predict(trained, slides, out)
    assert by_slide(table)["s20"]["in_training"] == "True"


def test_with_nothing_new_no_heavy_library_is_imported(trained, slides, out):
    program = (
        "import sys, patchlight; patchlight.predict(*sys.argv[1:3], out=sys.argv[3]);"
        "patchlight.export(sys.argv[3], to='json');"
        "print(sorted({'torch', 'matplotlib', 'sklearn'} & set(sys.modules)))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, trained, slides, out])
    assert printed.strip() == b"[]"


def test_all_that_is_damaged_is_repaired(trained, slides, out):
    lost = ["heatmaps/s20.geojson", "scores/s21.json", "report.html", "slides.csv"]
    cut = ["features/s20.h5", "scores/s22.h5", "heatmaps/s23.png", "predictions.csv"]
    table = (out / "predictions.csv").read_text()
    for name in lost:
        (out / name).unlink()
    for name in cut:
        cut_short(out / name)
    before = snapshot(out)
    assert predict(trained, slides, out).counts["done"] == 4
    assert changed(out, before) >= {*lost, *cut}
    assert (out / "predictions.csv").read_text() == table


def test_a_replaced_slide_and_a_changed_table_take_effect(trained, slides, out, tmp_path):
    write_tiff(slides / "s20.tiff", scene(tumour=True, seed=99))
    rows = [{"slide": slide, "patient": "one"} for slide in ("s21", "s22")]
    result = predict(trained, slides, out, labels=write_csv(tmp_path / "table.csv", rows))
    assert "another scan" in result.failed["s20"]
    assert by_slide(out / "predictions.csv")["s22"]["patient"] == "one"


def test_of_another_tools_files_only_the_changed_are_opened(trained, foreign, tmp_path, opened):
    out = tmp_path / "out"
    predict(trained, foreign, out, heatmaps="none")
    predict(trained, foreign, out, heatmaps="none")
    cut_short(foreign / "s21.h5")
    opened.clear()
    result = predict(trained, foreign, out, heatmaps="none")
    assert set(opened) == {"s21.h5"}
    assert list(result.failed) == ["s21"]


def test_an_export_writes_only_what_is_missing_edited_or_asked_for_otherwise(trained, slides, out):
    forms = ["json", "table", "scores-tiff", "patches", "pt"]
    export(out, forms)
    before = snapshot(out)
    assert export(out, forms).counts["done"] == 4
    assert changed(out, before) == set()

    damaged = {"results/s20.json", "heatmaps/s21.csv", "scores/s22.ome.tif", "pt_files/s23.pt"}
    for name in damaged:
        cut_short(out / name)
    before = snapshot(out)
    export(out, forms)
    assert changed(out, before) == damaged

    export(out, "patches", top=1)
    assert len(list((out / "patches" / "s21").iterdir())) <= 2
