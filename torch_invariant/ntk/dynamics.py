"""What a wide network predicts on its way through training."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ..groups.group import Group
from ..linalg.memory import check_memory
from ..models.reading import as_tensor, check_columns, check_finite, column_names, read_number, read_points, read_sample
from ..models.ridge import ridge_matrix


class Dynamics:
    """Training on the loss ``½ Σ (f(x) - y)²`` from ``f = 0``, with ``kernel`` as the tangent kernel, in float64.

    Args:
        y: shape (n,) or (n, targets).
        averaging: as for ``KernelRidge``. ``"kernel"`` is a symmetrised network, ``"predictor"`` a plain one that is
            averaged afterwards, and ``"none"`` a plain one.

    >>> from torch_invariant import groups, ntk
    >>> dynamics = Dynamics(ntk.NTKKernel(2), groups.Symmetric(2), [[0, 1], [2, 1]], [1, 3])
    >>> dynamics.flow([[1, 0]], time=[0, torch.inf]).round(decimals=6).tolist()
    [[0.0], [1.0]]
    """

    @torch.no_grad()
    def __init__(self, kernel: Kernel, group: Group | None, x: Any, y: Any, averaging: str = "kernel") -> None:
        self._names, (x, group) = column_names(x), read_sample(x, group)
        self._x, y = x.clone(), as_tensor(y).to(x)
        if y.dim() not in (1, 2) or len(y) != len(x):
            raise ValueError(f"y must have shape ({len(x)},) or ({len(x)}, targets); found {tuple(y.shape)}.")
        check_finite("y", y)
        self._model = deepcopy(kernel).requires_grad_(False), group, averaging
        gram = ridge_matrix(*self._model, x)
        check_memory(gram.shape, x.dtype, x.device)
        values, vectors = torch.linalg.eigh(gram.to_dense())
        # The kernel maps the rest, such as the difference of two points in one orbit, to the function 0.
        kept = values > 16 * torch.finfo(x.dtype).eps * values[-1]
        self._rates, self._modes = values[kept], vectors[:, kept]
        self._amplitudes, self._targets = self._modes.T @ y.reshape(len(y), -1), y.shape[1:]

    @property
    def max_learning_rate(self) -> float:
        """Gradient descent diverges above this."""
        return 2 / self._rates[-1].item() if len(self._rates) else torch.inf

    def flow(self, x: Any, time: Any) -> Tensor:
        """The predictions at ``x`` after gradient flow for this time, or for each of several. Times come first."""
        return self._predict(x, "time", time, lambda times: -torch.expm1(-self._rates * times))

    def descent(self, x: Any, steps: Any, learning_rate: float) -> Tensor:
        """The same after this many steps of ``β ← β + learning_rate · (y - K β)``."""
        shrink = read_number("learning_rate", learning_rate) * self._rates
        if (as_tensor(steps).double().frac().nan_to_num() != 0).any():
            raise ValueError(f"steps must be whole numbers; found {steps!r}.")

        def learnt(counts: Tensor) -> Tensor:
            # 1 - shrink would round away a slow mode.
            return torch.where(shrink < 0.5, -torch.expm1(counts * torch.log1p(-shrink)), 1 - (1 - shrink) ** counts)

        predictions = self._predict(x, "steps", steps, learnt)
        if learning_rate >= self.max_learning_rate and not predictions.isfinite().all():
            raise ValueError(f"Gradient descent has diverged. Use a learning_rate below {self.max_learning_rate:.3g}.")
        return predictions

    def _predict(self, x: Any, name: str, given: Any, learnt: Callable[[Tensor], Tensor]) -> Tensor:
        check_columns("x", x, self._names)
        moments = as_tensor(given).to(self._x)
        if not (moments >= 0).all():
            raise ValueError(f"{name} must not be negative or NaN; found {given!r}.")
        factors = learnt(moments.reshape(-1, 1)) / self._rates
        weights = self._modes @ (factors.T[:, :, None] * self._amplitudes[:, None]).flatten(1)
        values = ridge_matrix(*self._model, self._x, read_points(x, self._x)) @ weights
        values = values.unflatten(-1, (moments.numel(), self._targets.numel())).movedim(-2, 0)
        return values.reshape(moments.shape + values.shape[1:-1] + self._targets)
