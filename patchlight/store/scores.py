"""Which model and features a slide's scores file is of. This needs none of the drawing code."""

from pathlib import Path

from patchlight.file_index import indexed
from patchlight.hdf5 import open_hdf5


def stored_ids(path: Path) -> tuple[str, str] | None:
    """A scores file's `model_id` and `inputs_digest`, or None if it is missing or damaged."""
    if not path.exists():  # HDF5 takes far longer to say so.
        return None
    try:
        return _read_scores_ids(path)
    except (OSError, KeyError):
        return None


@indexed()
def _read_scores_ids(path: Path) -> tuple[str, str]:
    with open_hdf5(path) as file:
        return file.attrs["model_id"], file.attrs["basis"]
