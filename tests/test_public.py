"""A program written against a release keeps working."""

import json
from pathlib import Path

import pytest

from tests.public_surface import surface


@pytest.mark.parametrize("release", ["v1", "v2", "v3"])
def test_every_released_name_parameter_and_flag_is_there_and_nothing_new_is_required(release):
    released = json.loads((Path(__file__).parent / "stored" / f"{release}-public.json").read_text())
    today = surface()
    for name, words in released.items():
        assert set(words) <= set(today[name]), name
        assert {word for word in today[name] if "(required)" in word} <= set(words), name
