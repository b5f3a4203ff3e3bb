"""A program written against a release keeps working."""

import json
import re
from pathlib import Path

import pytest

import patchlight
from tests.public_surface import surface


@pytest.mark.parametrize("release", ["v1", "v2", "v3"])
def test_every_released_name_parameter_and_flag_is_there_and_nothing_new_is_required(release):
    released = json.loads((Path(__file__).parent / "stored" / f"{release}-public.json").read_text())
    today = surface()
    for name, words in released.items():
        assert set(words) <= set(today[name]), name
        assert {word for word in today[name] if "(required)" in word} <= set(words), name


def test_every_flag_in_the_table_of_options_exists():
    page = (Path(__file__).parents[1] / "docs" / "options.md").read_text(encoding="utf-8")
    today = surface()
    settings = re.findall(r"^\| `(--[\w-]+)` \|.*\| ([a-z, ]+) \|$", page, re.MULTILINE)
    assert len(settings) > 50
    for flag, commands in settings:
        for command in commands.split(", "):
            assert flag in today[f"patchlight {command}"]


def test_every_function_that_the_python_page_calls_is_public():
    page = (Path(__file__).parents[1] / "docs" / "python.md").read_text(encoding="utf-8")
    for name in re.findall(r"\bpatchlight\.(\w+)\(", page):
        assert name in patchlight.__all__
        assert callable(getattr(patchlight, name))
