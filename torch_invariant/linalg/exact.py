"""Operators that solve by Cholesky at every size, and stay so under sums and products."""

from collections.abc import Callable
from functools import reduce, wraps
from typing import Any, TypeVar

import torch
from linear_operator import LinearOperator, to_dense
from linear_operator.operators import (
    DiagLinearOperator,
    SumLinearOperator,
    TriangularLinearOperator,
    ZeroLinearOperator,
)
from torch import Tensor

from .cholesky import Cholesky, inv_quad_logdet
from .memory import check_memory

Value = TypeVar("Value")


def remembered(method: Callable[[Any], Value]) -> Callable[[Any], Value]:
    """Cache a result for each gradient mode: one made under ``no_grad`` must not silently serve a gradient."""

    @wraps(method)
    def cached(self: Any) -> Value:
        key = f"_{method.__name__}_{torch.is_grad_enabled()}_{torch.is_inference_mode_enabled()}"
        if key not in vars(self):
            vars(self)[key] = method(self)
        return vars(self)[key]

    return cached


class ExactSolves(LinearOperator):
    """Never turns to conjugate gradients or Lanczos, nor does a sum or product in which it comes first."""

    MATRICES_TO_SOLVE = 3  # the matrix, its factor and one to spare

    @remembered
    def solver(self) -> Cholesky:
        return Cholesky.of(*self._checked_parts(matrices=self.MATRICES_TO_SOLVE))

    def solve(self, right_tensor: Tensor, left_tensor: Tensor | None = None) -> Tensor:
        vector = right_tensor.dim() == 1
        solution = self.solver().solve(right_tensor[:, None] if vector else right_tensor)
        solution = solution if left_tensor is None else left_tensor @ solution
        return solution[..., 0] if vector else solution

    def inv_quad_logdet(
        self, inv_quad_rhs: Tensor | None = None, logdet: bool = False, reduce_inv_quad: bool = True
    ) -> tuple[Tensor | None, Tensor | None]:
        matrix, diagonal = self._checked_parts()
        right = matrix[..., :0].detach() if inv_quad_rhs is None else inv_quad_rhs
        quad, determinant = inv_quad_logdet(matrix, diagonal, right[:, None] if right.dim() == 1 else right)
        quad = quad.sum(-1) if reduce_inv_quad else quad
        return None if inv_quad_rhs is None else quad, determinant if logdet else None

    def inv_quad(self, inv_quad_rhs: Tensor, reduce_inv_quad: bool = True) -> Tensor | None:
        return self.inv_quad_logdet(inv_quad_rhs, reduce_inv_quad=reduce_inv_quad)[0]

    def diagonalization(self, method: str | None = None) -> Any:
        return super().diagonalization(method or "symeig")

    def add_diagonal(self, diag: Tensor) -> LinearOperator:
        return ExactSum(*super().add_diagonal(diag).linear_ops)

    def add_low_rank(self, low_rank_mat: Tensor, *_: Any, **__: Any) -> LinearOperator:
        return self + low_rank_mat @ low_rank_mat.mT

    def __add__(self, other: Any) -> LinearOperator:
        if isinstance(other, Tensor):
            other = ExactDense(other.expand(torch.broadcast_shapes(other.shape, self.matrix_shape)))
        if isinstance(other, ZeroLinearOperator) or not isinstance(other, LinearOperator):
            return super().__add__(other)
        return ExactSum(*(self.linear_ops if isinstance(self, ExactSum) else [self]), other)

    def __getitem__(self, index: Any) -> Any:
        # linear_operator takes row or column -1 for the empty slice -1:0.
        items = list(index) if isinstance(index, tuple) else [index]
        ellipsis = next((place for place, item in enumerate(items) if item is ...), len(items))
        for place, item in enumerate(items):
            if isinstance(item, int) and item == -1:
                items[place] = self.shape[place if place < ellipsis else place - len(items)] - 1
        return LinearOperator.__getitem__(self, tuple(items))

    def _mul_matrix(self, other: LinearOperator) -> LinearOperator:
        return ExactDense(self.to_dense() * to_dense(other))

    def _solve(self, rhs: Tensor, preconditioner: Any = None, num_tridiag: int = 0) -> Any:
        return super()._solve(rhs, preconditioner, num_tridiag) if num_tridiag else self.solve(rhs)

    def _cholesky(self, upper: bool = False) -> LinearOperator:
        factor = self.solver().factor
        return TriangularLinearOperator(factor.mT if upper else factor, upper=upper)

    def _choose_root_method(self) -> str:
        return "cholesky"

    def _parts(self) -> tuple[Tensor, Tensor]:
        """A matrix and a diagonal whose sum is this operator. Keeping them apart saves copies of the matrix."""
        matrix = self.to_dense()
        return matrix, matrix.new_zeros(matrix.shape[:-1])

    def _checked_parts(self, **held: Any) -> tuple[Tensor, Tensor]:
        if not self.is_square:
            raise RuntimeError(f"Only a square operator can be factored; found shape {tuple(self.shape)}.")
        check_memory(self.shape, self.dtype, self.device, **held)
        return self._parts()


