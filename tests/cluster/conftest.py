import shutil
import subprocess

import psutil
import pytest

from tests.faults import wait_for
from tests.requirements import require


class Island:
    """Namespaces of the test's own. Nothing inside reaches the network or outlives the test."""

    def __init__(self, logs):
        self._logs = logs
        self._holder = subprocess.Popen([*UNSHARE, "bash", "-c", "while sleep 1; do :; done"])
        (init,) = wait_for(psutil.Process(self._holder.pid).children)
        self._enter = ["nsenter", "--target", str(init.pid), "--net", "--uts", "--pid", "--mount"]
        wait_for(lambda: init.name() == "bash")
        self.run("hostname", "localhost")
        self.run("ip", "link", "set", "lo", "up")
        # With only 127.0.0.1, the resolver takes the machine to have no IPv4 at all.
        self.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")

    def run(self, *words, check=True):
        done = subprocess.run(
            [*self._enter, *map(str, words)], capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done.stdout

    def start(self, name, *words):
        with (self._logs / f"{name}.log").open("w") as log:
            return subprocess.Popen([*self._enter, *map(str, words)], stdout=log, stderr=log)

    def close(self):
        self._holder.kill()
        self._holder.wait()


UNSHARE = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]


@pytest.fixture
def island(tmp_path):
    require(all(map(shutil.which, ("unshare", "nsenter", "ip"))), "needs util-linux and iproute2")
    require(
        subprocess.run([*UNSHARE, "true"]).returncode == 0, "needs the right to make namespaces"
    )
    network = Island(tmp_path)
    yield network
    network.close()
