"""Debian's Orthanc as the archive.

Run `python -m tests.addons.dicom.orthanc WORK STOW_FOLDER C_STORE_FOLDER`.

It cannot be told on which address to listen. So it runs, with its clients, in a network namespace
that has none but 127.0.0.1.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pydicom
from dicomweb_client import DICOMwebClient

PLUGIN = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")
PROGRAM = shutil.which("Orthanc", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
ON_LOOPBACK = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && "$@"', "-"]
ADDRESS = "http://127.0.0.1:8042"


@contextmanager
def orthanc(folder, **more):
    addresses = [one for many in psutil.net_if_addrs().values() for one in many]
    assert [one.address for one in addresses if one.family == socket.AF_INET] == ["127.0.0.1"]
    settings = {
        "StorageDirectory": str(folder / "storage"),
        "IndexDirectory": str(folder / "storage"),
        "RemoteAccessAllowed": False,
        "AuthenticationEnabled": False,
        "Plugins": [str(PLUGIN)],
    }
    (folder / "orthanc.json").write_text(json.dumps(settings | more))
    with (folder / "orthanc.log").open("w") as log:
        server = subprocess.Popen([PROGRAM, folder / "orthanc.json"], stderr=log)
    try:
        _await(server)
        yield DICOMwebClient(f"{ADDRESS}/dicom-web")
    finally:
        server.terminate()
        server.wait()


def _await(server):
    for _ in range(600):
        assert server.poll() is None, "Orthanc has stopped; see orthanc.log."
        with suppress(OSError), urllib.request.urlopen(f"{ADDRESS}/system"):
            return
        time.sleep(0.1)
    raise TimeoutError("Orthanc does not answer.")


def round_trip(work, by_web, by_dimse):
    """Send two folders as the docs say, and save all that comes back as back/<study>/<uid>.dcm."""
    with orthanc(work) as client:
        for path in by_web.rglob("*.dcm"):
            client.store_instances([pydicom.dcmread(path)])
        options = ["--required", "--propose-jpeg8", "--scan-directories", "--recurse"]
        subprocess.run(["storescu", *options, "127.0.0.1", "4242", by_dimse], check=True)
        for study in (found["0020000D"]["Value"][0] for found in client.search_for_studies()):
            (work / "back" / study).mkdir(parents=True)
            for found in client.search_for_instances(study):
                series, instance = (found[tag]["Value"][0] for tag in ("0020000E", "00080018"))
                returned = client.retrieve_instance(study, series, instance)
                returned.save_as(work / "back" / study / f"{instance}.dcm")


if __name__ == "__main__":
    round_trip(*map(Path, sys.argv[1:]))
