import shutil

import numpy as np
import pytest

import patchlight
from tests.addons.dicom.objects import write_series
from tests.cohorts import GEOMETRY, TASK_SETTINGS
from tests.slides import LANDMARK, MARKER, PURPLE, scene, texture, write_scn, write_svs
from tests.store.test_stored_studies import STORED

AWKWARD = f"normal^= {'é' * 40}"


def lopsided(tumour=True):
    """Its lesion is from (576, 128) to (832, 320), so that no flip or turn leaves it in place."""
    pixels = scene(1000, 600)
    if tumour:
        pixels[128:320, 576:832] = texture(256, 192, PURPLE, grain_px=4)
    return pixels


@pytest.fixture(scope="package")
def exported(trained, tmp_path_factory):
    """The prediction of slides of several formats, with its records and DICOM objects."""
    folder = tmp_path_factory.mktemp("routine")
    slides = folder / "slides"
    label = np.full((300, 300, 3), LANDMARK, np.uint8)
    write_series(slides / "turned", lopsided())
    write_svs(slides / "aperio.svs", lopsided(), f"|MPP = 0.5|Filename = {MARKER}", label=label)
    write_svs(slides / f"{AWKWARD}.svs", lopsided(tumour=False))
    write_scn(slides / "leica.scn", lopsided(), (3000, 1000))
    (slides / "broken.svs").write_text("no slide")
    patchlight.predict(trained, slides, out=folder / "out", workers=1, device="cpu")
    assert not patchlight.export(folder / "out", to=["dicom", "json"]).failed
    return folder / "out"


@pytest.fixture
def exported_copy(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "out")


@pytest.fixture(scope="package")
def task_folders(tmp_path_factory):
    """The last release's predictions of each other task, exported with a slide that fits them."""
    folder = tmp_path_factory.mktemp("tasks")
    shutil.unpack_archive(STORED / "v2-tasks.tar.xz", folder, filter="data")
    write_svs(folder / "slides" / "s100.svs", scene(256, 256), f"|MPP = {GEOMETRY['slide_mpp']}")
    folders = {task: folder / task / "predicted" for task in TASK_SETTINGS}
    for out in folders.values():
        forms = ["json", "dicom"]
        assert not patchlight.export(out, to=forms, slide_folder=folder / "slides").failed
    return folders
