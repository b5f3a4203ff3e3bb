"""One field of `Settings` gives a flag, a keyword and the rest of a setting's behaviour."""

import inspect

import pytest

import patchlight
from patchlight import settings
from patchlight.cli.app import build_app
from patchlight.cli.commands import COMMANDS
from patchlight.settings import Settings, settings_taken_by

NAMES = [command.name for command in COMMANDS]


@pytest.mark.parametrize("name", NAMES)
def test_a_command_has_the_same_flags_and_keywords_with_the_same_defaults(name):
    arguments = build_app([name])[name].assemble_argument_collection(parse_docstring=True)
    flags = {argument.field_info.name: argument.field_info.default for argument in arguments}
    parameters = inspect.signature(getattr(patchlight, name)).parameters
    assert flags == {key: one.default for key, one in parameters.items() if key != "progress"}
    assert all(argument.parameter.help for argument in arguments)


def test_every_setting_is_taken_by_a_command():
    taken = {setting for name in NAMES for setting in settings_taken_by(name)}
    assert taken == Settings.model_fields.keys()


def test_a_setting_of_another_command_is_refused(tmp_path):
    with pytest.raises(patchlight.InputError, match="no setting 'epochs'"):
        patchlight.tile(tmp_path, out=tmp_path / "out", epochs=3)


def test_no_new_setting_is_always_part_of_a_result():
    """Stored results lack a new setting, so they would all look like different results."""
    assert sorted(settings.ALWAYS_IN_RESULT) == [
        "background",
        "coverage",
        "fold_column",
        "folds",
        "folds_by_site",
        "model",
        "neighbours",
        "position",
        "seed",
        "site",
        "splits",
    ]
