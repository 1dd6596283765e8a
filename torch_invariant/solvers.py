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
    """Exact to a tolerance, with no n × n matrix.

    Args:
        tolerance: on the residual, relative to the targets. A solve that misses it raises ``ConvergenceError``.
        variance_tolerance: a bound on the relative error of each predicted variance.
        rank: of the preconditioner. By default a quarter of the points, within 2 GB, or 8 GB on a GPU.
        seed: for the preconditioner's pivots.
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
    """An approximation: the best function among the kernels at some of the points, in one pass over the data.

    Args:
        centers: how many points, at most. No two share an orbit.
        distributed: each rank of ``torch.distributed`` passes its own rows to ``fit``, and all get the same model.
        seed: for the choice of the points.
    """

    centers: int = 2000
    distributed: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        _check_counts(self, centers=1, seed=0)


@dataclass(frozen=True)
class SolveResult:
    """How a solve went."""

    method: str
    iterations: int | None = None
    residual: float | None = None
    """Relative to the targets, and the largest over them. Both are given for conjugate gradients only."""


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
