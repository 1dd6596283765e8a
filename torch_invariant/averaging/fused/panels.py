"""The compiled loop for any profile and any elements.

The images ``gx`` of a tile's rows pass by in *panels* small enough to stay in cache, so no array grows with the group.

Narrow inputs take distances from differences. Wide ones take them from a matrix product, which is several
times faster, and go back to differences wherever a pair is so *near* that the product has lost digits.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from ..distances import NARROW, NEAR
from .compiling import INLINED, OPTIONS, Array, cached_on_disk, register_functions
from .duals import as_variables
from .lanes import HAS_AVX512, any_less, full, load, store, total
from .threads import carved
from .tiles import Problem, Tile, add, clear, pack_columns, read_tile, unpack_columns, write_parameters, write_tile

PANEL = 48


class Panel(NamedTuple):
    """One thread's working memory."""

    images: Array
    centred_images: Array
    image_norms: Array
    row_lengths: Array  # squared, and from the origin: only for profiles that read them
    owners: Array  # the tile row of each image
    near: Array  # whether an image is near the current block
    centre: Array
    weighted_columns: Array  # centred, too
    column_norms: Array
    column_lengths: Array
    pairs: Array  # the profile's argument for each image and the current block; then the gradient in it
    image_sums: Array
    moments: Array


def make_panel(dtype: np.dtype, width: int, blocks: int) -> Panel:
    images, centred_images = np.empty((2, PANEL, width), dtype)
    image_norms, row_lengths = np.empty((2, PANEL), dtype)
    vectors = carved(dtype, blocks * width, blocks, blocks, PANEL, PANEL, width)
    owners, near, centre = np.empty(PANEL, np.int64), np.empty(PANEL, np.bool_), np.empty(width, dtype)
    return Panel(images, centred_images, image_norms, row_lengths, owners, near, centre, *vectors)


@register_jitable(**OPTIONS)
def multiply(numbers: Array, rows: int, depth: int, vectors: Array, first: int, out: Array) -> None:
    """``out[p] = sum over k of numbers[p, k] * vectors[first + k]``, as many rows at a time as fit in registers."""
    in_sixes = rows // 6 * 6 if HAS_AVX512 else 0
    for p in range(0, in_sixes, 6):
        sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = full(out, 0.0)
        for k in range(depth):
            vector = load(vectors, first + k)
            sum0, sum1 = sum0 + vector * numbers[p, k], sum1 + vector * numbers[p + 1, k]
            sum2, sum3 = sum2 + vector * numbers[p + 2, k], sum3 + vector * numbers[p + 3, k]
            sum4, sum5 = sum4 + vector * numbers[p + 4, k], sum5 + vector * numbers[p + 5, k]
        for row, vector in enumerate((sum0, sum1, sum2, sum3, sum4, sum5)):
            store(out, p + row, vector)
    for p0 in range(in_sixes, rows, 3):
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
def _centre_columns(work: Panel, columns: Array, blocks: int, weights: Array, radial: bool) -> None:
    width, lanes = len(weights), work.pairs.shape[1]
    clear(work.column_norms, blocks)
    for k in range(width):
        mean = total(load(columns, k)) / lanes
        work.centre[k] = mean if radial and np.isfinite(mean) else 0.0  # one bad row must not spoil the others
        for block in range(blocks):
            centred = load(columns, block * width + k) - work.centre[k]
            store(work.weighted_columns, block * width + k, centred * weights[k])
            add(work.column_norms, block, centred * weights[k] * centred)


@register_jitable(fastmath={"reassoc", "contract"}, **OPTIONS)
def _fill_panel(work: Panel, x: Array, elements: Array, weights: Array, start: int, wide: bool) -> int:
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
def _measure_images(work: Panel, count: int, weights: Array) -> None:
    for p in range(count):
        length = weights[0] - weights[0]
        for k in range(len(weights)):
            length += work.images[p, k] * weights[k] * work.images[p, k]
        work.row_lengths[p] = length


@register_jitable(**OPTIONS)
def _measure_columns(work: Panel, columns: Array, blocks: int, weights: Array) -> None:
    clear(work.column_lengths, blocks)
    for block in range(blocks):
        for k in range(len(weights)):
            column = load(columns, block * len(weights) + k)
            add(work.column_lengths, block, column * weights[k] * column)


@register_jitable(**INLINED)
def _all_equal(values: Array) -> bool:
    equal = True
    for value in values:
        equal &= value == values[0]
    return equal


@register_jitable(**OPTIONS)
def _pair_up(work: Panel, columns: Array, count: int, block: int, weights: Array, radial: bool, wide: bool) -> None:
    """The profile's argument for each image in the panel against one block."""
    width = len(weights)
    if not wide and _all_equal(weights):  # which saves a third of the work
        for p in range(count):
            work.near[p], distance = True, full(weights, 0.0)
            for k in range(width):
                difference = load(columns, block * width + k) - work.images[p, k]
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
                difference = load(columns, block * width + k) - work.images[p, k]
                distance = distance + difference * weights[k] * difference
            store(work.pairs, p, distance)


