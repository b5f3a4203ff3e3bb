"""After a crash, a kill or a full disk, the features end as those of one clean run."""

import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

import patchlight
from patchlight import StoppedError
from patchlight.cluster.shards import shard_of
from patchlight.pipeline.extraction import supervisor
from patchlight.settings import Settings
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome
from patchlight.store.records import load_record
from tests import faults
from tests.cohorts import by_slide, read_csv, stored_features

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals and limits")
each_format = pytest.mark.parametrize("format", ["h5", "zarr"])


@pytest.fixture(autouse=True)
def _no_grace(monkeypatch):
    monkeypatch.setattr(supervisor, "KILL_GRACE_S", 0)


@pytest.fixture
def clean(predicted):
    return stored_features(predicted)


def start(*words):
    words = [sys.executable, "-m", "patchlight", *map(str, words)]
    return subprocess.Popen(
        words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True
    )


def test_a_slide_that_keeps_crashing_costs_only_itself_and_is_given_up(
    new_cohort, tiny, clean, tmp_path, monkeypatch
):
    faults.inject(tmp_path / "site", monkeypatch, faults.when_reading("s21", "os.abort()"))
    for _ in range(4):
        result = patchlight.extract(new_cohort / "slides", out=tmp_path / "out", **tiny)
        assert list(result.failed) == ["s21"]
    assert "SIGABRT" in result.failed["s21"]
    assert "Given up after 3" in result.failed["s21"]
    assert stored_features(tmp_path / "out") == {
        name: clean[name] for name in ("s20", "s22", "s23")
    }


def test_check_outlives_a_file_that_crashes_the_reader_on_opening(
    new_cohort, tmp_path, monkeypatch
):
    faults.inject(
        tmp_path, monkeypatch, faults.when_reading("s21", "os.abort()", method="__enter__")
    )
    assert list(patchlight.check(new_cohort / "slides", workers=1).failed) == ["s21"]


def test_a_slide_that_hangs_costs_only_itself(new_cohort, tiny, tmp_path, monkeypatch):
    faults.inject(tmp_path / "site", monkeypatch, faults.when_reading("s23", "time.sleep(600)"))
    result = patchlight.extract(
        new_cohort / "slides", out=tmp_path / "out", slide_timeout=4, **tiny
    )
    assert result.counts["done"] == 3
    assert "no progress" in result.failed["s23"]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_job_leaves_no_worker_and_counts_against_no_slide(
    new_cohort, tiny_flags, clean, tmp_path, monkeypatch, how
):
    flag = tmp_path / "stalled"
    out = tmp_path / "out"
    faults.inject(tmp_path / "site", monkeypatch, faults.stall_once("s22", flag))
    job = start("extract", new_cohort / "slides", "--out", out, *tiny_flags)
    worker = psutil.Process(int(faults.wait_for(lambda: flag.exists() and flag.read_text())))
    job.send_signal(how)
    assert job.wait() == (3 if how == signal.SIGTERM else -how)
    faults.wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    counts = patchlight.status(out).counts
    assert counts["done"] + counts["pending"] == 4 > counts["done"]
    assert not any(
        load_record(Outcome, path).crashes for path in OutputFolder(out).outcomes.glob("*.json")
    )
    patchlight.extract(new_cohort / "slides", out=out)
    assert stored_features(out) == clean


