"""A kernel matrix that is computed only as far as it is needed."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations_with_replacement
from typing import Any

import torch
from linear_operator import LinearOperator
from torch import Tensor

from ..averaging.expressions import Expression, batch_of, on_both
from ..averaging.pieces import Contribution, Piece, add_up, needs_plain_torch
from ..devices import work_factor
from .exact import ByDense, remembered

_BLOCK_ENTRIES = 1 << 21
_KEPT_ENTRIES = 1 << 26  # a Gram matrix up to this size is kept between products
_ALL = slice(None)


class KernelOperator(ByDense):
    """``expression`` between two sets of points.

    The kernel's parameters are tensor arguments, so gradients survive linear_operator's constant rebuilding.
    """

    def __init__(self, x1: Tensor, x2: Tensor, *tensors: Tensor, expression: Expression) -> None:
        self.expression = expression.bind(tensors)
        LinearOperator.__init__(self, x1, x2, *tensors, expression=self.expression)
        self.x1, self.x2 = x1, x2
        outputs = self.expression.outputs
        self._shape = batch_of(self.expression, x1, x2) + (x1.shape[-2] * outputs, x2.shape[-2] * outputs)

    @classmethod
    def of(cls, expression: Expression, x1: Tensor, x2: Tensor) -> "KernelOperator":
        return cls(x1, x2, *expression.tensors, expression=expression)

    @remembered
    def to_dense(self) -> Tensor:
        x1, x2 = self._inputs()
        self.check_size()
        if not self.numel():  # on which some base kernels fail
            return x1.new_zeros(self.shape)
        return self.expression.dense(x1, x2).expand(self.shape)

    def check_size(self) -> None:
        x1, x2 = self._inputs()
        entries = self.batch_shape.numel() * x1.shape[-2] * x2.shape[-2]
        self.expression.check_size((entries + 1) // 2 if x2 is x1 else entries, self.device)

    def matmul(self, other: Any) -> Any:
        # linear_operator's own product has no second derivative.
        return self._matmul(other) if isinstance(other, Tensor) else super().matmul(other)

    def mul(self, other: Any) -> LinearOperator:
        # linear_operator goes dense for factors with a wider batch than ours, as a ScaleKernel may have.
        if isinstance(other, Tensor) and other.shape[-2:] == (1, 1):
            return self._mul_constant(other[..., 0, 0])
        return super().mul(other)

    def row_blocks(self, rows: int | None = None) -> list[slice]:
        """Runs of about this many rows, and by default of as many as are small enough to hold."""
        outputs = self.expression.outputs
        rows = self._block_entries // max(1, self.batch_shape.numel() * self.shape[-1]) if rows is None else rows
        step = outputs * max(1, rows // outputs)
        return [slice(start, start + step) for start in range(0, self.shape[-2], step)]

    def _matmul(self, rhs: Tensor) -> Tensor:
        x1, x2 = self._inputs()
        if self.numel() <= (_KEPT_ENTRIES if x2 is x1 else self._block_entries):
            return self.to_dense() @ rhs
        if rhs.dim() == 1:
            return self._matmul(rhs[:, None])[..., 0]
        self.check_size()
        one_vector = rhs.shape == (self.shape[-1], 1) and rhs.dtype == self.dtype and not self.batch_shape
        if one_vector and (product := self.expression.product(x1, x2, rhs[:, 0])) is not None:
            return product[:, None]
        gram = x2 is x1 and self.expression.is_symmetric

        def block(rows: slice, columns: slice, rhs: Tensor, *arguments: Tensor) -> list[Contribution]:
            values = KernelOperator(*arguments, expression=self.expression)[..., rows, columns].to_dense()
            mirrored = [(0, (..., columns, _ALL), values.mT @ rhs[..., rows, :])] if gram and rows != columns else []
            return [(0, (..., rows, _ALL), values @ rhs[..., columns, :]), *mirrored]

        def blocks() -> Iterator[Piece]:
            if not gram:
                return (partial(block, rows, _ALL) for rows in self.row_blocks())
            runs = self.row_blocks(math.isqrt(self._block_entries // self.batch_shape.numel()))
            return (partial(block, *pair) for pair in combinations_with_replacement(runs, 2))

        batch = torch.broadcast_shapes(self.batch_shape, rhs.shape[:-2])
        return add_up(blocks, (*batch, self.shape[-2], rhs.shape[-1]), rhs, *self._args)

    @property
    def _block_entries(self) -> int:
        return _BLOCK_ENTRIES * work_factor(self.device)

    def _size(self) -> torch.Size:
        return self._shape

    def _diagonal(self) -> Tensor:
        self.expression.check_size(self.batch_shape.numel() * self.x1.shape[-2], self.device)
        if not self.numel():
            return self.x1.new_zeros(self.shape[:-1])
        return self.expression.diagonal(*self._inputs()).expand(self.shape[:-1]).contiguous()

    def _transpose_nonbatch(self) -> LinearOperator:
        return self if self.x2 is self.x1 else self.of(self.expression, self.x2, self.x1)

    def _mul_constant(self, other: Tensor) -> LinearOperator:
        return self.of(self.expression.scaled(other.to(self.dtype)[..., None, None]), self.x1, self.x2)

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        rows, columns = self._points(row_index, self.shape[-2]), self._points(col_index, self.shape[-1])
        if rows is None or columns is None:
            return super()._getitem(row_index, col_index, *batch_indices)
        x1 = self.x1[..., rows, :]
        same = self.x2 is self.x1 and isinstance(rows, slice) and isinstance(columns, slice) and rows == columns
        block = self.of(self.expression, x1, x1 if same else self.x2[..., columns, :])
        if all(isinstance(index, slice) and index == _ALL for index in batch_indices):
            return block
        if self.expression.batch_shape:
            return ByDense._getitem(block, _ALL, _ALL, *batch_indices)
        return block._with_inputs(lambda x: x[batch_indices])

    def _get_indices(self, row_index: Any, col_index: Any, *batch_indices: Any) -> Tensor:
        if self.expression.batch_shape or self.expression.outputs > 1:
            return super()._get_indices(row_index, col_index, *batch_indices)
        rows, columns, *batch = torch.broadcast_tensors(row_index, col_index, *batch_indices)
        x1, x2 = (
            x.expand(*self.batch_shape, -1, -1)[(*batch, index)].reshape(-1, x.shape[-1])
            for x, index in ((self.x1, rows), (self.x2, columns))
        )
        return self.of(self.expression, x1, x2).diagonal().reshape(rows.shape)

    def _expand_batch(self, batch_shape: torch.Size) -> LinearOperator:
        return self._with_inputs(lambda x: x.expand(*batch_shape, -1, -1))

    def _points(self, index: Any, length: int) -> Any:
        """The points behind some rows, or None if the rows take only part of a point's outputs."""
        outputs = self.expression.outputs
        if outputs == 1:
            return index
        if not isinstance(index, slice):
            return None
        start, stop, step = index.indices(length)
        whole = step == 1 and start % outputs == stop % outputs == 0
        return slice(start // outputs, stop // outputs) if whole else None

    def _with_inputs(self, change: Callable[[Tensor], Tensor]) -> "KernelOperator":
        inputs = on_both(lambda x: change(x.expand(*self.batch_shape, -1, -1)), self.x1, self.x2)
        return self.of(self.expression, *inputs)

    def _inputs(self) -> tuple[Tensor, Tensor]:
        """The inputs, as one tensor if they are equal and no gradient has to tell them apart."""
        x1, x2 = self.x1, self.x2
        if x2 is x1 or x1.requires_grad or x2.requires_grad or x1.is_meta or needs_plain_torch():
            return x1, x2
        return x1, x1 if torch.equal(x1, x2) else x2
