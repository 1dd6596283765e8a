"""The compiled loop for ``mean over g, h of profile(gx, hy)`` on pairs of points, which lie in the lanes."""

from collections.abc import Callable
from functools import cache
from typing import Any

from .compiling import Array, cached_on_disk, register_functions
from .lanes import full, load, store
from .tiles import RUN, Problem, add, clear, pack_columns, write_parameters


def scratch_size(problem: Problem) -> int:
    return 2 * problem.x.shape[2] + problem.left.shape[1]


@cache
def compiled(profile: Callable[..., Any], radial: bool, backward: bool, precision: str) -> Callable[..., None]:
    """``sums`` has shape (batch, blocks, lanes). Forward, the loop adds to it. Backward, it holds their gradient.

    For each block, the gradients of the readings of x and then of y are added into ``d_points``, and those of the
    parameters into ``d_parameters``. ``every`` lists the readings.
    """
    stamp = register_functions(profile)

    def loop(
        sums: Array,
        problem: Problem,
        every: Array,
        d_points: Array,
        d_parameters: Array,
        scratch: Array,
        start: int,
        stop: int,
    ) -> None:
        (_, blocks, lanes), readings, width = sums.shape, len(every), problem.left.shape[1]
        xs, ys, d_weights = scratch, scratch[readings:], scratch[2 * readings :]
        zero = full(sums, 0.0)
        for number in range(start // lanes, stop // lanes):
            b, block = number // blocks, number % blocks
            weights, scale, theta = problem.weights[b], problem.scale[b], full(sums, problem.theta[b, 0])
            pack_columns(xs, problem.x[b, block * lanes : (block + 1) * lanes], every)
            pack_columns(ys, problem.y[b, block * lanes : (block + 1) * lanes], every)
            clear(d_weights, width)
            given, values, latest, theta_slopes, count = load(sums, number), zero, zero, zero, 0
            for h in problem.right:
                for g in problem.left:
                    s = zero
                    for k in range(width):
                        x, y = load(xs, g[k]), load(ys, h[k])
                        s = s + ((x - y) * (x - y) if radial else x * y) * weights[k]
                    value, slope, theta_slope = profile(s, theta, problem.setting)
                    latest, theta_slopes, count = latest + value, theta_slopes + theta_slope, count + 1
                    if count % RUN == 0:
                        values, latest = values + latest, zero
                    if backward:
                        pull = given * scale * slope
                        for k in range(width):
                            x, y = load(xs, g[k]), load(ys, h[k])
                            add(d_weights, k, pull * ((x - y) * (x - y) if radial else x * y))
                            add(d_points[number], g[k], pull * weights[k] * (2.0 * (x - y) if radial else y))
                            add(d_points[number], readings + h[k], pull * weights[k] * (2.0 * (y - x) if radial else x))
            values = values + latest
            if backward:
                write_parameters(d_parameters[number], d_weights, given * values, given * scale * theta_slopes, zero)
            else:
                store(sums, number, given + values * scale)

    return cached_on_disk(loop, profile.__name__, backward, precision, stamp)
