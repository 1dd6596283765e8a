"""Batches in which no evaluation repeats another."""

from typing import Any

import torch
from botorch.acquisition import AcquisitionFunction
from botorch.optim import optimize_acqf
from botorch.optim.initializers import gen_batch_initial_conditions
from gpytorch.kernels import RBFKernel
from torch import Tensor

from ..kernels import InvariantKernel
from ..models.reading import as_tensor
from .model import InvariantSingleTaskGP

_SAME = 1e-6  # one less the correlation of two points that are about 1e-4 of the box apart, at the lengthscale below
_LENGTHSCALE = 0.1


def optimize_batch(
    acquisition: AcquisitionFunction,
    bounds: Any,
    q: int,
    num_restarts: int = 10,
    raw_samples: int = 512,
    *,
    fixed_features: dict[int, float] | None = None,
    inequality_constraints: Any = None,
    equality_constraints: Any = None,
) -> tuple[Tensor, Tensor]:
    """Maximise an acquisition function with BoTorch's ``optimize_acqf``, so that no two candidates share an orbit.

    Most acquisition functions gain nothing from two candidates in one orbit, but don't forbid them. Such a repeat is
    replaced by the best of ``raw_samples`` other points.

    Args:
        acquisition: an acquisition function whose model is an ``InvariantSingleTaskGP``, or a ``ModelListGP`` of them.
        bounds: the lower and the upper bounds, of shape (2, d).
        q: the number of candidates.
        num_restarts: the number of starting points for the optimiser.
        raw_samples: the number of random samples from which the starting points are chosen.
        fixed_features: a dictionary from columns to the values at which they are held.
        inequality_constraints: a list of ``(indices, coefficients, rhs)``. Each asks that
            ``(x[indices] * coefficients).sum() >= rhs`` for every candidate ``x``. None may link two candidates.
        equality_constraints: a list of the same form, for ``(x[indices] * coefficients).sum() == rhs``.

    Returns:
        ``(candidates, value)``. The candidates have shape (q, d), and the value is a scalar tensor with the acquisition
        value of the whole batch.

    Raises:
        ValueError: if the bounds hold too few different orbits for ``q`` candidates.

    >>> from botorch.acquisition import qLogExpectedImprovement
    >>> from torch_invariant.groups import Symmetric
    >>> X, bounds = torch.rand(6, 2, dtype=torch.float64), [[0, 0], [1, 1]]
    >>> Y = X.prod(-1, keepdim=True)
    >>> acquisition = qLogExpectedImprovement(InvariantSingleTaskGP(X, Y, Symmetric(2), bounds), Y.max())
    >>> candidates, value = optimize_batch(acquisition, bounds, q=2, num_restarts=1, raw_samples=16)
    >>> tuple(candidates.shape)
    (2, 2)
    """
    models: Any = getattr(acquisition.model, "models", [acquisition.model])
    if not all(isinstance(model, InvariantSingleTaskGP) for model in models):
        raise TypeError("optimize_batch needs an InvariantSingleTaskGP, or a ModelListGP of them. Use optimize_acqf.")
    bounds = as_tensor(bounds).to(models[0].train_targets)
    base = RBFKernel().to(bounds).initialize(lengthscale=_LENGTHSCALE)

    def repeats(points: Tensor, earlier: Tensor) -> Tensor:
        """Whether each point is an image of an earlier one, for every model."""
        kernels = ((InvariantKernel(base, m.covar_module.group, True), m.input_transform.transform) for m in models)
        correlations = torch.stack([kernel(scale(points), scale(earlier)).to_dense() for kernel, scale in kernels])
        return (correlations > 1 - _SAME).all(0).any(-1)

    limits: dict[str, Any] = {
        "fixed_features": fixed_features,
        "inequality_constraints": inequality_constraints,
        "equality_constraints": equality_constraints,
    }
    batch, _ = optimize_acqf(acquisition, bounds, q, num_restarts, raw_samples, **limits)
    with torch.no_grad():
        for index in range(1, q):
            if repeats(batch[index : index + 1], batch[:index]):
                others = gen_batch_initial_conditions(acquisition, bounds, 1, raw_samples, raw_samples, **limits)[:, 0]
                others = others[~repeats(others, batch)]
                if not len(others):
                    raise ValueError(f"The bounds hold too few different orbits for a batch of {q}. Lower q.")
                trials = batch.repeat(len(others), 1, 1)
                trials[:, index] = others
                batch = trials[acquisition(trials).argmax()]
        return batch, acquisition(batch[None])[0]
