"""The fused sum as an expression, with its gradients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from ...groups.images import Images
from ..expressions import on_both
from ..leaves import Profiled
from ..pieces import add_up_gradients, needs_torch_gradient
from ..shortcut import CompiledFunction, Shortcut, is_fusable
from ..tiled import TERM_WIDTH, TiledAverage

MAX_FUSED_TERMS = 1e12
_FEW_POINTS = 64
_WORTH_KEEPING = 8  # terms in an entry, from which keeping the derivative beats a second pass
_SMALL = 1 << 18  # entries, up to which it always does


class Loops(Protocol):
    """Compiled loops for ``scale * mean over g, h of profile(gx, hy)``, where ``x`` and ``y`` are readings."""

    def values(self, with_stretch: bool) -> list[Tensor]:
        """The matrix and, if asked, its derivative in the logarithm of a factor on all weights."""

    def gradients(self, upstream: Tensor, with_y: bool) -> list[Tensor | None]:
        """The gradients of ``y`` (None unless asked), the weights, ``theta`` and the scale."""

    def diagonal(self) -> Tensor:
        """The sum for each row of ``x`` with the same row of ``y``."""

    def diagonal_gradients(self, upstream: Tensor) -> list[Tensor]:
        """The gradients of ``x``, ``y``, the weights, ``theta`` and the scale."""


@dataclass(frozen=True, eq=False)
class FusedAverage(TiledAverage):
    """The average of a profile, on the CPU's loops. Other devices and higher derivatives take the inherited tiles."""

    inner: Profiled
    may_keep_derivative: bool = True
    """False for the parts of a sum, whose memory must not grow with their number."""

    def dense(self, x1: Tensor, x2: Tensor) -> Tensor:
        if not x1.numel() or not x2.numel() or not self.has_loops("dense", x1, x2):
            return super().dense(x1, x2)
        if x1.dim() > 2 and x2.dim() == 2 and not self.batch_shape:
            return self.dense(x1.flatten(0, -2), x2).unflatten(0, x1.shape[:-1])
        if x2.shape[-2] < min(x1.shape[-2], _FEW_POINTS):  # x2 fills the lanes
            return self.transposed().dense(x2, x1).mT.contiguous()
        return _Fused.apply(self, torch.is_grad_enabled(), x1, x2, *self.tensors)

    def diagonal(self, x1: Tensor, x2: Tensor) -> Tensor:
        if not x1.numel() or not x2.numel() or x1.shape[-2] != x2.shape[-2] or not self.has_loops("diagonal", x1, x2):
            return super().diagonal(x1, x2)
        if x1.dim() > 2 and x1.shape == x2.shape and not self.batch_shape:  # to fill the lanes
            return self.diagonal(*on_both(lambda x: x.flatten(0, -2), x1, x2)).unflatten(0, x1.shape[:-1])
        return CompiledFunction.apply(_Diagonal(self), x1, x2, *self.tensors)

    def has_loops(self, method: str, x1: Tensor, x2: Tensor) -> bool:
        """Whether compiled loops can serve the method of this name, on these inputs."""
        return is_fusable(x1) and not (method == "diagonal" and self.inner.profile.reads_norms)

    def loops(self, x1: Tensor, x2: Tensor, triangle: bool) -> Loops:
        from .launch import FusedSum  # Numba loads on first use

        return FusedSum.of(self.inner, *self._sides, *on_both(self.left.listing.readings, x1, x2), triangle)

    @cached_property
    def cost(self) -> float:
        width = len(self.inner.structure.columns or range(self.right.listing.width))
        return self.terms * (self.inner.profile.cost + width / TERM_WIDTH)

    def _engine(self, device: torch.device) -> str:
        return "fused" if device.type == "cpu" else "tiled"

    def _max_terms(self, device: torch.device) -> float:
        return MAX_FUSED_TERMS if device.type == "cpu" else super()._max_terms(device)

    def transposed(self) -> Self:
        """The sum that gives the transpose. A symmetric one is its own."""
        return self if self.symmetric else replace(self, left=self.right, right=self.left)

    @property
    def _sides(self) -> tuple[Images, Images]:
        """Those that the loops move. Rows are gathered as needed, while each image of the columns has to be packed."""
        return (self.right, self.left) if self.symmetric else (self.left, self.right)


@dataclass(frozen=True)
class _Diagonal(Shortcut):
    """Takes both inputs, and then the average's tensors."""

    average: FusedAverage

    def plain(self, *tensors: Tensor) -> Tensor:
        return TiledAverage.diagonal(self.average.bind(tensors[2:]), *tensors[:2])

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.average.loops(tensors[0], tensors[1], triangle=False).diagonal()

    def backward(self, upstream: Tensor, needs: Sequence[bool], *tensors: Tensor) -> list[Tensor]:
        gradients = self.average.loops(tensors[0], tensors[1], triangle=False).diagonal_gradients(upstream)
        return [*map(self.average.left.listing.readings_backward, gradients[:2]), *gradients[2:]]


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
        result, *stretch = average.loops(a, b, ctx.triangle).values(keep)
        if ctx.unbatched:  # detached, since autograd would forbid changing a view in place
            result, *stretch = (part.unflatten(0, x1.shape[:-1]).detach() for part in (result, *stretch))
        # A small result is copied, so that the caller may change it in place.
        kept = (result.clone() if small else result, *stretch) if keep else ()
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
            d_y, *d_parameters = average.loops(x, y, ctx.triangle and not with_y).gradients(gradient, with_y)
            return [None if d_y is None else average.left.listing.readings_backward(d_y), *d_parameters]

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
