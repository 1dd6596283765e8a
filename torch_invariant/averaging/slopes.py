"""The derivatives of the operations, for the compiled loops, which have no autograd.

Each function takes the operation's result and its arguments, and returns one derivative for each argument.
"""

from .operations import Values, inverse, step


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
