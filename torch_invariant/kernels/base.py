"""What all our kernels share: input checks, and the way from an expression to an operator."""

from abc import abstractmethod
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ..averaging.expressions import Expression, Scaled, on_both, select
from ..averaging.methods import unaveraged
from ..devices import has_float64
from .prediction import ExactPrediction, KernelMatrix

_RAW_ZERO = -800.0  # its softplus is exactly 0, and unlike minus infinity it survives arithmetic


class Hyperparameter:
    """A positive hyperparameter, which reads and sets as GPyTorch's own do."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.raw = name, f"raw_{name}"

    def __get__(self, kernel: Any, owner: type) -> Any:
        if kernel is None:
            return self
        return kernel.constraint_for_parameter_name(self.raw).transform(getattr(kernel, self.raw))

    def __set__(self, kernel: Any, value: Any) -> None:
        parameter = getattr(kernel, self.raw)
        precision = torch.float64 if has_float64(parameter.device) else torch.float32
        values = torch.as_tensor(value, dtype=precision, device=parameter.device)
        if not (values.isfinite() & (values >= 0)).all():
            raise ValueError(f"{self.name} must be a finite number from 0; found {value!r}.")
        raw = kernel.constraint_for_parameter_name(self.raw).inverse_transform(values).clamp_min(_RAW_ZERO)
        kernel.initialize(**{self.raw: raw.to(parameter)})


class ExpressionKernel(Kernel):
    """A kernel that is evaluated as an expression, and solved exactly."""

    def __init__(self, **kwargs: Any) -> None:
        lengthscale = {"ard_num_dims", "lengthscale_prior", "lengthscale_constraint"} if self.has_lengthscale else ()
        if unknown := kwargs.keys() - {"active_dims", "batch_shape", *lengthscale}:
            remedy = " Give those to the base kernel." if isinstance(self, WrappingKernel) else ""
            raise TypeError(f"{type(self).__name__} takes no {sorted(unknown)}.{remedy}")
        super().__init__(**kwargs)

    @abstractmethod
    def expression(self, x: Tensor, **params: Any) -> Expression:
        """This kernel at its present parameters, for inputs like ``x`` (after ``active_dims``)."""

    def __call__(self, x1: Any, x2: Any = None, diag: bool = False, **params: Any) -> Any:
        """Evaluate the kernel between two sets of points.

        Args:
            x1: shape (..., n, d), as a tensor, an array or a list. A vector counts as one column.
            x2: shape (..., m, d). By default it is ``x1``.
            diag: compute only the diagonal, for inputs with equally many rows.
            **params: passed on to the base kernel, if there is one. ``last_dim_is_batch=True`` is refused.

        Returns:
            A lazy ``LinearOperator`` of shape (..., n, m), whose ``to_dense()`` gives the matrix. With ``diag``, a
            tensor of shape (..., n). A kernel with several outputs has that many rows and columns for each point.
        """
        return self._evaluate(*self._read(x1, x2), diag, **params)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Any:
        try:
            return self._evaluate(*read_inputs(x1, x2, self), diag, **params)
        except Exception as error:
            if diag:
                raise
            # Raising inside GPyTorch's lazy evaluation would erase the calling kernel's active_dims.
            ones, outputs = x1.new_ones(*self.batch_shape, 1, 1), self.num_outputs_per_input(x1, x2)
            return KernelMatrix.of(_Refused(error, ones, outputs), x1, x2)

    def batched(self, expression: Expression, x: Tensor) -> Expression:
        """The expression, repeated over this kernel's own ``batch_shape``."""
        return Scaled(x.new_ones(*self._batch_shape, 1, 1), expression) if self._batch_shape else expression

    def prediction_strategy(self, *arguments: Any) -> ExactPrediction:
        return ExactPrediction(*arguments)

    def __getitem__(self, index: Any) -> Kernel:
        return self._rebatched(lambda members: members[index]) if self.batch_shape else self

    def expand_batch(self, *sizes: Any) -> Kernel:
        return self._rebatched(lambda members: members.expand(*sizes))

    def _apply(self, fn: Callable[[Tensor], Tensor], *arguments: Any, **options: Any) -> Kernel:
        """Our own parameters start in float64 without the user's asking, which must not keep them off any device."""
        if not has_float64(fn(torch.empty(0, dtype=torch.float32, device="cpu")).device):
            for parameter in self.parameters(recurse=False):
                if parameter.dtype == torch.float64:
                    parameter.data, parameter.grad = parameter.data.float(), None
        return super()._apply(fn, *arguments, **options)

    def _rebatched(self, choose: Callable[[Tensor], Tensor]) -> Kernel:
        """A copy with chosen members of the batch. GPyTorch's own way treats ``active_dims`` as a batch of values."""
        whole, copy = self.batch_shape, deepcopy(self)
        members = choose(torch.arange(whole.numel(), device="cpu").reshape(whole))
        for kernel, dims in [(part, len(part.batch_shape)) for part in copy.modules() if isinstance(part, Kernel)]:
            if not dims and members.dim() <= len(whole):  # shared by the batch, and can stay so
                continue
            for name, values in (*kernel.named_parameters(recurse=False), *kernel.named_buffers(recurse=False)):
                if name != "active_dims":
                    shape = values.shape[dims:]
                    values.data = values.data.expand(whole + shape).reshape(whole.numel(), *shape)[members]
            kernel.batch_shape = members.shape
        return copy

    def selected(self, x: Any) -> Tensor:
        """The input as ``expression`` sees it."""
        return self._read(x, None)[0]

    def _read(self, x1: Any, x2: Any) -> tuple[Tensor, Tensor]:
        x1, x2 = read_inputs(x1, x1 if x2 is None else x2, self)
        return select(active_columns(self, x1.shape[-1]), x1, x2)

    def _evaluate(self, x1: Tensor, x2: Tensor, diag: bool, last_dim_is_batch: bool = False, **params: Any) -> Any:
        if last_dim_is_batch:
            raise ValueError("last_dim_is_batch is not supported: a group acts on whole rows, not single columns.")
        operator = KernelMatrix.of(self.batched(self.expression(x1, **params), x1), x1, x2)
        return operator.diagonal() if diag else operator


