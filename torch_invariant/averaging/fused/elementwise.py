"""The compiled loop for a profile at every entry of some arrays."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numba.extending import register_jitable
from torch import Tensor

from ..profiles import Profile
from .compiling import INLINED, Array, cached_on_disk, register_functions
from .duals import VARIABLES, as_variables
from .lanes import full, load, store
from .threads import run_over


def run(profile: Profile, inputs: Sequence[Tensor], upstream: Tensor | None, outputs: Sequence[Tensor | None]) -> None:
    """Writes the values or, given ``upstream``, the gradients. An input with one entry stands for all."""
    unused = np.zeros(1, inputs[0].new_empty(0).numpy().dtype)

    def arrays(tensors: Sequence[Tensor | None], count: int) -> tuple[Array, ...]:
        flat = [unused if tensor is None else tensor.contiguous().numpy(force=True).ravel() for tensor in tensors]
        return (*flat, *[unused] * (count - len(flat)))

    loop = _compiled(profile.function, profile.gives_slopes, len(inputs), upstream is not None, unused.dtype.char)
    arguments = *arrays([upstream], 1), arrays(inputs, VARIABLES), arrays(outputs, VARIABLES), profile.setting
    size = max(len(output) for output in arguments[2])
    run_over(loop, size, profile.cost, (*arguments, size))


@register_jitable(**INLINED)
def _read(array: Array, at: int) -> Any:
    return full(array, array[0]) if len(array) == 1 else load(array[at:], 0)


@register_jitable(**INLINED)
def _write(array: Array, at: int, vector: Any) -> None:
    if len(array) > 1:
        store(array[at:], 0, vector)


@cache
def _compiled(function: Callable[..., Any], gives_slopes: bool, arity: int, backward: bool, precision: str) -> Any:
    stamp = register_functions(function)

    def loop(
        upstream: Array, inputs: Any, outputs: Any, setting: Any, size: int, scratch: Array, start: int, stop: int
    ) -> None:
        lanes = scratch.shape[1]
        for first in range(start, stop, lanes):
            at = min(first, size - lanes)  # the last vector overlaps the one before
            a, b, c, d, e = inputs
            values = _read(a, at), _read(b, at), _read(c, at), _read(d, at), _read(e, at)
            if gives_slopes:
                value, slope, theta_slope = function(values[0], values[1], setting)
                if backward:
                    _write(outputs[0], at, _read(upstream, at) * slope)
                    _write(outputs[1], at, _read(upstream, at) * theta_slope)
                else:
                    _write(outputs[0], at, value)
            elif backward:
                slopes = function(*as_variables(*values)[:arity], setting).slopes
                for number in range(arity):
                    _write(outputs[number], at, _read(upstream, at) * slopes[number])
            else:
                _write(outputs[0], at, function(*values[:arity], setting))

    return cached_on_disk(loop, function.__name__, backward, precision, stamp)
