"""The three parts of everything here: the whole, the invariant part and the residual."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ..averaging.derived import Residual
from ..averaging.expressions import Expression, Sum
from ..averaging.methods import average, unaveraged
from ..groups.group import Group
from ..kernels import InvariantKernel
from ..kernels.describe import describe
from ..kernels.invariant import NotCommutingError
from ..linalg.kernel_operator import KernelOperator

Value = TypeVar("Value")


@dataclass(frozen=True)
class Parts(Generic[Value]):
    """One value each for a kernel or a function, its invariant part and the rest. It unpacks in that order.

    Attributes:
        total: the value for the whole kernel ``k``, or function ``f``.
        invariant: the value for its average over the group, ``k̄`` or ``f̄``.
        residual: the value for what that average removes, ``k⊥`` or ``f⊥``.
    """

    total: Value
    invariant: Value
    residual: Value

    def __iter__(self) -> Iterator[Value]:
        return iter((self.total, self.invariant, self.residual))


@torch.no_grad()
def kernel_parts(kernel: Kernel, group: Group, x: Tensor, needed_for: str | None) -> Parts[Expression]:
    """``k``, ``O k`` and ``k - O k`` at the kernel's present parameters, averaged in the left input.

    If the kernel commutes with the group, these are ``k``, ``k̄`` and ``k⊥``. Unless ``needed_for`` is None, it must.
    """
    invariant = InvariantKernel(kernel, group, commutes=True)
    if kernel.batch_shape or kernel.num_outputs_per_input(x, x) != 1:
        raise ValueError("Diagnostics need a kernel with no batch shape and one output. Take one at a time.")
    base, listing = describe(kernel, x), group.on(x.shape[1])
    base = base.bind([tensor.clone() for tensor in base.tensors])
    try:
        averaged = invariant.expression(x)
    except NotCommutingError:
        if needed_for:
            raise NotCommutingError(
                f"{needed_for} needs a kernel with k(gx, gy) = k(x, y) (Eq. 1 of the theory), and this one does not "
                f"commute with {group!r}. Use one lengthscale, or tie_lengthscales(kernel, group). measure_gap, "
                "expected_gap and learning_curves take any kernel."
            ) from None
        averaged = average(base, listing, right=False)
    whole = unaveraged(base, x.shape[1])
    rest = Sum((whole, averaged.scaled(x.new_full((1, 1), -1))))
    return Parts(whole, averaged, Residual(rest) if needed_for else rest)


def blend(kernels: Parts[Expression], shares: tuple[float, float], like: Tensor) -> Expression:
    """``a k̄ + b k⊥``, with one average at most."""
    a, b = shares
    terms = [(kernel, share) for kernel, share in ((kernels.total, b), (kernels.invariant, a - b)) if share]
    return Sum(tuple(kernel.scaled(like.new_full((1, 1), share)) for kernel, share in terms or [(kernels.total, 0.0)]))


def matrix(kernel: Expression, x1: Tensor, x2: Tensor) -> KernelOperator:
    return KernelOperator.of(kernel, x1, x2)


def row_blocks(kernel: Expression, x1: Tensor, x2: Tensor) -> Iterator[Tensor]:
    """The matrix, in runs of rows that are small enough to hold."""
    operator = matrix(kernel, x1, x2)
    operator.check_size()
    return (operator[rows, :].to_dense() for rows in operator.row_blocks())
