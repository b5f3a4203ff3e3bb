"""A program written against a release keeps working."""

import json
import re
from pathlib import Path

import pytest

import patchlight
from tests.public_surface import surface

ROOT = Path(__file__).parents[1]
CHANGED = {
    "patchlight.export": {"opacity=0.5"},  # CHANGELOG.md has the upgrade step.
    "patchlight.plot_heatmap": {"1: slide (required)"},  # It has become optional.
}


def documented_words():
    """Every word that the user docs show as code."""
    pages = [page for page in ROOT.glob("docs/*.md") if page.name != "architecture.md"]
    text = "\n".join(page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *pages])
    code = re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL)
    return set(re.findall(r"\w+", " ".join(code)))


@pytest.mark.parametrize("release", ["v1", "v2", "v3"])
def test_every_released_flag_and_documented_name_is_there_and_nothing_new_is_required(release):
    released = json.loads((Path(__file__).parent / "stored" / f"{release}-public.json").read_text())
    today = surface()
    documented = documented_words()
    for name, words in released.items():
        is_command = name.startswith("patchlight ")
        if name not in today:
            assert not is_command, name
            assert name.removesuffix("()").rpartition(".")[2] not in documented, name
            continue
        # A bare identifier is a class's member. Any other word is a flag, a parameter or a base.
        pinned = {word for word in words if word in documented or not word.isidentifier()}
        assert pinned - CHANGED.get(name, set()) <= set(today[name]), name
        assert {word for word in today[name] if "(required)" in word} <= set(words), name


def test_every_flag_in_the_table_of_options_exists():
    page = (ROOT / "docs" / "options.md").read_text(encoding="utf-8")
    today = surface()
    settings = re.findall(r"^\| `(--[\w-]+)` \|.*\| ([a-z, ]+) \|$", page, re.MULTILINE)
    assert len(settings) > 50
    for flag, commands in settings:
        for command in commands.split(", "):
            assert flag in today[f"patchlight {command}"]


def test_every_function_that_the_python_page_calls_is_public():
    page = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
    for name in re.findall(r"\bpatchlight\.(\w+)\(", page):
        assert name in patchlight.__all__
        assert callable(getattr(patchlight, name))
