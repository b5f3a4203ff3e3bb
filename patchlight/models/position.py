"""Telling a model where instances lie: by a sinusoid, or through their neighbours."""

from itertools import product

import torch
from torch import Tensor

from patchlight.errors import InputError


def require_positions(positions: Tensor | None) -> Tensor:
    if positions is None:
        raise InputError("This model uses position, and a bag has none. Give each its positions.")
    return positions


def sinusoid(positions: Tensor, width: int) -> Tensor:
    """(B, N, axes) to (B, N, width). Each axis has an equal share of alternating sin and cos."""
    share = width // positions.shape[-1]
    rates = 10_000 ** (-torch.arange(0, share, 2, device=positions.device) / share)
    angles = positions[..., None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-3)


def neighbourhood_mean(values: Tensor, mask: Tensor, positions: Tensor) -> Tensor:
    """For each instance, the mean over its own grid cell and the cells that touch it.

    Only occupied cells exist, so the cost follows the instances and not the area that they span.
    """
    keys, steps = _cell_keys(positions[mask].round().long(), mask.nonzero()[:, 0])
    cells, cell_of = keys.unique(return_inverse=True)
    real = values[mask]
    counted = torch.cat([real, torch.ones_like(real[:, :1])], dim=1)
    # The extra row stays empty and stands for every cell that is not there.
    sums = counted.new_zeros(len(cells) + 1, counted.shape[1]).index_add(0, cell_of, counted)
    around = torch.zeros_like(sums[:-1])
    for step in steps:
        nearest = torch.searchsorted(cells, cells + step).clamp(max=len(cells) - 1)
        around = around + sums.index_select(
            0, nearest.where(cells[nearest] == cells + step, len(cells))
        )
    means = (around[:, :-1] / around[:, -1:]).index_select(0, cell_of)
    return torch.zeros_like(values).index_put((mask,), means)


def _cell_keys(cells: Tensor, bag: Tensor) -> tuple[Tensor, list[int]]:
    """A number for each (bag, cell), and what to add to it to reach each touching cell."""
    cells = cells - cells.min(dim=0).values + 1
    span = int(cells.max()) + 2
    keys = bag
    for axis in cells.T:
        keys = keys * span + axis
    moves = product((-1, 0, 1), repeat=cells.shape[1])
    return keys, [sum(move * span**power for power, move in enumerate(offset)) for offset in moves]
