"""An exact GP with an invariant prior."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import ConstantMean
from gpytorch.models import ExactGP
from torch import Tensor

from ..groups.canonical import canonical
from ..groups.group import Group, as_group
from ..kernels import InvariantKernel, SoftInvariantKernel
from ..kernels.exact import exact_covariance, overrides_forward, prior_at
from ..solvers import Exact, Nystrom, SolveResult, read_solver
from .reading import as_tensor, check_finite, read_points
from .snapshot import snapshot
from .starting import column_spreads, default_kernel, on_log_scale, start_lengthscales, target_spread

_STARTING_NOISE = 1e-2  # as a share of the targets' variance
_VARIANCE_POINTS = 64


class InvariantGP(ExactGP):
    """A GP with a constant mean, ``ScaleKernel(InvariantKernel(base_kernel, group))`` and Gaussian noise.

    It works in the units of the data. Its hyperparameters start from the spread of the data, so you need not scale the
    inputs.

    Args:
        train_x: inputs of shape (..., n, d). The model takes their device, and the higher precision of the inputs and
            the targets.
        train_y: targets of shape (..., n). Batch dimensions get hyperparameters of their own.
        group: a group from ``torch_invariant.groups``, or None for no symmetry.
        base_kernel: a kernel with one output, by default Matérn-5/2 with tied lengthscales. A given kernel becomes part
            of the model. Its lengthscales start from the data too, unless they were set, frozen or given a prior.
        soft: use ``SoftInvariantKernel``, for a function that is only nearly invariant.
        solver: how to solve for means and variances. It is "auto", "cholesky", "cg" or a ``ConjugateGradients``.

    >>> from torch_invariant import fit, groups
    >>> x = torch.rand(40, 3, dtype=torch.float64)
    >>> model = InvariantGP(x, x.prod(-1), groups.Symmetric(3))
    >>> result = fit(model)
    >>> model(x[:5].flip(-1)).mean.allclose(x[:5].prod(-1), atol=1e-2)
    True
    """

    solver: Exact = "auto"
    _factored: "_Factored | None" = None

    def __init__(
        self,
        train_x: Any,
        train_y: Any,
        group: Group | None,
        base_kernel: Kernel | None = None,
        *,
        soft: bool = False,
        solver: Any = "auto",
    ) -> None:
        solver = _read_exact_solver(solver)
        group, (x, y) = as_group(group), _read_training_data(train_x, train_y)
        spreads, batch = column_spreads(x, group), y.shape[:-1]
        base_kernel = default_kernel(x.shape[-1], group, batch) if base_kernel is None else base_kernel
        invariant = (SoftInvariantKernel if soft else InvariantKernel)(base_kernel, group)
        if invariant.num_outputs_per_input(x, x) != 1:
            raise ValueError("InvariantGP needs a base kernel with one output. Use InvariantKernel in your own model.")
        exact_covariance(invariant, x, x).check_size()

        variance = target_spread(y).square()
        noise = on_log_scale(variance[..., None] * torch.finfo(y.dtype).eps ** (2 / 3))
        super().__init__(x, y, GaussianLikelihood(noise_constraint=noise, batch_shape=batch))
        self.solver = solver
        self.mean_module = ConstantMean(batch_shape=batch)
        self.covar_module = ScaleKernel(
            invariant, outputscale_constraint=on_log_scale(x.new_zeros(())), batch_shape=batch
        )
        self.to(x)
        with torch.no_grad():
            start_lengthscales(base_kernel, spreads)
            # The average over a large group is far smaller than its base, so the scale is relative to it.
            some = x[..., :: -(-x.shape[-2] // _VARIANCE_POINTS), :]
            prior_variance = invariant(some, diag=True).mean(-1)
            self.covar_module.outputscale = variance / torch.where(prior_variance > 0, prior_variance, 1)
            self.likelihood.noise = _STARTING_NOISE * variance[..., None]
            self.mean_module.constant = y.mean(-1)

    @property
    def group(self) -> Group:
        """The group over which the kernel is averaged."""
        return self.covar_module.base_kernel.group

    @property
    def base_kernel(self) -> Kernel:
        """The kernel before it is averaged and scaled, which holds the lengthscales."""
        return self.covar_module.base_kernel.base_kernel

    def forward(self, x: Tensor) -> MultivariateNormal:
        return Normal(self.mean_module(x), exact_covariance(self.covar_module, x, x))

    def __call__(self, x: Any, **kwargs: Any) -> MultivariateNormal:
        """Compute the posterior in eval mode, or the prior at the training inputs in training mode.

        Args:
            x: points of shape (..., m, d). They are converted to the precision and the device of the training inputs.
            **kwargs: passed on to GPyTorch's ``ExactGP``.

        Returns:
            A ``MultivariateNormal`` over the function's values, without the noise. Its mean has shape (..., m).
        """
        if self.train_inputs is None:
            return super().__call__(x, **kwargs)
        x = read_points(x, like=self.train_inputs[0])
        if not self.training:
            now = _Factored(snapshot(self))
            if now != self._factored or settings.detach_test_caches.off():
                self.prediction_strategy, self._factored = None, now
        return super().__call__(x, **kwargs)

    @torch.no_grad()
    def solve(self) -> SolveResult:
        """Solve for the training targets now, and not at the first prediction. This leaves the model in eval mode.

        Returns:
            A ``SolveResult``, which names the method that was used.
        """
        self.eval()(self.train_inputs[0][None, ..., :1, :])
        return self.prediction_strategy.solved()[0].result  # type: ignore[attr-defined]

    def _get_test_prior_mean_and_covariances(
        self, train_inputs: Sequence[Tensor], test_inputs: Sequence[Tensor], **kwargs: Any
    ) -> tuple[Any, ...]:
        (train_x,), (x,) = train_inputs, test_inputs
        self.prediction_strategy.solver = _read_exact_solver(self.solver)  # type: ignore[attr-defined]
        if overrides_forward(self, InvariantGP):
            return super()._get_test_prior_mean_and_covariances(train_inputs, test_inputs, **kwargs)
        kernel = getattr(self.covar_module, "base_kernel", None)  # the user may have replaced it
        invariant = type(kernel) is InvariantKernel and kernel.active_dims is None
        images = canonical(self.group.on(x.shape[-1]), x) if invariant else x
        return *prior_at(self, x, images, train_x), Normal

    def _apply(self, fn: Callable[[Tensor], Tensor], *_: Any, **__: Any) -> "InvariantGP":
        self.prediction_strategy = self._factored = None
        return super()._apply(fn)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__() | {"prediction_strategy": None}
        state.pop("_factored", None)
        return state


class Normal(MultivariateNormal):
    """GPyTorch raises each variance to 1e-10 or more, which is wrong for targets in small units."""

    @property
    def variance(self) -> Tensor:
        variance = self.lazy_covariance_matrix.diagonal().expand(self.batch_shape + self.event_shape)
        return variance.clamp_min(torch.finfo(variance.dtype).tiny)


@dataclass(frozen=True)
class _Factored:
    """The state in which the model was when its covariance was factored. A bare list would join the next snapshot."""

    state: list[Any]


def _read_exact_solver(solver: Any) -> Exact:
    if isinstance(solver := read_solver(solver), Nystrom):
        raise ValueError("InvariantGP is exact. For an approximation, use GPRegressor(solver='nystrom').")
    return solver


def _read_training_data(train_x: Any, train_y: Any) -> tuple[Tensor, Tensor]:
    x, y = as_tensor(train_x), as_tensor(train_y)
    x = x[:, None] if x.dim() == 1 else x
    if not x.numel() or not y.numel():
        raise ValueError(f"The training data are empty: train_x has shape {tuple(x.shape)}, train_y {tuple(y.shape)}.")
    if x.dim() < 2 or y.shape[-1:] != x.shape[-2:-1] or x.shape[:-2] not in ((), y.shape[:-1]):
        raise ValueError(
            f"train_x must have shape (..., n, d) and train_y (..., n); found {tuple(x.shape)} and {tuple(y.shape)}. "
            "Give one target for each row. Several targets go first, as (targets, n)."
        )
    check_finite("train_x", x)
    check_finite("train_y", y)
    floating = [values.dtype for values in (x, y) if values.is_floating_point()] or [torch.float64]
    dtype = reduce(torch.promote_types, floating, torch.float32)
    # Copies, so that a later change to the user's arrays cannot leave the cached factor stale.
    return x.to(dtype, copy=True), y.to(x.device, dtype, copy=True)
