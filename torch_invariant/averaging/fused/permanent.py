"""The compiled loops for permanents, by the recursion over subsets. Its terms are all positive, so none cancel.

``costs`` has shape (factors, variants, m, m, entries). For each rate ``t`` the result is the product over the factors
of the permanent of ``A / m!``, where ``A`` is the mean over the variants of ``exp(-t · costs)``.
"""

from functools import cache
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import register_jitable

from ..operations import decay, inverse
from .compiling import INLINED, OPTIONS, Array, cached_on_disk
from .lanes import full, if_less, load, store
from .threads import run_over

_NEGLIGIBLE = 1e-150  # dropped, since the product of two such numbers is subnormal, and a hundred times slower


def values(costs: Array, rates: Array, work_each: float) -> Array:
    result = np.empty((len(rates), costs.shape[-1]))
    run_over(_compiled(False), costs.shape[-1], work_each, (costs, rates, result, costs), _scratch_size(costs))
    return result


def gradient(costs: Array, rates: Array, weighted: Array, work_each: float) -> Array:
    """``weighted`` is the result times its gradient."""
    d_costs = np.empty_like(costs)
    run_over(_compiled(True), costs.shape[-1], 3 * work_each, (costs, rates, weighted, d_costs), _scratch_size(costs))
    return d_costs


def _scratch_size(costs: Array) -> int:
    _, variants, m, _, _ = costs.shape
    return 2 * 2**m + (3 * variants + 2) * m * m


@register_jitable(**INLINED)
def _flushed(value: Any) -> Any:
    return if_less(value, _NEGLIGIBLE, 0.0, value)


@register_jitable(**INLINED)
def _row_of(subset: int) -> int:
    """The row that takes the last column of a subset: one less than its size."""
    row = -1
    while subset:
        subset, row = subset & (subset - 1), row + 1
    return row


@register_jitable(**OPTIONS)
def _fill(costs: Array, terms: Array, matrix: Array, table: Array, rate: float, variants: int, m: int) -> None:
    """``table[S]`` becomes the mean over all ways to give the columns in ``S`` to the first rows."""
    for i in range(m):
        for cell in range(i * m, (i + 1) * m):
            total = full(table, 0.0)
            for term in range(cell, variants * m * m, m * m):
                value = _flushed(decay(load(costs, term) * rate)) * (1 / (variants * (i + 1)))
                store(terms, term, value)
                total = total + value
            store(matrix, cell, total)
    store(table, 0, full(table, 1.0))
    for subset in range(1, 1 << m):
        first, rest, total = _row_of(subset) * m, subset, full(table, 0.0)
        while rest:
            j = trailing_zeros(rest)
            total = total + load(table, subset ^ (1 << j)) * load(matrix, first + j)
            rest &= rest - 1
        store(table, subset, _flushed(total))


@register_jitable(**OPTIONS)
def _differentiate(matrix: Array, table: Array, adjoint: Array, d_matrix: Array, m: int) -> None:
    """The permanent's derivative in each cell. ``adjoint[S]`` is the same sum as ``table``, for the last rows."""
    whole = (1 << m) - 1
    for cell in range(m * m):
        store(d_matrix, cell, full(table, 0.0))
    store(adjoint, whole, full(table, 1.0))
    for subset in range(whole - 1, -1, -1):
        first, rest, total = (_row_of(subset) + 1) * m, whole ^ subset, full(table, 0.0)
        before = load(table, subset)
        while rest:
            j = trailing_zeros(rest)
            after = load(adjoint, subset | (1 << j))
            total = total + after * load(matrix, first + j)
            store(d_matrix, first + j, load(d_matrix, first + j) + before * after)
            rest &= rest - 1
        store(adjoint, subset, _flushed(total))


@cache
def _compiled(backward: bool) -> Any:
    def loop(costs: Array, rates: Array, result: Array, d_costs: Array, scratch: Array, start: int, stop: int) -> None:
        factors, variants, m, _, _ = costs.shape
        lanes, cells, count = scratch.shape[1], m * m, variants * m * m
        own, terms, d_own = scratch, scratch[count:], scratch[2 * count :]
        matrix, d_matrix = scratch[3 * count :], scratch[3 * count + cells :]
        table, adjoint = scratch[3 * count + 2 * cells :], scratch[3 * count + 2 * cells + (1 << m) :]
        for at in range(start, stop, lanes):
            for factor in range(factors):
                for term in range(count):
                    store(own, term, load(costs[factor, term // cells, term // m % m, term % m, at:], 0))
                    store(d_own, term, full(own, 0.0))
                for k in range(len(rates)):
                    _fill(own, terms, matrix, table, rates[k], variants, m)
                    value = load(table, (1 << m) - 1)
                    if not backward:
                        store(result[k, at:], 0, _flushed(value * load(result[k, at:], 0)) if factor else value)
                        continue
                    _differentiate(matrix, table, adjoint, d_matrix, m)
                    pull = load(result[k, at:], 0) * inverse(value) * -rates[k]
                    for variant in range(0, count, cells):
                        for cell in range(cells):
                            slope = load(d_matrix, cell) * load(terms, variant + cell)
                            store(d_own, variant + cell, load(d_own, variant + cell) + pull * slope)
                for term in range(count if backward else 0):
                    store(d_costs[factor, term // cells, term // m % m, term % m, at:], 0, load(d_own, term))

    return cached_on_disk(loop, backward)
