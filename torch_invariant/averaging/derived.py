"""The kernels that are made of averages."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..groups.action import MAX_ORDER
from ..groups.listing import Listing
from ..groups.sampled import SampledListing
from .expressions import Average, Expression, Sum
from .leaves import Form, Opaque, Profiled
from .methods import average
from .operations import inverse, root


def residual(kernel: Expression, listing: Listing, like: Tensor, declared: bool = False) -> Expression:
    """``(I - O) k (I - O)``, which is ``k - k̄`` for a kernel that commutes with the group."""
    minus = kernel.scaled(like.new_full((1, 1), -1))
    terms = [(kernel, False, False), (minus, False, True)]
    if isinstance(listing, SampledListing) or (kernel.obstacle(listing) and not declared):
        terms += [(minus, True, False), (kernel, True, True)]
    parts = (average(k, listing, left=left, right=right, declared=declared, alone=False) for k, left, right in terms)
    return Residual(Sum(tuple(parts)))


def normalized(kernel: Expression, listing: Listing, declared: bool = False) -> Expression:
    base = average(kernel, listing, left=False, right=False)
    leaves = [part for part in kernel.walk() if isinstance(part, Profiled | Opaque)]
    positive = all(isinstance(leaf, Profiled) and leaf.structure.form is Form.RADIAL for leaf in leaves)
    # Without cancellation the average keeps at least 1 / order of the base's variance.
    least_share = 0.0 if positive else 0.5 / min(listing.order, MAX_ORDER)
    return Normalized(average(kernel, listing, declared=declared), base, least_share)


@dataclass(frozen=True, eq=False)
class Residual(Average):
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
class Normalized(Average):
    """``k̄(x, y) / sqrt(k̄(x, x) k̄(y, y))``, and 0 at a point where the average has cancelled to nothing."""

    inner: Expression
    base: Expression
    least_share: float
    """Of the base's variance, below which the average is taken to have cancelled."""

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
            rounding = min(8 * torch.finfo(x.dtype).eps, self.least_share) * self.base.diagonal(x, x)
        return inverse(root(torch.where(variances <= rounding, 0, variances)))
