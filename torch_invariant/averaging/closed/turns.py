"""RBFs averaged over rotations: the RBF of the nearest image, times the share of rotations that come near it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from numpy.polynomial import Polynomial
from torch import Tensor

from ...groups.forms import Turns
from ..elementwise import at_each
from ..operations import root
from ..pieces import needs_plain_torch
from ..profiles import Profile
from ..shortcut import Shortcut, padded
from . import integrals

_NEAR = 1e-4  # a squared distance below this share of the squared norms is measured directly
_DEBYE_ORDER, _DEBYE_TERMS = 20, 10
_CONTOUR_NODES = 28
_MOST_MATRICES = 4_096  # in one call. CUDA's batched eigensolver is reported to fail from about 32,000


@dataclass(frozen=True)
class OverTurns:
    form: Turns

    def __call__(self, x1: Tensor, x2: Tensor, weights: Tensor, rates: np.ndarray) -> Tensor:
        """From (batch, rows, width) each, and one row of weights, to (rates, batch, n, m)."""
        (points, dim), columns = self.form.columns.shape, self.form.columns
        a, b, w = x1[..., columns], x2[..., columns], weights[..., columns]
        first, second = (w * a * a).sum((2, 3))[:, :, None], (w * b * b).sum((2, 3))[:, None, :]
        scales = torch.as_tensor(rates).to(x1)[:, None, None, None]
        norms = first + second
        if points == 1:  # a mirror adds nothing
            return _over_sphere(dim, scales, (root(first) - root(second)).square(), norms, first * second)

        values = []
        eigenvalues = _Eigenvalues().of(_pair_up(_HORN, w * a, b)) if dim == 3 else None
        for sign in self._signs:
            if eigenvalues is None:
                squares = _pair_up(_PLANE[sign], w * a, b).square().sum(0)
                least = _measured_if_near(norms - 2 * root(squares), norms, a, b, w, sign)
                values.append(_over_sphere(2, scales, least, norms, squares))
            else:
                best = (sign * eigenvalues).detach().amax(0)  # any shift would do, so it needs no gradient
                least = _measured_if_near(norms - 2 * best, norms, a, b, w, sign)
                values.append(at_each(_space(), *(scales * part for part in (least, *2 * (best - sign * eigenvalues)))))
        return values[0] if len(values) == 1 else (values[0] + values[1]) / 2

    def cost(self, rates: int) -> float:
        return 250 * self._in_space + len(self._signs) * (20 + rates * (60 if self._in_space else 30))

    def footprint(self, rates: int) -> int:
        return 40 * self._in_space + len(self._signs) * (8 + rates * (6 if self._in_space else 3))

    def __str__(self) -> str:
        return "a contour integral over rotations" if self._in_space else "a Bessel function"

    @property
    def _in_space(self) -> bool:
        return len(self.form.columns) > 1 and self.form.columns.shape[1] == 3

    @property
    def _signs(self) -> tuple[int, ...]:
        return (1, -1) if self.form.mirrored and len(self.form.columns) > 1 else (1,)


def _over_sphere(dim: int, scales: Tensor, least: Tensor, norms: Tensor, squares: Tensor) -> Tensor:
    """``squares`` is the largest inner product, squared. At 0 a series stands in, since its root is not smooth."""
    values = at_each(_sphere(dim), scales * least, scales * (2 * root(squares)))
    if not needs_plain_torch() and squares.all():
        return values
    series = (-scales * norms).exp() * (1 + 2 / dim * scales.square() * torch.where(squares == 0, squares, 0))
    return torch.where(squares == 0, series, values)


def _horn_matrices() -> np.ndarray:
    """Entry (a, b) of the rotation by a unit quaternion q is ``qᵀ H[:, :, a, b] q``."""
    eye, cross = np.eye(3), np.cross(np.eye(3)[:, None], np.eye(3))
    horn = np.empty((4, 4, 3, 3))
    horn[0, 0], horn[0, 1:], horn[1:, 0] = eye, cross, cross
    both = np.einsum("ia,jb->ijab", eye, eye)
    horn[1:, 1:] = both + both.transpose(1, 0, 2, 3) - np.einsum("ij,ab->ijab", eye, eye)
    return horn.reshape(16, 3, 3)


_HORN = _horn_matrices()
# The rotations of the plane, and its reflections, are the unit combinations of two matrices each.
_PLANE = {sign: np.array([[[1, 0], [0, sign]], [[0, -sign], [1, 0]]], dtype=float) for sign in (1, -1)}


def _pair_up(matrices: np.ndarray, a: Tensor, b: Tensor) -> Tensor:
    """``Σ aᵀ M b`` over the points, for each matrix and each pair of rows."""
    moved = torch.einsum("cnpi,gij->gcnpj", a, torch.as_tensor(matrices).to(a))
    return moved.flatten(3) @ b.flatten(2).mT


def _measured_if_near(least: Tensor, norms: Tensor, a: Tensor, b: Tensor, w: Tensor, sign: int) -> Tensor:
    """The same distances and derivatives, with the digits that near pairs have lost restored by aligning them."""
    if needs_plain_torch():
        return least - least.detach().clamp_max(0)
    with torch.no_grad():
        batch, rows, columns = near = torch.nonzero(least < _NEAR * norms, as_tuple=True)
        a, b, w = a[batch, rows], b[batch, columns], w[batch, 0]
        left, _, right = torch.linalg.svd(b.mT @ (w * a))
        left[..., -1] *= sign * torch.linalg.det(left @ right).sign()[:, None]
        least[near] = (w * (a - b @ left @ right).square()).sum((1, 2))
    return least


class _Eigenvalues(Shortcut):
    """Of symmetric 4×4 matrices. Their derivative is finite where they coincide, unlike that of eigenvectors."""

    def of(self, matrices: Tensor) -> Tensor:
        return self(padded(matrices.flatten(1)))[:, : matrices[0].numel()].unflatten(1, matrices.shape[1:])

    def plain(self, *tensors: Tensor) -> Tensor:
        matrices = tensors[0].T.unflatten(1, (4, 4))
        values = torch.cat([torch.linalg.eigvalsh(run) for run in matrices.split(_MOST_MATRICES)]).T
        # Where two coincide, autograd's second derivative is noise. This zero has NaN as its own, and so says so.
        coincide = values.detach().diff(dim=0).amin(0) <= 1e-10 * values.detach().abs().amax(0)
        zero = torch.where(coincide, (tensors[0] - tensors[0].detach()).sum(0), 1).abs() ** 1.5 - (~coincide).to(values)
        return values + zero

    def forward(self, *tensors: Tensor) -> Tensor:
        from ..fused import jacobi  # Numba loads on first use

        values, self._order = torch.from_numpy(jacobi.eigenvalues(tensors[0].contiguous().numpy(force=True))).sort(0)
        return values

    def backward(self, upstream: Tensor, needs: Sequence[bool], *tensors: Tensor) -> list[Tensor]:
        from ..fused import jacobi

        unsorted = torch.empty_like(upstream).scatter_(0, self._order, upstream)
        return [torch.from_numpy(jacobi.gradient(tensors[0].contiguous().numpy(force=True), unsorted.numpy()))]


@cache
def _sphere(dim: int) -> Profile:
    steps = max(0, math.ceil(_DEBYE_ORDER - dim / 2 + 1))
    order = dim / 2 - 1 + steps
    setting = order, steps, _debye_series(order), _debye_series(order + 1)
    return Profile(integrals.over_sphere, setting=setting, gives_slopes=False, cost=30)


def _debye_series(order: float) -> np.ndarray:
    """``Σ uₖ(p) / orderᵏ`` for Debye's polynomials, scaled to 1 at p = 1. Highest power first."""
    p, term, total = Polynomial([0, 1]), Polynomial([1]), Polynomial([1])
    for _ in range(_DEBYE_TERMS):
        term = (p**2 * (1 - p**2) * term.deriv() / 2 + ((1 - 5 * p**2) * term).integ() / 8) / order
        total = total + term
    return (total / total(1)).coef[::-1].copy()


@cache
def _space() -> Profile:
    """Talbot's contour, as tuned by Trefethen, Weideman and Schmelzer (2006). Its lower half is the mirror image."""
    angles = np.arange(1, _CONTOUR_NODES, 2) * math.pi / _CONTOUR_NODES
    z = _CONTOUR_NODES * (0.5017 * angles / np.tan(0.6407 * angles) - 0.6122 + 0.2645j * angles)
    slopes = 0.5017 * (1 / np.tan(0.6407 * angles) - 0.6407 * angles / np.sin(0.6407 * angles) ** 2) + 0.2645j
    weights = np.exp(z) * slopes / 2
    contour = np.column_stack([z.real, z.imag, weights.real, weights.imag])
    return Profile(integrals.over_space, setting=contour, gives_slopes=False, cost=60)
