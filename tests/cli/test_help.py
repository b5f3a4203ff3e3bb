"""`--help` reads well in a terminal, hides no option, and gives an example that works."""

import inspect
import re
import shlex
import shutil

import pytest

import patchlight
from patchlight.cli.app import build_app, execute
from patchlight.cli.commands import COMMANDS
from patchlight.export_table import EXPORTS

BY_NAME = {command.name: command for command in COMMANDS}
PYTHON_NOISE = re.compile(r"\(\)|\[\]|\b(None|False|True|STR|tuple|Path|Args|Returns)\b")


@pytest.fixture
def printed(capsys, monkeypatch):
    def printed(*words, columns=80):
        monkeypatch.setenv("COLUMNS", str(columns))
        assert execute(words) == 0
        return capsys.readouterr().out

    return printed


def flags_in(text):
    return re.findall(r"--[a-z][a-z-]*", text)


def flags_with_a_row(text):
    rows = re.findall(r"^  (--[\w-]+(?:, --[\w-]+)*)", text, re.MULTILINE)
    return flags_in(" ".join(rows))


@pytest.mark.parametrize("words", [(), ("--help",), ("-h",), ("frobnicate", "--help")])
def test_the_commands_are_listed_with_the_main_path_first(printed, words):
    sections = printed(*words).split("\n\n")
    listed = [re.findall(r"^  (\w+) ", section, re.MULTILINE) for section in sections]
    listed = [names for names in listed if names]
    assert listed[0] == ["demo", "check", "run", "extract", "train", "predict"]
    assert sorted(name for names in listed for name in names) == sorted(BY_NAME)


def test_the_help_of_run_is_short_and_explains_six_options_first(printed):
    text = printed("run", "--help")
    main = ["--labels", "--out", "--target", "--task", "--encoder", "--model"]
    assert flags_with_a_row(text) == main
    assert len(text.splitlines()) <= 50
    assert "patchlight run --help-all" in text


def test_survival_options_stand_together_well_after_the_encoder(printed):
    text = printed("run", "--help-all")
    survival = flags_with_a_row(text.partition("\nSurvival:")[2].partition("\n\n")[0])
    assert survival == [
        "--event",
        "--censored",
        "--follow-up",
        "--start",
        "--time-unit",
        "--horizon",
    ]
    explained = flags_with_a_row(text)
    assert explained.index("--event") > explained.index("--epochs") > explained.index("--encoder")


@pytest.mark.parametrize("name", BY_NAME)
def test_help_names_every_option_and_help_all_explains_each_once(printed, name):
    arguments = build_app([name])[name].assemble_argument_collection()
    flags = {flag for one in arguments for flag in flags_in(" ".join(one.names))}
    flags -= {flag for one in arguments for flag in one.negatives}
    assert flags <= set(flags_in(printed(name, "--help")))
    assert sorted(flags_with_a_row(printed(name, "--help-all"))) == sorted(flags)


@pytest.mark.parametrize("columns", [80, 120])
@pytest.mark.parametrize("name", BY_NAME)
def test_help_fits_the_terminal_and_shows_no_python(printed, name, columns):
    for flag in ("--help", "--help-all"):
        text = printed(name, flag, columns=columns)
        assert max(map(len, text.splitlines())) <= columns
        assert not PYTHON_NOISE.search(text)
        assert f"\n  {BY_NAME[name].example_line}\n" in text


def test_defaults_and_choices_are_shown_as_they_are_typed(printed):
    text = " ".join(printed("export", "--help").split())
    assert f"Choices: {', '.join(EXPORTS)}. Default: ome-tiff " in text
    assert re.search(r"--dpi N [^-]* Default: 300 ", text)


def test_help_wins_over_a_mistake_but_not_after_two_dashes(printed, capsys):
    assert printed("run", "--mpp", "fine", "-h").startswith("Usage: patchlight run SLIDES")
    assert execute(["status", "--", "--help"]) == 2
    assert "--help does not exist" in capsys.readouterr().err


@pytest.mark.parametrize("name", BY_NAME)
def test_the_table_of_commands_names_real_parameters_and_its_example_parses(name):
    command = BY_NAME[name]
    parameters = inspect.signature(getattr(patchlight, name)).parameters
    grouped = [one for names in command.headings.values() for one in names]
    assert {*command.main, *grouped, *command.placeholders} <= parameters.keys()
    words = shlex.split(command.example_line)[1:]
    build_app([name]).parse_args(words, exit_on_error=False)


def test_the_examples_run_one_after_another(cohort, new_cohort, tiny_flags, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(cohort, tmp_path / "here"))
    shutil.copytree(new_cohort / "slides", "new-slides")
    # These only make the run quick.
    quick = ["--folds=2", "--epochs=1", "--heatmaps=none"]
    extra_flags = {
        "check": [],
        "run": [*tiny_flags, *quick],
        "extract": tiny_flags,
        "train": [*quick, "--workers=1"],
        "predict": ["--workers=1"],
        "status": [],
        "evaluate": [],
        "compare": [],
        "calibrate": [],
        "submit": [],
        "tile": ["--workers=1"],
        "explore": ["--workers=1"],
        "benchmark": ["--folds=2", "--seeds=1", "--model=mean-pooling", "--workers=1"],
    }
    for name, flags in extra_flags.items():
        assert execute([*shlex.split(BY_NAME[name].example_line)[1:], *flags]) == 0, name
