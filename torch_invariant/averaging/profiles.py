"""Kernels as functions of one number: a squared distance, or an inner product.

Each function here runs unchanged on torch tensors and on the vectors of the fused loops. It takes the number
``s``, the kernel's shape parameter ``theta`` and a whole ``degree``, and returns the kernel's value and its
derivatives in ``s`` and in ``theta``.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Values = Any  # a tensor, or lanes
Evaluation = tuple[Values, Values, Values]


@dataclass(frozen=True)
class Profile:
    function: Callable[[Values, Values, int], Evaluation]
    radial: bool = True
    degree: int = 0


def root(s: Values) -> Values:
    """The square root, with derivative 0 at 0."""
    return torch.where(s == 0, 0, torch.where(s == 0, 1, s).sqrt())


def inverse(r: Values) -> Values:
    """The reciprocal, and 0 at 0."""
    return torch.where(r == 0, 0, 1 / torch.where(r == 0, 1, r))


def decay(r: Values) -> Values:
    """``exp(-r)``, for ``r >= 0``."""
    return torch.exp(-r)


def log1p(u: Values) -> Values:
    """``log(1 + u)``, for ``u >= 0``."""
    return torch.log1p(u)


def power(base: Values, exponent: int) -> Values:
    return base**exponent


def rbf(s: Values, theta: Values, degree: int) -> Evaluation:
    value = decay(0.5 * s)
    return value, -0.5 * value, 0.0


def matern12(s: Values, theta: Values, degree: int) -> Evaluation:
    r = root(s)
    value = decay(r)
    return value, -0.5 * value * inverse(r), 0.0


def matern32(s: Values, theta: Values, degree: int) -> Evaluation:
    r = root(3.0 * s)
    tail = decay(r)
    return tail + r * tail, -1.5 * tail, 0.0


def matern52(s: Values, theta: Values, degree: int) -> Evaluation:
    r = root(5.0 * s)
    tail = decay(r)
    return (1.0 + r + (5 / 3) * s) * tail, (-5 / 6) * (1.0 + r) * tail, 0.0


def rational_quadratic(s: Values, theta: Values, degree: int) -> Evaluation:
    u = s * (0.5 / theta)
    logarithm = log1p(u)
    value = decay(theta * logarithm)
    shrink = 1.0 / (1.0 + u)
    return value, -0.5 * value * shrink, value * (u * shrink - logarithm)


def polynomial(s: Values, theta: Values, degree: int) -> Evaluation:
    lower = power(s + theta, degree - 1)
    return lower * (s + theta), degree * lower, degree * lower
