"""The compiled loop over one tile of ``mean over g, h of profile(gx, hy)``, forward and backward.

The tile's columns ``hy`` lie in the lanes, a *block* of them to a vector. The images ``gx`` of its rows pass
by in *panels* small enough to stay in cache, so no array grows with the group.

Narrow inputs take distances from differences. Wide ones take them from a matrix product, which is several
times faster, and go back to differences wherever a pair is so *near* that the product has lost digits.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from ..distances import NARROW, NEAR
from .compiling import INLINED, OPTIONS, Array, cached_on_disk, register_module
from .duals import as_variables
from .lanes import any_less, full, lane_count, load, store, total
from .threads import aligned

PANEL = 48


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


class Scratch(NamedTuple):
    """One thread's working memory."""

    images: Array  # the panel
    centred_images: Array
    image_norms: Array
    row_lengths: Array  # squared, and from the origin: only for profiles that read them
    owners: Array  # the tile row of each image
    near: Array  # whether an image is near the current block
    centre: Array
    columns: Array
    weighted_columns: Array  # centred, too
    column_norms: Array
    column_lengths: Array
    pairs: Array  # the profile's argument for each image and the current block; then the gradient in it
    tile: Array
    stretch_tile: Array
    image_sums: Array
    moments: Array
    column_gradient: Array
    weight_gradient: Array


