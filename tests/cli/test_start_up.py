"""A command loads only what it needs before it starts to work."""

import json
import subprocess
import sys

import pytest

from patchlight.cli.commands import COMMANDS

# Each takes from a tenth of a second to several seconds to import.
SLOW = {
    "matplotlib",
    "pandas",
    "scipy.sparse",
    "scipy.spatial",
    "scipy.special",
    "skimage.morphology",
    "sklearn",
    "torch",
}


def modules_after(code):
    program = f"import json, sys\n{code}\nprint(json.dumps(list(sys.modules)))"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(json.loads(done.stdout.splitlines()[-1]))


def executing(*commands):
    return f"from patchlight.cli.app import execute\nfor words in {commands}: execute(words)"


def test_the_package_its_version_and_its_list_of_commands_load_no_settings():
    assert not {"numpy", "pydantic"} & modules_after(executing(["--version"], ["--help"]))


def test_a_commands_help_and_a_mistyped_flag_load_no_command():
    # The default of `collect --reader` comes from the module that reads reviews.
    helps = [[command.name, "--help"] for command in COMMANDS if command.name != "collect"]
    modules = modules_after(executing(*helps, ["run", "--no-such-flag"]))
    assert "numpy" not in modules
    assert not [name for name in modules if name.startswith("patchlight.pipeline.")]


@pytest.mark.parametrize(
    "words",
    [
        ["status", "nowhere"],
        ["check", "nowhere"],
        ["run", "nowhere", "--labels=l.csv", "--out=o"],
        ["predict", "nowhere", "nowhere", "--out=o"],
        ["export", "nowhere"],
        ["evaluate", "nowhere", "--labels=l.csv"],
    ],
    ids=lambda words: words[0],
)
def test_a_refusal_waits_for_no_slow_library(words):
    assert not SLOW & modules_after(executing(words))
