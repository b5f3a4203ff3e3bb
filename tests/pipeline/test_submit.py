"""What `submit` checks and writes. tests/cluster runs it on a real Slurm."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

import patchlight
from patchlight import InputError
from patchlight.cluster.slurm import array_size
from tests.cohorts import by_slide, stored_features


def test_the_scripts_run_from_paths_with_spaces_and_quotes(cohort, trained, tiny, tmp_path):
    home = shutil.copytree(cohort, tmp_path / 'it\'s "$HOME"; `x` 50%')
    options = {"labels": home / "labels.csv", "out": home / "out", "folds": 3, "epochs": 1}
    submission = patchlight.submit(
        home / "slides", dry_run=True, shards=2, gpus=0, partition="long", **options, **tiny
    )
    assert (submission.tasks, submission.job_ids) == (2, [])
    assert patchlight.status(home / "out").counts["pending"] == 12
    script = submission.script.with_name("extract.sbatch")
    assert all(
        f"#SBATCH --{line}\n" in script.read_text()
        for line in ("array=0-1", "partition=long", "requeue")
    )
    for task in "01":
        subprocess.run(["bash", script], env=os.environ | {"SLURM_ARRAY_TASK_ID": task}, check=True)
    assert stored_features(home / "out") == stored_features(trained)


def test_an_image_gets_the_gpu_and_every_folder_that_the_job_needs(
    cohort, tiny, tmp_path, monkeypatch
):
    (tmp_path / "apptainer").write_text(
        f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv[1:]))"
    )
    (tmp_path / "apptainer").chmod(0o755)
    (tmp_path / "a b.sif").touch()
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    submission = patchlight.submit(
        cohort / "slides", out=tmp_path / "o,ut", dry_run=True, image=tmp_path / "a b.sif", **tiny
    )
    words = json.loads(
        subprocess.check_output(["bash", submission.script.with_name("extract.sbatch")])
    )
    assert words[:2] == ["exec", "--nv"]
    assert words[words.index("patchlight") - 1] == str(tmp_path / "a b.sif")
    assert f'type=bind,"src={tmp_path}/o,ut","dst={tmp_path}/o,ut"' in words
    assert all(
        f"type=bind,src={path},dst={path}" in words for path in (cohort / "slides", tiny["encoder"])
    )
    assert not submission.script.with_name("train.sbatch").exists()


@pytest.fixture
def in_image(tmp_path, monkeypatch):
    """Submits with an image, and gives the variables and mounts that Apptainer would be given."""
    (tmp_path / "bin").mkdir()
    program = "import json, os, sys\nprint(json.dumps([dict(os.environ), sys.argv[1:]]))"
    (tmp_path / "bin" / "apptainer").write_text(f"#!{sys.executable} -I\n{program}")
    (tmp_path / "bin" / "apptainer").chmod(0o755)
    (tmp_path / "image.sif").touch()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)

    def submit(slides, **settings):
        options = {"out": tmp_path / "out", "dry_run": True, "image": tmp_path / "image.sif"}
        (script,) = patchlight.submit(slides, **options, **settings).script.parent.glob("*.sbatch")
        host, words = json.loads(subprocess.check_output(["bash", script]))
        assert "--cleanenv" not in words
        prefix = "APPTAINERENV_"
        variables = {
            name.removeprefix(prefix): host[name] for name in host if name.startswith(prefix)
        }
        mounts = [Path(word.rpartition("dst=")[2]) for word in words if "dst=" in word]
        return variables, mounts

    return submit


def is_mounted(path, mounts):
    return any(Path(path).is_relative_to(mount) for mount in mounts)


def test_the_hosts_python_and_compiler_stay_outside_the_image(in_image, cohort, tiny, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "/apps/python/site-packages")
    monkeypatch.setenv("CC", "/apps/bin/icc")
    variables, mounts = in_image(cohort / "slides", **tiny)
    assert [variables[name] for name in ("PYTHONPATH", "PYTHONHOME", "CC")] == ["", "", "gcc"]
    assert variables["PATCHLIGHT_CACHE"] == os.environ["PATCHLIGHT_CACHE"]
    assert is_mounted(variables["PATCHLIGHT_CACHE"], mounts)


def test_an_unwritable_cache_is_replaced_by_one_in_the_output(
    in_image, cohort, tiny, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATCHLIGHT_CACHE", str(tmp_path / "image.sif" / "cache"))
    variables, _ = in_image(cohort / "slides", **tiny)
    assert Path(variables["PATCHLIGHT_CACHE"]) == tmp_path / "out" / "slurm" / "cache"
    assert Path(variables["PATCHLIGHT_CACHE"]).is_dir()


def test_of_the_hosts_python_path_only_the_users_own_code_enters_the_image(
    in_image, cohort, tiny, tmp_path, monkeypatch
):
    for name in ("code", "libraries", "work"):
        (tmp_path / name).mkdir()
    (tmp_path / "code" / "lab_encoders.py").write_text("def encoder(): ...")
    monkeypatch.syspath_prepend(tmp_path / "code")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path / 'libraries'}{os.pathsep}{tmp_path / 'code'}")
    monkeypatch.chdir(tmp_path / "work")
    variables, mounts = in_image(cohort / "slides", **tiny | {"encoder": "lab_encoders:encoder"})
    assert variables["PYTHONPATH"] == f"{tmp_path / 'code'}{os.pathsep}{tmp_path / 'work'}"
    assert is_mounted(tmp_path / "code", mounts)


def test_a_model_in_an_image_still_knows_its_training_patients(in_image, trained, new_cohort):
    _, mounts = in_image(new_cohort / "slides", predict=trained / "model")
    assert is_mounted(trained / "training-patients.json", mounts)


def test_an_array_is_never_larger_than_the_cluster_allows(caplog):
    assert [array_size(100_000, None, limit) for limit in (None, 1001, 100)] == [500, 500, 100]
    assert array_size(100_000, 1001, 1001) == 1001
    assert array_size(12, 5000, 1001) == 12
    with pytest.raises(InputError, match="--shards 1001 or fewer"):
        array_size(100_000, 1002, 1001)
    assert array_size(100_000, 1002, None) == 1002
    assert "--shards over 1001" in caplog.text


@pytest.mark.parametrize(
    ("settings", "said"), [({"encoder": "./gone"}, "no weights"), ({"folds": 9}, "too few")]
)
def test_weights_and_inputs_are_checked_before_anything_is_written(
    cohort, tiny, tmp_path, settings, said
):
    with pytest.raises(InputError, match=said):
        patchlight.submit(
            cohort / "slides",
            labels=cohort / "labels.csv",
            out=tmp_path / "out",
            dry_run=True,
            **tiny | settings,
        )
    assert not (tmp_path / "out").exists()


def test_slurms_options_reach_the_scripts(cohort, tiny, tmp_path):
    slurm = {"qos": "high", "constraint": "a100|h100", "gpu_type": "a100", "gpus": 4, "throttle": 2}
    submit = partial(patchlight.submit, cohort / "slides", out=tmp_path, dry_run=True, **tiny)
    submission = submit(
        labels=cohort / "labels.csv",
        folds=3,
        shards=3,
        sbatch=["--comment=a b", "exclusive"],
        **slurm,
    )
    shared = ["qos=high", "constraint='a100|h100'", "'comment=a b'", "exclusive"]
    for job, of_job in (
        ("extract", ["array=0-2%2", "gres=gpu:a100:4"]),
        ("train", ["gres=gpu:a100:3"]),
    ):
        lines = submission.script.with_name(f"{job}.sbatch").read_text().splitlines()
        assert {f"#SBATCH --{line}" for line in shared + of_job} <= set(lines)
    for option in ("comment=a\ntouch x", "array=0-9"):
        with pytest.raises(InputError, match="--sbatch"):
            submit(sbatch=option)


def test_an_array_predicts(trained, predicted, new_cohort, tmp_path):
    submit = partial(patchlight.submit, new_cohort / "slides", predict=trained, dry_run=True)
    with pytest.raises(InputError, match=r"patch.size"):
        submit(out=tmp_path / "refused", patch_size=64)
    script = submit(out=tmp_path, shards=2, gpus=0, workers=1).script.with_name("predict.sbatch")
    for task in "01":
        subprocess.run(["bash", script], env=os.environ | {"SLURM_ARRAY_TASK_ID": task}, check=True)
    found, expected = (by_slide(out / "predictions.csv") for out in (tmp_path, predicted))
    assert found == expected
