"""Cuts a fused sum into tiles."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ...groups.images import Images, table_pairs
from ..expressions import batch_of, on_both
from ..leaves import Profiled
from ..profiles import Profile
from ..tiled import TERM_WIDTH
from . import diagonal, panels, tables
from .compiling import Array
from .lanes import lane_count
from .threads import divide, run_all, run_over
from .tiles import Problem, make_tile

Bounds = tuple[int, int, int, int, int, int]
Loop = Callable[..., None]
Result = TypeVar("Result")

_MAX_TABLE = 1 << 17
_MAX_SIDE = 256
_UNUSED = np.empty((0, 0))


@dataclass(frozen=True)
class FusedSum:
    """The ``Loops`` of the CPU. Its arrays have one batch dimension, and its results have ``batch``."""

    batch: torch.Size
    profile: Profile
    left: Images
    right: Images
    columns: np.ndarray
    x: Array
    y: Array
    weights: Array
    theta: Array
    scale: Array
    symmetric: bool

    @classmethod
    def of(cls, leaf: Profiled, left: Images, right: Images, x: Tensor, y: Tensor, symmetric: bool) -> "FusedSum":
        batch = batch_of(leaf, x, y)
        columns = leaf.structure.columns_read(left.listing.width)

        def flat(tensor: Tensor, width: int = 0) -> Array:
            values, shape = tensor.numpy(force=True), (tensor.shape[-2], width or tensor.shape[-1])
            array = np.empty((*batch, *shape), values.dtype)
            array[...] = values
            return array.reshape(-1, *shape)

        parameters = flat(leaf.weights, len(columns))[:, 0], flat(leaf.theta)[:, 0], flat(leaf.scale).ravel()
        return cls(batch, leaf.profile, left, right, columns, *on_both(flat, x, y), *parameters, symmetric)

    def values(self, with_stretch: bool) -> list[Tensor]:
        shape = (len(self.x), self.x.shape[1], self.y.shape[1])

        def part(problem: Problem) -> tuple[Array, Array]:
            matrices = np.empty(shape, self.x.dtype), np.empty(shape if with_stretch else (0, 0, 0), self.x.dtype)
            list(self._run(problem, False, lambda loop, bounds: loop(bounds, *matrices, _UNUSED)))
            return matrices

        parts = map(part, self._problems())
        matrix, stretch = next(parts)
        for more, more_stretch in parts:
            matrix += more
            stretch += more_stretch
        return [self._as_tensor(matrix), self._as_tensor(stretch)] if with_stretch else [self._as_tensor(matrix)]

    def gradients(self, upstream: Tensor, with_y: bool) -> list[Tensor | None]:
        given = upstream.reshape(-1, *upstream.shape[-2:]).contiguous().numpy(force=True)
        d_y = np.zeros(self.y.shape if with_y else (0, 0, 0), self.x.dtype)
        d_parameters = np.zeros((len(self.x), len(self.columns) + 1 + self.theta.shape[1]))

        def run_job(loop: Loop, bounds: Bounds) -> tuple[Bounds, Array, Array]:
            b0, b1, _, _, c0, c1 = bounds
            parts = np.zeros_like(d_y[b0:b1, c0:c1]), np.zeros_like(d_parameters[b0:b1])
            loop(bounds, given, *parts)
            return bounds, *parts

        for problem in self._problems():
            # Summed in a fixed order, so that the result does not depend on which thread was faster.
            for (b0, b1, _, _, c0, c1), y_part, parameters_part in self._run(problem, True, run_job):
                d_y[b0:b1, c0:c1] += y_part
                d_parameters[b0:b1] += parameters_part
        return [self._as_tensor(d_y) if with_y else None, *self._split(d_parameters)]

    def diagonal(self) -> Tensor:
        sums = self._in_blocks(0)
        self._run_diagonal(sums, np.empty((0, 0, 0), sums.dtype), _UNUSED)
        return self._as_tensor(sums.reshape(len(sums), -1)[:, : self.x.shape[1]].copy())

    def diagonal_gradients(self, upstream: Tensor) -> list[Tensor]:
        _, rows, readings = self.x.shape
        given = self._in_blocks(upstream.numpy(force=True).reshape(-1, rows))
        batch, blocks, lanes = given.shape
        d_points = np.zeros((batch * blocks, 2 * readings, lanes), given.dtype)
        d_parameters = np.zeros((batch * blocks, len(self.columns) + 2))
        self._run_diagonal(given, d_points, d_parameters)
        both = d_points.mT.reshape(batch, -1, 2, readings)[:, :rows]
        d_x, d_y = self._as_tensor(both[:, :, 0]), self._as_tensor(both[:, :, 1])
        return [d_x, d_y, *self._split(d_parameters.reshape(batch, blocks, -1).sum(1))]

    def _as_tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array.reshape(*self.batch, *array.shape[1:]))

    def _in_blocks(self, values: Array) -> Array:
        """One value for each row, and 0 in the spare lanes."""
        (batch, rows, _), lanes = self.x.shape, lane_count(self.x.dtype)
        padded = np.zeros((batch, rows + -rows % lanes), self.x.dtype)
        padded[:, :rows] = values
        return padded.reshape(batch, -1, lanes)

    def _run_diagonal(self, sums: Array, d_points: Array, d_parameters: Array) -> None:
        loop = diagonal.compiled(self.profile.function, self.profile.radial, len(d_points) > 0, sums.dtype.char)
        for problem in self._problems():
            arguments = sums, problem, np.arange(self.x.shape[2]), d_points, d_parameters
            work = self.x.shape[2] + _entry_work(problem, self.profile.cost)
            run_over(loop, sums.size, work, arguments, diagonal.scratch_size(problem))

    def _split(self, d_parameters: Array) -> list[Tensor]:
        """The gradients of the weights, ``theta`` and the scale."""
        width = len(self.columns)
        parts = d_parameters[:, :width], d_parameters[:, width + 1 :], d_parameters[:, width, None] / self._terms
        return [self._as_tensor(part[:, None].astype(self.x.dtype)) for part in parts]

    @property
    def _terms(self) -> int:
        return self.left.count * self.right.count

    def _problems(self) -> Iterator[Problem]:
        """The sum, cut into runs of elements whose tables stay small."""
        parameters = self.weights, self.theta, self.scale / self._terms, self.profile.setting
        for left, right in table_pairs(self.left, self.right, self.columns, _MAX_TABLE):
            yield Problem(self.x, self.y, left, right, *parameters, self.symmetric)

    def _run(self, problem: Problem, backward: bool, run_job: Callable[[Loop, Bounds], Result]) -> Iterator[Result]:
        """The results of all jobs, in order. Each thread has the loop with working memory of its own."""
        profile, dtype, width = self.profile, self.x.dtype, len(self.columns)
        jobs, threads = _plan(problem, profile.cost)
        rows, blocks = jobs[0][3], -(-jobs[0][5] // lane_count(dtype))
        make_work: Callable[[], tuple]
        if profile.radial and not profile.reads_norms and (cells := tables.cells_of(problem.left)):
            loop = tables.compiled(profile.function, backward, dtype.char)
            make_work = partial(tables.make_table, dtype, cells)
        else:
            loop = panels.compiled(profile.function, profile.radial, profile.reads_norms, backward, dtype.char)
            make_work = partial(panels.make_panel, dtype, width, blocks)
        loops = [partial(loop, problem, make_tile(dtype, width, rows, blocks), make_work()) for _ in range(threads)]
        return run_all(jobs, run_job, loops)


def _entry_work(problem: Problem, cost: float) -> float:
    return len(problem.left) * len(problem.right) * (cost + problem.left.shape[1] / TERM_WIDTH)


def _plan(problem: Problem, cost: float) -> tuple[list[Bounds], int]:
    """Tiles that write to different entries, enough of them to share out evenly, and a number of threads."""
    batch, rows, columns = len(problem.x), problem.x.shape[1], problem.y.shape[1]
    lanes = lane_count(problem.x.dtype)
    entry_work = _entry_work(problem, cost)
    work = batch * rows * max(columns, lanes) * entry_work / (2 if problem.symmetric else 1)
    threads, job_work = divide(work)
    entries = max(1, int(job_work / entry_work))

    width = min(columns, _MAX_SIDE, lanes * max(1, 4 * math.isqrt(entries) // lanes))
    height = min(rows, _MAX_SIDE, max(1, entries // max(width, lanes)))
    depth = max(1, entries // (height * max(width, lanes)))
    jobs = [
        (b, min(b + depth, batch), r, min(r + height, rows), c, min(c + width, columns))
        for b, r, c in product(range(0, batch, depth), range(0, rows, height), range(0, columns, width))
        if not problem.symmetric or c < r + height
    ]
    return jobs, min(threads, len(jobs))
