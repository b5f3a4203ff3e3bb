import json
import shutil
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

import patchlight
from patchlight.addons.drift.measures import measure_drift
from patchlight.store.model_info import find_model
from patchlight.store.outcomes import Outcome
from patchlight.store.predictions import BagPrediction, SlidePrediction
from patchlight.tiling.scale import scanner_of
from tests.cohorts import by_slide, snapshot
from tests.slides import GLASS, MARKER, scene, write_svs

START = datetime(2026, 1, 7, 3, tzinfo=UTC)
FIFTH_WEEK = "2026-02-02"


def set_week(monkeypatch, week):
    name = "patchlight.store.predictions.now"
    monkeypatch.setattr(name, lambda: START + timedelta(weeks=week))


def stream(info, change=lambda week, scanner: {}, seed=0, weeks=8, each=20, scanners="A"):
    """The drift of a simulated folder. `change` gives factors on a week's and scanner's values."""
    rng = np.random.default_rng(seed)
    predictions = {}
    outcomes = []
    for week, scanner, index in np.ndindex(weeks, len(scanners), each):
        name = f"{week}-{scanner}-{index}"
        by = change(week, scanners[scanner])
        status = "failed" if rng.random() < 0.02 * by.get("failed", 1) else "done"
        outcomes.append(
            Outcome(
                slide=name,
                path="",
                status=status,
                scanner=scanners[scanner],
                stain_density=rng.normal(0.6, 0.05) * by.get("stain", 1),
                stain_hue=rng.normal(0.5, 0.04),
                blurred_share=rng.binomial(48, 0.01 * by.get("blur", 1)) / 48,
            )
        )
        predicted = "tumor" if rng.random() < 0.2 * by.get("positives", 1) else "normal"
        bag = BagPrediction(logits=(0, 0), prediction=predicted)
        if status == "done":
            predictions[name] = SlidePrediction(
                **{"slide": name, "patient": name, "model_id": "", "of_slide": bag},
                of_patient=bag,
                novelty=rng.lognormal(-0.4, 0.2) * by.get("novelty", 1),
                predicted_at=START + timedelta(weeks=week),
            )
    failed = [outcome.slide for outcome in outcomes if outcome.status == "failed"]
    mondays = {s: (START + timedelta(7 * int(s.split("-")[0]) - 2)).date() for s in failed}
    earlier = measure_drift(info, {}, [], None).model_copy(update={"unpredicted": mondays})
    return measure_drift(info, predictions, outcomes, earlier)


def found(drift):
    return [(c.measure, c.direction, c.scanners, str(c.first_week)) for c in drift.changes]


@pytest.fixture(scope="module")
def info(trained):
    return find_model(trained)[1]


@pytest.mark.parametrize(
    ("factors", "measure", "direction"),
    [
        ({"stain": 0.8}, "stain_density", "down"),
        ({"novelty": 1.6}, "novelty", "up"),
        ({"blur": 20}, "blurred_share", "up"),
        ({"positives": 3.5}, "called_tumor", "up"),
        ({"failed": 20}, "failed", "up"),
    ],
)
def test_a_change_from_week_5_of_8_is_found(info, factors, measure, direction):
    drift = stream(info, lambda week, _: factors if week >= 4 else {})
    assert found(drift) == [(measure, direction, ("A",), FIFTH_WEEK)]


@pytest.mark.parametrize("each", [3, 20, 200])
def test_steady_streams_are_not_reported(info, each):
    assert not any(stream(info, seed=seed, each=each).changes for seed in range(5))


def test_one_odd_week_and_an_improvement_are_no_sustained_changes(info):
    assert not stream(info, lambda week, _: {"stain": 0.6} if week == 4 else {}).changes
    assert not stream(info, lambda week, _: {"blur": 20, "novelty": 2} if week < 4 else {}).changes


def test_a_change_that_is_over_keeps_its_weeks_and_the_return_is_no_change(info):
    (change,) = stream(info, lambda week, _: {"stain": 1.3} if week in (4, 5) else {}).changes
    assert (str(change.first_week), str(change.last_week)) == (FIFTH_WEEK, "2026-02-09")


def test_a_slow_slide_downhill_is_found(info):
    drift = stream(info, lambda week, _: {"stain": 1 - 0.01 * week}, weeks=30)
    assert [change.direction for change in drift.changes] == ["down"]


