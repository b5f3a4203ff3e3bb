"""Cautions are declared once and come in order, and a report claims no patients that it lacks."""

import html
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

import patchlight
from patchlight.cautions import CautionKind
from patchlight.cli.app import execute
from patchlight.heatmaps.html import templates
from patchlight.report.slides import list_cases
from patchlight.store.folder import OutputFolder
from patchlight.store.model_info import find_model
from patchlight.store.outcomes import Outcome
from patchlight.tasks.catalog import task_of
from tests.cohorts import (
    GEOMETRY,
    TASK_SETTINGS,
    read_csv,
    train,
    write_csv,
    write_outcome_bags,
)


def test_every_declared_caution_is_given_somewhere():
    sources = (path.read_text() for path in Path(patchlight.__file__).parent.rglob("*.py"))
    used = set(re.findall(r"CautionKind\.([A-Z]\w*)", "".join(sources)))
    assert {kind.name for kind in CautionKind} == used


def test_the_most_serious_come_first_each_with_its_code(trained, cohort, tmp_path):
    metrics = patchlight.predict(trained, trained, out=tmp_path, workers=1).metrics
    kinds = [CautionKind[code.upper()] for code in metrics["caution_codes"]]
    assert kinds[0] == CautionKind.TRAINED_ON_SLIDE
    severities = [kind.severity for kind in kinds]
    assert severities == sorted(severities) != severities[::-1]
    assert len(metrics["cautions"]) == len(kinds)
    patchlight.export(tmp_path, to="json")
    record = json.loads((tmp_path / "results" / "s01.json").read_text())
    wording = CautionKind.TRAINED_ON_SLIDE().text
    assert (record["caution_codes"][0], record["cautions"][0]) == ("trained_on_slide", wording)
    for page in ("report.html", "heatmaps/s01.html"):
        assert wording in html.unescape((tmp_path / page).read_text())


def test_a_list_of_cases_gives_the_threshold_and_the_candidates(trained):
    info = find_model(trained)[1]
    case = list_cases(OutputFolder(trained), task_of(info), info)[0]
    case = replace(case, threshold=0.7, findings={"lesions": 0, "candidates": 2})
    macros = templates("patchlight.heatmaps").get_template("case_table.html").module
    table = macros.case_table([case], {})
    assert "threshold:&nbsp;0.700" in table
    assert "and 2 candidates" in table


def test_an_earlier_releases_notes_become_cautions():
    notes = ["Of 3 focal planes, only the middle one is read.", "The stain does not look like H&E."]
    outcome = Outcome.model_validate({"slide": "s", "path": "", "status": "done", "notes": notes})
    assert (outcome.notes, outcome.caution_codes) == ((notes[0],), ("other_stain",))


@pytest.mark.parametrize("task", ["classification", *TASK_SETTINGS])
def test_without_patients_a_report_speaks_only_of_slides(task, tmp_path, capsys):
    write_outcome_bags(tmp_path, 40)
    rows = read_csv(tmp_path / "labels.csv")
    for index, row in enumerate(rows):
        del row["patient"]
        row |= {"age": 40 + index, "hospital": "AB"[index // 20]}
    write_csv(tmp_path / "labels.csv", rows)
    settings = TASK_SETTINGS.get(task, {"target": "ER", "background": "0"})
    if task == "survival":
        settings = settings | {"horizon": "1y", "time_unit": "days"}
    result = train(tmp_path, folds=2, epochs=1, covariate="age", **settings, **GEOMETRY)
    assert (result.metrics["main_level"], result.metrics["has_patients"]) == ("slide", False)
    execute(["status", str(result.folder)])
    figures = [path.read_text() for path in (result.folder / "figures").glob("*.svg")]
    report = (result.folder / "report.html").read_text()
    assert "In 40 slides that it had not seen" in report
    for text in (report, capsys.readouterr().out, *figures):
        assert re.findall(r".{0,40}patient.{0,20}", text, re.IGNORECASE) == []
