"""The features and coordinates in another tool's .h5, .npy or .pt file. Nothing in it is run."""

import pickle
import threading
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from patchlight.errors import SlideError
from patchlight.text import listing

_NAMES = ("features", "feats", "patch_embeddings")

# NumPy reads its header with `ast`, which in Python 3.11 can fail if two threads do so at once.
_PARSING = threading.Lock()


@contextmanager
def naming_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, ValueError, EOFError, RuntimeError) as error:
        raise SlideError(
            f"{path} cannot be read as patch features: {error}. Store them as an (N, D) array "
            "called 'features' in an .h5 file."
        ) from error


@contextmanager
def arrays_in(path: Path) -> Iterator[tuple[Any, Any]]:
    """The features, and the coordinates or None."""
    with naming_errors(path):
        if path.suffix.lower() == ".npy":
            with _PARSING:
                array = np.lib.format.open_memmap(path, mode="r")
            yield array, None
        elif path.suffix.lower() == ".pt":
            yield _chosen(_saved_by_torch(path), np.ndarray)
        else:
            with h5py.File(path, "r", locking=False) as file:
                yield _chosen(file, h5py.Dataset)


def _chosen(arrays: Mapping[str, Any], kind: type) -> tuple[Any, Any]:
    arrays = dict(arrays.items())  # Each look-up in an HDF5 file is slow, and a vain one slower.
    names = [name for name in _NAMES if isinstance(arrays.get(name), kind)]
    names = names or [name for name in arrays if name != "coords" and not name.startswith("att")]
    if len(names) != 1 or not isinstance(arrays[names[0]], kind):
        has = listing(
            f"{name} {getattr(array, 'shape', '')}".strip() for name, array in arrays.items()
        )
        raise ValueError(f"it has {has or 'nothing'} and no single array of features")
    return arrays[names[0]], arrays.get("coords")


def _saved_by_torch(path: Path) -> dict[str, Any]:
    import torch

    _allow_numpy_arrays()
    try:
        loaded = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise ValueError("it is not a plain tensor, and anything else could run code") from None

    def as_array(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return (value.float() if value.dtype == torch.bfloat16 else value).detach().numpy()

    named = loaded if isinstance(loaded, dict) else {"features": loaded}
    return {str(name): as_array(value) for name, value in named.items()}


@cache
def _allow_numpy_arrays() -> None:
    """TRIDENT's .pt files hold NumPy arrays. Only those of plain numbers are let in."""
    import torch

    rebuild: Any = np.empty(0).__reduce__()[0]
    numbers = [type(np.dtype(code)) for code in "efdilq"]
    as_in_numpy_1 = (rebuild, "numpy.core.multiarray._reconstruct")
    torch.serialization.add_safe_globals([rebuild, as_in_numpy_1, np.ndarray, np.dtype, *numbers])
