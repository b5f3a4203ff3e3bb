"""A program written against a release keeps working."""

import json
import re
from importlib import import_module
from pathlib import Path

import pytest

import patchlight
from tests.public_surface import MODULES, surface

ROOT = Path(__file__).parents[1]
CHANGED = {
    "patchlight.export": {"opacity=0.5"},  # CHANGELOG.md has the upgrade step.
    "patchlight.plot_heatmap": {"1: slide (required)"},  # It has become optional.
}
# Members that a release had and did not document, and that have been removed.
NEVER_DOCUMENTED = {
    "patchlight.models.MILModel.varied",
    "patchlight.models.Objective.is_measurement",
}


@pytest.mark.parametrize("release", ["v1", "v2", "v3"])
def test_every_released_flag_and_name_is_there_and_nothing_new_is_required(release):
    released = json.loads((Path(__file__).parent / "stored" / f"{release}-public.json").read_text())
    today = surface()
    for name, words in released.items():
        if name in NEVER_DOCUMENTED:
            continue
        gone = set(words) - set(today[name]) - CHANGED.get(name, set())
        assert {f"{name}.{word}" for word in gone} <= NEVER_DOCUMENTED
        assert {word for word in today[name] if "(required)" in word} <= set(words), name


def test_the_python_reference_has_every_public_name_and_no_other():
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    public = [f"{module}.{name}" for module in MODULES for name in import_module(module).__all__]
    assert sorted(re.findall(r"^::: (\S+)", page, re.MULTILINE)) == sorted(public)


def test_every_flag_in_the_table_of_options_exists():
    page = (ROOT / "docs" / "options.md").read_text(encoding="utf-8")
    today = surface()
    settings = re.findall(r"^\| `(--[\w-]+)[^`]*` \|.*\| ([a-z, ]+) \|$", page, re.MULTILINE)
    assert len(settings) > 50
    for flag, commands in settings:
        for command in commands.split(", "):
            assert flag in today[f"patchlight {command}"]


def test_every_function_that_the_python_page_calls_is_public():
    page = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
    for name in re.findall(r"\bpatchlight\.(\w+)\(", page):
        assert name in patchlight.__all__
        assert callable(getattr(patchlight, name))
