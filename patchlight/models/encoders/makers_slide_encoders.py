"""TITAN's and PRISM's vision parts, built by their makers' code.

The whole models also build language models, which fetch tokenisers and fail in transformers 5.
The calls here are what `encode_slide_from_patch_features` and `slide_representations` do.
"""

import json
import sys
import uuid
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

import torch
from torch import Tensor, nn

from patchlight.concurrency import free_memory
from patchlight.errors import InputError, SlideError
from patchlight.models.encoders.checkpoints import read_checkpoint, require_fit
from patchlight.models.encoders.slide_source import CONFIG_FILE, WEIGHTS_FILE, MakersFiles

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
