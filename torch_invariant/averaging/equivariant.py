"""The matrix-valued average ``mean over g, h of k(gx, hy) ρ(g)ᵀ ρ(h)``."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from ..groups.action import Matrix, Table
from ..groups.images import Images, Run
from .tiled import TiledAverage


@dataclass(frozen=True, eq=False)
class Represented(Images):
    """Each term's share is a matrix."""

    elements: Table
    matrices: Matrix

    def runs(self, step: int) -> Iterator[Run]:
        for start in range(0, self.count, step):
            run = slice(start, min(start + step, self.count))
            yield Run(partial(self.listing.images, elements=self.elements[run]), self.matrices[run] / self.count)


@dataclass(frozen=True, eq=False)
class EquivariantAverage(TiledAverage):
    right: Represented

    @cached_property
    def outputs(self) -> int:
        return self.right.matrices.shape[-1]

    def _tile(self, x1: Tensor, x2: Tensor, g: Run, hs: Run, tensors: tuple[Tensor, ...]) -> Tensor:
        terms = self.inner.bind(tensors).dense(g.move(x1).flatten(-3, -2), hs.move(x2).flatten(-3, -2))
        shares = torch.as_tensor(g.shares.mT @ hs.shares).to(terms)
        blocks = torch.einsum("...ihj,hab->...iajb", terms.unflatten(-1, (len(shares), -1)), shares)
        return blocks.flatten(-2).flatten(-3, -2)

    @property
    def _diagonal_by_blocks(self) -> bool:
        return True