class WrappingKernel(ExpressionKernel):
    """A kernel made from ``base_kernel``."""

    same_values = False
    """Whether this very class, not a subclass, has the values of its base."""

    def __init__(self, base_kernel: Kernel, **kwargs: Any) -> None:
        if not isinstance(base_kernel, Kernel):
            raise TypeError(
                f"Expected a GPyTorch kernel instance, such as MaternKernel(2.5), as the first argument; "
                f"found {base_kernel!r}."
            )
        super().__init__(**kwargs)
        self.base_kernel = base_kernel

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> int:
        return self.base_kernel.num_outputs_per_input(x1, x2)


class LeafKernel(ExpressionKernel):
    """A base kernel of our own, which describes itself."""

    @abstractmethod
    def leaf(self, x: Tensor, columns: list[int] | None) -> Expression:
        """This kernel at its present parameters, reading ``columns`` of inputs like ``x``."""

    def expression(self, x: Tensor, **params: Any) -> Expression:
        return unaveraged(self.leaf(x, None), x.shape[-1])


def read_inputs(x1: Any, x2: Any, kernel: Kernel) -> tuple[Tensor, Tensor]:
    """Both inputs as floating-point matrices of one precision and width. Lists and integers take the kernel's."""

    def matrix(x: Any) -> Tensor:
        has_precision = not isinstance(x, list | tuple | float)
        x = x if isinstance(x, Tensor) else torch.as_tensor(_numbers(x))
        x = x if has_precision and x.is_floating_point() else x.to(_precision(kernel))
        return x[:, None] if x.dim() == 1 else x

    x1, x2 = on_both(matrix, x1, x2)
    if x1.shape[-1] != x2.shape[-1]:
        raise ValueError(f"x1 and x2 must be equally wide; found {x1.shape[-1]} and {x2.shape[-1]} columns.")
    dtype = torch.promote_types(x1.dtype, x2.dtype)
    return on_both(lambda x: x.to(dtype), x1, x2)


def _numbers(values: Any) -> np.ndarray:
    array = np.array(values, order="C")  # a copy, since torch takes neither reversed nor read-only arrays
    return array.astype(np.float64) if array.dtype == object else array  # as from a table with nullable columns


def _precision(kernel: Kernel) -> torch.dtype:
    """Our own parameters start in float64, so a kernel can hold two precisions. It then takes the higher."""
    mixed = len({parameter.dtype for parameter in kernel.parameters()}) > 1
    return torch.float64 if mixed else kernel.dtype


def check_width(kernel: Kernel, x: Tensor, columns: list[int] | None) -> None:
    width = x.shape[-1] if columns is None else len(columns)
    if kernel.ard_num_dims not in (None, width):
        raise ValueError(f"{type(kernel).__name__} has ard_num_dims={kernel.ard_num_dims}, but reads {width} columns.")


def active_columns(kernel: Kernel, width: int) -> list[int] | None:
    if kernel.active_dims is None:
        return None
    columns = kernel.active_dims.reshape(-1).tolist()
    if not columns or min(columns) < 0 or max(columns) >= width:
        raise ValueError(
            f"{type(kernel).__name__} has active_dims {columns}, but its input has columns 0 to {width - 1}."
        )
    return columns


@dataclass(frozen=True, eq=False)
class _Refused(Expression):
    """Has the right shape, and raises as soon as it is used."""

    error: Exception
    ones: Tensor
    outputs_per_input: int

    def check_size(self, entries: int, device: torch.device) -> None:
        raise self.error

    @cached_property
    def outputs(self) -> int:
        return self.outputs_per_input
