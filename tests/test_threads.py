import json
import os
import subprocess
import sys
import threading
import time

import cv2
import numpy as np
import pytest
import sklearn.cluster  # noqa: F401  It brings its own OpenMP.
import torch
from threadpoolctl import threadpool_info, threadpool_limits

from patchlight.concurrency import available_cpus, map_files, threaded_map
from patchlight.models import Bag, ModelSpec, Schedule, fit
from patchlight.threads import thread_variables, use_cpus

LOADED_INSIDE = """
import json, sys
from threadpoolctl import threadpool_info
from patchlight.threads import use_cpus

def threads():
    pools = [pool["num_threads"] for pool in threadpool_info()]
    return [torch.get_num_threads(), cv2.getNumThreads(), *pools]

with use_cpus(1):
    import cv2, scipy.linalg, sklearn.cluster, torch
    inside = threads()
print(json.dumps([inside, threads()]))
"""


def threads():
    pools = [pool["num_threads"] for pool in threadpool_info()]
    return [torch.get_num_threads(), cv2.getNumThreads(), *pools]


def test_loaded_libraries_are_bounded_and_get_their_threads_back():
    environment = dict(os.environ)
    with use_cpus(None), threadpool_limits(3):
        torch.set_num_threads(3)
        cv2.setNumThreads(3)
        with use_cpus(1):
            assert set(threads()) == {1}
        assert set(threads()) == {3}
    assert os.environ == environment


def test_libraries_that_are_imported_inside_are_bounded_and_then_freed():
    environment = {name: os.environ[name] for name in os.environ.keys() - thread_variables(1)}
    printed = subprocess.check_output([sys.executable, "-c", LOADED_INSIDE], env=environment)
    inside, afterwards = json.loads(printed)
    assert set(inside) == {1}
    assert set(afterwards) == {available_cpus()}


def test_a_jobs_limit_is_the_default(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    with use_cpus(None):
        assert set(threads()) == {1}


@pytest.mark.parametrize("workers", [1, 5])
def test_workers_size_patchlights_own_pools_also_from_within_a_thread(workers):
    outside = available_cpus()
    with use_cpus(workers), use_cpus(None):
        assert list(threaded_map(lambda _: available_cpus(), range(2), 2, ahead=2)) == [workers] * 2
    assert available_cpus() == outside


def test_files_that_wait_are_read_in_threads_and_in_order():
    def read(number):
        time.sleep(0.01)
        return number, threading.get_ident()

    numbers, threads = zip(*map_files(read, range(40)), strict=True)
    assert numbers == tuple(range(40))
    assert len(set(threads)) > 2


@pytest.mark.parametrize(("patches", "expected"), [(10, 1), (4096, 2)])
def test_a_small_training_step_gets_one_thread(patches, expected):
    bags = [Bag(np.ones((patches, 256), np.float32)) for _ in range(2)]
    seen = []
    with use_cpus(2):
        fit(
            ModelSpec("abmil", (256,), 2),
            bags,
            [0, 1],
            schedule=Schedule(epochs=1),
            on_epoch=lambda _: seen.append(torch.get_num_threads()),
        )
        assert torch.get_num_threads() == 2
    assert seen == [expected]
