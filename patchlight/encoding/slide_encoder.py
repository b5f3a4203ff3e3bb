"""Slide encoders: frozen networks from a slide's patch features to one vector.

TITAN and PRISM are built by their authors' code, but only their vision parts. The complete models
also build language models, which fetch tokenisers and fail in transformers 5.
"""

import inspect
import json
import sys
import uuid
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from patchlight.concurrency import free_memory
from patchlight.devices import is_out_of_memory
from patchlight.encoding.catalog import SlideEncoderName
from patchlight.encoding.checkpoints import read_checkpoint, require_matching_tensors, state_sha256
from patchlight.encoding.encoder import Features
from patchlight.encoding.weights import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    SlideEncoderFiles,
    find_slide_encoder_files,
    require_trust,
    sha256_of,
)
from patchlight.errors import InputError, PatchlightError, SlideError, first_line
from patchlight.own_code import import_own_code

# TITAN makes a bias for each of 12 heads and each pair of patches, on the CPU, and copies it twice.
TITAN_BYTES_PER_PAIR = 3 * 12 * 4

_CONTRACT = (
    "The function takes no argument, and returns a module or function from (features, coords, "
    "footprint_px) to one vector."
)


class Titan(nn.Module):
    """Computes what TITAN's `encode_slide_from_patch_features` does."""

    def __init__(self, config: dict[str, Any], configuration: Any, vision: Any) -> None:
        super().__init__()
        vision_config = configuration.TitanConfig(**config).vision_config
        self.vision_encoder = vision.build_vision_tower(vision_config)

    def forward(self, features: Tensor, coords: Tensor, footprint_px: int) -> Tensor:
        needed = TITAN_BYTES_PER_PAIR * len(features) ** 2
        if needed > free_memory():
            raise SlideError(
                f"TITAN needs about {needed / 1e9:,.0f} GB for {len(features):,} patches. Give the "
                "job more memory, or tile less of the slide with --roi."
            )
        if len(features) == 1:
            # TITAN indexes a NumPy array with its tissue mask, and NumPy takes a tensor of one
            # element for an integer. A cell of zeros beside the patch is glass, which TITAN drops.
            features = torch.cat([features, torch.zeros_like(features)])
            coords = torch.cat([coords, coords + footprint_px])
        on_grid = _grid_cells(coords, footprint_px) * footprint_px
        return self.vision_encoder(features[None], on_grid[None], footprint_px, no_proj=True)


class Prism(nn.Module):
    """Computes the image embedding of PRISM's `slide_representations`."""

    def __init__(self, config: dict[str, Any], configuration: Any, perceiver: Any) -> None:
        super().__init__()
        perceiver_config = configuration.PrismConfig(**config).perceiver_config
        self.image_resampler = perceiver.PerceiverResampler(perceiver_config)

    def forward(self, features: Tensor, coords: Tensor, footprint_px: int) -> Tensor:
        return self.image_resampler(features[None], tile_mask=None)["image_embedding"]


_NETWORKS = {"titan": Titan, "prism": Prism}


def _build_preset(files: SlideEncoderFiles) -> nn.Module:
    """A preset's vision part, with its weights."""
    config = json.loads((files.folder / CONFIG_FILE).read_bytes())
    network = _NETWORKS[files.record.name](config, *_import_sources(files))
    # The network has one child, whose name is the prefix of the vision part in the checkpoint.
    prefix, _ = next(network.named_children())
    stored = read_checkpoint(files.folder / WEIGHTS_FILE)
    tensors = {name: tensor for name, tensor in stored.items() if name.startswith(f"{prefix}.")}
    # Layers that share their weights are stored under only one of their names.
    state = network.state_dict(keep_vars=True)
    loaded = {id(state[name]) for name in state if name in tensors}
    missing = [name for name in state if id(state[name]) not in loaded]
    require_matching_tensors(missing, extra=tensors.keys() - state.keys())
    network.load_state_dict(tensors, strict=False)
    return network


