"""Preconditioned conjugate gradients, which need only products with the matrix."""

from collections.abc import Callable
from functools import reduce
from operator import add

import torch
from linear_operator import LinearOperator
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from ..devices import from_float64, in_float64
from ..progress import progress_bar
from ..solvers import ConjugateGradients, ConvergenceError, SolveResult
from .cholesky import Cholesky, gram_of
from .kernel_operator import KernelOperator
from .memory import available_bytes
from .pivoting import pivoted_factor

_PRECONDITIONER_BYTES = 2e9
_GPU_PRECONDITIONER_BYTES = 8e9
_RUN_ENTRIES = 1 << 24  # of the right-hand sides that are solved together

# From the solutions, residuals, and squared residuals in the preconditioner's norm: which columns are done.
Settled = Callable[[Tensor, Tensor, Tensor], Tensor]


def can_iterate(matrix: LinearOperator) -> bool:
    parts = getattr(matrix, "linear_ops", [matrix])
    return not matrix.batch_shape and all(
        isinstance(part, DiagLinearOperator) or (isinstance(part, KernelOperator) and part.expression.outputs == 1)
        for part in parts
    )


class Iteration:
    """Solves with kernel matrices plus noise, in float64. Gradients reach the right-hand side of ``explained`` only."""

    @torch.no_grad()
    def __init__(self, matrix: LinearOperator, settings: ConjugateGradients) -> None:
        if not can_iterate(matrix):
            raise ValueError("Conjugate gradients need a kernel with one output and no batch. Use solver='cholesky'.")
        parts = [in_float64(part.detach()) for part in getattr(matrix, "linear_ops", [matrix])]
        self.kernel = reduce(add, (part for part in parts if isinstance(part, KernelOperator)))
        variances, size = self.kernel.diagonal(), matrix.shape[-1]
        self.noise = sum((p.diagonal() for p in parts if isinstance(p, DiagLinearOperator)), 0 * variances)[:, None]
        self.settings, self.result = settings, SolveResult("cg")

        most_bytes = _PRECONDITIONER_BYTES if variances.is_cpu else _GPU_PRECONDITIONER_BYTES
        budget = min(most_bytes, available_bytes(variances.device) / 3)
        rank = settings.rank or max(1, min(max(size // 4, 500), int(budget / 8 / size)))
        self.factor = pivoted_factor(self.kernel, rank, settings.seed, enough=self.noise.min().item())[0]
        # With less noise than this, Woodbury's formula would lose every digit.
        self.shift = self.noise.clamp_min(1e-12 * variances.sum() + torch.finfo(torch.float64).tiny ** 0.5)
        self.factor /= self.shift.T.sqrt()
        self.inner = Cholesky.of(gram_of(self.factor.T), variances.new_ones(()))

    @property
    def run_length(self) -> int:
        return max(1, _RUN_ENTRIES // len(self.noise))

    @torch.no_grad()
    def solve(self, right: Tensor) -> Tensor:
        wide = in_float64(right)
        solution, residual, steps = self._iterate(wide, self._small_beside(wide))
        relative = (residual.norm(dim=0) / wide.norm(dim=0)).nan_to_num(0).max().item()
        self.result = SolveResult("cg", steps, relative)
        return from_float64(solution, like=right)

    def explained(self, cross: Tensor, prior: Tensor | None = None) -> Tensor:
        """``crossᵀ A⁻¹ cross``. Given the ``prior`` variances, only its diagonal."""
        columns = cross.movedim(-2, 0)
        wide = in_float64(columns.detach().flatten(1))
        small = self._small_beside(wide)
        variances = None if prior is None else in_float64(prior.detach()).expand(columns.shape[1:]).flatten()

        def settled(solution: Tensor, residual: Tensor, energy: Tensor) -> Tensor:
            if variances is None:
                return small(solution, residual, energy)
            # The preconditioner is below the matrix, so the energy bounds the error of this estimate.
            left = variances - (solution * (wide + residual)).sum(0)
            sure = energy * (self.shift / self.noise).max() <= self.settings.variance_tolerance * left
            return sure | small(solution, residual, energy)

        u, r = (part.view(columns.shape).movedim(0, -2) for part in self._iterate(wide, settled)[:2])
        # 2cᵀu - uᵀAu is exact to second order in the error of u, and so is its derivative at first.
        c = in_float64(cross)
        product = c.detach() - r
        whole = (u * (2 * c - product)).sum(-2) if prior is not None else c.mT @ u + u.mT @ (c - product)
        return from_float64(whole, like=cross)

    def _small_beside(self, right: Tensor) -> Settled:
        limit = self.settings.tolerance * right.norm(dim=0)
        return lambda solution, residual, energy: residual.norm(dim=0) <= limit

    @torch.no_grad()
    def _iterate(self, right: Tensor, settled: Settled) -> tuple[Tensor, Tensor, int]:
        if not right.isfinite().all():
            raise ValueError("The targets or the new points hold NaN or infinity. Drop those rows or fill them in.")
        solution, residual, direction = torch.zeros_like(right), right.clone(), torch.zeros_like(right)
        previous, steps, is_true = torch.full_like(right[0], torch.inf), 0, True
        with progress_bar("Solving", "steps") as bar:
            while True:
                guess = self._precondition(residual)
                energy = (residual * guess).sum(0)
                done = settled(solution, residual, energy)
                if done.all() and is_true:
                    return solution, residual, steps
                relative = (residual.norm(dim=0) / right.norm(dim=0))[~done]
                if steps >= self.settings.max_iterations or relative.isnan().any():
                    raise self._failure(steps, (right - self._multiply(solution)).norm() / right.norm())
                if done.all():  # the updated residual drifts, so only the true one counts
                    residual, is_true = right - self._multiply(solution), True
                    previous.fill_(torch.inf)
                    continue
                direction = torch.where(done, 0, guess + direction * (energy / previous))
                moved = self._multiply(direction)
                length = torch.where(done, 0, energy / (direction * moved).sum(0))
                solution.addcmul_(direction, length)
                residual.addcmul_(moved, -length)
                previous, steps, is_true = energy, steps + 1, False
                bar.set_postfix(residual=f"{relative.max().item():.1e}", refresh=False)
                bar.update()

    def _multiply(self, vectors: Tensor) -> Tensor:
        return (self.kernel @ vectors).addcmul_(self.noise, vectors)

    def _precondition(self, residual: Tensor) -> Tensor:
        scaled = residual / self.shift.sqrt()
        return (scaled - self.factor.T @ self.inner.solve(self.factor @ scaled)) / self.shift.sqrt()

    def _failure(self, steps: int, residual: Tensor) -> ConvergenceError:
        return ConvergenceError(
            f"Conjugate gradients left a relative residual of {residual.item():.1e} after {steps} steps, above the "
            f"tolerance of {self.settings.tolerance:g}. Raise the noise or the ridge, give ConjugateGradients a larger "
            "rank, max_iterations or tolerance, or use solver='nystrom'."
        )
