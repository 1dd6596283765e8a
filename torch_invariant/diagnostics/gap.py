"""The gap: how much averaging a plain ridge predictor ``f`` lowers its mean squared error, which is ``‖f - Of‖²``."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ..averaging.expressions import Expression
from ..groups.group import Group
from ..models.reading import read_number, read_sample, read_targets
from .fitted import read_model, read_new_points
from .functions import ridge_solver, split_fitted
from .parts import Parts, kernel_parts, matrix, row_blocks
from .samples import looks_invariant, symmetrized, warn_not_invariant

_TEST_POINTS = 4_000
_HELD_OUT_COPIES = 6


@dataclass(frozen=True)
class Gap:
    """The mean squared error that averaging a predictor over the group removes, or an estimate of it or a bound.

    ``float(gap)`` gives its value.

    Attributes:
        value: the figure, in the squared units of the target.
        kind: what ``value`` is, one of "measured", "predicted", "lower bound" and "target term".
        standard_error: the standard error of ``value`` if that is a mean over a sample, and otherwise None.
        note: a caveat about the figure, or an empty string.
    """

    value: float
    kind: str
    standard_error: float | None = None
    note: str = ""

    def __float__(self) -> float:
        return self.value


@dataclass(frozen=True)
class ExpectedGap:
    """The mean of the gap over the noise in the targets, in their squared units.

    Attributes:
        bias: the gap with no noise.
        variance: what the noise adds to it.
    """

    bias: float
    variance: float

    @property
    def value(self) -> float:
        """The whole expected gap, ``bias + variance``."""
        return self.bias + self.variance


def measure_gap(model: Any, x: Any, group: Group | None = None, *, target: int | None = None, seed: int = 0) -> Gap:
    """Measure the gap, which is the mean squared error that averaging a fitted function over the group removes.

    It is the mean of ``f⊥²`` over the points and their images, where ``f⊥`` is the function minus its average.

    Args:
        model: a fitted ``GPRegressor``, ``KernelRidge`` or ``InvariantGP``, or another ``ExactGP`` with one kernel, a
            constant mean and Gaussian noise. A Nyström model is refused, since it keeps no training data.
        x: unlabelled points of shape (m, d) with m ≥ 2.
        group: the symmetry to ask about, for a model that has none. By default it is the model's own.
        target: which target to take, counting from 0. It is required if the model has several.
        seed: for the random images that stand in for orbits that are too large.

    Returns:
        A ``Gap`` of kind "measured", with its standard error. It is 0 for a model trained with the invariant kernel.

    >>> from gpytorch.kernels import RBFKernel
    >>> from torch_invariant import KernelRidge, diagnostics, groups
    >>> x = diagnostics.sample_cube(40, 3)
    >>> plain = KernelRidge(None, RBFKernel(), alpha=0.01).fit(x, x.prod(-1))
    >>> gap = measure_gap(plain, diagnostics.sample_cube(100, 3, seed=1), groups.Symmetric(3))
    >>> gap.kind, gap.value > 0
    ('measured', True)
    """
    fitted = read_model(model, group, target)
    x = read_new_points(model, fitted, x, least=2)
    values = split_fitted(fitted).residual(symmetrized(x, fitted.group, seed, _TEST_POINTS))
    return _measured(values.reshape(-1, len(x)))


def expected_gap(
    kernel: Kernel,
    group: Group | None,
    x: Any,
    y: Any,
    *,
    alpha: float,
    noise_variance: float,
    sample: Any,
    seed: int = 0,
) -> ExpectedGap:
    """Compute the exact mean over the noise of the gap of ridge regression, for given training inputs.

    The gap is the mean squared error that averaging the predictor over the group removes.

    Args:
        kernel: the base kernel, scale included. It need not commute with the group.
        group: a group from ``torch_invariant.groups``, or None for no symmetry.
        x: training inputs of shape (n, d). They need not be invariant in distribution.
        y: the noise-free targets, of shape (n,).
        alpha: the ridge.
        noise_variance: the variance of the noise that is added to the targets.
        sample: points of shape (m, d). The gap is a mean over these and their images.
        seed: for the random images that stand in for orbits that are too large.

    Returns:
        An ``ExpectedGap``, with the gap from the noise-free targets and what the noise adds.
    """
    x, group = read_sample(x, group)
    y, noise_variance = read_targets(y, x), read_number("noise_variance", noise_variance)
    points = symmetrized(read_sample(sample, group)[0].to(x), group, seed, _TEST_POINTS)
    if points.shape[1] != x.shape[1]:
        raise ValueError(f"sample must be as wide as x: {x.shape[1]} columns; found {points.shape[1]}.")
    kernels = kernel_parts(kernel, group, x, None)
    solver = ridge_solver(kernels.total, x, read_number("alpha", alpha))
    bias = variance = 0.0
    for block in row_blocks(kernels.residual, points, x):
        influence = solver.solve(block.T)
        bias += (y @ influence).square().sum().item()
        variance += influence.square().sum().item()
    return ExpectedGap(bias / len(points), noise_variance * variance / len(points))


def predict_gap(kernel: Kernel, group: Group | None, x: Any, y: Any, *, alpha: float, seed: int = 0) -> Gap:
    """Estimate the gap to expect from training sets like this one, by the spectral learning-curve approximation.

    The gap is the mean squared error that averaging a ridge predictor over the group removes. The estimate assumes an
    invariant target.

    Args:
        kernel: the base kernel, scale included. It must commute with the group, so that ``k(gx, gy) = k(x, y)``.
        group: a group from ``torch_invariant.groups``, or None for no symmetry.
        x: training inputs of shape (n, d) with n ≥ 2.
        y: training targets of shape (n,).
        alpha: the ridge.
        seed: for the random images that stand in for orbits that are too large.

    Returns:
        A ``Gap`` of kind "predicted". If the rows of ``x`` are plainly not invariant in distribution, the estimate
        would be wrong. You then get a ``NotInvariantWarning``, and a ``Gap`` of kind "measured", found by leaving out
        one row at a time.

    >>> from gpytorch.kernels import RBFKernel
    >>> from torch_invariant import diagnostics, groups
    >>> x = diagnostics.sample_cube(40, 3)
    >>> predict_gap(RBFKernel(), groups.Symmetric(3), x, x.prod(-1), alpha=0.01).kind
    'predicted'
    """
    x, group = read_sample(x, group, least=2)
    y, alpha, kernels = read_targets(y, x), read_number("alpha", alpha), kernel_parts(kernel, group, x, "predict_gap")
    measured, predicted = held_out_gaps(kernels, group, x, y, alpha, seed)
    if looks_invariant(x, group):
        return predicted
    return replace(measured, note=warn_not_invariant(group, "The gap cannot be predicted then, so it was measured."))


def held_out_gaps(
    kernels: Parts[Expression], group: Group, x: Tensor, y: Tensor, alpha: float, seed: int
) -> tuple[Gap, Gap]:
    """The measured and the predicted gap, from the predictors that each leave out one point, at that point's images.

    The prediction is ``R · Σ (λ / (λ + κ))² / n`` over the residual's eigenvalues, with ``R`` the leave-one-out error.
    That sum over ``n`` equals ``V⊥ / (1 + V)``, where ``V`` and ``V⊥`` are the variances that unit noise causes in
    ``f`` and ``f⊥``. Those come straight from ``(K + alpha)⁻¹``, and so miss none of the spectrum's tail. The part
    of the target that is not learnt acts as noise too, but not evenly, so each point has a noise level of its own.
    """
    inverse = ridge_solver(kernels.total, x, alpha).inverse()
    scaled = inverse / inverse.diagonal()[:, None]  # row i gives the error at point i of the predictor without it
    errors, spread = scaled @ y, scaled.square()
    noise = errors.square() / spread.sum(1)
    residuals, variances = [], []
    for images in symmetrized(x, group, seed, _HELD_OUT_COPIES * len(x)).split(len(x)):
        influence = matrix(kernels.residual, images, x).to_dense() @ inverse
        influence -= influence.diagonal()[:, None] * scaled
        residuals.append(influence @ y)
        variances.append(influence.square().sum(0) @ noise)
    share = torch.stack(variances).mean() / (spread.sum(0) @ noise).clamp_min(torch.finfo(y.dtype).tiny)
    return _measured(torch.stack(residuals)), Gap((errors.square().mean() * share).item(), "predicted")


def _measured(residuals: Tensor) -> Gap:
    """From ``f⊥``, with one column for each independent point."""
    squares = residuals.square().mean(0)
    return Gap(squares.mean().item(), "measured", squares.std().item() / len(squares) ** 0.5)
