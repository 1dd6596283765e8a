"""SciPy's L-BFGS-B, kept from competing with torch for the cores."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np
from scipy import optimize
from threadpoolctl import ThreadpoolController

LEAST_GAIN = 1e-7
_LOCK = threading.Lock()


def minimize(
    function: Callable[[np.ndarray], tuple[float, np.ndarray]], start: np.ndarray, limits: np.ndarray, iterations: int
) -> optimize.OptimizeResult:
    """Minimise a function that returns its gradient too, between ``limits`` of shape (2, size)."""
    options = {"maxiter": iterations, "maxcor": 30, "maxls": 10, "ftol": LEAST_GAIN}
    with ExitStack() as in_scipy:

        def evaluate(position: np.ndarray) -> tuple[float, np.ndarray]:
            in_scipy.close()
            result = function(position)
            in_scipy.enter_context(_one_blas_thread())
            return result

        return optimize.minimize(evaluate, start, jac=True, method="L-BFGS-B", bounds=limits.T, options=options)


@contextmanager
def _one_blas_thread() -> Iterator[None]:
    """Each tiny solve of SciPy's wakes OpenBLAS's threads, which then spin and halve the speed of a fit.

    The limit holds only for the microseconds between two evaluations. The lock makes sure that it is undone.
    """
    with _LOCK, _blas().limit(limits=1):
        yield


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(internal_api="openblas")
