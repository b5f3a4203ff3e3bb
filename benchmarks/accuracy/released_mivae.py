"""MIVAE for nuclei as its author released it, for comparison with ours.

It keeps our table for z_B's prior and our closed form of its KL term, and takes the last epoch.
A step sees 48 nuclei of each bag and not all, which would take half an hour a fold.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.accuracy.bag_sets import Method
from patchlight.models import Schedule
from patchlight.models.mivae import MIVAE
from patchlight.models.poolings import Dropout

PIXEL_MEAN, PIXEL_STD = (123.68, 116.779, 103.939), 127.5


class Released(MIVAE):
    def __init__(self, instance_shape: tuple[int, ...], classes: int) -> None:
        super().__init__(instance_shape, classes, "joint", latent=64, alpha=1e4)
        hidden = [(nn.Linear(size, 512), nn.ReLU(), Dropout(0.5)) for size in (128, 512)]
        self.instance_classifier = nn.Sequential(*hidden[0], *hidden[1], nn.Linear(512, classes))
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.kaiming_uniform_(layer.weight, nonlinearity="linear")
                nn.init.zeros_(layer.bias)

    def prepare(self, *_: object) -> None:
        self.standardise.mean.copy_(torch.tensor(PIXEL_MEAN).view(3, 1, 1))
        self.standardise.std.fill_(PIXEL_STD)


def flipped_and_rotated(images: Tensor) -> Tensor:
    flat = images.flatten(0, 1)
    angles = (torch.rand(len(flat)) - 0.5) * math.pi
    rotations = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], dim=1)
    flips = torch.randint(2, (len(flat), 2, 1)) * 2 - 1
    maps = functional.pad(rotations.view(-1, 2, 2) * flips, (0, 1))
    grid = functional.affine_grid(maps, flat.shape, align_corners=False)
    return functional.grid_sample(flat, grid, "nearest", align_corners=False).view_as(images)


SCHEDULE = Schedule(
    epochs=100,
    learning_rate=5e-4,
    weight_decay=5e-4,
    bags_per_step=100,
    instances_per_bag=48,
    instance_dropout=0.0,
    averaging=0.0,
)
RELEASED = Method(f"{__name__}:Released", {}, SCHEDULE, validate=False, augment=flipped_and_rotated)
