"""A frozen network from a slide's patch features to one vector."""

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
from patchlight.encoders.catalog import SlideEncoderName
from patchlight.encoders.checkpoints import read_checkpoint, require_fit, state_sha256
from patchlight.encoders.encoder import Features
from patchlight.encoders.weights import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    MakersFiles,
    find_makers_files,
    require_trust,
    sha256_of,
)
from patchlight.errors import InputError, PatchlightError, SlideError, first_line
from patchlight.own_code import import_own_code

# TITAN's and PRISM's vision parts, built by their makers' code.
# The whole models also build language models, which fetch tokenisers and fail in transformers 5.
# The calls here are what `encode_slide_from_patch_features` and `slide_representations` do.

# TITAN makes a bias for each of 12 heads and each pair of patches, on the CPU, and copies it twice.
TITAN_BYTES_A_PAIR = 3 * 12 * 4


class Titan(nn.Module):
    def __init__(self, config: dict[str, Any], configuration: Any, vision: Any) -> None:
        super().__init__()
        vision_config = configuration.TitanConfig(**config).vision_config
        self.vision_encoder = vision.build_vision_tower(vision_config)

    def forward(self, features: Tensor, coords: Tensor, footprint_px: int) -> Tensor:
        if (needed := TITAN_BYTES_A_PAIR * len(features) ** 2) > free_memory():
            raise SlideError(
                f"TITAN needs about {needed / 1e9:,.0f} GB for {len(features):,} patches. Give the "
                "job more memory, or tile less of the slide with --roi."
            )
        on_grid = _grid_cells(coords, footprint_px) * footprint_px
        return self.vision_encoder(features[None], on_grid[None], footprint_px, no_proj=True)


class Prism(nn.Module):
    def __init__(self, config: dict[str, Any], configuration: Any, perceiver: Any) -> None:
        super().__init__()
        perceiver_config = configuration.PrismConfig(**config).perceiver_config
        self.image_resampler = perceiver.PerceiverResampler(perceiver_config)

    def forward(self, features: Tensor, coords: Tensor, footprint_px: int) -> Tensor:
        return self.image_resampler(features[None], tile_mask=None)["image_embedding"]


_NETWORKS = {"titan": Titan, "prism": Prism}


def build_makers_network(files: MakersFiles) -> nn.Module:
    config = json.loads((files.folder / CONFIG_FILE).read_bytes())
    network = _NETWORKS[files.record.name](config, *_imported(files))
    ((part, _),) = network.named_children()
    stored = read_checkpoint(files.folder / WEIGHTS_FILE)
    tensors = {name: tensor for name, tensor in stored.items() if name.startswith(f"{part}.")}
    # Layers that share their weights are stored under one of their names.
    own = network.state_dict(keep_vars=True)
    loaded = {id(own[name]) for name in own.keys() & tensors.keys()}
    require_fit((name for name in own if id(own[name]) not in loaded), tensors.keys() - own.keys())
    network.load_state_dict(tensors, strict=False)
    return network


def _imported(files: MakersFiles) -> list[Any]:
    """The record's modules, as a package in place. transformers would need a folder for copies."""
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
