"""The elementary functions that profiles call, for lanes. Each is good to a few roundings of its argument."""

import math
from functools import wraps
from typing import Any

import numpy as np
from numba.extending import overload, register_jitable

from .. import operations
from .compiling import INLINED
from .lanes import (
    HAS_AVX512,
    Lanes,
    biased_exponent,
    full,
    if_less,
    multiply_add,
    power_of_two,
    power_steps,
    rough_inverse_root,
    sqrt,
)

_LN2 = math.log(2)


def _lanewise(function: Any) -> Any:
    def register(choose: Any) -> None:
        @wraps(choose)
        def for_lanes(*kinds: Any) -> Any:
            return choose(*kinds) if isinstance(kinds[0], Lanes) else None

        overload(function, jit_options=INLINED, strict=False)(for_lanes)

    return register


def _economised(series: list[float], low: float, high: float, degree: int) -> tuple[float, ...]:
    """A power series, cut to the best polynomial of this degree on an interval. Highest power first."""
    chebyshev = np.polynomial.Polynomial(series).convert(kind=np.polynomial.Chebyshev, domain=[low, high])
    return tuple(chebyshev.cutdeg(degree).convert(kind=np.polynomial.Polynomial).coef[::-1].tolist())


def _rounder(lanes: Lanes) -> tuple[float, int]:
    """A number whose addition rounds an exponent to the form that ``power_of_two`` takes, and the bias."""
    limits = np.finfo(lanes.dtype.name)
    bias = int(limits.maxexp) - 1
    return 1.5 * 2.0 ** int(limits.nmant) / power_steps(lanes) + bias, bias


@register_jitable(**INLINED)
def _horner(x: Any, coefficients: tuple[float, ...]) -> Any:
    """In two chains, for the even and the odd powers, which halves the wait for each result."""
    square, first, second = x * x, full(x, coefficients[0]), full(x, coefficients[1])
    for index in range(2, len(coefficients) - 1, 2):
        first, second = first * square + coefficients[index], second * square + coefficients[index + 1]
    if len(coefficients) % 2:
        return second * x + (first * square + coefficients[len(coefficients) - 1])
    return first * x + second


@_lanewise(operations.root)
def _root(s: Lanes) -> Any:
    tiny, double = float(np.finfo(s.dtype.name).tiny), s.dtype.bitwidth == 64

    def by_series(s: Any) -> Any:
        """The processor's own root takes longer than the rest of a Matérn kernel. The sum keeps 0 from giving NaN."""
        guess = rough_inverse_root(s + tiny)
        value = s * guess
        error = 1.0 - value * guess
        if double:
            return value + (value * error) * ((error * (5 / 16) + 3 / 8) * error + 1 / 2)
        return value + (value * error) * (1 / 2)

    return by_series if HAS_AVX512 else lambda s: sqrt(s)


@_lanewise(operations.inverse)
def _inverse(r: Lanes) -> Any:
    return lambda r: if_less(0.0, r, 1.0 / r, 0.0)


@_lanewise(operations.power)
def _power(base: Lanes, exponent: Any) -> Any:
    def power(base: Any, exponent: int) -> Any:
        value = full(base, 1.0)
        for _ in range(exponent):
            value = value * base
        return value

    return power


@_lanewise(operations.decay)
def _decay(r: Lanes) -> Any:
    rounder, bias = _rounder(r)
    underflow = bias * _LN2  # from here on the power of two is exactly 0
    series, reach = [_LN2 ** (k + 1) / math.factorial(k + 1) for k in range(20)], 0.5 / power_steps(r)
    degrees = {64: 5, 32: 2} if HAS_AVX512 else {64: 10, 32: 5}
    coefficients = (*_economised(series, -reach, reach, degrees[r.dtype.bitwidth]), 1.0)

    def decay(r: Any) -> Any:
        r = if_less(underflow, r, underflow, r)
        rounded = multiply_add(r, -1 / _LN2, rounder)
        remainder = multiply_add(r, -1 / _LN2, rounder - rounded)
        return _horner(remainder, coefficients) * power_of_two(rounded)

    return decay


@_lanewise(operations.log1p)
def _log1p(u: Lanes) -> Any:
    rounder, bias = _rounder(u)
    series = [2 / (2 * k + 1) for k in range(20)]
    coefficients = _economised(series, 0, (3 - math.sqrt(8)) ** 2, 7 if u.dtype.bitwidth == 64 else 3)

    def log1p(u: Any) -> Any:
        # With 1 + u = 2^k m and m near 1, log m = 2 artanh((m - 1) / (m + 1)).
        k = biased_exponent((1.0 + u) * 2**0.5) - bias
        shrink = power_of_two(rounder - k)
        excess = u * shrink + (shrink - 1.0)  # m - 1, with no digit of a small u lost
        ratio = excess / (excess + 2.0)
        return k * _LN2 + ratio * _horner(ratio * ratio, coefficients)

    return log1p


@_lanewise(operations.step)
def _step(a: Lanes) -> Any:
    return lambda a: if_less(0.0, a, 1.0, 0.0)


@_lanewise(operations.excess)
def _excess(a: Lanes, b: Lanes) -> Any:
    margin = 1 + operations.LOST * float(np.finfo(a.dtype.name).eps)
    return lambda a, b: if_less(a, b * margin, 0.0, a - b)


@_lanewise(operations.angle)
def _angle(y: Lanes, x: Lanes) -> Any:
    reach = math.tan(math.pi / 8)
    series = [(-1) ** k / (2 * k + 1) for k in range(30)]
    coefficients = _economised(series, 0, reach**2, 10 if y.dtype.bitwidth == 64 else 4)

    def angle(y: Any, x: Any) -> Any:
        across, along = if_less(y, 0.0, 0.0 - y, y), if_less(x, 0.0, 0.0 - x, x)
        low, high = if_less(across, along, across, along), if_less(across, along, along, across)
        turned = if_less(reach * high, low, 1.0, 0.0)  # by an eighth, which keeps the series short
        ratio = (low - turned * high) / if_less(0.0, high, high + turned * low, 1.0)
        value = turned * (math.pi / 4) + ratio * _horner(ratio * ratio, coefficients)
        value = if_less(along, across, math.pi / 2 - value, value)
        value = if_less(x, 0.0, math.pi - value, value)
        return if_less(y, 0.0, 0.0 - value, value)

    return angle
