"""What `make docs` does not check: links outside the site, commands, examples, generated pages."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from cyclopts import CycloptsError
from cyclopts.exceptions import CoercionError, MissingArgumentError

from docs import make_cautions, make_options
from patchlight.cli.app import build_app
from patchlight.cli.help import HELP_FLAGS
from patchlight.settings import Settings, settings_taken_by

PROJECT = Path(__file__).parents[1]
OUTSIDE_THE_SITE = ["README.md", "CONTRIBUTING.md", "CHANGELOG.md", "benchmarks/README.md"]
MANUAL = sorted(f"docs/{page.name}" for page in PROJECT.glob("docs/*.md"))
CODE_BLOCK = re.compile(r"```.*?```", re.DOTALL)


def anchors_of(page):
    """As on GitHub, a heading's anchor has none of its punctuation."""
    headings = re.findall(r"^#+ (.+)", CODE_BLOCK.sub("", page.read_text("utf-8")), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", OUTSIDE_THE_SITE)
def test_every_link_outside_the_site_leads_to_a_file_and_a_heading(name):
    page = PROJECT / name
    links = re.findall(r'(?:\]\(|src=")([^)"]+)', CODE_BLOCK.sub("", page.read_text("utf-8")))
    dead = []
    for link in links:
        if link.startswith(("http://", "https://")):
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            dead.append(link)
    assert dead == []


@pytest.fixture(scope="module")
def app():
    return build_app()


def parse(app, line):
    """Parse a shell line's patchlight command and check its settings, without running it."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars="|&;>")
    lexer.whitespace_split = True
    words = []
    for word in lexer:
        if word[0] in "|&;>":
            break
        words.append(word)
    _, command, *_ = words
    if set(words) & {*HELP_FLAGS, "--version"}:
        return
    _, bound, _ = app.parse_args(words[1:], exit_on_error=False, print_error=False)
    settings = {
        name: bound.kwargs[name] for name in settings_taken_by(command) & bound.kwargs.keys()
    }
    # Only the shell knows a variable's value.
    Settings(**{name: value for name, value in settings.items() if "$" not in str(value)})


def check_commands(app, text):
    """A command in a block is complete. In a sentence, it may lack arguments or say `--to FORM`."""
    for block in CODE_BLOCK.findall(text):
        lines = block.replace("\\\n", " ")
        for line in re.findall(r"(?:^|[\s/])(patchlight [a-z-].*)", lines, re.MULTILINE):
            parse(app, line)
    for line in re.findall(r"`(patchlight [a-z-][^`]*)`", CODE_BLOCK.sub("", text)):
        try:
            parse(app, line)
        except MissingArgumentError:
            continue
        except CoercionError as error:
            if not error.token.value.isupper():
                raise


@pytest.mark.parametrize("name", ["README.md", "CONTRIBUTING.md", "benchmarks/README.md", *MANUAL])
def test_every_command_in_the_docs_parses(app, name):
    check_commands(app, (PROJECT / name).read_text("utf-8"))


@pytest.mark.parametrize(
    "text",
    [
        "```sh\npatchlight run slides/ --out results/\n```",
        "```sh\npatchlight tile slides/ --out o \\\n    --epochs 3  # a comment\n```",
        "```sh\n.venv/bin/patchlight submit slides/ --out o --time 4h\n```",
        "Use `patchlight export results/ --to docx`.",
        "Use `patchlight train --no-such-flag`.",
        "Use `patchlight frobnicate`.",
    ],
)
def test_a_wrong_command_in_the_docs_is_found(app, text):
    with pytest.raises((CycloptsError, ValueError)):
        check_commands(app, text)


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
