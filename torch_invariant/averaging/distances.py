"""Weighted squared distances in torch, accurate down to coinciding points."""

import torch
from torch import Tensor

from .pieces import needs_plain_torch

NARROW = 6
"""Up to this width, differences cost no more than a matrix product."""

NEAR = 1 / 64
"""A squared distance below this share of the two squared norms has lost too many digits in a product."""


def centre_of(x: Tensor) -> Tensor:
    """A point among the rows, to measure from. It is finite, so that one bad row cannot spoil the others."""
    return x.detach().mean(-2, keepdim=True).nan_to_num(0, 0, 0)


def squared_distances(x1: Tensor, x2: Tensor, weights: Tensor) -> Tensor:
    """All pairs: (..., n, d), (..., m, d) and weights (..., 1, d) give (..., n, m)."""
    if x1.shape[-1] <= NARROW or needs_plain_torch():  # vmap cannot pick out the near pairs
        squares = (x1.mT.contiguous()[..., :, None] - x2.mT.contiguous()[..., None, :]).square()
        if weights.shape[-1] == 1:
            return squares.sum(-3) * weights
        return (weights @ squares.flatten(-2))[..., 0, :].unflatten(-1, squares.shape[-2:])

    centre = centre_of(x1)
    a, b = x1 - centre, x2 - centre
    norms = (weights * a * a).sum(-1)[..., :, None] + (weights * b * b).sum(-1)[..., None, :]
    distances = norms + (-2 * weights * a) @ b.mT
    *batch, rows, columns = near = torch.nonzero(distances <= NEAR * norms, as_tuple=True)

    def pick(points: Tensor, index: Tensor | int) -> Tensor:
        return points.expand(*distances.shape[:-2], -1, -1)[(*batch, index)]

    exact = (pick(weights, 0) * (pick(x1, rows) - pick(x2, columns)).square()).sum(-1)
    return distances.index_put(near, exact)
