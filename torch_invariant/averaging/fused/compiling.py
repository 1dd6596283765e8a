"""How the loops are compiled, and kept on disk."""

import hashlib
import inspect
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.extending import register_jitable

Array = Any

# Without reference counts, passing arrays between functions is free.
OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
INLINED = {"forceinline": True, "error_model": "numpy", "no_cfunc_wrapper": True}


@cache
def register_module(name: str) -> str:
    """Let compiled code call the functions of a module that knows nothing of Numba. Returns a stamp of its source."""
    module = sys.modules[name]
    for _, function in inspect.getmembers(module, inspect.isfunction):
        if function.__module__ == name:
            register_jitable(**INLINED)(function)
    return _stamp([Path(str(module.__file__))])


def cached_on_disk(function: Any, *traits: object) -> Callable[..., Any]:
    """``traits`` tell apart the loops that one function makes."""
    from . import elementary  # noqa: F401  # defines the operations of profiles on lanes, and needs this module

    # Numba names its cache files after the function, and notices edits to the function's own file only.
    folder = Path(__file__).parent
    shared = (folder.parent / name for name in ("distances.py", "operations.py", "slopes.py"))
    sources = [*shared, *sorted(folder.glob("*.py"))]
    function.__qualname__ = "_".join(map(str, ("loop", *traits, _stamp(sources))))
    try:
        return numba.njit(function, nogil=True, cache=True, **OPTIONS)
    except RuntimeError:  # no folder is writable
        return numba.njit(function, nogil=True, **OPTIONS)


def _stamp(sources: list[Path]) -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:8]
