"""`--engine ray` on a real Ray of two nodes."""

import secrets
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

import patchlight
from tests import faults
from tests.cohorts import stored_features
from tests.requirements import require

ADDRESS = "127.0.0.2:6399"
# Another user's job, which holds every CPU for as long as its file is there.
OTHER_JOB = """
import pathlib, sys, time, ray
ray.init()
ray.get(ray.util.placement_group([{"CPU": 1}] * 2).ready())
(flag := pathlib.Path(sys.argv[1])).touch()
while flag.exists():
    time.sleep(0.2)
"""


@pytest.fixture
def ray(island, tmp_path, monkeypatch):
    require(find_spec("ray"), "needs Ray")
    faults.inject(tmp_path / "site", monkeypatch, faults.stall_once("s07", tmp_path / "stalled"))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    start = [
        Path(sys.executable).with_name("ray"),
        "start",
        "--num-cpus=1",
        "--disable-usage-stats",
    ]
    start += ["--node-ip-address=127.0.0.2", "--object-store-memory=100000000"]
    with tempfile.TemporaryDirectory(
        ignore_cleanup_errors=True
    ) as home:  # A socket's path must be short.
        monkeypatch.setenv("RAY_TMPDIR", home)
        island.run(*start, "--head", "--port=6399", "--include-dashboard=false")
        island.run(*start, f"--address={ADDRESS}")
        monkeypatch.setenv("RAY_ADDRESS", ADDRESS)
        yield island


def test_a_run_that_waits_and_then_loses_a_worker(ray, cohort, trained, tiny_flags, tmp_path):
    flag, out = tmp_path / "stalled", tmp_path / "out"
    extract = [
        sys.executable,
        "-m",
        "patchlight",
        "extract",
        cohort / "slides",
        "--out",
        out,
        "--engine=ray",
    ]
    ray.start("other", sys.executable, "-c", OTHER_JOB, busy := tmp_path / "busy")
    faults.wait_for(busy.exists, 120)
    job = ray.start("job", *extract, *tiny_flags)
    faults.wait_for(lambda: "No worker has started yet" in (tmp_path / "job.log").read_text(), 120)
    busy.unlink()
    worker = faults.wait_for(
        lambda: job.poll() is not None or (flag.exists() and flag.read_text()), 240
    )
    assert job.poll() is None, (tmp_path / "job.log").read_text()
    actor = ray.run("cat", f"/proc/{worker}/stat").split()[3]
    assert "_SlideActor" in ray.run("cat", f"/proc/{actor}/cmdline")
    ray.run("bash", "-c", f"kill -KILL {actor}")

    assert job.wait(240) == 0, (tmp_path / "job.log").read_text()
    assert stored_features(out) == stored_features(trained)
    assert patchlight.status(out).counts["done"] == 12
    assert ray.start("refused", *extract, "--encoder=./gone").wait(240) == 2
    assert "no weights" in (tmp_path / "refused.log").read_text()
