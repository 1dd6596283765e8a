"""The average over rotations of a kernel that has no closed form, by a rule that is fine enough."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial

import numpy as np
import torch
from scipy import special
from scipy.spatial.transform import Rotation
from torch import Tensor

from ..groups.action import Matrix
from ..groups.continuous import turned, with_points
from ..groups.forms import Turns
from ..groups.images import Images, Run
from ..groups.listing import Listing
from .expressions import Average, Expression, on_both
from .operations import root
from .tiled import TiledAverage

MAX_TERMS = 300_000
# Primes, so that two rules in a row never miss the same frequency.
_SIZES = (3, 5, 7, 11, 17, 23, 31, 43, 59, 79, 107, 151, 227, 347, 521, 787, 1181, 1777, 2671, 4007)


@dataclass(frozen=True, eq=False)
class Quadrature(Average):
    """``inner`` averaged over ``turns``, on the sides that are asked for."""

    inner: Expression
    listing: Listing
    turns: Turns
    left: bool
    right: bool
    symmetric: bool
    by_angle: bool
    """Whether only the lengths of two vectors and the angle between them matter."""
    reason: str

    def dense(self, x1: Tensor, x2: Tensor) -> Tensor:
        x1, x2 = on_both(self._upright, x1, x2)
        rule = self._fine_enough(x1, x2)
        rule.check_size(x1.shape[:-1].numel() * x2.shape[-2], x1.device)
        return rule.dense(x1, x2)

    def diagonal(self, x1: Tensor, x2: Tensor) -> Tensor:
        x1, x2 = on_both(self._upright, x1, x2)
        return self._fine_enough(x1, x2).diagonal(x1, x2)

    def method(self, device: torch.device) -> str:
        kind = "double" if self.left and self.right else "single"
        return f"{kind} quadrature to {self.turns.tolerance:g}: {self.reason}"

    def check_size(self, entries: int, device: torch.device) -> None:
        self._rule(_SIZES[1]).check_size(entries, device)  # the least that it can take

    def scaled(self, factor: Tensor) -> Expression:
        return replace(self, inner=self.inner.scaled(factor))

    @cached_property
    def cost(self) -> float:
        return 100 * self._rule(_SIZES[6]).cost  # it may need far more nodes, or fail: a last resort

    def _rule(self, size: int) -> TiledAverage:
        nodes, fixed = _Nodes(self.listing, True, self.turns, self.by_angle, size), Images(self.listing, False)
        sides = (nodes if moves else fixed for moves in (self.left, self.right))
        return TiledAverage(self.inner, *sides, self.symmetric, self.reason)  # type: ignore[call-arg, arg-type]

    def _upright(self, x: Tensor) -> Tensor:
        if not self.by_angle:
            return x
        length = root(x[..., self.turns.columns].square().sum(-1, keepdim=True))
        return with_points(x, self.turns, torch.nn.functional.pad(length, (0, self.turns.columns.size - 1)))

    @torch.no_grad()
    def _fine_enough(self, x1: Tensor, x2: Tensor) -> TiledAverage:
        """A point against its own images is where the integrand is sharpest, so the diagonals decide."""
        rows = torch.cat([x.flatten(0, -2) for x in ((x1,) if x2 is x1 else (x1, x2))])
        rows = rows[rows.isfinite().all(-1)]
        farthest = rows[..., self.turns.columns.ravel()].norm(dim=-1).argsort(descending=True)[:2]
        level = 0
        for x in (rows[farthest], rows) if len(rows) else ():  # two rows first, which is enough to refuse most
            level = self._first_to_settle(x, level)
        return self._rule(_SIZES[level + 1])

    def _first_to_settle(self, x: Tensor, start: int) -> int:
        rounding, largest = 64 * torch.finfo(x.dtype).eps, self.inner.diagonal(x, x).abs().max()
        coarse, error = self._rule(_SIZES[start]).diagonal(x, x), math.inf
        for level, size in enumerate(_SIZES[start + 1 :], start):
            if (rule := self._rule(size)).terms > MAX_TERMS:
                break
            rule.check_size(len(x), x.device)
            fine = rule.diagonal(x, x)
            change, scale = (fine - coarse).abs().max(), fine.abs().max()
            missed = self.by_angle and scale == 0 < largest and size < _SIZES[-1]  # no node lies on the peak itself
            if not change > self.turns.tolerance * scale + rounding * largest and not missed:
                return level
            coarse, error = fine, (change / scale).item()
        raise ValueError(
            f"The quadrature over {self.listing.group!r} does not reach its tolerance of {self.turns.tolerance:g}, "
            f"only {error:.0e}: the base is too rough or its lengthscale too short. It is needed because "
            f"{self.reason}. Give the group a larger tolerance=, use an RBF, Matérn or rational quadratic base with "
            "tied lengthscales, or use from_sampler."
        )


@dataclass(frozen=True, eq=False)
class _Nodes(Images):
    turns: Turns
    by_angle: bool
    size: int

    @property
    def count(self) -> int:
        if self.by_angle:
            return self.size
        rotations = self.size if self.turns.columns.shape[1] == 2 else self.size**2 * (self.size + 1) // 2
        return rotations * (1 + self.turns.mirrored)

    def runs(self, step: int) -> Iterator[Run]:
        dim = self.turns.columns.shape[1]
        matrices, shares = _angles(dim, self.size) if self.by_angle else _rotations(dim, self.size, self.turns.mirrored)
        turns = replace(self.turns, columns=self.turns.columns[:, : matrices.shape[-1]])
        for start in range(0, self.count, step):
            yield Run(
                partial(turned, turns=turns, matrices=matrices[start : start + step]), shares[start : start + step]
            )


@lru_cache(32)
def _angles(dim: int, size: int) -> tuple[Matrix, Matrix]:
    """Gauss's rule in the angle itself, which copes with a kink where two vectors coincide."""
    nodes, weights = special.roots_legendre(size)
    angles = (nodes + 1) * math.pi / 2
    shares = weights * np.sin(angles) ** (dim - 2)
    return _in_plane(angles), shares / shares.sum()


@lru_cache(32)
def _rotations(dim: int, size: int, mirrored: bool) -> tuple[Matrix, Matrix]:
    """A rule that is exact for polynomials below this degree, with the identity among its nodes."""
    angles = np.arange(size) * 2 * math.pi / size
    if dim == 2:
        matrices, shares = _in_plane(angles), np.ones(size)
    else:
        cosines, weights = special.roots_legendre((size + 1) // 2)
        euler = np.stack(np.meshgrid(angles, np.arccos(cosines), angles, indexing="ij"), axis=-1)
        matrices = Rotation.from_euler("zyz", euler.reshape(-1, 3)).as_matrix()
        matrices, shares = matrices @ matrices[0].T, np.broadcast_to(weights[:, None], euler.shape[:3]).ravel()
    if mirrored:
        matrices, shares = np.concatenate([matrices, matrices * [-1, 1, 1][:dim]]), np.tile(shares, 2)
    return matrices, shares / shares.sum()


def _in_plane(angles: Matrix) -> Matrix:
    return np.moveaxis(np.array([[np.cos(angles), -np.sin(angles)], [np.sin(angles), np.cos(angles)]]), -1, 0)
