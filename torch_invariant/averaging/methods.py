"""Chooses how each part of a kernel is averaged, and builds the kernels that are made of averages."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..groups.group import as_group
from ..groups.listing import Images, Listing
from .expressions import Constant, Expression, Sum
from .fused.average import FusedAverage
from .leaves import Opaque, Profiled
from .operations import inverse, root
from .tiled import TiledAverage


def average(
    kernel: Expression,
    listing: Listing,
    *,
    left: bool = True,
    right: bool = True,
    declared: bool = False,
    alone: bool = True,
) -> Expression:
    """The kernel averaged over its left input, its right input or both, by the cheapest exact method.

    ``declared`` takes the caller's word that the kernel commutes with the group.
    """
    if isinstance(kernel, Constant):
        return kernel
    if left or right:
        listing.check_listable()
    obstacle = kernel.obstacle(listing)
    if isinstance(kernel, Sum) and not (declared and obstacle):
        return kernel.rebuilt(lambda part: average(part, listing, left=left, right=right, alone=False))
    if obstacle is None or declared:
        # Moving one input is then as good as moving the other, or both.
        left, right, symmetric = False, left or right, True
        reason = "the base commutes with the group" if obstacle is None else "the base is declared to commute"
    else:
        symmetric, reason = left == right, obstacle
    images = Images(listing, left), Images(listing, right)
    if isinstance(kernel, Profiled):
        return FusedAverage(kernel, *images, symmetric, reason, may_keep_derivative=alone)
    return TiledAverage(kernel, *images, symmetric, reason)


def methods(kernel: Expression, device: torch.device) -> list[str]:
    """The method behind each sum in the expression, with its reason."""
    return [part.method(device) for part in kernel.walk() if isinstance(part, TiledAverage) and part.terms > 1]


def unaveraged(kernel: Expression, width: int) -> Expression:
    """The same kernel, with its profiles on the fused loops and its other parts called as GPyTorch would."""
    if isinstance(kernel, Profiled):
        return average(kernel, as_group(None).on(width))
    if isinstance(kernel, Opaque):
        return replace(kernel, careful=False)
    if isinstance(kernel, TiledAverage | Normalized | Residual):
        return kernel
    return kernel.rebuilt(lambda part: unaveraged(part, width) if isinstance(part, Expression) else part)


def residual(kernel: Expression, listing: Listing, like: Tensor, declared: bool = False) -> Expression:
    """``(I - O) k (I - O)``, which is ``k - k̄`` for a kernel that commutes with the group."""
    minus = kernel.scaled(like.new_full((1, 1), -1))
    terms = [(kernel, False, False), (minus, False, True)]
    if kernel.obstacle(listing) and not declared:
        terms += [(minus, True, False), (kernel, True, True)]
    parts = (average(k, listing, left=left, right=right, declared=declared, alone=False) for k, left, right in terms)
    return Residual(Sum(tuple(parts)))


def normalized(kernel: Expression, listing: Listing, declared: bool = False) -> Expression:
    base = average(kernel, listing, left=False, right=False)
    return Normalized(average(kernel, listing, declared=declared), base, listing.order)


@dataclass(frozen=True, eq=False)
class Residual(Expression):
    """A difference of kernels whose variance must not round to below 0."""

    inner: Expression

    def dense(self, x1: Tensor, x2: Tensor) -> Tensor:
        matrix = self.inner.dense(x1, x2)
        if x2 is not x1:
            return matrix
        # The one-sided parts are each other's transposes only up to rounding.
        matrix = (matrix + matrix.mT) / 2
        variances = matrix.diagonal(dim1=-2, dim2=-1)
        variances -= variances.detach().clamp_max(0)
        return matrix

    def diagonal(self, x1: Tensor, x2: Tensor) -> Tensor:
        values = self.inner.diagonal(x1, x2)
        return values - values.detach().clamp_max(0) if x2 is x1 else values


@dataclass(frozen=True, eq=False)
class Normalized(Expression):
    """``k̄(x, y) / sqrt(k̄(x, x) k̄(y, y))``, and 0 at a point where the average has cancelled to nothing."""

    inner: Expression
    base: Expression
    order: int

    def dense(self, x1: Tensor, x2: Tensor) -> Tensor:
        matrix = self.inner.dense(x1, x2)
        if x2 is x1:
            rows = columns = self._factor(x1, matrix.diagonal(dim1=-2, dim2=-1))
        else:
            rows, columns = (self._factor(x, self.inner.diagonal(x, x)) for x in (x1, x2))
        return matrix * (rows[..., :, None] * columns[..., None, :])

    def diagonal(self, x1: Tensor, x2: Tensor) -> Tensor:
        values = self.inner.diagonal(x1, x2)
        if x2 is x1:
            return values * self._factor(x1, values).square()
        return values * self._factor(x1, self.inner.diagonal(x1, x1)) * self._factor(x2, self.inner.diagonal(x2, x2))

    def _factor(self, x: Tensor, variances: Tensor) -> Tensor:
        with torch.no_grad():
            # Without cancellation the average keeps at least 1 / order of the base's variance.
            rounding = min(8 * torch.finfo(x.dtype).eps, 0.5 / self.order) * self.base.diagonal(x, x)
        return inverse(root(torch.where(variances <= rounding, 0, variances)))
