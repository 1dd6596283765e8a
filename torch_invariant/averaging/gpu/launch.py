"""Cuts a fused sum into programs, and adds up what they write."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce
from typing import NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from ...groups.images import Images, table_pairs
from ..expressions import batch_of, on_both
from ..leaves import Profiled
from . import jobs, terms
from .tracing import traced

BLOCK = terms.BLOCK.value
_WEIGHTS = terms.WEIGHTS.value

_PROGRAMS = 1 << 14  # several times what a large GPU runs at once, so that none of it idles for long at the end
_LEAST_TERMS = 8  # in a share
_MAX_TABLE = 1 << 19
_MAX_LAUNCH = 10**11  # terms. An interrupt has to wait for a launch, and a display driver ends a long one
_MAX_PARTIAL_SUMS = 1 << 25
_TILE_BYTES = 32  # for each column
_SHORT_PROFILE = 40  # operations. A longer profile keeps a thread busy with one row, and would spill with more
_OPTIONS = {"num_warps": 1, "num_stages": 1, "maxnreg": 255, "enable_fp_fusion": True}


class _Launch(NamedTuple):
    """A run of elements, and how many programs divide its work for each block."""

    left: Tensor
    right: Tensor
    strips: int
    shares: int


@dataclass(frozen=True)
class GpuSum:
    """The ``Loops`` of a GPU, which can also multiply by a vector. ``x`` and ``y`` are readings."""

    leaf: Profiled
    left: Images
    right: Images
    x: Tensor
    y: Tensor
    triangle: bool
    most_programs: int | None = None
    """For a check, in which a small case must take the long loops of a large one."""

    def values(self, with_stretch: bool) -> list[Tensor]:
        def parts(launch: _Launch) -> list[Tensor]:
            shape = (*self._batch, self._n, self._m)
            outputs = [self.x.new_empty(launch.shares, *shape) for _ in range(1 + with_stretch)]
            self._run(jobs.matrix, launch, self._parameters, *outputs)
            return [_over_first(output) for output in outputs]

        return _add_up(map(parts, self._launches(self._n)))

    def gradients(self, upstream: Tensor, with_y: bool) -> list[Tensor | None]:
        d_y, *d_parameters = self._gradients(jobs.matrix_gradients, upstream, self._n, with_y=with_y)
        return [d_y if with_y else None, *d_parameters]

    def diagonal(self) -> Tensor:
        def parts(launch: _Launch) -> list[Tensor]:
            output = self.x.new_empty(launch.shares, *self._batch, self._m)
            self._run(jobs.diagonal, launch, self._parameters, output)
            return [_over_first(output)]

        return _add_up(map(parts, self._launches(rows=1)))[0]

    def diagonal_gradients(self, upstream: Tensor) -> list[Tensor]:
        exchanged = replace(self, left=self.right, right=self.left, x=self.y, y=self.x)
        d_x = exchanged._gradients(jobs.diagonal_gradients, upstream, rows=1)[0]
        return [d_x, *self._gradients(jobs.diagonal_gradients, upstream, rows=1)]

    def product(self, vector: Tensor) -> Tensor:
        """``vector @ matrix``, for a sum with no batch."""
        if not self.triangle:
            return self._products(vector)[0]
        # Each block of columns has a sum of its own for every row, so only so many can run together.
        result = torch.zeros_like(vector)
        step = BLOCK * max(1, _MAX_PARTIAL_SUMS // self._n)
        for start in range(0, self._n, step):
            trapezium = replace(self, x=self.x[start:], y=self.y[start : start + step])
            by_column, by_row = trapezium._products(vector[start:])
            result[start : start + step] += by_column
            result[start:] += by_row
        return result

    def _products(self, vector: Tensor) -> list[Tensor]:
        def parts(launch: _Launch) -> list[Tensor]:
            by_column = vector.new_empty(launch.shares * launch.strips, self._m)
            by_row = vector.new_zeros(launch.shares * self._blocks, self._n if self.triangle else 1)
            self._run(jobs.product, launch, vector.contiguous(), by_column, by_row)
            return [by_column.sum(0), by_row.sum(0)]

        return _add_up(map(parts, self._launches(self._n)))

    def _gradients(self, job: triton.JITFunction, upstream: Tensor, rows: int, with_y: bool = True) -> list[Tensor]:
        """Those of ``y`` (empty unless asked), the weights, ``theta`` and the scale."""
        parameter_count = self._parameters.shape[-1]
        y_gradients = self.y.shape[-1] if with_y else 0
        sums_each = parameter_count + y_gradients
        given = upstream.contiguous()

        def parts(launch: _Launch) -> list[Tensor]:
            output = given.new_zeros(launch.shares, *self._batch, launch.strips, sums_each, self._blocks * BLOCK)
            self._run(job, launch, given, output, backward=True, y_gradients=y_gradients)
            return [output.sum((0, -3))]

        by_column = _add_up(map(parts, self._launches(rows, sums_each)))[0].mT[..., : self._m, :]
        d_parameters = by_column[..., :parameter_count].sum(-2, keepdim=True)
        d_scale, d_theta, d_weights = d_parameters.tensor_split([terms.THETA.value, _WEIGHTS], dim=-1)
        d_theta = d_theta[..., : self.leaf.theta.shape[-1]]
        return [by_column[..., parameter_count:], d_weights, d_theta, d_scale / self._term_count]

    def _launches(self, rows: int, sums_each: int = 1) -> Iterator[_Launch]:
        """Programs divide the rows first, and then the terms. Each keeps ``sums_each`` numbers for every column."""
        programs = min(self.most_programs or _PROGRAMS, _MAX_PARTIAL_SUMS // (sums_each * BLOCK))
        wanted = max(1, programs // (self._batch.numel() * self._blocks))
        strips = min(wanted, triton.cdiv(rows, self._height))
        most_terms = max(terms.RUN.value, _MAX_LAUNCH // (self._batch.numel() * rows * self._m))
        table_size = min(_MAX_TABLE, most_terms * self.left.listing.width)
        for tables in table_pairs(self.left, self.right, self._columns, table_size):
            left, right = (_on_device(table.tobytes(), len(table), self.x.device) for table in tables)
            shares = min(wanted // strips, triton.cdiv(len(left) * len(right), _LEAST_TERMS))
            yield _Launch(left, right, strips, shares)

    def _run(
        self,
        job: triton.JITFunction,
        launch: _Launch,
        given: Tensor,
        *outputs: Tensor,
        backward: bool = False,
        y_gradients: int = 0,
    ) -> None:
        left, right, strips, shares = launch
        profile = self.leaf.profile
        constants = job, traced(profile, backward=backward).function, profile.radial, self._height
        tensors = given, outputs, *self._points, self._parameters, left, right
        sizes = self._n, self._m, self.x.shape[-1], len(self._columns), len(left), len(left) * len(right), strips
        grid = self._batch.numel() * self._blocks * strips, shares
        with torch.cuda.device_of(self.x):
            jobs.run[grid](*constants, *tensors, *sizes, int(self.triangle), y_gradients, **_OPTIONS)

    @cached_property
    def _points(self) -> tuple[Tensor, Tensor]:
        """With shape (batch, readings, whole blocks of points). The last point fills the spare places."""

        def packed(points: Tensor) -> Tensor:
            by_reading = points.expand(*self._batch, -1, -1).reshape(-1, *points.shape[-2:]).mT
            return torch.nn.functional.pad(by_reading, (0, -points.shape[-2] % BLOCK), "replicate").contiguous()

        return on_both(packed, self.x, self.y)

    @cached_property
    def _parameters(self) -> Tensor:
        """In the order that ``terms`` names. Each term's share of the mean is part of the scale."""
        leaf = self.leaf
        parts = (leaf.scale / self._term_count, 1), (leaf.theta, 2), (leaf.weights, len(self._columns))
        return torch.cat([values.expand(*self._batch, 1, width) for values, width in parts], dim=-1).contiguous()

    @cached_property
    def _height(self) -> int:
        """The rows in a tile, each of which takes registers."""
        is_short = traced(self.leaf.profile, backward=False).length <= _SHORT_PROFILE
        return _TILE_BYTES // self.x.element_size() if is_short else 1

    @cached_property
    def _batch(self) -> torch.Size:
        return batch_of(self.leaf, self.x, self.y)

    @cached_property
    def _columns(self) -> np.ndarray:
        return self.leaf.structure.columns_read(self.left.listing.width)

    @property
    def _n(self) -> int:
        return self.x.shape[-2]

    @property
    def _m(self) -> int:
        return self.y.shape[-2]

    @property
    def _blocks(self) -> int:
        return -(-self._m // BLOCK)

    @property
    def _term_count(self) -> int:
        return self.left.count * self.right.count


@lru_cache(32)
def _on_device(table: bytes, count: int, device: torch.device) -> Tensor:
    """A copy to the device would wait for all work that is queued there, so the last few tables are kept."""
    return torch.tensor(np.frombuffer(table, np.int64).reshape(count, -1), device=device)


def _over_first(partial_sums: Tensor) -> Tensor:
    # Detached, since autograd would forbid changing a view in place.
    return partial_sums[0].detach() if len(partial_sums) == 1 else partial_sums.sum(0)


def _add_up(parts: Iterator[list[Tensor]]) -> list[Tensor]:
    return reduce(lambda totals, more: list(map(Tensor.add_, totals, more)), parts)
