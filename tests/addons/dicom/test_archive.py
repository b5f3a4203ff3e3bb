import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pydicom

from tests.addons.dicom.orthanc import ON_LOOPBACK, PLUGIN, PROGRAM
from tests.requirements import require


def test_orthanc_stores_every_object_and_gives_it_back_under_the_slides_study(
    exported, task_folders, tmp_path
):
    require(PROGRAM and PLUGIN.exists(), "orthanc and orthanc-dicomweb are not installed")
    require(shutil.which("storescu"), "dcmtk is not installed")
    require(subprocess.call([*ON_LOOPBACK, "true"]) == 0, "no network namespace can be made")
    web = tmp_path / "web"
    dimse = tmp_path / "dimse"
    studies = {
        web / "turned": (exported.parent / "slides" / "turned", exported / "dicom" / "turned"),
        web / "leica": (exported / "dicom" / "leica",),
        dimse / "aperio": (exported / "dicom" / "aperio",),
        dimse / "s100": (task_folders["multilabel"] / "dicom" / "s100",),
    }
    for folder, parts in studies.items():
        for part in parts:
            shutil.copytree(part, folder, dirs_exist_ok=True)
    command = [sys.executable, "-m", "tests.addons.dicom.orthanc", tmp_path, web, dimse]
    subprocess.run([*ON_LOOPBACK, *command], check=True, cwd=Path(__file__).parents[3])

    assert len(list((tmp_path / "back").iterdir())) == len(studies)
    for folder in studies:
        sent = {o.SOPInstanceUID: o for o in map(pydicom.dcmread, folder.rglob("*.dcm"))}
        (study,) = {o.StudyInstanceUID for o in sent.values() if o.Modality == "SM"}
        back = {path.stem: pydicom.dcmread(path) for path in (tmp_path / "back" / study).iterdir()}
        assert back.keys() == sent.keys()
        for uid, returned in back.items():
            assert returned.PatientName == sent[uid].PatientName
            for keyword in ("ContentSequence", "AnnotationGroupSequence"):
                assert returned.get(keyword) == sent[uid].get(keyword)
            if "PixelData" in returned:
                assert np.array_equal(returned.pixel_array, sent[uid].pixel_array)
