"""Opening an HDF5 file, on a disk without locks and beside a notebook that has it open too."""

from pathlib import Path
from typing import Literal

import h5py

# A finished file never changes, and many cluster file systems have no locks, so ours comes first.
# The other two are h5py's default and what `locking=True` asks for.
_LOCKING = (False, "best-effort", True)


def open_hdf5(path: Path, mode: Literal["r", "w"] = "r") -> h5py.File:
    """Open a file without locking it, unless this process already has it open with a lock.

    HDF5 shares one handle among all who open a file in a process. It refuses a second open whose
    locking differs from that of the first, and has no way to ask what the first one's was.
    """
    for locking in _LOCKING[:-1]:
        try:
            return h5py.File(path, mode, locking=locking)
        except OSError as error:
            if "flag values don't match" not in str(error):
                raise
    return h5py.File(path, mode, locking=_LOCKING[-1])