def make_scratch(dtype: np.dtype, width: int, rows: int, columns: int) -> Scratch:
    lanes = lane_count(dtype)
    blocks = -(-columns // lanes)
    panel, packed, tile = (PANEL, width), (blocks * width, lanes), (rows, blocks * lanes)
    empty = partial(aligned, dtype)
    return Scratch(
        images=empty(*panel),
        centred_images=empty(*panel),
        image_norms=empty(PANEL),
        row_lengths=empty(PANEL),
        owners=np.empty(PANEL, np.int64),
        near=np.empty(PANEL, np.bool_),
        centre=empty(width),
        columns=empty(*packed),
        weighted_columns=empty(*packed),
        column_norms=empty(blocks, lanes),
        column_lengths=empty(blocks, lanes),
        pairs=empty(PANEL, lanes),
        tile=empty(*tile),
        stretch_tile=empty(*tile),
        image_sums=empty(PANEL, lanes),
        moments=empty(width, lanes),
        column_gradient=empty(*packed),
        weight_gradient=empty(width, lanes),
    )


@register_jitable(**INLINED)
def add(array: Array, index: int, vector: Any) -> None:
    store(array, index, load(array, index) + vector)


@register_jitable(**OPTIONS)
def _clear(array: Array, vectors: int) -> None:
    for index in range(vectors):
        store(array, index, full(array, 0.0))


@register_jitable(**OPTIONS)
def multiply(numbers: Array, rows: int, depth: int, vectors: Array, first: int, out: Array) -> None:
    """``out[p] = sum over k of numbers[p, k] * vectors[first + k]``, three rows at a time in registers."""
    for p0 in range(0, rows, 3):
        p1, p2 = min(p0 + 1, rows - 1), min(p0 + 2, rows - 1)
        sum0 = sum1 = sum2 = full(out, 0.0)
        for k in range(depth):
            vector = load(vectors, first + k)
            sum0 = sum0 + vector * numbers[p0, k]
            sum1 = sum1 + vector * numbers[p1, k]
            sum2 = sum2 + vector * numbers[p2, k]
        store(out, p0, sum0)
        store(out, p1, sum1)
        store(out, p2, sum2)


@register_jitable(**OPTIONS)
def _pack_columns(work: Scratch, y: Array, element: Array, weights: Array, radial: bool, wide: bool) -> None:
    """Lay the images of ``y`` across the lanes. Spare lanes repeat the last point."""
    width, lanes = len(element), work.pairs.shape[1]
    blocks = -(-len(y) // lanes)
    for j in range(blocks * lanes):
        for k in range(width):
            work.columns[j // lanes * width + k, j % lanes] = y[min(j, len(y) - 1), element[k]]
    if not wide:
        return
    _clear(work.column_norms, blocks)
    for k in range(width):
        mean = total(load(work.columns, k)) / lanes
        work.centre[k] = mean if radial and np.isfinite(mean) else 0.0  # one bad row must not spoil the others
        for block in range(blocks):
            centred = load(work.columns, block * width + k) - work.centre[k]
            store(work.weighted_columns, block * width + k, centred * weights[k])
            add(work.column_norms, block, centred * weights[k] * centred)


@register_jitable(fastmath={"reassoc", "contract"}, **OPTIONS)
def _fill_panel(work: Scratch, x: Array, elements: Array, weights: Array, start: int, wide: bool) -> int:
    """Gather images from number ``start`` on, counting through each row's orbit in turn."""
    order, width = elements.shape
    count = min(PANEL, len(x) * order - start)
    row, g = start // order, start % order
    for p in range(count):
        work.owners[p] = row
        for k in range(width):
            work.images[p, k] = x[row, np.uint64(elements[g, k])]
        g += 1
        if g == order:
            row, g = row + 1, 0
        if wide:
            norm = weights[0] - weights[0]
            for k in range(width):
                centred = work.images[p, k] - work.centre[k]
                work.centred_images[p, k] = centred
                norm += centred * weights[k] * centred
            work.image_norms[p] = norm
    return count


@register_jitable(fastmath={"reassoc", "contract"}, **OPTIONS)
def _measure_images(work: Scratch, count: int, weights: Array) -> None:
    for p in range(count):
        length = weights[0] - weights[0]
        for k in range(len(weights)):
            length += work.images[p, k] * weights[k] * work.images[p, k]
        work.row_lengths[p] = length


@register_jitable(**OPTIONS)
def _measure_columns(work: Scratch, blocks: int, weights: Array) -> None:
    _clear(work.column_lengths, blocks)
    for block in range(blocks):
        for k in range(len(weights)):
            column = load(work.columns, block * len(weights) + k)
            add(work.column_lengths, block, column * weights[k] * column)


@register_jitable(**INLINED)
def _all_equal(values: Array) -> bool:
    equal = True
    for value in values:
        equal &= value == values[0]
    return equal


@register_jitable(**OPTIONS)
def _pair_up(work: Scratch, count: int, block: int, weights: Array, radial: bool, wide: bool) -> None:
    """The profile's argument for each image in the panel against one block."""
    width = len(weights)
    if not wide and _all_equal(weights):  # which saves a third of the work
        for p in range(count):
            work.near[p], distance = True, full(weights, 0.0)
            for k in range(width):
                difference = load(work.columns, block * width + k) - work.images[p, k]
                distance = distance + difference * difference
            store(work.pairs, p, distance * weights[0])
        return
    if wide:
        multiply(work.centred_images, count, width, work.weighted_columns, block * width, work.pairs)
    for p in range(count):
        near = radial
        if wide and radial:
            norms = load(work.column_norms, block) + work.image_norms[p]
            distance = norms - 2.0 * load(work.pairs, p)
            store(work.pairs, p, distance)
            near = any_less(distance, NEAR * norms)
        work.near[p] = near
        if near:
            distance = full(weights, 0.0)
            for k in range(width):
                difference = load(work.columns, block * width + k) - work.images[p, k]
                distance = distance + difference * weights[k] * difference
            store(work.pairs, p, distance)


@register_jitable(**OPTIONS)
def _pull_back(work: Scratch, count: int, block: int, radial: bool, wide: bool) -> None:
    """Carry the gradient in ``pairs`` on to the weights, and to the columns (but for a factor of the weights)."""
    width = len(work.centre)
    zero = full(work.pairs, 0.0)
    any_near = False
    for p in range(count):
        any_near |= work.near[p]
    for k in range(width if any_near else 0):
        column, first, second = load(work.columns, block * width + k), zero, zero
        for p in range(count):
            if work.near[p]:
                difference = column - work.images[p, k]
                pull = load(work.pairs, p) * difference
                first, second = first + pull, second + pull * difference
        add(work.column_gradient, block * width + k, 2.0 * first)
        add(work.weight_gradient, k, second)
    if not wide:
        return
    column_sum = zero
    for p in range(count):
        if work.near[p]:
            store(work.pairs, p, zero)
        column_sum = column_sum + load(work.pairs, p)
        add(work.image_sums, p, load(work.pairs, p))
    multiply(work.centred_images.T, width, count, work.pairs, 0, work.moments)
    for k in range(width):
        column, moment = load(work.columns, block * width + k) - work.centre[k], load(work.moments, k)
        pull = column * column_sum - moment
        add(work.column_gradient, block * width + k, 2.0 * pull if radial else moment)
        add(work.weight_gradient, k, column * (pull - moment if radial else moment))


@register_jitable(**OPTIONS)
def _add_image_squares(work: Scratch, count: int, d_weights: Array) -> None:
    """The part of a wide squared distance that depends on the image alone."""
    for p in range(count):
        image_sum = total(load(work.image_sums, p))
        for k in range(len(d_weights)):
            d_weights[k] += image_sum * work.centred_images[p, k] * work.centred_images[p, k]


@register_jitable(**OPTIONS)
def _write_tile(tile: Array, out: Array, r0: int, r1: int, c0: int, c1: int, scale: Any, symmetric: bool) -> None:
    for i in range(r1 - r0):
        for j in range((min(c1, r0 + i + 1) if symmetric else c1) - c0):
            out[np.uint64(r0 + i), np.uint64(c0 + j)] += scale * tile[i, j]
    for j in range(c1 - c0 if symmetric else 0):
        for i in range(max(r0, c0 + j + 1), r1):
            out[np.uint64(c0 + j), np.uint64(i)] += scale * tile[np.uint64(i - r0), j]


@register_jitable(**OPTIONS)
def _read_tile(tile: Array, source: Array, r0: int, r1: int, c0: int, c1: int, symmetric: bool) -> None:
    """The transpose of ``_write_tile``: an entry below the diagonal also stands for its mirror image."""
    for i in range(r1 - r0):
        for j in range((min(c1, r0 + i + 1) if symmetric else c1) - c0):
            tile[i, j] = source[np.uint64(r0 + i), np.uint64(c0 + j)]
    for j in range(c1 - c0 if symmetric else 0):
        for i in range(max(r0, c0 + j + 1), r1):
            tile[np.uint64(i - r0), j] += source[np.uint64(c0 + j), np.uint64(i)]


@register_jitable(**OPTIONS)
def _unpack_columns(work: Scratch, d_y: Array, element: Array, weights: Array) -> None:
    width, lanes = len(element), work.pairs.shape[1]
    for j in range(len(d_y)):
        for k in range(width):
            d_y[j, element[k]] += weights[k] * work.column_gradient[j // lanes * width + k, j % lanes]


@cache
def compiled(
    profile: Callable[..., Any], radial: bool, reads_norms: bool, backward: bool, precision: str
) -> Callable[..., None]:
    """The loop for one profile, direction and precision.

    Forward, it adds the tile into ``matrix``. If ``other`` is not empty, it adds there the derivative with
    respect to the logarithm of a factor on all weights.

    Backward, ``matrix`` holds the gradient of the result. The gradients of the weights, the scale and
    ``theta`` are added side by side into ``d_parameters``, and that of ``y`` into ``other``, unless it is empty.
    A profile that reads norms has fixed weights.
    """
    stamp = register_module(profile.__module__)

    def loop(problem: Problem, work: Scratch, bounds: Any, matrix: Array, other: Array, d_parameters: Array) -> None:
        b0, b1, r0, r1, c0, c1 = bounds
        order, width = problem.left.shape
        lanes = work.pairs.shape[1]
        blocks, stride = -(-(c1 - c0) // lanes), work.tile.shape[1] // lanes
        wide = width > NARROW or not radial
        zero = full(matrix, 0.0)
        for b in range(b0, b1):
            weights, scale = problem.weights[b], problem.scale[b]
            theta, eta = full(matrix, problem.theta[b, 0]), full(matrix, problem.theta[b, -1])
            d_theta = d_eta = d_scale = zero
            _clear(work.tile, (r1 - r0) * stride)
            if backward:
                _read_tile(work.tile, matrix[b], r0, r1, c0, c1, problem.symmetric)
                _clear(work.weight_gradient, width)
            elif len(other):
                _clear(work.stretch_tile, (r1 - r0) * stride)
            for h in range(len(problem.right)):
                _pack_columns(work, problem.y[b, c0:c1], problem.right[h], weights, radial, wide)
                if reads_norms:
                    _measure_columns(work, blocks, weights)
                if backward:
                    _clear(work.column_gradient, blocks * width)
                for start in range(0, (r1 - r0) * order, PANEL):
                    count = _fill_panel(work, problem.x[b, r0:r1], problem.left, weights, start, wide)
                    if reads_norms:
                        _measure_images(work, count, weights)
                    if backward and wide:
                        _clear(work.image_sums, count)
                    reach = (r0 + work.owners[count - 1] - c0) // lanes + 1 if problem.symmetric else blocks
                    for block in range(min(blocks, reach)):
                        _pair_up(work, count, block, weights, radial, wide)
                        first = second = d_length = zero
                        for p in range(count):
                            s, entry = load(work.pairs, p), work.owners[p] * stride + block
                            if not reads_norms:
                                value, slope, theta_slope = profile(s, theta, problem.setting)
                            elif backward:
                                u, v = full(s, work.row_lengths[p]), load(work.column_lengths, block)
                                dual = profile(*as_variables(s, u, v, theta, eta), problem.setting)
                                value, (slope, _, length_slope, theta_slope, eta_slope) = dual.value, dual.slopes
                                d_length = d_length + load(work.tile, entry) * length_slope
                                d_eta = d_eta + load(work.tile, entry) * eta_slope
                            else:
                                u, v = full(s, work.row_lengths[p]), load(work.column_lengths, block)
                                value, slope, theta_slope = profile(s, u, v, theta, eta, problem.setting), zero, zero
                            if backward:
                                upstream = load(work.tile, entry)
                                first, second = first + upstream * value, second + upstream * theta_slope
                                store(work.pairs, p, upstream * scale * slope)
                                continue
                            first, second = first + value, second + slope * s
                            if p + 1 == count or work.owners[p + 1] != work.owners[p]:
                                add(work.tile, entry, first)
                                if len(other):
                                    add(work.stretch_tile, entry, second)
                                first = second = zero
                        if backward:
                            d_scale, d_theta = d_scale + first, d_theta + second
                            _pull_back(work, count, block, radial, wide)
                            if reads_norms:
                                for k in range(block * width, (block + 1) * width):
                                    add(work.column_gradient, k, load(work.columns, k) * d_length * (2.0 * scale))
                    if backward and wide and radial:
                        _add_image_squares(work, count, d_parameters[b - b0, :width])
                if backward and len(other):
                    _unpack_columns(work, other[b - b0], problem.right[h], weights)
            if backward:
                for k in range(width):
                    d_parameters[b - b0, k] += total(load(work.weight_gradient, k))
                d_parameters[b - b0, width] += total(d_scale)
                d_parameters[b - b0, width + 1] += scale * total(d_theta)
                d_parameters[b - b0, -1] += scale * total(d_eta)
            else:
                _write_tile(work.tile, matrix[b], r0, r1, c0, c1, scale, problem.symmetric)
                if len(other):
                    _write_tile(work.stretch_tile, other[b], r0, r1, c0, c1, scale, problem.symmetric)

    return cached_on_disk(loop, f"{profile.__name__}_{'backward' if backward else 'forward'}_{precision}_{stamp}")
