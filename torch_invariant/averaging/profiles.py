"""Kernels as functions of one number: a squared distance, or an inner product.

Each function here runs unchanged on torch tensors and on the vectors of the fused loops. It takes the number
``s``, the kernel's shape parameter ``theta`` and a fixed ``setting``, and returns the kernel's value and its
derivatives in ``s`` and in ``theta``.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .operations import Values, decay, inverse, log1p, power, root

Evaluation = tuple[Values, Values, Values]


@dataclass(frozen=True)
class Profile:
    function: Callable[..., Any]
    """It may call the operations, and plain functions that keep to the same rules."""
    radial: bool = True
    setting: Any = 0
    """Numbers that take no gradient."""
    reads_norms: bool = False
    """If so, it takes ``(s, ‖x‖², ‖y‖², theta, eta, setting)``."""
    gives_slopes: bool = True
    """If not, it returns the value alone, and its derivatives are found for it."""
    cost: float = 1
    """Relative to an RBF."""

    @property
    def key(self) -> tuple[Any, ...]:
        """For a cache of what is compiled from it. The setting may hold arrays, which have no hash."""
        return self.function, pickle.dumps(self.setting)


def rbf(s: Values, theta: Values, setting: int) -> Evaluation:
    value = decay(0.5 * s)
    return value, -0.5 * value, 0.0


def matern12(s: Values, theta: Values, setting: int) -> Evaluation:
    r = root(s)
    value = decay(r)
    return value, -0.5 * value * inverse(r), 0.0


def matern32(s: Values, theta: Values, setting: int) -> Evaluation:
    r = root(3.0 * s)
    tail = decay(r)
    return tail + r * tail, -1.5 * tail, 0.0


def matern52(s: Values, theta: Values, setting: int) -> Evaluation:
    r = root(5.0 * s)
    tail = decay(r)
    return (1.0 + r + (5 / 3) * s) * tail, (-5 / 6) * (1.0 + r) * tail, 0.0


MATERN = {0.5: matern12, 1.5: matern32, 2.5: matern52}


def rational_quadratic(s: Values, theta: Values, setting: int) -> Evaluation:
    u = s * (0.5 / theta)
    logarithm = log1p(u)
    value = decay(theta * logarithm)
    shrink = 1.0 / (1.0 + u)
    return value, -0.5 * value * shrink, value * (u * shrink - logarithm)


def mixture(s: Values, theta: Values, setting: Any) -> Evaluation:
    rates, shares, _ = setting
    value = slope = s * 0.0
    for node in range(len(rates)):
        term = decay(s * rates[node]) * shares[node]
        value, slope = value + term, slope - term * rates[node]
    return value, slope, 0.0


def polynomial(s: Values, theta: Values, degree: int) -> Evaluation:
    lower = power(s + theta, degree - 1)
    return lower * (s + theta), degree * lower, degree * lower


def _rbf_curvature(s: Values, theta: Values, slope: Values) -> Values:
    return -0.5 * slope


def _matern32_curvature(s: Values, theta: Values, slope: Values) -> Values:
    return -1.5 * slope * inverse(root(3.0 * s))


def _matern52_curvature(s: Values, theta: Values, slope: Values) -> Values:
    return -2.5 * slope / (1.0 + root(5.0 * s))


def _rational_quadratic_curvature(s: Values, theta: Values, slope: Values) -> Values:
    return slope * (-1.0 - theta) / (2.0 * theta + s)


CURVATURES = {
    rbf: _rbf_curvature,
    matern32: _matern32_curvature,
    matern52: _matern52_curvature,
    rational_quadratic: _rational_quadratic_curvature,
}
"""The second derivative in ``s``, given the first, for the profiles that are smooth enough for gradient data."""