class ExactSum(ExactSolves, SumLinearOperator):
    """A sum of operators, such as a kernel matrix and the noise."""

    def evaluate_kernel(self) -> LinearOperator:
        return self

    def to_dense(self) -> Tensor:
        matrix, diagonal = self._parts()
        return matrix + diagonal.diag_embed() if self.is_square else matrix

    def _parts(self) -> tuple[Tensor, Tensor]:
        diagonals = [part.diagonal() for part in self.linear_ops if isinstance(part, DiagLinearOperator)]
        matrices = [part.to_dense() for part in self.linear_ops if not isinstance(part, DiagLinearOperator)]
        matrix = reduce(torch.add, matrices) if matrices else diagonals[0].new_zeros(self.shape)
        return matrix, reduce(torch.add, diagonals) if diagonals else matrix.new_zeros(matrix.shape[:-1])

    @remembered
    def _size(self) -> torch.Size:
        return self.linear_ops[0].shape

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        return ExactSum(*super()._getitem(row_index, col_index, *batch_indices).linear_ops)


class ByDense(ExactSolves):
    """An operator that answers from ``to_dense`` whatever it has no lazier way to answer."""

    def evaluate_kernel(self) -> LinearOperator:
        return self

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.to_dense() @ rhs

    def _diagonal(self) -> Tensor:
        return self.to_dense().diagonal(dim1=-2, dim2=-1)

    def _transpose_nonbatch(self) -> LinearOperator:
        return ExactDense(self.to_dense().mT)

    def _mul_constant(self, other: Tensor) -> LinearOperator:
        return ExactDense(self.to_dense() * other[..., None, None])

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        return ExactDense(self.to_dense()[(*batch_indices, row_index, col_index)])

    def _get_indices(self, row_index: Any, col_index: Any, *batch_indices: Any) -> Tensor:
        return self.to_dense()[(*batch_indices, row_index, col_index)]

    def _expand_batch(self, batch_shape: torch.Size) -> LinearOperator:
        return ExactDense(self.to_dense().expand(*batch_shape, -1, -1))

    def _permute_batch(self, *dims: int) -> LinearOperator:
        return ExactDense(self.to_dense().permute(*dims, -2, -1))

    def _unsqueeze_batch(self, dim: int) -> LinearOperator:
        return ExactDense(self.to_dense().unsqueeze(dim))

    def _sum_batch(self, dim: int) -> LinearOperator:
        return ExactDense(self.to_dense().sum(dim))

    def _prod_batch(self, dim: int) -> LinearOperator:
        return ExactDense(self.to_dense().prod(dim))


class ExactDense(ByDense):
    def __init__(self, matrix: Tensor) -> None:
        super().__init__(matrix)
        self.matrix = matrix

    def to_dense(self) -> Tensor:
        return self.matrix

    def _size(self) -> torch.Size:
        return self.matrix.shape


def as_exact(covariance: LinearOperator) -> ExactSolves:
    """Any covariance, with our solves."""
    evaluated = covariance.evaluate_kernel()
    return evaluated if isinstance(evaluated, ExactSolves) else ExactSum(evaluated)
