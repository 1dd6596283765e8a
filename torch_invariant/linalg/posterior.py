"""A posterior covariance that costs nothing until it is read."""

import torch
from linear_operator import LinearOperator
from torch import Tensor

from ..averaging.expressions import broadcast
from .choice import Solver
from .cholesky import Cholesky, unexplained
from .exact import ByDense, remembered
from .iterative import Iteration
from .kernel_operator import KernelOperator


class PosteriorCovariance(ByDense):
    """``prior - cross A⁻¹ crossᵀ``, given the Cholesky ``factor`` of ``A`` or else an ``iteration`` that solves it."""

    def __init__(
        self, prior: LinearOperator, cross: LinearOperator, factor: Tensor, iteration: Iteration | None = None
    ) -> None:
        super().__init__(prior, cross, factor, iteration=iteration)
        self.prior, self.cross, self.factor = prior, cross, factor
        self._solver = iteration or Cholesky(factor)

    @classmethod
    def of(cls, prior: LinearOperator, cross: LinearOperator, solver: Solver) -> "PosteriorCovariance":
        if isinstance(solver, Cholesky):
            return cls(prior, cross, solver.factor)  # as an argument, which keeps its gradient
        return cls(prior, cross, torch.empty(0, 0, dtype=prior.dtype, device=prior.device), solver)

    @remembered
    def to_dense(self) -> Tensor:
        return self.prior.to_dense() - self._solver.explained(self.cross.to_dense().mT)

    @remembered
    def _diagonal(self) -> Tensor:
        prior, step = self.prior.diagonal(), max(1, self._solver.run_length // max(1, self.cross.batch_shape.numel()))
        if not isinstance(self.cross, KernelOperator) or self.shape[-1] <= step:
            return unexplained(prior, self._solver.explained(self.cross.to_dense().mT, prior))
        runs = self.cross.row_blocks(step)
        explained = [self._solver.explained(self.cross[..., rows, :].to_dense().mT, prior[..., rows]) for rows in runs]
        return unexplained(prior, torch.cat(explained, dim=-1))

    def _size(self) -> torch.Size:
        return (
            broadcast(self.prior.batch_shape, self.cross.batch_shape, self.factor.shape[:-2]) + self.prior.matrix_shape
        )

    def _transpose_nonbatch(self) -> LinearOperator:
        return self
