"""What the closed forms share."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..expressions import Average, Expression
from ..leaves import Profiled

MAX_WORK = 1e12


@dataclass(frozen=True, eq=False)
class ClosedForm(Average):
    """The average of a profile that commutes with the group. ``dense`` takes one tile, not a whole matrix."""

    leaf: Profiled

    def diagonal(self, x1: Tensor, x2: Tensor) -> Tensor:
        one_pair_each = self.bind([tensor[..., None, :, :] for tensor in self.tensors])
        return one_pair_each.dense(x1[..., None, :], x2[..., None, :])[..., 0, 0]

    def scaled(self, factor: Tensor) -> Expression:
        return replace(self, leaf=self.leaf.scaled(factor))

    def check_size(self, entries: int, device: torch.device) -> None:
        if entries * self.cost > MAX_WORK:
            raise ValueError(
                f"{entries:,} entries would not finish: the limit for this base and group is "
                f"{int(MAX_WORK / self.cost):,}. Use fewer points or a subgroup. Method: {self.method(device)}."
            )
