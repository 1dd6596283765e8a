"""The settings of the solvers, for ``solver=``. Their names alone give the defaults."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

from .groups.columns import is_count

__all__ = ["ConjugateGradients", "ConvergenceError", "Nystrom", "SolveResult"]


def _check_counts(settings: object, **least: int) -> None:
    for name, floor in least.items():
        if not is_count(value := getattr(settings, name), floor):
            raise ValueError(f"{name} must be a whole number from {floor}; found {value!r}.")


@dataclass(frozen=True)
class ConjugateGradients:
    """Settings for preconditioned conjugate gradients, which are exact to a tolerance and store no n × n matrix.

    Pass them as ``solver=``. The name ``"cg"`` gives the defaults.

    Args:
        tolerance: the largest norm of the residual, relative to that of the targets. A solve that misses it raises
            ``ConvergenceError``.
        variance_tolerance: a bound on the relative error of each predicted variance.
        max_iterations: the most iterations that one solve may take.
        rank: the rank of the preconditioner. By default it is a quarter of the number of points, as long as that fits
            in 2 GB, or in 8 GB on a GPU.
        seed: for the preconditioner's pivots.

    >>> from torch_invariant import KernelRidge
    >>> model = KernelRidge(alpha=0.1, solver=ConjugateGradients(tolerance=1e-6))
    >>> result = model.fit([[0], [1], [2], [3]], [0, 1, 4, 9]).solve_result_
    >>> result.method, result.residual <= 1e-6
    ('cg', True)
    """

    tolerance: float = 1e-8
    variance_tolerance: float = 1e-3
    max_iterations: int = 1000
    rank: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("tolerance", "variance_tolerance"):
            if not isinstance(value := getattr(self, name), Real) or not 0 < float(value) < 1:
                raise ValueError(f"{name} must be a number between 0 and 1; found {value!r}.")
        _check_counts(self, max_iterations=1, seed=0, **({} if self.rank is None else {"rank": 1}))


@dataclass(frozen=True)
class Nystrom:
    """Settings for the Nyström approximation, which takes one pass over the data.

    It finds the best linear combination of the kernels centred at some of the training points. Pass the settings as
    ``solver=``. The name ``"nystrom"`` gives the defaults.

    Args:
        centers: the largest number of centres. No two centres share an orbit.
        distributed: each rank of ``torch.distributed`` passes its own rows to ``fit``, and all get the same model.
        seed: for the choice of the centres.

    >>> from torch_invariant import KernelRidge
    >>> model = KernelRidge(solver=Nystrom(centers=2)).fit([[0], [1], [2], [3]], [0, 1, 4, 9])
    >>> model.dual_coef_.shape
    (2,)
    """

    centers: int = 2000
    distributed: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        _check_counts(self, centers=1, seed=0)


@dataclass(frozen=True)
class SolveResult:
    """How the linear system for the training targets was solved.

    Attributes:
        method: "cholesky", "cg" or "nystrom".
        iterations: the number of iterations of conjugate gradients. It is None for the other methods.
        residual: the norm of the residual of conjugate gradients, relative to that of the targets. With several targets
            it is the largest of these. It is None for the other methods.
    """

    method: str
    iterations: int | None = None
    residual: float | None = None


class ConvergenceError(RuntimeError):
    """An iterative solve did not meet its tolerance."""


Exact = Literal["auto", "cholesky"] | ConjugateGradients
_NAMED: dict[str, Any] = {"auto": "auto", "cholesky": "cholesky", "cg": ConjugateGradients(), "nystrom": Nystrom()}


def read_solver(solver: Any) -> Exact | Nystrom:
    if isinstance(solver, ConjugateGradients | Nystrom):
        return solver
    if not isinstance(solver, str) or solver not in _NAMED:
        raise ValueError(
            f"solver must be one of {list(_NAMED)}, or come from torch_invariant.solvers; found {solver!r}."
        )
    return _NAMED[solver]
