"""docker/Dockerfile, built by buildah on a base that debootstrap makes. It needs about 30 GB."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub.constants import HF_HUB_CACHE

import patchlight
from tests.requirements import require

PROJECT = Path(__file__).parents[2]
USER = 23456


def run(*words):
    done = subprocess.run([*map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout.strip()


def lend_pip_settings(root):
    """The build installs as this machine does. Gives the mounts for the files that this needs."""
    listed = re.findall(
        r"^(?:global|:env:)\.([\w-]+)='(.*)'$",
        run(sys.executable, "-m", "pip", "config", "list"),
        re.M,
    )
    settings = dict(listed)
    certificates = settings.pop("cert", None)
    lent = settings | ({"cert": "/etc/lent.crt"} if certificates else {})
    if certificates:  # Mounted in its own place, it would stop ca-certificates from installing.
        shutil.copy(certificates, root / "etc" / "lent.crt")
    lines = ["[global]", *(f"{name} = {value}" for name, value in lent.items())]
    (root / "etc" / "pip.conf").write_text("\n".join(lines))
    named = (word.removeprefix("file://") for value in settings.values() for word in value.split())
    folders = {
        Path(word).parent if "/simple" in word else Path(word)
        for word in named
        if word.startswith("/")
    }
    return [f"--volume={path}:{path}:ro" for path in folders if path.exists()]


@pytest.fixture
def buildah(tmp_path, monkeypatch):
    require(
        os.geteuid() == 0 and all(map(shutil.which, ("buildah", "debootstrap"))),
        "needs buildah, as root",
    )
    monkeypatch.setenv("BUILDAH_ISOLATION", "chroot")
    storage = [f"--root={tmp_path}/storage", f"--runroot={tmp_path}/run", "--storage-driver=vfs"]
    yield lambda *words: run("buildah", *storage, *words)
    shutil.rmtree(tmp_path / "storage", ignore_errors=True)


def test_the_demo_runs_in_the_image_as_any_user_with_nothing_writable_but_its_output(
    buildah, tmp_path
):
    run("debootstrap", "--variant=minbase", "bookworm", tmp_path / "base")
    mounts = lend_pip_settings(tmp_path / "base")
    base = buildah("from", "scratch")
    buildah("add", base, tmp_path / "base", "/")
    buildah("commit", "--rm", base, "base")
    buildah(
        "build",
        "--build-arg=BASE=localhost/base",
        *mounts,
        "--tag=patchlight",
        "--file",
        PROJECT / "docker" / "Dockerfile",
        PROJECT,
    )

    patchlight.encoders(download="resnet18.a1_in1k")
    model = "models--timm--resnet18.a1_in1k"
    shutil.copytree(Path(HF_HUB_CACHE, model), tmp_path / "weights" / "hub" / model)
    run("chmod", "-R", "a+rX", tmp_path / "weights")
    (tmp_path / "data").mkdir()
    os.chown(tmp_path / "data", USER, USER)
    options = [
        f"--user={USER}:{USER}",
        f"--volume={tmp_path}/weights:/weights:ro",
        f"--volume={tmp_path}/data:/data",
    ]
    inside = ["run", *options, "--env=HF_HUB_OFFLINE=1", buildah("from", "patchlight"), "--"]
    buildah(*inside, "sh", "-c", "test ! -w / -a ! -w /opt/patchlight")
    buildah(*inside, "python", "-c", "import einops, environs, ray, transformers")
    assert "CUDA 1" in buildah(*inside, "patchlight", "doctor", "--encoder=resnet18.a1_in1k")
    assert "24 slides: 24 done" in buildah(*inside, "patchlight", "demo")
    assert (tmp_path / "data" / "patchlight-demo" / "report.html").stat().st_uid == USER
