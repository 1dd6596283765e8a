"""The terms ``profile(gx, hy)`` of one tile, summed in registers, and their gradients.

A tile is a few rows by one *block* of columns, and each thread of a warp has one column. For a diagonal, the rows
are the columns themselves. Points are stored reading by reading, and padded to whole blocks, so that a load needs no
mask.
"""

from typing import NamedTuple

import triton
import triton.language as tl

BLOCK = tl.constexpr(32)
RUN = tl.constexpr(64)
"""Terms that are summed before they join the rest. One long sum would lose digits in float32."""

# The order of the parameters, and of their gradients. The gradients of y's readings come after those of the weights.
SCALE = tl.constexpr(0)
THETA = tl.constexpr(1)
ETA = tl.constexpr(2)
WEIGHTS = tl.constexpr(3)


class Terms(NamedTuple):
    """One program's share of the sum. The tensors are single numbers, or pointers into one member of the batch."""

    profile: tl.constexpr
    radial: tl.constexpr
    x: tl.tensor
    y: tl.tensor
    x_stride: tl.tensor
    y_stride: tl.tensor
    parameters: tl.tensor
    width: tl.tensor
    left: tl.tensor
    right: tl.tensor
    left_count: tl.tensor
    first: tl.tensor
    last: tl.tensor
    """The terms are numbered through all pairs of a left and a right element."""


@triton.jit
def add_terms(terms: Terms, rows: tl.tensor, columns: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The scaled sum, and its derivative in the logarithm of a factor on all weights."""
    values = _zeros(terms, rows + columns)
    stretches = values
    for start in range(terms.first, terms.last, RUN):
        run_values = _zeros(terms, rows + columns)
        run_stretches = run_values
        for number in range(start, tl.minimum(start + RUN, terms.last)):
            s, value, slope, _y_norm_slope, _theta_slope, _eta_slope = _term(terms, number, rows, columns)
            run_values += value
            run_stretches += slope * s
        values += run_values
        stretches += run_stretches
    scale = tl.load(terms.parameters + SCALE)
    return scale * values, scale * stretches


@triton.jit
def add_gradients(
    terms: Terms, rows: tl.tensor, columns: tl.tensor, upstream: tl.tensor, out: tl.tensor, with_y: tl.tensor
) -> None:
    """Add the tile's gradients into ``out``, whose entries for these columns belong to this program alone."""
    scaled = upstream * tl.load(terms.parameters + SCALE)
    d_scale = _zeros(terms, columns)
    d_theta = d_scale
    d_eta = d_scale
    out += columns
    for number in range(terms.first, terms.last):
        _s, value, slope, y_norm_slope, theta_slope, eta_slope = _term(terms, number, rows, columns)
        d_scale += _over_rows(upstream * value)
        d_theta += _over_rows(scaled * theta_slope)
        d_eta += _over_rows(scaled * eta_slope)
        d_y_norm = _over_rows(scaled * y_norm_slope)
        d_s = scaled * slope
        g, h = _elements(terms, number)
        for k in range(terms.width):
            x, y, weight = _coordinates(terms, g, h, k, rows, columns)
            if terms.radial:
                pull = d_s * (y - x)
                d_weight = _over_rows(pull * (y - x))
                d_y = 2 * (_over_rows(pull) + d_y_norm * y)
            else:
                d_y = _over_rows(d_s * x)
                d_weight = d_y * y
            _add_to(out + (WEIGHTS + k) * terms.y_stride, d_weight)
            if with_y:
                _add_to(out + (WEIGHTS + terms.width + tl.load(h + k)) * terms.y_stride, weight * d_y)
    _add_to(out + SCALE * terms.y_stride, d_scale)
    _add_to(out + THETA * terms.y_stride, d_theta)
    _add_to(out + ETA * terms.y_stride, d_eta)


@triton.jit
def _term(terms: Terms, number: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tuple[tl.tensor, ...]:
    """The profile's argument, its value and its four slopes. The compiler drops whatever is not used."""
    g, h = _elements(terms, number)
    s = _zeros(terms, rows + columns)
    x_norm = _zeros(terms, rows)
    y_norm = _zeros(terms, columns)
    for k in range(terms.width):
        x, y, weight = _coordinates(terms, g, h, k, rows, columns)
        if terms.radial:
            s += (y - x) * weight * (y - x)
        else:
            s += y * weight * x
        x_norm += x * weight * x
        y_norm += y * weight * y
    theta = tl.load(terms.parameters + THETA)
    eta = tl.load(terms.parameters + ETA)
    value, slope, y_norm_slope, theta_slope, eta_slope = terms.profile(s, x_norm, y_norm, theta, eta)
    return s, value, slope, y_norm_slope, theta_slope, eta_slope


@triton.jit
def _elements(terms: Terms, number: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return terms.left + number % terms.left_count * terms.width, terms.right + number // terms.left_count * terms.width


@triton.jit
def _coordinates(
    terms: Terms, g: tl.tensor, h: tl.tensor, k: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Column ``k`` of ``gx`` and of ``hy``, and its weight."""
    x = tl.load(terms.x + tl.load(g + k) * terms.x_stride + rows)
    y = tl.load(terms.y + tl.load(h + k) * terms.y_stride + columns)
    return x, y, tl.load(terms.parameters + WEIGHTS + k)


@triton.jit
def _zeros(terms: Terms, like: tl.tensor) -> tl.tensor:
    return tl.zeros(like.shape, terms.x.dtype.element_ty)


@triton.jit
def _over_rows(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tile, axis=0, keep_dims=True)


@triton.jit
def _add_to(pointers: tl.tensor, values: tl.tensor) -> None:
    tl.store(pointers, tl.load(pointers) + values)
