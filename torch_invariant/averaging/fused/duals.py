"""Lanes that carry five derivatives with them, for profiles whose gradient is too long to write by hand."""

import inspect
import operator
from typing import Any, NamedTuple

from numba.extending import overload, register_jitable

from ..slopes import SLOPES
from .compiling import INLINED, register_functions
from .lanes import full

VARIABLES = 5


class Dual(NamedTuple):
    value: Any
    slopes: tuple[Any, Any, Any, Any, Any]


@register_jitable(**INLINED)
def as_variables(a: Any, b: Any, c: Any, d: Any, e: Any) -> tuple[Dual, ...]:
    o, i = full(a, 0.0), full(a, 1.0)
    return (
        Dual(a, (i, o, o, o, o)),
        Dual(b, (o, i, o, o, o)),
        Dual(c, (o, o, i, o, o)),
        Dual(d, (o, o, o, i, o)),
        Dual(e, (o, o, o, o, i)),
    )


@register_jitable(**INLINED)
def _chain(value: Any, slope: Any, a: Dual) -> Dual:
    u = a.slopes
    return Dual(value, (slope * u[0], slope * u[1], slope * u[2], slope * u[3], slope * u[4]))


@register_jitable(**INLINED)
def _chain_both(value: Any, p: Any, a: Dual, q: Any, b: Dual) -> Dual:
    u, v = a.slopes, b.slopes
    return Dual(
        value, (p * u[0] + q * v[0], p * u[1] + q * v[1], p * u[2] + q * v[2], p * u[3] + q * v[3], p * u[4] + q * v[4])
    )


def _is_dual(kind: Any) -> bool:
    return getattr(kind, "instance_class", None) is Dual


def _rule(function: Any, both: Any, first_only: Any = None, second_only: Any = None) -> None:
    """Define a function of two arguments, by which of them are duals."""
    rules = {(True, True): both, (True, False): first_only, (False, True): second_only}
    overload(function, jit_options=INLINED, strict=False)(lambda a, b: rules.get((_is_dual(a), _is_dual(b))))


def _quotient(a: Dual, b: Dual) -> Dual:
    reciprocal = 1.0 / b.value
    return _chain_both(a.value * reciprocal, reciprocal, a, -1.0 * a.value * reciprocal * reciprocal, b)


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


def _operation_of_one(operation: Any, slopes_of: Any) -> None:
    def rule(a: Dual) -> Dual:
        value = operation(a.value)
        return _chain(value, slopes_of(value, a.value)[0], a)

    overload(operation, jit_options=INLINED, strict=False)(lambda a: rule if _is_dual(a) else None)


def _operation_of_two(operation: Any, slopes_of: Any) -> None:
    def rule(a: Dual, b: Dual) -> Dual:
        value = operation(a.value, b.value)
        first, second = slopes_of(value, a.value, b.value)
        return _chain_both(value, first, a, second, b)

    _rule(operation, rule)


register_functions(*SLOPES.values())
for _operation, _slopes_of in SLOPES.items():
    _define = _operation_of_one if len(inspect.signature(_operation).parameters) == 1 else _operation_of_two
    _define(_operation, _slopes_of)
