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
    """A mean squared error, in the squared units of the target."""

    value: float
    kind: str
    """What ``value`` is: "measured", "predicted", "lower bound" or "target term"."""
    standard_error: float | None = None
    """From the sample over which it is a mean, if it is one."""
    note: str = ""

    def __float__(self) -> float:
        return self.value


@dataclass(frozen=True)
class ExpectedGap:
    bias: float
    """The gap with no noise."""
    variance: float
    """What the noise adds."""

    @property
    def value(self) -> float:
        return self.bias + self.variance


def measure_gap(model: Any, x: Any, group: Group | None = None, *, target: int | None = None, seed: int = 0) -> Gap:
    """The mean of ``f⊥²`` over unlabelled points and their images. The other arguments are those of ``split``."""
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
    """The exact mean of the gap over the noise, for training inputs ``x`` with noise-free targets ``y``.

    The gap is taken over the rows of ``sample`` and their images. Any kernel and any ``x`` will do.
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
    """The gap to expect from training sets like this one, by the spectral learning-curve approximation.

    It is an estimate, for an invariant target. If the rows of ``x`` are plainly not invariant in distribution, it
    would be wrong: you then get a warning, and the gap as measured by leaving out one row at a time.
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
