"""Groups of rotations, and their products with finite groups."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import combinations
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from .action import Matrix, Table
from .columns import Columns, flatten, is_count, plain, position, read_blocks
from .factoring import product_of, turns_of
from .forms import Turns
from .group import Group
from .listing import Listing, linked


class Rotations(Group):
    """All rotations about the origin of ``points`` vectors in ``dim`` dimensions, which turn together.

    Args:
        dim: the dimension of each vector, from 2. Above 3 there can be only one vector.
        points: the number of vectors. If ``columns`` is a list of blocks, it is found from that.
        columns: the columns of each vector in turn, as a flat list or as one block for each vector. By default they are
            the first ``dim * points``.
        tolerance: the error allowed to the quadrature, relative to the largest variance. Quadrature is used for a base
            kernel whose average has no closed form.

    >>> (Rotations(3, points=2) * Orthogonal(2, columns=[6, 7])).order
    inf
    """

    is_finite = False
    _mirrored = False

    def __init__(self, dim: int, points: int = 1, columns: Columns | None = None, tolerance: float = 1e-10) -> None:
        dim, points = plain(dim), plain(points)
        if not is_count(dim, least=2) or not is_count(points):
            raise ValueError(
                f"dim must be a whole number from 2, and points from 1; found {dim!r} and {points!r}. For one "
                "dimension, use SignFlips."
            )
        blocks = read_blocks(dim * points if columns is None else columns)
        points = len(blocks) if points == 1 and len(blocks[0]) == dim else points
        if len(flatten(blocks)) != dim * points or len(blocks[0]) not in (1, dim):
            raise ValueError(f"{points} point(s) in {dim} dimensions take {dim} columns each; found {columns!r}.")
        if dim > 3 and points > 1:
            raise ValueError(
                f"Rotations of several points have no feasible average in {dim} dimensions. Use from_sampler, or give "
                "a plain kernel the points' inner products."
            )
        if not isinstance(tolerance, Real) or not 0 < float(tolerance) < 1:
            raise ValueError(f"tolerance must be a number between 0 and 1; found {tolerance!r}.")
        super().__init__(flatten(blocks), dim, points, flatten(blocks), float(tolerance))

    @cached_property
    def form(self) -> Turns:
        dim, points, _, tolerance = self.arguments
        return Turns(np.reshape(self.columns, (points, dim)), self._mirrored, tolerance)

    def resolve(self, names: Sequence[str]) -> Group:
        dim, points, columns, tolerance = self.arguments
        return type(self)(dim, points, [position(column, list(names)) for column in columns], tolerance)

    def _make_listing(self, whole: Group, positions: list[int], width: int) -> Listing:
        return TurningListing(whole, positions, width)

    def _shown_arguments(self) -> tuple[object, ...]:
        return self.arguments[: 2 if self.columns == tuple(range(len(self.columns))) else 3]


class Orthogonal(Rotations):
    """All rotations and reflections about the origin of ``points`` vectors in ``dim`` dimensions, applied together.

    Args:
        dim: the dimension of each vector, from 2. Above 3 there can be only one vector.
        points: the number of vectors. If ``columns`` is a list of blocks, it is found from that.
        columns: the columns of each vector in turn, as a flat list or as one block for each vector. By default they are
            the first ``dim * points``.
        tolerance: the error allowed to the quadrature, relative to the largest variance. Quadrature is used for a base
            kernel whose average has no closed form.

    >>> round(Orthogonal(2).random_images([3.0, 4.0]).norm().item(), 6)
    5.0
    """

    _mirrored = True


class TurningListing(Listing):
    """``turns`` on disjoint columns, and a ``finite`` group that maps them to each other. It cannot be listed."""

    def __init__(self, group: Group, positions: list[int], width: int) -> None:
        super().__init__(group, positions, width)
        self.turns = turns_of(group)
        self.finite = product_of(tuple(factor for factor in group.factors if factor.is_finite)).on(width)
        overlap = any(np.intersect1d(a.columns, b.columns).size for a, b in combinations(self.turns, 2))
        if overlap or not (self.finite.order == 1 or all(map(self._keeps_turns, (False, True)))):
            raise ValueError(
                f"{group!r} has no feasible average, since its factors do not commute. Rotations may share no "
                "columns, and a finite factor may only reorder, turn or mirror whole points about the origin. Name "
                "the rotations that they generate, use a subgroup, or use from_sampler."
            )

    def generator_images(self, x: Tensor) -> Iterator[Tensor]:
        random = np.random.default_rng(0)
        yield from self.finite.generator_images(x)
        for turns in self.turns:
            yield from turned(x, turns, random_rotations(turns, 4, random))

    def random_images(self, x: Tensor, random: np.random.Generator) -> Tensor:
        x = self.finite.random_images(x, random)
        for turns in self.turns:
            points = x[:, turns.columns]
            if points.shape[1] == 1:  # any direction will do, which saves a large matrix for each row
                directions = torch.from_numpy(random.standard_normal(points.shape)).to(x)
                points = directions * (points.norm(dim=-1) / directions.norm(dim=-1))[..., None]
            else:
                points = points @ torch.from_numpy(random_rotations(turns, len(x), random)).to(x)
            x = with_points(x, turns, points)
        return x

    def mean_image(self, x: Tensor) -> Tensor:
        columns = np.concatenate([turns.columns.ravel() for turns in self.turns])
        return self.finite.mean_image(x).index_fill(-1, torch.as_tensor(columns, device=x.device), 0)

    @cached_property
    def column_orbits(self) -> Table:
        labels = self.finite.column_orbits
        pairs = np.concatenate([[t.columns[:, :-1].ravel(), t.columns[:, 1:].ravel()] for t in self.turns], axis=1)
        return linked(labels.max() + 1, *labels[pairs])[labels]

    @property
    def is_isometry(self) -> bool:
        return self.finite.is_isometry

    @property
    def only_reorders_and_flips(self) -> bool:
        return False

    @property
    def fixes_origin(self) -> bool:
        return self.finite.fixes_origin

    def _keeps_turns(self, mirrored: bool) -> bool:
        """Whether each finite generator maps an arbitrary small rotation to another."""
        turns = [form for form in self.turns if form.mirrored == mirrored]
        small = _small_rotation(turns, np.random.default_rng(0).random((self.width, self.width)))
        for affine in self.finite.affine_maps:
            linear, offset = np.split(affine.toarray(), [self.width], axis=1)
            moved = linear @ small @ np.linalg.inv(linear)
            if not np.allclose(moved, _small_rotation(turns, moved)) or not np.allclose(moved @ offset, 0):
                return False
        return True


def turned(x: Tensor, turns: Turns, matrices: Matrix) -> Tensor:
    """The images of (..., rows, width) under each matrix, as (..., matrices, rows, width)."""
    points = torch.einsum("...npb,gab->...gnpa", x[..., turns.columns], torch.as_tensor(matrices).to(x))
    return with_points(x[..., None, :, :], turns, points)


def with_points(x: Tensor, turns: Turns, points: Tensor) -> Tensor:
    columns = torch.as_tensor(turns.columns.ravel(), device=x.device)
    return x.expand(*points.shape[:-2], -1).index_copy(-1, columns, points.flatten(-2))


def random_rotations(turns: Turns, count: int, random: np.random.Generator) -> Matrix:
    dim = turns.columns.shape[1]
    matrices, triangles = np.linalg.qr(random.standard_normal((count, dim, dim)))
    matrices = matrices * np.sign(triangles.diagonal(axis1=1, axis2=2))[:, None]
    if not turns.mirrored:
        matrices[..., 0] *= np.sign(np.linalg.det(matrices))[:, None]
    return matrices


def _small_rotation(turns: list[Turns], matrix: Matrix) -> Matrix:
    """The nearest matrix that is the derivative of some rotation."""
    nearest = np.zeros_like(matrix)
    for form in turns:
        blocks = form.columns[:, :, None], form.columns[:, None, :]
        mean = matrix[blocks].mean(0)
        nearest[blocks] = (mean - mean.T) / 2
    return nearest
