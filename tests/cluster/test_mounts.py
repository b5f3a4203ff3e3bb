"""The folders that a container mounts. No container is needed for these."""

import uuid
from pathlib import Path

import pytest

from patchlight import InputError
from patchlight.cluster import mounts
from patchlight.cluster.mounts import folders_to_mount


def gdc_layout(root, slides):
    """Each slide in a folder of its own, as the GDC's client downloads them."""
    paths = [root / str(uuid.UUID(int=number)) / "slide.svs" for number in range(slides)]
    for path in paths:
        path.parent.mkdir(parents=True)
        path.touch()
    return paths


def test_thousands_of_folders_are_mounted_as_their_parents(tmp_path):
    lung = gdc_layout(tmp_path / "archive" / "gdc" / "lung", 2000)
    kidney = gdc_layout(tmp_path / "archive" / "kidney", 500)
    (tmp_path / "work" / "out").mkdir(parents=True)
    assert folders_to_mount([*lung, *kidney, tmp_path / "work" / "out", tmp_path / "absent"]) == [
        tmp_path / "archive" / "gdc" / "lung",
        tmp_path / "archive" / "kidney",
        tmp_path / "work" / "out",
    ]


def test_every_step_of_a_chain_of_links_is_mounted(tmp_path):
    (slide,) = gdc_layout(tmp_path / "disk", 1)
    for name in ("cohort", "project"):
        (tmp_path / name).mkdir()
    (tmp_path / "alias").symlink_to(slide.parent)
    (tmp_path / "project" / "a.svs").symlink_to(tmp_path / "alias" / slide.name)
    (tmp_path / "cohort" / "a.svs").symlink_to(Path("..", "project", "a.svs"))
    assert folders_to_mount([tmp_path / "cohort" / "a.svs"]) == [
        tmp_path / "alias",
        tmp_path / "cohort",
        slide.parent,
        tmp_path / "project",
    ]


def test_no_common_parent_hides_the_images_own_folders(tmp_path, monkeypatch):
    slides = gdc_layout(tmp_path, 20)
    monkeypatch.setattr(mounts, "_OF_THE_IMAGE", {tmp_path, *tmp_path.parents})
    assert folders_to_mount(slides) == [slide.parent for slide in slides]
    monkeypatch.setattr(mounts, "MOST_BYTES", 500)
    with pytest.raises(InputError, match="Move the slides under one folder"):
        folders_to_mount(slides)
