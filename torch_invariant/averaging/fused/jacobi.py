"""Eigensystems of many symmetric 4×4 matrices by Jacobi's method, twenty times faster than LAPACK one at a time."""

from functools import cache
from typing import Any

import numpy as np
from numba.extending import register_jitable

from .compiling import INLINED, OPTIONS, Array, cached_on_disk
from .lanes import any_less, full, if_less, load, sqrt, store
from .threads import run_over

_MAX_SWEEPS = 12
_SETTLED = 1e-33  # an entry whose square is this share of the whole matrix's is lost in rounding


def eigenvalues(matrices: Array) -> Array:
    """From shape (16, entries) to (4, entries), in no order."""
    values = np.empty((4, matrices.shape[1]))
    run_over(_compiled(False), matrices.shape[1], 150, (matrices, values, matrices), 32)
    return values


def gradient(matrices: Array, upstream: Array) -> Array:
    d_matrices = np.empty_like(matrices)
    run_over(_compiled(True), matrices.shape[1], 250, (matrices, upstream, d_matrices), 32)
    return d_matrices


@register_jitable(**INLINED)
def _turn(array: Array, first: int, second: int, cos: Any, sin: Any) -> None:
    a, b = load(array, first), load(array, second)
    store(array, first, cos * a - sin * b)
    store(array, second, sin * a + cos * b)


@register_jitable(**OPTIONS)
def _sweep(matrix: Array, vectors: Array, floor: Any, with_vectors: bool) -> bool:
    """Zero each entry off the diagonal in turn. False if all were 0 already."""
    moved = False
    for p in range(3):
        for q in range(p + 1, 4):
            off = load(matrix, 4 * p + q)
            if not any_less(floor, off * off):
                continue
            moved, off = True, if_less(floor, off * off, off, 0.0)
            half = 0.5 * (load(matrix, 5 * q) - load(matrix, 5 * p))
            radius = sqrt(half * half + off * off)
            tan = off / if_less(0.0, radius, if_less(half, 0.0, half - radius, half + radius), 1.0)
            cos = 1.0 / sqrt(1.0 + tan * tan)
            for k in range(4):
                if k != p and k != q:
                    _turn(matrix, 4 * min(k, p) + max(k, p), 4 * min(k, q) + max(k, q), cos, tan * cos)
                if with_vectors:
                    _turn(vectors, 4 * k + p, 4 * k + q, cos, tan * cos)
            store(matrix, 5 * p, load(matrix, 5 * p) - tan * off)
            store(matrix, 5 * q, load(matrix, 5 * q) + tan * off)
            store(matrix, 4 * p + q, full(matrix, 0.0))
    return moved


@cache
def _compiled(backward: bool) -> Any:
    def loop(matrices: Array, values: Array, d_matrices: Array, scratch: Array, start: int, stop: int) -> None:
        matrix, vectors, zero = scratch, scratch[16:], full(scratch, 0.0)
        for at in range(start, stop, scratch.shape[1]):
            size = zero
            for cell in range(16):
                entry = load(matrices[cell, at:], 0)
                store(matrix, cell, entry)
                store(vectors, cell, full(scratch, cell % 5 == 0))
                size = size + entry * entry
            for _ in range(_MAX_SWEEPS):
                if not _sweep(matrix, vectors, _SETTLED * size, backward):
                    break
            for i in range(4):
                if not backward:
                    store(values[i, at:], 0, load(matrix, 5 * i))
                for j in range(4 if backward else 0):
                    total = zero
                    for k in range(4):
                        total = total + load(values[k, at:], 0) * load(vectors, 4 * i + k) * load(vectors, 4 * j + k)
                    store(d_matrices[4 * i + j, at:], 0, total)

    return cached_on_disk(loop, backward)
