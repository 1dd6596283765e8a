"""A posterior covariance that costs nothing until it is read."""

import torch
from linear_operator import LinearOperator
from torch import Tensor

from ..averaging.expressions import broadcast
from .cholesky import Cholesky
from .exact import ByDense, remembered
from .kernel_operator import KernelOperator


class PosteriorCovariance(ByDense):
    """``prior - cross A⁻¹ crossᵀ``, where ``factor`` is the Cholesky factor of ``A``."""

    def __init__(self, prior: LinearOperator, cross: LinearOperator, factor: Tensor) -> None:
        super().__init__(prior, cross, factor)
        self.prior, self.cross, self.factor = prior, cross, factor

    @remembered
    def to_dense(self) -> Tensor:
        explained = self._whitened(self.cross)
        return self.prior.to_dense() - explained.mT @ explained

    @remembered
    def _diagonal(self) -> Tensor:
        runs = self.cross.row_blocks() if isinstance(self.cross, KernelOperator) else []
        blocks = (self.cross[..., rows, :] for rows in runs) if len(runs) > 1 else [self.cross]
        explained = torch.cat([self._whitened(block).square().sum(-2) for block in blocks], dim=-1)
        return (self.prior.diagonal() - explained).clamp_min(0)

    def _whitened(self, cross: LinearOperator) -> Tensor:
        return Cholesky(self.factor).whiten(cross.to_dense().mT)

    def _size(self) -> torch.Size:
        return (
            broadcast(self.prior.batch_shape, self.cross.batch_shape, self.factor.shape[:-2]) + self.prior.matrix_shape
        )

    def _transpose_nonbatch(self) -> LinearOperator:
        return self
