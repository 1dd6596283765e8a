"""What the compiled loops for ``mean over g, h of profile(gx, hy)`` share: one tile's memory, and its way in and out.

The tile's columns ``hy`` lie in the lanes, a *block* of them to a vector. Each loop is called as
``loop(problem, tile, work, bounds, matrix, other, d_parameters)``, with ``work`` of its own kind.

Forward, it writes the tile into ``matrix``. If ``other`` is not empty, it writes there the derivative with respect to
the logarithm of a factor on all weights.

Backward, ``matrix`` holds the gradient of the result. The gradients of the weights, the scale and ``theta`` are added
side by side into ``d_parameters``, and that of ``y`` into ``other``, unless it is empty.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from .compiling import INLINED, OPTIONS, Array
from .lanes import full, load, store, total
from .threads import carved

RUN = 64
"""Terms that are summed before they join the rest. One long sum would lose digits in float32."""


class Problem(NamedTuple):
    x: Array  # (batch, rows, readings)
    y: Array  # (batch, columns, readings)
    left: Array  # (elements, width): the images of x
    right: Array  # likewise, of y
    weights: Array  # (batch, width)
    theta: Array  # (batch, 1 or 2)
    scale: Array  # (batch,)
    setting: Any
    symmetric: bool


class Tile(NamedTuple):
    """One thread's working memory."""

    sums: Array  # forward; backward, their gradient
    stretches: Array
    columns: Array
    column_gradient: Array  # but for a factor of the weights
    weight_gradient: Array


def make_tile(dtype: np.dtype, width: int, rows: int, blocks: int) -> Tile:
    # With an even number of blocks in a row, a column's entries would crowd into a few sets of the cache.
    sums, stretches, *others = carved(dtype, *2 * [rows * (blocks | 1)], *2 * [blocks * width], width)
    return Tile(sums.reshape(rows, -1), stretches.reshape(rows, -1), *others)


@register_jitable(**INLINED)
def add(array: Array, index: int, vector: Any) -> None:
    store(array, index, load(array, index) + vector)


@register_jitable(**OPTIONS)
def clear(array: Array, vectors: int) -> None:
    for index in range(vectors):
        store(array, index, full(array, 0.0))


@register_jitable(**OPTIONS)
def pack_columns(columns: Array, y: Array, element: Array) -> None:
    """Lay the images of ``y`` across the lanes. Spare lanes repeat the last point."""
    width, lanes = len(element), columns.shape[1]
    for block in range(-(-len(y) // lanes)):
        for lane in range(lanes):
            point = y[min(block * lanes + lane, len(y) - 1)]
            for k in range(width):
                columns[np.uint64(block * width + k), lane] = point[np.uint64(element[k])]


@register_jitable(**OPTIONS)
def unpack_columns(column_gradient: Array, d_y: Array, element: Array, weights: Array) -> None:
    width, lanes = len(element), column_gradient.shape[1]
    for j in range(len(d_y)):
        for k in range(width):
            d_y[j, element[k]] += weights[k] * column_gradient[j // lanes * width + k, j % lanes]


@register_jitable(**OPTIONS)
def write_tile(tile: Array, out: Array, bounds: Any, scale: Any, symmetric: bool) -> None:
    _, _, r0, r1, c0, c1 = bounds
    for i in range(r1 - r0):
        for j in range((min(c1, r0 + i + 1) if symmetric else c1) - c0):
            out[np.uint64(r0 + i), np.uint64(c0 + j)] = scale * tile[i, j]
    for j in range(c1 - c0 if symmetric else 0):
        for i in range(max(r0, c0 + j + 1), r1):
            out[np.uint64(c0 + j), np.uint64(i)] = scale * tile[np.uint64(i - r0), j]


@register_jitable(**OPTIONS)
def read_tile(tile: Array, source: Array, bounds: Any, symmetric: bool) -> None:
    """The transpose of ``write_tile``: an entry below the diagonal also stands for its mirror image."""
    _, _, r0, r1, c0, c1 = bounds
    for i in range(r1 - r0):
        for j in range((min(c1, r0 + i + 1) if symmetric else c1) - c0):
            tile[i, j] = source[np.uint64(r0 + i), np.uint64(c0 + j)]
    for j in range(c1 - c0 if symmetric else 0):
        for i in range(max(r0, c0 + j + 1), r1):
            tile[np.uint64(i - r0), j] += source[np.uint64(c0 + j), np.uint64(i)]


@register_jitable(**INLINED)
def write_parameters(out: Array, weight_gradient: Array, d_scale: Any, d_theta: Any, d_eta: Any) -> None:
    width = len(weight_gradient)
    for k in range(width):
        out[k] += total(load(weight_gradient, k))
    out[width] += total(d_scale)
    out[width + 1] += total(d_theta)
    out[-1] += total(d_eta)
