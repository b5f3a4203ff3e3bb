"""A frozen network from a slide's patch features to one vector."""

import inspect
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from patchlight.errors import InputError, PatchlightError, SlideError, first_line
from patchlight.models.devices import is_out_of_memory
from patchlight.models.encoders.checkpoints import state_sha256
from patchlight.models.encoders.encoder import Features
from patchlight.models.encoders.makers_slide_encoders import build_makers_network
from patchlight.models.encoders.slide_catalog import SlideEncoderName
from patchlight.models.encoders.slide_source import (
    WEIGHTS_FILE,
    find_makers_files,
    require_trust,
    sha256_of,
)
from patchlight.models.own_code import import_own_code

_CONTRACT = (
    "The function takes no argument, and returns a module or function from (features, coords, "
    "footprint_px) to one vector."
)


class SlideEncoder:
    """It starts on the CPU. The two hashes say what it is, whatever it is called."""

    def __init__(self, name: str, is_trusted: bool) -> None:
        require_trust(name, is_trusted)
        self.name, self.revision, self._device = name, "", "cpu"
        parsed = SlideEncoderName.parse(name)
        self._remedy = "Check its files, and its revision." if parsed.record else _CONTRACT
        try:
            self._network = self._of_makers(parsed) if parsed.record else self._of_user()
        except PatchlightError:
            raise
        except Exception as error:
            raise InputError(f"{self._failure(error)} {self._remedy}") from error
        if isinstance(self._network, nn.Module):
            self._network.eval()

    def _of_makers(self, name: SlideEncoderName) -> Callable[..., Any]:
        files = find_makers_files(name)
        self.revision, self.code_sha256 = files.revision, sha256_of(files.code)
        self.weights_sha256 = sha256_of([files.folder / WEIGHTS_FILE])
        return build_makers_network(files)

    def _of_user(self) -> Callable[..., Any]:
        function = import_own_code("--slide-encoder", self.name)
        network = function()
        self.code_sha256 = _source_sha256(function)
        self.weights_sha256 = state_sha256(network) if isinstance(network, nn.Module) else ""
        return network

    def dimensions(self, patch_dimensions: int) -> int:
        """From a trial, so that a faulty encoder shows before any slide is read."""
        features = np.random.default_rng(0).random((4, patch_dimensions), np.float32)
        try:
            coords = 256 * np.indices((2, 2)).reshape(2, -1).T
            first, again = (self.encode(features.copy(), coords.copy(), 256) for _ in range(2))
        except SlideError as error:
            raise InputError(
                f"{error} That was a trial with 4 patches of {patch_dimensions} features. "
                f"{self._remedy}"
            ) from error
        if not np.allclose(first, again, rtol=1e-2, atol=1e-4):
            raise InputError(
                f"The slide encoder {self.name} gives one slide two different vectors, as dropout "
                "does. Return the torch module itself, or call its eval()."
            )
        return len(first)

    def move_to(self, device: str) -> None:
        if isinstance(self._network, nn.Module):
            self._network.to(device)
        self._device = device

    @torch.no_grad()
    def encode(self, features: Features, coords: NDArray[np.int64], footprint_px: int) -> Features:
        try:
            given = (torch.from_numpy(array).to(self._device) for array in (features, coords))
            vector = torch.as_tensor(self._network(*given, footprint_px)).float().cpu().numpy()
        except PatchlightError:
            raise
        except Exception as error:
            remedy = " Give the job more memory, or use --device cpu." * is_out_of_memory(error)
            raise SlideError(f"{self._failure(error)}{remedy}") from error
        if vector.shape[:-1] not in ((), (1,)) or not vector.ndim or not vector.size:
            raise SlideError(f"The slide encoder gave the shape {vector.shape}, not one vector.")
        if not np.isfinite(vector).all():
            raise SlideError("The slide encoder gave NaN or infinite values. Check its weights.")
        return vector.ravel()

    def _failure(self, error: Exception) -> str:
        cause = f"{type(error).__name__}: {first_line(error)[:300]}"
        return f"The slide encoder {self.name} failed ({cause})."


@cache
def _source_sha256(function: Callable[..., Any]) -> str:
    """Of its file as it first was: an edit changes nothing until Python imports it again."""
    return sha256_of([Path(inspect.getfile(inspect.unwrap(function)))])
