"""The compiled loop for ``expansion.Expansion``. Its centres lie in the lanes."""

from collections.abc import Callable
from functools import cache
from typing import Any

from .compiling import Array, cached_on_disk, register_functions
from .lanes import full, load, total
from .tiles import add, clear

ROWS = 8  # that pass each block while it is in cache


@cache
def compiled(profile: Callable[..., Any], curvature: Callable[..., Any]) -> Callable[..., None]:
    """Each of ``blocks`` has a vector for each column of its centres, then of their vectors, then the heights."""
    stamp = register_functions(profile, curvature)

    def loop(x: Array, blocks: Array, shape: float, out: Array, sums: Array, start: int, stop: int) -> None:
        width, zero, theta = x.shape[1], full(x, 0.0), full(x, shape)
        for first in range(start, stop, ROWS):
            count = min(ROWS, stop - first)
            clear(sums, count * (width + 1))
            for number in range(len(blocks)):
                block = blocks[number]
                for i in range(count):
                    row, s, reach = x[first + i], zero, zero
                    for k in range(width):
                        difference = row[k] - load(block, k)
                        s, reach = s + difference * difference, reach + difference * load(block, width + k)
                    value, slope, _ = profile(s, theta, 0)
                    pull = 2.0 * (slope * load(block, 2 * width) + curvature(s, theta, slope) * reach)
                    add(sums, i * (width + 1) + width, value * load(block, 2 * width) + slope * reach)
                    for k in range(width):
                        add(
                            sums, i * (width + 1) + k, pull * (row[k] - load(block, k)) + slope * load(block, width + k)
                        )
            for i in range(count):
                for k in range(width + 1):
                    out[first + i, k] = total(load(sums, i * (width + 1) + k))

    return cached_on_disk(loop, profile.__name__, stamp)
