"""Functions in a kernel's Hilbert space, and their split into an invariant part and the rest."""

from dataclasses import dataclass, field
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ..averaging.expressions import Expression
from ..groups.group import Group
from ..kernels import InvariantKernel
from ..linalg.choice import prepare
from ..linalg.cholesky import Cholesky
from ..linalg.exact import ExactDense
from ..models.gp import read_points
from ..models.reading import read_sample
from .fitted import Fitted, read_model
from .parts import Parts, kernel_parts, matrix
from .samples import symmetrized

_J_POINTS = 10_000
_J_RUN = 2_000


@dataclass(frozen=True, eq=False)
class KernelFunction:
    """``Σ weights[i] · kernel(x, centers[i]) + intercept``. Call it on points."""

    part: str
    """Which kernel it is made of: "total", "invariant" or "residual"."""
    centers: Tensor = field(repr=False)
    weights: Tensor = field(repr=False)
    intercept: float
    _kernels: Parts[Expression] = field(repr=False)
    _model: Fitted = field(repr=False)

    def __call__(self, x: Any) -> Tensor:
        kernel = getattr(self._kernels, self.part)
        return matrix(kernel, read_points(x, self.centers), self.centers) @ self.weights + self.intercept

    def inner(self, other: "KernelFunction") -> float:
        """The inner product in the Hilbert space of the base kernel, which both must share. Intercepts are left out."""
        kernels = kernel_parts(self._model.kernel, self._model.group, self.centers, "An inner product of the parts")
        here, there = (matrix(f._kernels.total, self.centers[:8], other.centers[:8]).to_dense() for f in (self, other))
        if self._model.group != other._model.group or not here.allclose(there, rtol=1e-9, atol=0):
            raise ValueError("These functions lie in different spaces. Fit both with the same kernel and group.")
        parts = {self.part, other.part} - {"total"} or {"total"}
        if len(parts) > 1:  # the two spaces are orthogonal
            return 0.0
        return (self.weights @ (matrix(getattr(kernels, *parts), self.centers, other.centers) @ other.weights)).item()

    def norm(self) -> float:
        return max(self.inner(self), 0.0) ** 0.5


def split(model: Any, group: Group | None = None, *, target: int | None = None) -> Parts[KernelFunction]:
    """A fitted function as ``f = f̄ + f⊥``, where ``f̄`` is its average over the group, intercept included.

    With ``averaging="predictor"``, ``f`` is the function before that average. ``group`` is for a model that has none,
    and ``target`` picks one of several.
    """
    return split_fitted(read_model(model, group, target))


@torch.no_grad()
def split_fitted(model: Fitted) -> Parts[KernelFunction]:
    x, kernels = model.x, kernel_parts(model.kernel, model.group, model.x, None)
    if model.is_invariant:
        both_sides = InvariantKernel(model.kernel, model.group).expression(x)
        kernels = Parts(kernels.total, both_sides, kernels.residual)
    gram = matrix(kernels.invariant if model.is_invariant else kernels.total, x, x)
    weights = prepare(gram.add_diagonal(x.new_tensor([model.alpha]))).solve((model.y - model.intercept)[:, None])[:, 0]
    invariant = KernelFunction("invariant", x, weights, model.intercept, kernels, model)
    if model.is_invariant:
        return Parts(invariant, invariant, KernelFunction("residual", x, 0 * weights, 0.0, kernels, model))
    total = KernelFunction("total", x, weights, model.intercept, kernels, model)
    return Parts(total, invariant, KernelFunction("residual", x, weights, 0.0, kernels, model))


def ridge_solver(kernel: Expression, x: Tensor, alpha: float) -> Cholesky:
    return matrix(kernel, x, x).add_diagonal(x.new_tensor([alpha])).solver()


def j_kernels(kernel: Kernel, group: Group | None, x: Any, *, seed: int = 0) -> Parts[Kernel]:
    """``j(a, b) = ∫ k(a, t) k(t, b) dμ(t)`` as a GPyTorch kernel, for ``k``, ``k̄`` and ``k⊥`` as they are now.

    ``μ`` is the distribution of the rows of ``x``, made invariant. If their orbits have at most 10,000 points, it is
    so exactly, and ``j = j̄ + j⊥`` holds to rounding.
    """
    x, group = read_sample(x, group)
    kernels, sample = kernel_parts(kernel, group, x, "j_kernels"), symmetrized(x, group, seed, _J_POINTS)
    return Parts(_J(kernels.total, sample), _J(kernels.invariant, x), _J(kernels.residual, sample))


class _J(Kernel):
    def __init__(self, kernel: Expression, sample: Tensor) -> None:
        super().__init__()
        self._kernel, self._sample = kernel, sample

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Any:
        def part(run: Tensor) -> Tensor:
            a, b = (matrix(self._kernel, read_points(x, run), run).to_dense() for x in (x1, x2))
            return (a * b).sum(-1) if diag else a @ b.mT

        values = (sum(map(part, self._sample.split(_J_RUN))) / x1.new_tensor(len(self._sample))).to(x1)
        return values if diag else ExactDense(values)
