"""The compiled loop for the mean of a profile over all shifts: a product of spectra, an inverse FFT, and the profile.

Columns lie in the lanes. Rows go in twos, as the real and the imaginary part of one transform. Since the shifts are
only summed over, the transform may leave them in any order, and so works in place.
"""

import math
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from .compiling import OPTIONS, Array, cached_on_disk, register_functions
from .duals import as_variables
from .lanes import full, if_less, load, store, total
from .panels import multiply
from .tiles import add


class Plan(NamedTuple):
    """The stages of an inverse FFT, by decimation in frequency."""

    radices: Array
    spans: Array
    butterflies: Array  # (stages, 2 radix, 2 radix), padded
    twiddles: Array  # (stages, shifts, 2)


class Spectra(NamedTuple):
    rows: Array  # (rows / 2, shifts, channels, 2)
    columns: Array  # (blocks, shifts * channels * 2, lanes)
    arguments: Array  # (5, rows, columns): what is added to the correlation, then the profile's other arguments


@lru_cache(16)
def plan(stages: tuple[tuple[int, int, int], ...], precision: str) -> Plan:
    """Each stage has a radix, the length that it divides, and the stride of its axis."""
    count, largest = math.prod(radix for radix, _, _ in stages), max(radix for radix, _, _ in stages)
    butterflies, twiddles = np.zeros((len(stages), 2 * largest, 2 * largest)), np.empty((len(stages), count), complex)
    for number, (radix, length, stride) in enumerate(stages):
        roots = np.exp(2j * np.pi / radix * (np.outer(range(radix), range(radix)) % radix))
        butterflies[number, : 2 * radix, : 2 * radix] = np.kron(roots.real, np.eye(2)) + np.kron(
            roots.imag, [[0, -1], [1, 0]]
        )
        output, offset = np.divmod(np.arange(count) // stride % length, length // radix)
        twiddles[number] = np.exp(2j * np.pi / length * output * offset)
    radices, spans = np.array([(radix, length // radix * stride) for radix, length, stride in stages]).T.copy()
    return Plan(radices, spans, butterflies.astype(precision), twiddles[..., None].view(float).astype(precision))


@register_jitable(**OPTIONS)
def _stage(steps: Plan, number: int, data: Array, given: Array, mixed: Array, transposed: bool) -> None:
    radix, span, twiddles = steps.radices[number], steps.spans[number], steps.twiddles[number]
    for block in range(0, len(twiddles), radix * span):
        for first in range(block, block + span):
            for j in range(radix):
                at = first + j * span
                real, imaginary = load(data, 2 * at), load(data, 2 * at + 1)
                if transposed:  # which is the conjugate, so exchanging the two parts before and after gives it
                    cos, sin = twiddles[at, 0], twiddles[at, 1]
                    real, imaginary = imaginary * cos - real * sin, real * cos + imaginary * sin
                store(given, 2 * j, real)
                store(given, 2 * j + 1, imaginary)
            multiply(steps.butterflies[number], 2 * radix, 2 * radix, given, 0, mixed)
            for j in range(radix):
                at = first + j * span
                real, imaginary, cos, sin = load(mixed, 2 * j), load(mixed, 2 * j + 1), twiddles[at, 0], twiddles[at, 1]
                store(data, 2 * at, imaginary if transposed else real * cos - imaginary * sin)
                store(data, 2 * at + 1, real if transposed else imaginary * cos + real * sin)


@register_jitable(**OPTIONS)
def _multiply_spectra(row: Array, columns: Array, data: Array) -> None:
    count, channels, _ = row.shape
    for f in range(count):
        real = imaginary = full(data, 0.0)
        for c in range(channels):
            p, q = load(columns, 2 * (f * channels + c)), load(columns, 2 * (f * channels + c) + 1)
            real, imaginary = (
                real + p * row[f, c, 0] - q * row[f, c, 1],
                imaginary + q * row[f, c, 0] + p * row[f, c, 1],
            )
        store(data, 2 * f, real)
        store(data, 2 * f + 1, imaginary)


@register_jitable(**OPTIONS)
def _pull_back(row: Array, columns: Array, data: Array, d_row: Array, d_columns: Array) -> None:
    count, channels, _ = row.shape
    for f in range(count):
        real, imaginary = load(data, 2 * f), load(data, 2 * f + 1)
        for c in range(channels):
            at = 2 * (f * channels + c)
            p, q = load(columns, at), load(columns, at + 1)
            d_row[f, c, 0], d_row[f, c, 1] = total(real * p + imaginary * q), total(imaginary * p - real * q)
            add(d_columns, at, real * row[f, c, 0] + imaginary * row[f, c, 1])
            add(d_columns, at + 1, imaginary * row[f, c, 0] - real * row[f, c, 1])


@cache
def compiled(profile: Callable[..., Any], gives_slopes: bool, backward: bool, precision: str) -> Callable[..., None]:
    """The loop for one block of columns. The profile's first argument is raised to ``floors``.

    Forward, it writes the sums over the shifts to ``sums``, and the least first argument to ``out.arguments[0]``.
    Backward, ``sums`` holds their gradient, and ``out`` gets the others. Its ``rows`` are this block's share.
    """
    stamp = register_functions(profile)

    def loop(
        steps: Plan, given: Spectra, floors: Array, setting: Any, sums: Array, out: Spectra, data: Array, block: int
    ) -> None:
        count, zero = given.rows.shape[1], full(data, 0.0)
        before, after = data[2 * count :], data[2 * count + steps.butterflies.shape[1] :]
        for pair in range(len(given.rows)):
            _multiply_spectra(given.rows[pair], given.columns[block], data)
            for number in range(len(steps.radices)):
                _stage(steps, number, data, before, after, False)
            for i in range(2 * pair, 2 * pair + 2):
                own, floor = given.arguments[:, i], load(floors[i], block)
                constant, b, c = load(own[0], block), load(own[1], block), load(own[2], block)
                d, e, least = load(own[3], block), load(own[4], block), full(data, np.inf)
                value = d_a = d_b = d_c = d_d = d_e = zero
                for at in range(i % 2, 2 * count, 2):
                    s = load(data, at) + constant
                    least, s = if_less(s, least, s, least), if_less(s, floor, floor, s)
                    if gives_slopes:
                        term, slope, b_slope = profile(s, b, setting)
                        value, d_b = value + term, d_b + b_slope
                    elif backward:
                        slope, b_slope, c_slope, d_slope, e_slope = profile(
                            *as_variables(s, b, c, d, e), setting
                        ).slopes
                        d_b, d_c, d_d, d_e = d_b + b_slope, d_c + c_slope, d_d + d_slope, d_e + e_slope
                    else:
                        value, slope = value + profile(s, b, c, d, e, setting), zero
                    if backward:
                        d_a = d_a + slope
                        store(data, at, slope * load(sums[i], block))
                if backward:
                    for number, slope in enumerate((d_a, d_b, d_c, d_d, d_e)):
                        store(out.arguments[number, i], block, slope * load(sums[i], block))
                else:
                    store(sums[i], block, value)
                    store(out.arguments[0, i], block, least)
            if backward:
                for number in range(len(steps.radices) - 1, -1, -1):
                    _stage(steps, number, data, before, after, True)
                _pull_back(given.rows[pair], given.columns[block], data, out.rows[pair], out.columns[block])

    return cached_on_disk(loop, profile.__name__, backward, precision, stamp)
