"""Functions in a kernel's Hilbert space, and their split into an invariant part and the rest."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ..averaging.expressions import Expression
from ..groups.group import Group
from ..kernels import InvariantKernel, ResidualKernel
from ..linalg.choice import prepare
from ..linalg.cholesky import Cholesky, unexplained
from ..linalg.exact import ExactDense
from ..models.estimators import KernelRidge
from ..models.reading import read_points, read_sample
from .fitted import Fitted, read_model, read_new_points
from .parts import Parts, blend, kernel_parts, matrix, row_blocks
from .samples import symmetrized

_J_POINTS = 10_000
_J_RUN = 2_000


@dataclass(frozen=True, eq=False)
class KernelFunction:
    """``Σ weights[i] · (a k̄ + b k⊥)(x, centers[i]) + intercept``, with ``a, b = shares``. Call it on points."""

    shares: tuple[float, float]
    centers: Tensor = field(repr=False)
    weights: Tensor = field(repr=False)
    intercept: float
    _kernels: Parts[Expression] = field(repr=False)
    _model: Fitted = field(repr=False)

    def __call__(self, x: Any) -> Tensor:
        return matrix(self.kernel, read_points(x, self.centers), self.centers) @ self.weights + self.intercept

    @property
    def kernel(self) -> Expression:
        return blend(self._kernels, self.shares, self.centers)

    def inner(self, other: "KernelFunction") -> float:
        """The inner product in the Hilbert space of the base kernel, which both must share. Intercepts are left out."""
        kernels = kernel_parts(self._model.kernel, self._model.group, self.centers, "An inner product of the parts")
        here, there = (matrix(f._kernels.total, self.centers[:8], other.centers[:8]).to_dense() for f in (self, other))
        if self._model.group != other._model.group or not here.allclose(there, rtol=1e-9, atol=0):
            raise ValueError("These functions lie in different spaces. Fit both with the same kernel and group.")
        shares = self.shares[0] * other.shares[0], self.shares[1] * other.shares[1]  # the two spaces are orthogonal
        gram = matrix(blend(kernels, shares, self.centers), self.centers, other.centers)
        return (self.weights @ (gram @ other.weights)).item()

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
    if model.weight == 0:
        kernels = replace(kernels, invariant=InvariantKernel(model.kernel, model.group).expression(x))
    gram = matrix(model.own_kernel(kernels), x, x).add_diagonal(x.new_tensor([model.alpha]))
    weights = prepare(gram).solve((model.y - model.intercept)[:, None])[:, 0]
    parts = ((1.0, model.weight), model.intercept), ((1.0, 0.0), model.intercept), ((0.0, model.weight), 0.0)
    return Parts(*(KernelFunction(shares, x, weights, intercept, kernels, model) for shares, intercept in parts))


class Prediction(NamedTuple):
    mean: Tensor
    std: Tensor
    """Of the function, without the noise."""


@torch.no_grad()
def split_posterior(model: Any, x: Any, group: Group | None = None, *, target: int | None = None) -> Parts[Prediction]:
    """A GP's posterior at ``x`` for the function, its average and the rest. See ``split`` for the arguments."""
    if isinstance(model, KernelRidge):
        raise TypeError("KernelRidge has no posterior. Use split for its function, or fit a GPRegressor.")
    fitted = read_model(model, group, target)
    x, functions = read_new_points(model, fitted, x), split_fitted(fitted)
    solver = ridge_solver(functions.total.kernel, fitted.x, fitted.alpha)
    kinds = InvariantKernel, ResidualKernel
    invariant, residual = (kind(fitted.kernel, fitted.group, commutes=fitted.weight not in (0, 1)) for kind in kinds)
    priors = (
        matrix(functions.total.kernel, x, x).diagonal(),
        invariant(x, diag=True),
        fitted.weight * residual(x, diag=True),
    )

    def predict(function: KernelFunction, prior: Tensor) -> Prediction:
        explained = [solver.explained(block.T, prior) for block in row_blocks(function.kernel, x, fitted.x)]
        return Prediction(function(x), unexplained(prior, torch.cat(explained)).sqrt())

    return Parts(*map(predict, functions, priors))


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
