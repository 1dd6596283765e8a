"""The functions of ``averaging.operations``, for Triton.

In float32 the root, the reciprocal and the exponential take an instruction or two. In float64 CUDA's versions branch
on special values. That keeps the compiler from interleaving the rows of a tile, and makes a long profile spill its
registers, so we write those three, and the angle, without branches.
"""

import math
import sys

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .. import operations

_LOST = tl.constexpr(operations.LOST)
_TINY = tl.constexpr(sys.float_info.min)
_LN2 = tl.constexpr(math.log(2))
_PI = tl.constexpr(math.pi)
_TAN_OF_A_SIXTEENTH = tl.constexpr(math.tan(math.pi / 8))
_BIAS = tl.constexpr(1023)  # of float64's exponent
_ROUNDER = tl.constexpr(1.5 * 2**52 + 1023)  # adding it leaves a whole number, with the bias, in the lowest bits
_DEGREE = tl.constexpr(12)  # of the series for 2^t, which then is exact to rounding for |t| up to 1/2


@triton.jit
def root(s: tl.tensor) -> tl.tensor:
    if s.dtype == tl.float32:
        result = tl.sqrt(s)
    else:
        guess = _rough_inverse_root(s + _TINY)  # the sum keeps 0 from giving NaN
        rough = s * guess
        error = 1 - rough * guess
        result = rough + rough * error * (error * 0.375 + 0.5)
    return result


@triton.jit
def _rough_inverse_root(s: tl.tensor) -> tl.tensor:
    """To 20 bits."""
    return tl.inline_asm_elementwise("rsqrt.approx.ftz.f64 $0, $1;", "=d,d", [s], tl.float64, is_pure=True, pack=1)


@triton.jit
def reciprocal(b: tl.tensor) -> tl.tensor:
    """What a profile's divisions use."""
    if b.dtype == tl.float32:
        result = 1 / b
    else:
        guess = _rough_reciprocal(b)
        error = 1 - b * guess
        result = guess + guess * (error * error + error)
    return result


@triton.jit
def _rough_reciprocal(b: tl.tensor) -> tl.tensor:
    """To 20 bits."""
    return tl.inline_asm_elementwise("rcp.approx.ftz.f64 $0, $1;", "=d,d", [b], tl.float64, is_pure=True, pack=1)


@triton.jit
def inverse(r: tl.tensor) -> tl.tensor:
    return tl.where(r == 0, 0, reciprocal(r))


@triton.jit
def decay(r: tl.tensor) -> tl.tensor:
    if r.dtype == tl.float32:
        result = tl.exp(-r)
    else:
        exponent = r * (-1 / _LN2)
        exponent = tl.where(exponent < -_BIAS, -_BIAS, exponent)  # where the power of two below is exactly 0
        rounded = exponent + _ROUNDER
        remainder = exponent - (rounded - _ROUNDER)
        series = tl.full(r.shape, _coefficient(_DEGREE), tl.float64)
        for power in tl.static_range(_DEGREE - 1, -1, -1):
            series = series * remainder + _coefficient(power)
        result = series * (rounded.to(tl.int64, bitcast=True) << 52).to(tl.float64, bitcast=True)
    return result


@triton.constexpr_function
def _coefficient(power: int) -> float:
    return math.log(2) ** power / math.factorial(power)


@triton.jit
def log1p(u: tl.tensor) -> tl.tensor:
    return libdevice.log1p(u)


@triton.jit
def step(a: tl.tensor) -> tl.tensor:
    return (a > 0).to(a.dtype)


@triton.jit
def excess(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    margin: tl.constexpr = 1 + _LOST * 2.0**-a.dtype.fp_mantissa_width
    return tl.where(a < b * margin, 0, a - b)


@triton.jit
def angle(y: tl.tensor, x: tl.tensor) -> tl.tensor:
    steep = tl.abs(y) > tl.abs(x)
    low = tl.abs(tl.where(steep, x, y))
    high = tl.abs(tl.where(steep, y, x))
    turned = (low > _TAN_OF_A_SIXTEENTH * high).to(x.dtype)  # by an eighth, which keeps the series short
    ratio = (low - turned * high) * inverse(high + turned * low)
    series = tl.zeros_like(ratio)
    for power in tl.static_range(19 if x.dtype == tl.float64 else 8, -1, -1):
        series = series * -(ratio * ratio) + 1 / (2 * power + 1)
    value = turned * (_PI / 4) + ratio * series
    value = tl.where(steep, -value + _PI / 2, value)
    value = tl.where(x < 0, -value + _PI, value)
    return tl.where(y < 0, -value, value)
