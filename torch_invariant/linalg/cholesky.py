"""The Cholesky solver: factor once, solve often."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from linear_operator.utils.errors import NanError, NotPSDError
from linear_operator.utils.warnings import NumericalWarning
from torch import Tensor

from ..averaging.pieces import needs_plain_torch, needs_torch_gradient
from ..devices import work_factor
from ..progress import progress_bar
from ..solvers import SolveResult

_PANEL = 144
_WIDE_PANEL = 512
_AT_ONCE = 6_000  # an interrupt has to wait for LAPACK, so larger matrices are factored in panels
_RUN_ENTRIES = 1 << 21
_LEAST_VARIANCE = 8  # roundings of the prior
_QUIET_JITTER = 1e3  # in units of rounding error
_MAX_JITTER = {torch.float64: 1e-6, torch.float32: 1e-3}
_NOTED: ContextVar[list[float] | None] = ContextVar("noted", default=None)


@dataclass(frozen=True)
class Cholesky:
    """A lower factor of a positive semi-definite matrix."""

    factor: Tensor

    @classmethod
    def of(cls, matrix: Tensor, diagonal: Tensor | None = None) -> "Cholesky":
        """Factor ``matrix + diag(diagonal)``.

        A singular matrix, as from two noise-free points in one orbit, gets the least jitter that works. Jitter
        is relative to the diagonal, which can be tiny for an average over a large group.
        """
        shift = matrix.new_zeros(matrix.shape[:-1]) if diagonal is None else diagonal.expand(matrix.shape[:-1])
        factor, failed = _attempt(matrix, shift)
        if not failed.any():
            return cls(factor)
        if not (matrix.isfinite().all() and shift.isfinite().all()):
            raise NanError("The covariance holds NaN or infinity. Check the inputs and the hyperparameters.")
        limits = torch.finfo(matrix.dtype)
        size = (matrix.diagonal(dim1=-2, dim2=-1) + shift).detach().mean(-1, keepdim=True).clamp_min(limits.tiny**0.5)
        jitter, extra = limits.eps, torch.zeros_like(size)
        while failed.any():
            jitter *= 10
            if jitter > _MAX_JITTER[matrix.dtype] * 10:
                raise NotPSDError(
                    "The covariance is not positive semi-definite, even with jitter. Check that the base "
                    "kernel is valid for inputs of this width, raise the noise, or work in float64."
                )
            extra = torch.where(failed[..., None], jitter * size, extra)
            factor, failed = _attempt(matrix, shift + extra)
        if jitter <= _QUIET_JITTER * limits.eps:
            return cls(factor)
        if (noted := _NOTED.get()) is not None:
            noted.append(jitter)
        else:
            message = f"Added {jitter:.0e} of its diagonal to a covariance that was singular. Raise the noise."
            warnings.warn(message, NumericalWarning, stacklevel=2)
        return cls(factor)

    def whiten(self, right: Tensor) -> Tensor:
        """``L⁻¹ right``."""
        if self.factor.dim() == 2 and right.dim() > 2:  # torch would copy the factor for each batch
            columns = right.movedim(-2, 0)
            return self.whiten(columns.flatten(1)).reshape(columns.shape).movedim(0, -2)
        return torch.linalg.solve_triangular(self.factor, right, upper=False)

    def solve(self, right: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.factor.mT, self.whiten(right), upper=True)

    def explained(self, cross: Tensor, prior: Tensor | None = None) -> Tensor:
        """``crossᵀ A⁻¹ cross``. Given the ``prior`` variances, only its diagonal."""
        white = self.whiten(cross)
        return white.mT @ white if prior is None else white.square().sum(-2)

    @property
    def run_length(self) -> int:
        """How many right-hand sides to take together."""
        return max(_PANEL, _RUN_ENTRIES * work_factor(self.factor.device) // max(1, self.factor.shape[-1]))

    @property
    def result(self) -> SolveResult:
        return SolveResult("cholesky")

    def logdet(self) -> Tensor:
        return 2 * self.factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)

    def inverse(self) -> Tensor:
        factor, size = self.factor, self.factor.shape[-1]
        # In float32 on a GPU, autocast or TF32 could round the products below to three digits.
        products_pay = size >= 5 * _PANEL if factor.is_cpu else factor.dtype == torch.float64
        if factor.dim() > 2 or factor.requires_grad or not products_pay:
            return torch.cholesky_inverse(factor).mT
        if not factor.is_cpu:  # torch takes a second triangular solve, and a product suits a GPU better
            inverse_factor = self.whiten(torch.eye(size, dtype=factor.dtype, device=factor.device))
            return inverse_factor.T @ inverse_factor
        # LAPACK's two steps, L⁻¹ and then L⁻ᵀL⁻¹, take up to a third less time as products of panels.
        result = torch.eye(size, dtype=factor.dtype, device=factor.device)
        panels = [(start, start + _PANEL) for start in range(0, size, _PANEL)]
        for a, b in panels:
            result[a:b, :b] = torch.linalg.solve_triangular(
                factor[a:b, a:b].T, result[a:b, :b].T, upper=True, left=False
            ).T
            result[b:, :b].addmm_(factor[b:, a:b], result[a:b, :b], alpha=-1)
        for a, b in panels:
            rows = result[a:, a:b].T @ result[a:, :b]
            result[a:b, :b], result[:a, a:b] = rows, rows[:, :a].T
        return result


@contextmanager
def noting_jitter() -> Iterator[list[float]]:
    """Collects the jitter of singular matrices in this thread, in place of warnings."""
    token = _NOTED.set(noted := list[float]())
    try:
        yield noted
    finally:
        _NOTED.reset(token)


def inv_quad_logdet(matrix: Tensor, diagonal: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """``rᵀA⁻¹r`` for each column ``r`` of ``right``, and ``log det A``, for ``A = matrix + diag(diagonal)``."""
    if needs_plain_torch():
        solver = Cholesky.of(matrix, diagonal)
        return solver.whiten(right).square().sum(-2), solver.logdet()
    return _InvQuadLogdet.apply(matrix, diagonal, right)


def unexplained(prior: Tensor, explained: Tensor) -> Tensor:
    """A posterior variance. What rounding could hide counts as unknown, since a variance of 0 would claim certainty.

    A negative difference shows how large the rounding is, which can be far above the prior's if its terms cancel.
    """
    return torch.maximum((prior - explained).abs(), _LEAST_VARIANCE * torch.finfo(prior.dtype).eps * prior.detach())


def gram_of(columns: Tensor) -> Tensor:
    """``columnsᵀ columns``, for little more than the work of one triangle."""
    size = columns.shape[1]
    gram = columns.new_empty(size, size)
    for a in range(0, size, _WIDE_PANEL // 2):
        b = a + _WIDE_PANEL // 2
        rows = columns[:, a:b].T @ columns[:, :b]
        gram[a:b, :b], gram[:a, a:b] = rows, rows[:, :a].T
    return gram


def factor_in_place(lower: Tensor) -> Cholesky:
    """Reads only the lower triangle, and needs no second matrix."""
    factor, info = _in_panels(lower)
    if info:
        raise NotPSDError("The covariance is not positive definite.")
    return Cholesky(factor)


def _in_panels(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Factors in place."""
    for a in progress_bar("Factoring", "panels", range(0, len(matrix), _WIDE_PANEL)):
        b = a + _WIDE_PANEL
        matrix[a:, a:b].addmm_(matrix[a:, :a], matrix[a:b, :a].T, alpha=-1)
        corner, info = torch.linalg.cholesky_ex(matrix[a:b, a:b])
        if info:
            break
        matrix[a:b, a:b], matrix[a:b, b:] = corner, 0
        matrix[b:, a:b] = Cholesky(corner).whiten(matrix[b:, a:b].T).T
    return matrix, info


