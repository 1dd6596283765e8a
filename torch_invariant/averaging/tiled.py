"""The sum over a group for any kernel on any device, in torch, one cache-sized tile at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from ..devices import work_factor
from ..groups.images import Images, Run
from ..groups.listing import spell_count
from .expressions import Average, Expression, batch_of
from .leaves import Form, Opaque
from .pieces import Contribution, Piece, add_up

MAX_TILED_TERMS = 2e10
TERM_WIDTH = 40  # on wider inputs the cost of a term grows with the width

_CPU_NUMBERS = 1 << 21


@dataclass(frozen=True, eq=False)
class TiledAverage(Average):
    """``mean over g, h of inner(gx, hy)``, with ``g`` from ``left`` and ``h`` from ``right``."""

    inner: Expression
    left: Images
    right: Images
    symmetric: bool
    """Whether the whole sum is symmetric in x and y, so that one triangle of a Gram matrix is enough."""
    reason: str
    """Why the sum runs over these images."""

    def dense(self, x1: Tensor, x2: Tensor) -> Tensor:
        if self.left.count > self.right.count:  # only the right-hand images share a tile
            return replace(self, left=self.right, right=self.left).dense(x2, x1).mT
        shape = (*batch_of(self, x1, x2), x1.shape[-2] * self.outputs, x2.shape[-2] * self.outputs)
        return add_up(partial(self.dense_pieces, x1, x2), shape, x1, x2, *self.tensors)

    def diagonal(self, x1: Tensor, x2: Tensor) -> Tensor:
        shape = (*batch_of(self, x1, x2), x1.shape[-2] * self.outputs)
        return add_up(partial(self._diagonal_pieces, x1, x2), shape, x1, x2, *self.tensors)

    def method(self, device: torch.device) -> str:
        return f"{self._engine(device)} {self._kind}: {self.reason}" if self.terms > 1 else ""

    def scaled(self, factor: Tensor) -> Expression:
        return replace(self, inner=self.inner.scaled(factor))

    def check_size(self, entries: int, device: torch.device) -> None:
        self.inner.check_size(entries * self.terms, device)
        listing = self.right.listing
        limit = self._max_terms(device) / max(1, listing.width / TERM_WIDTH)
        if self.terms > 1 and entries * self.terms > limit:
            raise ValueError(
                f"A {self._kind} over {listing.group!r}, of order {spell_count(listing.order)}, for "
                f"{entries:,} entries has {spell_count(entries * self.terms)} terms and would not finish: the "
                f"limit for this base and width is {limit:.0e}. Use fewer points or a subgroup. "
                f"Method: {self.method(device)}."
            )

    @cached_property
    def cost(self) -> float:
        return self.terms * (self.inner.cost + self.right.listing.width / TERM_WIDTH)

    @cached_property
    def footprint(self) -> int:
        return 2  # its own tiles are bounded

    @property
    def terms(self) -> int:
        return self.left.count * self.right.count

    @property
    def _kind(self) -> str:
        return "double sum" if min(self.left.count, self.right.count) > 1 else "single sum"

    def _engine(self, device: torch.device) -> str:
        return "tiled"

    def _max_terms(self, device: torch.device) -> float:
        return MAX_TILED_TERMS * work_factor(device)

    def dense_pieces(self, x1: Tensor, x2: Tensor) -> Iterator[Piece]:
        """Each piece takes ``x1``, ``x2`` and this expression's tensors."""
        n, m, budget = x1.shape[-2], x2.shape[-2], self._budget(x1, x2)
        triangle = self.symmetric and x2 is x1
        entries = max(budget // self.right.count, min(budget, 1024))
        height = max(1, min(n, max(math.isqrt(entries), 0 if triangle else entries // max(m, 1))))
        height -= height % 8 if 8 < height < n else 0  # whole vectors in each tile
        width = height if triangle else max(1, min(m, entries // height))
        for g, hs in self._element_runs(budget // (height * width)):
            for r in range(0, n, height):
                for c in range(0, r + 1 if triangle else m, width):
                    yield partial(self._dense_piece, slice(r, r + height), slice(c, c + width), g, hs, triangle)

    def _dense_piece(
        self,
        rows: slice,
        columns: slice,
        g: Run,
        hs: Run,
        triangle: bool,
        x1: Tensor,
        x2: Tensor,
        *tensors: Tensor,
    ) -> list[Contribution]:
        tile = self._tile(x1[..., rows, :], x2[..., columns, :], g, hs, tensors)
        rows, columns = self._of_outputs(rows), self._of_outputs(columns)
        if not triangle:
            return [(0, (..., rows, columns), tile)]
        if rows == columns:
            return [(0, (..., rows, columns), (tile + tile.mT) / 2)]
        return [(0, (..., rows, columns), tile), (0, (..., columns, rows), tile.mT)]

    def _diagonal_pieces(self, x1: Tensor, x2: Tensor) -> Iterator[Piece]:
        n, budget = x1.shape[-2], self._budget(x1, x2)
        if self._diagonal_by_blocks:  # small square blocks, since only they are sure to pair different points
            height = max(1, min(n, math.isqrt(budget // (4 * self.right.count))))
            step = budget // height**2
        else:
            budget = min(budget, budget * 16 // self.right.listing.width)
            height = max(1, min(n, budget // self.right.count))
            step = budget // height
        for g, hs in self._element_runs(step):
            for r in range(0, n, height):
                yield partial(self._diagonal_piece, slice(r, r + height), g, hs)

    def _diagonal_piece(
        self, rows: slice, g: Run, hs: Run, x1: Tensor, x2: Tensor, *tensors: Tensor
    ) -> list[Contribution]:
        x1, x2 = x1[..., rows, :], x2[..., rows, :]
        if self._diagonal_by_blocks:
            values = self._tile(x1, x2, g, hs, tensors).diagonal(dim1=-2, dim2=-1)
        else:
            first = g.move(x1).expand(*x1.shape[:-2], len(hs.shares), -1, -1)
            values = _mean(self.inner.bind(tensors).diagonal(first.flatten(-3, -2), hs.move(x2).flatten(-3, -2)), g, hs)
        return [(0, (..., self._of_outputs(rows)), values)]

    def _tile(self, x1: Tensor, x2: Tensor, g: Run, hs: Run, tensors: tuple[Tensor, ...]) -> Tensor:
        # Images are stacked as rows, since a user's kernel may know nothing of batches. Only those of x2 are:
        # GPyTorch centres its distances on x1, and would lose digits if x1 held far-apart images.
        return _mean(self.inner.bind(tensors).dense(g.move(x1).flatten(-3, -2), hs.move(x2).flatten(-3, -2)), g, hs)

    def _element_runs(self, step: int) -> Iterator[tuple[Run, Run]]:
        step = max(1, min(step, _CPU_NUMBERS // 8 // self.right.listing.width))
        return ((g, hs) for hs in self.right.runs(step) for g in self.left.runs(1))

    def _of_outputs(self, points: slice) -> slice:
        return slice(points.start * self.outputs, points.stop * self.outputs)

    def _budget(self, x1: Tensor, x2: Tensor) -> int:
        """How many terms one tile may hold."""
        per_column = any(leaf.structure.form not in (Form.RADIAL, Form.DOT) for leaf in self._opaque)
        each = max(self.inner.footprint, 2 * self.right.listing.width if per_column else 4) * self.inner.outputs**2
        each += self.outputs**2 // self.right.count  # its share of the result
        numbers = _CPU_NUMBERS * work_factor(x1.device)
        return max(1, numbers // (each * max(1, batch_of(self, x1, x2).numel())))

    @property
    def _diagonal_by_blocks(self) -> bool:
        return bool(self._opaque)

    @cached_property
    def _opaque(self) -> list[Opaque]:
        return [part for part in self.inner.walk() if isinstance(part, Opaque)]


def _mean(terms: Tensor, g: Run, hs: Run) -> Tensor:
    """The weighted sum over the images that are stacked along the last dimension."""
    terms, shares = terms.unflatten(-1, (len(hs.shares), -1)), g.shares * hs.shares
    if shares[0] == 1:
        return terms[..., 0, :]
    if (shares == shares[0]).all():
        return terms.sum(-2) * shares[0]
    return (terms * torch.as_tensor(shares).to(terms)[:, None]).sum(-2)
