"""The average over shifts on the compiled loop. Batches, other devices and near pairs are left to torch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...groups.group import as_group
from ...groups.images import Images
from ..elementwise import at_each
from ..expressions import batch_of
from ..profiles import Profile
from ..shortcut import Shortcut, is_fusable
from ..tiled import TiledAverage
from .shifts import ShiftAverage

_MAX_RADIX = 64
_LANES = 64  # the most that a vector has


@dataclass(frozen=True, eq=False)
class FusedShiftAverage(ShiftAverage):
    def dense(self, x1: Tensor, x2: Tensor) -> Tensor:
        n, m = x1.shape[-2], x2.shape[-2]
        if not is_fusable(x1) or batch_of(self, x1, x2) or not self._stages or m < 8:
            return self._in_torch(x1).dense(x1, x2)
        rows, columns = x1[np.arange(n + n % 2) % n], x2[np.arange(m + -m % _LANES) % m]
        a, b, constant, floors = self.terms(rows, columns)
        a = a.nan_to_num(0, 0, 0)  # a bad row must not spoil its partner; the constant still shows it
        others = *self.leaf.norms(rows, columns), *self.leaf.theta.split(1, dim=-1)
        arguments = torch.stack(torch.broadcast_tensors(constant, *others, *[constant.detach()] * (4 - len(others))))
        first = self.transform(torch.fft.fftn, torch.complex(a[::2], a[1::2])).mT
        second = self.transform(torch.fft.ifftn, b).mT
        loop = _Correlations(self.leaf.profile, self.form.columns.shape[1:], self._stages, floors)
        values = loop(torch.view_as_real(first), torch.view_as_real(second), arguments)[:n, :m]
        values = values * (self.leaf.scale / self.count)
        near = torch.nonzero(loop.near[:n, :m], as_tuple=True)
        return values.index_put(near, self.diagonal(x1[near[0]], x2[near[1]])) if len(near[0]) else values

    def diagonal(self, x1: Tensor, x2: Tensor) -> Tensor:
        return self._in_torch(x1).diagonal(x1, x2)

    @cached_property
    def cost(self) -> float:
        transform = sum(radix + 4 for radix, _, _ in self._stages) / 20 if self._stages else 4
        return 100 + self.count * (transform + len(self.form.columns) / 2 + self.leaf.profile.cost)

    @cached_property
    def footprint(self) -> int:
        return max(128, self.form.columns.size // 16)

    @cached_property
    def _stages(self) -> tuple[tuple[int, int, int], ...]:
        """Empty if a side has a large prime factor, on which torch's FFT does better."""
        shape = self.form.columns.shape[1:]
        stages = tuple(s for axis, side in enumerate(shape) for s in _divide(side, math.prod(shape[axis + 1 :])))
        return stages if all(radix <= _MAX_RADIX for radix, _, _ in stages) else ()

    def _in_torch(self, x: Tensor) -> TiledAverage:
        identity = Images(as_group(None).on(x.shape[-1]), False)
        return TiledAverage(ShiftAverage(self.leaf, self.form), identity, identity, False, "")


def _divide(length: int, stride: int) -> Iterator[tuple[int, int, int]]:
    while length > 1:
        radix = next(radix for radix in (4, *range(2, length + 1)) if length % radix == 0)
        yield radix, length, stride
        length //= radix


@dataclass(eq=False)
class _Correlations(Shortcut):
    """From spectra of shape (rows / 2 or columns, shifts, channels, 2). See ``fused.correlation``."""

    profile: Profile
    shape: tuple[int, ...]
    stages: tuple[tuple[int, int, int], ...]
    floors: Tensor

    def plain(self, *tensors: Tensor) -> Tensor:
        rows, columns = (torch.view_as_complex(part.contiguous()) for part in tensors[:2])
        spectra = torch.einsum("ifc,jfc->ijf", rows, columns).unflatten(-1, self.shape)
        s = torch.fft.ifftn(spectra, dim=tuple(range(2, spectra.dim())), norm="forward").flatten(2)
        constant, *others = tensors[2][: 2 if self.profile.gives_slopes else 5, ..., None]
        s = torch.stack([s.real, s.imag], dim=1).flatten(0, 1) + constant
        return at_each(self.profile, s.clamp_min(self.floors[..., None]), *others).sum(-1)

    def forward(self, *tensors: Tensor) -> Tensor:
        sums = torch.empty_like(self.floors)
        self.near = self._run(False, sums, tensors)[2][0] < self.floors
        return sums

    def backward(self, upstream: Tensor, needs: Sequence[bool], *tensors: Tensor) -> Sequence[Tensor]:
        d_rows, d_columns, d_arguments = self._run(True, upstream, tensors)
        return d_rows.sum(0), d_columns.mT.reshape(tensors[1].shape), d_arguments

    def _run(self, backward: bool, sums: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
        from ..fused import correlation, lanes, threads  # Numba loads on first use

        rows, columns, arguments = (np.ascontiguousarray(tensor.numpy(force=True)) for tensor in tensors)
        dtype, width = rows.dtype, lanes.lane_count(rows.dtype)
        blocks = len(columns) // width
        packed = threads.aligned(dtype, blocks, columns[0].size, width)
        packed[:] = columns.reshape(blocks, width, -1).mT
        given, steps = correlation.Spectra(rows, packed, arguments), correlation.plan(self.stages, dtype.char)
        out = np.empty((blocks, *rows.shape), dtype), np.zeros(packed.shape, dtype), np.empty_like(arguments)
        loop = correlation.compiled(self.profile.function, self.profile.gives_slopes, backward, dtype.char)

        def run(data: Any, block: int) -> None:
            own = correlation.Spectra(out[0][block], *out[1:])
            loop(steps, given, self.floors.numpy(), self.profile.setting, sums.numpy(force=True), own, data, block)

        count = min(blocks, threads.divide(sums.numel() * rows.shape[1])[0])
        scratches = [threads.aligned(dtype, 2 * rows.shape[1] + 4 * _MAX_RADIX, width) for _ in range(count)]
        list(threads.run_all(range(blocks), run, scratches))
        return list(map(torch.from_numpy, out))