def _attempt(matrix: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    shifted = matrix.clone(memory_format=torch.contiguous_format)
    shifted.diagonal(dim1=-2, dim2=-1).add_(shift)
    if shifted.requires_grad or needs_plain_torch():
        factor, info = torch.linalg.cholesky_ex(shifted)
    elif shifted.dim() == 2 and len(shifted) > _AT_ONCE and shifted.device.type == "cpu":
        factor, info = _in_panels(shifted)
    else:  # the transpose is in LAPACK's order, so this works in place
        info = shifted.new_empty(shifted.shape[:-2], dtype=torch.int32)
        factor, info = torch.linalg.cholesky_ex(shifted.mT, out=(shifted.mT, info))
    return factor, (info != 0) | ~factor.diagonal(dim1=-2, dim2=-1).isfinite().all(-1)


class _InvQuadLogdet(torch.autograd.Function):
    """The gradient is ``A⁻¹ - ααᵀ``, up to factors: a third of the work of autograd's way through Cholesky."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, diagonal: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        solver = Cholesky.of(matrix, diagonal)
        ctx.save_for_backward(matrix, diagonal, right, solver.factor)
        results = solver.whiten(right).square().sum(-2), solver.logdet()
        # Begun now, the inverse keeps a GPU busy while Python finds its way to the backward pass.
        ctx.inverse = solver.inverse() if any(ctx.needs_input_grad[:2]) and not matrix.is_cpu else None
        return results

    @staticmethod
    def backward(ctx: Any, d_quad: Tensor, d_logdet: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        matrix, diagonal, right, factor = ctx.saved_tensors
        higher_order = torch.is_grad_enabled()
        solver = Cholesky.of(matrix, diagonal) if higher_order else Cholesky(factor)
        solution = solver.solve(right)
        weighted = solution * d_quad[..., None, :]
        inverse = solver.inverse() if higher_order or ctx.inverse is None else ctx.inverse
        ctx.inverse = None  # it is overwritten below
        if needs_torch_gradient(d_quad) or needs_torch_gradient(d_logdet) or right.dim() > 2:
            outer = (weighted @ solution.mT).sum_to_size(matrix.shape)
            d_matrix = inverse * d_logdet[..., None, None] - outer
        elif matrix.is_cpu:
            d_matrix = inverse.addmm_(weighted, solution.mT, beta=d_logdet.item(), alpha=-1)
        else:  # item() would wait for the device
            d_matrix = inverse.mul_(d_logdet).addmm_(weighted, solution.mT, alpha=-1)
        return d_matrix, d_matrix.diagonal(dim1=-2, dim2=-1), 2 * weighted