def test_a_change_of_one_scanner_names_it(info):
    drift = stream(
        info, lambda week, of: {"stain": 1.25} if week >= 4 and of == "B" else {}, scanners="ABC"
    )
    assert found(drift) == [("stain_density", "up", ("B",), FIFTH_WEEK)]
    assert "the stain is darker than before (scanner: B)." in drift.cautions()[0].text


def test_a_calibrated_model_is_not_held_against_the_predictions_of_its_parent(info):
    assert {"called_tumor", "stain_hue"} <= stream(info, weeks=1).training.values.keys()
    calibrated = info.model_copy(update={"model_id": "another"})
    assert stream(calibrated, weeks=1).training.values.keys() == {
        "stain_density",
        "stain_hue",
        "blurred_share",
    }


def test_a_paler_stain_from_week_5_is_a_caution_everywhere(trained, tmp_path, monkeypatch, caplog):
    inbox = tmp_path / "inbox"
    out = tmp_path / "out"
    for week, index in np.ndindex(8, 3):
        pixels = scene(320, 320, seed=10 * week + index).astype(float)
        pixels = GLASS * (pixels / GLASS) ** (0.7 if week >= 4 else 1)
        header = f"|MPP = 0.5|ScanScope ID = SS1|Filename = {MARKER}"
        write_svs(inbox / f"w{week}-{index}.svs", pixels.astype(np.uint8), header)
    (inbox / "w0-broken.svs").write_text("no slide")
    set_week(monkeypatch, 0)
    patchlight.predict(trained, inbox, out=out, workers=1, device="cpu")
    for path in (out / "scores").glob("*.json"):
        dated = {"predicted_at": (START + timedelta(weeks=int(path.name[1]))).isoformat()}
        path.write_text(json.dumps(json.loads(path.read_text()) | dated))
    set_week(monkeypatch, 7)
    result = patchlight.predict(trained, inbox, out=out, workers=1, device="cpu")

    (caution,) = (text for text in result.metrics["cautions"] if "is paler than" in text)
    assert caution.startswith(f"Drift: from the week of {FIFTH_WEEK} on, the stain is paler")
    metrics = json.loads((out / "metrics.json").read_text())
    report = out / "report.html"
    assert caution in caplog.text
    assert caution in metrics["cautions"]
    assert caution in report.read_text()
    assert "aperio SS1" in report.read_text()
    assert MARKER not in report.read_text() + (out / "slides.csv").read_text()
    assert (out / "figures" / "drift.svg").exists()
    weeks = [(week["slides"], week["failed"]) for week in metrics["drift"]["weeks"]]
    assert weeks == [(4, 1)] + [(3, 0)] * 7
    assert metrics["drift"]["training"]["values"]["called_tumor"] == 0.5
    patchlight.export(out, to="json")
    for path in (out / "results").iterdir():
        own = json.loads(path.read_text())["cautions"]
        assert any(caution.startswith(text) for text in own) == (int(path.name[1]) >= 4)


def test_a_slide_keeps_its_date_until_it_changes(trained, new_cohort, tmp_path, monkeypatch):
    inbox = shutil.copytree(new_cohort / "slides", tmp_path / "inbox")
    out = tmp_path / "out"

    def days(week, **settings):
        set_week(monkeypatch, week)
        patchlight.predict(trained, inbox, out=out, workers=1, device="cpu", **settings)
        stored = (json.loads(path.read_text()) for path in sorted(out.glob("scores/*.json")))
        return [prediction["predicted_at"][5:10] for prediction in stored]

    assert days(0) == ["01-07"] * 4
    before = {name: state for name, state in snapshot(out).items() if "outcomes" not in name}
    days(1)
    assert before.items() <= snapshot(out).items()
    (out / "heatmaps" / "s20.png").unlink()
    write_svs(inbox / "s22.svs", scene(tumour=True, seed=99))
    table = tmp_path / "patients.csv"
    table.write_text("slide,patient\ns21,p\ns22,p\n")
    assert days(2, labels=table, overwrite=True) == ["01-07", "01-07", "01-21", "01-07"]
    assert by_slide(out / "slides.csv")["s22"]["scanner"] == "aperio"


def test_real_scanners_are_distinguished(data):
    names = ("CMU-1-Small-Region.svs", "test3-TRITC 2 (560).ndpi", "../tiles")
    scanners = [scanner_of(data / "slides" / name) for name in names]
    assert scanners == ["aperio CPAPERIOCS", "Hamamatsu C9600-12 950291", ""]
