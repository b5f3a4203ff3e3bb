"""Several networks as one model, each of which was trained without a part of the bags."""

from collections.abc import Sequence
from dataclasses import fields

import torch
from torch import Tensor, nn

from patchlight.models.base import MILModel, Output


class Committee(MILModel):
    """The mean of its members' outputs. Their evidence adds up, and so does the mean's."""

    def __init__(self, members: Sequence[MILModel]) -> None:
        nn.Module.__init__(self)  # Each member has its own scaling.
        self.members = nn.ModuleList(members)
        for name in ("independent_instances", "reads_neighbours", "background", "objective"):
            setattr(self, name, getattr(members[0], name))

    @classmethod
    def of(cls, members: Sequence[MILModel]) -> MILModel:
        return members[0] if len(members) == 1 else cls(members).eval()

    def embed(self, instances: Tensor, mask: Tensor) -> Tensor:
        return torch.cat([member.embed(instances, mask) for member in self._members], dim=-1)

    def pool(self, embedded: Tensor, mask: Tensor, positions: Tensor | None) -> Output:
        parts = zip(self._members, embedded.chunk(len(self.members), dim=-1), strict=True)
        return mean_output([member.pool(part, mask, positions) for member, part in parts])

    @property
    def _members(self) -> list[MILModel]:
        return [member for member in self.members if isinstance(member, MILModel)]


def mean_output(outputs: Sequence[Output]) -> Output:
    given = [part.name for part in fields(Output) if getattr(outputs[0], part.name) is not None]
    return Output(**{n: torch.stack([getattr(o, n) for o in outputs]).mean(0) for n in given})
