"""The two terms of Theorem 1 in Elesedy (2021). Only the first is a bound."""

from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ..averaging.expressions import Expression
from ..averaging.leaves import Form, Opaque, Profiled
from ..groups.group import Group, as_group
from ..models.reading import read_count, read_number, read_sample, read_targets
from .dimension import LEAST_ROWS, mean_squares
from .gap import Gap, expected_gap
from .parts import kernel_parts, matrix
from .samples import looks_invariant, some_rows, symmetrized, warn_not_invariant

_MEASURED_ROWS = 4_000


def gap_bound(
    kernel: Kernel,
    group: Group | None,
    x: Any,
    *,
    n: int,
    alpha: float,
    noise_variance: float,
    max_variance: float | None = None,
    seed: int = 0,
) -> Gap:
    """Bound from below the mean gap of ridge regression on ``n`` points that are distributed like the rows of ``x``.

    The gap is the mean squared error that averaging the predictor over the group removes. The bound is
    ``noise_variance · dim_eff(H⊥) / (√n · M + alpha / √n)²``, where ``dim_eff(H⊥)`` is the residual part of
    ``effective_dimension``. It is often a thousand times too small to plan with.

    Args:
        kernel: the base kernel, scale included. It must commute with the group, so that ``k(gx, gy) = k(x, y)``.
        group: a group from ``torch_invariant.groups``, or None for no symmetry.
        x: a sample of inputs, of shape (m, d) with m ≥ 4. If it is plainly not invariant in distribution, you get a
            ``NotInvariantWarning``, and the result's ``note`` says what the bound then means.
        n: the number of training points.
        alpha: the ridge.
        noise_variance: the variance of the noise in the targets.
        max_variance: ``M``, the supremum of ``k(x, x)``. By default it is the largest value in the sample, and the
            result's ``note`` says so if that may be below the supremum.
        seed: for the random group elements that move the rows.

    Returns:
        A ``Gap`` of kind "lower bound", with the standard error that comes from the sample.

    >>> from gpytorch.kernels import RBFKernel
    >>> from torch_invariant import diagnostics, groups
    >>> x = diagnostics.sample_cube(200, 3)
    >>> bound = gap_bound(RBFKernel(), groups.Symmetric(3), x, n=50, alpha=0.1, noise_variance=0.01)
    >>> bound.kind, bound.value > 0
    ('lower bound', True)
    """
    x, group = read_sample(x, group, LEAST_ROWS)
    weights = x.new_full(x.shape[:1], read_number("noise_variance", noise_variance))
    value, error, note = _term("gap_bound", kernel, group, x, weights, n, alpha, max_variance, seed)
    if not looks_invariant(x, group):
        consequence = "The bound is on the gap over all their images, and says nothing of the error on rows like these."
        if n <= min(len(x) // 2, _MEASURED_ROWS):
            train = torch.zeros(len(x), dtype=torch.bool, device="cpu").index_fill(0, some_rows(len(x), n, seed), True)
            settings = {"alpha": alpha, "noise_variance": noise_variance, "sample": x[~train][:_MEASURED_ROWS]}
            measured = expected_gap(kernel, group, x[train], 0 * weights[train], **settings).variance
            consequence += f" Measured on {n} of them, the noise alone gives a gap of {measured:.3g}."
        note = f"{warn_not_invariant(group, consequence)} {note}".strip()
    return Gap(value, "lower bound", error, note)


def target_term(
    kernel: Kernel,
    group: Group | None,
    x: Any,
    y: Any,
    *,
    n: int,
    alpha: float,
    max_variance: float | None = None,
    seed: int = 0,
) -> Gap:
    """Compute the term that Theorem 1 of Elesedy (2021) adds to ``gap_bound``. The gap can be far below it.

    The term is ``E[f(X)² j⊥(X, X)] / (√n · M + alpha / √n)²``, where ``f`` is the target and ``j⊥`` is the residual
    part of ``j_kernels``.

    Args:
        kernel: the base kernel, scale included. It must commute with the group, so that ``k(gx, gy) = k(x, y)``.
        group: a group from ``torch_invariant.groups``, or None for no symmetry.
        x: a sample of inputs, of shape (m, d) with m ≥ 4.
        y: the noise-free, invariant target ``f`` at the rows of ``x``, of shape (m,).
        n: the number of training points.
        alpha: the ridge.
        max_variance: ``M``, the supremum of ``k(x, x)``. By default it is the largest value in the sample, and the
            result's ``note`` says so if that may be below the supremum.
        seed: for the random group elements that move the rows.

    Returns:
        A ``Gap`` of kind "target term", with the standard error that comes from the sample. It is not a bound.
    """
    x, group = read_sample(x, group, LEAST_ROWS)
    value, error, note = _term("target_term", kernel, group, x, read_targets(y, x) ** 2, n, alpha, max_variance, seed)
    return Gap(value, "target term", error, f"This is not a bound. {note}".strip())


def linear_sphere_terms(
    group: Group | None, dim: int, *, n: int, alpha: float, noise_variance: float, target_norm: float = 0.0
) -> tuple[float, float]:
    """Compute ``gap_bound`` and ``target_term`` in closed form, for ``k(x, y) = x·y`` on the unit sphere.

    This is the setting of Theorem 3 in Elesedy (2021). The inputs are uniform on the sphere, and the target is ``θ·x``
    with an invariant ``θ``.

    Args:
        group: a group that maps the unit sphere to itself, or None.
        dim: the number of input columns.
        n: the number of training points.
        alpha: the ridge.
        noise_variance: the variance of the noise in the targets.
        target_norm: the length of ``θ``.

    Returns:
        ``(bound, target_term)``, as two numbers.
    """
    listing = as_group(group).on(read_count("dim", dim))
    if not (listing.is_isometry and listing.fixes_origin):
        raise ValueError(f"{group!r} does not keep the unit sphere in place. Use gap_bound on a sample.")
    projection = listing.mean_image(torch.eye(dim, dtype=torch.float64, device="cpu"))
    dimension = (dim - round(projection.square().sum().item())) / dim**2
    scaled = dimension / _denominator(n, alpha, 1.0)
    noise, norm = read_number("noise_variance", noise_variance), read_number("target_norm", target_norm)
    return noise * scaled, norm**2 / (dim + 2) * scaled


def _term(
    name: str,
    kernel: Kernel,
    group: Group,
    x: Tensor,
    weights: Tensor,
    n: int,
    alpha: float,
    given: float | None,
    seed: int,
) -> tuple[float, float, str]:
    kernels = kernel_parts(kernel, group, x, name)
    largest, note = matrix(kernels.total, x, x).diagonal().max().item(), ""
    if given is not None and read_number("max_variance", given) < largest * (1 - 1e-6):
        raise ValueError(
            f"max_variance is {given}, but k(x, x) reaches {largest:.6g} in the sample. Give its supremum."
        )
    if given is None and not _is_stationary(kernels.total):
        note = (
            f"The supremum of k(x, x) was taken from the sample, as {largest:.3g}. Give max_variance if it is larger."
        )
    denominator = _denominator(n, alpha, largest if given is None else given) or 1.0  # 0 only for the kernel 0
    mean = mean_squares(kernels, symmetrized(x, group, seed), weights)
    return mean.residual / denominator, mean.standard_error.residual / denominator, note


def _denominator(n: int, alpha: float, max_variance: float) -> float:
    return (read_count("n", n) * max_variance + read_number("alpha", alpha)) ** 2 / n


def _is_stationary(kernel: Expression) -> bool:
    leaves = (part for part in kernel.walk() if isinstance(part, Profiled | Opaque))
    return all(leaf.structure.form in (Form.RADIAL, Form.PER_COLUMN) for leaf in leaves)
