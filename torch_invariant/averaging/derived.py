"""The kernels that are made of averages."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..devices import from_float64, in_float64
from ..groups.action import MAX_ORDER
from ..groups.listing import Listing
from .closed.gaussian import GaussianAverage
from .expressions import Average, Expression, Sum, batch_of, on_both
from .leaves import Form, Opaque, Profiled
from .methods import average
from .operations import inverse, root
from .pieces import needs_plain_torch

_LEAST_VARIANCE = 1e-130  # the closed forms drop terms from 1e-150 down


def residual(kernel: Expression, listing: Listing, like: Tensor, declared: bool = False) -> Expression:
    """``(I - O) k (I - O)``, which is ``k - k̄`` for a kernel that commutes with the group."""
    minus = kernel.scaled(like.new_full((1, 1), -1))
    terms = [(kernel, False, False), (minus, False, True)]
    if kernel.obstacle(listing) and not (declared and listing.may_commute):
        terms += [(minus, True, False), (kernel, True, True)]
    parts = (average(k, listing, left=left, right=right, declared=declared, alone=False) for k, left, right in terms)
    return Residual(Sum(tuple(parts)))


def softened(kernel: Expression, listing: Listing, weight: Tensor, declared: bool = False) -> Expression:
    """``k̄ + weight · k⊥``, for a kernel that commutes with the group."""
    plain = average(kernel, listing, left=False, right=False)
    return Sum((average(kernel, listing, declared=declared).scaled(1 - weight), plain.scaled(weight)))


def normalized(kernel: Expression, listing: Listing, declared: bool = False) -> Expression:
    base = average(kernel, listing, left=False, right=False)
    return Normalized(average(kernel, listing, declared=declared), base, least_share(kernel, listing))


def least_share(kernel: Expression, listing: Listing) -> float:
    """Without cancellation an average keeps at least 1 / order of its base's variance. 0 if it cannot cancel."""
    leaves = [part for part in kernel.walk() if isinstance(part, Profiled | Opaque)]
    positive = all(isinstance(leaf, Profiled) and leaf.structure.form is Form.RADIAL for leaf in leaves)
    return 0.0 if positive else 0.5 / min(listing.order, MAX_ORDER)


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
        if x1.dtype == torch.float32 and self._may_underflow:
            return from_float64(self._doubled.dense(*on_both(in_float64, x1, x2)), like=x1)
        matrix = self.inner.dense(x1, x2)
        if x2 is x1:
            rows = columns = self._factor(x1, matrix.diagonal(dim1=-2, dim2=-1))
        elif not self.batch_shape:  # one call for both, since small ones cost only their overhead
            both = torch.cat([x1.flatten(0, -2), x2.flatten(0, -2)])
            rows, columns = self._factor(both, self.inner.diagonal(both, both)).tensor_split(
                [x1.shape[:-1].numel() * self.outputs]
            )
            rows, columns = rows.view(*x1.shape[:-2], -1), columns.view(*x2.shape[:-2], -1)
        else:
            rows, columns = (self._factor(x, self.inner.diagonal(x, x)) for x in (x1, x2))
        return matrix * (rows[..., :, None] * columns[..., None, :])

    def diagonal(self, x1: Tensor, x2: Tensor) -> Tensor:
        if x2 is x1 and not self.least_share:  # the zeros keep it in the graph
            zeros = sum((tensor * 0).sum() for tensor in self.tensors if tensor.requires_grad) + 0 * x1[..., 0]
            return (zeros + 1).expand(*batch_of(self, x1, x1), -1)
        if x1.dtype == torch.float32 and self._may_underflow:
            return from_float64(self._doubled.diagonal(*on_both(in_float64, x1, x2)), like=x1)
        values = self.inner.diagonal(x1, x2)
        if x2 is x1:
            return values * self._factor(x1, values).square()
        return values * self._factor(x1, self.inner.diagonal(x1, x1)) * self._factor(x2, self.inner.diagonal(x2, x2))

    @cached_property
    def _may_underflow(self) -> bool:
        """Only a closed form reaches groups that are large enough. A user's kernel may not take float64."""
        kinds = set(map(type, self.inner.walk()))
        return GaussianAverage in kinds and Opaque not in kinds

    @property
    def _doubled(self) -> "Normalized":
        return self.bind([in_float64(tensor) for tensor in self.tensors])

    def _factor(self, x: Tensor, variances: Tensor) -> Tensor:
        with torch.no_grad():
            share = min(8 * torch.finfo(x.dtype).eps, self.least_share)
            rounding = share * self.base.diagonal(x, x) if share else 0
            if self._may_underflow and not (needs_plain_torch() or x.is_meta):
                self._check_range(x, variances)
        return inverse(root(torch.where(variances <= rounding, 0, variances)))

    def _check_range(self, x: Tensor, variances: Tensor) -> None:
        lost = variances < _LEAST_VARIANCE
        if not self.least_share and lost.any() and (lost & (self.base.diagonal(x, x) > _LEAST_VARIANCE)).any():
            raise ValueError(
                f"The average over this group leaves a variance below {_LEAST_VARIANCE:g}, which is too small to "
                "normalise. Lengthen the lengthscale, or use a subgroup."
            )
