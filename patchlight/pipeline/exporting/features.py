"""A slide's features in the layouts of CLAM and TRIDENT."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from patchlight.atomic import atomic
from patchlight.errors import SlideError
from patchlight.features.cache import FeatureFile, checksum, write_features
from patchlight.features.stored import StoredFeatures
from patchlight.hdf5 import open_hdf5
from patchlight.pipeline.export import PatchExport


def write_pt(job: PatchExport, path: Path) -> None:
    """Write the bare float32 tensor that CLAM trains on."""
    import torch

    assert job.features is not None
    tensor = torch.from_numpy(_verified(job.features))
    with atomic(path) as private, private.open("wb") as file:
        torch.save(tensor, file)


def write_trident(job: PatchExport, features_path: Path, patches_path: Path) -> None:
    """Write a float32 HDF5 file of the features, and one of their coordinates alone."""
    file = job.features
    if not isinstance(file, FeatureFile):
        raise SlideError(
            "Its features do not record their patches' size and magnification, which TRIDENT's "
            "layout needs. Use '--to pt', or give the slide to 'patchlight extract'."
        )
    jpeg, _ = file.overview().pack()
    arrays: dict[str, NDArray] = {
        "features": _verified(file),
        "coords": file.layout().coords,
        "overview": jpeg,
    }
    # The restained views and the damaged patches are left out.
    info = file.info.model_copy(update={"views": 0, "views_crc32": 0, "damaged_patches": 0})
    write_features(features_path, arrays, info)
    with (
        open_hdf5(features_path) as source,
        atomic(patches_path) as private,
        open_hdf5(private, "w") as target,
    ):
        source.copy("coords", target)


def _verified(file: StoredFeatures) -> NDArray[np.float32]:
    features = file[:]
    if file.crc32 not in (None, checksum(features)):
        raise SlideError(
            f"{file.path} has changed since it was written. Delete it, and run 'patchlight "
            "extract' again."
        )
    return features
