"""The compiled loop for a radial profile under many elements, which share most of their squared differences.

Columns that always move together form a *bundle*. A *cell* is one bundle's part of a squared distance, for one of the
places to which it can move. For each row and block, the loop fills a table of all cells. A term is then one look-up
for each bundle: for the 720 reorderings of six points in space, six of 36 cells.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from ..distances import NARROW
from .compiling import INLINED, Array, cached_on_disk, register_functions
from .lanes import full, load, store
from .threads import carved
from .tiles import RUN, Problem, Tile, add, clear, pack_columns, read_tile, unpack_columns, write_parameters, write_tile

_MAX_CELLS = 160  # which fill the first cache


class Cells(NamedTuple):
    of_elements: Array  # (elements, bundles)
    starts: Array  # (cells + 1,): where each cell's differences begin
    columns: Array  # for each difference
    readings: Array


class Table(NamedTuple):
    """One thread's working memory."""

    cells: Cells
    values: Array
    gradient: Array


def cells_of(elements: Array) -> Cells | None:
    """None if a table would not pay."""
    return _cells_of(elements.tobytes(), *elements.shape) if len(elements) > 2 else None


@lru_cache(8)
def _cells_of(entries: bytes, order: int, width: int) -> Cells | None:
    elements = np.frombuffer(entries, np.int64).reshape(order, width)
    keys = elements + np.arange(width) * (elements.max() + 1)
    _, first, inverse = np.unique(keys.ravel(), return_index=True, return_inverse=True)
    # For each difference, the first element that has it. Columns that agree in that move together.
    (owners, columns), leaders = np.divmod(first, width), dict[bytes, int]()
    histories = owners[inverse].reshape(order, width).T
    bundles = np.array([leaders.setdefault(history.tobytes(), k) for k, history in enumerate(histories)])
    cells = np.unique(bundles[columns] * order + owners, return_inverse=True)[1]
    direct = order * (width + min(width, NARROW) + 3)  # in operations, beside the profile
    if cells.max() >= _MAX_CELLS or 5 * len(first) + order * len(leaders) > direct:
        return None
    by_cell, of_elements = cells.argsort(kind="stable"), cells[inverse].reshape(order, width)[:, [*leaders.values()]]
    parts = of_elements, np.append(0, np.bincount(cells).cumsum()), columns[by_cell], elements.flat[first[by_cell]]
    return Cells(*(np.ascontiguousarray(part, np.uint32) for part in parts))


def make_table(dtype: np.dtype, cells: Cells) -> Table:
    return Table(cells, *carved(dtype, *2 * [len(cells.starts) - 1]))


@register_jitable(**INLINED)
def _fill(table: Table, columns: Array, first: int, row: Array, weights: Array) -> None:
    cells = table.cells
    for cell in range(len(table.values)):
        value = full(row, 0.0)
        for at in range(cells.starts[cell], cells.starts[cell + 1]):
            k = cells.columns[at]
            difference = load(columns, first + k) - row[cells.readings[at]]
            value = value + difference * weights[k] * difference
        store(table.values, cell, value)


@register_jitable(**INLINED)
def _look_up(values: Array, cells: Array) -> Any:
    distance = load(values, cells[0])
    for bundle in range(1, len(cells)):
        distance = distance + load(values, cells[bundle])
    return distance


@register_jitable(**INLINED)
def _pull_back(table: Table, tile: Tile, first: int, row: Array, upstream: Any) -> None:
    cells = table.cells
    for cell in range(len(table.values)):
        gradient = load(table.gradient, cell) * upstream
        for at in range(cells.starts[cell], cells.starts[cell + 1]):
            k = cells.columns[at]
            difference = load(tile.columns, first + k) - row[cells.readings[at]]
            add(tile.column_gradient, first + k, 2.0 * (gradient * difference))
            add(tile.weight_gradient, k, gradient * difference * difference)


@cache
def compiled(profile: Callable[..., Any], backward: bool, precision: str) -> Callable[..., None]:
    stamp = register_functions(profile)

    def loop(
        problem: Problem, tile: Tile, table: Table, bounds: Any, matrix: Array, other: Array, d_parameters: Array
    ) -> None:
        b0, b1, r0, r1, c0, c1 = bounds
        places, width, lanes = table.cells.of_elements, problem.left.shape[1], tile.columns.shape[1]
        blocks, stride = -(-(c1 - c0) // lanes), tile.sums.shape[1] // lanes
        zero = full(matrix, 0.0)
        for b in range(b0, b1):
            weights, scale, theta = problem.weights[b], problem.scale[b], full(matrix, problem.theta[b, 0])
            d_theta = d_scale = zero
            clear(tile.sums, (r1 - r0) * stride)
            if backward:
                read_tile(tile.sums, matrix[b], bounds, problem.symmetric)
                clear(tile.weight_gradient, width)
            else:
                clear(tile.stretches, (r1 - r0) * stride)
            for h in range(len(problem.right)):
                pack_columns(tile.columns, problem.y[b, c0:c1], problem.right[h])
                if backward:
                    clear(tile.column_gradient, blocks * width)
                for block in range(blocks):
                    for i in range(max(r0, c0 + block * lanes) if problem.symmetric else r0, r1):
                        row, entry = problem.x[b, i], (i - r0) * stride + block
                        _fill(table, tile.columns, block * width, row, weights)
                        if backward:
                            clear(table.gradient, len(table.gradient))
                        upstream = load(tile.sums, entry)
                        for start in range(0, len(places), RUN):
                            first = second = zero
                            for place in places[start : start + RUN]:
                                s = _look_up(table.values, place)
                                value, slope, theta_slope = profile(s, theta, problem.setting)
                                first, second = first + value, second + (theta_slope if backward else slope * s)
                                for bundle in range(len(place) if backward else 0):
                                    add(table.gradient, place[bundle], slope)
                            if backward:
                                d_scale, d_theta = d_scale + upstream * first, d_theta + upstream * second
                            else:
                                add(tile.sums, entry, first)
                                add(tile.stretches, entry, second)
                        if backward:
                            _pull_back(table, tile, block * width, row, upstream * scale)
                if backward and len(other):
                    unpack_columns(tile.column_gradient, other[b - b0], problem.right[h], weights)
            if backward:
                write_parameters(d_parameters[b - b0], tile.weight_gradient, d_scale, d_theta * scale, zero)
            else:
                write_tile(tile.sums, matrix[b], bounds, scale, problem.symmetric)
                if len(other):
                    write_tile(tile.stretches, other[b], bounds, scale, problem.symmetric)

    return cached_on_disk(loop, profile.__name__, backward, precision, stamp)
