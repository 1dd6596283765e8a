"""What a profile may use beyond arithmetic.

These are for tensors. ``fused.elementary`` has the same for the CPU's lanes, and ``gpu.elementary`` for Triton.
"""

from functools import singledispatch
from typing import Any

import torch

Values = Any  # a tensor, lanes, or a symbol that is being traced

LOST = 8
"""A difference below this many roundings of its terms counts as 0."""


@singledispatch
def root(s: Values) -> Values:
    """The square root, with derivative 0 at 0."""
    return torch.where(s == 0, 0, torch.where(s == 0, 1, s).sqrt())


@singledispatch
def inverse(r: Values) -> Values:
    """The reciprocal, and 0 at 0."""
    return torch.where(r == 0, 0, 1 / torch.where(r == 0, 1, r))


@singledispatch
def decay(r: Values) -> Values:
    """``exp(-r)``, for ``r >= 0``."""
    return torch.exp(-r)


@singledispatch
def log1p(u: Values) -> Values:
    """``log(1 + u)``, for ``u >= 0``."""
    return torch.log1p(u)


def power(base: Values, exponent: int) -> Values:
    return base**exponent


@singledispatch
def step(a: Values) -> Values:
    """1 above 0, and 0 elsewhere."""
    return (a > 0).to(a.dtype)


@singledispatch
def excess(a: Values, b: Values) -> Values:
    """``a - b`` unless both are negative, or 0 where that is negative or lost in rounding."""
    return torch.where(a < b * (1 + LOST * torch.finfo(a.dtype).eps), 0, a - b)


@singledispatch
def angle(y: Values, x: Values) -> Values:
    """``atan2(y, x)``, and 0 at the origin."""
    size = torch.maximum(x.abs(), y.abs()).detach()
    size, x = torch.where(size == 0, 1, size), torch.where(size == 0, 1, x)
    return torch.atan2(y / size, x / size)  # its derivative divides by x² + y², which must not underflow
