"""Which exact solver a matrix gets."""

from ..solvers import ConjugateGradients, Exact
from .cholesky import Cholesky
from .exact import ExactSolves
from .iterative import Iteration, can_iterate
from .memory import fits

Solver = Cholesky | Iteration


def prepare(matrix: ExactSolves, choice: Exact = "auto") -> Solver:
    """By default Cholesky while that fits in memory, and conjugate gradients beyond."""
    if choice == "auto" and can_iterate(matrix):
        too_large = not fits(matrix.MATRICES_TO_SOLVE * matrix.numel() * matrix.dtype.itemsize, matrix.device)
        choice = ConjugateGradients() if too_large else choice
    return Iteration(matrix, choice) if isinstance(choice, ConjugateGradients) else matrix.solver()