@register_jitable(**OPTIONS)
def _pull_back(work: Panel, tile: Tile, count: int, block: int, radial: bool, wide: bool) -> None:
    """Carry the gradient in ``pairs`` on to the weights, and to the columns (but for a factor of the weights)."""
    width = len(work.centre)
    zero = full(work.pairs, 0.0)
    any_near = False
    for p in range(count):
        any_near |= work.near[p]
    for k in range(width if any_near else 0):
        column, first, second = load(tile.columns, block * width + k), zero, zero
        for p in range(count):
            if work.near[p]:
                difference = column - work.images[p, k]
                pull = load(work.pairs, p) * difference
                first, second = first + pull, second + pull * difference
        add(tile.column_gradient, block * width + k, 2.0 * first)
        add(tile.weight_gradient, k, second)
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
        column, moment = load(tile.columns, block * width + k) - work.centre[k], load(work.moments, k)
        pull = column * column_sum - moment
        add(tile.column_gradient, block * width + k, 2.0 * pull if radial else moment)
        add(tile.weight_gradient, k, column * (pull - moment if radial else moment))


@register_jitable(**OPTIONS)
def _add_image_squares(work: Panel, count: int, d_weights: Array) -> None:
    """The part of a wide squared distance that depends on the image alone."""
    for p in range(count):
        image_sum = total(load(work.image_sums, p))
        for k in range(len(d_weights)):
            d_weights[k] += image_sum * work.centred_images[p, k] * work.centred_images[p, k]


@cache
def compiled(
    profile: Callable[..., Any], radial: bool, reads_norms: bool, backward: bool, precision: str
) -> Callable[..., None]:
    """A profile that reads norms has fixed weights."""
    stamp = register_functions(profile)

    def loop(
        problem: Problem, tile: Tile, work: Panel, bounds: Any, matrix: Array, other: Array, d_parameters: Array
    ) -> None:
        b0, b1, r0, r1, c0, c1 = bounds
        order, width = problem.left.shape
        lanes = work.pairs.shape[1]
        blocks, stride = -(-(c1 - c0) // lanes), tile.sums.shape[1] // lanes
        wide = width > NARROW or not radial
        zero = full(matrix, 0.0)
        for b in range(b0, b1):
            weights, scale = problem.weights[b], problem.scale[b]
            theta, eta = full(matrix, problem.theta[b, 0]), full(matrix, problem.theta[b, -1])
            d_theta = d_eta = d_scale = zero
            clear(tile.sums, (r1 - r0) * stride)
            if backward:
                read_tile(tile.sums, matrix[b], bounds, problem.symmetric)
                clear(tile.weight_gradient, width)
            elif len(other):
                clear(tile.stretches, (r1 - r0) * stride)
            for h in range(len(problem.right)):
                pack_columns(tile.columns, problem.y[b, c0:c1], problem.right[h])
                if wide:
                    _centre_columns(work, tile.columns, blocks, weights, radial)
                if reads_norms:
                    _measure_columns(work, tile.columns, blocks, weights)
                if backward:
                    clear(tile.column_gradient, blocks * width)
                for start in range(0, (r1 - r0) * order, PANEL):
                    count = _fill_panel(work, problem.x[b, r0:r1], problem.left, weights, start, wide)
                    if reads_norms:
                        _measure_images(work, count, weights)
                    if backward and wide:
                        clear(work.image_sums, count)
                    reach = (r0 + work.owners[count - 1] - c0) // lanes + 1 if problem.symmetric else blocks
                    for block in range(min(blocks, reach)):
                        _pair_up(work, tile.columns, count, block, weights, radial, wide)
                        first = second = d_length = zero
                        for p in range(count):
                            s, entry = load(work.pairs, p), work.owners[p] * stride + block
                            if not reads_norms:
                                value, slope, theta_slope = profile(s, theta, problem.setting)
                            elif backward:
                                u, v = full(s, work.row_lengths[p]), load(work.column_lengths, block)
                                dual = profile(*as_variables(s, u, v, theta, eta), problem.setting)
                                value, (slope, _, length_slope, theta_slope, eta_slope) = dual.value, dual.slopes
                                d_length = d_length + load(tile.sums, entry) * length_slope
                                d_eta = d_eta + load(tile.sums, entry) * eta_slope
                            else:
                                u, v = full(s, work.row_lengths[p]), load(work.column_lengths, block)
                                value, slope, theta_slope = profile(s, u, v, theta, eta, problem.setting), zero, zero
                            if backward:
                                upstream = load(tile.sums, entry)
                                first, second = first + upstream * value, second + upstream * theta_slope
                                store(work.pairs, p, upstream * scale * slope)
                                continue
                            first, second = first + value, second + slope * s
                            if p + 1 == count or work.owners[p + 1] != work.owners[p]:
                                add(tile.sums, entry, first)
                                if len(other):
                                    add(tile.stretches, entry, second)
                                first = second = zero
                        if backward:
                            d_scale, d_theta = d_scale + first, d_theta + second
                            _pull_back(work, tile, count, block, radial, wide)
                            if reads_norms:
                                for k in range(block * width, (block + 1) * width):
                                    add(tile.column_gradient, k, load(tile.columns, k) * d_length * (2.0 * scale))
                    if backward and wide and radial:
                        _add_image_squares(work, count, d_parameters[b - b0, :width])
                if backward and len(other):
                    unpack_columns(tile.column_gradient, other[b - b0], problem.right[h], weights)
            if backward:
                write_parameters(d_parameters[b - b0], tile.weight_gradient, d_scale, d_theta * scale, d_eta * scale)
            else:
                write_tile(tile.sums, matrix[b], bounds, scale, problem.symmetric)
                if len(other):
                    write_tile(tile.stretches, other[b], bounds, scale, problem.symmetric)

    return cached_on_disk(loop, profile.__name__, backward, precision, stamp)
