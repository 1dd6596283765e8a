"""The fused sum as an expression, with its gradients."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..expressions import batch_of
from ..leaves import Profiled
from ..pieces import add_up_gradients
from ..shortcut import is_fusable
from ..tiled import TERM_WIDTH, TiledAverage

if TYPE_CHECKING:
    from .launch import FusedSum

MAX_FUSED_TERMS = 1e12
_FEW_POINTS = 64
_WORTH_KEEPING = 8  # terms in an entry, from which keeping the derivative beats a second pass


@dataclass(frozen=True, eq=False)
class FusedAverage(TiledAverage):
    """The average of a profile. Other devices and higher derivatives take the tiles that it inherits."""

    inner: Profiled
    may_keep_derivative: bool = True
    """False for the parts of a sum, whose memory must not grow with their number."""

    def dense(self, x1: Tensor, x2: Tensor) -> Tensor:
        if not is_fusable(x1) or not x1.numel() or not x2.numel():
            return super().dense(x1, x2)
        if x1.dim() > 2 and x2.dim() == 2 and not self.batch_shape:
            return self.dense(x1.flatten(0, -2), x2).unflatten(0, x1.shape[:-1])
        if x2.shape[-2] < min(x1.shape[-2], _FEW_POINTS):  # x2 fills the lanes
            return self.transposed().dense(x2, x1).mT.contiguous()
        return _Fused.apply(self, torch.is_grad_enabled(), x1, x2, *self.tensors)

    @cached_property
    def cost(self) -> float:
        width = len(self.inner.structure.columns or range(self.right.listing.width))
        return self.terms * (self.inner.profile.cost + width / TERM_WIDTH)

    def _engine(self, device: torch.device) -> str:
        return "fused" if device.type == "cpu" else "tiled"

    def _max_terms(self, device: torch.device) -> float:
        return MAX_FUSED_TERMS if device.type == "cpu" else super()._max_terms(device)

    def transposed(self) -> "FusedAverage":
        """The sum that gives the transpose. A symmetric one is its own."""
        return self if self.symmetric else replace(self, left=self.right, right=self.left)

    def problem(self, x1: Tensor, x2: Tensor, triangle: bool) -> "FusedSum":
        from .launch import FusedSum  # Numba loads on first use

        batch, listing, leaf = batch_of(self, x1, x2), self.left.listing, self.inner
        columns = np.arange(listing.width) if leaf.structure.columns is None else np.array(leaf.structure.columns)

        def flat(tensor: Tensor, *shape: int) -> np.ndarray:
            array = np.broadcast_to(tensor.numpy(force=True), (*batch, *shape))
            return np.array(array, order="C").reshape(-1, *shape)

        x, y = (flat(r, *r.shape[-2:]) for r in (listing.readings(x1), listing.readings(x2)))
        # Rows are gathered as they are needed, while each image of the columns has to be packed.
        left, right = (self.right, self.left) if self.symmetric else (self.left, self.right)
        weights, theta, scale = (
            flat(leaf.weights, 1, len(columns)),
            flat(leaf.theta, *leaf.theta.shape[-2:]),
            flat(leaf.scale, 1, 1),
        )
        return FusedSum(leaf.profile, left, right, columns, x, y, weights[:, 0], theta[:, 0], scale.ravel(), triangle)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, average: FusedAverage, with_grad: bool, x1: Tensor, x2: Tensor, *tensors: Tensor) -> Tensor:
        weights, _, scale = tensors
        *others, needs_weights, needs_theta, _ = ctx.needs_input_grad
        ctx.average, ctx.triangle = average, average.symmetric and x2 is x1
        # With one lengthscale, its derivative costs next to nothing now, and saves the backward pass.
        keep = (
            with_grad
            and average.may_keep_derivative
            and average.terms >= _WORTH_KEEPING
            and needs_weights
            and weights.shape[-1] == 1
            and not (needs_theta or any(others))
            and bool(weights.all() and scale.all())
        )
        matrix, stretch = average.problem(x1, x2, ctx.triangle).values(keep)
        shape = (*batch_of(average, x1, x2), *matrix.shape[-2:])
        result = torch.from_numpy(matrix.reshape(shape))
        ctx.save_for_backward(x1, x2, *tensors, *((result, torch.from_numpy(stretch.reshape(shape))) if keep else ()))
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x1, x2, weights, theta, scale, *kept = ctx.saved_tensors
        average, needs = ctx.average, ctx.needs_input_grad[2:]
        if torch.is_grad_enabled():
            pieces = partial(average.dense_pieces, x1, x1 if ctx.triangle else x2)
            return None, None, *add_up_gradients(pieces, (x1, x2, weights, theta, scale), needs, [upstream])
        if kept:
            upstream = upstream.flatten(-2)[..., None, :]
            d_scale, d_weights = (upstream @ matrix.flatten(-2)[..., None] for matrix in kept)
            return None, None, None, None, d_weights / weights, None, d_scale / scale

        def by_columns(average: FusedAverage, x: Tensor, y: Tensor, gradient: Tensor, with_y: bool) -> list[Any]:
            triangle = ctx.triangle and not with_y
            flat = gradient.reshape(-1, *gradient.shape[-2:]).contiguous().numpy(force=True)
            d_y, *d_parameters = map(torch.from_numpy, average.problem(x, y, triangle).gradients(flat, with_y))
            batch, listing = upstream.shape[:-2], average.left.listing
            d_points = listing.readings_backward(d_y).reshape(*batch, *y.shape[-2:]) if with_y else None
            return [d_points, *(part.to(y.dtype).reshape(*batch, 1, -1) for part in d_parameters)]

        # The loop gives the gradient of the points in its lanes, so x1 takes a pass with the roles exchanged.
        d_x1 = d_x2 = None
        if ctx.triangle and needs[0]:
            d_x1, *d_parameters = by_columns(average, x1, x1, upstream + upstream.mT, True)
            d_parameters = [part / 2 for part in d_parameters]
        else:
            if needs[0]:
                d_x1, *d_parameters = by_columns(average.transposed(), x2, x1, upstream.mT, True)
            if needs[1] or not needs[0]:
                d_x2, *d_parameters = by_columns(average, x1, x2, upstream, needs[1])
        return None, None, d_x1, d_x2, *d_parameters
