"""`submit` on a real Slurm of one node."""

import os
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

import pytest

import patchlight
from tests import faults
from tests.cohorts import read_csv, stored_features
from tests.requirements import require

CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MaxArraySize=3
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=4000
PartitionName=main Nodes=ALL Default=YES
"""


@pytest.fixture
def slurm(island, monkeypatch):
    require(all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))), "needs Slurm")
    with tempfile.TemporaryDirectory(
        ignore_cleanup_errors=True
    ) as name:  # A socket's path must be short.
        home = Path(name)
        (home / "slurm.conf").write_text(CONFIG.format(home=home))
        (home / "munge.key").write_bytes(os.urandom(64))
        monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
        island.start(
            "munged", "munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files
        )
        faults.wait_for((home / "munge.socket").exists)
        for daemon in ("slurmctld", "slurmd"):
            island.start(daemon, daemon, "-D")
        faults.wait_for(lambda: "idle\n" in island.run("sinfo", "--format=%T", check=False))
        yield island


def test_too_many_shards_are_refused_by_name(slurm, cohort, tiny_flags, tmp_path):
    def submit(*flags):
        words = [sys.executable, "-m", "patchlight", "submit", cohort / "slides", *tiny_flags]
        words += [f"--out={tmp_path / 'out'}", "--gpus=0", "--cpus=1", "--memory=1G", *flags]
        return " ".join(slurm.run("sh", "-c", '"$@" 2>&1', "sh", *words, check=False).split())

    assert "Give --shards 3 or fewer" in submit("--shards=4")
    assert not (tmp_path / "out").exists()
    assert "an array of 3" in submit("--shards=3", "--sbatch=hold")


def test_an_array_with_tasks_requeued_in_mid_slide_and_then_training(
    slurm, cohort, trained, tiny_flags, tmp_path, monkeypatch
):
    home = shutil.copytree(cohort, tmp_path / 'it\'s a "cohort"')
    (home / "slides" / "bad.svs").write_text("?")
    flag, out = tmp_path / "stalled", home / "out"
    faults.inject(tmp_path / "site", monkeypatch, faults.stall_once("s07", flag))
    submit = [
        sys.executable,
        "-m",
        "patchlight",
        "submit",
        home / "slides",
        "--labels",
        home / "labels.csv",
        "--out",
        out,
    ]
    submit += ["--shards=2", "--gpus=0", "--cpus=1", "--memory=1G", "--folds=3", *tiny_flags]
    slurm.run(*submit, "--partition=nowhere", check=False)
    assert slurm.run("squeue", "--noheader") == ""
    array, training = re.search(
        r"job (\d+) and (\d+)", slurm.run(*submit, "--partition=main")
    ).groups()

    def stalled_task():
        worker = faults.wait_for(lambda: flag.exists() and flag.read_text())
        variables = slurm.run("cat", f"/proc/{worker}/environ")
        flag.write_text("")
        return f"{array}_{re.search('SLURM_ARRAY_TASK_ID=(.)', variables)[1]}"

    def is_idle():
        # Slurm would hold a requeued job back for two minutes.
        for job in slurm.run("squeue", "--noheader", "--states=PD", "--format=%i %r").splitlines():
            if job.endswith("BeginTime"):
                time.sleep(5)  # Any sooner, and the node takes the new start for the old one.
                slurm.run(
                    "scontrol", "update", f"JobId={job.split()[0]}", "StartTime=now", check=False
                )
        return slurm.run("squeue", "--noheader") == ""

    # First as pre-emption does it, and then by the signal that comes before the time limit.
    task = stalled_task()
    flag.unlink()
    slurm.run("scontrol", "requeue", task)
    faults.wait_for(lambda: is_idle() or flag.exists(), 240)
    slurm.run("scancel", "--batch", "--signal=USR1", stalled_task())
    faults.wait_for(is_idle, 300)

    assert "Restarts=2" in slurm.run("scontrol", "show", "job", task)
    assert (
        "slides: 12 done, 1 failed"
        in (out / "slurm" / "logs" / f"train-{training}.log").read_text()
    )
    assert stored_features(out) == stored_features(trained)
    assert read_csv(out / "predictions.csv") == read_csv(trained / "predictions.csv")
    assert list(patchlight.status(out).failed) == ["bad"]