def _import_sources(files: SlideEncoderFiles) -> list[Any]:
    """Import the preset's modules from their folder, as a package with a unique name.

    The loader in transformers would need a writable folder for copies of them.
    """
    spec = ModuleSpec(f"{files.record.name}_{uuid.uuid4().hex}", None, is_package=True)
    spec.submodule_search_locations = [str(files.folder)]
    sys.modules[spec.name] = module_from_spec(spec)
    try:
        return [import_module(f"{spec.name}.{module}") for module in files.record.sources]
    except ModuleNotFoundError as error:
        raise InputError(
            f"The slide encoder {files.record.name} needs a package that is not here ({error}). "
            'Run: pip install ".[slide-encoders]".'
        ) from error


def _grid_cells(coords: Tensor, footprint_px: int) -> Tensor:
    """Each patch's column and row.

    TITAN rounds down. Where a pyramid level's scale is no whole number, patches lie a fraction of
    a pixel closer than their footprint, and two would fall into one cell.
    """
    cells = []
    for axis in coords.T:
        places, place_of = axis.unique(return_inverse=True)
        steps = (places.diff(prepend=places[:1]) / footprint_px).round().long()
        cells.append(steps.cumsum(0)[place_of])
    return torch.stack(cells, dim=1)


class SlideEncoder:
    """A preset's or a user's slide encoder. It is on the CPU until `move_to` is called.

    `code_sha256` and `weights_sha256` identify it, whatever its name.
    """

    def __init__(self, name: str, is_trusted: bool) -> None:
        require_trust(name, is_trusted)
        self.name = name
        self.revision = ""
        self._device = "cpu"
        parsed = SlideEncoderName.parse(name)
        self._remedy = "Check its files, and its revision." if parsed.record else _CONTRACT
        try:
            self._network = self._load_preset(parsed) if parsed.record else self._load_own_code()
        except PatchlightError:
            raise
        except Exception as error:
            raise InputError(f"{self._failure(error)} {self._remedy}") from error
        if isinstance(self._network, nn.Module):
            self._network.eval()

    def _load_preset(self, name: SlideEncoderName) -> Callable[..., Any]:
        files = find_slide_encoder_files(name)
        self.revision = files.revision
        self.code_sha256 = sha256_of(files.code)
        self.weights_sha256 = sha256_of([files.folder / WEIGHTS_FILE])
        return _build_preset(files)

    def _load_own_code(self) -> Callable[..., Any]:
        function = import_own_code("--slide-encoder", self.name)
        network = function()
        self.code_sha256 = _source_sha256(function)
        self.weights_sha256 = state_sha256(network) if isinstance(network, nn.Module) else ""
        return network

    def dimensions(self, patch_dimensions: int) -> int:
        """The vector's size. A trial finds it, so that a faulty encoder fails before any slide."""
        features = np.random.default_rng(0).random((4, patch_dimensions), np.float32)
        coords = 256 * np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
        try:
            # Each call gets copies, in case the encoder modifies its input.
            first = self.encode(features.copy(), coords.copy(), 256)
            again = self.encode(features.copy(), coords.copy(), 256)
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
            features_on_device = torch.from_numpy(features).to(self._device)
            coords_on_device = torch.from_numpy(coords).to(self._device)
            output = self._network(features_on_device, coords_on_device, footprint_px)
            vector = torch.as_tensor(output).float().cpu().numpy()
        except PatchlightError:
            raise
        except Exception as error:
            message = self._failure(error)
            if is_out_of_memory(error):
                message += " Give the job more memory, or use --device cpu."
            raise SlideError(message) from error
        is_one_row = vector.ndim == 1 or (vector.ndim == 2 and len(vector) == 1)
        if not is_one_row or vector.size == 0:
            raise SlideError(f"The slide encoder gave the shape {vector.shape}, not one vector.")
        if not np.isfinite(vector).all():
            raise SlideError("The slide encoder gave NaN or infinite values. Check its weights.")
        return vector.ravel()

    def _failure(self, error: Exception) -> str:
        cause = f"{type(error).__name__}: {first_line(error)[:300]}"
        return f"The slide encoder {self.name} failed ({cause})."


@cache
def _source_sha256(function: Callable[..., Any]) -> str:
    """The hash of the function's file. It is cached, since an edit has no effect until import."""
    return sha256_of([Path(inspect.getfile(inspect.unwrap(function)))])
