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
    """The predictions of a wide network at any point in its training, computed in float64.

    The network starts from ``f = 0``, and is trained on the loss ``½ Σ (f(x) - y)²``.

    Args:
        kernel: the tangent kernel of the network without symmetry, such as an ``NTKKernel``. It is copied.
        group: a group from ``torch_invariant.groups``, or None for no symmetry.
        x: training inputs of shape (n, d).
        y: training targets of shape (n,) or (n, targets).
        averaging: ``"kernel"`` is a symmetrised network, ``"predictor"`` a plain one that is averaged after training,
            and ``"none"`` a plain one.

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
        """The learning rate above which gradient descent diverges. It is 2 over the Gram matrix's top eigenvalue."""
        return 2 / self._rates[-1].item() if len(self._rates) else torch.inf

    def flow(self, x: Any, time: Any) -> Tensor:
        """Predict after training by gradient flow.

        Args:
            x: points of shape (m, d).
            time: how long the training has run, from 0 to infinity. Give one number, or a list of them.

        Returns:
            A tensor of shape (m,), or (m, targets) if ``y`` had columns. A list of times adds a first dimension.
        """
        return self._predict(x, "time", time, lambda times: -torch.expm1(-self._rates * times))

    def descent(self, x: Any, steps: Any, learning_rate: float) -> Tensor:
        """Predict after training by gradient descent.

        Each step is ``β ← β + learning_rate · (y - K β)``, where ``K`` is the Gram matrix and ``β`` holds the weights
        of the kernels at the training points.

        Args:
            x: points of shape (m, d).
            steps: the number of steps, or a list of such numbers.
            learning_rate: the step size. The descent converges below ``max_learning_rate``.

        Returns:
            A tensor of shape (m,), or (m, targets) if ``y`` had columns. A list of steps adds a first dimension.

        Raises:
            ValueError: if the descent has diverged so far that the predictions are not finite.
        """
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
