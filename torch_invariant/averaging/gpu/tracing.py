"""Turns a profile into a Triton function, by running it on symbols that write down what is done to them.

Triton cannot call a plain Python function. Tracing also settles a profile's setting and unrolls its loops, and finds
the derivatives of a profile that does not give them.
"""

import hashlib
import linecache
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from operator import add, mul
from typing import Any

import triton

from .. import operations
from ..profiles import Profile
from ..slopes import SLOPES
from . import elementary

_ARGUMENTS = ("s", "x_norm", "y_norm", "theta", "eta")
_VARIABLES = ("s", "y_norm", "theta", "eta")
_TRACED: dict[tuple[Any, ...], "Traced"] = {}


@dataclass(frozen=True)
class Traced:
    function: triton.JITFunction
    """Takes ``_ARGUMENTS``, and returns the value and then its slope in each of ``_VARIABLES``."""
    length: int
    """In operations."""


def traced(profile: Profile, *, backward: bool) -> Traced:
    """The profile for Triton. Slopes that the profile does not give are found only for a ``backward`` pass."""
    differentiate = backward and not profile.gives_slopes
    key = profile.key, differentiate
    if key not in _TRACED:
        lines = _trace(profile, differentiate)
        _TRACED[key] = Traced(_as_triton_function(lines), len(lines))
    return _TRACED[key]


@dataclass(frozen=True, eq=False)
class _Symbol:
    """A variable of the function that is being written, with its derivatives in that function's arguments."""

    lines: list[str]
    name: str
    derivatives: dict[str, Any] = field(default_factory=dict)

    __array_ufunc__ = None  # so that a NumPy number on the left leaves the arithmetic to us

    def __add__(self, other: Any) -> "_Symbol":
        return _record("{} + {}", lambda *_: (1.0, 1.0), self, other)

    def __sub__(self, other: Any) -> "_Symbol":
        return _record("{} - {}", lambda *_: (1.0, -1.0), self, other)

    def __rsub__(self, other: Any) -> "_Symbol":
        return _record("{} - {}", lambda *_: (1.0, -1.0), other, self)

    def __mul__(self, other: Any) -> "_Symbol":
        if other == 1:  # the chain rule makes many of these
            return self
        return _record("{} * {}", lambda _, a, b: (b, a), self, other)

    def __truediv__(self, other: Any) -> "_Symbol":
        return self * (1.0 / other)

    def __rtruediv__(self, other: Any) -> "_Symbol":
        return _record("reciprocal({})", lambda result, _: (-1.0 * result * result,), self) * other

    def __pow__(self, exponent: int) -> Any:
        if exponent < 0:
            raise TypeError(f"A profile may take only whole powers from 0; found {exponent}. Divide instead.")
        return reduce(mul, [self] * exponent, 1.0)

    __radd__ = __add__
    __rmul__ = __mul__


def _record(template: str, slopes_of: Callable[..., Any] | None, *operands: Any) -> _Symbol:
    """Write one operation on symbols and numbers, and then the chain rule for it."""
    lines = next(operand.lines for operand in operands if isinstance(operand, _Symbol))
    result = _Symbol(lines, f"v{len(lines)}")
    lines.append(f"{result.name} = {template.format(*map(_spell, operands))}")
    inner = [getattr(operand, "derivatives", {}) for operand in operands]
    if not any(inner):
        return result
    if slopes_of is None:
        raise TypeError(f"{template} has no derivative, so a profile that uses it must give its own slopes.")
    constants = (_Symbol(lines, operand.name) if isinstance(operand, _Symbol) else operand for operand in operands)
    outer = slopes_of(result, *constants)
    derivatives = {}
    for variable in _VARIABLES:
        if terms := [slope * known[variable] for slope, known in zip(outer, inner, strict=True) if variable in known]:
            derivatives[variable] = reduce(add, terms)
    return _Symbol(lines, result.name, derivatives)


def _spell(operand: Any) -> str:
    # Triton keeps all digits of a literal that stands beside a tensor. In a variable it would be float32.
    return operand.name if isinstance(operand, _Symbol) else repr(float(operand))


def _trace(profile: Profile, differentiate: bool) -> list[str]:
    lines: list[str] = []
    symbols = {
        name: _Symbol(lines, name, {name: 1.0} if differentiate and name in _VARIABLES else {}) for name in _ARGUMENTS
    }
    arguments = symbols.values() if profile.reads_norms else (symbols["s"], symbols["theta"])
    result = profile.function(*arguments, profile.setting)
    if profile.gives_slopes:
        value, derivatives = result[0], {"s": result[1], "theta": result[2]}
    else:
        value, derivatives = result, result.derivatives
    outputs = [value, *(derivatives.get(variable, 0.0) for variable in _VARIABLES)]
    spelt = (out.name if isinstance(out, _Symbol) else f"tl.full(s.shape, {_spell(out)}, s.dtype)" for out in outputs)
    return [*lines, f"return {', '.join(spelt)}"]


def _as_triton_function(lines: Sequence[str]) -> triton.JITFunction:
    body = "".join(f"    {line}\n" for line in lines)
    name = f"profile_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
    source = f"def {name}({', '.join(_ARGUMENTS)}):\n{body}"
    # Triton reads a function's source through inspect, which looks here before it looks for a file.
    filename = f"<{name}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    namespace = dict(vars(elementary))
    exec(compile(source, filename, "exec"), namespace)
    return triton.jit(namespace[name])


def _record_call(operation: Callable[..., Any], *operands: Any) -> _Symbol:
    """``elementary`` has each operation under the same name."""
    places = ", ".join(["{}"] * len(operands))
    return _record(f"{operation.__name__}({places})", SLOPES.get(operation), *operands)


for _operation in (*SLOPES, operations.inverse, operations.step):
    _operation.register(_Symbol, partial(_record_call, _operation))
