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
    """A function in a kernel's Hilbert space, as ``split`` returns it. Call it on points.

    Its value at ``x`` is ``Σ weights[i] · (a k̄ + b k⊥)(x, centers[i]) + intercept``.

    Attributes:
        shares: ``(a, b)``, the factors on the invariant part of the kernel and on the rest.
        centers: the training inputs, of shape (n, d).
        weights: the weight of the kernel at each centre, of shape (n,).
        intercept: the constant that is added.
    """

    shares: tuple[float, float]
    centers: Tensor = field(repr=False)
    weights: Tensor = field(repr=False)
    intercept: float
    _kernels: Parts[Expression] = field(repr=False)
    _model: Fitted = field(repr=False)

    def __call__(self, x: Any) -> Tensor:
        """Evaluate the function.

        Args:
            x: points of shape (m, d).

        Returns:
            A float64 tensor of shape (m,).
        """
        return matrix(self.kernel, read_points(x, self.centers), self.centers) @ self.weights + self.intercept

    @property
    def kernel(self) -> Expression:
        """The kernel ``a k̄ + b k⊥`` in the library's internal form, which is not a GPyTorch kernel."""
        return blend(self._kernels, self.shares, self.centers)

    def inner(self, other: "KernelFunction") -> float:
        """Compute the inner product with another function, in the Hilbert space of the base kernel.

        Args:
            other: a function with the same base kernel and group. The kernel must commute with the group.

        Returns:
            The inner product, in which the intercepts are left out.
        """
        kernels = kernel_parts(self._model.kernel, self._model.group, self.centers, "An inner product of the parts")
        here, there = (matrix(f._kernels.total, self.centers[:8], other.centers[:8]).to_dense() for f in (self, other))
        if self._model.group != other._model.group or not here.allclose(there, rtol=1e-9, atol=0):
            raise ValueError("These functions lie in different spaces. Fit both with the same kernel and group.")
        shares = self.shares[0] * other.shares[0], self.shares[1] * other.shares[1]  # the two spaces are orthogonal
        gram = matrix(blend(kernels, shares, self.centers), self.centers, other.centers)
        return (self.weights @ (gram @ other.weights)).item()

    def norm(self) -> float:
        """Compute the norm in the Hilbert space of the base kernel, which must commute with the group.

        Returns:
            The norm, in which the intercept is left out.
        """
        return max(self.inner(self), 0.0) ** 0.5


def split(model: Any, group: Group | None = None, *, target: int | None = None) -> Parts[KernelFunction]:
    """Split a fitted function as ``f = f̄ + f⊥``, where ``f̄`` is its average over the group, intercept included.

    For a ``KernelRidge`` with ``averaging="predictor"``, ``f`` is the function before that average.

    Args:
        model: a fitted ``GPRegressor``, ``KernelRidge`` or ``InvariantGP``, or another ``ExactGP`` with one kernel, a
            constant mean and Gaussian noise. A Nyström model is refused, since it keeps no training data.
        group: the symmetry to ask about, for a model that has none. By default it is the model's own.
        target: which target to take, counting from 0. It is required if the model has several.

    Returns:
        ``Parts`` with a ``KernelFunction`` each for ``f``, ``f̄`` and ``f⊥``.

    >>> from gpytorch.kernels import RBFKernel
    >>> from torch_invariant import KernelRidge, diagnostics, groups
    >>> x = diagnostics.sample_cube(40, 3)
    >>> plain = KernelRidge(None, RBFKernel(), alpha=0.01).fit(x, x.prod(-1))
    >>> total, invariant, residual = split(plain, groups.Symmetric(3))
    >>> total(x).allclose(invariant(x) + residual(x)), invariant(x).allclose(invariant(x.flip(-1)))
    (True, True)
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
    """Compute a GP's posterior for the function, for its average over the group, and for the rest.

    Args:
        model: a fitted ``GPRegressor`` or ``InvariantGP``, or another ``ExactGP`` with one kernel, a constant mean and
            Gaussian noise. A Nyström model is refused, since it keeps no training data.
        x: points of shape (m, d).
        group: the symmetry to ask about, for a model that has none. By default it is the model's own.
        target: which target to take, counting from 0. It is required if the model has several.

    Returns:
        ``Parts`` with a named pair ``(mean, std)`` for each of the three. Both are tensors of shape (m,), and the
        standard deviation leaves out the noise.
    """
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
    """Build the kernel ``j(a, b) = ∫ k(a, t) k(t, b) dμ(t)`` for each of ``k``, ``k̄`` and ``k⊥``.

    ``μ`` is the distribution of the rows of ``x``, made invariant. If their orbits have at most 10,000 points in all,
    it is exactly invariant, and ``j = j̄ + j⊥`` holds up to rounding.

    Args:
        kernel: the base kernel, scale included. It must commute with the group, so that ``k(gx, gy) = k(x, y)``.
        group: a group from ``torch_invariant.groups``, or None for no symmetry.
        x: a sample of inputs, of shape (m, d).
        seed: for the random group elements that move the rows, if their orbits have more points than that.

    Returns:
        ``Parts`` with three GPyTorch kernels. They keep the hyperparameters that ``kernel`` has now.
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
