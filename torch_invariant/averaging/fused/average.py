"""The fused sum as an expression, with its gradients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..expressions import batch_of, on_both
from ..leaves import Profiled
from ..pieces import add_up_gradients, needs_torch_gradient
from ..shortcut import Shortcut, is_fusable
from ..tiled import TERM_WIDTH, TiledAverage

if TYPE_CHECKING:
    from .compiling import Array
    from .launch import FusedSum

MAX_FUSED_TERMS = 1e12
_FEW_POINTS = 64
_WORTH_KEEPING = 8  # terms in an entry, from which keeping the derivative beats a second pass
_SMALL = 1 << 18  # entries, up to which it always does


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

    def diagonal(self, x1: Tensor, x2: Tensor) -> Tensor:
        if self.inner.profile.reads_norms or not x1.numel() or not x2.numel() or x1.shape[-2] != x2.shape[-2]:
            return super().diagonal(x1, x2)
        if x1.dim() > 2 and x1.shape == x2.shape and not self.batch_shape:  # to fill the lanes
            return self.diagonal(*on_both(lambda x: x.flatten(0, -2), x1, x2)).unflatten(0, x1.shape[:-1])
        return _Diagonal(self)(x1, x2, *self.tensors)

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

        def flat(tensor: Tensor, width: int = 0) -> np.ndarray:
            values, shape = tensor.numpy(force=True), (tensor.shape[-2], width or tensor.shape[-1])
            array = np.empty((*batch, *shape), values.dtype)
            array[...] = values
            return array.reshape(-1, *shape)

        x, y = on_both(lambda x: flat(listing.readings(x)), x1, x2)
        # Rows are gathered as they are needed, while each image of the columns has to be packed.
        left, right = (self.right, self.left) if self.symmetric else (self.left, self.right)
        weights, theta, scale = flat(leaf.weights, len(columns)), flat(leaf.theta), flat(leaf.scale)
        return FusedSum(leaf.profile, left, right, columns, x, y, weights[:, 0], theta[:, 0], scale.ravel(), triangle)

    def as_tensors(
        self, batch: torch.Size, d_readings: Sequence["Array"], d_parameters: Sequence["Array"]
    ) -> list[Tensor]:
        """Gradients from the loops, as those of the points and then of ``tensors``."""
        points = (self.left.listing.readings_backward(torch.from_numpy(part)) for part in d_readings)
        return [
            *(part.reshape(*batch, *part.shape[1:]) for part in points),
            *(torch.from_numpy(part.reshape(*batch, 1, -1)).to(self.inner.scale.dtype) for part in d_parameters),
        ]


@dataclass(frozen=True)
class _Diagonal(Shortcut):
    """Takes both inputs, and then the average's tensors."""

    average: FusedAverage

    def plain(self, *tensors: Tensor) -> Tensor:
        return TiledAverage.diagonal(self.average.bind(tensors[2:]), *tensors[:2])

    def forward(self, *tensors: Tensor) -> Tensor:
        x1, x2 = tensors[:2]
        values = self.average.problem(x1, x2, False).diagonal()
        return torch.from_numpy(values.reshape(*batch_of(self.average, x1, x2), -1).copy())

    def backward(self, upstream: Tensor, needs: Sequence[bool], *tensors: Tensor) -> list[Tensor]:
        problem = self.average.problem(tensors[0], tensors[1], False)
        gradients = problem.diagonal_gradients(upstream.numpy(force=True).reshape(-1, upstream.shape[-1]))
        return self.average.as_tensors(upstream.shape[:-1], gradients[:2], gradients[2:])


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, average: FusedAverage, with_grad: bool, x1: Tensor, x2: Tensor, *tensors: Tensor) -> Tensor:
        weights, _, scale = tensors
        *others, needs_weights, needs_theta, _ = ctx.needs_input_grad
        ctx.average, ctx.triangle = average, average.symmetric and x2 is x1
        small = x1.shape[:-1].numel() * x2.shape[-2] <= _SMALL
        # With one lengthscale, its derivative costs next to nothing now, and saves the backward pass.
        keep = (
            with_grad
            and average.may_keep_derivative
            and (average.terms >= _WORTH_KEEPING or small)
            and needs_weights
            and weights.shape[-1] == 1
            and not (needs_theta or any(others))
            and bool(weights.all() and scale.all())
        )
        ctx.unbatched = None if ctx.triangle or average.batch_shape else _unbatched(x1, x2)
        a, b = ctx.unbatched or (x1, x2)
        matrix, stretch = average.problem(a, b, ctx.triangle).values(keep)
        shape = (*batch_of(average, x1, x2), x1.shape[-2], x2.shape[-2])
        result = torch.from_numpy(matrix.reshape(shape))
        # A small result is copied, so that the caller may change it in place.
        kept = (result.clone() if small else result, torch.from_numpy(stretch.reshape(shape))) if keep else ()
        ctx.save_for_backward(x1, x2, *tensors, *kept)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x1, x2, weights, theta, scale, *kept = ctx.saved_tensors
        average, needs = ctx.average, ctx.needs_input_grad[2:]
        if needs_torch_gradient(upstream):
            pieces = partial(average.dense_pieces, x1, x1 if ctx.triangle else x2)
            return None, None, *add_up_gradients(pieces, (x1, x2, weights, theta, scale), needs, [upstream])
        if kept:
            inner = torch.dot if upstream.dim() == 2 else torch.linalg.vecdot  # the first needs no third matrix
            d_scale, d_weights = (inner(upstream.flatten(-2), matrix.flatten(-2))[..., None, None] for matrix in kept)
            return None, None, None, None, d_weights / weights, None, d_scale / scale

        def by_columns(average: FusedAverage, x: Tensor, y: Tensor, gradient: Tensor, with_y: bool) -> list[Any]:
            triangle = ctx.triangle and not with_y
            flat = gradient.reshape(-1, *gradient.shape[-2:]).contiguous().numpy(force=True)
            d_y, *d_parameters = average.problem(x, y, triangle).gradients(flat, with_y)
            gradients = average.as_tensors(gradient.shape[:-2], [d_y] if with_y else [], d_parameters)
            return gradients if with_y else [None, *gradients]

        # The loop gives the gradient of the points in its lanes, so x1 takes a pass with the roles exchanged.
        d_x1 = d_x2 = None
        if ctx.triangle and needs[0]:
            d_x1, *d_parameters = by_columns(average, x1, x1, upstream + upstream.mT, True)
            d_parameters = [part / 2 for part in d_parameters]
        else:
            if needs[0]:
                (a, b), gradient = ctx.unbatched or (x1, x2), upstream.flatten(0, -2) if ctx.unbatched else upstream
                d_x1, *d_parameters = by_columns(average.transposed(), b, a, gradient.mT, True)
                d_x1 = d_x1.reshape(*upstream.shape[:-1], -1)
            if needs[1] or not needs[0]:
                d_x2, *d_parameters = by_columns(average, x1, x2, upstream, needs[1])
        return None, None, d_x1, d_x2, *d_parameters


def _unbatched(x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor] | None:
    """Two matrices with the same sum and fuller lanes, if ``x2`` repeats one as GPyTorch does the training inputs."""
    if x2.dim() < 3 or x1.shape[:-2] != x2.shape[:-2]:
        return None
    first = x2.detach()[(0,) * (x2.dim() - 2)]
    return (x1.detach().flatten(0, -2), first) if torch.equal(x2, first.expand_as(x2)) else None
