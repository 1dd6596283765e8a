"""The sum over a group for any kernel on any device, in torch, one cache-sized tile at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from ..groups.action import Table
from ..groups.listing import Images, Listing, spell_count
from .expressions import Expression, batch_of
from .leaves import Form, Opaque
from .pieces import Contribution, Piece, add_up

MAX_TILED_TERMS = 2e10
TERM_WIDTH = 40  # on wider inputs the cost of a term grows with the width

_CPU_TERMS = 1 << 17
_CPU_NUMBERS = 1 << 21  # for kernels that may hold a number for each term and column
_ACCELERATOR_FACTOR = 32


@dataclass(frozen=True, eq=False)
class TiledAverage(Expression):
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
        return f"tiled {self._kind}: {self.reason}"

    def obstacle(self, listing: Listing) -> str | None:
        return None if listing.order == 1 else "the base is itself an average"

    def scaled(self, factor: Tensor) -> Expression:
        return replace(self, inner=self.inner.scaled(factor))

    def check_size(self, entries: int, device: torch.device) -> None:
        self.inner.check_size(entries * self.terms, device)
        limit = self._max_terms(device) / max(1, self.right.listing.width / TERM_WIDTH)
        if self.terms > 1 and entries * self.terms > limit:
            raise ValueError(
                f"A {self._kind} over {self.right.listing.group!r}, of order {self.right.listing.order:,}, for "
                f"{entries:,} entries has {spell_count(entries * self.terms)} terms and would not finish: the "
                f"limit for this base and width is {limit:.0e}. Use fewer points or a subgroup. "
                f"Method: {self.method(device)}."
            )

    @property
    def terms(self) -> int:
        return self.left.count * self.right.count

    @property
    def _kind(self) -> str:
        return "double sum" if min(self.left.count, self.right.count) > 1 else "single sum"

    def _max_terms(self, device: torch.device) -> float:
        return MAX_TILED_TERMS * (1 if device.type == "cpu" else _ACCELERATOR_FACTOR)

    def dense_pieces(self, x1: Tensor, x2: Tensor) -> Iterator[Piece]:
        """Each piece takes ``x1``, ``x2`` and this expression's tensors."""
        n, m, budget = x1.shape[-2], x2.shape[-2], self._budget(x1, x2)
        triangle = self.symmetric and x2 is x1
        entries = max(budget // self.right.count, min(budget, 1024))
        height = max(1, min(n, max(math.isqrt(entries), 0 if triangle else entries // max(m, 1))))
        width = height if triangle else max(1, min(m, entries // height))
        for g, hs in self._element_runs(budget // (height * width)):
            for r in range(0, n, height):
                for c in range(0, r + 1 if triangle else m, width):
                    yield partial(self._dense_piece, slice(r, r + height), slice(c, c + width), g, hs, triangle)

    def _dense_piece(
        self,
        rows: slice,
        columns: slice,
        g: Table,
        hs: Table,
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
        if self._opaque:  # small square blocks, since only they are sure to pair different points
            height = max(1, min(n, math.isqrt(budget // (4 * self.right.count))))
            step = budget // height**2
        else:
            budget = min(budget, budget * 16 // x1.shape[-1])
            height = max(1, min(n, budget // self.right.count))
            step = budget // height
        for g, hs in self._element_runs(step):
            for r in range(0, n, height):
                yield partial(self._diagonal_piece, slice(r, r + height), g, hs)

    def _diagonal_piece(
        self, rows: slice, g: Table, hs: Table, x1: Tensor, x2: Tensor, *tensors: Tensor
    ) -> list[Contribution]:
        x1, x2 = x1[..., rows, :], x2[..., rows, :]
        if self._opaque:
            values = self._tile(x1, x2, g, hs, tensors).diagonal(dim1=-2, dim2=-1)
        else:
            pairs = self._stacked(x1, g.repeat(len(hs), axis=0)), self._stacked(x2, hs)
            values = self.inner.bind(tensors).diagonal(*pairs).unflatten(-1, (len(hs), -1)).sum(-2) / self.terms
        return [(0, (..., self._of_outputs(rows)), values)]

    def _tile(self, x1: Tensor, x2: Tensor, g: Table, hs: Table, tensors: tuple[Tensor, ...]) -> Tensor:
        # Images are stacked as rows, since a user's kernel may know nothing of batches. Only those of x2 are:
        # GPyTorch centres its distances on x1, and would lose digits if x1 held far-apart images.
        terms = self.inner.bind(tensors).dense(self._stacked(x1, g), self._stacked(x2, hs))
        return terms.unflatten(-1, (len(hs), -1)).sum(-2) / self.terms

    def _stacked(self, x: Tensor, elements: Table) -> Tensor:
        return self.right.listing.images(x, elements).flatten(-3, -2)

    def _element_runs(self, step: int) -> Iterator[tuple[Table, Table]]:
        step = max(1, min(step, _CPU_NUMBERS // 8 // self.right.listing.width))
        return ((g, hs) for hs in self.right.tables(step) for g in self.left.tables(1))

    def _of_outputs(self, points: slice) -> slice:
        return slice(points.start * self.outputs, points.stop * self.outputs)

    def _budget(self, x1: Tensor, x2: Tensor) -> int:
        """How many terms one tile may hold."""
        per_column = any(leaf.structure.form not in (Form.RADIAL, Form.DOT) for leaf in self._opaque)
        terms = min(_CPU_TERMS, _CPU_NUMBERS // max(1, x1.shape[-1])) if per_column else _CPU_TERMS
        terms *= 1 if x1.device.type == "cpu" else _ACCELERATOR_FACTOR
        return max(1, terms // max(1, batch_of(self, x1, x2).numel() * self.outputs**2))

    @cached_property
    def _opaque(self) -> list[Opaque]:
        return [part for part in self.inner.walk() if isinstance(part, Opaque)]
