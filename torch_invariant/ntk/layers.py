"""The profiles of infinitely wide networks: what each layer does to a pair of inputs.

A pair is held as the variances ``p`` and ``q`` of its two pre-activations, and the mean square ``d`` of their
difference. Their covariance would do too, but it loses half the digits of the angle between near inputs.

Each activation returns the same three numbers after it, and the mean product of its two derivatives.
"""

import math
from collections.abc import Callable

from ..averaging.operations import Values, angle, excess, root

Moments = tuple[Values, Values, Values, Values]
Setting = tuple[int, float, float]  # the depth, the slope below 0, and 1 for the tangent kernel or 0 for the NNGP


def piecewise_linear(d: Values, p: Values, q: Values, theta: Values, eta: Values, setting: Setting) -> Values:
    return _network(_piecewise_linear, d, p, q, theta, eta, setting)


def erf(d: Values, p: Values, q: Values, theta: Values, eta: Values, setting: Setting) -> Values:
    return _network(_erf, d, p, q, theta, eta, setting)


def gelu(d: Values, p: Values, q: Values, theta: Values, eta: Values, setting: Setting) -> Values:
    return _network(_gelu, d, p, q, theta, eta, setting)


def _network(
    activation: Callable[..., Moments], d: Values, p: Values, q: Values, weight: Values, bias: Values, setting: Setting
) -> Values:
    depth, slope, with_tangent = setting
    d, p, q = weight * d, weight * p + bias, weight * q + bias
    kernel = _covariance(d, p, q)
    for _ in range(depth):
        d, p, q, derivatives = activation(d, p, q, slope)
        d, p, q = weight * d, weight * p + bias, weight * q + bias
        kernel = _covariance(d, p, q) + with_tangent * weight * derivatives * kernel
    return kernel


def _covariance(d: Values, p: Values, q: Values) -> Values:
    return 0.5 * (p + q - d)


def _determinant(d: Values, p: Values, q: Values) -> Values:
    """``p q - covariance²``, and exactly 0 for inputs that are equal, parallel or opposite."""
    return 0.25 * excess(2.0 * d * (p + q), d * d + (p - q) * (p - q))


def _piecewise_linear(d: Values, p: Values, q: Values, slope: float) -> Moments:
    gain, bend = (1 + slope * slope) / 2, (1 - slope) * (1 - slope) / (2 * math.pi)
    adjacent, opposite = _covariance(d, p, q), root(_determinant(d, p, q))
    between = angle(opposite, adjacent)
    # For near inputs this difference is all rounding, whose derivative would grow from layer to layer.
    lost_at_the_bend = (2 * bend) * excess(opposite, between * adjacent)
    return gain * d - lost_at_the_bend, gain * p, gain * q, gain - bend * between


def _erf(d: Values, p: Values, q: Values, slope: float) -> Moments:
    width = root(0.25 + 0.5 * (p + q) + _determinant(d, p, q))
    product = (2 / math.pi) * angle(_covariance(d, p, q), width)
    p, q = (2 / math.pi) * angle(p, root(0.25 + p)), (2 / math.pi) * angle(q, root(0.25 + q))
    return p + q - 2.0 * product, p, q, (2 / math.pi) / width


def _gelu(d: Values, p: Values, q: Values, slope: float) -> Moments:
    product, derivatives = _gelu_products(_covariance(d, p, q), root(1.0 + p + q + _determinant(d, p, q)), p, q)
    p, q = _gelu_products(p, root(1.0 + 2.0 * p), p, p)[0], _gelu_products(q, root(1.0 + 2.0 * q), q, q)[0]
    return p + q - 2.0 * product, p, q, derivatives


def _gelu_products(covariance: Values, width: Values, p: Values, q: Values) -> tuple[Values, Values]:
    """The mean product of the two activations, and that of their derivatives."""
    shrink, narrow = 1.0 / ((1.0 + p) * (1.0 + q)), 1.0 / width
    both_active = 0.25 + (0.5 / math.pi) * angle(covariance, width)
    rest = (covariance * shrink) * (covariance * narrow) + (p * q * shrink) * width
    slope = covariance * narrow * (narrow * narrow + (2.0 + p + q) * shrink)
    return covariance * both_active + (0.5 / math.pi) * rest, both_active + (0.5 / math.pi) * slope
