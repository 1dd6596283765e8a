"""How the loops are compiled, and kept on disk."""

import hashlib
import inspect
import pickle
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

from .. import operations

Array = Any
_CONSTANTS = (int, float, tuple, np.generic, np.ndarray)  # which Numba builds into the code

# Without reference counts, passing arrays between functions is free.
OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
INLINED = {"forceinline": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def register_functions(*functions: Callable[..., Any]) -> str:
    """Let compiled code call these plain functions, and those that they call. Returns a stamp of all their code.

    It reads no source file, since a function from a notebook has none.
    """
    found = list(functions)
    traits: list[Any] = []
    for function in found:  # grows as it goes
        _register(function)
        for code in _code_within(function.__code__):
            traits += [code.co_code, code.co_names, [value for value in code.co_consts if not inspect.iscode(value)]]
        for value in _outer_values(function):
            if not inspect.isfunction(value):
                traits.append(pickle.dumps(value) if isinstance(value, _CONSTANTS) else None)
            elif value.__module__ != operations.__name__ and value not in found:  # those have versions for lanes
                found.append(value)
    return _stamp([repr(traits).encode()])


@cache
def _register(function: Callable[..., Any]) -> None:
    register_jitable(**INLINED)(function)


def _code_within(code: CodeType) -> list[CodeType]:
    return [code, *(inner for value in code.co_consts if inspect.iscode(value) for inner in _code_within(value))]


def _outer_values(function: Callable[..., Any]) -> list[Any]:
    """What the function takes from its module, from its closure and as defaults."""
    names = [name for code in _code_within(function.__code__) for name in code.co_names]
    from_module = [function.__globals__[name] for name in names if name in function.__globals__]
    return [*from_module, *(cell.cell_contents for cell in function.__closure__ or ()), *(function.__defaults__ or ())]


def cached_on_disk(function: Any, *traits: object) -> Callable[..., Any]:
    """``traits`` tell apart the loops that one function makes."""
    from . import elementary  # noqa: F401  # defines the operations of profiles on lanes, and needs this module

    # Numba names its cache files after the function, and notices edits to the function's own file only.
    folder = Path(__file__).parent
    shared = (folder.parent / name for name in ("distances.py", "operations.py", "slopes.py"))
    sources = [*shared, *sorted(folder.glob("*.py"))]
    function.__qualname__ = "_".join(map(str, ("loop", *traits, _stamp(map(Path.read_bytes, sources)))))
    try:
        return numba.njit(function, nogil=True, cache=True, **OPTIONS)
    except RuntimeError:  # no folder is writable
        return numba.njit(function, nogil=True, **OPTIONS)


def _stamp(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:8]