# Forks for each step in turn, and kills the fork just before that step of replacing a feature file.
KILL_AT_EACH_STEP = """
import os, signal, sys, pathlib, h5py, numpy, zarr
from patchlight.errors import SlideError
from patchlight.features.cache import FeatureFile, write_features
source, target = map(pathlib.Path, sys.argv[1:])
with h5py.File(source) as file:
    arrays = {name: file[name][:] for name in file}
info = FeatureFile.open(source).info

def in_fork(work):
    if (child := os.fork()) == 0:
        work()
        os._exit(0)
    return os.waitpid(child, 0)[1]

def write(steps):
    def counted(function):
        def call(*arguments, **options):
            nonlocal steps
            if (steps := steps - 1) < 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)
        return call
    for owner, name in [(os, "fsync"), (os, "replace"), (os, "rename"), (os, "rmdir"),
                        (h5py.Group, "create_dataset"), (h5py.File, "close")]:
        setattr(owner, name, counted(getattr(owner, name)))
    write_features(target, arrays, info)

def is_complete_or_absent():
    assert not target.exists() or numpy.array_equal(FeatureFile.open(target)[:], arrays["features"])

kills = 0
for _ in ("new", "replacing"):
    step = 0
    while status := in_fork(lambda: write(step)):
        assert status == signal.SIGKILL and in_fork(is_complete_or_absent) == 0
        step, kills = step + 1, kills + 1
    assert target.exists() and in_fork(is_complete_or_absent) == 0
print(kills)
"""


@each_format
def test_sigkill_at_each_step_of_a_write(new_cohort, predicted, tiny, clean, tmp_path, format):
    patchlight.tile(new_cohort / "slides" / "s20.tiff", out=tmp_path, workers=1)
    target = tmp_path / "features" / f"s20.{format}"
    words = [sys.executable, "-c", KILL_AT_EACH_STEP, predicted / "features" / "s20.h5", target]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) >= 12
    others_work = set((tmp_path / "features").glob(".*.partial"))
    patchlight.extract(new_cohort / "slides", out=tmp_path, format=format, **tiny)
    assert stored_features(tmp_path) == clean
    assert others_work == set((tmp_path / "features").glob(".*.partial")) != set()


@each_format
def test_a_full_disk_stops_the_job_and_room_lets_it_finish(
    new_cohort, tiny, clean, tmp_path, format
):
    full = """
        import resource
        from patchlight.features import cache
        original = cache.write_features
        def write(*arguments):
            resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
            original(*arguments)
        cache.write_features = write
    """
    with pytest.MonkeyPatch.context() as patch:
        faults.inject(tmp_path / "site", patch, full)
        with pytest.raises(StoppedError, match="Make room"):
            patchlight.extract(
                new_cohort / "slides" / "s20.tiff", out=tmp_path / "out", format=format, **tiny
            )
    assert stored_features(tmp_path / "out") == {}
    assert patchlight.status(tmp_path / "out").counts["pending"] == 1
    patchlight.extract(new_cohort / "slides", out=tmp_path / "out")
    assert stored_features(tmp_path / "out") == clean


@each_format
def test_several_jobs_on_the_same_slides(new_cohort, tiny_flags, clean, tmp_path, format):
    jobs = [
        start("extract", new_cohort / "slides", "--out", tmp_path, "--format", format, *tiny_flags)
        for _ in range(3)
    ]
    assert [job.wait() for job in jobs] == [0, 0, 0]
    assert stored_features(tmp_path) == clean
    assert {row["status"] for row in read_csv(tmp_path / "slides.csv")} == {"done"}


@each_format
def test_a_file_system_without_locks_or_links(
    new_cohort, trained, clean, tmp_path, monkeypatch, format
):
    failing = "".join(
        f"int {name}() {{ errno = ENOLCK; return -1; }}"
        for name in ("flock", "lockf", "link", "linkat")
    )
    (tmp_path / "nolock.c").write_text(f"#include <errno.h>\n{failing}")
    if subprocess.run(
        ["sh", "-c", "cc -shared -fPIC -o nolock.so nolock.c"], cwd=tmp_path
    ).returncode:
        pytest.skip("needs a C compiler")
    monkeypatch.setenv("LD_PRELOAD", str(tmp_path / "nolock.so"))
    naive = [sys.executable, "-c", "import h5py; h5py.File('a.h5', 'w')"]
    assert subprocess.run(naive, cwd=tmp_path, capture_output=True).returncode != 0
    assert (
        start(
            "predict", trained, new_cohort / "slides", "--out", tmp_path / "out", "--format", format
        ).wait()
        == 0
    )
    assert stored_features(tmp_path / "out") == clean


