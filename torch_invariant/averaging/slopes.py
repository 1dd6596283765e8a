"""The derivatives of the operations, for the compiled loops, which have no autograd.

Each function takes the operation's result and its arguments, and returns one derivative for each argument.
"""

from collections.abc import Callable
from typing import Any

from .operations import Values, angle, decay, excess, inverse, log1p, root, step


def of_root(result: Values, s: Values) -> tuple[Values]:
    return (0.5 * inverse(result),)


def of_decay(result: Values, r: Values) -> tuple[Values]:
    return (-1.0 * result,)


def of_log1p(result: Values, u: Values) -> tuple[Values]:
    return (1.0 / (1.0 + u),)


def of_excess(result: Values, a: Values, b: Values) -> tuple[Values, Values]:
    kept = step(result)
    return kept, -1.0 * kept


def of_angle(result: Values, y: Values, x: Values) -> tuple[Values, Values]:
    shrink = inverse(y * y + x * x)
    return x * shrink, -1.0 * y * shrink


SLOPES: dict[Any, Callable[..., tuple[Values, ...]]] = {
    root: of_root,
    decay: of_decay,
    log1p: of_log1p,
    excess: of_excess,
    angle: of_angle,
}
"""The operations that a profile may use if it does not give its own slopes."""
