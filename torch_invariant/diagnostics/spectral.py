"""The eigenvalues and eigenfunctions of a kernel's integral operator, by Nyström's method."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ..averaging.expressions import Expression
from ..groups.group import Group
from ..linalg.memory import check_memory
from ..models.reading import read_count, read_number, read_points, read_sample
from .parts import Parts, kernel_parts, matrix, row_blocks
from .samples import some_rows, symmetrized


@dataclass(frozen=True, eq=False)
class Eigensystem:
    """The eigenvalues and the eigenfunctions of a kernel's integral operator, as ``spectrum`` returns them.

    Attributes:
        eigenvalues: a vector, from the largest down. Those that are lost in rounding are left out.
    """

    eigenvalues: Tensor
    _evaluate: Callable[[Any, int], Tensor] = field(repr=False)

    def eigenfunctions(self, x: Any, count: int | None = None) -> Tensor:
        """Evaluate the leading eigenfunctions, which are orthonormal under the sample that ``spectrum`` was given.

        Args:
            x: points of shape (m, d).
            count: the most eigenfunctions to evaluate. By default there is one for each eigenvalue.

        Returns:
            A tensor of shape (m, count), with fewer columns if there are fewer eigenvalues.
        """
        return self._evaluate(x, len(self.eigenvalues) if count is None else read_count("count", count))

    @property
    def effective_dimension(self) -> float:
        """The sum of the squared eigenvalues. From m points it is too large by about ``E[k(x, x)²] / m``."""
        return self.eigenvalues.square().sum().item()


def spectrum(
    kernel: Kernel, group: Group | None, x: Any, *, landmarks: int = 1500, seed: int = 0
) -> Parts[Eigensystem]:
    """Estimate the eigenvalues and the eigenfunctions of ``f ↦ ∫ k(·, y) f(y) dμ(y)``, for ``k``, ``k̄`` and ``k⊥``.

    ``μ`` is the distribution of the rows of ``x``, made invariant.

    Args:
        kernel: the base kernel, scale included. It must commute with the group, so that ``k(gx, gy) = k(x, y)``.
        group: a group from ``torch_invariant.groups``, or None for no symmetry.
        x: a sample of inputs, of shape (m, d).
        landmarks: with more rows than this, the eigenfunctions are sought among the kernels at this many random rows,
            so that time is linear in the number of rows.
        seed: for the choice of those rows, and for the random group elements that move the rows.

    Returns:
        ``Parts`` with an ``Eigensystem`` each for the kernel, its invariant part and the rest. The first is the union
        of the other two.

    >>> from gpytorch.kernels import LinearKernel
    >>> from torch_invariant import diagnostics, groups
    >>> parts = spectrum(LinearKernel(), groups.Symmetric(3), diagnostics.sample_sphere(100, 3))
    >>> [len(part.eigenvalues) for part in parts]
    [3, 1, 2]
    """
    x, group = read_sample(x, group)
    kernels, landmarks = kernel_parts(kernel, group, x, "spectrum"), read_count("landmarks", landmarks)
    # Rounding is relative to k, even for a residual that is 0.
    floor = 16 * torch.finfo(x.dtype).eps * matrix(kernels.total, x, x).diagonal().mean().item()
    invariant = _eigensystem(kernels.invariant, x, landmarks, 0, seed)
    residual = _eigensystem(kernels.residual, symmetrized(x, group, seed, landmarks), landmarks, floor, seed)
    eigenvalues, order = torch.cat([invariant.eigenvalues, residual.eigenvalues]).sort(descending=True, stable=True)

    def evaluate(points: Any, count: int) -> Tensor:
        first, second = (part._evaluate(points, count) for part in (invariant, residual))
        unevaluated = len(invariant.eigenvalues) - first.shape[-1]
        columns = order[:count] - unevaluated * (order[:count] >= len(invariant.eigenvalues))
        return torch.cat([first, second], dim=-1)[..., columns]

    return Parts(Eigensystem(eigenvalues, evaluate), invariant, residual)


def effective_degrees_of_freedom(
    kernel: Kernel, group: Group | None, x: Any, *, alpha: float, n: int | None = None, **options: int
) -> Parts[float]:
    """Compute ``Σ λ / (λ + alpha / n)`` over the eigenvalues of ``k``, ``k̄`` and ``k⊥``.

    It counts the eigenfunctions that ridge regression on ``n`` points is free to fit.

    Args:
        kernel: the base kernel, scale included. It must commute with the group, so that ``k(gx, gy) = k(x, y)``.
        group: a group from ``torch_invariant.groups``, or None for no symmetry.
        x: a sample of inputs, of shape (m, d).
        alpha: the ridge.
        n: the number of training points. By default it is the number of rows of ``x``.
        **options: ``landmarks``, the most rows at which kernels are centred, and ``seed``, for the random choices. Both
            are passed on to ``spectrum``.

    Returns:
        ``Parts`` with a number each for the kernel, its invariant part and the rest.
    """
    x, group = read_sample(x, group)
    ridge = read_number("alpha", alpha) / read_count("n", len(x) if n is None else n)
    eigenvalues = (part.eigenvalues for part in spectrum(kernel, group, x, **options))
    return Parts(*((values / (values + ridge)).sum().item() for values in eigenvalues))


def _eigensystem(kernel: Expression, x: Tensor, landmarks: int, floor: float, seed: int) -> Eigensystem:
    centres = x[some_rows(len(x), landmarks, seed)]
    check_memory(torch.Size(2 * [len(centres)]), x.dtype, x.device)
    values, vectors = _eigh(matrix(kernel, centres, centres).to_dense() / len(centres), floor)
    weights = vectors / (values * len(centres)).sqrt()  # of functions that are orthonormal in the kernel's space
    if len(centres) < len(x):
        covariance = x.new_zeros(len(values), len(values))
        for block in row_blocks(kernel, x, centres):
            features = block @ weights
            covariance.addmm_(features.T, features, alpha=1 / len(x))
        values, vectors = _eigh(covariance, floor)
        weights = weights @ vectors
    weights = weights / values.sqrt()
    return Eigensystem(
        values, lambda new, count: matrix(kernel, read_points(new, centres), centres) @ weights[:, :count]
    )


def _eigh(symmetric: Tensor, floor: float) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(symmetric)
    kept = values > max(floor, 16 * torch.finfo(values.dtype).eps * values.sum().item())
    return values[kept].flip(0), vectors[:, kept].flip(1)