def test_shards_are_balanced_cover_the_cohort_and_ignore_its_order():
    sizes = {f"s{index}": index**2 for index in range(40)}
    shards = [shard_of(sizes, None, Settings(shard=f"{index}/3")) for index in range(3)]
    assert sorted(name for shard in shards for name in shard) == sorted(sizes)
    loads = [sum(sizes[name] for name in shard) for shard in shards]
    assert max(loads) < 1.02 * min(loads)
    assert shard_of(dict(reversed(sizes.items())), None, Settings(shard="1/3")) == shards[1]


def test_shards_keep_a_tcga_patients_slides_together_with_no_table():
    sizes = {f"TCGA-A1-{p:04d}-01Z-00-DX{s}": 1 + p * s for p in range(12) for s in (1, 2)}
    patients = [
        {slide[:12] for slide in shard_of(sizes, None, Settings(shard=f"{i}/5"))} for i in range(5)
    ]
    assert sum(map(len, patients)) == len(set.union(*patients)) == 12


def test_a_shards_status_covers_its_own_slides_and_the_counts_add_up(new_cohort, tiny, tmp_path):
    for path in (new_cohort / "slides").iterdir():
        os.link(path, tmp_path / path.name)
    (tmp_path / "bad.svs").write_text("?")
    first = patchlight.extract(tmp_path, out=tmp_path / "out", shard="0/2", **tiny)
    counts = patchlight.status(tmp_path / "out").counts
    assert (sum(counts.values()), counts["done"]) == (5, first.counts["done"])
    second = patchlight.extract(tmp_path, out=tmp_path / "out", shard="1/2")
    assert sorted([list(first.failed), list(second.failed)]) == [[], ["bad"]]
    assert patchlight.status(tmp_path / "out").counts["done"] == 4


def test_concurrent_shards_of_predict_leave_complete_tables(
    trained, new_cohort, predicted, clean, tmp_path
):
    jobs = [
        start(
            "predict",
            trained,
            new_cohort / "slides",
            "--out",
            tmp_path,
            "--workers=1",
            f"--shard={i}/2",
        )
        for i in range(2)
    ]
    assert [job.wait() for job in jobs] == [0, 0]
    assert stored_features(tmp_path) == clean
    assert by_slide(tmp_path / "predictions.csv") == by_slide(predicted / "predictions.csv")


def failing_encoder(after_batches):
    return f"""
        import itertools
        from patchlight.encoding.cpu import CpuEncoder
        original, calls = CpuEncoder.__init__, itertools.count()
        def faulty(self, *arguments):
            original(self, *arguments)
            right = self._forward
            def forward(patches):
                if next(calls) >= {after_batches}:
                    raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
                return right(patches)
            self._forward = forward
        CpuEncoder.__init__ = faulty
    """


@pytest.mark.parametrize("after_batches", [0, 3])
def test_an_encoders_error_stops_the_job_and_counts_against_no_slide(
    new_cohort, tiny, tmp_path, monkeypatch, after_batches
):
    faults.inject(tmp_path / "site", monkeypatch, failing_encoder(after_batches))
    with pytest.raises(StoppedError, match="uncorrectable ECC error"):
        patchlight.extract(new_cohort / "slides", out=tmp_path / "out", **tiny)
    outcomes = [load_record(Outcome, path) for path in tmp_path.glob("out/outcomes/*.json")]
    assert not any(outcome.crashes or outcome.status == "failed" for outcome in outcomes)
    assert (tmp_path / "out" / "slides.csv").exists() == bool(after_batches)


def test_a_slide_that_version_1_gave_up_is_tried_again(predicted, new_cohort, clean, tmp_path):
    out = shutil.copytree(predicted, tmp_path / "out")
    (out / "features" / "s21.h5").unlink()
    path = out / "outcomes" / "s21.json"
    old = json.loads(path.read_text()) | {"status": "failed", "crashes": 3}
    del old["is_encoder_cleared"]
    path.write_text(json.dumps(old))
    patchlight.extract(new_cohort / "slides", out=out)
    assert stored_features(out) == clean
