"""A posterior mean from gradient data, as a plain sum over centres."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .derivatives import Derivatives
from .profiles import CURVATURES

_NUMBERS_AT_ONCE = 1 << 25


@dataclass(frozen=True, eq=False)
class Expansion:
    """``Σ height · k(s) + k'(s) · vector · (x - centre)``, with ``s`` the squared distance, at scaled points."""

    derivatives: Derivatives
    centres: Tensor
    vectors: Tensor
    heights: Tensor

    def __call__(self, points: Tensor) -> Tensor:
        """For each point, the gradient and then the value."""
        if points.device.type == "cpu":
            return torch.from_numpy(self.on_arrays(points.numpy(force=True)))
        scaled, stretch = (points - self.derivatives.centre) * self.derivatives.stretch, self.derivatives.stretch
        results = []
        for x in scaled.split(max(1, _NUMBERS_AT_ONCE // self.centres.numel())):
            differences = x[:, None] - self.centres
            value, slope, curvature = self.derivatives.terms(differences.square().sum(-1))
            reach = (differences * self.vectors).sum(-1)
            pull = 2 * (slope * self.heights + curvature * reach)
            gradient = (pull[..., None] * differences).sum(1) + slope @ self.vectors
            results.append(torch.column_stack([gradient * stretch, value @ self.heights + (slope * reach).sum(1)]))
        return torch.cat(results)

    def on_arrays(self, points: np.ndarray) -> np.ndarray:
        """The same for arrays. The CPU does without torch, whose overhead would be most of the time for one point."""
        if not self.centres.is_cpu:
            return self(torch.from_numpy(points).to(self.centres)).numpy(force=True)
        from .fused import expansion, threads  # Numba loads on first use

        (centre, stretch, theta, blocks), (count, width) = self._packed, points.shape
        function, out = self.derivatives.leaf.profile.function, np.empty((count, width + 1))
        arguments = np.ascontiguousarray((points - centre) * stretch), blocks, theta, out
        loop = expansion.compiled(function, CURVATURES[function])
        threads.run_over(loop, count, len(self.heights) * (3 + width / 8), arguments, expansion.ROWS * (width + 1))
        out[:, :-1] *= stretch
        return out

    @cached_property
    def _packed(self) -> tuple[np.ndarray, np.ndarray, float, np.ndarray]:
        from .fused import lanes, threads

        table, count = torch.column_stack([self.centres, self.vectors, self.heights]), lanes.lane_count(np.float64)
        table = torch.nn.functional.pad(table, (0, 0, 0, -len(table) % count))
        blocks = threads.aligned(np.dtype(np.float64), len(table) // count, table.shape[1], count)
        blocks[:] = table.unflatten(0, (-1, count)).mT.numpy(force=True)
        centre, stretch = (values.numpy(force=True) for values in (self.derivatives.centre, self.derivatives.stretch))
        return centre, stretch, self.derivatives.leaf.theta.item(), blocks
