"""A program written against a release keeps working."""

import json
from pathlib import Path

from tests.public_surface import surface


def test_every_released_name_parameter_and_flag_is_there_and_nothing_new_is_required():
    released, today = (
        json.loads((Path(__file__).parent / "stored" / "v1-public.json").read_text()),
        surface(),
    )
    for name, words in released.items():
        assert set(words) <= set(today[name]), name
        assert not [word for word in today[name] if "(required)" in word and word not in words], (
            name
        )
