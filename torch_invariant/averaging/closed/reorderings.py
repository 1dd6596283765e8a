"""RBFs averaged over all reorderings of blocks, which gives a permanent, and over their sign flips."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from ...groups.forms import Reorderings
from ..pieces import Contribution, Piece, add_up
from ..shortcut import Shortcut, padded

MAX_BLOCKS = 16
_PLAIN_NUMBERS = 1 << 24


@dataclass(frozen=True)
class OverReorderings:
    form: Reorderings

    def __call__(self, x1: Tensor, x2: Tensor, weights: Tensor, rates: np.ndarray) -> Tensor:
        """From (batch, rows, width) each, and one row of weights, to (rates, batch, n, m)."""
        columns, centres, (factors, _, m) = self.form.columns, self.form.centres, self._shape

        def by_block(x: Tensor) -> Tensor:  # (columns in a block, factors, m, batch, rows)
            return x[..., columns].permute(3, 2, 0, 1).unflatten(1, (factors, m)).contiguous()

        a, b, w = by_block(x1), by_block(x2)[:, :, None], by_block(weights)
        if centres is not None:
            b = torch.cat([b, 2 * torch.as_tensor(centres.T).to(b).reshape(-1, factors, 1, m, 1, 1) - b], dim=2)
        terms = a[:, :, None, :, None, :, :, None] - b[:, :, :, None, :, :, None, :]
        w = w[:, :, None, :, None, :, :, None]
        terms = terms.square() * w if torch.is_grad_enabled() else terms.mul_(terms).mul_(w)
        costs = terms[0] if len(terms) == 1 else terms.sum(0)
        values = _Permanents(rates, self.cost(len(rates)))(padded(costs.flatten(4)))
        return values[:, : costs.shape[4:].numel()].unflatten(1, costs.shape[4:])

    def cost(self, rates: int) -> float:
        factors, variants, m = self._shape
        if m > MAX_BLOCKS:
            return np.inf
        return self.footprint(0) + rates * factors * (0.6 * variants * m * m + 0.06 * m * 2**m)

    def footprint(self, rates: int) -> int:
        _, variants, m = self._shape
        return 3 * variants * m * self.form.columns.size + rates

    def __str__(self) -> str:
        kind = "a signed permanent" if self.form.centres is not None else "a permanent"
        return f"{kind if self.form.permuted else 'a product over sign flips'} of {len(self.form.columns)} blocks"

    @property
    def _shape(self) -> tuple[int, int, int]:
        """Flips alone are a product of permanents of size 1. Each cell has a variant for each sign."""
        blocks, variants = len(self.form.columns), 1 if self.form.centres is None else 2
        return (1, variants, blocks) if self.form.permuted else (blocks, variants, 1)


@dataclass(eq=False)
class _Permanents(Shortcut):
    """See ``fused.permanent``."""

    rates: np.ndarray
    work_each: float

    def forward(self, *tensors: Tensor) -> Tensor:
        from ..fused import permanent  # Numba loads on first use

        self._values = permanent.values(tensors[0].contiguous().numpy(force=True), self.rates, self.work_each)
        return torch.from_numpy(self._values)

    def backward(self, upstream: Tensor, needs: Sequence[bool], *tensors: Tensor) -> list[Tensor]:
        from ..fused import permanent

        costs, weighted = tensors[0].contiguous().numpy(force=True), upstream.numpy(force=True) * self._values
        return [torch.from_numpy(permanent.gradient(costs, self.rates, weighted, self.work_each))]

    def plain(self, *tensors: Tensor) -> Tensor:
        (costs,) = tensors
        factors, _, m, _, size = costs.shape
        step = max(1, _PLAIN_NUMBERS // (len(self.rates) * factors * m * 2**m))

        def pieces() -> Iterator[Piece]:
            return (partial(self._piece, slice(start, start + step)) for start in range(0, size, step))

        return add_up(pieces, (len(self.rates), size), costs)

    def _piece(self, entries: slice, costs: Tensor) -> list[Contribution]:
        rates = torch.as_tensor(self.rates).to(costs)[:, None]
        matrix = (costs[..., None, entries] * -rates).exp().mean(1)
        table = torch.ones_like(matrix[:, 0, :1])
        for row, (columns, without) in enumerate(_subsets(costs.shape[2])):
            table = (table[:, without] * matrix[:, row, columns]).mean(2)
        return [(0, (..., entries), table[:, 0].prod(0))]


@cache
def _subsets(m: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each size, the members of every subset, and the number of the smaller subset that lacks each member."""
    levels = [list(combinations(range(m), size)) for size in range(m + 1)]
    numbers = {subset: number for level in levels for number, subset in enumerate(level)}
    return [
        (np.array(level), np.array([[numbers[s[:i] + s[i + 1 :]] for i in range(len(s))] for s in level]))
        for level in levels[1:]
    ]
