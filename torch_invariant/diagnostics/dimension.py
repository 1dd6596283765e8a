"""The effective dimension, as an unbiased mean over pairs of points."""

from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ..averaging.expressions import Expression
from ..groups.group import Group
from ..models.reading import read_sample
from .parts import Parts, kernel_parts, matrix
from .samples import symmetrized

LEAST_ROWS = 4  # for a standard error
_SIDE = 1536  # torch's threads spin for a while after each block, in the way of the fused loops


@dataclass(frozen=True)
class EffectiveDimension(Parts[float]):
    """The sums of the squared eigenvalues of a kernel and of its two parts. It unpacks as those three numbers.

    Attributes:
        total: the sum for the kernel ``k``, which equals ``invariant + residual``.
        invariant: the sum for its invariant part ``k̄``.
        residual: the sum for the rest, ``k⊥``, which the symmetry removes.
        standard_error: the standard errors of these three estimates, as ``Parts``.
    """

    standard_error: Parts[float]


def effective_dimension(kernel: Kernel, group: Group | None, x: Any, *, seed: int = 0) -> EffectiveDimension:
    """Estimate the mean of ``k(x, y)²``, which is the sum of the squared eigenvalues, for ``k``, ``k̄`` and ``k⊥``.

    The estimate is unbiased for independent rows. Time is quadratic in their number, and memory is linear.

    Args:
        kernel: the base kernel, scale included. It must commute with the group, so that ``k(gx, gy) = k(x, y)``.
        group: a group from ``torch_invariant.groups``, or None for no symmetry.
        x: a sample of inputs, of shape (m, d) with m ≥ 4. It need not be invariant in distribution, since each row is
            first moved by a random element.
        seed: for the random group elements that move the rows.

    Returns:
        An ``EffectiveDimension``, with the estimates for the kernel, its invariant part and the rest, and their
        standard errors.

    >>> from gpytorch.kernels import LinearKernel
    >>> from torch_invariant import diagnostics, groups
    >>> linear = LinearKernel().initialize(variance=1.0)
    >>> round(effective_dimension(linear, groups.Symmetric(5), diagnostics.sample_sphere(2000, 5)).residual, 2)
    0.16
    """
    x, group = read_sample(x, group, LEAST_ROWS)
    return mean_squares(kernel_parts(kernel, group, x, "effective_dimension"), symmetrized(x, group, seed))


def mean_squares(kernels: Parts[Expression], x: Tensor, weights: Tensor | None = None) -> EffectiveDimension:
    """The means over pairs of different rows, each pair with the mean of its two ``weights``."""
    matrix(kernels.invariant, x, x).check_size()
    row_sums, squares = x.new_zeros(2, len(x)), x.new_zeros(3)
    scratch = x.new_empty(2 * min(_SIDE, len(x)) ** 2)
    runs = [(slice(start, start + _SIDE), x[start : start + _SIDE]) for start in range(0, len(x), _SIDE)]
    for (rows, x1), (columns, x2) in combinations_with_replacement(runs, 2):
        invariant = kernels.invariant.dense(x1, x2)
        terms = scratch[: 2 * invariant.numel()].view(2, *invariant.shape)
        torch.square(invariant, out=terms[0])
        torch.sub(kernels.total.dense(x1, x2), invariant, out=terms[1]).square_()
        if weights is not None:
            terms *= (weights[rows, None] + weights[columns]) / 2
        if x2 is x1:
            terms.diagonal(dim1=1, dim2=2).zero_()
        else:
            row_sums[:, columns] += terms.sum(1)
        row_sums[:, rows] += terms.sum(2)
        first, second = terms.flatten(1)
        squares += (1 if x2 is x1 else 2) * torch.stack([first @ second, first @ first, second @ second])
    # k̄ and k⊥ are orthogonal, so the sum of their estimates is an estimate for k, and the three add up exactly.
    sums = torch.cat([row_sums.sum(0, keepdim=True), row_sums])
    squares[0] += squares.sum()
    means, errors = _mean_and_error(sums, squares)
    total, invariant, residual = means.tolist()
    return EffectiveDimension(total, invariant, residual, Parts(*errors.tolist()))


def _mean_and_error(row_sums: Tensor, squares: Tensor) -> tuple[Tensor, Tensor]:
    """A U-statistic, and the root of its unbiased variance: its square, less the mean over disjoint pairs of pairs."""
    m = row_sums.shape[1]
    pairs, whole = m * (m - 1.0), row_sums.sum(1)
    mean = whole / pairs
    disjoint = (whole.square() - 4 * row_sums.square().sum(1) + 2 * squares) / (pairs * (m - 2) * (m - 3))
    if_independent = 2 * (squares / pairs - mean.square()) / pairs  # no such mean varies less
    return mean, torch.maximum(mean.square() - disjoint, if_independent).clamp_min(0).sqrt()
