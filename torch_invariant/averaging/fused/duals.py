"""Lanes that carry four derivatives with them, for profiles whose gradient is too long to write by hand."""

import operator
from typing import Any, NamedTuple

from numba.extending import overload, register_jitable

from .. import operations
from . import elementary  # noqa: F401  # defines the operations on the lanes inside a dual
from .compiling import INLINED
from .lanes import full, if_less


class Dual(NamedTuple):
    value: Any
    slopes: tuple[Any, Any, Any, Any]


@register_jitable(**INLINED)
def as_variables(s: Any, u: Any, v: Any, theta: Any, eta: Any) -> tuple[Dual, ...]:
    """The arguments of a profile. ``u``, which belongs to the row, is held fixed."""
    o, i = full(s, 0.0), full(s, 1.0)
    return (
        Dual(s, (i, o, o, o)),
        Dual(u, (o, o, o, o)),
        Dual(v, (o, i, o, o)),
        Dual(theta, (o, o, i, o)),
        Dual(eta, (o, o, o, i)),
    )


@register_jitable(**INLINED)
def _chain(value: Any, slope: Any, a: Dual) -> Dual:
    u = a.slopes
    return Dual(value, (slope * u[0], slope * u[1], slope * u[2], slope * u[3]))


@register_jitable(**INLINED)
def _chain_both(value: Any, p: Any, a: Dual, q: Any, b: Dual) -> Dual:
    u, v = a.slopes, b.slopes
    return Dual(value, (p * u[0] + q * v[0], p * u[1] + q * v[1], p * u[2] + q * v[2], p * u[3] + q * v[3]))


def _is_dual(kind: Any) -> bool:
    return getattr(kind, "instance_class", None) is Dual


def _rule(function: Any, both: Any, first_only: Any = None, second_only: Any = None) -> None:
    """Define a function of two arguments, by which of them are duals."""
    rules = {(True, True): both, (True, False): first_only, (False, True): second_only}
    overload(function, jit_options=INLINED, strict=False)(lambda a, b: rules.get((_is_dual(a), _is_dual(b))))


def _quotient(a: Dual, b: Dual) -> Dual:
    reciprocal = 1.0 / b.value
    return _chain_both(a.value * reciprocal, reciprocal, a, -1.0 * a.value * reciprocal * reciprocal, b)


def _excess(a: Dual, b: Dual) -> Dual:
    value = operations.excess(a.value, b.value)
    kept = if_less(0.0, value, 1.0, 0.0)
    return _chain_both(value, kept, a, -1.0 * kept, b)


def _angle(a: Dual, b: Dual) -> Dual:
    shrink = operations.inverse(a.value * a.value + b.value * b.value)
    return _chain_both(operations.angle(a.value, b.value), b.value * shrink, a, -1.0 * a.value * shrink, b)


_rule(
    operator.add,
    lambda a, b: _chain_both(a.value + b.value, 1.0, a, 1.0, b),
    lambda a, b: Dual(a.value + b, a.slopes),
    lambda a, b: Dual(a + b.value, b.slopes),
)
_rule(
    operator.sub,
    lambda a, b: _chain_both(a.value - b.value, 1.0, a, -1.0, b),
    lambda a, b: Dual(a.value - b, a.slopes),
    lambda a, b: _chain(a - b.value, -1.0, b),
)
_rule(
    operator.mul,
    lambda a, b: _chain_both(a.value * b.value, b.value, a, a.value, b),
    lambda a, b: _chain(a.value * b, b, a),
    lambda a, b: _chain(a * b.value, a, b),
)
_rule(operator.truediv, _quotient, None, lambda a, b: _chain(a / b.value, -1.0 * a / (b.value * b.value), b))
_rule(operations.excess, _excess)
_rule(operations.angle, _angle)


def _root(s: Dual) -> Dual:
    value = operations.root(s.value)
    return _chain(value, 0.5 * operations.inverse(value), s)


overload(operations.root, jit_options=INLINED, strict=False)(lambda s: _root if _is_dual(s) else None)
