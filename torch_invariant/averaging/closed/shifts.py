"""Any profile averaged over shifts, with the inner products at all of them from one FFT."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from ...groups.forms import Shifts
from ..distances import centre_of, squared_distances
from ..pieces import Contribution, Piece, add_up, needs_plain_torch
from .base import ClosedForm

_MEASURED_NUMBERS = 1 << 20


@dataclass(frozen=True, eq=False)
class ShiftAverage(ClosedForm):
    form: Shifts

    def dense(self, x1: Tensor, x2: Tensor) -> Tensor:
        (a, b, constant, floors), shape = self.terms(x1, x2), self.form.columns.shape[1:]
        first, second = (self.transform(torch.fft.rfftn, x) for x in (a, b))
        spectra = (first[..., :, None, :, :] * second.conj()[..., None, :, :, :]).sum(-2)
        s = torch.fft.irfftn(spectra.unflatten(-1, (*shape[:-1], -1)), shape).flatten(-len(shape)) + constant[..., None]
        if self.leaf.profile.radial:
            self._measure_if_near(s, floors, x1, x2)
        lengths = self.leaf.norms(x1, x2)
        lengths = lengths and (lengths[0], lengths[1].repeat_interleave(self.count, dim=-1))
        return self.leaf.scale * self.leaf.at(s.flatten(-2), *lengths).unflatten(-1, s.shape[-2:]).mean(-1)

    def terms(self, x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """``a``, ``b`` and ``constant`` such that the profile takes ``constant + Σ a[k + t] b[k]`` at shift ``t``.

        Last comes the floor below which that has lost too many digits.
        """
        weights, moves = self.leaf.column_weights(x1.shape[-1]), np.zeros(x1.shape[-1], dtype=bool)
        moves[self.form.columns] = True
        a, b, w = (x[..., self.form.columns.reshape(len(self.form.columns), -1)] for x in (x1, x2, weights))
        c, d, v = (x[..., np.flatnonzero(~moves)] for x in (x1, x2, weights))
        if not self.leaf.profile.radial:
            constant = (v * c) @ d.mT + 0 * a.sum((-2, -1))[..., None]
            return w * a, b, constant, torch.full_like(constant, -torch.inf)
        centre = centre_of(a.mean(-1))[..., None]
        a, b = a - centre, b - centre
        constant = (w * a * a).sum((-2, -1))[..., :, None] + (w * b * b).sum((-2, -1))[..., None, :]
        constant = constant if moves.all() else constant + squared_distances(c, d, v)
        return -2 * w * a, b, constant, torch.finfo(a.dtype).eps ** 0.25 * constant.detach()

    def transform(self, fft: Callable[..., Tensor], x: Tensor) -> Tensor:
        shape = self.form.columns.shape[1:]
        return fft(x.unflatten(-1, shape), dim=tuple(range(-len(shape), 0))).flatten(-len(shape))

    def method(self, device: torch.device) -> str:
        return f"closed form: an FFT over {self.count:,} shifts"

    @cached_property
    def footprint(self) -> int:
        return self.count * (3 + len(self.form.columns))

    @property
    def count(self) -> int:
        return self.form.columns[0].size

    def _measure_if_near(self, s: Tensor, floors: Tensor, x1: Tensor, x2: Tensor) -> None:
        """Restore, in place, the digits that near pairs have lost."""
        if needs_plain_torch():
            s -= s.detach().clamp_max(0)
            return
        *entries, shifts = near = torch.nonzero(s.detach() < floors[..., None], as_tuple=True)
        step = max(1, _MEASURED_NUMBERS // x1.shape[-1])

        def pieces() -> Iterator[Piece]:
            runs = (slice(start, start + step) for start in range(0, len(shifts), step))
            return (partial(self._distances, run, tuple(i[run] for i in entries), shifts[run]) for run in runs)

        if len(shifts):
            points = (x.expand(*s.shape[:-3], -1, -1) for x in (x1, x2, self.leaf.column_weights(x1.shape[-1])))
            s.index_put_(near, add_up(pieces, shifts.shape, *points))

    def _distances(
        self, run: slice, entries: tuple[Tensor, ...], shifts: Tensor, *points: Tensor
    ) -> list[Contribution]:
        (x1, x2, weights), shape = points, self.form.columns.shape[1:]
        cells, grid = torch.zeros_like(shifts[:, None]), torch.as_tensor(self.form.columns).to(shifts).flatten(1)
        for side, cell in zip(shape, torch.as_tensor(np.indices(shape)).to(shifts).flatten(1), strict=True):
            cells = cells * side + (cell + cell[shifts][:, None]) % side
        table = torch.arange(x1.shape[-1]).to(shifts).repeat(len(shifts), 1)
        table[:, grid] = grid[:, cells].transpose(0, 1)
        differences = x1[entries[:-1]].gather(-1, table) - x2[entries[:-2] + entries[-1:]]
        return [(0, run, (weights[..., 0, :][entries[:-2]] * differences.square()).sum(-1))]
