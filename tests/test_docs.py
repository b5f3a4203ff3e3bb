import json
import re
import shutil
from pathlib import Path

from docs import make_cautions, make_options

PROJECT = Path(__file__).parents[1]
PAGES = [PROJECT / "README.md", PROJECT / "CHANGELOG.md", *sorted((PROJECT / "docs").glob("*.md"))]


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
                # As on GitHub, a heading's anchor has none of its punctuation.
                anchors = [
                    re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings
                ]
                assert anchor in anchors, (page.name, anchor)


def test_the_python_examples_run(cohort, trained, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(cohort, tmp_path / "here"))
    shutil.copytree(trained, "results")
    _, *examples = re.findall(
        r"```python\n(.*?)```", (PROJECT / "docs" / "python.md").read_text(), re.DOTALL
    )
    for example in examples:
        exec(example, {})
    assert "224, 224, 3)" in capsys.readouterr().out


def test_the_page_of_options_is_up_to_date():
    assert make_options.PAGE.read_text("utf-8") == make_options.page(), "Run docs/make_options.py."


def test_the_page_of_cautions_is_up_to_date():
    assert make_cautions.PAGE.read_text("utf-8") == make_cautions.page(), "Run make_cautions.py."


def test_the_keys_of_metrics_are_all_described(trained):
    metrics = json.loads((trained / "metrics.json").read_text())
    page = (PROJECT / "docs" / "metrics.md").read_text().replace("<measure>", "auroc")
    assert [key for key in (*metrics, *metrics["slide"]) if f"`{key}`" not in page] == []
