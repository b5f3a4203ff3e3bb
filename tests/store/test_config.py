from pathlib import Path

import pytest

import patchlight
from patchlight import InputError
from patchlight.store.config import read_config, resolve_settings, write_config
from patchlight.store.folder import OutputFolder

EXAMPLES = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))


def read(folder, text):
    (folder / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_config(folder / "c.yaml")


def test_every_example_loads():
    assert EXAMPLES
    assert all(read_config(path) for path in EXAMPLES)


def test_a_flag_beats_the_file_which_beats_the_folder_which_beats_the_default(tmp_path):
    folder = OutputFolder(tmp_path / "out")
    write_config(
        folder.config, resolve_settings({"seed": 1, "folds": 3, "epochs": 7, "workers": 9})
    )
    (tmp_path / "c.yaml").write_text("seed: 2\nfolds: 4\n")
    found = resolve_settings({"seed": 3}, tmp_path / "c.yaml", folder)
    assert (found.seed, found.folds, found.epochs, found.mpp, found.workers) == (3, 4, 7, 0.5, None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_values_stay_text_until_their_type_is_known(tmp_path, encoding):
    text = "positive: no\r\ntarget: 007\r\nsite: Hôpital\r\npatch-size: 256\r\ntime: 10:00\r\n"
    expected = {
        "positive": "no",
        "target": "007",
        "site": "Hôpital",
        "patch_size": 256,
        "time": "10:00",
    }
    assert read(tmp_path, text.encode(encoding)) == expected


def test_paths_in_a_file_are_relative_to_it(tmp_path):
    found = read(tmp_path, "roi: regions\nencoder: uni=weights/uni.bin")
    assert found == {"roi": tmp_path / "regions", "encoder": f"uni={tmp_path}/weights/uni.bin"}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("patchsize: 1", "Did you mean 'patch_size'"),
        ("mpp: -1", "greater than 0"),
        ("mpp: 1\nmpp: 2", "twice"),
        ("tiling:\n  mpp: 1", "not nested"),
        ("mpp: [", "not valid YAML"),
        ("partition: |\n  a\n  b", "partition"),
        ("format_version: 99", "Upgrade"),
    ],
)
def test_refusals(tmp_path, text, said):
    with pytest.raises(InputError, match=said):
        read(tmp_path, text)


def test_a_keyword_that_a_command_would_ignore_is_refused(tmp_path):
    with pytest.raises(InputError, match="no setting 'folds'"):
        patchlight.extract(tmp_path, out=tmp_path / "out", folds=3)


def test_null_undoes_any_inherited_setting(tmp_path):
    folder = OutputFolder(tmp_path / "out")
    write_config(folder.config, resolve_settings({"overlap": 0.5, "site": "lab", "folds": 3}))
    (tmp_path / "c.yaml").write_text("overlap: null\nsite: null\n")
    settings = resolve_settings({}, tmp_path / "c.yaml", folder)
    assert (settings.overlap, settings.site, settings.folds) == (0, None, 3)


@pytest.mark.parametrize(
    "settings", [{"site": "none"}, {"patient_column": "none"}, {"patient_pattern": "(p)"}]
)
def test_a_file_that_version_3_would_misread_says_version_4(tmp_path, settings):
    write_config(tmp_path / "c.yaml", resolve_settings(settings))
    assert "format_version: 4" in (tmp_path / "c.yaml").read_text()
    assert read_config(tmp_path / "c.yaml").items() >= settings.items()


def test_a_config_is_recognised_wherever_it_is_cut_after_its_last_setting(tmp_path):
    folder = OutputFolder(tmp_path)
    write_config(folder.config, resolve_settings({}))
    text = folder.config.read_text()
    name_ends = text.index("  patchlight:") + len("  patchlight:")
    for length in range(len(text) + 1):
        folder.config.write_text(text[:length])
        assert folder.has_own_config() == (length >= name_ends), text[:length]


def test_another_programs_config_that_mentions_patchlight_is_not_ours(tmp_path):
    folder = OutputFolder(tmp_path)
    folder.config.write_text("tools:\n  patchlight: 0.4.0\nversions:\n  python: 3\n")
    assert not folder.has_own_config()


def test_a_mistake_in_an_edited_config_is_reported_as_such(tmp_path):
    folder = OutputFolder(tmp_path)
    write_config(folder.config, resolve_settings({}))
    folder.config.write_text("seed: [1\n" + folder.config.read_text())
    with pytest.raises(InputError, match="not valid YAML"):
        resolve_settings({}, folder=folder)
